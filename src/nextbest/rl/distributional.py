"""Value learners that learn each action's whole distribution of returns."""

from abc import abstractmethod
from typing import Literal, Self

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float
from pydantic import Field, PrivateAttr, field_validator

from nextbest.learners.problem import Problem
from nextbest.policy.features.graph import ROWS, Graph, Outputs
from nextbest.rl.dqn import QLearner
from nextbest.rl.layers import Code
from nextbest.rl.losses import (
    Atoms,
    Scalar,
    cross_entropy,
    divergence,
    projected,
    tilted_loss,
    worst_probabilities,
)

MARGIN = 0.1  # of the range of logged returns, since a better policy may pass them
SMOOTHING = 0.05  # of the spread of returns; a wide threshold pulls quantiles towards the middle


class Distributional(QLearner):
    """A network that learns the spread of each action's returns.

    Attributes:
        worst_share: Actions are ranked by the mean of this worst share of their returns.
    """

    worst_share: float = Field(1.0, gt=0, le=1)

    @abstractmethod
    def distribution_to_onnx(self, graph: Graph, atoms: str) -> tuple[str, str]:
        """Scaled returns, lowest first, and their chances. Both are by row, action and atom."""

    def to_onnx(self, graph: Graph, atoms: str, problem: Problem) -> Outputs:
        returns, probabilities = self.distribution_to_onnx(graph, atoms)
        counted = probabilities
        if (share := self.worst_share) < 1:
            above = graph.op("CumSum", probabilities, graph.integers(2))
            below = graph.op("Sub", above, probabilities)
            counted = graph.op("Sub", graph.op("Min", above, share), graph.op("Min", below, share))
            counted = graph.op("Div", counted, share)
        parts = graph.op("Mul", returns, counted)
        scores = graph.op("ReduceSum", parts, graph.integers([2]), keepdims=0)
        scores = problem.untried_last_to_onnx(graph, problem.unscaled_to_onnx(graph, scores))
        shape = (ROWS, "actions", "atoms")
        return {
            "scores": (scores, shape[:2]),
            "returns": (problem.unscaled_to_onnx(graph, returns), shape),
            "chances": (probabilities, shape),
        }


class C51(Distributional):
    """Bellemare and others (2017). An action's atoms are the logits of evenly spaced returns.

    Attributes:
        atoms: How many such returns there are.
        support: The lowest and the highest, in the reward's units; by default, the log's.
        loss: "cross-entropy", "kl", or your own, of logits and target chances.
    """

    name: str = "c51"
    atoms: int = Field(51, ge=2, le=1024)
    support: tuple[float, float] | None = None
    loss: Literal["cross-entropy", "kl"] | Code = "cross-entropy"
    loss_slack = 0.015  # nats; distributions go on sharpening long after their means have settled
    _ends: tuple[float, float] = PrivateAttr((-1.0, 1.0))  # the support, scaled

    @field_validator("support")
    @classmethod
    def _rises(cls, support: tuple[float, float] | None) -> tuple[float, float] | None:
        if support and support[0] >= support[1]:
            raise ValueError("give the lowest return, and then a higher one")
        return support

    def suited_to(self, problem: Problem) -> Self:
        margin = max(MARGIN * (problem.highest - problem.lowest), problem.scale / 2)
        low, high = self.support or (problem.lowest - margin, problem.highest + margin)
        suited = self.model_copy()
        low, high = ((end - problem.offset) / problem.scale for end in (low, high))
        suited._ends = low, high
        return suited

    @property
    def width(self) -> int:
        return self.atoms

    @property
    def returns(self) -> Atoms:
        return jnp.asarray(np.linspace(*self._ends, self.atoms, dtype=np.float32))

    def mean(self, atoms: Float[Array, "*row atom"]) -> Float[Array, "*row"]:
        return (jax.nn.softmax(atoms) * self.returns).sum(axis=-1)

    def score(self, atoms: Float[Array, "*row atom"]) -> Float[Array, "*row"]:
        if self.worst_share == 1:
            return self.mean(atoms)
        return (worst_probabilities(jax.nn.softmax(atoms), self.worst_share) * self.returns).sum(
            axis=-1
        )

    def row_loss(
        self, taken: Atoms, reward: Scalar, discount: Scalar, following: Atoms
    ) -> tuple[Scalar, Scalar]:
        moved = reward + discount * self.returns
        target = projected(moved, jax.nn.softmax(following), self.returns)
        named = divergence if self.loss == "kl" else cross_entropy
        loss = jnp.mean((self.loss if callable(self.loss) else named)(taken, target))
        return loss, loss

    def distribution_to_onnx(self, graph: Graph, atoms: str) -> tuple[str, str]:
        returns = graph.op("Expand", self.returns, graph.op("Shape", atoms))
        return returns, graph.op("Softmax", atoms)


