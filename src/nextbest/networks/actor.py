"""The networks that choose amounts, and those that value them."""

from collections.abc import Sequence

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from nextbest.features.block import Slot
from nextbest.features.graph import Graph
from nextbest.networks.mlp import MLP
from nextbest.networks.stem import Stem


class Actor(eqx.Module):
    stem: Stem
    body: MLP

    def __init__(
        self, slots: Sequence[Slot], hidden: Sequence[int], outputs: int, key: PRNGKeyArray
    ) -> None:
        stem_key, body_key = jax.random.split(key)
        self.stem = Stem(slots, stem_key)
        self.body = MLP([self.stem.width, *hidden, outputs], body_key)

    def __call__(self, state: Float[Array, "row slot"]) -> Float[Array, "row output"]:
        return self.body(self.stem(state))

    def draw(self, graph: Graph, state: str) -> str:
        return self.body.draw(graph, self.stem.draw(graph, state))


class Critic(eqx.Module):
    stem: Stem
    body: MLP

    def __init__(
        self, slots: Sequence[Slot], hidden: Sequence[int], inputs: int, key: PRNGKeyArray
    ) -> None:
        """`inputs` is how many numbers describe an action."""
        stem_key, body_key = jax.random.split(key)
        self.stem = Stem(slots, stem_key)
        self.body = MLP([self.stem.width + inputs, *hidden, 1], body_key)

    def __call__(
        self, state: Float[Array, "row slot"], action: Float[Array, "row input"]
    ) -> Float[Array, "row"]:
        return self.body(jnp.concatenate([self.stem(state), action], axis=1))[:, 0]
