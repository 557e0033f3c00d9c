"""Lists of ids, and maps from id to score: multi-hot if the ids are few, and pooled if many."""

from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
import polars as pl
from numpy.typing import NDArray

from nextbest.features.block import Cells, Packed, Slot
from nextbest.features.graph import ROWS, Graph
from nextbest.features.labels import Vocabulary, commonest, fit_vocabulary, scatter
from nextbest.features.numbers import CLIP
from nextbest.logs.privacy import rounded
from nextbest.settings import Settings

MOST_MULTI_HOT = 256
BESIDE_A_POOL = 64  # the commonest ids stay multi-hot, for learners that have no embeddings
FEWEST_POOLED, MOST_POOLED = 16, 128  # ids of one cell


class Entries(Settings):
    """The graph takes a matrix of ids, padded with empty text, and a map's `.scores` beside it."""

    vocabulary: Vocabulary
    factor: float | None = None  # scales a map's scores; a list has none

    def entries_to_onnx(self, graph: Graph, name: str, packed: str) -> tuple[str, str]:
        """The codes, and the value of each."""
        shape = (ROWS, f"{name} items")
        codes = graph.pack(self.vocabulary.to_onnx(graph, name), f"{packed}/0", np.int64, shape)
        if self.factor is None:
            return codes, graph.cast(graph.op("Sign", codes), np.float32)
        scores = graph.pack(f"{name}.scores", f"{packed}/1", np.float64, shape)
        scaled = graph.op("Mul", scores, graph.constant(self.factor, np.float64))
        values = graph.op("Clip", graph.cast(scaled, np.float32), -CLIP, CLIP)
        return codes, graph.op("Where", graph.op("IsNaN", values), 0, values)

    def pack_entries(self, frame: pl.DataFrame, most: int | None = None) -> Packed:
        """Without what the graph would drop, so that one long cell does not widen every row."""
        cells = frame[self.vocabulary.column]
        ids, scores = _entries(cells)
        codes = self.vocabulary.code(ids)
        rows = np.repeat(np.arange(len(cells)), cells.list.len().fill_null(0).to_numpy())
        kept = np.flatnonzero(codes)
        if most and np.bincount(rows[kept], minlength=1).max() > most:
            kept = kept[np.lexsort((codes[kept], rows[kept]))]
            kept = kept[np.arange(len(kept)) - np.searchsorted(rows[kept], rows[kept]) < most]
        lengths = np.bincount(rows[kept], minlength=len(cells))
        flat = [codes] if scores is None else [codes, scores.to_numpy()]
        return [padded(values[kept], lengths) for values in flat]

    def pack_rows(self, rows: Sequence[Cells]) -> Packed:
        entries = [cells[self.vocabulary.column] for cells in rows]
        codes = _filled([self.vocabulary.code_each(list(each)) for each in entries], np.int64)
        if self.factor is None:
            return [codes]
        return [codes, _filled([list(each.values()) for each in entries], np.float64)]


class Bag(Entries):
    kind: Literal["bag"] = "bag"

    def slots(self) -> list[Slot]:
        column = self.vocabulary.column
        return [Slot(column, f"{column} has {label}") for label in self.vocabulary.names or [""]]

    def to_onnx(self, graph: Graph, prefix: str, packed: str) -> str:
        name = prefix + self.vocabulary.column
        graph.input(name, object, (ROWS, f"{name} items"))
        if self.factor is not None:
            graph.input(f"{name}.scores", np.float64, (ROWS, f"{name} items"))
        return scatter(graph, *self.entries_to_onnx(graph, name, packed), len(self.slots()))

    def pack(self, frame: pl.DataFrame) -> Packed:
        return self.pack_entries(frame)


class Pool(Entries):
    """A cell's commonest ids as codes, then a weight for each. It shares a Bag's inputs.

    Weights fall with the root of their number, so long and short cells pool to a like size.
    """

    kind: Literal["pool"] = "pool"
    places: int

    def slots(self) -> list[Slot]:
        column = self.vocabulary.column
        return [Slot(column, column, self.vocabulary.size, pooled=True)] * (2 * self.places)

    def to_onnx(self, graph: Graph, prefix: str, packed: str) -> str:
        codes, values = self.entries_to_onnx(graph, prefix + self.vocabulary.column, packed)
        spare = graph.zeros(codes, self.places)
        codes, values = (graph.join([m, spare]) for m in (graph.cast(codes, np.float32), values))
        rarity = graph.op("Where", graph.op("Greater", codes, 0), codes, np.inf)
        _, kept = graph.ops(2, "TopK", rarity, graph.integers([self.places]), largest=0)
        codes, values = (graph.op("GatherElements", m, kept, axis=1) for m in (codes, values))
        known = graph.op("Sign", codes)
        count = graph.op("Max", graph.op("ReduceSum", known, graph.integers([1])), 1)
        weights = graph.op("Div", graph.op("Mul", values, known), graph.op("Sqrt", count))
        return graph.join([codes, weights])

    def pack(self, frame: pl.DataFrame) -> Packed:
        return self.pack_entries(frame, self.places)


def padded(flat: NDArray[Any], lengths: NDArray[Any]) -> NDArray[Any]:
    """Runs of these lengths as the rows of a matrix, filled up with zeros."""
    filled = np.arange(lengths.max(initial=1)) < lengths[:, None]
    matrix = np.zeros(filled.shape, flat.dtype)
    matrix[filled] = flat
    return matrix


def _filled(rows: list[list[Any]], dtype: type) -> NDArray[Any]:
    """As `padded`, and quicker for a few rows."""
    width = max(map(len, rows)) or 1
    return np.array([row + [0] * (width - len(row)) for row in rows], dtype)


def _entries(cells: pl.Series) -> tuple[pl.Series, pl.Series | None]:
    flat = cells.explode(empty_as_null=False, keep_nulls=False)
    if flat.dtype == pl.Struct:
        return flat.struct["key"], flat.struct["value"]
    return flat, None


def fit_bags(cells: pl.Series) -> list[Bag | Pool]:
    ids, scores = _entries(cells)
    factor = None
    if scores is not None:
        sizes = np.abs(scores.filter(scores.is_finite() & (scores != 0)).to_numpy())
        factor = 1 / float(rounded(np.quantile(sizes, 0.9))) if len(sizes) else 1.0
    ranked = commonest(ids.drop_nulls())
    many = len(ranked) > MOST_MULTI_HOT
    labels = tuple(sorted(ranked.head(BESIDE_A_POOL) if many else ranked))
    bag = Bag(vocabulary=Vocabulary(column=cells.name, labels=labels), factor=factor)
    if not many:
        return [bag]
    places = int(
        np.clip(cells.list.len().fill_null(0).to_numpy().max(), FEWEST_POOLED, MOST_POOLED)
    )
    return [bag, Pool(vocabulary=fit_vocabulary(cells.name, ranked), factor=factor, places=places)]
