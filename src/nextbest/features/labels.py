"""Labels: one-hot where they are few, and a code to embed where they are many."""

from functools import cached_property
from itertools import accumulate
from typing import Literal

import numpy as np
import polars as pl

from nextbest.features.block import Cells, Packed, Slot
from nextbest.features.graph import ROWS, Graph
from nextbest.settings import Settings

MOST_ONE_HOT = 64
MOST_EMBEDDED = 50_000


class Vocabulary(Settings):
    """Codes count from 1. Code 0 is "other", and the empty text is a missing label."""

    column: str
    labels: tuple[str, ...]

    @cached_property
    def codes(self) -> dict[str, int]:
        return {label: code for code, label in enumerate(self.labels, start=1)}

    def draw(self, graph: Graph, texts: str) -> str:
        codes = self.codes or {"": 0}  # the operator needs an entry
        return graph.op(
            "LabelEncoder",
            texts,
            domain="ai.onnx.ml",
            keys_strings=list(codes),
            values_int64s=list(codes.values()),
            default_int64=0,
        )

    @cached_property
    def _table(self) -> tuple[pl.Series, pl.Series]:
        return pl.Series(self.labels, dtype=pl.String), pl.Series(
            self.codes.values(), dtype=pl.Int64
        )

    def code(self, text: pl.Expr) -> pl.Expr:
        return text.replace_strict(*self._table, default=0, return_dtype=pl.Int64)


def commonest(texts: pl.Series, most: int) -> tuple[str, ...]:
    """Among many labels, one seen once teaches nothing about itself, but stands for new ones."""
    counts = texts.rename("label").value_counts().sort("count", "label", descending=[True, False])
    if len(counts) > MOST_ONE_HOT:
        counts = counts.filter(pl.col("count") > 1)
    return tuple(sorted(counts["label"].head(most)))


class Labels(Settings):
    """One slot for each label. "Other" sets none of them, so nothing unlearned reaches a model."""

    kind: Literal["labels"] = "labels"
    vocabularies: tuple[Vocabulary, ...]
    embedded: bool = False  # one slot for each column instead, which holds the code

    def slots(self) -> list[Slot]:
        if self.embedded:
            return [Slot(v.column, v.column, len(v.labels) + 1) for v in self.vocabularies]
        return [
            Slot(each.column, f"{each.column} = {label}" if label else f"{each.column} missing")
            for each in self.vocabularies
            for label in each.labels
        ]

    def draw(self, graph: Graph, prefix: str, packed: str) -> str:
        coded = [v.draw(graph, graph.input(prefix + v.column, object)) for v in self.vocabularies]
        codes = graph.pack(graph.stack(coded), f"{packed}/0", np.int64, (ROWS, len(coded)))
        if self.embedded:
            return graph.cast(codes, np.float32)
        *starts, width = accumulate((len(v.labels) for v in self.vocabularies), initial=0)
        known = graph.op("Sign", codes)
        places = graph.op("Mul", graph.op("Add", codes, graph.integers(starts)), known)
        return scatter(graph, places, graph.cast(known, np.float32), width)

    def pack(self, frame: pl.DataFrame) -> Packed:
        codes = frame.select(v.code(pl.col(v.column).fill_null("")) for v in self.vocabularies)
        return [codes.to_numpy(order="c")]

    def pack_row(self, cells: Cells) -> Packed:
        return [np.array([[v.codes.get(cells[v.column], 0) for v in self.vocabularies]], np.int64)]


def scatter(graph: Graph, places: str, values: str, width: int) -> str:
    """Rows of `width` zeros, with each value at its place. Places count from 1; 0 is nowhere."""
    spread = graph.op("ScatterElements", graph.zeros(places, width + 1), places, values, axis=1)
    return graph.columns(spread, 1, width + 1)


def fit_labels(frame: pl.DataFrame, columns: list[str]) -> list[Labels]:
    fitted = [
        Vocabulary(column=name, labels=commonest(frame[name].fill_null(""), MOST_EMBEDDED))
        for name in columns
    ]
    few = tuple(each for each in fitted if 0 < len(each.labels) <= MOST_ONE_HOT)
    many = tuple(each for each in fitted if not 0 < len(each.labels) <= MOST_ONE_HOT)
    return [Labels(vocabularies=some, embedded=some is many) for some in (few, many) if some]
