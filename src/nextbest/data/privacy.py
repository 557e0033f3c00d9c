"""Which of a log's labels a run may show, and how precisely it may keep a number.

A label is common if many customers share it. A customer is a unit, or else an episode. But one
person can have hundreds of episodes, so the shape of the whole column is also taken into account.
docs/reference/outputs.md states these rules for users.
"""

import re
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import ArrayLike, NDArray

from nextbest.arrays import Floats
from nextbest.data.layout import AVAILABLE, EPISODE, ROW, UNIT

# These thresholds are promises that the manual makes, and not estimates. They decide what a
# run may show as text, while a hashed label is learned just as well. tests/privacy plants personal
# values and searches every output for them.
FEWEST_CUSTOMERS = 10  # who must share a label for it to be shown: the k of k-anonymity
# One customer can have many episodes, so counts alone do not tell an id from a category. A column
# with more labels than the first, or more rare ones than the second, may identify people.
MANY_LABELS, MANY_RARE = 64, 20
# It is still taken for categories if it has no more labels than the first, about the number of
# countries, and those that each hold the second share of the rows together hold the third.
MOST_CATEGORIES, LARGE_SHARE, COVERED = 250, 0.02, 2 / 3
ADDRESS = re.compile(r"\S@[^\s@.]+\.\w")
DIGITS = 3  # that a rounded number keeps, which moves it by at most half a percent

CommonLabels = Mapping[str, frozenset[str]]  # by column


def common_labels(
    rows: pl.DataFrame, ids: Iterable[pl.Series] = (), vouched: Collection[str] = ()
) -> dict[str, frozenset[str]]:
    """Return the common labels of each column that holds any. A blank is never listed.

    `ids` are further columns that may tell people apart. The user has named the `vouched` columns
    as groups, so those may have any number of labels, as long as most are not rare.
    """
    customer = customers_of(rows)
    held = {cells.name: labels_by_row(cells) for cells in rows if holds_labels(cells.dtype)}
    common = {name: _common(labels, customer, name in vouched) for name, labels in held.items()}
    # A label that comes with only one e-mail address is that customer's, however many rows it has.
    personal = (rows[n] for n in held if rows.schema[n] == pl.String and not common[n])
    for cells in (each for each in (*personal, *ids) if each.n_unique() > MANY_LABELS):
        person = cells.cast(pl.String).replace(["", "0", "0.0"], None).rank("dense").cast(pl.Int64)
        person = person.fill_null(-1 - pl.int_range(len(rows), eager=True))
        for name in [name for name, labels in common.items() if labels]:
            common[name] &= set(_shared(held[name], person, 2)["label"])
    return common


def common_offers(rows: pl.DataFrame, items: int) -> pl.Series:
    """Whether each of this many items is common. None is, if most were offered to only a few."""
    customer = customers_of(rows)
    held = rows[AVAILABLE].alias("label").to_frame().with_row_index(ROW).explode("label")
    shared = _shared(held.drop_nulls(), customer, fewest_customers(customer))["label"]
    common = pl.int_range(items, eager=True).is_in(shared.cast(pl.Int64).implode())
    return common & (2 * len(shared) >= items)


def showable(shares: Mapping[str, float], distinct: int) -> frozenset[str]:
    """The common labels of a column that has this many distinct ones.

    `shares` gives the share of rows for each label that enough units or episodes hold.
    """
    if distinct > MANY_LABELS or distinct - len(shares) > MANY_RARE:
        shares = {label: share for label, share in shares.items() if share >= LARGE_SHARE}
        if distinct > MOST_CATEGORIES or sum(shares.values()) < COVERED:
            return frozenset()
    return frozenset(label for label in shares if not ADDRESS.search(label))


def shared_values(cells: pl.Series, customer: pl.Series) -> list[Any]:
    """The values that enough customers hold, in a column of a few numbers or dates."""
    held = cells.alias("label").to_frame().with_row_index(ROW).drop_nulls()
    return _shared(held, customer, fewest_customers(customer))["label"].to_list()


def customers_of(rows: pl.DataFrame) -> pl.Series:
    """Number each row's customer, as far as the log tells them apart."""
    known = [name for name in (UNIT, EPISODE) if name in rows.columns]
    return rows.select(pl.coalesce(*known) if known else pl.int_range(pl.len())).to_series()


def fewest_customers(customer: pl.Series) -> int:
    """Return how many of the customers in these rows must share a value."""
    return fewest_of(customer.n_unique())


