"""A date counts by its place in the day, week, month and year, so tomorrow is never far out."""

from collections.abc import Sequence
from typing import Literal

import numpy as np
import polars as pl
from numpy.typing import NDArray

from nextbest.features.block import Cells, Packed, Slot
from nextbest.features.graph import ROWS, Graph
from nextbest.settings import Settings

WEEKDAYS = ("Thursday", "Friday", "Saturday", "Sunday", "Monday", "Tuesday", "Wednesday")
LEAP_CYCLE = 1461  # days after which the calendar repeats, from 1901 to 2099


class Date(Settings):
    """The graph takes days since 1970-01-01, which was a Thursday. A missing date is all zeros."""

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
