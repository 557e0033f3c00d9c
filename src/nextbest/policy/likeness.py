"""Checks that new rows are like those that a policy learned from, and the warnings that follow.

A narrow table, such as one week or one segment, lies within the log or just beyond it, and passes.
A column in other units, or with other labels, is refused where that is plain, and otherwise named.
A single request is always answered, with a notice of what was probably not meant.
"""

import logging
import math
import re
import time
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import polars as pl

from nextbest.arrays import Floats
from nextbest.data.features import flattened
from nextbest.data.table import fold
from nextbest.errors import InputError, listing
from nextbest.policy.features.profile import ColumnProfile
from nextbest.policy.manifest import Manifest
from nextbest.progress import note

# The thresholds are judgements, and no learned policy or verdict depends on them. They must refuse
# a change of units and pass a narrow table; tests/policy/test_likeness.py holds cases of both.
SAMPLE = 2_000  # rows of each batch that are looked at; a share is then known to about 2 points
# A number is far out at this many times the size of the log's outermost stored quantile. In one
# row alone, it must be an order of magnitude, the least that a change of metric units makes.
FAR, FAR_ALONE = 2, 10
NAMED, REFUSED = 0.05, 0.5  # shares of a column's cells: 1 in 20 warns, and a majority refuses
FEWEST_VALUES = 10  # distinct numbers; fewer may be the next weeks or years of a counter
FEWEST_CONSTANT = 200  # rows; so many are not all 0 by chance, where 1 in 20 was not
FEWEST_QUANTILES = 20  # fewer, from a log of under 200 rows, say little of its range
RESCALED = 5  # times off, for a column with the log's shape; half of 10, to allow for real change
# Two samples have one shape within this Kolmogorov-Smirnov distance. It is the 5% critical value
# for 200 rows, 1.36 / sqrt(200).
SAME_SHAPE = 0.1

NoticeKind = Literal[
    "unknown_action",
    "unknown_history",
    "no_available",
    "no_features",
    "missing_feature",
    "out_of_range",
    "time_zone",
]
Notices = dict[NoticeKind, str]
QUIET_SECONDS = 60  # between two lines of the log about one kind of notice


@dataclass(frozen=True)
class Difference:
    column: str
    how: str
    refused: bool = False  # whether no narrow table would look like this, or it is only a warning


