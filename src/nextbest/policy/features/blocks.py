"""The parts of the encoder, called blocks, and those for numbers and dates.

A block adds one graph input for each of its columns, and stacks them into a few packed tensors.
nextbest's own `Session` feeds those directly, since hundreds of inputs are slow.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
import polars as pl
from numpy.typing import NDArray

from nextbest.data.privacy import rounded, rounded_among
from nextbest.policy.features.graph import ROWS, Graph
from nextbest.settings import Settings

Cells = Mapping[str, Any]  # one row, as `CellReader` reads it
Packed = list[NDArray[Any]]

# A column with a value this many deviations from its mean is heavy-tailed: one normal value in
# 4e11 gets there.
SKEWED = 7.0
CLIP = 1e4  # deviations; far outside anything learned, but safe to multiply in single precision
# Single precision has steps of under 1% of a column's spread, this many spreads from 0.
SINGLE_REACH = 1e5

WEEKDAYS = ("Thursday", "Friday", "Saturday", "Sunday", "Monday", "Tuesday", "Wednesday")
LEAP_CYCLE = 1461  # days after which the calendar repeats, from 1901 to 2099


class Slot(NamedTuple):
    """One number of the encoded state."""

    column: str
    name: str
    ids: int = 0  # above 0, the slot holds a code below this, to be embedded
    pooled: bool = False  # one of a list's codes, or of the weights that follow them
    rows: int = 0  # of the log that an embedding is learned from; 0 if live


class Block(Settings, ABC):
    """Encodes one or several columns. Its fields are stored in policy.json."""

    @abstractmethod
    def slots(self) -> list[Slot]:
        """Describe each number that it adds to the encoded state."""

    @abstractmethod
    def to_onnx(self, graph: Graph, prefix: str, packed: str) -> str:
        """Add an input named `prefix` + column for each column, and return the encoded matrix.

        Its packed tensors are named `packed` + "/0", "/1" and so on.
        """

    @abstractmethod
    def pack(self, frame: pl.DataFrame) -> Packed:
        """Return the packed tensors for a frame of a Log's rows."""

    @abstractmethod
    def pack_rows(self, rows: Sequence[Cells]) -> Packed:
        """Return the same for a few rows that `CellReader` has read."""


class Scaling(Settings):
    """z = (x - centre) * factor. A skewed column goes on to (asinh(z) - shift) * stretch."""

    column: str
    centre: float = 0.0
    factor: float = 0.0
    skewed: bool = False
    shift: float = 0.0
    stretch: float = 1.0
    gaps: bool = False

    @property
    def fits_single(self) -> bool:
        """Whether the column loses nothing in single precision."""
        return abs(self.centre) * self.factor < SINGLE_REACH and 1e-25 < (self.factor or 1) < 1e25


def fit_scaling(column: str, cells: NDArray[np.float64]) -> Scaling:
    """Standardise a column by its mean and deviation, unless it is heavy-tailed.

    Then it is centred on its median, scaled by its median absolute deviation, compressed by asinh,
    and standardised again.
    """
    values = cells[np.isfinite(cells)]
    gaps = len(values) < len(cells)
    if not len(values) or values.min() == values.max():
        return Scaling(column=column, gaps=gaps)  # nothing was learned about other values
    unit = max(np.abs(values).max(), 1e-250)  # squares of huge numbers would overflow
    values = values / unit
    centre, spread = values.mean(), values.std()
    two_valued = np.isin(values, (values.min(), values.max())).all()
    if two_valued:
        step = float(rounded(np.ptp(values) * unit)) / unit
        spread = max(spread, step / SKEWED)  # a rare flag must not dwarf the rest
    if two_valued or np.abs(values - centre).max() < SKEWED * spread:
        factor = 1 / (spread or 1) / unit
        return Scaling(column=column, centre=centre * unit, factor=factor, gaps=gaps)
    # A median is one row's value, so both are rounded.
    median = np.median(values)
    centre = float(rounded_among(median * unit, values * unit)) / unit
    spread = float(rounded(np.median(np.abs(values - median)[values != median]) * unit)) / unit
    spread = max(spread, 1e-30)
    compressed = np.arcsinh((values - centre) / spread)
    return Scaling(
        column=column,
        centre=centre * unit,
        factor=1 / spread / unit,
        skewed=True,
        shift=compressed.mean(),
        stretch=1 / max(compressed.std(), np.abs(compressed).max() / (2 * SKEWED)),
        gaps=gaps,
    )


