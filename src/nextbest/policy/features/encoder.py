"""The one encoding that training and serving share, for states and for items."""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from typing import Annotated

import numpy as np
import polars as pl
from numpy.typing import NDArray
from onnx import helper
from pydantic import Field

from nextbest.arrays import Matrix
from nextbest.data.kinds import KINDS, Encoding, Kind
from nextbest.data.privacy import CommonLabels
from nextbest.policy.features.blocks import (
    Cells,
    Date,
    Nothing,
    Numbers,
    Packed,
    Slot,
    fit_date,
    fit_numbers,
)
from nextbest.policy.features.graph import PACKED, ROWS, Feed, Graph, Session
from nextbest.policy.features.labels import (
    MOST_ONE_HOT,
    Bag,
    Labels,
    Pool,
    Vocabulary,
    fit_bags,
    fit_labels,
    fit_vocabulary,
    fit_words,
)
from nextbest.settings import Settings

CHUNK_ROWS = 1024  # small enough for a layer's activations to stay in cache
BATCH_ROWS = 32 * CHUNK_ROWS  # packed at a time

PREFIX = "item/"
CANDIDATES = "@candidates"  # an input: for each row, positions among the items, or -1 for none
ENCODED = "nextbest/items"
OFTEN = 30  # times that an item is logged before it can show more than its features do
MOST_FITTED = 200_000


AnyBlock = Annotated[Numbers | Labels | Bag | Pool | Date | Nothing, Field(discriminator="kind")]


class Encoder(Settings):
    """Turns a row into one float vector: dense slots, then labels' codes, then pooled lists."""

    blocks: tuple[AnyBlock, ...]
    prefix: str = ""  # of its inputs' names, so that two encoders can share a graph
    rows: int = 0  # of the log that it serves, which says how far embeddings can be trusted

    @cached_property
    def slots(self) -> list[Slot]:
        slots = [slot for block in self.blocks for slot in block.slots()]
        return [slot._replace(rows=self.rows) if slot.ids else slot for slot in slots]

    @property
    def width(self) -> int:
        return len(self.slots)

    @property
    def dense(self) -> int:
        return sum(not slot.ids for slot in self.slots)

    @property
    def plain(self) -> int:
        """How many slots come before the pooled ones, which only a network can use."""
        return sum(not slot.pooled for slot in self.slots)

    def to_onnx(self, graph: Graph) -> str:
        graph.axis = self.prefix + ROWS
        numbered = enumerate(self.blocks)
        return graph.join([b.to_onnx(graph, self.prefix, f"{self.prefix}{n}") for n, b in numbered])

    def pack(self, frame: pl.DataFrame) -> Feed:
        return self._named([block.pack(frame) for block in self.blocks])

    def pack_row(self, cells: Cells) -> Feed:
        return self.pack_rows([cells])

    def pack_rows(self, rows: Sequence[Cells]) -> Feed:
        return self._named([block.pack_rows(rows) for block in self.blocks])

    def packed_columns(self) -> dict[str, list[str]]:
        """The column in each place of each packed tensor, or the one column that fills it."""
        found: dict[str, list[str]] = {}
        for number, block in enumerate(self.blocks):
            columns = list(dict.fromkeys(slot.column for slot in block.slots()))
            scored = isinstance(block, Bag | Pool) and block.factor is not None
            found |= {f"{PACKED}{self.prefix}{number}/{n}": columns for n in range(1 + scored)}
        return found

    def packed_place(self, column: str) -> tuple["AnyBlock", str, int]:
        """A column's block, its first packed tensor, and its place in that."""
        for number, block in enumerate(self.blocks):
            columns = list(dict.fromkeys(slot.column for slot in block.slots()))
            if column in columns:
                return block, f"{PACKED}{self.prefix}{number}/0", columns.index(column)
        raise KeyError(column)

    @cached_property
    def vocabularies(self) -> dict[str, Vocabulary]:
        """The fullest one of each column of labels, lists or maps."""
        found = [each for b in self.blocks if isinstance(b, Labels) for each in b.vocabularies]
        found += [block.vocabulary for block in self.blocks if isinstance(block, Bag | Pool)]
        return {each.column: each for each in sorted(found, key=lambda each: each.size)}

    def concealed(self, common: CommonLabels) -> "Encoder":
        """Return the same encoding, fit to be stored: only `common` labels stay as text."""

        def hidden(vocabulary: Vocabulary) -> Vocabulary:
            return vocabulary.concealed(common.get(vocabulary.column, ()))

        def changed(block: "AnyBlock") -> "AnyBlock":
            if isinstance(block, Labels):
                vocabularies = tuple(map(hidden, block.vocabularies))
                return block.model_copy(update={"vocabularies": vocabularies})
            if isinstance(block, Bag | Pool):
                return block.model_copy(update={"vocabulary": hidden(block.vocabulary)})
            return block

        return Encoder(blocks=tuple(map(changed, self.blocks)), prefix=self.prefix, rows=self.rows)

    def for_log(self, rows: int) -> "Encoder":
        return Encoder(blocks=self.blocks, prefix=self.prefix, rows=rows)

    def beside(self, block: "AnyBlock") -> "Encoder":
        return Encoder(blocks=_in_order([*self.blocks, block]), prefix=self.prefix)

    def _named(self, packs: list[Packed]) -> Feed:
        return {
            f"{PACKED}{self.prefix}{number}/{index}": tensor
            for number, tensors in enumerate(packs)
            for index, tensor in enumerate(tensors)
        }

    def encode(self, frame: pl.DataFrame) -> NDArray[np.float32]:
        """Return the encoded states of a Log's rows."""
        return run_rows(self._session, self.pack, frame)["state"]

    def encode_row(self, cells: Cells) -> Matrix:
        state: Matrix = self._session.run(self.pack_row(cells))["state"][0]
        return state

    @cached_property
    def _session(self) -> Session:
        graph = Graph()
        return Session(graph.model({"state": (self.to_onnx(graph), (ROWS, self.width))}))


