"""The networks that choose amounts, and those that value them."""

from collections.abc import Sequence

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from nextbest.features.block import Slot
from nextbest.features.graph import Graph
from nextbest.networks.own import Body, Maker, make_body
from nextbest.networks.q import column_lasso, column_numbers
from nextbest.networks.stem import Stem


class Actor(eqx.Module):
    stem: Stem
    body: Body
    outputs: int = eqx.field(static=True)

    def __init__(
        self,
        slots: Sequence[Slot],
        hidden: Sequence[int],
        outputs: int,
        key: PRNGKeyArray,
        module: Maker | None = None,
    ) -> None:
        stem_key, body_key = jax.random.split(key)
        self.stem = Stem(slots, stem_key)
        self.body = make_body([self.stem.width, *hidden, outputs], body_key, module)
        self.outputs = outputs

    def __call__(self, state: Float[Array, "row slot"]) -> Float[Array, "row output"]:
        return self.body(self.stem(state))

    def to_onnx(self, graph: Graph, state: str) -> str:
        return self.body.to_onnx(graph, self.stem.to_onnx(graph, state))


class Critic(eqx.Module):
    """`inputs` is how many numbers describe an action."""

    stem: Stem
    body: Body
    columns: tuple[int, ...] = eqx.field(static=True)

    def __init__(
        self,
        slots: Sequence[Slot],
        hidden: Sequence[int],
        inputs: int,
        key: PRNGKeyArray,
        module: Maker | None = None,
    ) -> None:
        stem_key, body_key = jax.random.split(key)
        self.stem = Stem(slots, stem_key)
        self.body = make_body([self.stem.width + inputs, *hidden, 1], body_key, module)
        self.columns = column_numbers(slots)

    def __call__(
        self, state: Float[Array, "row slot"], action: Float[Array, "row input"]
    ) -> Float[Array, "row"]:
        return self.body(jnp.concatenate([self.stem(state), action], axis=1))[:, 0]

    def lasso(self) -> Float[Array, ""]:
        """Of the state's columns. The action is never left out."""
        return column_lasso(self.stem, self.body.weights[0], self.columns)