class QRDQN(Distributional):
    """Quantile regression (Dabney and others, 2018), with the mean learned apart.

    An action's first atom is its mean, and the rest place equally likely returns around it.
    Quantiles alone would miss a reward that is rarer than the last of them. Here the outermost one
    stands for that tail.

    Attributes:
        quantiles: How many such returns there are.
        threshold: That of Huber's smoothing, in the reward's units; by default it suits them.
        loss: "tilted", or your own, of quantiles and target quantiles.
    """

    name: str = "qr-dqn"
    quantiles: int = Field(32, ge=1, le=1024)
    threshold: float | None = Field(None, ge=0)
    loss: Literal["tilted"] | Code = "tilted"
    _threshold: float = PrivateAttr(SMOOTHING)  # scaled

    def suited_to(self, problem: Problem) -> Self:
        suited = self.model_copy()
        if self.threshold is not None:
            suited._threshold = self.threshold / problem.scale
        return suited

    @property
    def width(self) -> int:
        return 1 + self.quantiles

    def mean(self, atoms: Float[Array, "*row atom"]) -> Float[Array, "*row"]:
        return atoms[..., 0]

    def offsets(self, atoms: Float[Array, "*row atom"]) -> Float[Array, "*row quantile"]:
        return atoms[..., 1:] - atoms[..., 1:].mean(axis=-1, keepdims=True)

    def score(self, atoms: Float[Array, "*row atom"]) -> Float[Array, "*row"]:
        if self.worst_share == 1:
            return self.mean(atoms)
        probabilities = worst_probabilities(
            jnp.full(self.quantiles, 1 / self.quantiles), self.worst_share
        )
        return self.mean(atoms) + (probabilities * jnp.sort(self.offsets(atoms))).sum(axis=-1)

    def row_loss(
        self, taken: Atoms, reward: Scalar, discount: Scalar, following: Atoms
    ) -> tuple[Scalar, Scalar]:
        mean, offsets = self.mean(taken), self.offsets(taken)
        target = reward + discount * self.mean(following)
        targets = target + discount * self.offsets(following)
        if callable(self.loss):
            loss = jnp.mean(self.loss(mean + offsets, targets))
            return loss, loss
        loss = tilted_loss(jax.lax.stop_gradient(mean) + offsets, targets, self._threshold)
        return loss + optax.l2_loss(target - mean), loss

    def distribution_to_onnx(self, graph: Graph, atoms: str) -> tuple[str, str]:
        mean, rest = graph.ops(2, "Split", atoms, graph.integers([1, self.quantiles]), axis=2)
        shift = graph.op("Sub", mean, graph.op("ReduceMean", rest, graph.integers([2])))
        rising, _ = graph.ops(2, "TopK", rest, graph.integers([self.quantiles]), largest=0)
        probabilities = graph.op("Expand", 1 / self.quantiles, graph.op("Shape", rest))
        return graph.op("Add", rising, shift), probabilities
