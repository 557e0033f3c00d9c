"""Adam, as every network here is trained."""

from typing import Annotated, Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, ArrayLike, Float
from pydantic import Field

from nextbest.settings import Settings

Network = TypeVar("Network")
Beta = Annotated[float, Field(ge=0, lt=1)]


class Moments(NamedTuple):
    """Of all weights as one vector, which compiles and runs faster than Optax's array by array."""

    first: Float[Array, "weight"]
    second: Float[Array, "weight"]
    steps: Float[Array, ""]


class Adam(Settings):
    learning_rate: float = Field(1e-3, gt=0)
    betas: tuple[Beta, Beta] = (0.9, 0.999)
    # Loose: tight clipping would hide rare, large rewards.
    max_gradient_norm: float = Field(100.0, gt=0)

    def moments(self, network: Any) -> Moments:
        """The optimiser's first state."""
        size = sum(map(jnp.size, jax.tree.leaves(network)))
        return Moments(jnp.zeros(size), jnp.zeros(size), jnp.zeros(()))

    def descend(
        self, network: Network, gradients: Network, moments: Moments, rate_factor: ArrayLike = 1.0
    ) -> tuple[Network, Moments]:
        """One step, at `rate_factor` times the learning rate."""
        slope, shaped = ravel_pytree(gradients)
        slope *= jnp.minimum(1, self.max_gradient_norm / jnp.sqrt(slope @ slope))
        (fast, slow), steps = self.betas, moments.steps + 1
        first = fast * moments.first + (1 - fast) * slope
        second = slow * moments.second + (1 - slow) * slope**2
        rate = self.learning_rate * rate_factor * jnp.sqrt(1 - slow**steps) / (1 - fast**steps)
        move = shaped(first * jax.lax.rsqrt(second + 1e-18) * rate)
        return jax.tree.map(jnp.subtract, network, move), Moments(first, second, steps)
