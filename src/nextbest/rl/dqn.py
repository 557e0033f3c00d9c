"""Deep Q-learning (Mnih and others, 2015): Q(s, a) is fitted to r + gamma max Q'(s', a').

Q' is a lagging copy of the network. Double (van Hasselt and others, 2016), dueling (Wang and
others, 2016), n-step and conservative (Kumar and others, 2020) are settings of the one update.
"""

from abc import abstractmethod
from typing import Any, Literal, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, Int, PRNGKeyArray
from pydantic import Field, SerializerFunctionWrapHandler, model_serializer

from nextbest.learners.learner import Fitted, Task
from nextbest.learners.problem import Problem, Rows, Transitions
from nextbest.policy.features.graph import ROWS, Graph, Outputs
from nextbest.rl.gradient import GradientLearner, Stats
from nextbest.rl.heads import PairNetwork, QNetwork
from nextbest.rl.layers import Code
from nextbest.rl.logged import fit_on_log
from nextbest.rl.losses import (
    LOSSES,
    Atoms,
    Scalar,
    best_action,
    conservative_penalty,
    next_value,
    row_at,
)
from nextbest.rl.optimiser import Adam, GroupLasso
from nextbest.rl.priorities import Prioritised


class QState(eqx.Module):
    network: Any
    target: Any  # None where every episode is one step, and nothing follows
    moments: Any
    updates: Int[Array, ""]

    @classmethod
    def of(cls, network: Any, adam: Adam, one_step: bool) -> Self:
        target = None if one_step else network
        return cls(network, target, adam.moments(network), jnp.zeros((), jnp.int32))

    def after(self, network: Any, moments: Any, target_every: int) -> "QState":
        updates, target = self.updates + 1, self.target
        if target is not None:
            target = optax.periodic_update(network, target, updates, target_every)
        return QState(network, target, moments, updates)


class TargetLearner(GradientLearner):
    """Descends towards what a copy of its network, `lag` updates old at most, says will follow."""

    @abstractmethod
    def following(self, state: QState, batch: Transitions) -> Rows: ...

    @abstractmethod
    def batch_loss(
        self, network: Any, batch: Transitions, following: Rows, updates: Rows
    ) -> tuple[Scalar, Stats]: ...

    def update(
        self, state: QState, batch: Transitions, rate_factor: Scalar, key: PRNGKeyArray
    ) -> tuple[QState, Stats]:
        following, slope = self.following(state, batch), jax.grad(self.batch_loss, has_aux=True)
        gradients, stats = slope(state.network, batch, following, state.updates)
        network, moments = self.descend(state.network, gradients, state.moments, rate_factor)
        return state.after(network, moments, self.lag), stats


class QLearner(GroupLasso, Prioritised, TargetLearner):
    """A subclass says what the atoms of an action mean.

    Attributes:
        dueling: Whether a state's value and each action's advantage are learned apart.
        conservative: The penalty on actions that the log did not take.
        double: Whether one network picks the next action, and the other values it.
        target_every: Updates between copies to the target network.
    """

    dueling: bool = True
    conservative: float = Field(0.0, ge=0)
    double: bool = True
    target_every: int = Field(100, ge=1)

    @property
    def lag(self) -> int:
        return self.target_every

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

    def fit(self, task: Task) -> Fitted:
        return fit_on_log(self, task)

    def init(self, problem: Problem, key: PRNGKeyArray) -> QState:
        slots, head = problem.encoder.slots, (self.width, self.dueling, key, self.module)
        network = (
            PairNetwork(slots, problem.items.encoder.slots, self.hidden, *head)
            if problem.items
            else QNetwork(slots, self.hidden, problem.action_count, *head)
        )
        return QState.of(network, self, problem.one_step)

    def following(self, state: QState, batch: Transitions) -> Float[Array, "row atom"]:
        """The atoms of the best action in each next state."""
        if state.target is None:  # all zeros; XLA would take seconds to fold constant ones
            return jnp.outer(batch.discount, jnp.ones(self.width))
        nuisances = state.target(batch.next_state, batch.next_candidates)
        chooser = (
            state.network(batch.next_state, batch.next_candidates) if self.double else nuisances
        )
        return jax.vmap(next_value)(self.score(chooser), nuisances, batch.next_available)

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


# Over several steps, an action's effect is faint beside the noise of what follows. Small, noisy
# updates drown it, and the usual lasso drops the columns that it depends on (`nurture/seen`). So
# updates are steadier there, and the lasso is a fixed prior, which more rows outweigh.
STEADY = {"batch_size": 256, "learning_rate": 2e-3, "decay": 0.5}
LASSO_PRIOR = 300


class DQN(QLearner):
    """A network that learns each action's value.

    Attributes:
        loss: "squared", your own, or "huber", which misses the mean of rare, large rewards.
    """

    name: str = "dqn"
    # Huber misses the mean of rare, large rewards. A user's own takes (prediction, target).
    loss: Literal["squared", "huber"] | Code = "squared"

    @model_serializer(mode="wrap")
    def _as_given(self, dump: SerializerFunctionWrapHandler) -> dict[str, Any]:
        """What depends on the log stays open in a run's settings."""
        unset = STEADY.keys() - self.model_fields_set
        return {name: value for name, value in dump(self).items() if name not in unset}

    def suited_to_log(self, transitions: int, one_step: bool) -> Self:
        usual = super().suited_to_log(transitions, one_step)
        if one_step:
            return usual
        steady = {name: STEADY[name] for name in STEADY.keys() - self.model_fields_set}
        if self.lasso is None and usual.lasso:
            steady["lasso"] = min(usual.lasso, float(f"{LASSO_PRIOR / transitions:.1g}"))
        return usual.model_copy(update=steady)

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
        return LOSSES[self.loss](error), jnp.abs(error)

    def to_onnx(self, graph: Graph, atoms: str, problem: Problem) -> Outputs:
        values = problem.unscaled_to_onnx(graph, graph.op("Squeeze", atoms, graph.integers([2])))
        return {"scores": (problem.untried_last_to_onnx(graph, values), (ROWS, "actions"))}
