"""A policy that picks one of a fixed set of labels."""

from collections.abc import Iterable
from functools import cached_property
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from nextbest.actions.choices import Choices, availability, listed_indices
from nextbest.actions.space import Label
from nextbest.arrays import Flags, Floats, Indices
from nextbest.errors import InputError, listing
from nextbest.features.block import Cells
from nextbest.features.encoder import run_rows
from nextbest.features.graph import Feed
from nextbest.policies.policy import Decision, Policy
from nextbest.policies.prices import Charges, charge
from nextbest.policies.samplers import Scores
from nextbest.reasons.contest import contest
from nextbest.reasons.explanation import Explanation, as_texts
from nextbest.tables.layout import AVAILABLE
from nextbest.tables.spellings import items_of, label_of
from nextbest.tables.table import Table


def distributions(
    outputs: Feed, labels: Iterable[Any], indices: Iterable[int]
) -> dict[Any, dict[str, list[float]]] | None:
    """Each action's "returns", lowest first, and their "chances", if the model gives them."""
    if "returns" not in outputs:
        return None
    return {
        label: {name: outputs[name][0, index].tolist() for name in ("returns", "chances")}
        for label, index in zip(labels, indices, strict=True)
    }


class ChoicePolicy(Policy):
    @cached_property
    def choices(self) -> Choices:
        assert isinstance(self.manifest.actions, Choices)
        return self.manifest.actions

    @cached_property
    def labels(self) -> tuple[Label, ...]:
        return self.choices.labels

    @cached_property
    def tie(self) -> float:
        return self.manifest.prices.tie if self.manifest.prices else 0.0

    @cached_property
    def charges(self) -> Charges:
        own = self.manifest
        limits, bounds = (own.limits, own.prices.bounds) if own.prices else ((), ())
        return Charges(own.actions, own.costs, limits, bounds)

    @cached_property
    def _fixed_charges(self) -> list[float] | None:
        """Each action's, where that is the same in every row."""
        return None if self.charges.modelled else self._charged({})[0].tolist()

    def _charged(self, outputs: Feed) -> Floats:
        prices = self.manifest.prices.each if self.manifest.prices else ()
        return charge(self.charges.uses(outputs), prices)

    @cached_property
    def _indices(self) -> dict[str, int]:
        return {label_of(label): index for index, label in enumerate(self.labels)}

    def open_indices(self, available: Any) -> list[int]:
        """The listed actions that this policy knows. It cannot score the others."""
        if available is None:
            return list(range(len(self.labels)))
        if isinstance(available, list | tuple):
            available = [self.choices.text_of(a) if isinstance(a, dict) else a for a in available]
        listed = items_of(available)
        if indices := sorted({self._indices[text] for text in listed if text in self._indices}):
            return indices
        found = f"lists {listing(listed, 5)}, which this policy never saw" if listed else "is empty"
        raise InputError(f'"available" {found}. List at least one of {listing(self.labels)}.')

    def select(self, outputs: Feed, available: Any) -> Decision:
        scores, indices = outputs["scores"][0].tolist(), self.open_indices(available)
        scored = {self.labels[index]: scores[index] for index in indices}
        if self.manifest.prices:
            charges = self._fixed_charges or self._charged(outputs)[0].tolist()
            priced = [scores[index] - charges[index] for index in indices]
        else:
            priced = list(scored.values())
        place, probability = self.manifest.sampler.select_one(priced, self.random, self.tie)
        spreads = distributions(outputs, scored, indices)
        return Decision(self.choices.served(indices[place]), probability, scored, spreads)

    def scores(self, rows: pl.DataFrame) -> NDArray[np.float32]:
        """Without the distributions, which would be many times larger."""
        return run_rows(self.session.only("scores"), self.manifest.encoder.pack, rows)["scores"]

    def scored(self, rows: pl.DataFrame) -> Feed:
        """The scores, and what each action would use of any limits on outcomes."""
        return self.outputs(rows) if self.charges.modelled else {"scores": self.scores(rows)}

    def priced(self, rows: pl.DataFrame) -> Scores:
        """What the policy maximises: the scores, less the price of what each action would use."""
        return self._less_charges(self.scored(rows))

    def _less_charges(self, outputs: Feed) -> Scores:
        scores = outputs["scores"]
        return scores - self._charged(outputs) if self.manifest.prices else scores

    def probabilities(
        self, rows: pl.DataFrame, available: NDArray[np.bool_]
    ) -> NDArray[np.float64]:
        """The chance of each action in each row, exactly as served."""
        return self.manifest.sampler.probabilities(self.priced(rows), available, self.tie)

    def read_available(self, table: Table, column: str) -> pl.Expr:
        return listed_indices(column, table.schema[column], self.labels)

    def choose(self, rows: pl.DataFrame, explain: bool = False) -> pl.DataFrame:
        available, outputs = availability(rows[AVAILABLE], len(self.labels)), self.scored(rows)
        chosen, probability = self.manifest.sampler.select(
            self._less_charges(outputs), available, self.random, self.tie
        )
        answers = pl.DataFrame(
            {"action": self.choices.served_series()[chosen], "probability": probability}
        )
        if explain:
            found = self._explained(self.manifest.encoder.pack(rows), outputs, available, chosen)
            answers = answers.with_columns(as_texts(found, rows, self.manifest.features))
        return answers.select(pl.when(pl.col("probability") > 0).then(pl.all()))

    def explanation(
        self, cells: Cells, feed: Feed, outputs: Feed, decision: Decision
    ) -> dict[str, Any]:
        available = np.array([[label in decision.scores for label in self.labels]])
        chosen = np.array(self.open_indices([decision.action]))
        [found] = self._explained(feed, outputs, available, chosen)
        return found.to_dict(cells, self.manifest.features)

    def _explained(
        self, feed: Feed, outputs: Feed, available: Flags, chosen: Indices
    ) -> list[Explanation]:
        explores, priced = self.manifest.sampler.explores, self._less_charges(outputs)
        found = contest(outputs["scores"], available, chosen, explores, priced)
        return self.explainer.of_labels(feed, found, self.labels)
