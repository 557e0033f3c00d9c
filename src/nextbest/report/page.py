"""The page of a verdict: one HTML file that works offline."""

import re
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from plotly.offline import get_plotlyjs

from nextbest.data.columns import flag
from nextbest.errors import QUOTED, outside_quotes
from nextbest.evaluation import result
from nextbest.evaluation.estimators import ESTIMATORS, TITLES
from nextbest.evaluation.result import MANY_GROUPS, Estimate, Evaluation, Segment
from nextbest.files import write_whole
from nextbest.report import charts
from nextbest.report.contents import Record, ReportContents, summarise

MOST_ACTIONS, LEAST_SHARE = 5, 0.005  # in a group's row

COMMAND = re.compile(r"(?<![\w-])--[a-z]|`|\bnextbest [a-z]|\.json\b")
EVERYDAY = {
    r"\b([Aa])n episode": r"\1 case",
    r"\bepisode": "case",
    r"\bEpisode": "Case",
    r"\bpropensit": "probabilit",
    r" \(the effective sample size\)": "",
    r"(?<![\w-])--(?=[a-z])": "",
}


def write_report(
    path: Path, evaluation: Evaluation, about: ReportContents, records: Sequence[Record] = ()
) -> None:
    """`records` are those of the run's metrics.jsonl."""
    colour = charts.VERDICT_COLOURS["unclear" if evaluation.is_provisional else evaluation.verdict]
    total = (
        x and float(f"{x * about.data.represented:.3g}") for x in vars(evaluation.lift).values()
    )
    page = render(
        "report.html.j2",
        found=evaluation,
        about=about,
        worth=Estimate(*total),
        concerns=[
            plain(x) for x in evaluation.warnings if x not in (evaluation.reason, *about.technical)
        ],
        flags=_flags(about.data.flags),
        training=summarise(records),
        charts=_charts(evaluation, about, colour),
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
        optimized=False,  # a page is drawn once, and optimising it would take longer
    )
    pages.filters["plain"], pages.globals["words"] = plain, result
    return pages.get_template(template).render(plotly=get_plotlyjs(), **values)


def _charts(evaluation: Evaluation, about: ReportContents, colour: str) -> dict[str, Any]:
    reward, contrast, drivers = about.data.flags["reward"], about.contrast, about.sketch.drivers
    estimates = {TITLES[name]: each for name, each in evaluation.estimates.items()}
    colours = [
        charts.NEW if name == evaluation.estimator else charts.OLD for name in evaluation.estimates
    ]
    baseline, change = (
        (evaluation.against or evaluation.logged).value,
        f"change in {reward} per case",
    )
    moved = "of decisions change" if about.sketch.discrete else "of the range, on average"
    shares = {evaluation.over: contrast.old, "the new policy": contrast.new} if contrast else {}
    if lift := charts.intervals({"lift": evaluation.lift}, [colour], change, 0):
        lift["layout"]["xaxis"] |= charts.rate_ticks(evaluation)
    return {
        "lift": lift,
        "drivers": drivers and charts.bars(list(drivers), {"": list(drivers.values())}, moved),
        "actions": contrast and charts.bars(contrast.bars, shares, "share of decisions"),
        "curve": charts.budget_curve(evaluation, change),
        "rankings": charts.rankings(evaluation, change),
        "deciles": charts.deciles(evaluation, f"effect on {reward}"),
        "responses": [charts.dose_response(each, reward) for each in about.responses],
        "estimators": charts.intervals(
            estimates, colours, f"{reward} per {evaluation.unit}", baseline
        ),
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


def plain(text: str) -> str:
    """Reword for someone who has never seen the command, and drop the advice on flags.

    The first sentence says what is wrong, and so always stays.
    """
    first, *others = re.split(r'(?<=[.?]) (?=[A-Z"])(?=(?:[^"]*"[^"]*")*[^"]*$)', text)
    kept = [first, *(each for each in others if not COMMAND.search(QUOTED.sub("", each)))]
    return outside_quotes(" ".join(kept), EVERYDAY)
