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
from nextbest.errors import Finding
from nextbest.evaluation.diagnostics.evidence import MOST_COMPARED, Evidence, Feature
from nextbest.evaluation.diagnostics.leaks import is_outcome
from nextbest.significance import FEWEST_EFFECTIVE, ROUNDED_PROPENSITY, critical_z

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
    finding: Finding
    explains: bool = False  # whether it accounts for every column that differs by action
    column: Feature | None = None  # where it shows most


def _wrong(message: str, explains: bool = True, column: Feature | None = None) -> Misfit:
    return Misfit(
        Finding("wrong_propensities", message, column.name if column else None, "doubt"),
        explains,
        column,
    )


def check_propensities(evidence: Evidence, log: Log) -> Misfit | None:
    """Propensities that fit the features, the confounders and the time are believed."""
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
            return _wrong(f"The logged propensities do not fit: {said}", column=worst.column)
    failed = [excess for excess in known if excess.errors > critical]
    over_time = [x for x in failed if x.column and x.column.name == log.time]
    if lost := not (over_time or log.counts.get("waiting")) and _lost_rows(evidence, names):
        return Misfit(Finding("lost_rows", lost, str(log.columns.action), "doubt"), explains=True)
    if overall := next((excess for excess in failed if excess.column is None), None):
        return _wrong(_overall(overall, names))
    if failed:
        return _by_column(max(failed, key=_errors), names, log)
    failed = [x for x in left_out if x.errors > critical]
    later = [x.column for x in failed if x.column and not is_outcome(x.column, evidence)]
    if not later:
        return None
    name = later[0].name
    said = (
        f'"{name}" differs by action more than the propensities allow. They fit the features and '
        "are believed, so it is taken to have come after the decision. If it was known before, "
        f"pass --confounders {shlex.quote(name)}."
    )
    return Misfit(Finding("after", said, name, "decided"))


def holds_propensities(column: Feature, evidence: Evidence) -> bool:
    """Whether a column that no flag names is the logged action's probability."""
    if not (evidence.labelled and column.is_measured) or column.cells.has_nulls():
        return False
    chances = column.cells.to_numpy()
    return bool(chances.max() <= 1) and _fits(evidence, chances, [None, *evidence.features[:10]])


def _lost_rows(evidence: Evidence, names: "_Names") -> str:
    """Test an experiment with fixed shares for a sample ratio mismatch, and name the short arm."""
    propensity, action, weight = evidence.propensity, evidence.action, evidence.weight
    assert propensity is not None
    arms, firsts = np.unique(action, return_index=True)
    planned = propensity[firsts]
    is_fixed = (planned[np.searchsorted(arms, action)] == propensity).all()
    if not is_fixed or abs(planned.sum() - 1) > ROUNDED_PROPENSITY or len(arms) > MOST_COMPARED:
        return ""
    if not all(evidence.offers(int(arm)).all() for arm in arms):
        return ""
    # Equal shares stay equal however they were rounded.
    slack = 1 - ROUNDED_PROPENSITY * bool(np.ptp(planned))
    kept = np.bincount(action, weight)[arms] / planned
    short = int(kept.argmin())
    shortfall = weight * (slack * planned[short] / planned.sum() - (action == arms[short]))
    if evidence.z_scores(shortfall)[0] <= critical_z(len(arms)):
        return ""
    lost = 1 - kept[short] / np.delete(kept, short).mean()
    return (
        f"The experiment seems to have lost rows: {names.action(arms[short])} has {lost:.0%} fewer "
        f"than {names.given} implies (a sample ratio mismatch). If a filter or a join dropped "
        "them, the rest are no fair sample, and estimated propensities would only hide that. "
        "Restore them, with a blank reward where it is unknown. Or, if the planned shares were "
        "not kept, correct --propensity."
    )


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


def _by_column(excess: Excess, names: "_Names", log: Log) -> Misfit:
    assert excess.column is not None
    often, name = names.often(excess), excess.column.name
    after = f"Only if it was recorded afterwards, pass --after {shlex.quote(name)}."
    if name == log.time:
        said = f'in a part of the period of "{name}", {often}. The old rule seems to have changed.'
        after = "" if log.columns.time else f" {after}"
        return _wrong(f"The logged propensities do not fit: {said} {WAY_OUT}{after}")
    group = excess.group
    if not excess.column.ordered and group not in (BLANK, OTHERS):
        held = pl.DataFrame([excess.column.cells.cast(pl.String), names.customers.alias(EPISODE)])
        group = group if group in common_labels(held)[name] else "one of its rare labels"
    return _wrong(
        f'The logged propensities do not fit the column "{name}". Where "{name}" is {group}, '
        f"{often}. If it was known before the decision, they are wrong, and leaving it out would "
        f"only hide that. {WAY_OUT} {after}",
        explains=False,
        column=excess.column,
    )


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
