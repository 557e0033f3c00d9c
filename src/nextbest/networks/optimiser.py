"""Adam, as every network here is trained."""

from typing import Annotated, Any, TypeVar

import jax
import optax
from jaxtyping import ArrayLike
from pydantic import Field

from nextbest.settings import Settings

Network = TypeVar("Network")
Beta = Annotated[float, Field(ge=0, lt=1)]


class Adam(Settings):
    learning_rate: float = Field(1e-3, gt=0)
    betas: tuple[Beta, Beta] = (0.9, 0.999)
    # Loose: tight clipping would hide rare, large rewards.
    max_gradient_norm: float = Field(100.0, gt=0)

    def _transform(self) -> Any:
        return optax.chain(
            optax.clip_by_global_norm(self.max_gradient_norm), optax.scale_by_adam(*self.betas)
        )

    def moments(self, network: Any) -> Any:
        """The optimiser's first state."""
        return self._transform().init(network)

    def descend(
        self, network: Network, gradients: Network, moments: Any, pace: ArrayLike = 1.0
    ) -> tuple[Network, Any]:
        """One step, at `pace` times the learning rate."""
        steps, moments = self._transform().update(gradients, moments)
        rate = self.learning_rate * pace
        return jax.tree.map(lambda weight, step: weight - rate * step, network, steps), moments
