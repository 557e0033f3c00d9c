"""Targets, densities and losses of actors, each for one transition.

A position is an amount between -1 and 1, the two ends of the range that it may take.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from nextbest.maths.values import Scalar

Vector = Float[Array, "amount"]
Range = Float[Array, "2 amount"]  # the lowest and the highest amounts

LOG_DEVIATIONS = (-5.0, 1.0)
SATURATED = 2.5  # tanh is within 1% of the range's end here, and nearly flat


def amount_at(position: Vector, ends: Range) -> Vector:
    return ends[0] + (ends[1] - ends[0]) * (position + 1) / 2


def position_of(amount: Vector, ends: Range) -> Vector:
    """In a range without width, every amount is in the middle."""
    width = ends[1] - ends[0]
    return (2 * amount - ends[0] - ends[1]) / jnp.where(width > 0, width, jnp.inf)


def jittered(position: Vector, noise: Vector, most: float) -> Vector:
    """TD3's target noise. It is added to a position, so it scales with the range."""
    return jnp.clip(position + jnp.clip(noise, -most, most), -1, 1)


def squashed_log_density(sample: Vector, mean: Vector, log_deviation: Vector) -> Scalar:
    """Of the position tanh(sample), where the sample is Gaussian."""
    gaussian = jax.scipy.stats.norm.logpdf((sample - mean) * jnp.exp(-log_deviation))
    # log(1 - tanh^2), in a form that stays finite where tanh rounds to 1
    squash = 2 * (jnp.log(2.0) - jnp.logaddexp(sample, -sample))
    return jnp.sum(gaussian - log_deviation - squash)


def soft_target(
    reward: Scalar, discount: Scalar, values: Float[Array, "critic"], bonus: Scalar
) -> Scalar:
    """The least hopeful critic values the next action. SAC's bonus pays for its entropy."""
    return reward + discount * (values.min() + bonus)


def restraint(mean: Vector, position: Vector, logged: Vector, cloning: float) -> Scalar:
    """A pull towards the logged position, and one back from where tanh has no slope."""
    beyond = jax.nn.relu(jnp.abs(mean) - SATURATED)
    return jnp.sum(cloning * (position - logged) ** 2 + beyond**2)
