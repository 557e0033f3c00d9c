"""The start of every network: dense slots pass through, and codes are embedded."""

from collections.abc import Sequence
from itertools import groupby
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from nextbest.features.block import Slot
from nextbest.features.graph import Graph

EMBEDDING_WIDTH = 8
# On a log, tables are read at this many times their size, and so learn that much faster. At the
# rate of the other layers, those settle on one direction of a table before it has formed the rest.
EMBEDDING_RATE = 15.0
SHRINKAGE = 1.7  # a table must explain this many times what luck would, to be kept


class Span(NamedTuple):
    """Where a column's codes stand in the state. If pooled, as many weights follow them."""

    start: int
    stop: int
    pooled: bool
    rows: int  # as in Slot

    @property
    def rate(self) -> float:
        return EMBEDDING_RATE if self.rows else 1.0

    @property
    def end(self) -> int:
        return self.stop + self.pooled * (self.stop - self.start)


@jax.custom_vjp
def shrinking(table: Float[Array, "code embedding"], strength: float) -> Array:
    """The table itself, whose gradient gains that of a group lasso.

    A table could memorise a log. Its gradient from a batch is nearly all noise, which is the unit
    of the penalty, so the strength depends on neither the rewards nor the later layers.
    """
    return table


def _pulled(kept: tuple[Array, float], gradient: Array) -> tuple[Array, None]:
    table, strength = kept
    noise, size = jnp.linalg.norm(gradient, axis=0), jnp.linalg.norm(table, axis=0)
    return gradient + strength * noise * table / (size + 1e-12), None


shrinking.defvjp(lambda table, strength: (table, (table, strength)), _pulled)


class Stem(eqx.Module):
    tables: tuple[Float[Array, "code embedding"], ...]
    dense: int = eqx.field(static=True)
    spans: tuple[Span, ...] = eqx.field(static=True)

    def __init__(self, slots: Sequence[Slot], key: PRNGKeyArray) -> None:
        self.dense = start = sum(not slot.ids for slot in slots)
        spans = []
        for slot, run in groupby(slots[self.dense :]):
            spans.append(
                Span(start, start + len(list(run)) // (1 + slot.pooled), slot.pooled, slot.rows)
            )
            start = spans[-1].end
        self.spans = tuple(spans)
        # From zero, so that a label which is rarely seen stays close to "other".
        self.tables = tuple(jnp.zeros((slots[span.start].ids, EMBEDDING_WIDTH)) for span in spans)

    @property
    def width(self) -> int:
        return self.dense + sum(table.shape[1] for table in self.tables)

    def __call__(self, state: Float[Array, "*row slot"]) -> Float[Array, "*row width"]:
        if not self.tables:
            return state
        parts, coded = [state[..., : self.dense]], jax.lax.stop_gradient(state)
        for span, table in zip(self.spans, self.tables, strict=True):
            if span.rows:
                table = shrinking(
                    table, SHRINKAGE * (len(jnp.atleast_2d(state)) / span.rows) ** 0.5
                )
            vectors = span.rate * table[coded[..., span.start : span.stop].astype(jnp.int32)]
            if span.pooled:
                vectors *= coded[..., span.stop : span.end, None]
            parts.append(vectors.sum(axis=-2))
        return jnp.concatenate(parts, axis=-1)

    def to_onnx(self, graph: Graph, state: str) -> str:
        if not self.tables:
            return state
        parts = [graph.columns(state, 0, self.dense)] if self.dense else []
        for span, table in zip(self.spans, self.tables, strict=True):
            codes = graph.cast(graph.columns(state, span.start, span.stop), np.int64)
            vectors = graph.op("Gather", span.rate * table, codes)
            if span.pooled:
                weights = graph.columns(state, span.stop, span.end)
                vectors = graph.op(
                    "Mul", vectors, graph.op("Unsqueeze", weights, graph.integers([2]))
                )
            parts.append(graph.op("ReduceSum", vectors, graph.integers([1]), keepdims=0))
        return graph.join(parts)
