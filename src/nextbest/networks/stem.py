"""The start of every network: dense slots pass through, and codes are embedded."""

from collections.abc import Sequence

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from nextbest.features.block import Slot
from nextbest.features.graph import Graph

EMBEDDING_WIDTH = 8


class Stem(eqx.Module):
    tables: tuple[Float[Array, "code embedding"], ...]
    dense: int = eqx.field(static=True)

    def __init__(self, slots: Sequence[Slot], key: PRNGKeyArray) -> None:
        coded = [slot for slot in slots if slot.ids]
        self.dense = len(slots) - len(coded)
        # From zero, so that a label which is rarely seen stays close to "other".
        self.tables = tuple(jnp.zeros((slot.ids, EMBEDDING_WIDTH)) for slot in coded)

    @property
    def width(self) -> int:
        return self.dense + sum(table.shape[1] for table in self.tables)

    def __call__(self, state: Float[Array, "*row slot"]) -> Float[Array, "*row width"]:
        if not self.tables:
            return state
        codes = jax.lax.stop_gradient(state[..., self.dense :]).astype(jnp.int32)
        embedded = [table[codes[..., index]] for index, table in enumerate(self.tables)]
        return jnp.concatenate([state[..., : self.dense], *embedded], axis=-1)

    def draw(self, graph: Graph, state: str) -> str:
        if not self.tables:
            return state
        parts = [graph.columns(state, 0, self.dense)] if self.dense else []
        for index, table in enumerate(self.tables, start=self.dense):
            codes = graph.cast(graph.op("Gather", state, graph.integers(index), axis=1), np.int64)
            parts.append(graph.op("Gather", table, codes))
        return graph.join(parts)
