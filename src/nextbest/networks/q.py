"""A network that values every action at once."""

from collections.abc import Sequence

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from nextbest.features.block import Slot
from nextbest.features.graph import Graph
from nextbest.maths.values import dueling, group_lasso
from nextbest.networks.own import Body, Maker, make_body
from nextbest.networks.stem import Stem


class QNetwork(eqx.Module):
    """Each action has `atoms` outputs: one for its mean, or many for a distribution."""

    stem: Stem
    body: Body
    columns: tuple[int, ...] = eqx.field(static=True)
    actions: int = eqx.field(static=True)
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
        module: Maker | None = None,
    ) -> None:
        stem_key, body_key = jax.random.split(key)
        self.stem = Stem(slots, stem_key)
        sizes = [self.stem.width, *hidden, (duels + actions) * atoms]
        self.body = make_body(sizes, body_key, module)
        self.columns = column_numbers(slots)
        self.actions, self.atoms, self.duels = actions, atoms, duels

    def __call__(
        self, state: Float[Array, "row slot"], candidates: None = None
    ) -> Float[Array, "row action atom"]:
        outputs = self.body(self.stem(state)).reshape(len(state), -1, self.atoms)
        return dueling(outputs[:, :1], outputs[:, 1:]) if self.duels else outputs

    def lasso(self) -> Float[Array, ""]:
        return column_lasso(self.stem, self.body.weights[0], self.columns)

    def to_onnx(self, graph: Graph, state: str) -> str:
        """A tensor of rows, actions and atoms."""
        flat = self.body.to_onnx(graph, self.stem.to_onnx(graph, state))
        shape = graph.integers([-1, self.duels + self.actions, self.atoms])
        outputs = graph.op("Reshape", flat, shape)
        if not self.duels:
            return outputs
        value, advantages = graph.ops(
            2, "Split", outputs, graph.integers([1, self.actions]), axis=1
        )
        mean = graph.op("ReduceMean", advantages, graph.integers([1]))
        return graph.op("Add", advantages, graph.op("Sub", value, mean))


def column_numbers(slots: Sequence[Slot]) -> tuple[int, ...]:
    """The column behind each dense slot."""
    names = [slot.column for slot in slots if not slot.ids]
    numbers = {name: number for number, name in enumerate(dict.fromkeys(names))}
    return tuple(numbers[name] for name in names)


def column_lasso(
    stem: Stem, weight: Float[Array, "input unit"], columns: Sequence[int]
) -> Float[Array, ""]:
    """The group lasso of the layer after a stem, by column. Embeddings shrink themselves."""
    if not columns:
        return jnp.zeros(())
    return group_lasso(jnp.square(weight[: stem.dense]).sum(axis=1), columns)