def checked(
    batches: Iterable[pl.DataFrame], name: str, run: Manifest, drifting: Collection[str]
) -> Iterator[pl.DataFrame]:
    """Pass batches on. Before the last, refuse or warn of columns that are unlike the log's."""
    kinds = {n: kind for n, kind in run.features.items() if n not in drifting}
    samples, last = [], None
    for batch in batches:
        if last is not None:
            yield last
        last = batch
        samples.append(batch.select(kinds.keys()).gather_every(len(batch) // SAMPLE + 1))
    if last is None:
        return
    differences = list(_differences(pl.concat(samples), run)) if kinds and run.profile else []
    if first := next((each for each in differences if each.refused), None):
        raise InputError(
            f'{name}: "{first.column}" is not as it was in the log: {first.how}. Give it in the '
            f"log's units and spelling. If it has really changed, train again, or pass "
            f'--drifting "{first.column}".'
        )
    for each in differences:
        note(f'warning: "{each.column}" is not as it was in the log: {each.how}.')
    yield last


def _differences(rows: pl.DataFrame, run: Manifest) -> Iterator[Difference]:
    assert run.profile is not None
    for cells in rows:
        kind, was = run.features[cells.name], run.profile.columns.get(cells.name)
        if was is None or kind not in ("number", "label") or not len(cells):
            continue
        filled = cells.filter(cells.is_finite() if kind == "number" else cells != "")
        blank = 1 - len(filled) / len(cells)
        if blank > REFUSED and was.missing < NAMED and len(cells) >= FEWEST_VALUES:
            yield Difference(cells.name, f"it is blank in {blank:.0%} of the rows")
        if not len(filled):
            continue
        if kind == "number":
            yield from _of_numbers(cells.name, filled.to_numpy(), np.array(was.quantiles))
        else:
            yield from _of_labels(filled, was, run)


def _of_numbers(name: str, now: Floats, was: Floats) -> Iterator[Difference]:
    """Sizes are compared, since a change of units keeps 0 and the sign as they are."""
    if len(was) < FEWEST_QUANTILES:
        return
    zeros = np.mean(now == 0)
    if zeros > REFUSED and len(now) >= FEWEST_VALUES and np.mean(was == 0) < NAMED:
        yield Difference(name, f"it is 0 in {zeros:.0%} of the rows")
    elif zeros == 1 and len(now) >= FEWEST_CONSTANT and np.mean(was != 0) >= NAMED:
        yield Difference(name, "it is 0 in every row, as if it were filled in after the decision")
    sizes, was_sizes = np.sort(np.abs(now[now != 0])), np.sort(np.abs(was[was != 0]))
    if not (len(sizes) and len(was_sizes)):
        return
    low, high = np.quantile(now, [0.05, 0.95])
    how = (
        f"most rows are between {low:.4g} and {high:.4g}, and nearly all of the log's were between "
        f"{was[0]:.4g} and {was[-1]:.4g}"
    )

    def beyond(times: float) -> float:
        small = np.mean(sizes < was_sizes[0] / times) * _is_apart_from_0(was_sizes)
        return float(small + np.mean(sizes > times * was_sizes[-1]))

    varied = len(np.unique(sizes)) >= FEWEST_VALUES
    if (far := beyond(FAR)) >= REFUSED:
        yield Difference(name, how, varied or beyond(FAR_ALONE) >= REFUSED)
    elif varied and _is_rescaled(sizes, was_sizes):
        yield Difference(name, how, not _may_be_a_range(sizes, was_sizes))
    elif far >= NAMED and len(sizes) * far >= FEWEST_VALUES:
        yield Difference(name, f"{far:.0%} of its values are far outside the log's range")
    elif varied and np.mean((now < was[0]) | (now > was[-1])) >= REFUSED:
        yield Difference(name, how)


def _is_rescaled(now: Floats, was: Floats) -> bool:
    """Whether sorted sizes have the shape of the log's, at quite another scale."""
    factor = np.median(was) / np.median(now)
    return bool(max(factor, 1 / factor) >= RESCALED and _distance(now * factor, was) <= SAME_SHAPE)


def _may_be_a_range(now: Floats, was: Floats) -> bool:
    """Whether the log's own rows in that range may look the same, as new customers' tenures do."""
    within = was[(was >= now[0]) & (was <= now[-1])]
    if len(within) < FEWEST_VALUES:  # so narrow a range would be nearly flat
        within = np.linspace(now[0], now[-1], SAMPLE)
    return not _is_apart_from_0(was) and _distance(now, within) <= SAME_SHAPE + 1 / len(within)


def _distance(one: Floats, other: Floats) -> float:
    """Return the Kolmogorov-Smirnov distance between two sorted samples."""
    points = np.concatenate([one, other])
    shares = [np.searchsorted(each, points, "right") / len(each) for each in (one, other)]
    return float(np.abs(shares[0] - shares[1]).max())


def _of_labels(now: pl.Series, was: ColumnProfile, run: Manifest) -> Iterator[Difference]:
    frequent = sum(was.shares.values()) + sum(was.hidden.values())
    if 1 - was.missing - frequent > NAMED:  # rare labels were usual, as ids are
        return
    new = now.filter(pl.Series(run.encoder.vocabularies[now.name].code(now) == 0))
    if (share := len(new) / len(now)) >= NAMED:
        labels, common = new.unique(maintain_order=True), run.common_labels(now.name)
        had = (
            listing([label for label in was.shares if label in common][:3]) if common else "others"
        )
        how = (
            f"{share:.0%} of its labels are new, such as {listing(labels.str.head(40).head(3))}, "
            f"where the log had {had}"
        )
        # A single new label may be a new shop's, and those that count on may be the next weeks.
        forms = {re.sub(r"\d+", "0", label) for label in was.shares}
        counts_on = not forms or all(re.sub(r"\d+", "0", label) in forms for label in labels)
        yield Difference(now.name, how, share >= REFUSED and len(labels) > 1 and not counts_on)


class RowCheck:
    """What one row can show: a feature that it lacks, or a number far from all of the log's."""

    def __init__(self, run: Manifest) -> None:
        columns = run.profile.columns if run.profile else {}
        self._features = {name: fold(name) for name in run.features}
        keys, own = self._features.values(), run.columns
        roles = (own.action, own.reward, own.episode, own.time, own.available, own.unit)
        others = (
            *own.ignore,
            *own.after,
            *own.protected,
            *own.segments,
            *own.confounders,
            *filter(None, roles),
        )
        self._known = {*keys, *map(_whole, keys), *map(fold, others)}
        self._always = {name for name, was in columns.items() if not was.missing}
        self._ranges = [
            (name, *_plausible(was.quantiles), was.quantiles)
            for name, was in columns.items()
            if run.features.get(name) == "number" and any(was.quantiles)
            if len(was.quantiles) >= FEWEST_QUANTILES
        ]

    def lacking(self, row: Mapping[str, Any]) -> str | None:
        if self._features.keys() <= set(row.keys()):
            return None
        flat = flattened(row)
        # A list of numbers or a mapping that is blank as a whole stands for its parts.
        absent = [n for n, key in self._features.items() if not {key, _whole(key)} & flat.keys()]
        strangers = [str(key) for key in row.keys() if fold(str(key)) not in self._known]  # noqa: SIM118 (pandas)
        if absent and strangers:
            return (
                f"The row lacks {listing(absent, 5)}, which counts as missing, and holds "
                f"{listing((key[:80] for key in strangers), 5)}, which the policy does not read. "
                "Was one renamed?"
            )
        if unusual := [name for name in absent if name in self._always]:
            return f"The row lacks {listing(unusual, 5)}, which the log never did."
        return None

    def far(self, cells: Mapping[str, Any]) -> str | None:
        for name, least, most, was in self._ranges:
            if (size := abs(cells[name])) > most or 0 < size < least:
                return (
                    f'"{name}" is {cells[name]:.4g}, where the log\'s ran from about {was[0]:.4g} '
                    f"to {was[-1]:.4g}. Is it in other units?"
                )
        return None


def _whole(key: str) -> str:
    return key.partition(".")[0]


def _plausible(quantiles: tuple[float, ...]) -> tuple[float, float]:
    """Return the least and the most that the size of a single value may be."""
    sizes = np.sort(np.abs([each for each in quantiles if each]))
    return float(sizes[0] / FAR_ALONE * _is_apart_from_0(sizes)), float(sizes[-1] * FAR_ALONE)


def _is_apart_from_0(sizes: Floats) -> bool:
    """Whether sorted sizes keep so clear of 0 that a far smaller one would be a surprise."""
    return bool(sizes[0] * FAR * FAR_ALONE > np.median(sizes))


class NoticeLog:
    """Logs each kind of notice at most once a minute."""

    def __init__(self) -> None:
        self._logged: dict[str, float] = {}

    def add(self, notices: Notices) -> None:
        for kind, message in notices.items():
            if (now := time.monotonic()) - self._logged.get(kind, -math.inf) > QUIET_SECONDS:
                self._logged[kind] = now
                logging.getLogger("nextbest").warning("warning: %s", message)
