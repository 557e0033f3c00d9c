"""A network that values every action at once."""

from collections.abc import Sequence

import equinox as eqx
import jax
from jaxtyping import Array, Float, PRNGKeyArray

from nextbest.features.block import Slot
from nextbest.features.graph import Graph
from nextbest.maths.values import dueling
from nextbest.networks.mlp import MLP
from nextbest.networks.stem import Stem


class QNetwork(eqx.Module):
    """Each action has `atoms` outputs: one for its mean, or many for a distribution."""

    stem: Stem
    body: MLP
    atoms: int = eqx.field(static=True)
    duels: bool = eqx.field(static=True)

    def __init__(
        self,
        slots: Sequence[Slot],
        hidden: Sequence[int],
        actions: int,
        atoms: int,
        duels: bool,
        key: PRNGKeyArray,
    ) -> None:
        stem_key, body_key = jax.random.split(key)
        self.stem = Stem(slots, stem_key)
        self.body = MLP([self.stem.width, *hidden, (duels + actions) * atoms], body_key)
        self.atoms, self.duels = atoms, duels

    def __call__(
        self, state: Float[Array, "row slot"], candidates: None = None
    ) -> Float[Array, "row action atom"]:
        return self._head(self.body(self.stem(state)))

    def _head(self, outputs: Float[Array, "row output"]) -> Float[Array, "row action atom"]:
        outputs = outputs.reshape(len(outputs), -1, self.atoms)
        return dueling(outputs[:, :1], outputs[:, 1:]) if self.duels else outputs

    def draw(self, graph: Graph, state: str) -> str:
        """A tensor of rows, actions and atoms."""
        # The head is linear, so it folds into the last layer.
        weight, bias = self._head(self.body.weights[-1]), self._head(self.body.biases[-1][None])
        body = eqx.tree_at(
            lambda body: (body.weights[-1], body.biases[-1]),
            self.body,
            (weight.reshape(len(weight), -1), bias.ravel()),
        )
        flat = body.draw(graph, self.stem.draw(graph, state))
        return graph.op("Reshape", flat, graph.integers([-1, *bias.shape[1:]]))
