"""The encoder's blocks for labels, for lists of them, and for maps from label to score.

A few labels are one-hot, or multi-hot in a list. Many get a code, which a network embeds, and a
list's codes are pooled.
"""

from collections.abc import Collection, Sequence
from functools import cached_property
from hashlib import sha256
from itertools import accumulate, count, repeat
from operator import not_
from typing import Any, Literal

import numpy as np
import polars as pl
from numpy.typing import NDArray
from pydantic import Field

from nextbest.data.labels import by_loose_form, loose_forms
from nextbest.data.privacy import FEWEST_CUSTOMERS, rounded
from nextbest.policy.features.blocks import CLIP, Block, Cells, Packed, Slot
from nextbest.policy.features.graph import ROWS, Graph, buckets, hashes, hashes_to_onnx
from nextbest.settings import Settings

# The next limits bound the width of the encoded state, and so the time and memory of learning.
MOST_ONE_HOT = 64  # labels of a column that each get a slot; with more, it gets one code to embed
MOST_EMBEDDED = 32_768  # labels with a code of their own. Past that, the rest share as many again.
MOST_MULTI_HOT = 256  # the same for the ids of lists and maps; with more, they are pooled
BESIDE_A_POOL = 64  # the commonest ids stay multi-hot, for learners that have no embeddings
FEWEST_POOLED, MOST_POOLED = 16, 128  # ids of one cell
RAREST_WORD = 0.005  # of the rows

# These only pick the quickest way to the same codes.
FEW_TEXTS = 2_000  # up to here, a dict is quicker than starting a query
FEW_IDS = 256  # up to here, texts are looked up one by one, and remembered
MOST_REMEMBERED, LONGEST_REMEMBERED = 65_536, 200  # texts that were looked up, and their length


