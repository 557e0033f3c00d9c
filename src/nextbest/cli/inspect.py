from typing import Any

from nextbest.cli.options import ConfigFile, Json, LogPath, with_columns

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
    terminal.warn(summary["warnings"])


def _show(summary: dict[str, Any]) -> None:
    from nextbest.cli.terminal import out, print_table

    counts = {name: count for name, count in summary.items() if isinstance(count, int)}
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
