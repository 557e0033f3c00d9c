"""One HTML file that works offline."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from plotly.offline import get_plotlyjs

from nextbest.evaluation import wording
from nextbest.evaluation.contrast import Contrast
from nextbest.evaluation.estimators.registry import ESTIMATORS
from nextbest.evaluation.result import Evaluation
from nextbest.files import write_whole
from nextbest.report import charts
from nextbest.report.training import Record, summarise


@dataclass(frozen=True)
class Names:
    policy: str
    scope: str  # which episodes were judged
    reward: str
    against: str | None = None


def write_report(
    path: Path,
    evaluation: Evaluation,
    names: Names,
    contrast: Contrast | None = None,
    records: Sequence[Record] = (),
) -> None:
    """`records` are those of the run's metrics.jsonl."""
    old = "the other run" if evaluation.against else "the old rule"
    page = render(
        "report.html.j2",
        found=evaluation,
        names=names,
        old=old,
        contrast=contrast,
        training=summarise(records),
        charts=_charts(evaluation, names, contrast, old),
        colour=charts.VERDICT_COLOURS[evaluation.verdict],
        words=wording,
        methods={each.name: each.method for each in ESTIMATORS},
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
    return pages.get_template(template).render(plotly=get_plotlyjs(), **values)


def _charts(
    found: Evaluation, names: Names, contrast: Contrast | None, old: str
) -> dict[str, charts.Figure | None]:
    unit, colour = f"{names.reward} per episode", charts.VERDICT_COLOURS[found.verdict]
    estimates = {wording.TITLES[name]: each for name, each in found.estimates.items()}
    colours = [charts.NEW if name == found.estimator else charts.OLD for name in found.estimates]
    baseline = (found.against or found.logged).value
    drawn = {
        "lift": charts.intervals({"lift": found.lift}, [colour], f"gain in {unit}", 0),
        "estimators": charts.intervals(estimates, colours, unit, baseline),
    }
    if contrast:
        shares = {old: contrast.old, "the new policy": contrast.new}
        drawn["actions"] = charts.bars(contrast.bars, shares, "share of decisions")
        drawn["overlap"] = charts.overlap(contrast)
    return drawn
