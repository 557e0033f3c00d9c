"""Labels: one-hot where they are few, and a code to embed where they are many."""

from collections.abc import Sequence
from functools import cached_property
from itertools import accumulate, repeat
from typing import Literal

import numpy as np
import polars as pl
from numpy.typing import NDArray

from nextbest.features.block import Cells, Packed, Slot
from nextbest.features.graph import ROWS, Graph
from nextbest.features.hashing import buckets, buckets_to_onnx
from nextbest.settings import Settings
from nextbest.tables.labels import KnownLabels

MOST_ONE_HOT = 64
MOST_EMBEDDED = 32_768  # labels with a code of their own. Past that, the rest share as many again.
FEW_TEXTS = 2_000  # up to here, a dict is quicker than starting a query


class Vocabulary(Settings):
    """Codes count from 1. Code 0 is "other", and the empty text is a missing label."""

    column: str
    labels: tuple[str, ...]
    buckets: int = 0  # further codes, among which every other label is hashed

    @property
    def size(self) -> int:
        return 1 + len(self.labels) + self.buckets

    @cached_property
    def codes(self) -> dict[str, int]:
        return {label: code for code, label in enumerate(self.labels, start=1)}

    @cached_property
    def known(self) -> KnownLabels:
        return KnownLabels(self.labels)

    def to_onnx(self, graph: Graph, texts: str) -> str:
        codes = self.codes or {"": 0}  # the operator needs an entry
        own = graph.op(
            "LabelEncoder",
            texts,
            domain="ai.onnx.ml",
            keys_strings=list(codes),
            values_int64s=list(codes.values()),
            default_int64=0,
        )
        if not self.buckets:
            return own
        shared = buckets_to_onnx(graph, texts, graph.integers(self.buckets))
        shared = graph.op("Add", shared, graph.integers(1 + len(self.labels)))
        listed = graph.op("Greater", own, graph.integers(0))
        blank = graph.op("Equal", texts, graph.constant("", object))
        return graph.op("Where", graph.op("Or", listed, blank), own, shared)

    @cached_property
    def _enum(self) -> pl.Enum:
        return pl.Enum(self.labels)

    def code(self, texts: pl.Series) -> NDArray[np.int64]:
        if len(texts) <= FEW_TEXTS:
            return np.array(self.code_each([text or "" for text in texts.to_list()]), np.int64)
        texts = texts.fill_null("")
        places = texts.cast(self._enum, strict=False)
        if places.has_nulls():
            places = self.known.respelled(texts).cast(self._enum, strict=False)
        codes = (places.to_physical().cast(pl.Int64) + 1).fill_null(0).to_numpy(writable=True)
        if self.buckets:
            rest = (codes == 0) & (texts != "").to_numpy()
            codes[rest] = self._hashed(texts.filter(rest).to_list())
        return codes

    def code_one(self, text: str) -> int:
        code = self.codes.get(text) or self.codes.get(self.known.spelling(text), 0)
        return code if code or not (self.buckets and text) else int(self._hashed([text])[0])

    def code_each(self, texts: Sequence[str]) -> list[int]:
        codes = list(map(self.codes.get, texts, repeat(0)))
        if all(codes):
            return codes
        codes = list(map(self.codes.get, map(self.known.spelling, texts), repeat(0)))
        if not self.buckets:
            return codes
        shared = zip(texts, codes, self._hashed(texts).tolist(), strict=True)
        return [code or (bucket if text else 0) for text, code, bucket in shared]

    def _hashed(self, texts: Sequence[str]) -> NDArray[np.int64]:
        return 1 + len(self.labels) + buckets(texts, self.buckets)


def commonest(texts: pl.Series) -> pl.Series:
    """Among many labels, one seen once teaches nothing about itself, but stands for new ones."""
    counts = texts.rename("label").value_counts()
    if len(counts) > MOST_ONE_HOT:
        counts = counts.filter(pl.col("count") > 1)
    return counts.sort("count", "label", descending=[True, False])["label"]


def fit_vocabulary(column: str, ranked: pl.Series) -> Vocabulary:
    """A few labels go by the alphabet, and many from the commonest down."""
    labels = ranked.sort() if len(ranked) <= MOST_ONE_HOT else ranked.head(MOST_EMBEDDED)
    hashed = len(ranked) > MOST_EMBEDDED
    return Vocabulary(column=column, labels=tuple(labels), buckets=MOST_EMBEDDED * hashed)


class Labels(Settings):
    """One slot for each label. "Other" sets none of them, so nothing unlearned reaches a model."""

    kind: Literal["labels"] = "labels"
    vocabularies: tuple[Vocabulary, ...]
    embedded: bool = False  # one slot for each column instead, which holds the code

    def slots(self) -> list[Slot]:
        if self.embedded:
            return [Slot(v.column, v.column, v.size) for v in self.vocabularies]
        return [
            Slot(each.column, f"{each.column} = {label}" if label else f"{each.column} missing")
            for each in self.vocabularies
            for label in each.labels
        ]

    def to_onnx(self, graph: Graph, prefix: str, packed: str) -> str:
        coded = [
            v.to_onnx(graph, graph.input(prefix + v.column, object)) for v in self.vocabularies
        ]
        codes = graph.pack(graph.stack(coded), f"{packed}/0", np.int64, (ROWS, len(coded)))
        if self.embedded:
            return graph.cast(codes, np.float32)
        *starts, width = accumulate((len(v.labels) for v in self.vocabularies), initial=0)
        known = graph.op("Sign", codes)
        places = graph.op("Mul", graph.op("Add", codes, graph.integers(starts)), known)
        return scatter(graph, places, graph.cast(known, np.float32), width)

    def pack(self, frame: pl.DataFrame) -> Packed:
        return [np.column_stack([v.code(frame[v.column]) for v in self.vocabularies])]

    def pack_rows(self, rows: Sequence[Cells]) -> Packed:
        codes = [[v.code_one(cells[v.column]) for v in self.vocabularies] for cells in rows]
        return [np.array(codes, np.int64)]


def scatter(graph: Graph, places: str, values: str, width: int) -> str:
    """Rows of `width` zeros, with each value at its place. Places count from 1; 0 is nowhere."""
    spread = graph.op("ScatterElements", graph.zeros(places, width + 1), places, values, axis=1)
    return graph.columns(spread, 1, width + 1)


def fit_labels(frame: pl.DataFrame, columns: list[str]) -> list[Labels]:
    fitted = [fit_vocabulary(name, commonest(frame[name].fill_null(""))) for name in columns]
    few = tuple(each for each in fitted if 0 < len(each.labels) <= MOST_ONE_HOT)
    many = tuple(each for each in fitted if not 0 < len(each.labels) <= MOST_ONE_HOT)
    return [Labels(vocabularies=some, embedded=some is many) for some in (few, many) if some]
