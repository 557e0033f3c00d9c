"""What the checks of a log look at: a sample of its decisions, and the one test that they share.

Each column is held as codes that can be ranked and grouped, whatever its type.
"""

import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import compress

import numpy as np
import polars as pl
from numpy.typing import NDArray
from scipy.special import chdtrc, ndtri

from nextbest import memory
from nextbest.arrays import Flags, Floats, Indices
from nextbest.data.kinds import Kind
from nextbest.data.layout import (
    ACTION,
    AVAILABLE,
    MOST_EXACT,
    PROPENSITY,
    REWARD,
    TIME,
    UNIT,
    WEIGHT,
)
from nextbest.data.log import EPISODE_NUMBER, TEXTS, Log
from nextbest.data.past import own_features
from nextbest.data.spellings import label
from nextbest.data.survey import survey
from nextbest.data.table import Table
from nextbest.errors import InputError
from nextbest.parallel import cached_property, side_by_side
from nextbest.significance import FEWEST_EFFECTIVE

FEW_VALUES = 12  # a column with more is a measure, and one with fewer is a set of labels
FEWEST_ROWS = 100  # that must agree, before agreement is more than luck
NEARLY_ALL = 0.998  # of the rows; a pattern that holds in these is exact, but for a few slips
MOST_COMPARED = 8  # the commonest actions, which bound the time that a check takes
MOST_ROWS = 60_000  # enough to see a leak that touches one row in a hundred
MOST_UNUSED = 60  # columns that are read again, only to be checked
MOST_LINEAR = 30  # columns of a linear model of the reward
BINS = 10  # of a measure
ID_NAME = re.compile(r"(^|[\W_])(?i:id|uuid|guid|key|no|number|index)$|[a-z](Id|ID)$")


def codes_of(cells: pl.Series) -> Indices:
    """Return each cell's place among the sorted values. Blank cells come first."""
    return cells.rank("dense").fill_null(0).to_numpy().astype(np.intp)


def count_distinct(codes: Indices) -> int:
    return int(np.count_nonzero(np.bincount(codes)))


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


def partialled(targets: Floats, design: Floats, weight: Floats) -> Floats:
    """Return the residuals of each target column after weighted least squares on the design."""
    weighted = design.T * weight
    slopes = np.linalg.lstsq(weighted @ design, weighted @ targets, rcond=1e-10)[0]
    return np.asarray(targets - design @ slopes)


@dataclass(frozen=True, eq=False)
class Feature:
    cells: pl.Series
    kind: Kind = "number"
    reading: pl.Expr = field(default_factory=lambda: pl.lit(None))  # if left out: from the source

    @property
    def name(self) -> str:
        return self.cells.name

    @property
    def ordered(self) -> bool:
        return self.cells.dtype.is_numeric()

    @property
    def is_named_id(self) -> bool:
        return bool(ID_NAME.search(self.name))

    @cached_property
    def is_measured(self) -> bool:
        return self.cells.dtype.is_float() and bool((self.cells % 1 != 0).any())

    @cached_property
    def numbers(self) -> Floats:
        """The cells of an ordered column, all finite: a blank is their mean."""
        cells = self.cells.cast(pl.Float64).fill_nan(None).clip(-1e100, 1e100)
        return cells.fill_null(strategy="mean").fill_null(0).to_numpy()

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
        one_of_each = np.zeros(within.max() + 1, np.intp)
        one_of_each[within] = self.codes
        return bool((one_of_each[within] == self.codes).all())

    def bearing_on(self, values: Floats) -> float:
        """Return how clearly the values' mean varies with it, as the z of a one-sided test.

        That is the better of a chi-squared test over its labels or tenths, and a test of a trend.
        """
        groups, values = self.codes, standardised(values)
        if self.ordered and self.distinct > BINS:
            groups = (self.counts.cumsum() - self.counts)[groups] * BINS // len(groups)
        free = max(count_distinct(groups) - 1, 1)
        explained = (group_means(groups, values) ** 2).sum()
        trend = (ranked(self.codes) @ values) ** 2 / len(values) * self.ordered
        chance = 2 * min(chdtrc(free, explained), chdtrc(1, trend))
        return float(-ndtri(min(chance, 0.5))) if chance else float(max(explained, trend) ** 0.5)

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
    named_unit: bool = False  # whether --unit is given
    counted: int | None = None  # the source's rows, where --count repeated them
    share: float = 1.0  # of the log's decisions that were sampled

    @cached_property
    def basis(self) -> Floats:
        """The features and confounders that tell most of the reward, for a linear model of it."""
        columns = [np.zeros(len(self.rows))]
        for each in (*self.features, *self.context):
            if each.ordered:
                columns.append(standardised(each.numbers))
            elif each.distinct <= FEW_VALUES:
                columns += [standardised(1.0 * (each.codes == n)) for n in np.unique(each.codes)]
        reward = ranked(self.reward.codes)
        columns.sort(key=lambda column: -abs(column @ reward))
        return np.column_stack(columns[:MOST_LINEAR])

    @cached_property
    def weight(self) -> Floats:
        return self.rows[WEIGHT].to_numpy()

    @cached_property
    def firsts(self) -> Indices:
        """The first row of each unit."""
        return np.unique(self.unit, return_index=True)[1]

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


