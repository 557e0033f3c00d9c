"""What the report shows of how a policy was learned, from the records of its metrics."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from nextbest.evaluation.result import Estimate
from nextbest.report import charts

Record = Mapping[str, Any]

MOST_POINTS = 400
CURVES = (
    {"mean_return": "mean return"},
    {"value": "the learner's own estimate of value"},
    {"loss": "loss", "probe_loss": "loss on rows held back"},
    {"change": "change in the weights"},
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
