"""The parts of REINFORCE, each for one decision."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

Logs = Float[Array, "action"]
NEVER = -1e30  # finite, so that gradients are too


def log_probabilities(logits: Logs, available: Bool[Array, "action"]) -> Logs:
    return jax.nn.log_softmax(jnp.where(available, logits, NEVER))


def entropy(logs: Logs, available: Bool[Array, "action"]) -> Float[Array, ""]:
    return -jnp.sum(jnp.exp(logs) * jnp.where(available, logs, 0))


def reinforce_loss(taken: Float[Array, "..."], advantage: Float[Array, "..."]) -> Array:
    """`taken` is a log-probability. No gradient reaches the baseline through the advantage."""
    return -taken * jax.lax.stop_gradient(advantage)


def truncated_ratio(new: Float[Array, "..."], old: Float[Array, "..."], most: float) -> Array:
    """The ratio of two chances, from their logarithms."""
    return jnp.exp(jnp.minimum(new - old, jnp.log(most)))
