"""One HTML file that works offline."""

import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from plotly.offline import get_plotlyjs

from nextbest.evaluation import result
from nextbest.evaluation.estimators import ESTIMATORS, TITLES
from nextbest.evaluation.result import MANY_GROUPS, Estimate, Evaluation, Segment
from nextbest.files import write_whole
from nextbest.report import charts
from nextbest.report.contents import ReportContents
from nextbest.report.plain import plain
from nextbest.report.training import Record, summarise
from nextbest.tables.columns import flag

MOST_ACTIONS, LEAST_SHARE = 5, 0.005  # in a group's row


def write_report(
    path: Path, found: Evaluation, about: ReportContents, records: Sequence[Record] = ()
) -> None:
    """`records` are those of the run's metrics.jsonl."""
    colour = charts.VERDICT_COLOURS["unclear" if found.is_provisional else found.verdict]
    total = (x and float(f"{x * about.data.represented:.3g}") for x in vars(found.lift).values())
    page = render(
        "report.html.j2",
        found=found,
        about=about,
        worth=Estimate(*total),
        concerns=[plain(x) for x in found.warnings if x not in (found.reason, *about.technical)],
        flags=_flags(about.data.flags),
        training=summarise(records),
        charts=_charts(found, about, colour),
        colour=colour,
        methods={each.name: each.method for each in ESTIMATORS},
        titles=TITLES,
        main_actions=_main_actions,
        many_groups=MANY_GROUPS,
    )
    write_whole(path, page)


def render(template: str, **values: Any) -> str:
    pages = Environment(
        loader=PackageLoader("nextbest.report", ""),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    pages.filters["plain"], pages.globals["words"] = plain, result
    return pages.get_template(template).render(plotly=get_plotlyjs(), **values)


def _charts(found: Evaluation, about: ReportContents, colour: str) -> dict[str, Any]:
    reward, contrast, drivers = about.data.flags["reward"], about.contrast, about.sketch.drivers
    estimates = {TITLES[name]: each for name, each in found.estimates.items()}
    colours = [charts.NEW if name == found.estimator else charts.OLD for name in found.estimates]
    baseline, change = (found.against or found.logged).value, f"change in {reward} per case"
    moved = "of decisions change" if about.sketch.discrete else "of the range, on average"
    shares = {found.over: contrast.old, "the new policy": contrast.new} if contrast else {}
    return {
        "lift": charts.intervals({"lift": found.lift}, [colour], change, 0),
        "drivers": drivers and charts.bars(list(drivers), {"": list(drivers.values())}, moved),
        "actions": contrast and charts.bars(contrast.bars, shares, "share of decisions"),
        "curve": charts.budget_curve(found, change),
        "responses": [charts.dose_response(each, reward) for each in about.responses],
        "estimators": charts.intervals(estimates, colours, f"{reward} per episode", baseline),
        "overlap": contrast and charts.overlap(contrast),
    }


def _main_actions(segment: Segment) -> list[tuple[str, dict[str, float]]]:
    ranked = sorted(segment.actions.items(), key=lambda each: -each[1]["policy"])
    return [each for each in ranked[:MOST_ACTIONS] if max(each[1].values()) >= LEAST_SHARE]


def _flags(given: Mapping[str, Any]) -> str:
    words = []
    for role, value in given.items():
        text = ",".join(map(str, value)) if isinstance(value, list) else str(value)
        words += [flag(role)] if value is True else [flag(role), text]
    return shlex.join(words)
