"""Whether logged propensities fit the logged actions, and if not, which mistake was made.

With true propensities, the rows that took an action, each counted 1 / propensity times, stand for
all the rows where it had a chance. So in no group of rows that was known beforehand can they come
to more than the group itself.
"""

import shlex
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import polars as pl

from nextbest.arrays import Floats
from nextbest.data.groups import BLANK, OTHERS, strata_of
from nextbest.data.layout import EPISODE
from nextbest.data.log import Log
from nextbest.data.privacy import common_labels, customers_of
from nextbest.evaluation.diagnostics.evidence import Evidence, Feature
from nextbest.evaluation.diagnostics.leaks import shows_action
from nextbest.models.significance import FEWEST_EFFECTIVE, ROUNDED_PROPENSITY, critical_z

WAY_OUT = "Correct --propensity, or leave it out to have the probabilities estimated."


class Excess(NamedTuple):
    """How much more often an action was taken than its propensities allow, in its worst group."""

    errors: float  # standard errors beyond what rounding explains
    times: float = 1.0  # as often as the propensities allow
    action: int = 0
    column: Feature | None = None
    group: str = ""
    groups: int = 1  # that were tested


class Misfit(NamedTuple):
    message: str
    sure: bool = True  # whether the verdict must be withheld
    explains: bool = False  # whether it accounts for every column that differs by action
    column: Feature | None = None  # where it shows most


def check_propensities(evidence: Evidence, log: Log) -> Misfit | None:
    if (propensity := evidence.propensity) is None:
        return None
    names = _Names(log, customers_of(evidence.rows))
    known, left_out = (
        list(_excesses(evidence, propensity, columns))
        for columns in ([None, *evidence.context, *evidence.features], evidence.left_out)
    )
    critical = critical_z(sum(excess.groups for excess in (*known, *left_out)))
    worst = max([*known, *left_out], key=_errors, default=Excess(0))
    for reading, said in _mistakes(evidence, propensity, names):
        wrong = worst.errors > critical or _miscalibration(evidence, propensity) > critical_z(4)
        if wrong and _fits(evidence, reading, [None, worst.column]):
            return Misfit(f"The logged propensities do not fit: {said}", True, True, worst.column)
    failed = [excess for excess in known if excess.errors > critical]
    if overall := next((excess for excess in failed if excess.column is None), None):
        return Misfit(_overall(overall, names), explains=True)
    if failed:
        return _by_column(max(failed, key=_errors), names, log)
    failed = [x for x in left_out if x.errors > critical and not _is_outcome(x, evidence)]
    return _by_column(max(failed, key=_errors), names, log, sure=False) if failed else None


def _errors(excess: Excess) -> float:
    return excess.errors


def _excesses(
    evidence: Evidence, propensity: Floats, columns: Sequence[Feature | None]
) -> Iterator[Excess]:
    """Yield the largest for each column and action. None stands for all the rows as one group."""
    counts = np.bincount(evidence.action)
    common = [action for action in evidence.common_actions if counts[action] >= FEWEST_EFFECTIVE]
    offered = {action: evidence.weight * evidence.offers(action) for action in common}
    overs = {
        a: offered[a] * ((evidence.action == a) / propensity - 1 - ROUNDED_PROPENSITY)
        for a in common
    }
    for column in columns:
        groups, group = [""], np.zeros(len(propensity), np.intp)
        if column is not None:
            groups, group = strata_of(column.cells, "number" if column.ordered else "label")
        for action, weight in offered.items():
            errors = evidence.z_scores(overs[action], group)
            worst = group == (at := int(errors.argmax()))
            times = 1 + ROUNDED_PROPENSITY + overs[action] @ worst / (weight @ worst or 1)
            yield Excess(float(errors[at]), float(times), action, column, groups[at], len(groups))


def _miscalibration(evidence: Evidence, propensity: Floats) -> float:
    """Return the larger of the two-sided z of a calibration's level and of its slope.

    With two actions, each row tells the chance of both, and that must foretell the action.
    """
    if len(pair := np.unique(evidence.action)) != 2:
        return 0.0
    first, weight = evidence.action == pair[0], evidence.weight * evidence.free
    chance = np.where(first, propensity, 1 - propensity).round(6)
    missed = weight * (first - chance)
    centred = (chance - np.average(chance, weights=weight + 1e-300)).round(6)
    return max(abs(float(evidence.z_scores(missed * by)[0])) for by in (1, centred))


