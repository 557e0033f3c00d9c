"""The one update of actor-critic learning. DDPG, TD3 and SAC differ in how the actor proposes.

An actor gives positions within each row's range. Live, that range is the bounds. On a log it is
the amounts that were tried in such states, which a batch holds as `ranges`.
"""

from abc import abstractmethod
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar, Literal, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, Int, PRNGKeyArray
from pydantic import Field

from nextbest.data.actions.amounts import Amounts
from nextbest.learners.learner import Fitted, Task
from nextbest.learners.problem import Problem, Rows, Transitions
from nextbest.policy.amounts import STEADY_DEVIATION, amounts_to_onnx
from nextbest.policy.features.graph import Graph, Outputs
from nextbest.policy.samplers import Sampler
from nextbest.rl.gradient import GradientLearner, Stats
from nextbest.rl.heads import Actor, Critic
from nextbest.rl.layers import Code
from nextbest.rl.logged import fit_on_log
from nextbest.rl.losses import (
    LOG_DEVIATIONS,
    LOSSES,
    Scalar,
    amount_at,
    jittered,
    position_of,
    restraint,
    soft_target,
    squashed_log_density,
)
from nextbest.rl.optimiser import GroupLasso, Moments
from nextbest.rl.priorities import Prioritised

TEMPERATURE_RATE = 3.0  # it has orders of magnitude to cross

USUAL_CLONING = 0.5  # keeps the actor within half of the range from the log, as TD3+BC does


class Networks(NamedTuple):
    actor: Any
    critics: tuple[Any, ...]


class Momenta(NamedTuple):
    actor: Moments
    critics: Moments


class ActorState(eqx.Module):
    networks: Networks
    targets: Networks | None  # None where every episode is one step, and nothing follows
    moments: Momenta
    log_temperature: Scalar
    temperature_moments: Moments
    updates: Int[Array, ""]


class Proposal(NamedTuple):
    mean: Float[Array, "row amount"]  # before the tanh
    position: Float[Array, "row amount"]
    log_density: Float[Array, "row"]  # 0 where the actor is not random


