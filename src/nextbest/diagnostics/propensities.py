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

from nextbest.actions.choices import Choices
from nextbest.arrays import Floats, Indices
from nextbest.diagnostics.evidence import Evidence, Feature
from nextbest.diagnostics.leaks import shows_action
from nextbest.logs.groups import BLANK, OTHERS, strata_of
from nextbest.logs.log import Log
from nextbest.logs.privacy import common_labels, customers_of
from nextbest.tables.layout import EPISODE

# Standard errors. Some hundreds of groups are tried. A named mistake needs less, as a second
# reading of the column must also fit.
SURE, LIKELY, FITS = 4.5, 3.5, 3.0
ROUNDING = 0.02  # by which rounded propensities may be off
MOST_COMPARED = 8  # actions
FEWEST_TAKEN = 30  # rows of an action
WAY_OUT = "Correct --propensity, or leave it out to have the probabilities estimated."


class Excess(NamedTuple):
    """Of one action, in one group of rows."""

    errors: float  # standard errors beyond what rounding explains
    times: float = 1.0  # as often as the propensities allow
    action: int = 0
    column: Feature | None = None
    group: str = ""


class Misfit(NamedTuple):
    message: str
    sure: bool = True  # whether the verdict must be withheld
    explains: bool = False  # whether it accounts for every column that differs by action
    column: Feature | None = None  # where it shows most


def check_propensities(evidence: Evidence, log: Log) -> Misfit | None:
    if (propensity := evidence.propensity) is None:
        return None
    names = _Names(log, customers_of(evidence.rows))
    seen = [None, *evidence.context, *evidence.features]
    own, left_out = (
        list(_excesses(evidence, propensity, each)) for each in (seen, evidence.left_out)
    )
    worst = max([*own, *left_out], key=_errors, default=Excess(0))
    for reading, said in _mistakes(evidence, propensity, names):
        wrong = worst.errors > LIKELY or _miscalibration(evidence, propensity) > LIKELY
        if wrong and _fits(evidence, reading, [None, worst.column]):
            return Misfit(f"The logged propensities do not fit: {said}", True, True, worst.column)
    if found := next((each for each in own if each.column is None and each.errors > SURE), None):
        return Misfit(_overall(found, names), explains=True)
    if (found := max(own, key=_errors, default=Excess(0))).errors > SURE:
        return _by_column(found, names, log)
    unseen = [each for each in left_out if each.errors > SURE and not _is_outcome(each, evidence)]
    return _by_column(max(unseen, key=_errors), names, log, sure=False) if unseen else None


def _errors(excess: Excess) -> float:
    return excess.errors


def _excesses(
    evidence: Evidence, propensity: Floats, columns: Sequence[Feature | None]
) -> Iterator[Excess]:
    """The largest for each column and action. None stands for all the rows as one group."""
    counts = np.bincount(evidence.action)
    common = [a for a in np.argsort(-counts)[:MOST_COMPARED].tolist() if counts[a] >= FEWEST_TAKEN]
    offered = {action: evidence.weight * evidence.offers(action) for action in common}
    overs = {a: offered[a] * ((evidence.action == a) / propensity - 1 - ROUNDING) for a in common}
    for column in columns:
        groups, group = [""], np.zeros(len(propensity), np.intp)
        if column is not None:
            groups, group = strata_of(column.cells, "number" if column.ordered else "label")
        for action, weight in offered.items():
            errors = _standard_errors(overs[action], group, evidence)
            own = group == (at := int(errors.argmax()))
            times = 1 + ROUNDING + overs[action] @ own / (weight @ own or 1)
            yield Excess(float(errors[at]), float(times), action, column, groups[at])


def _standard_errors(terms: Floats, group: Indices, evidence: Evidence) -> Floats:
    """How many each group's sum lies above 0. The rows of a unit count together."""
    if evidence.rows_are_units:
        squares = np.bincount(group, terms**2)
        return np.asarray(np.bincount(group, terms) / np.sqrt(squares + 1e-300))
    count = group.max() + 1
    sums = np.bincount(evidence.unit * count + group, terms, (evidence.unit.max() + 1) * count)
    sums = sums.reshape(-1, count)
    return np.asarray(sums.sum(axis=0) / np.sqrt((sums**2).sum(axis=0) + 1e-300))


