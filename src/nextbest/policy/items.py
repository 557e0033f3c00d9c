"""Policies that score each of a row's candidates from its features, and pick one or a slate."""

from collections.abc import Iterator, Mapping, Sequence
from copy import copy
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, Self

import numpy as np
import polars as pl
from numpy.typing import NDArray

from nextbest.arrays import Indices
from nextbest.data.actions.catalogue import (
    Catalogue,
    Listed,
    Places,
    keyed_items,
    packed,
    read_catalogue,
    unpacked,
)
from nextbest.data.actions.items import (
    Described,
    Slates,
    holds_records,
    listed_by_key,
    listed_whole,
    listed_with_keys,
    offered_keys,
)
from nextbest.data.kinds import Kind
from nextbest.data.layout import AVAILABLE
from nextbest.data.table import Table
from nextbest.errors import InputError, listing
from nextbest.policy.catalogue import EncodedCatalogue, RecordReader, is_records
from nextbest.policy.choices import distributions
from nextbest.policy.features.blocks import Cells
from nextbest.policy.features.encoder import CANDIDATES, Encoder
from nextbest.policy.features.graph import Feed
from nextbest.policy.manifest import Manifest
from nextbest.policy.policy import BatchChooser, Decision, Policy, Row
from nextbest.policy.reasons.explainer import EXPLANATION, Explanation, as_texts, compare
from nextbest.policy.samplers import ActionValues
from nextbest.sources.registry import open_table

PAIRS = 8192  # of a state and an item, scored at a time