def _fits(evidence: Evidence, reading: Floats, columns: Sequence[Feature | None]) -> bool:
    if reading.min() <= 0 or _miscalibration(evidence, reading) > critical_z():
        return False
    return all(each.errors < critical_z() for each in _excesses(evidence, reading, columns))


def _mistakes(
    evidence: Evidence, propensity: Floats, names: "_Names"
) -> Iterator[tuple[Floats, str]]:
    """Yield the usual mistakes: the propensities that each implies, and how to mend it."""
    if len(pair := np.unique(evidence.action)) != 2:
        return
    needed = "It must be the chance of the action that was taken"
    for one, other in (pair[::-1], pair):
        named, rest = names.action(one), names.action(other)
        yield (
            np.where(evidence.action == one, propensity, 1 - propensity),
            f"{names.given} seems to be the chance of {named} in every row, as uplift tools write "
            f"it. {needed}, so write 1 minus it in the rows of {rest}, or leave out --propensity "
            "to have the probabilities estimated.",
        )
    yield (
        1 - propensity,
        f"{names.given} seems to be the chance of the action that was not taken. {needed}, so "
        "write 1 minus it, or leave out --propensity to have the probabilities estimated.",
    )


def _overall(excess: Excess, names: "_Names") -> str:
    return (
        f"The logged propensities do not fit the logged actions: {names.often(excess)}. "
        "The usual causes are a share that was planned and not kept, the chance of the likeliest "
        f"action written in every row, and rows that were dropped without a --weight. {WAY_OUT}"
    )


def _by_column(excess: Excess, names: "_Names", log: Log, sure: bool = True) -> Misfit:
    assert excess.column is not None
    often = names.often(excess)
    if (name := excess.column.name) == log.columns.time:
        said = f"in a part of the log's period, {often}. The old rule seems to have changed."
        return Misfit(f"The logged propensities do not fit: {said} {WAY_OUT}", explains=True)
    group = excess.group
    if not excess.column.ordered and group not in (BLANK, OTHERS):
        held = pl.DataFrame([excess.column.cells.cast(pl.String), names.customers.alias(EPISODE)])
        group = group if group in common_labels(held)[name] else "one of its rare labels"
    said = f'Where "{name}" is {group}, {often}.'
    if not sure:
        return Misfit(
            f"{said} That is as it should be if the column was recorded after the decision. If it "
            "was known before, the propensities are wrong, and so is the verdict: name it in "
            f"--confounders. {WAY_OUT}",
            sure=False,
        )
    return Misfit(
        f'The logged propensities do not fit the column "{name}". {said} If it was known before '
        f"the decision, they are wrong, and leaving it out would only hide that. {WAY_OUT} Only "
        f"if it was recorded afterwards, leave it out with --ignore {shlex.quote(name)}.",
        column=excess.column,
    )


def _is_outcome(excess: Excess, evidence: Evidence) -> bool:
    """Whether the column follows from the action, or from the reward as a visit does a sale."""
    assert excess.column is not None
    if excess.column.is_steady(evidence.action) or shows_action(excess.column, evidence):
        return True
    usual, other = (each.codes == each.counts.argmax() for each in (excess.column, evidence.reward))
    if min(usual.mean(), other.mean()) < 0.3 or other.all():
        return False
    return not (usual & ~other).any() or not (other & ~usual).any()


class _Names:
    def __init__(self, log: Log, customers: pl.Series) -> None:
        self.customers = customers  # of the rows that are checked
        given = log.columns.propensity
        self.given = f'"{given}"' if isinstance(given, str) else f"--propensity {given:.3g}"
        self._names = log.actions.by_index(None) if log.items is None else log.item_names

    def often(self, excess: Excess) -> str:
        action = self.action(excess.action)
        return f"{action} was taken {excess.times:.2f} times as often as {self.given} allows"

    def action(self, index: int) -> str:
        return f'"{self._names[int(index)]}"'
