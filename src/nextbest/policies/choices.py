"""A policy that picks one of a fixed set of labels."""

from collections.abc import Iterable
from functools import cached_property
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from nextbest.actions.choices import Choices, availability, listed_indices
from nextbest.actions.space import Label
from nextbest.errors import InputError, listing
from nextbest.features.encoder import run_rows
from nextbest.features.graph import Feed
from nextbest.policies.policy import Decision, Policy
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
    def labels(self) -> tuple[Label, ...]:
        assert isinstance(self.manifest.actions, Choices)
        return self.manifest.actions.labels

    @cached_property
    def _indices(self) -> dict[str, int]:
        return {label_of(label): index for index, label in enumerate(self.labels)}

    def open_indices(self, available: Any) -> list[int]:
        """The listed actions that this policy knows. It cannot score the others."""
        if available is None:
            return list(range(len(self.labels)))
        listed = items_of(available)
        if indices := sorted({self._indices[text] for text in listed if text in self._indices}):
            return indices
        found = f"lists {listing(listed, 5)}, which this policy never saw" if listed else "is empty"
        raise InputError(f'"available" {found}. List at least one of {listing(self.labels)}.')

    def select(self, outputs: Feed, available: Any) -> Decision:
        scores, indices = outputs["scores"][0].tolist(), self.open_indices(available)
        scored = {self.labels[index]: scores[index] for index in indices}
        place, probability = self.manifest.sampler.select_one(list(scored.values()), self.random)
        spreads = distributions(outputs, scored, indices)
        return Decision(self.labels[indices[place]], probability, scored, spreads)

    def scores(self, rows: pl.DataFrame) -> NDArray[np.float32]:
        """Without the distributions, which would be many times larger."""
        return run_rows(self.session.only("scores"), self.manifest.encoder.pack, rows)["scores"]

    def probabilities(
        self, rows: pl.DataFrame, available: NDArray[np.bool_]
    ) -> NDArray[np.float64]:
        """The chance of each action in each row, exactly as served."""
        return self.manifest.sampler.probabilities(self.scores(rows), available)

    def read_available(self, table: Table, column: str) -> pl.Expr:
        return listed_indices(column, table.schema[column], self.labels)

    def choose(self, rows: pl.DataFrame) -> pl.DataFrame:
        available = availability(rows[AVAILABLE], len(self.labels))
        chosen, probability = self.manifest.sampler.select(
            self.scores(rows), available, self.random
        )
        answers = pl.DataFrame(
            {"action": pl.Series(self.labels)[chosen], "probability": probability}
        )
        return answers.select(pl.when(pl.col("probability") > 0).then(pl.all()))
