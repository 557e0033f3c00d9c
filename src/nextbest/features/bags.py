"""Lists of ids as multi-hot, and maps from id to score likewise."""

from typing import Any, Literal

import numpy as np
import polars as pl
from numpy.typing import NDArray

from nextbest.features.block import Cells, Packed, Slot
from nextbest.features.graph import ROWS, Graph
from nextbest.features.labels import Vocabulary, commonest, scatter
from nextbest.features.numbers import REACH
from nextbest.settings import Settings

MOST_MULTI_HOT = 256


class Bag(Settings):
    """The graph takes a matrix of ids, padded with empty text, and a map's `.scores` beside it."""

    kind: Literal["bag"] = "bag"
    vocabulary: Vocabulary
    factor: float | None = None  # scales a map's scores; a list has none

    def slots(self) -> list[Slot]:
        column = self.vocabulary.column
        return [Slot(column, f"{column} has {label}") for label in self.vocabulary.labels or [""]]

    def draw(self, graph: Graph, prefix: str, packed: str) -> str:
        name = prefix + self.vocabulary.column
        shape = (ROWS, f"{name} items")
        codes = self.vocabulary.draw(graph, graph.input(name, object, shape))
        codes = graph.pack(codes, f"{packed}/0", np.int64, shape)
        if self.factor is None:
            values = graph.cast(graph.op("Sign", codes), np.float32)
        else:
            scores = graph.input(f"{name}.scores", np.float64, shape)
            scores = graph.pack(scores, f"{packed}/1", np.float64, shape)
            scaled = graph.op("Mul", scores, graph.constant(self.factor, np.float64))
            values = graph.op("Clip", graph.cast(scaled, np.float32), -REACH, REACH)
            values = graph.op("Where", graph.op("IsNaN", values), 0, values)
        return scatter(graph, codes, values, len(self.slots()))

    def pack(self, frame: pl.DataFrame) -> Packed:
        cells = frame[self.vocabulary.column]
        lengths = cells.list.len().fill_null(0).to_numpy()
        ids, scores = _entries(cells)
        codes = pl.select(self.vocabulary.code(pl.lit(ids))).to_series().to_numpy()
        flat = [codes] if scores is None else [codes, scores.to_numpy()]
        return [padded(values, lengths) for values in flat]

    def pack_row(self, cells: Cells) -> Packed:
        entries = cells[self.vocabulary.column]
        codes = np.array([[self.vocabulary.codes.get(key, 0) for key in entries] or [0]], np.int64)
        if self.factor is None:
            return [codes]
        return [codes, np.array([list(entries.values()) or [0.0]], np.float64)]


def padded(flat: NDArray[Any], lengths: NDArray[Any]) -> NDArray[Any]:
    """Runs of these lengths as the rows of a matrix, filled up with zeros."""
    filled = np.arange(lengths.max(initial=1)) < lengths[:, None]
    matrix = np.zeros(filled.shape, flat.dtype)
    matrix[filled] = flat
    return matrix


def _entries(cells: pl.Series) -> tuple[pl.Series, pl.Series | None]:
    flat = cells.explode(empty_as_null=False, keep_nulls=False)
    if flat.dtype == pl.Struct:
        return flat.struct["key"], flat.struct["value"]
    return flat, None


def fit_bag(cells: pl.Series) -> Bag:
    ids, scores = _entries(cells)
    vocabulary = Vocabulary(column=cells.name, labels=commonest(ids.drop_nulls(), MOST_MULTI_HOT))
    if scores is None:
        return Bag(vocabulary=vocabulary)
    sizes = np.abs(scores.filter(scores.is_finite() & (scores != 0)).to_numpy())
    return Bag(vocabulary=vocabulary, factor=1 / np.quantile(sizes, 0.9) if len(sizes) else 1.0)
