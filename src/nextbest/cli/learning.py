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
            help="Keep these episodes for the verdict. By default, all are learned from.",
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
    """Learn a policy from a log, and say whether it is better."""
    from nextbest.api.train import train
    from nextbest.cli import terminal
    from nextbest.cli.verdict import show_verdict

    try:
        with terminal.working():
            run = train(
                log,
                out,
                learner=learner,
                gamma=gamma,
                holdout=holdout,
                holdout_by=holdout_by,
                history=history or None,  # a flag that is left out does not overrule the config
                cautious=cautious or None,
                against=against,
                against_always=against_always,
                against_choice=against_choice,
                hidden_bias=hidden_bias,
                seed=seed,
                costs=costs,
                budget=budget,
                limit=limit or None,
                title=title,
                units=units,
                config=config,
                resume=resume,
                overwrite=overwrite,
                cluster=cluster,
                **columns,
            )
    except KeyboardInterrupt:
        terminal.err.print("Stopped. Add --resume to go on.")
        raise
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
    choice: Annotated[
        str | None, Option(metavar="COLUMN", help="Or the actions in this column.")
    ] = None,
    always: Annotated[
        str | None, Option(metavar="ACTION", help="Or one action, in every row.")
    ] = None,
    uniform: Annotated[
        bool, Option("--uniform", help="Or any available action, at random.")
    ] = False,
    score: Annotated[
        str | None, Option(metavar="A,B", help="Columns in which other models ranked the rows.")
    ] = None,
    against: options.Against = None,
    against_always: options.AgainstAlways = None,
    against_choice: options.AgainstChoice = None,
    hidden_bias: options.HiddenBias = None,
    gamma: Annotated[
        float | None,
        Option(help="What a reward one step later is worth; the run's, or as for train."),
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
    """Say whether a policy beats the rule that made a log."""
    from nextbest.api.evaluate import evaluate
    from nextbest.cli import terminal
    from nextbest.cli.verdict import show_verdict

    with terminal.working():
        evaluation = evaluate(
            log,
            run,
            choice=choice,
            always=always,
            uniform=uniform,
            score=score,
            against=against,
            against_always=against_always,
            against_choice=against_choice,
            hidden_bias=hidden_bias,
            gamma=gamma,
            report=report,
            costs=costs,
            budget=budget,
            limit=limit or None,
            title=title,
            units=units,
            config=config,
            cluster=cluster,
            **columns,
        )
    show_verdict(evaluation, json)
    if report:
        terminal.err.print(f"Wrote the report to {report}.")
