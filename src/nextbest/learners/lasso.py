"""How strongly the group lasso presses on a network's input layer, so that columns drop out."""

from typing import Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float
from pydantic import Field, model_validator

from nextbest.networks.layers import OwnModule
from nextbest.settings import Settings

USUAL = 4.0  # over the root of a log's size, as the noise in a useless column's gradient is
STRONGEST = 0.06  # on a tiny log, more would silence every column
ONSET = 500  # updates; at full strength from the start, a weak column would never get going


class GroupLasso(Settings):
    """Settings of Yuan and Lin's (2006) penalty, with a group for each column."""

    module: OwnModule | None = None
    lasso: float | None = Field(None, ge=0)  # by default it suits a log's size, and is 0 live

    @model_validator(mode="after")
    def _has_input_layer(self) -> Self:
        if self.lasso and self.module:
            raise ValueError("lasso needs the built-in network. Leave out lasso or module")
        return self

    def suited_to_log(self, transitions: int) -> Self:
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