def evidence_of(log: Log) -> Evidence | None:
    """Sample a log's decisions. Too few show nothing."""
    kinds = own_features(log)
    rows = log.sample(min(MOST_ROWS, max(300, memory.SMALL_SAMPLE // (len(kinds) + 10))))
    rows = rows.filter(pl.col(ACTION).is_not_null()).head(2 * MOST_ROWS)
    if len(rows) < FEWEST_EFFECTIVE:
        return None

    def varied(columns: Iterable[Feature]) -> list[Feature]:
        plain = [each for each in columns if not each.cells.dtype.is_nested()]
        return list(compress(plain, side_by_side(lambda each: each.distinct > 1, plain)))

    context = [Feature(rows[n], kind) for n, kind in log.confounders.items() if n != log.time]
    context += [Feature(rows[TIME].alias(log.time))] if log.time else []
    return Evidence(
        rows=rows,
        features=varied(Feature(rows[name], kind) for name, kind in kinds.items()),
        sequential=log.size.longest > 1,
        labelled=rows.schema[ACTION].is_integer(),
        unit=codes_of(rows.select(UNIT if log.has_units else EPISODE_NUMBER).to_series()) - 1,
        context=varied(context),
        left_out=varied(_left_out(log, rows)),
        named_unit=log.has_units,
        counted=sum(len(each.copies) for each in log.table.pieces if each.copies is not None)
        or None,
        share=len(rows) / log.size.decisions,
    )


def unused_columns(log: Log) -> list[str]:
    """Return the source's columns that have no role, and that no model sees."""
    columns = log.columns
    roles = [value for value in vars(columns).values() if isinstance(value, str)]
    used = {
        *log.parts.queries[0].collect_schema(),
        *columns.metrics,
        *log.table.matches(columns.after),
        *roles,
        log.time,
        *log.table.matches(str(columns.action).split(",")),
    }
    return [
        name
        for name, dtype in log.table.schema.items()
        if name not in used
        and not name.startswith("@journal ")  # a role of a table and a journal together
        and (dtype.is_numeric() or dtype in (pl.Date, pl.Datetime, pl.Boolean, *TEXTS))
        and not (columns.next_prefix and name.startswith(columns.next_prefix))
    ][:MOST_UNUSED]


def _left_out(log: Log, rows: pl.DataFrame) -> list[Feature]:
    """Read the unused columns as features would be read. What that refuses is taken as labels."""
    if not (names := unused_columns(log)):
        return []
    cells, columns = log.cells(names, rows), []
    for name in names:
        table = Table.of_frame(log.table.name, cells.select(name))
        kind: Kind = "label"
        value = label(pl.col(name).cast(pl.String))
        with suppress(InputError):
            read = survey(replace(table, date_format=log.table.date_format), {name: None})[name]
            typed = cells.select(read.value).to_series()
            if not (typed.dtype.is_numeric() and (typed.abs() >= MOST_EXACT).any()):  # a long id
                kind, value = read.kind, read.value
        columns.append(Feature(cells.select(value.alias(name)).to_series(), kind, value))
    return columns