class Numbers(Block):
    """Numbers and booleans are standardised, compressed where skewed, and marked if missing."""

    kind: Literal["numbers"] = "numbers"
    scalings: tuple[Scaling, ...]

    def slots(self) -> list[Slot]:
        values = [Slot(each.column, each.column) for each in self.scalings]
        gaps = [Slot(each.column, f"{each.column} missing") for each in self.scalings if each.gaps]
        return values + gaps

    def to_onnx(self, graph: Graph, prefix: str, packed: str) -> str:
        def each(field: str, dtype: type = np.float32) -> str:
            return graph.constant([getattr(scaling, field) for scaling in self.scalings], dtype)

        inputs = [graph.input(prefix + scaling.column, np.float64) for scaling in self.scalings]
        raw = graph.pack(graph.stack(inputs), f"{packed}/0", np.float64, (ROWS, len(inputs)))
        # A Float32 column's 0.7 and a request's 0.7 differ until both are in single precision.
        # But a column that holds 1e9 and 1e9 + 1 needs double precision until it is centred.
        if any(fits := [scaling.fits_single for scaling in self.scalings]):
            single = graph.cast(graph.cast(raw, np.float32), np.float64)
            raw = single if all(fits) else graph.op("Where", each("fits_single", bool), single, raw)
        centred = graph.op("Sub", raw, each("centre", np.float64))
        z = graph.cast(graph.op("Mul", centred, each("factor", np.float64)), np.float32)
        blank = graph.op("Sub", z, z)  # NaN where a value is missing or infinite, and else 0
        if any(scaling.skewed for scaling in self.scalings):
            z = graph.op("Where", each("skewed", np.bool_), _asinh(graph, z), z)
            z = graph.op("Mul", graph.op("Sub", z, each("shift")), each("stretch"))
        # NaN is above no threshold, so it becomes 0. `Where` would take three times as long.
        z = graph.op("ThresholdedRelu", graph.op("Add", z, blank), alpha=-np.inf)
        parts = [graph.op("Clip", z, -CLIP, CLIP)]
        if gaps := [index for index, scaling in enumerate(self.scalings) if scaling.gaps]:
            marks = graph.op("Gather", blank, graph.integers(gaps), axis=1)
            parts.append(graph.cast(graph.op("IsNaN", marks), np.float32))
        return graph.join(parts)

    def pack(self, frame: pl.DataFrame) -> Packed:
        return [frame[[scaling.column for scaling in self.scalings]].to_numpy(order="c")]

    def pack_rows(self, rows: Sequence[Cells]) -> Packed:
        columns = [scaling.column for scaling in self.scalings]
        return [np.array([[cells[column] for column in columns] for cells in rows], np.float64)]


def _asinh(graph: Graph, z: str) -> str:
    """Build asinh from operators that ONNX Runtime vectorises, which its own Asinh is not."""
    size = graph.op("Min", graph.op("Abs", z), 1e18)
    root = graph.op("Sqrt", graph.op("Add", graph.op("Mul", size, size), 1))
    return graph.op("Mul", graph.op("Sign", z), graph.op("Log", graph.op("Add", size, root)))


def fit_numbers(frame: pl.DataFrame, columns: list[str]) -> Numbers:
    return Numbers(scalings=tuple(fit_scaling(name, frame[name].to_numpy()) for name in columns))


class Date(Block):
    """A date counts by its place in the day, week, month and year, so that tomorrow is in range.

    The graph takes days since 1970-01-01, which was a Thursday. A missing date is all zeros.
    """

    kind: Literal["date"] = "date"
    column: str
    clock: bool  # whether the time of day varies

    def slots(self) -> list[Slot]:
        cycles = ["month", "year", "day"] if self.clock else ["month", "year"]
        waves = [f"in the {cycle} ({wave})" for cycle in cycles for wave in ("sin", "cos")]
        names = [*(f"on a {day}" for day in WEEKDAYS), *waves]
        return [Slot(self.column, f"{self.column} {name}") for name in names]

    def to_onnx(self, graph: Graph, prefix: str, packed: str) -> str:
        def double(value: float) -> str:
            return graph.constant(value, np.float64)

        days = graph.pack(
            graph.input(prefix + self.column, np.float64), f"{packed}/0", float, [ROWS]
        )
        present = graph.op("Less", graph.op("Abs", days), double(1e9))
        days = graph.op("Where", present, days, double(0))
        whole = graph.op("Floor", days)
        day = graph.cast(whole, np.int64)
        parts = [
            graph.op("Gather", table, graph.op("Mod", day, graph.integers(len(table))))
            for table in (np.eye(7), _calendar())
        ]
        if self.clock:
            turn = graph.cast(graph.op("Sub", days, whole), np.float32)
            angle = graph.op("Mul", turn, 2 * np.pi)
            parts.append(graph.stack([graph.op("Sin", angle), graph.op("Cos", angle)]))
        return graph.op("Mul", graph.join(parts), graph.stack([graph.cast(present, np.float32)]))

    def pack(self, frame: pl.DataFrame) -> Packed:
        return [frame[self.column].to_numpy()]

    def pack_rows(self, rows: Sequence[Cells]) -> Packed:
        return [np.array([cells[self.column] for cells in rows], np.float64)]


def _calendar() -> NDArray[np.float64]:
    days = np.arange(LEAP_CYCLE).astype("datetime64[D]")
    waves = []
    for unit in "MY":
        period = days.astype(f"datetime64[{unit}]")
        start, end = period.astype(days.dtype), (period + 1).astype(days.dtype)
        angle = 2 * np.pi * ((days - start) / (end - start))
        waves += [np.sin(angle), np.cos(angle)]
    return np.column_stack(waves)


def fit_date(cells: pl.Series) -> Date:
    return Date(column=cells.name, clock=(cells % 1).round(6).drop_nulls().n_unique() > 1)


class Nothing(Block):
    """With no features, the graph still needs an input that says how many rows there are."""

    kind: Literal["nothing"] = "nothing"

    def slots(self) -> list[Slot]:
        return [Slot("", "constant")]

    def to_onnx(self, graph: Graph, prefix: str, packed: str) -> str:
        rows = graph.input(prefix + ROWS, np.float64)
        return graph.zeros(graph.pack(rows, f"{packed}/0", np.float64, [ROWS]), 1)

    def pack(self, frame: pl.DataFrame) -> Packed:
        return [np.zeros(len(frame))]

    def pack_rows(self, rows: Sequence[Cells]) -> Packed:
        return [np.zeros(len(rows))]