def _miscalibration(evidence: Evidence, propensity: Floats) -> float:
    """With two actions, each row tells the chance of both, and that must foretell the action."""
    if len(pair := np.unique(evidence.action)) != 2:
        return 0.0
    first, weight = evidence.action == pair[0], evidence.weight * evidence.free
    chance = np.where(first, propensity, 1 - propensity).round(6)
    missed, one = weight * (first - chance), np.zeros(len(chance), np.intp)
    centred = (chance - np.average(chance, weights=weight + 1e-300)).round(6)
    return max(abs(float(_standard_errors(missed * by, one, evidence)[0])) for by in (1, centred))


def _fits(evidence: Evidence, reading: Floats, columns: Sequence[Feature | None]) -> bool:
    if reading.min() <= 0 or _miscalibration(evidence, reading) > FITS:
        return False
    return all(each.errors < FITS for each in _excesses(evidence, reading, columns))


def _mistakes(
    evidence: Evidence, propensity: Floats, names: "_Names"
) -> Iterator[tuple[Floats, str]]:
    """The usual ones, each with the propensities that it would imply."""
    if len(pair := np.unique(evidence.action)) != 2:
        return
    needed = "It must be the chance of the action that was taken"
    for one, other in (pair[::-1], pair):
        own, rest = names.action(one), names.action(other)
        yield (
            np.where(evidence.action == one, propensity, 1 - propensity),
            f"{names.given} seems to be the chance of {own} in every row, as uplift tools write "
            f"it. {needed}, so write 1 minus it in the rows of {rest}, or leave out --propensity "
            "to have the probabilities estimated.",
        )
    yield (
        1 - propensity,
        f"{names.given} seems to be the chance of the action that was not taken. {needed}, so "
        "write 1 minus it, or leave out --propensity to have the probabilities estimated.",
    )


def _overall(found: Excess, names: "_Names") -> str:
    return (
        f"The logged propensities do not fit the logged actions: {names.often(found)}. "
        "The usual causes are a share that was planned and not kept, the chance of the likeliest "
        f"action written in every row, and rows that were dropped without a --weight. {WAY_OUT}"
    )


def _by_column(found: Excess, names: "_Names", log: Log, sure: bool = True) -> Misfit:
    assert found.column is not None
    often = names.often(found)
    if (name := found.column.name) == log.columns.time:
        said = f"in a part of the log's period, {often}. The old rule seems to have changed."
        return Misfit(f"The logged propensities do not fit: {said} {WAY_OUT}", explains=True)
    group = found.group
    if not found.column.ordered and group not in (BLANK, OTHERS):
        held = pl.DataFrame([found.column.cells.cast(pl.String), names.customers.alias(EPISODE)])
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
        column=found.column,
    )


def _is_outcome(found: Excess, evidence: Evidence) -> bool:
    """Whether it follows from the action, or goes with the reward as no visit with no sale."""
    assert found.column is not None
    if found.column.is_steady(evidence.action) or shows_action(found.column, evidence):
        return True
    own, other = (each.codes == each.counts.argmax() for each in (found.column, evidence.reward))
    if min(own.mean(), other.mean()) < 0.3 or other.all():
        return False
    return not (own & ~other).any() or not (other & ~own).any()


class _Names:
    def __init__(self, log: Log, customers: pl.Series) -> None:
        self.customers = customers  # of the rows that are checked
        given = log.columns.propensity
        self.given = f'"{given}"' if isinstance(given, str) else f"--propensity {given:.3g}"
        self._labels = log.actions.labels if isinstance(log.actions, Choices) else None
        self._keys = pl.Series([]) if log.items is None else log.item_names

    def often(self, found: Excess) -> str:
        action = self.action(found.action)
        return f"{action} was taken {found.times:.2f} times as often as {self.given} allows"

    def action(self, index: int) -> str:
        return f'"{(self._labels or self._keys)[int(index)]}"'