def run_rows(session: Session, pack: Callable[[pl.DataFrame], Feed], frame: pl.DataFrame) -> Feed:
    """Run a graph on all of a frame's rows, on every core, and return each output."""
    if len(frame) <= CHUNK_ROWS:
        return session.run(pack(frame))
    first = session.run(pack(frame.head(1)))
    outputs = {n: np.empty((len(frame), *a.shape[1:]), a.dtype) for n, a in first.items()}

    def fill(offset: int) -> None:
        batch = frame.slice(offset, size)
        feed = pack(batch)
        for start in range(0, len(batch), CHUNK_ROWS):
            chunk = {name: tensor[start : start + CHUNK_ROWS] for name, tensor in feed.items()}
            for name, values in session.run(chunk).items():
                outputs[name][offset + start : offset + start + len(values)] = values

    threads = pl.thread_pool_size()
    size = min(BATCH_ROWS, -(-len(frame) // threads))
    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(fill, range(0, len(frame), size)))
    return outputs


def fit_encoder(frame: pl.DataFrame, kinds: Mapping[str, Kind], prefix: str = "") -> Encoder:
    """Fit a block to each column, or to each group of columns, as its kind's `encoding` says."""

    def of(encoding: Encoding) -> list[str]:
        return [name for name, kind in kinds.items() if KINDS[kind].encoding == encoding]

    blocks: list[AnyBlock] = []
    if numbers := of("numbers"):
        blocks.append(fit_numbers(frame, numbers))
    blocks += [fit_date(frame[name]) for name in of("date")]
    blocks += [block for name in of("bag") for block in fit_bags(frame[name])]
    blocks += [fit_words(frame[name]) for name in of("words")]
    blocks += fit_labels(frame, of("labels"))
    return Encoder(blocks=_in_order(blocks) or (Nothing(),), prefix=prefix)


def _in_order(blocks: list[AnyBlock]) -> tuple[AnyBlock, ...]:
    return tuple(sorted(blocks, key=lambda b: (bool(b.slots()[0].ids), isinstance(b, Pool))))


def fit_item_encoder(
    items: pl.DataFrame, key: str | None, kinds: Mapping[str, Kind], taken: NDArray[np.int64]
) -> Encoder:
    """Fit to the logged items alone, so that what only new items have counts as "other".

    An item that was often logged also gets an embedding of its own key.
    """
    logged = items.filter(taken > 0)
    logged = logged.gather_every(-(-len(logged) // MOST_FITTED))
    if key is None:
        return fit_encoder(logged, kinds, PREFIX)
    # A label that no two items share, such as a title, is only the key again.
    described = {
        n: k
        for n, k in kinds.items()
        if not KINDS[k].is_categorical or items[n].is_duplicated().any()
    }
    times = pl.DataFrame({"key": items[key], "taken": taken}).group_by("key").sum()
    often = times.filter(pl.col("taken") >= (OFTEN if described else 1))
    ranked = often.sort("taken", "key", descending=[True, False])["key"]
    if not described:
        own = Labels(
            vocabularies=(fit_vocabulary(key, ranked),), embedded=len(ranked) > MOST_ONE_HOT
        )
        return Encoder(blocks=(own,), prefix=PREFIX)
    encoder = fit_encoder(logged, described, PREFIX)
    if ranked.is_empty():
        return encoder
    return encoder.beside(Labels(vocabularies=(fit_vocabulary(key, ranked),), embedded=True))


def items_to_onnx(graph: Graph, encoder: Encoder) -> None:
    """Add the items' inputs, and the tensors ENCODED and CANDIDATES that networks look for."""
    graph.nodes.append(helper.make_node("Identity", [encoder.to_onnx(graph)], [ENCODED]))
    graph.axis = ROWS
    graph.input(CANDIDATES, np.int64, (ROWS, "actions"))
