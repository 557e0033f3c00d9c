"""The commands that run a policy: promote, rollback, retrain, monitor and archive."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from nextbest.cli import options

if TYPE_CHECKING:
    from nextbest.api.gate import Promotion

Live = Annotated[Path, Argument(metavar="LIVE", help="The folder that is served.")]
Journal = Annotated[Path | None, Option(metavar="FILE", help="LIVE/journal.sqlite by default.")]


def _flag(name: str) -> Any:
    metavar, meaning = options.COLUMN_FLAGS[name]
    return Option(metavar=metavar, help=meaning)


def promote(
    run: options.RunPath,
    live: Live,
    log: Annotated[
        list[str] | None, Argument(metavar="[LOG]...", help="Episodes to judge it on.")
    ] = None,
    force: Annotated[bool, Option("--force", help="Whatever the verdict.")] = False,
    journal: Journal = None,
    json: options.Json = False,
) -> None:
    """Put a run in service, if it beats the live policy and its limits hold."""
    from nextbest.api.promote import promote
    from nextbest.cli import terminal

    with terminal.working():
        result = promote(run, live, log or None, force=force, journal=journal)
    _show(result, json)


def rollback(live: Live, json: options.Json = False) -> None:
    """Go back to the policy that was served before."""
    from nextbest.api.promote import rollback
    from nextbest.cli import terminal

    result = rollback(live)
    terminal.print_json(result.to_dict()) if json else terminal.out.print(result.reason)


@options.with_columns
def retrain(
    live: Live,
    log: Annotated[
        list[str] | None, Argument(metavar="[LOG]...", help="Other logs to learn from too.")
    ] = None,
    journal: Journal = None,
    learner: Annotated[
        str | None, Option(metavar="NAME", help="In place of the live policy's.")
    ] = None,
    config: options.ConfigFile = None,
    keep_old: Annotated[
        bool, Option("--keep-old", help="Also learn from before a change in the rewards.")
    ] = False,
    json: options.Json = False,
    *,
    columns: dict[str, Any],
) -> None:
    """Train again with the live policy's settings and journal, and promote what is better."""
    from nextbest.api.retrain import retrain
    from nextbest.cli import terminal

    flags = {"journal": journal, "learner": learner, "config": config, "keep_old": keep_old}
    with terminal.working():
        result = retrain(live, log or None, **flags, **columns)  # type: ignore[arg-type]
    _show(result, json)


def monitor(
    live: Live,
    report: Annotated[Path | None, Option(metavar="FILE", help="An HTML page to write.")] = None,
    journal: Journal = None,
    ignore: Annotated[
        str | None, Option(metavar="COLUMNS", help="Columns that are expected to drift.")
    ] = None,
    default_reward: Annotated[float | None, _flag("default_reward")] = None,
    reward_wait: Annotated[str | None, _flag("reward_wait")] = None,
    json: options.Json = False,
) -> None:
    """Check the live policy for drift, lost reward and broken limits, and compare its arms."""
    from nextbest.api.monitor import monitor
    from nextbest.cli import terminal
    from nextbest.monitoring.wording import findings

    with terminal.working():
        found = monitor(
            live,
            report=report,
            journal=journal,
            ignore=ignore,
            default_reward=default_reward,
            reward_wait=reward_wait,
        )
    if json:
        terminal.print_json(found.to_dict())
    else:
        alerts = [f"{each.kind}: {each.message}" for each in found.alerts] or ["No alerts."]
        terminal.out.print("\n".join([*alerts, *findings(found)]))
    terminal.warn(found.notes, "note")
    if report:
        terminal.err.print(f"Wrote the report to {report}.")


def archive(
    live: Annotated[Path, Argument(metavar="LIVE", help="A live folder, or a journal.")],
    older_than: Annotated[
        str, Option(metavar="TIME", help="Such as 180d. These decisions take no more rewards.")
    ],
    json: options.Json = False,
) -> None:
    """Move old decisions from the journal to Parquet. It still reads as one log."""
    from nextbest.api.archive import archive
    from nextbest.cli import terminal
    from nextbest.errors import counted

    with terminal.working():
        moved = archive(live, older_than)
    if json:
        terminal.print_json({"archived": moved})
    else:
        terminal.out.print(f"Archived {counted(moved, 'decision')}.")


def _show(result: "Promotion", json: bool) -> None:
    from nextbest.cli import terminal

    if json:
        terminal.print_json(result.to_dict())
    elif result.promoted:
        terminal.out.print(f"Promoted policy {result.policy}. {result.reason}")
    else:
        terminal.out.print(f"Not promoted. {result.reason}")
