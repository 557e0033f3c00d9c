"""Adam (Kingma and Ba, 2015), as every network here is trained."""

from typing import Annotated, Any, TypeVar

import optax
from jaxtyping import ArrayLike
from pydantic import Field

from nextbest.settings import Settings

Network = TypeVar("Network")
Beta = Annotated[float, Field(ge=0, lt=1)]


Moments = tuple[optax.EmptyState, optax.ScaleByAdamState]  # the optimiser's state


class Adam(Settings):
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
