"""The pure, compiled functions behind the Approximator."""

from collections.abc import Callable
from functools import partial
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Float
from pydantic import Field, PositiveInt

from nextbest.maths.values import LOSSES
from nextbest.networks.optimiser import Adam, Moments
from nextbest.networks.own import Body

Loss = Literal["squared", "huber"] | Callable[[Any, Any], Any]


class Regression(Adam):
    inputs: PositiveInt
    outputs: PositiveInt = 1
    action_inputs: int = Field(0, ge=0)  # amounts that enter beside the state
    hidden: tuple[PositiveInt, ...] = (64, 64)
    loss: Loss = "squared"
    half_life: float | None = Field(None, gt=0)  # updates in which the learning rate halves
    seed: int = Field(0, ge=0, lt=2**31)

    def rate_factor(self, updates: Any) -> Any:
        return 0.5 ** (updates / self.half_life) if self.half_life else 1.0


class Batch(NamedTuple):
    inputs: Any  # [row, input], with any amounts last
    picked: Any = None  # [row]: the one output that counts
    targets: Any = None  # [row, output that counts]
    weights: Any = None


@jax.jit
def outputs(network: Body, batch: Batch) -> Float[Array, "*row output"]:
    every = network(batch.inputs)
    return (
        every if batch.picked is None else jnp.take_along_axis(every, batch.picked[..., None], -1)
    )


def mean_loss(settings: Regression, network: Body, batch: Batch) -> Float[Array, ""]:
    def row_loss(prediction: Array, target: Array) -> Array:
        if callable(settings.loss):
            return jnp.mean(settings.loss(prediction, target))
        return jnp.mean(LOSSES[settings.loss](target - prediction))

    return jnp.mean(batch.weights * jax.vmap(row_loss)(outputs(network, batch), batch.targets))


@partial(jax.jit, static_argnames="settings")
def descend(
    settings: Regression, network: Body, moments: Moments, batches: Batch
) -> tuple[Body, Moments, Float[Array, "batch"]]:
    """One update for each of a stack of batches, and the loss before each."""

    def step(carry: tuple[Body, Moments], batch: Batch) -> tuple[tuple[Body, Moments], Array]:
        network, moments = carry
        loss, gradients = jax.value_and_grad(mean_loss, argnums=1)(settings, network, batch)
        return settings.descend(
            network, gradients, moments, settings.rate_factor(moments[1].count)
        ), loss

    (network, moments), losses = jax.lax.scan(step, (network, moments), batches)
    # A slope can be NaN where the loss is not.
    return network, moments, jnp.where(jnp.isfinite(moments[1].nu).all(), losses, jnp.nan)


@partial(jax.jit, static_argnames="settings")
def loss_by_weights(settings: Regression, network: Body, batch: Batch) -> Float[Array, "weight"]:
    return ravel_pytree(jax.grad(mean_loss, argnums=1)(settings, network, batch))[0]


@jax.jit
def outputs_by_weights(network: Body, batch: Batch) -> Float[Array, "row output weight"]:
    flat, shaped = ravel_pytree(network)
    slopes = jax.jacrev(lambda weights, row: outputs(shaped(weights), row))
    return jnp.asarray(jax.vmap(slopes, in_axes=(None, 0))(flat, batch))


@jax.jit
def outputs_by_inputs(network: Body, batch: Batch) -> Float[Array, "row output input"]:
    return jnp.asarray(jax.vmap(jax.jacrev(network))(batch.inputs))
