"""What the checks of a log look at: a sample of its decisions, and the one test that they share.

Each column is held as codes that can be ranked and grouped, whatever its type.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import polars as pl
from numpy.typing import NDArray

from nextbest.arrays import Flags, Floats, Indices
from nextbest.data.layout import ACTION, AVAILABLE, PROPENSITY, REWARD, WEIGHT

FEW_VALUES = 12  # a column with more is a measure, and one with fewer is a set of labels
FEWEST_ROWS = 100  # that must agree, before agreement is more than luck
NEARLY_ALL = 0.998  # of the rows; a pattern that holds in these is exact, but for a few slips
MOST_COMPARED = 8  # the commonest actions, which bound the time that a check takes


def codes_of(cells: pl.Series) -> Indices:
    """Return each cell's place among the sorted values. Blank cells come first."""
    return cells.rank("dense").fill_null(0).to_numpy().astype(np.intp)


def standardised(values: NDArray[np.number]) -> Floats:
    centred = values - values.mean()
    return np.asarray(centred / (centred.std() or 1))


def ranked(codes: Indices) -> Floats:
    """Return the standardised ranks, where ties share their middle one."""
    counts = np.bincount(codes)
    return standardised((counts.cumsum() - counts / 2)[codes])


def group_means(codes: Indices, values: Floats) -> Floats:
    """Return the mean of each row's group."""
    return np.asarray((np.bincount(codes, values) / np.maximum(np.bincount(codes), 1))[codes])


@dataclass(frozen=True, eq=False)
class Feature:
    cells: pl.Series

    @property
    def name(self) -> str:
        return self.cells.name

    @property
    def ordered(self) -> bool:
        return self.cells.dtype.is_numeric()

    @cached_property
    def codes(self) -> Indices:
        return codes_of(self.cells)

    @cached_property
    def counts(self) -> Indices:
        return np.bincount(self.codes)

    @cached_property
    def distinct(self) -> int:
        return int(np.count_nonzero(self.counts))

    def is_steady(self, within: Indices) -> bool:
        """Whether it has one value in each of these groups."""
        return len(np.unique(within * len(self.counts) + self.codes)) == len(np.unique(within))

    def sides(self) -> list[Flags]:
        """Return the sets of rows that an outcome would single out, such as those that are not 0.

        A threshold is not among them: far enough out, any good predictor is always right.
        """
        common = np.flatnonzero(self.counts >= 10)
        if self.distinct > FEW_VALUES or self.ordered:
            atoms = {0, int(self.counts.argmax())} & set(common)
            common = np.array([code for code in atoms if self.counts[code] >= len(self.codes) / 20])
        if self.ordered and 3 < self.distinct <= FEW_VALUES:  # a scale, whose ends are thresholds
            return [self.codes != code for code in common]
        return [side for code in common for side in (self.codes == code, self.codes != code)]


@dataclass(frozen=True, eq=False)
class Evidence:
    rows: pl.DataFrame  # decisions, in the form of layout.py
    features: list[Feature]
    sequential: bool
    labelled: bool  # whether an action is one label or item, rather than amounts or a slate
    unit: Indices  # the same number for rows that are no separate evidence
    context: Sequence[Feature] = ()  # what only the verdict's models see: confounders, and time
    left_out: Sequence[Feature] = ()  # the source's other columns

    @cached_property
    def weight(self) -> Floats:
        return self.rows[WEIGHT].to_numpy()

    @cached_property
    def rows_are_units(self) -> bool:
        return bool(np.bincount(self.unit).max() == 1)

    @cached_property
    def reward(self) -> Feature:
        return Feature(self.rows[REWARD])

    @cached_property
    def action(self) -> Indices:
        """Amounts go by the fifth of their range that the first lies in; slates by first item."""
        action = self.rows[ACTION]
        if self.labelled:
            return action.to_numpy().astype(np.intp)
        first = self.rows.select(pl.concat_list(ACTION).list.first()).to_series()
        codes = codes_of(first)
        return codes * 5 // (codes.max() + 1) if first.dtype.is_float() else codes

    @cached_property
    def propensity(self) -> Floats | None:
        propensity = self.rows[PROPENSITY]
        return (
            None
            if propensity.has_nulls() or not self.labelled
            else propensity.to_numpy().astype(float)
        )

    @cached_property
    def free(self) -> Flags:
        """The rows where there was more than one action to choose from."""
        return np.asarray(self.rows[AVAILABLE].list.len().fill_null(2).to_numpy() > 1)

    @cached_property
    def common_actions(self) -> list[int]:
        return [int(a) for a in np.argsort(-np.bincount(self.action))[:MOST_COMPARED]]

    def z_scores(self, terms: Floats, group: Indices | None = None) -> Floats:
        """Return how many standard errors the terms' sum lies above 0, in each group of rows.

        This is the score test of terms whose mean should be 0, clustered by unit.
        """
        group = np.zeros(len(terms), np.intp) if group is None else group
        if self.rows_are_units:
            squares = np.bincount(group, terms**2)
            return np.asarray(np.bincount(group, terms) / np.sqrt(squares + 1e-300))
        count = group.max() + 1
        sums = np.bincount(self.unit * count + group, terms, (self.unit.max() + 1) * count)
        sums = sums.reshape(-1, count)
        return np.asarray(sums.sum(axis=0) / np.sqrt((sums**2).sum(axis=0) + 1e-300))

    def offers(self, action: int) -> Flags:
        """Return the rows where the action was available."""
        return np.asarray(self.rows[AVAILABLE].list.contains(action).fill_null(True).to_numpy())
