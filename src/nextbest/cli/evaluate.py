from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from nextbest.cli import options

if TYPE_CHECKING:
    from nextbest.logs.log import Log
    from nextbest.policies.policy import Policy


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
    against: Annotated[
        Path | None, Option(metavar="RUN", help="Take the lift over this run, not over the log.")
    ] = None,
    gamma: Annotated[
        float | None, Option(help="What a reward one step later is worth; the run's, or 0.99.")
    ] = None,
    report: Annotated[Path | None, Option(metavar="FILE", help="An HTML report to write.")] = None,
    config: options.ConfigFile = None,
    cluster: options.Cluster = None,
    json: options.Json = False,
    *,
    columns: dict[str, Any],
) -> None:
    """Say whether a policy beats the rule that made a log."""
    from nextbest.api import evaluate as judging
    from nextbest.cli import terminal
    from nextbest.cli.verdict import show_verdict
    from nextbest.errors import InputError
    from nextbest.runs.config import merged, read_toml
    from nextbest.runs.loading import load

    judging.check_one(run, choice, always, uniform)
    if report and report.resolve() == Path(log).resolve():
        raise InputError(f"--report {report} is the log itself. Name another file.")
    given = merged(read_toml(config), {"columns": columns, "gamma": gamma})
    policy, other = (load(folder) if folder else None for folder in (run, against))
    with terminal.working():
        read = _read(log, given["columns"], [each for each in (policy, other) if each])
        terminal.warn(read.notes, "note")
        evaluation = judging.evaluate(
            read,
            policy,
            choice=choice,
            always=always,
            uniform=uniform,
            against=other,
            gamma=given.get("gamma"),
            report=report,
            cluster=cluster,
        )
    show_verdict(evaluation, json)
    if report:
        terminal.err.print(f"Wrote the report to {report}.")


def _read(source: str, flags: dict[str, Any], runs: "list[Policy]") -> "Log":
    """A flag overrides the run's column, and an empty one takes it away."""
    from dataclasses import replace

    from nextbest.api.evaluate import needs
    from nextbest.logs.read import read_table
    from nextbest.progress import advance
    from nextbest.sources.files import open_table
    from nextbest.tables.columns import Columns

    advance("Reading")
    stored = runs[0].manifest.columns.given() if runs else {}
    table = open_table(source, flags.get("encoding") or stored.get("encoding", "utf-8"))
    items = runs[0].item_table if runs and "action_features" not in flags else None
    if table.journal:
        stored, items = {}, items if table.journal.actions.items() is None else None
    elif runs and items is None:
        # Only the run's own features are read, so what it left out need not be there.
        stored |= dict.fromkeys(("features", "ignore", "categorical", "lists"), ())
    stored.pop("weight", None)
    columns = Columns.parse({k: v for k, v in (stored | flags).items() if v != ""}, "columns")
    described = None if items is None else replace(open_table(items), name="the run's items")
    return read_table(table, columns, *needs(runs), described)
