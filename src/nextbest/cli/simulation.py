"""The commands that work in a simulated world: online, rollout, simulate and demo."""

import shlex
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from nextbest.cli import options
from nextbest.cli.options import Json, Overwrite, RunPath, Seed
from nextbest.learners.registry import learner_names
from nextbest.worlds import WORLDS

EnvId = Annotated[
    str,
    Argument(
        metavar="ENV_ID", help="Such as CartPole-v1; your own as module:Id-v0 or module:Class."
    ),
]

EPISODES = 20_000


def online(
    env: EnvId,
    out: options.Out,
    learner: Annotated[
        str | None, Option(metavar="NAME", help=f"auto, {learner_names(live=True)}.")
    ] = None,
    steps: Annotated[
        int | None, Option(min=1, metavar="N", help="Steps to learn from; 50,000 by default.")
    ] = None,
    gamma: options.Gamma = None,
    seed: options.Seed = None,
    config: options.ConfigFile = None,
    resume: options.Resume = False,
    overwrite: options.Overwrite = False,
    json: options.Json = False,
) -> None:
    """Learn a policy in a Gymnasium environment."""
    given = options.keywords(locals())
    import jax

    from nextbest.api.online import online
    from nextbest.cli import terminal

    # Handing each small decision to another thread takes longer than making it.
    jax.config.update("jax_cpu_enable_async_dispatch", False)  # type: ignore[no-untyped-call]
    with terminal.working(resumable=True), redirect_stdout(sys.stderr):  # environments print
        run = online(**given)
    if json:
        keys = ("steps", "episodes", "best_step", "mean_return", "returns")
        terminal.print_json({key: getattr(run, key) for key in keys})
    else:
        terminal.out.print(f"The best policy came at step {run.best_step:,} of {run.steps:,}.")
        terminal.out.print(described(run.returns))
    terminal.err.print(f"Saved the policy in {out}.")


def rollout(
    run: RunPath,
    env: EnvId,
    observation: Annotated[
        str, Option(metavar="COLUMNS", help="The policy's columns, in the environment's order.")
    ] = "",
    actions: Annotated[
        str, Option(metavar="NAMES", help="The policy's actions, in the environment's order.")
    ] = "",
    episodes: Annotated[int, Option(min=1, metavar="N", help="How many to play.")] = 10,
    seed: Seed = None,
    explore: Annotated[
        float, Option(metavar="SHARE", help="The share of decisions made at random.")
    ] = 0.0,
    max_steps: Annotated[
        int | None, Option(min=1, metavar="N", help="Cut episodes off after this many steps.")
    ] = None,
    log: Annotated[
        Path | None, Option(metavar="FILE", help="Write the episodes as a log that train reads.")
    ] = None,
    json: Json = False,
) -> None:
    """Play a policy in a Gymnasium environment."""
    given = options.keywords(locals())
    from nextbest.api.rollout import rollout
    from nextbest.cli import terminal

    with terminal.working(), redirect_stdout(sys.stderr):  # environments print
        played = rollout(**given)
    if json:
        figures = {"mean_return": played.mean_return, "returns": played.returns}
        terminal.print_json(figures | ({"columns": played.columns} if log else {}))
    else:
        terminal.out.print(described(played.returns))
    if log:
        terminal.err.print(f"Wrote {log}. Read it with:\n  {_flags(played.columns)}")


def described(returns: list[float]) -> str:
    from nextbest.errors import counted

    return (
        f"Mean return {sum(returns) / len(returns):,.5g} over {counted(len(returns), 'episode')}, "
        f"from {min(returns):,.5g} to {max(returns):,.5g}."
    )


def _flags(columns: dict[str, Any]) -> str:
    from nextbest.data.columns import flag

    words: list[str] = []
    for role, value in columns.items():
        text = ",".join(map(str, value)) if isinstance(value, list) else value
        words += [flag(role)] if value is True else [flag(role), text]
    return shlex.join(words)


def simulate(
    name: Annotated[str, Argument(metavar="WORLD", help=", ".join(WORLDS) + ".")],
    episodes: Annotated[int, Option(min=1, metavar="N", help="How many episodes to write.")],
    out: Annotated[Path, Option(metavar="FILE", help="A .csv, .tsv, .parquet or .jsonl file.")],
    seed: Seed = None,
) -> None:
    """Write a log from a built-in world."""
    from nextbest.cli.terminal import err
    from nextbest.sources.write import check_table, write_table
    from nextbest.worlds import world

    simulator = world(name)
    check_table(out, lambda columns: columns == simulator.simulate(1, 0).columns)
    rows = simulator.simulate(episodes, seed or 0)
    write_table([rows], out.expanduser())
    err.print(f"Wrote {len(rows):,} rows to {out}. Read them with:\n  {_flags(simulator.COLUMNS)}")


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
    from nextbest.evaluation.result import figure, span
    from nextbest.worlds import lending

    out = out or Path(mkdtemp(prefix="nextbest-demo-"))
    terminal.err.print(
        f"Learning which funder to ask next, from {EPISODES:,} simulated applicants."
    )
    with terminal.working():
        log = read_log(lending.simulate(EPISODES, seed or 0), **lending.COLUMNS)
        run = train(log, out, seed=seed, overwrite=overwrite)
    show_verdict(run.evaluation)
    found, rules = run.evaluation, (lending.logging_rule, lending.rule_of(run.policy), None)
    logged, learned, best = (lending.true_value(rule, run.policy.manifest.gamma) for rule in rules)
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
