"""Distributions of returns: chances on fixed atoms, or quantiles. Each for one transition."""

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float

Atoms = Float[Array, "atom"]


def projected(moved: Atoms, probabilities: Atoms, support: Atoms) -> Atoms:
    """Split each moved atom's mass between the two nearest of an evenly spaced support."""
    last = len(support) - 1
    place = jnp.clip((moved - support[0]) / (support[-1] - support[0]) * last, 0, last)
    below = jnp.minimum(place.astype(jnp.int32), last - 1)
    upper = probabilities * (place - below)
    return jnp.zeros(last + 1).at[below].add(probabilities - upper).at[below + 1].add(upper)


def cross_entropy(logits: Atoms, target: Atoms) -> Float[Array, ""]:
    return jnp.asarray(optax.softmax_cross_entropy(logits, target))


def divergence(logits: Atoms, target: Atoms) -> Float[Array, ""]:
    return jnp.asarray(optax.kl_divergence(jax.nn.log_softmax(logits), target))


def tilted_loss(quantiles: Atoms, targets: Float[Array, "draw"], threshold: float) -> Array:
    """Least at the targets' quantiles, lowest first. Errors below the threshold are smoothed."""
    levels = (jnp.arange(len(quantiles)) + 0.5) / len(quantiles)
    error = targets[:, None] - quantiles
    size = optax.huber_loss(error, delta=threshold) / threshold if threshold else jnp.abs(error)
    return (jnp.where(error < 0, 1 - levels, levels) * size).mean()


def worst_probabilities(
    probabilities: Float[Array, "*row atom"], share: float
) -> Float[Array, "*row atom"]:
    """The chances of rising returns, given that the return is among the worst `share`."""
    above = jnp.cumsum(probabilities, axis=-1)
    return (jnp.minimum(above, share) - jnp.minimum(above - probabilities, share)) / share
