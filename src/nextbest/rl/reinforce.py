"""REINFORCE (Williams, 1992) with a learned baseline: the gradient is A grad log pi(a | s).

Live, each batch comes from the policy itself. On a log, a row counts by how much likelier the
policy is to take its action than the behaviour policy was. The returns are then that
policy's, so the result is one step of improvement on it. A small `n_step` goes further.
"""

from dataclasses import replace
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jaxtyping import PRNGKeyArray
from pydantic import Field

from nextbest.learners.learner import Fitted, Task
from nextbest.learners.problem import Problem, Rows, Transitions
from nextbest.policy.features.graph import ROWS, Graph, Outputs
from nextbest.rl.gradient import GradientLearner, Stats
from nextbest.rl.heads import QNetwork
from nextbest.rl.logged import fit_on_log
from nextbest.rl.losses import (
    Scalar,
    best_action,
    entropy,
    log_probabilities,
    reinforce_loss,
    truncated_ratio,
)

UNTRIED = -1e4  # the log-probability of an action that the log never took


class PolicyNetworks(NamedTuple):
    policy: Any
    critic: Any  # the baseline


class ReinforceState(eqx.Module):
    networks: PolicyNetworks
    moments: Any


class Reinforce(GradientLearner):
    """A policy gradient with a baseline.

    Attributes:
        entropy: The reward for staying undecided, in scaled units.
        max_ratio: The most that a log's row may count for.
    """

    on_policy = True

    name: str = "reinforce"
    # The whole episode. Where one is cut off, the baseline stands in for the rest.
    n_step: int = Field(1000, ge=1)
    entropy: float = Field(0.01, ge=0)
    max_ratio: float = Field(20.0, ge=1)

    def fit(self, task: Task) -> Fitted:
        return fit_on_log(self, replace(task, data=task.data.with_propensities(task.seed)))

    def init(self, problem: Problem, key: PRNGKeyArray) -> ReinforceState:
        slots, count = problem.encoder.slots, problem.action_count
        networks = PolicyNetworks(
            *(
                QNetwork(slots, self.hidden, outputs, 1, False, key, self.module)
                for outputs, key in zip((count, 1), jax.random.split(key), strict=True)
            )
        )
        return ReinforceState(networks, self.moments(networks))

    def batch_loss(self, networks: PolicyNetworks, batch: Transitions) -> tuple[Scalar, Stats]:
        def taken(logs: Rows) -> Rows:
            return jnp.take_along_axis(logs, batch.action[:, None], axis=1)[:, 0]

        fixed = jax.lax.stop_gradient
        baseline, following = (networks.critic(s)[:, 0, 0] for s in (batch.state, batch.next_state))
        advantage = batch.reward + batch.discount * fixed(following) - baseline
        logs = jax.vmap(log_probabilities)(networks.policy(batch.state)[..., 0], batch.available)
        ratio = jnp.ones(())
        if batch.propensity is not None:
            ratio = fixed(truncated_ratio(taken(logs), jnp.log(batch.propensity), self.max_ratio))
        fitting = ratio * optax.l2_loss(advantage)
        losses = fitting + ratio * reinforce_loss(taken(logs), advantage)
        losses -= self.entropy * jax.vmap(entropy)(logs, batch.available)
        # The gradient's own loss says nothing of progress; the return that the policy forgoes does.
        shown = jnp.mean(batch.weight * (fitting - (ratio - 1) * (advantage + baseline)))
        stats = Stats(shown, jnp.mean(batch.weight * baseline), jnp.abs(advantage))
        return jnp.mean(batch.weight * losses), stats

    def update(
        self, state: ReinforceState, batch: Transitions, rate_factor: Scalar, key: PRNGKeyArray
    ) -> tuple[ReinforceState, Stats]:
        gradients, stats = jax.grad(self.batch_loss, has_aux=True)(state.networks, batch)
        networks, moments = self.descend(state.networks, gradients, state.moments, rate_factor)
        return ReinforceState(networks, moments), stats

    def act(
        self, state: ReinforceState, observed: Rows, available: Rows, noise: Rows, key: PRNGKeyArray
    ) -> Rows:
        """At any noise above 0, a draw from the policy itself."""
        logits = state.networks.policy(observed)[..., 0]
        drawn = logits + (noise > 0) * jax.random.gumbel(key, logits.shape)
        return jax.vmap(best_action)(drawn, available)

    def export(self, state: ReinforceState, problem: Problem) -> Fitted:
        policy, critic = jax.device_get(state.networks)

        def to_onnx(graph: Graph, observed: str) -> Outputs:
            logits = graph.op("Squeeze", policy.to_onnx(graph, observed), graph.integers([2]))
            if problem.tried is not None:
                logits = graph.op("Where", graph.constant(problem.tried, bool), logits, UNTRIED)
            judged = graph.op("Flatten", critic.to_onnx(graph, observed))
            baseline = graph.op("Gather", judged, graph.integers(0), axis=1)
            return {
                "scores": (graph.op("LogSoftmax", logits, axis=1), (ROWS, "actions")),
                "value": (problem.unscaled_to_onnx(graph, baseline), (ROWS,)),
            }

        return Fitted(self, to_onnx)