class ActorCritic(GroupLasso, Prioritised, GradientLearner):
    """An actor that sets amounts, and critics that value them.

    Attributes:
        critics: How many there are.
        tau: How far target networks move in an update.
        delay: Updates of the critics for each of the actor.
        cloning: The pull towards the logged amounts; by default 0.5 on logs of several steps.
        loss: The critics' loss: "squared", "huber" or your own.
    """

    random: ClassVar[bool] = False  # whether the actor also gives deviations

    critics: int = Field(2, ge=1, le=16)
    tau: float = Field(0.01, gt=0, le=1)
    delay: int = Field(1, ge=1)
    # Keeps the actor, on average, within 1 / (4 cloning) of the range from the logged amounts.
    cloning: float | None = Field(None, ge=0)
    loss: Literal["squared", "huber"] | Code = "squared"

    @property
    def lag(self) -> int:
        return round(self.delay / self.tau)

    @abstractmethod
    def propose(self, actor: Any, observed: Rows, draws: Rows) -> Proposal:
        """`draws` are standard normal, one for each row and amount."""

    @abstractmethod
    def propose_next(self, state: ActorState, observed: Rows, draws: Rows) -> Proposal:
        """The action that a target values."""

    @abstractmethod
    def explore(self, proposal: Proposal, noise: Rows, draws: Rows) -> Rows: ...

    def first_temperature(self) -> float:
        return 1.0

    def tune(
        self, state: ActorState, proposal: Proposal, rate_factor: Scalar
    ) -> tuple[Scalar, Any]:
        """The next log temperature, and its moments."""
        return state.log_temperature, state.temperature_moments

    def suited_to(self, problem: Problem) -> Self:
        if self.cloning is not None:
            return self
        # Errors compound only where values are built on values.
        compounds = problem.ranges is not None and not problem.one_step
        return self.model_copy(update={"cloning": USUAL_CLONING if compounds else 0.0})

    def fit(self, task: Task) -> Fitted:
        return fit_on_log(self, task)

    def init(self, problem: Problem, key: PRNGKeyArray) -> ActorState:
        slots, count = problem.encoder.slots, problem.action_count
        first, *others = jax.random.split(key, 1 + self.critics)
        inputs = count * (1 if problem.ranges is None else 2)
        networks = Networks(
            Actor(slots, self.hidden, count * (1 + self.random), first, self.module),
            tuple(Critic(slots, self.hidden, 1, key, self.module, inputs) for key in others),
        )
        log_temperature = jnp.log(jnp.float32(self.first_temperature()))
        return ActorState(
            networks,
            None if problem.one_step else networks,
            Momenta(*map(self.moments, networks)),
            log_temperature,
            self.moments(log_temperature),
            jnp.zeros((), jnp.int32),
        )

    def target(self, state: ActorState, batch: Transitions, draws: Rows) -> Rows:
        if state.targets is None:
            return batch.reward
        following = self.propose_next(state, batch.next_state, draws)
        action = _described(following.position, batch.next_ranges)
        values = _values(state.targets.critics, batch.next_state, action)
        bonus = -jnp.exp(state.log_temperature) * following.log_density
        return jax.vmap(soft_target)(batch.reward, batch.discount, values, bonus)

    def critic_loss(
        self, critics: Any, batch: Transitions, target: Rows, updates: Rows
    ) -> tuple[Scalar, Stats]:
        values = _values(critics, batch.state, _logged(batch))
        errors = target[:, None] - values
        if callable(self.loss):
            losses = jax.vmap(jax.vmap(self.loss, (0, None)))(values, target)
        else:
            losses = LOSSES[self.loss](errors)
        loss = jnp.mean(batch.weight * losses.mean(axis=1))
        stats = Stats(loss, values.mean(), jnp.abs(errors).mean(axis=1))
        if self.lasso:
            pressure = self.pressure(errors.mean(axis=1), batch.weight, updates)
            loss += pressure * sum(critic.lasso() for critic in critics) / len(critics)
        return loss, stats

    def actor_loss(
        self, actor: Any, state: ActorState, batch: Transitions, draws: Rows
    ) -> tuple[Scalar, Proposal]:
        """Its gradient follows the critics' slope, dQ/da."""

        def value(position: Rows) -> Scalar:
            action = _described(position, batch.ranges)
            return _values(state.networks.critics, batch.state, action).mean(axis=1).sum()

        proposal = self.propose(actor, batch.state, draws)
        slope = jax.grad(value)(jax.lax.stop_gradient(proposal.position))
        logged = _logged(batch)[:, : slope.shape[1]]
        held = jax.vmap(restraint, (0, 0, 0, None))(
            proposal.mean, proposal.position, logged, self.cloning or 0.0
        )
        losses = (
            jnp.exp(state.log_temperature) * proposal.log_density
            - (slope * proposal.position).sum(axis=1)
            + jnp.abs(slope).mean() * held  # so that one setting suits any reward and horizon
        )
        return losses.mean(), proposal

    def update(
        self, state: ActorState, batch: Transitions, rate_factor: Scalar, key: PRNGKeyArray
    ) -> tuple[ActorState, Stats]:
        next_draws, draws = jax.random.normal(key, (2, *batch.action.shape), jnp.float32)
        target, (actor, critics) = self.target(state, batch, next_draws), state.networks
        gradients, stats = jax.grad(self.critic_loss, has_aux=True)(
            critics, batch, target, state.updates
        )
        critics, moments = self.descend(critics, gradients, state.moments.critics, rate_factor)
        state = replace(
            state,
            networks=Networks(actor, critics),
            moments=state.moments._replace(critics=moments),
            updates=state.updates + 1,
        )
        if self.delay == 1:
            return self.improve(state, batch, rate_factor, draws), stats
        due = state.updates % self.delay == 0
        improved = partial(self.improve, state, batch, rate_factor, draws)
        return jax.lax.cond(due, improved, lambda: state), stats

    def improve(
        self, state: ActorState, batch: Transitions, rate_factor: Scalar, draws: Rows
    ) -> ActorState:
        """A step of the actor, the temperature and the targets."""
        actor, targets = state.networks.actor, state.targets
        gradients, proposal = jax.grad(self.actor_loss, has_aux=True)(actor, state, batch, draws)
        actor, moments = self.descend(actor, gradients, state.moments.actor, rate_factor)
        networks = state.networks._replace(actor=actor)
        if targets is not None:
            targets = optax.incremental_update(networks, targets, self.tau)
        tuned = self.tune(state, proposal, rate_factor)
        momenta = state.moments._replace(actor=moments)
        return ActorState(networks, targets, momenta, *tuned, state.updates)

    def act(
        self, state: ActorState, observed: Rows, available: Rows, noise: Rows, key: PRNGKeyArray
    ) -> Rows:
        """Amounts between -1 and 1. At a noise of 1 they are uniform."""
        actor = state.networks.actor
        draws = jax.random.normal(
            key, (len(observed), actor.outputs // (1 + self.random)), jnp.float32
        )
        position = self.explore(self.propose(actor, observed, draws), noise, draws)
        return jnp.where(noise >= 1, jax.lax.erf(draws / 2**0.5), position)

    def export(self, state: ActorState, problem: Problem) -> Fitted:
        actor, count = jax.device_get(state.networks.actor), problem.action_count

        def to_onnx(graph: Graph, observed: str) -> Outputs:
            outputs = actor.to_onnx(graph, observed)
            deviation = graph.constant(STEADY_DEVIATION)
            if self.random:
                logs = graph.op("Clip", graph.columns(outputs, count, 2 * count), *LOG_DEVIATIONS)
                outputs, deviation = graph.columns(outputs, 0, count), graph.op("Exp", logs)
            ranges, served = problem.ranges, problem.served
            assert isinstance(served, Amounts)
            tried = (ranges.to_onnx(graph, observed), ranges.gaps) if ranges else (None, ())
            return amounts_to_onnx(graph, served, outputs, deviation, *tried)

        return Fitted(self, to_onnx, sampler=Sampler(name="softmax" if self.random else "greedy"))


def _values(critics: Any, observed: Rows, action: Rows) -> Float[Array, "row critic"]:
    return jnp.stack([critic(observed, action) for critic in critics], axis=1)


def _described(position: Rows, ranges: Rows) -> Rows:
    """On a log, critics see the position too: the amount itself may nearly follow the state."""
    if ranges is None:
        return position
    return jnp.concatenate([position, jax.vmap(amount_at)(position, ranges)], axis=1)


def _logged(batch: Transitions) -> Rows:
    if batch.ranges is None:
        return batch.action
    position = jax.vmap(position_of)(batch.action, batch.ranges)
    return jnp.concatenate([jnp.clip(position, -3, 3), batch.action], axis=1)


class SteadyActorCritic(ActorCritic):
    """The actor is deterministic. Noise is in halves of the range.

    Attributes:
        target_noise: The noise on a target's amount, in halves of the range.
        noise_clip: The most that this noise may be.
    """

    target_noise: float = Field(0.0, ge=0)
    noise_clip: float = Field(0.5, ge=0)

    def propose(self, actor: Any, observed: Rows, draws: Rows) -> Proposal:
        mean = actor(observed)
        return Proposal(mean, jnp.tanh(mean), jnp.zeros(len(mean)))

    def propose_next(self, state: ActorState, observed: Rows, draws: Rows) -> Proposal:
        assert state.targets is not None
        proposal = self.propose(state.targets.actor, observed, draws)
        position = jittered(proposal.position, self.target_noise * draws, self.noise_clip)
        return proposal._replace(position=position)

    def explore(self, proposal: Proposal, noise: Rows, draws: Rows) -> Rows:
        return jnp.clip(proposal.position + noise * draws, -1, 1)


class DDPG(SteadyActorCritic):
    """Lillicrap and others (2016): one critic, whose slope dQ/da the actor follows."""

    name: str = "ddpg"
    critics: int = Field(1, ge=1, le=16)


class TD3(SteadyActorCritic):
    """Fujimoto and others (2018): the lower of two critics, noisy targets and a delayed actor."""

    name: str = "td3"
    delay: int = Field(2, ge=1)
    target_noise: float = Field(0.2, ge=0)


class SAC(ActorCritic):
    """Haarnoja and others (2018): a Gaussian actor, squashed by tanh and paid for its entropy.

    Attributes:
        temperature: What entropy is worth at the start.
        tune_temperature: Whether that is tuned.
        entropy: What the tuning aims at, for each amount.
    """

    name: str = "sac"
    random: ClassVar[bool] = True
    temperature: float = Field(0.1, gt=0)
    tune_temperature: bool = True
    entropy: float = -1.0

    def propose(self, actor: Any, observed: Rows, draws: Rows) -> Proposal:
        mean, log_deviation = jnp.split(actor(observed), 2, axis=1)
        log_deviation = jnp.clip(log_deviation, *LOG_DEVIATIONS)
        sample = mean + jnp.exp(log_deviation) * draws
        log_density = jax.vmap(squashed_log_density)(sample, mean, log_deviation)
        return Proposal(mean, jnp.tanh(sample), log_density)

    def propose_next(self, state: ActorState, observed: Rows, draws: Rows) -> Proposal:
        return self.propose(state.networks.actor, observed, draws)

    def explore(self, proposal: Proposal, noise: Rows, draws: Rows) -> Rows:
        return jnp.where(noise > 0, proposal.position, jnp.tanh(proposal.mean))

    def first_temperature(self) -> float:
        return self.temperature

    def tune(
        self, state: ActorState, proposal: Proposal, rate_factor: Scalar
    ) -> tuple[Scalar, Any]:
        surplus = -proposal.log_density.mean() - self.entropy * proposal.mean.shape[1]
        rate_factor = rate_factor * TEMPERATURE_RATE * self.tune_temperature
        moments = state.temperature_moments
        return self.descend(state.log_temperature, jnp.float32(surplus), moments, rate_factor)
