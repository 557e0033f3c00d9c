"""All that the report shows beside the verdict: its data, the policy, and how that was learned."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import date, timedelta
from typing import Any, Self

import polars as pl

from nextbest.data.layout import STEP, WEIGHT
from nextbest.data.log import Log
from nextbest.data.survey import survey
from nextbest.evaluation.kinds.kind import DoseResponse
from nextbest.evaluation.result import Estimate
from nextbest.evaluation.target import Target
from nextbest.evaluation.verdict import Assessment
from nextbest.evaluation.wording import on_estimators
from nextbest.progress import advance
from nextbest.report import charts
from nextbest.report.sketch import Contrast, Sketch, contrast, sketch

Record = Mapping[str, Any]
MOST_POINTS = 400
CURVES = (
    {"mean_return": "mean return"},
    {"value": "the learner's own estimate of value"},
    {"loss": "loss", "probe_loss": "loss on rows held back"},
    {"change": "change in the weights"},
)


@dataclass(frozen=True)
class Provenance:
    source: str
    decisions: int
    episodes: int
    represented: float  # episodes, by their sampling weights
    waiting: int  # decisions that were left out for want of their reward
    period: tuple[date, date] | None  # of the first and the last row, where times are dates
    roles: dict[str, str]  # as `Log.roles` gives them
    flags: dict[str, Any]

    @classmethod
    def of(cls, log: Log, features: list[str] | None = None) -> Self:
        """`features` are the policy's, which need not be all of the log's."""
        weights = log.parts.select(pl.col(WEIGHT).filter(pl.col(STEP) == 0).sum())
        roles = log.roles()
        if features is not None:
            unused = (name for name in log.features if name not in features)
            roles |= dict.fromkeys(unused, "confounder") | dict.fromkeys(features, "feature")
        return cls(
            log.table.name,
            log.size.decisions,
            log.size.episodes,
            float(weights.to_series().sum()),
            log.counts.get("waiting", 0),
            _period(log),
            roles,
            log.columns.given(),
        )

    def named(self, *roles: str) -> list[str]:
        return [name for name, role in self.roles.items() if role in roles]

    @property
    def days(self) -> int | None:
        return (self.period[1] - self.period[0]).days + 1 if self.period else None


def _period(log: Log) -> tuple[date, date] | None:
    if (name := log.columns.time) is None:
        return None
    reading = survey(log.table, {name: "order"}, log.spellings)[name]
    if reading.kind != "date":
        return None
    ends = log.table.frame.select(first=reading.value.min(), last=reading.value.max())
    first, last = (
        date(1970, 1, 1) + timedelta(days // 1) for days in log.table.collect(ends).row(0)
    )
    return first, last


@dataclass(frozen=True)
class ReportContents:
    policy: str
    against: str | None
    scope: str  # which episodes were judged
    costs: dict[str, float | str]
    data: Provenance
    protected: list[str]
    sketch: Sketch
    contrast: Contrast | None = None
    responses: list[DoseResponse] = field(default_factory=list)
    technical: list[str] = field(default_factory=list)  # the warnings that only analysts see
    title: str | None = None

    @classmethod
    def of(
        cls,
        log: Log,
        scope: str,
        target: Target,
        against: Target | None = None,
        assessment: Assessment | None = None,
    ) -> Self:
        """`log` is the whole of it, of which the assessment may have had a part."""
        advance("Writing the report")
        run = target.policy.manifest if target.policy else None
        contents = cls(
            target.served.description,
            against.description if against else None,
            scope,
            run.costs if run else {},
            Provenance.of(log, list(run.inputs) if run else None),
            log.grouped("protected"),
            sketch(log, target, assessment),
        )
        if assessment is None:
            return contents
        scores = assessment.scores
        return replace(
            contents,
            contrast=contrast(scores),
            responses=scores.nuisances.ratios.responses(scores.log, scores.sample, target.served),
            technical=list(map(log.worded, on_estimators(assessment))),
        )


@dataclass(frozen=True)
class Training:
    notes: list[str] = field(default_factory=list)
    facts: dict[str, Any] = field(default_factory=dict)
    race: list[dict[str, Any]] = field(default_factory=list)
    weights: dict[str, dict[str, float]] = field(default_factory=dict)
    curves: list[charts.Figure] = field(default_factory=list)

    @property
    def actions(self) -> list[str]:
        """The columns of the table of weights."""
        return list(dict.fromkeys(action for row in self.weights.values() for action in row))


def summarise(records: Sequence[Record]) -> Training | None:
    stops = [record for record in records if record.get("event") == "stop"]
    if not stops:
        return None
    details = dict(stops[-1].get("details") or {})
    notes = [note for note in (details.pop("rule", None), stops[-1].get("reason")) if note]
    race = [
        entry | {"estimate": Estimate(entry["lift"], entry["low"], entry["high"])}
        for entry in details.pop("race", [])
    ]
    weights = details.pop("weights", {})
    facts = {
        name.replace("_", " "): value
        for name, value in details.items()
        if isinstance(value, str | int | float)
    }
    curves = [
        charts.curves(range(1, len(values) + 1), {title: values}, "round")
        for title, values in details.get("curves", {}).items()
        if len(values) > 1
    ]
    return Training(notes, facts, race, weights, curves + _curves(records))


def _curves(records: Sequence[Record]) -> list[charts.Figure]:
    """Draw the last fit that made updates, which is the one that was kept."""
    starts = [n for n, record in enumerate(records) if record.get("event") == "start"]
    fit = records[starts[-1]].get("fit") if starts else None
    updates = [r for r in records if r.get("event") == "update" and r.get("fit") == fit]
    along = next((name for name in ("steps", "updates") if updates and name in updates[0]), None)
    if along is None:
        return []
    # A resumed run repeats the updates since its checkpoint.
    latest = {record[along]: record for record in updates}
    steps = sorted(latest)[:: len(latest) // MOST_POINTS + 1]
    drawn = (
        {title: [latest[step].get(key) for step in steps] for key, title in group.items()}
        for group in CURVES
    )
    filled = ({t: v for t, v in each.items() if any(x is not None for x in v)} for each in drawn)
    return [charts.curves(steps, series, along) for series in filled if series]
