"""Targets and losses of value learning, each for one transition."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Bool, Float, Int

Scalar = Float[Array, ""]
LOSSES = {"squared": optax.l2_loss, "huber": optax.huber_loss}  # of an error


def best_action(values: Float[Array, "action"], available: Bool[Array, "action"]) -> Int[Array, ""]:
    return jnp.argmax(jnp.where(available, values, -jnp.inf))


def row_at(rows: Float[Array, "action atom"], action: Int[Array, ""]) -> Float[Array, "atom"]:
    """`rows[action]`, in a form whose gradient needs no scatter."""
    return jnp.where(jnp.arange(len(rows))[:, None] == action, rows, 0).sum(axis=0)


def next_value(
    chooser: Float[Array, "action"],
    nuisances: Float[Array, "action atom"],
    available: Bool[Array, "action"],
) -> Float[Array, "atom"]:
    """One network picks the next action and the other values it."""
    return nuisances[best_action(chooser, available)]


def conservative_penalty(
    values: Float[Array, "action"], action: Int[Array, ""], available: Bool[Array, "action"]
) -> Float[Array, ""]:
    """Large where actions that the log did not take look better than the one that it took."""
    return jax.nn.logsumexp(values, where=available) - values[action]


def dueling(
    value: Float[Array, "*row 1 atom"], advantages: Float[Array, "*row action atom"]
) -> Float[Array, "*row action atom"]:
    return value + advantages - advantages.mean(axis=-2, keepdims=True)


def group_lasso(squares: Float[Array, "input"], groups: Sequence[int]) -> Float[Array, ""]:
    """The sum of the groups' norms, which is least when whole groups are zero."""
    members = jax.nn.one_hot(jnp.array(groups), max(groups) + 1)
    return jnp.sqrt(squares @ members + 1e-12).sum()  # a root has no slope at exactly 0