class ItemPolicy(Policy):
    scores_rows_alone = False

    def __init__(self, manifest: Manifest, model: bytes, seed: int | None = None) -> None:
        super().__init__(manifest, model, seed)
        assert isinstance(manifest.actions, Described)
        assert manifest.item_encoder is not None
        self.actions: Described = manifest.actions
        self.item_encoder: Encoder = manifest.item_encoder
        self.catalogue = self.encoded(unpacked(manifest.catalogue))

    def encoded(self, catalogue: pl.DataFrame) -> EncodedCatalogue:
        return EncodedCatalogue(catalogue, self.actions, self.item_encoder)

    def with_items(self, table: Any, encoding: str = "utf-8") -> Self:
        if (key := self.actions.key) is None:
            raise InputError(
                f"This policy's items have no key, so they take no --action-features. Describe "
                f'them in each row\'s "{self.manifest.columns.available}", as its log did.'
            )
        frame = self._typed_items(keyed_items(open_table(table, encoding), key)).frame
        other = copy(self)
        other.manifest = self.manifest.model_copy(update={"catalogue": packed(frame)})
        other.catalogue = self.encoded(frame)
        for name in ("id", "_records"):
            vars(other).pop(name, None)
        return other

    def with_items_of(self, other: Policy) -> Self:
        if not (isinstance(other, ItemPolicy) and self.actions.key and other.actions.key):
            return self
        frame = self.catalogue_of(other.catalogue.frame, other.actions.features).frame
        return self.revised(catalogue=packed(frame))

    def items_beyond(self, other: Policy) -> list[Any]:
        if not (isinstance(other, ItemPolicy) and self.actions.key and other.actions.key):
            return []
        theirs = other.catalogue
        return [key for key in self.catalogue.labels if theirs.label(key) not in theirs.indices]

    @property
    def item_table(self) -> pl.DataFrame | None:
        return self.catalogue.frame if self.actions.key and self.actions.features else None

    def catalogue_of(self, items: pl.DataFrame, kinds: Mapping[str, Kind]) -> EncodedCatalogue:
        """A log's catalogue, whose columns may have been read as other kinds."""
        frame = items.rename({items.columns[0]: self.actions.column})
        table = Table.of_frame("The log's item table", frame)
        dates = {
            name: "number"
            for name, kind in self.actions.features.items()
            if kind == "date" and kinds.get(name) != "label"
        }
        wanted: dict[str, Any] = self.actions.features | dates  # they are days by now
        return self.encoded(read_catalogue(table, self.actions.column, wanted, {}).frame)

    def _typed_items(self, table: Table) -> Catalogue:
        actions = self.actions
        return read_catalogue(table, actions.column, actions.features, actions.spellings)

    @property
    def size(self) -> int:
        """How many items a decision holds."""
        return 1

    def decision(self, cells: Cells, available: Any, candidates: Any, explain: bool) -> Decision:
        state = self.manifest.encoder.pack_row(cells)
        if candidates is None:
            labels, feed = self._from_catalogue(available)
        else:
            labels, feed = self._from_records(candidates, available)
        places = np.arange(len(labels), dtype=np.int64)[None]
        outputs = self.session.run(state | feed | {CANDIDATES: places})
        decision = self.select(outputs, labels)
        if not explain:
            return decision
        first = np.array([list(labels).index(self.leading(decision.action))])
        [found] = self._explained(state, feed, labels, places, outputs["scores"], first)
        return replace(decision, explanation=found.to_dict(cells, self.manifest.inputs))

    def _explained(
        self,
        states: Feed,
        items: Feed,
        labels: Sequence[Any],
        places: NDArray[np.integer],
        scores: ActionValues,
        first: Indices,
    ) -> list[Explanation]:
        """`places` are each row's candidates among `items`, and `first` is a place in that row."""
        found = compare(scores, places >= 0, first, self.manifest.sampler.explores)
        return self.explainer.of_items(states, found, items, places, labels)

    def offered(self, row: Row, available: Any, candidates: Any) -> tuple[Any, Any]:
        available, candidates = super().offered(row, available, candidates)
        described = candidates is None and is_records(available)
        return (None, available) if described else (available, candidates)

    def any_candidates(self) -> list[Row] | None:
        if len(self.catalogue):
            return None
        return [{self.actions.key: "any"} if self.actions.key else {}]

    def select(self, outputs: Feed, available: Any) -> Decision:
        """`available` are the labels of the items that were scored."""
        labels = available
        names = labels if self.actions.key else range(len(labels))
        scores, sampler = outputs["scores"], self.manifest.sampler
        slate, probability = sampler.select_slates(
            scores, np.ones(scores.shape, bool), self.size, self.random
        )
        spreads = distributions(outputs, names, range(len(names)))
        chosen = [labels[place] for place in slate[0] if place >= 0]
        scored = dict(zip(names, scores[0].tolist(), strict=True))
        return Decision(self.action_of(chosen), float(probability[0]), scored, spreads)

    def action_of(self, chosen: list[Any]) -> Any:
        return chosen[0]

    def leading(self, action: Any) -> Any:
        """The item that a decision's reasons are about."""
        return action

    def _from_catalogue(self, available: Any) -> tuple[Sequence[Any], Feed]:
        catalogue, key = self.catalogue, self.actions.key
        if available is None and len(catalogue):
            return catalogue.labels, catalogue.feed
        if key is None:
            raise InputError('This policy needs "candidates": a row of features for each item.')
        labels, indices = catalogue.find(available)
        if not labels:
            raise InputError('"available" is empty. List at least one item.')
        if indices is not None:
            return labels, catalogue.feed_of(indices)
        if not self.actions.features:  # a key is all that there is to know
            return self._from_records([{key: label} for label in labels], None)
        unknown = [label for label in labels if label not in catalogue.indices]
        raise InputError(
            f'"available" names {listing(unknown, 5)}, which the item table lacks. '
            'Describe new items in "candidates", or add them to the table.'
        )

    @cached_property
    def _records(self) -> RecordReader:
        return RecordReader(self.actions, self.catalogue)

    def _from_records(self, candidates: Any, available: Any) -> tuple[Sequence[Any], Feed]:
        """`available`, if it is given too, narrows the candidates."""
        labels, frame = self._records.read(candidates)
        if available is not None and self.actions.key:
            wanted = set(self.catalogue.find(available)[0])
            frame = frame.filter(pl.Series([label in wanted for label in labels], dtype=pl.Boolean))
            labels = [label for label in labels if label in wanted]
        if not labels:
            raise InputError('No candidate is available. List at least one item in "candidates".')
        return labels, self.item_encoder.pack(frame)

    def chooser(self, table: Table) -> tuple[pl.Expr, BatchChooser]:
        column, key = self.available_in(table), self.actions.key
        known = Catalogue(self.catalogue.frame, self.actions.features, self.actions.spellings)
        if column and holds_records(table, column):
            if key is None:
                listed = listed_whole(table, [column], self._typed_items)
            else:
                listed = listed_with_keys(table, column, key, self._stated_items, known)
        elif column and key is None and table.rows and offered_keys(table, column).len():
            raise InputError(f'{table.name}: "{column}" must list a record for each candidate.')
        elif not column and not len(self.catalogue):
            raise InputError(
                f'{table.name} lacks "{self.manifest.columns.available}", which lists the '
                "candidates. Add that column."
            )
        else:
            if column and key and not self.actions.features:
                known = Catalogue(offered_keys(table, column).to_frame(key), {}, {})
            listed = listed_by_key(table, column, known)
        frame = listed.catalogue.frame
        catalogue = self.catalogue if frame is self.catalogue.frame else self.encoded(frame)
        return listed.available, partial(self.choose, catalogue=catalogue)

    def _stated_items(self, table: Table) -> Catalogue:
        """Records with a key may leave out any feature."""
        stated = [
            name
            for name in self.actions.features
            if table.find(name) or table.find(name.partition(".")[0])
        ]
        blank = (pl.lit(None).alias(name) for name in self.actions.features if name not in stated)
        return self._typed_items(table.with_columns(blank))

    def choose(
        self, rows: pl.DataFrame, explain: bool = False, catalogue: EncodedCatalogue | None = None
    ) -> pl.DataFrame:
        catalogue = self.catalogue if catalogue is None else catalogue
        chosen, probabilities = np.full((len(rows), self.size), -1), np.zeros(len(rows))
        texts = pl.repeat(None, len(rows), dtype=pl.String, eager=True).alias(EXPLANATION)
        for some, places, outputs in self.scored(rows, catalogue):
            slates, probabilities[some] = self.manifest.sampler.select_slates(
                outputs["scores"], places >= 0, self.size, self.random
            )
            chosen[some] = np.where(slates < 0, -1, np.take_along_axis(places, slates, axis=1))
            if explain:
                states = self.manifest.encoder.pack(rows[some])
                found = self._explained(
                    states,
                    catalogue.feed,
                    catalogue.labels,
                    places,
                    outputs["scores"],
                    slates[:, 0],
                )
                order = np.argsort(some)
                texts.scatter(some[order], as_texts(found, rows[some], self.manifest.inputs)[order])
        items = catalogue.series.gather(pl.Series(chosen.ravel()).replace(-1, None))
        answers = pl.DataFrame({"action": self.actions_of(items), "probability": probabilities})
        answers = answers.with_columns(texts) if explain else answers
        return answers.select(pl.when(pl.Series(chosen[:, 0] >= 0)).then(pl.all()))

    def actions_of(self, items: pl.Series) -> pl.Series:
        """Make actions of `size` items for each row, where null fills empty places."""
        return items

    def scored(
        self, rows: pl.DataFrame, catalogue: EncodedCatalogue
    ) -> Iterator[tuple[Indices, Places, Feed]]:
        """Yield some rows at a time, in no order, with their candidates and outputs."""
        if not len(catalogue):
            return
        states = self.manifest.encoder.pack(rows)
        session = self.session if "clicks" in self.session.outputs else self.session.only("scores")
        for some, places in Listed(rows[AVAILABLE], len(catalogue)).groups(PAIRS):
            feed = {name: tensor[some] for name, tensor in states.items()}
            if len(catalogue) <= places.size:
                feed |= catalogue.feed | {CANDIDATES: places.astype(np.int64)}
            else:
                own = np.where(places < 0, -1, np.arange(places.size).reshape(places.shape))
                feed |= catalogue.feed_of(places.ravel()) | {CANDIDATES: own}
            yield some, places, session.run(feed)


class SlatePolicy(ItemPolicy):
    @property
    def size(self) -> int:
        assert isinstance(self.actions, Slates)
        return self.manifest.sampler.k or self.actions.size

    def action_of(self, chosen: list[Any]) -> Any:
        return chosen

    def actions_of(self, items: pl.Series) -> pl.Series:
        return items.reshape((len(items) // self.size, self.size)).arr.to_list().list.drop_nulls()

    def leading(self, action: Any) -> Any:
        return action[0]
