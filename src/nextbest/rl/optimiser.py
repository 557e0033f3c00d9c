"""Adam (Kingma and Ba, 2015), which trains every network here, and a group lasso on its inputs."""

from typing import Annotated, Any, Self, TypeVar

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, ArrayLike, Float
from pydantic import Field, model_validator

from nextbest.rl.layers import OwnModule
from nextbest.settings import Settings

Network = TypeVar("Network")
Beta = Annotated[float, Field(ge=0, lt=1)]


Moments = tuple[optax.EmptyState, optax.ScaleByAdamState]  # the optimiser's state


class Adam(Settings):
    """Settings of the optimiser.

    Attributes:
        learning_rate: Adam's step size.
        betas: How slowly its two averages move.
        max_gradient_norm: Longer gradients are cut to this.
    """

    learning_rate: float = Field(1e-3, gt=0)
    betas: tuple[Beta, Beta] = (0.9, 0.999)
    # Loose: tight clipping would hide rare, large rewards.
    max_gradient_norm: float = Field(100.0, gt=0)

    @property
    def _direction(self) -> optax.GradientTransformation:
        """On all weights as one vector, which compiles and runs faster than array by array."""
        adam = optax.scale_by_adam(*self.betas, eps=0.0, eps_root=1e-18)
        return optax.flatten(optax.chain(optax.clip_by_global_norm(self.max_gradient_norm), adam))

    def moments(self, network: Any) -> Moments:
        """The optimiser's first state."""
        moments: Moments = self._direction.init(network)
        return moments

    def descend(
        self, network: Network, gradients: Network, moments: Moments, rate_factor: ArrayLike = 1.0
    ) -> tuple[Network, Moments]:
        """One step, at `rate_factor` times the learning rate."""
        direction, moments = self._direction.update(gradients, moments)
        return optax.tree.add_scale(network, -self.learning_rate * rate_factor, direction), moments


USUAL = 4.0  # over the root of a log's size, as the noise in a useless column's gradient is
STRONGEST = 0.06  # on a tiny log, more would silence every column
ONSET = 500  # updates; at full strength from the start, a weak column would never get going


class GroupLasso(Settings):
    """Settings of Yuan and Lin's (2006) penalty, with a group for each column.

    Attributes:
        lasso: The penalty that drops useless columns. By default it suits the log's size.
    """

    module: OwnModule | None = None
    lasso: float | None = Field(None, ge=0)

    @model_validator(mode="after")
    def _has_input_layer(self) -> Self:
        if self.lasso and self.module:
            raise ValueError("lasso needs the built-in network. Leave out lasso or module")
        return self

    def suited_to_log(self, transitions: int, one_step: bool) -> Self:
        if self.lasso is not None or self.module:
            return self
        # One digit, so that logs of about one size share a compiled loop.
        strength = float(f"{min(USUAL / transitions**0.5, STRONGEST):.1g}")
        return self.model_copy(update={"lasso": strength})

    def pressure(
        self, error: Float[Array, "row"], weight: Float[Array, "row"], updates: ArrayLike
    ) -> Float[Array, ""]:
        """In proportion to the error that is left, so that an exact log is fitted exactly."""
        noise = jnp.sqrt(jnp.mean(weight * error**2) * jnp.mean(weight))
        onset = jnp.minimum(1, updates / ONSET) ** 2
        return jax.lax.stop_gradient((self.lasso or 0) * onset * noise)
