"""The commands that read a log: inspect, train and evaluate."""

from pathlib import Path
from typing import Annotated, Any

from typer import Option

from nextbest.cli import options
from nextbest.cli.options import ConfigFile, Json, LogPath, with_columns
from nextbest.learners.registry import learner_names

MOST_SHOWN = 40


@with_columns
def inspect(
    log: LogPath, config: ConfigFile = None, json: Json = False, *, columns: dict[str, Any]
) -> None:
    """Say how a log was understood, and what is wrong with it."""
    from nextbest.api.read import read_log
    from nextbest.cli import terminal

    with terminal.working():
        summary = read_log(log, config=config, **columns).summary()
    if json:
        terminal.print_json(summary)
    else:
        _show(summary)
    terminal.warn(summary["notes"], "note")
    terminal.warn((each["message"] for each in summary["decided"]), "decided")
    terminal.warn(summary["warnings"])


def _show(summary: dict[str, Any]) -> None:
    from nextbest.cli.terminal import out, print_table

    counts = {name: count for name, count in summary.items() if isinstance(count, int)}
    if summary["episodes"] == summary["terminal"] == summary["transitions"]:  # one row each
        counts = {name: counts[name] for name in ("rows", "waiting") if name in counts}
    print_table(["", ""], ((n.replace("_", " "), f"{c:,}") for n, c in counts.items()), "lr")
    for title, detail, entries in (
        ("action", "logged", summary["actions"]),
        ("feature", "read as", summary["features"]),
    ):
        out.print()
        shown = list(entries.items())[:MOST_SHOWN]
        print_table([title, detail], [(name, _cell(value)) for name, value in shown])
        if len(entries) > MOST_SHOWN:
            out.print(f"and {len(entries) - MOST_SHOWN:,} more; --json lists them all")


def _cell(value: Any) -> str:
    if isinstance(value, dict):
        return f"{value['low']:g} to {value['high']:g}"
    return f"{value:,}" if isinstance(value, int) else str(value)


@options.with_columns
def train(
    log: options.LogPath,
    out: options.Out,
    learner: Annotated[
        str | None, Option(metavar="NAME", help=f"{learner_names()}; or your own, as module:Class.")
    ] = None,
    gamma: options.Gamma = None,
    holdout: Annotated[
        float | None,
        Option(
            metavar="SHARE",
            help="Keep this share of episodes for the verdict alone; 0 skips the verdict.",
        ),
    ] = None,
    holdout_by: Annotated[
        str | None, Option(metavar="random|time", help="With time, the latest are held out.")
    ] = None,
    history: Annotated[
        bool, Option("--history", help="Also go by each episode's earlier actions and rewards.")
    ] = False,
    cautious: Annotated[
        bool, Option("--cautious", help="Leave the old rule only as far as this log can prove.")
    ] = False,
    against: options.Against = None,
    against_always: options.AgainstAlways = None,
    against_choice: options.AgainstChoice = None,
    hidden_bias: options.HiddenBias = None,
    seed: options.Seed = None,
    costs: options.Costs = None,
    budget: options.Budget = None,
    limit: options.Limits = None,
    title: options.Title = None,
    units: options.Units = None,
    config: options.ConfigFile = None,
    resume: options.Resume = False,
    overwrite: options.Overwrite = False,
    cluster: options.Cluster = None,
    json: options.Json = False,
    *,
    columns: dict[str, Any],
) -> None:
    """Learn a policy from a log, and say whether it is better.

    A log is a table with a row for each past decision. It needs --action and --reward, and
    columns with no role are the features that the policy goes by.
    """
    given = options.keywords(locals())
    from nextbest.api.train import train
    from nextbest.cli import terminal
    from nextbest.cli.verdict import show_verdict

    with terminal.working(resumable=True):
        run = train(**given)
    show_verdict(run.evaluation, json)
    terminal.err.print(f"Saved the policy in {out}.")
    if run.step:
        terminal.err.print(f"Saved the smaller step in {run.step.folder}.")


@options.with_columns
def evaluate(
    log: options.LogPath,
    run: Annotated[
        Path | None, Option("--run", metavar="RUN", help="Judge a run, with its columns.")
    ] = None,
    choice: Annotated[str | None, options.column("Judge the actions in this column.")] = None,
    always: Annotated[
        str | None, Option(metavar="ACTION", help="Judge one action, taken in every row.")
    ] = None,
    uniform: Annotated[
        bool, Option("--uniform", help="Judge picking an available action at random.")
    ] = False,
    score: Annotated[
        str | None, Option(metavar="A,B", help="Judge columns in which models ranked rows.")
    ] = None,
    against: options.Against = None,
    against_always: options.AgainstAlways = None,
    against_choice: options.AgainstChoice = None,
    hidden_bias: options.HiddenBias = None,
    gamma: Annotated[
        float | None,
        Option(metavar="DISCOUNT", help="As for train; by default the run's."),
    ] = None,
    report: Annotated[Path | None, Option(metavar="FILE", help="An HTML report to write.")] = None,
    costs: options.Costs = None,
    budget: options.Budget = None,
    limit: options.Limits = None,
    title: options.Title = None,
    units: options.Units = None,
    config: options.ConfigFile = None,
    cluster: options.Cluster = None,
    json: options.Json = False,
    *,
    columns: dict[str, Any],
) -> None:
    """Say whether a policy beats the rule that made a log.

    Name what to judge with --run, --choice, --always, --uniform or --score.
    """
    given = options.keywords(locals(), "run")
    from nextbest.api.evaluate import evaluate
    from nextbest.cli import terminal
    from nextbest.cli.verdict import show_verdict

    with terminal.working():
        evaluation = evaluate(policy=run, **given)
    show_verdict(evaluation, json)
    if report:
        terminal.err.print(f"Wrote the report to {report}.")
