"""A network that values a state and an item together, for each of a row's candidates."""

from collections.abc import Sequence

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from nextbest.features.block import Slot
from nextbest.features.graph import Graph
from nextbest.features.items import CANDIDATES, ENCODED
from nextbest.networks.mlp import MLP
from nextbest.networks.own import Body, Maker, make_body
from nextbest.networks.q import column_lasso, column_numbers
from nextbest.networks.stem import Stem

USUAL_UNITS = 64
LENIENCE = 0.35  # of the lasso: a match pays only once both sides have formed, so it needs time


class Tower(eqx.Module):
    """A state's or an item's share of the first layer: a term and a factor for each unit."""

    stem: Stem
    terms: MLP
    factors: MLP
    columns: tuple[int, ...] = eqx.field(static=True)

    def __init__(self, slots: Sequence[Slot], units: int, key: PRNGKeyArray) -> None:
        keys = jax.random.split(key, 3)
        self.stem = Stem(slots, keys[0])
        self.terms, self.factors = (MLP([self.stem.width, units], key) for key in keys[1:])
        self.columns = column_numbers(slots)

    def __call__(self, encoded: Float[Array, "*row slot"]) -> tuple[Array, Array]:
        inputs = self.stem(encoded)
        return self.terms(inputs), self.factors(inputs)

    def lasso(self) -> Float[Array, ""]:
        weight = jnp.hstack([self.terms.weights[0], self.factors.weights[0]])
        return column_lasso(self.stem, weight, self.columns)

    def to_onnx(self, graph: Graph, encoded: str) -> tuple[str, str]:
        inputs = self.stem.to_onnx(graph, encoded)
        return self.terms.to_onnx(graph, inputs), self.factors.to_onnx(graph, inputs)


class PairNetwork(eqx.Module):
    """The first layer multiplies the two sides as well as adding them, as a match does.

    An item's output never depends on the other candidates, so a new one scores alike anywhere.
    """

    state: Tower
    item: Tower
    body: Body
    value: MLP | None  # dueling: what the state is worth, whatever the item
    atoms: int = eqx.field(static=True)

    def __init__(
        self,
        slots: Sequence[Slot],
        item_slots: Sequence[Slot],
        hidden: Sequence[int],
        atoms: int,
        duels: bool,
        key: PRNGKeyArray,
        module: Maker | None = None,
    ) -> None:
        keys, sizes = jax.random.split(key, 4), [*(hidden or [USUAL_UNITS]), atoms]
        self.state, self.item = (
            Tower(slots, sizes[0], keys[0]),
            Tower(item_slots, sizes[0], keys[1]),
        )
        self.body = make_body(sizes, keys[2], module)
        self.value = MLP(sizes, keys[3]) if duels else None
        self.atoms = atoms

    def __call__(
        self, state: Float[Array, "row slot"], candidates: Float[Array, "row action slot"]
    ) -> Float[Array, "row action atom"]:
        value, advantages = self.parts(state, candidates)
        return value[:, None] + advantages

    def parts(
        self, state: Float[Array, "row slot"], candidates: Float[Array, "row action slot"]
    ) -> tuple[Float[Array, "row atom"], Float[Array, "row action atom"]]:
        (term, factor), (terms, factors) = self.state(state), self.item(candidates)
        advantages = self.body(jax.nn.relu(term[:, None] + terms + factor[:, None] * factors))
        if self.value is None:
            return jnp.zeros((len(state), self.atoms)), advantages
        return self.value(jax.nn.relu(term)), advantages

    def lasso(self) -> Float[Array, ""]:
        return LENIENCE * (self.state.lasso() + self.item.lasso())

    def to_onnx(self, graph: Graph, state: str) -> str:
        """A tensor of rows, candidates and atoms."""
        value, advantages = self.parts_to_onnx(graph, state)
        return advantages if value is None else graph.op("Add", advantages, value)

    def parts_to_onnx(self, graph: Graph, state: str) -> tuple[str | None, str]:
        def for_each(tensor: str) -> str:
            return graph.op("Unsqueeze", tensor, graph.integers([1]))

        term, factor = self.state.to_onnx(graph, state)
        terms, factors = (
            graph.op("Gather", t, CANDIDATES) for t in self.item.to_onnx(graph, ENCODED)
        )
        products = graph.op("Mul", factors, for_each(factor))
        units = graph.op("Relu", graph.op("Add", graph.op("Add", products, terms), for_each(term)))
        flat = self.body.to_onnx(graph, graph.op("Flatten", units, axis=2))
        shape = graph.op(
            "Concat", graph.op("Shape", CANDIDATES), graph.integers([self.atoms]), axis=0
        )
        advantages = graph.op("Reshape", flat, shape, allowzero=1)
        if self.value is None:
            return None, advantages
        return for_each(self.value.to_onnx(graph, graph.op("Relu", term))), advantages
