"""The networks of each kind of action: Q for labels, actor and critic for amounts, Q for items."""

from collections.abc import Sequence

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from nextbest.policy.features.blocks import Slot
from nextbest.policy.features.encoder import CANDIDATES, ENCODED
from nextbest.policy.features.graph import Graph
from nextbest.rl.layers import MLP, Body, Maker, Stem, make_body
from nextbest.rl.losses import dueling


class Network(eqx.Module):
    """A stem, and a body that also takes `beside` numbers which describe an action."""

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
        beside: int = 0,
    ) -> None:
        self.stem, self.outputs = Stem(slots), outputs
        sizes = [self.stem.width + beside, *hidden, outputs]
        self.body = make_body(sizes, jax.random.split(key)[1], module)

    def lasso(self) -> Float[Array, ""]:
        """Of the state's columns. An action is never left out."""
        return self.stem.lasso(self.body.weights[0])

    def to_onnx(self, graph: Graph, state: str) -> str:
        return self.body.to_onnx(graph, self.stem.to_onnx(graph, state))


class Actor(Network):
    __init__ = Network.__init__  # in place of a dataclass's own

    def __call__(self, state: Float[Array, "row slot"]) -> Float[Array, "row output"]:
        return self.body(self.stem(state))


class Critic(Network):
    __init__ = Network.__init__

    def __call__(
        self, state: Float[Array, "row slot"], action: Float[Array, "row beside"]
    ) -> Float[Array, "row"]:
        return self.body(jnp.concatenate([self.stem(state), action], axis=1))[:, 0]


class QNetwork(Network):
    """Each action has `atoms` outputs: one for its mean, or many for a distribution."""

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
        super().__init__(slots, hidden, (duels + actions) * atoms, key, module)
        self.actions, self.atoms, self.duels = actions, atoms, duels

    def __call__(
        self, state: Float[Array, "row slot"], candidates: None = None
    ) -> Float[Array, "row action atom"]:
        outputs = self.body(self.stem(state)).reshape(len(state), -1, self.atoms)
        return dueling(outputs[:, :1], outputs[:, 1:]) if self.duels else outputs

    def to_onnx(self, graph: Graph, state: str) -> str:
        """A tensor of rows, actions and atoms."""
        flat = super().to_onnx(graph, state)
        shape = graph.integers([-1, self.duels + self.actions, self.atoms])
        outputs = graph.op("Reshape", flat, shape)
        if not self.duels:
            return outputs
        value, advantages = graph.ops(
            2, "Split", outputs, graph.integers([1, self.actions]), axis=1
        )
        mean = graph.op("ReduceMean", advantages, graph.integers([1]))
        return graph.op("Add", advantages, graph.op("Sub", value, mean))


USUAL_UNITS = 64
LENIENCE = 0.35  # of the lasso: a match pays only once both sides have formed, so it needs time


class Tower(eqx.Module):
    """A state's or an item's share of the first layer: a term and a factor for each unit."""

    stem: Stem
    terms: MLP
    factors: MLP

    def __init__(self, slots: Sequence[Slot], units: int, key: PRNGKeyArray) -> None:
        self.stem, keys = Stem(slots), jax.random.split(key, 3)
        self.terms, self.factors = (MLP([self.stem.width, units], key) for key in keys[1:])

    def __call__(self, encoded: Float[Array, "*row slot"]) -> tuple[Array, Array]:
        inputs = self.stem(encoded)
        return self.terms(inputs), self.factors(inputs)

    def lasso(self) -> Float[Array, ""]:
        return self.stem.lasso(jnp.hstack([self.terms.weights[0], self.factors.weights[0]]))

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
        self.state = Tower(slots, sizes[0], keys[0])
        self.item = Tower(item_slots, sizes[0], keys[1])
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
