"""The one update of value learning. Double, dueling, n-step and conservative are its settings."""

from abc import abstractmethod
from typing import Any, ClassVar, Literal

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, Int, PRNGKeyArray
from pydantic import Field

from nextbest.features.graph import ROWS, Graph, Outputs
from nextbest.learners.lasso import GroupLasso
from nextbest.maths.values import (
    best_action,
    conservative_penalty,
    huber,
    next_value,
    row_at,
    squared,
)
from nextbest.networks.own import Code
from nextbest.networks.pairs import PairNetwork
from nextbest.networks.q import QNetwork
from nextbest.training.gradient import Stats
from nextbest.training.learner import Fitted
from nextbest.training.priorities import Prioritised
from nextbest.training.problem import Problem
from nextbest.training.transitions import Rows, Transitions

Scalar = Float[Array, ""]
Atoms = Float[Array, "atom"]


class QState(eqx.Module):
    network: Any
    target: Any  # None where every episode is one step, and nothing follows
    moments: Any
    updates: Int[Array, ""]


class TargetLearner(GroupLasso):
    """Fits a network to targets that a lagging copy of it gives."""

    double: bool = True
    target_every: int = Field(100, ge=1)  # updates between copies to the target network

    @property
    def lag(self) -> int:
        return self.target_every

    @abstractmethod
    def network(self, problem: Problem, key: PRNGKeyArray) -> Any: ...

    @abstractmethod
    def following(self, state: QState, batch: Transitions) -> Rows:
        """What each row's next state is worth."""

    @abstractmethod
    def batch_loss(
        self, network: Any, batch: Transitions, following: Rows, updates: Rows
    ) -> tuple[Scalar, Stats]: ...

    def init(self, problem: Problem, key: PRNGKeyArray) -> QState:
        network = self.network(problem, key)
        target = None if problem.one_step else network
        return QState(network, target, self.moments(network), jnp.zeros((), jnp.int32))

    def update(
        self, state: QState, batch: Transitions, rate_factor: Scalar, key: PRNGKeyArray
    ) -> tuple[QState, Stats]:
        following, slope = self.following(state, batch), jax.grad(self.batch_loss, has_aux=True)
        gradients, stats = slope(state.network, batch, following, state.updates)
        network, moments = self.descend(state.network, gradients, state.moments, rate_factor)
        updates, target = state.updates + 1, state.target
        if target is not None:
            target = optax.periodic_update(network, target, updates, self.target_every)
        return QState(network, target, moments, updates), stats


class QLearner(TargetLearner, Prioritised):
    """A subclass says what the atoms of an action mean."""

    takes: ClassVar[tuple[str, ...]] = ("choices", "items")
    dueling: bool = True
    conservative: float = Field(0.0, ge=0)

    @property
    @abstractmethod
    def width(self) -> int:
        """Atoms for each action."""

    @abstractmethod
    def mean(self, atoms: Float[Array, "*row atom"]) -> Float[Array, "*row"]: ...

    def score(self, atoms: Float[Array, "*row atom"]) -> Float[Array, "*row"]:
        """What actions are ranked by."""
        return self.mean(atoms)

    @abstractmethod
    def row_loss(
        self, taken: Atoms, reward: Scalar, discount: Scalar, following: Atoms
    ) -> tuple[Scalar, Scalar]:
        """The loss of one transition, and its priority."""

    @abstractmethod
    def to_onnx(self, graph: Graph, atoms: str, problem: Problem) -> Outputs: ...

    def network(self, problem: Problem, key: PRNGKeyArray) -> Any:
        if problem.items:
            sides = problem.encoder.slots, problem.items.encoder.slots
            return PairNetwork(*sides, self.hidden, self.width, self.dueling, key, self.module)
        slots, actions = problem.encoder.slots, problem.action_count
        return QNetwork(slots, self.hidden, actions, self.width, self.dueling, key, self.module)

    def following(self, state: QState, batch: Transitions) -> Float[Array, "row atom"]:
        if state.target is None:  # all zeros; XLA would take seconds to fold constant ones
            return jnp.outer(batch.discount, jnp.ones(self.width))
        judge = state.target(batch.next_state, batch.next_candidates)
        chooser = state.network(batch.next_state, batch.next_candidates) if self.double else judge
        return jax.vmap(next_value)(self.score(chooser), judge, batch.next_available)

    def batch_loss(
        self, network: Any, batch: Transitions, following: Rows, updates: Rows
    ) -> tuple[Scalar, Stats]:
        candidates = batch.candidates  # of items, the one that was taken comes first
        needed = candidates if candidates is None or self.conservative else candidates[:, :1]
        atoms = network(batch.state, needed)
        taken = jax.vmap(row_at)(atoms, batch.action)
        losses, priority = jax.vmap(self.row_loss)(taken, batch.reward, batch.discount, following)
        if self.conservative:
            penalty = jax.vmap(conservative_penalty)(
                self.mean(atoms), batch.action, batch.available
            )
            losses += self.conservative * penalty
        loss, value = jnp.mean(batch.weight * losses), self.mean(taken)
        stats = Stats(loss, value.mean(), priority)
        if self.lasso:
            error = batch.reward + batch.discount * self.mean(following) - value
            loss += self.pressure(error, batch.weight, updates) * network.lasso()
        return loss, stats

    def act(
        self, state: QState, observed: Rows, available: Rows, noise: Rows, key: PRNGKeyArray
    ) -> Rows:
        """Epsilon-greedy."""
        whether, which = jax.random.split(key)
        at_random = jax.random.uniform(whether, (len(observed), 1)) < noise
        values = self.score(state.network(observed))
        values = jnp.where(at_random, jax.random.uniform(which, values.shape), values)
        return jax.vmap(best_action)(values, available)

    def export(self, state: QState, problem: Problem) -> Fitted:
        network = jax.device_get(state.network)
        return Fitted(
            self, lambda graph, at: self.to_onnx(graph, network.to_onnx(graph, at), problem)
        )


class DQN(QLearner):
    name: str = "dqn"
    # Huber misses the mean of rare, large rewards. A user's own takes (prediction, target).
    loss: Literal["squared", "huber"] | Code = "squared"

    @property
    def width(self) -> int:
        return 1

    def mean(self, atoms: Float[Array, "*row atom"]) -> Float[Array, "*row"]:
        return atoms[..., 0]

    def row_loss(
        self, taken: Atoms, reward: Scalar, discount: Scalar, following: Atoms
    ) -> tuple[Scalar, Scalar]:
        target = reward + discount * following[0]
        error = target - taken[0]
        if callable(self.loss):
            return jnp.mean(self.loss(taken[0], target)), jnp.abs(error)
        return huber(error) if self.loss == "huber" else squared(error), jnp.abs(error)

    def to_onnx(self, graph: Graph, atoms: str, problem: Problem) -> Outputs:
        values = problem.unscaled_to_onnx(graph, graph.op("Squeeze", atoms, graph.integers([2])))
        return {"scores": (problem.untried_last_to_onnx(graph, values), (ROWS, "actions"))}