def fewest_of(customers: int) -> int:
    """Return how many must share a value. Of a few customers, a quarter is enough."""
    return min(FEWEST_CUSTOMERS, customers, max(2, customers // 4))


def fewest_rows(rows: int) -> int:
    """How many of these rows must share a value. A log of a few rows is asked for half of them."""
    return min(FEWEST_CUSTOMERS, max(2, rows // 2))


def labels_by_row(cells: pl.Series) -> pl.DataFrame:
    """Return ROW and "label" for each label in each cell. A map's labels are its keys."""
    held = cells.alias("label").to_frame().with_row_index(ROW)
    if cells.dtype != pl.String:
        held = held.explode("label")
        if held.schema["label"] == pl.Struct:
            held = held.with_columns(label=pl.col("label").struct["key"])
        held = held.unique(maintain_order=True)
    return held.filter(pl.col("label") != "")


def holds_labels(dtype: pl.DataType) -> bool:
    """Whether a column in the form of layout.py holds labels, lists or maps."""
    return getattr(dtype, "inner", dtype) in (pl.String, pl.Struct)


def _common(held: pl.DataFrame, customer: pl.Series, vouched: bool) -> frozenset[str]:
    if (distinct := held["label"].n_unique()) > MOST_CATEGORIES and not vouched:
        return frozenset()
    shared = _shared(held, customer, fewest_customers(customer))
    shared = shared.filter(pl.col("rows") >= fewest_rows(len(customer)))
    if vouched and 2 * len(shared) >= distinct:
        return frozenset(label for label in shared["label"] if not ADDRESS.search(label))
    return showable({label: rows / len(customer) for label, rows in shared.iter_rows()}, distinct)


def _shared(held: pl.DataFrame, customer: pl.Series, fewest: int) -> pl.DataFrame:
    """The "label" and "rows" of each label that this many customers hold."""
    counts = (
        held.with_columns(customer=customer.gather(held[ROW]))
        .group_by("label")
        .agg(pl.col("customer").n_unique(), rows=pl.len())
    )
    return counts.filter(pl.col("customer") >= fewest).select("label", "rows")


def rounded(values: ArrayLike, scale: ArrayLike = np.inf, how: Any = np.round) -> Floats:
    """Round to three significant digits, or to the third digit of `scale` where that is finer.

    `how` may also be np.floor or np.ceil. The result is the float of a short decimal.
    """
    values = np.asarray(values, np.float64)
    with np.errstate(all="ignore"):
        power = np.floor(np.log10(np.minimum(np.abs(values), scale))) - (DIGITS - 1)
        up, down = 10 ** np.maximum(-power, 0), 10 ** np.maximum(power, 0)
        steps = values * up / down
        nearest = np.round(steps) * down / up
        # A short decimal stays, although 0.29 * 100 and a Float32's 0.29 both fall just short.
        short = (nearest == values) | (nearest.astype(np.float32) == values)
        result = np.where(short, nearest, how(steps) * down / up)
    return np.where(np.isfinite(result), result + 0.0, values)


def rounded_among(values: ArrayLike, column: ArrayLike, how: Any = np.round) -> Floats:
    """Round to about a hundredth of the column's spread, and an outlier to three digits."""
    column = np.asarray(column, np.float64)
    column = column[np.isfinite(column)]
    if not len(column) or column.min() == column.max():
        return rounded(values, how=how)
    middle = np.quantile(column, 0.5, method="lower")
    with np.errstate(over="ignore"):
        spread = np.quantile(np.abs(column - middle)[column != middle], 0.5, method="lower")
        return rounded(values, np.maximum(spread, np.abs(np.asarray(values) - middle)), how)


def rounded_states(states: NDArray[Any]) -> NDArray[Any]:
    """Round the dense slots of encoded rows, for a learner that stores some of them."""
    result = states.copy()
    for at, column in enumerate(states.T):
        if not is_count(column):
            result[:, at] = rounded_among(column, column)
    return result


def is_count(column: NDArray[Any]) -> bool:
    """Whether it is a common flag, or fills most steps of a scale. Its values then tell nothing."""
    values, counts = np.unique(column, return_counts=True)
    if len(values) < 3:
        return bool(counts.min(initial=len(column)) >= FEWEST_CUSTOMERS)
    steps = (gaps := np.diff(values)) / gaps.min()
    return bool(steps.mean() <= 2 and np.allclose(steps, steps.round(), atol=0.02))
