"""The page of `monitor`: one HTML file that works offline."""

from collections.abc import Sequence
from pathlib import Path

from nextbest.files import write_whole
from nextbest.operations.live_folder import Event
from nextbest.operations.monitoring import result as monitoring
from nextbest.operations.monitoring.result import Monitoring, Point
from nextbest.report import charts
from nextbest.report.page import render

MOST_CHARTS = 6  # of columns: those with an alert, and then those that moved most
MOST_EVENTS = 30


def write_monitor_page(path: Path, checked: Monitoring, events: Sequence[Event]) -> None:
    alerted = {alert.column for alert in checked.alerts}
    ranked = sorted(checked.columns.items(), key=lambda c: (c[0] not in alerted, -c[1].distance))
    drawn = {
        name: charts.bars(
            [*column.bins, "(missing)"],
            {
                "in training": [*column.was_shares, column.was_missing],
                "now": [*column.shares, column.missing],
            },
            "share of episodes",
        )
        for name, column in ranked[:MOST_CHARTS]
    }
    promised = checked.promised.value if checked.promised else None
    page = render(
        "monitor.html.j2",
        found=checked,
        says=monitoring,
        colour=charts.VERDICT_COLOURS["worse" if checked.alerts else "better"],
        rewards=_over_time(checked.rewards, "reward of an episode", promised),
        experiment=_over_time(checked.experiment_so_far, "policy less control", 0),
        columns=ranked,
        drawn=drawn,
        events=list(reversed(events))[:MOST_EVENTS],
    )
    write_whole(path, page)


def _over_time(points: Sequence[Point], title: str, line: float | None) -> charts.Figure | None:
    known = [point for point in points if point.estimate.low is not None]
    times = [point.time[:16].replace("T", " ") for point in known]
    return charts.band(times, [point.estimate for point in known], title, line) if known else None