class Vocabulary(Settings):
    """Codes count from 1. Code 0 is "other", and the empty text is a missing label.

    A text gets a label's code if it is that label, or else shares a loose form with it: the same
    number spelled another way, or the same letters in another case. The graph knows only the first.
    """

    column: str
    labels: tuple[str | int, ...]  # a number is the hash of a label that must not be readable
    buckets: int = 0  # further codes, among which every other label is hashed
    # Only where some label is hashed: the salt, and the code for the hash of each loose form.
    salt: int = Field(0, exclude_if=not_)
    loose: dict[int, int] = Field(default_factory=dict, exclude_if=not_)

    @property
    def size(self) -> int:
        return 1 + len(self.labels) + self.buckets

    @cached_property
    def codes(self) -> dict[str, int]:
        """The code of each label that is held as text."""
        return {label: n for n, label in enumerate(self.labels, start=1) if isinstance(label, str)}

    @cached_property
    def names(self) -> list[str]:
        """What each label is called in a report."""
        numbered = enumerate(self.labels, start=1)
        return [label if isinstance(label, str) else f"(rare label {n})" for n, label in numbered]

    def is_hashed(self, code: int) -> bool:
        return 0 < code <= len(self.labels) and isinstance(self.labels[code - 1], int)

    def concealed(self, common: Collection[str]) -> "Vocabulary":
        """Return the same codes, with a hash in place of each label that is not `common`."""
        texts = list(self.codes)
        if self.salt or all(text in common or not text for text in texts):
            return self
        forms = by_loose_form(texts)
        # The salt follows from the labels, so that the same log gives the same run.
        first = int.from_bytes(sha256(repr((self.column, texts)).encode()).digest()[:3])
        for salt in count(first + 1):
            own, loose = (hashes(each, salt) for each in (texts, list(forms)))
            if len(set(own)) == len(own) and len(set(loose)) == len(loose):
                break
        return Vocabulary(
            column=self.column,
            labels=[t if t in common or not t else h for t, h in zip(texts, own, strict=True)],
            buckets=self.buckets,
            salt=salt,
            loose=dict(sorted(zip(loose, map(self.codes.get, forms.values()), strict=True))),
        )

    def to_onnx(self, graph: Graph, texts: str) -> str:
        def look_up(keys: str, kind: str, codes: dict[Any, int]) -> str:
            table = {f"keys_{kind}": list(codes), "values_int64s": list(codes.values())}
            return graph.op("LabelEncoder", keys, domain="ai.onnx.ml", default_int64=0, **table)

        own = look_up(texts, "strings", self.codes or {"": 0})  # the operator needs an entry
        if self.salt:
            hashed = look_up(hashes_to_onnx(graph, texts, self.salt), "int64s", self._hashed_codes)
            own = graph.op("Where", graph.op("Greater", own, graph.integers(0)), own, hashed)
        if not self.buckets:
            return own
        shared = graph.op("Mod", hashes_to_onnx(graph, texts), graph.integers(self.buckets))
        shared = graph.op("Add", shared, graph.integers(1 + len(self.labels)))
        listed = graph.op("Greater", own, graph.integers(0))
        blank = graph.op("Equal", texts, graph.constant("", object))
        return graph.op("Where", graph.op("Or", listed, blank), own, shared)

    def code(self, texts: pl.Series) -> NDArray[np.int64]:
        if len(texts) <= FEW_TEXTS:
            return np.array(self.code_each([text or "" for text in texts.to_list()]), np.int64)
        if not self.labels:
            return np.zeros(len(texts), np.int64)
        texts = texts.fill_null("")
        distinct = texts.unique()
        codes = pl.Series(self.code_each(distinct.to_list()), dtype=pl.Int64)
        return texts.replace_strict(distinct, codes).to_numpy(writable=True)

    def code_one(self, text: str) -> int:
        code = self._remembered.get(text)
        if code is None:
            hashed = self._hashed_codes.get(hashes([text], self.salt)[0], 0) if self.salt else 0
            code = self.codes.get(text) or hashed or self._loose_code(text)
            if len(self._remembered) >= MOST_REMEMBERED:
                self._remembered.clear()
            if len(text) <= LONGEST_REMEMBERED:
                self._remembered[text] = code
        return code

    def code_each(self, texts: Sequence[str]) -> list[int]:
        if len(texts) <= FEW_IDS:
            return list(map(self.code_one, texts))
        codes = list(map(self.codes.get, texts, repeat(0)))
        if self.salt:
            hashed = map(self._hashed_codes.get, hashes(texts, self.salt), repeat(0))
            codes = [code or other for code, other in zip(codes, hashed, strict=True)]
        if not self.labels or not (rest := [n for n, t in enumerate(texts) if t and not codes[n]]):
            return codes
        places, forms = zip(*((n, f) for n in rest for f in loose_forms(texts[n])), strict=True)
        for place, key in zip(places, self._keys(forms), strict=True):
            codes[place] = codes[place] or self._loose_codes.get(key, 0)
        if self.buckets:
            shared = buckets([texts[place] for place in rest], self.buckets).tolist()
            for place, bucket in zip(rest, shared, strict=True):
                codes[place] = codes[place] or 1 + len(self.labels) + bucket
        return codes

    def _loose_code(self, text: str) -> int:
        """Return the code for a text that is none of the labels as it is spelled."""
        if not (text and self.labels):
            return 0
        for key in self._keys(loose_forms(text)):
            if code := self._loose_codes.get(key):
                return code
        return self.buckets and 1 + len(self.labels) + hashes([text])[0] % self.buckets

    def _keys(self, forms: Sequence[str]) -> Sequence[str] | list[int]:
        return hashes(forms, self.salt) if self.salt else forms

    @cached_property
    def _hashed_codes(self) -> dict[int, int]:
        return {label: n for n, label in enumerate(self.labels, start=1) if isinstance(label, int)}

    @cached_property
    def _loose_codes(self) -> dict[Any, int]:
        if self.salt:
            return self.loose
        return {form: self.codes[label] for form, label in by_loose_form(self.codes).items()}

    @cached_property
    def _remembered(self) -> dict[str, int]:
        return {}


def commonest(texts: pl.Series) -> pl.Series:
    """Rank labels by their count. Among many, those seen once are left to stand for new ones."""
    counts = texts.rename("label").value_counts()
    if len(counts) > MOST_ONE_HOT:
        counts = counts.filter(pl.col("count") > 1)
    return counts.sort("count", "label", descending=[True, False])["label"]


def fit_vocabulary(column: str, ranked: pl.Series) -> Vocabulary:
    """Give codes to a few labels by the alphabet, and to many from the commonest down."""
    labels = ranked.sort() if len(ranked) <= MOST_ONE_HOT else ranked.head(MOST_EMBEDDED)
    hashed = len(ranked) > MOST_EMBEDDED
    return Vocabulary(column=column, labels=tuple(labels), buckets=MOST_EMBEDDED * hashed)


class Labels(Block):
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
            for label in each.names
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


class Entries(Block):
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
        """Pack only the ids that the graph keeps, lest one long cell widen every row."""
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
    """A list or a map as a multi-hot vector."""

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


def fit_words(cells: pl.Series) -> Bag:
    """Return a slot for each of the commonest words. A rarer one could show no effect."""
    counts = _entries(cells)[0].rename("word").value_counts()
    common = counts.filter(pl.col("count") >= max(FEWEST_CUSTOMERS, RAREST_WORD * len(cells)))
    ranked = common.sort("count", "word", descending=[True, False])["word"].head(MOST_MULTI_HOT)
    return Bag(vocabulary=Vocabulary(column=cells.name, labels=tuple(sorted(ranked))))


def fit_bags(cells: pl.Series) -> list[Bag | Pool]:
    """Return a multi-hot block for a list or a map, and a pooled one too if its ids are many."""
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
