from pathlib import Path
from typing import Annotated

from typer import Option

from nextbest.cli.options import Overwrite, Seed

EPISODES = 20_000


def demo(
    out: Annotated[
        Path | None, Option(metavar="RUN", help="Where to keep the run; a new folder by default.")
    ] = None,
    seed: Seed = None,
    overwrite: Overwrite = False,
) -> None:
    """Learn from a simulated log, and check against the truth."""
    from tempfile import mkdtemp

    from nextbest.api.read import read_log
    from nextbest.api.train import train
    from nextbest.cli import terminal
    from nextbest.cli.verdict import show_verdict
    from nextbest.evaluation.wording import figure, span
    from nextbest.worlds import lending

    out = out or Path(mkdtemp(prefix="nextbest-demo-"))
    terminal.err.print(
        f"Learning which funder to ask next, from {EPISODES:,} simulated applicants."
    )
    with terminal.working():
        log = read_log(lending.simulate(EPISODES, seed or 0), **lending.COLUMNS)
        run = train(log, out, seed=seed, overwrite=overwrite)
    show_verdict(run.evaluation)
    logged = lending.true_value(lending.logging_rule)
    learned, best = lending.true_value(lending.rule_of(run.policy)), lending.true_value(None)
    found = run.evaluation
    terminal.out.print("\nThis world is simulated, so the truth is known:")
    rows = (
        ("old rule", found.logged, logged),
        ("new policy", found.policy, learned),
        ("lift", found.lift, learned - logged),
    )
    table = [(name, figure(x.value, x), span(x), figure(truth, x)) for name, x, truth in rows]
    table.append(("best possible", "", "", figure(best, found.policy)))
    terminal.print_table(["", "estimate", "95% interval", "true value"], table, "lrrr")
    terminal.out.print(
        f"The policy has {(learned - logged) / (best - logged):.0%} of the possible gain."
    )
    terminal.err.print(f"The run is in {out}. Open {out / 'report.html'} in a browser.")
