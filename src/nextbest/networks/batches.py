"""Check the arrays that a user gives the Approximator. Nothing is broadcast in silence."""

from typing import Any

import jax
import numpy as np
from numpy.typing import ArrayLike, NDArray

from nextbest.errors import InputError
from nextbest.networks.regression import Batch, Regression


def numbers(name: str, given: ArrayLike, *shapes: tuple[int, ...]) -> NDArray[np.float32]:
    """Finite numbers, in any of these shapes, and given back in the first."""
    try:
        with np.errstate(over="ignore"):
            array = np.array(given, np.float32)
    except (TypeError, ValueError) as error:
        raise InputError(f"{name} must be an array of numbers: {error}.") from None
    if shapes and array.shape not in shapes:
        raise InputError(f"{name} has the shape {array.shape}, but it must be {shapes[0]}.")
    if not np.isfinite(array).all():
        place = np.argwhere(~np.isfinite(array))[0].tolist()
        raise InputError(f"{name}{place} is not a finite 32-bit number. Correct it, or rescale.")
    return array.reshape(shapes[0]) if shapes else array


def _rows(name: str, given: ArrayLike, rows: tuple[int, ...], width: int) -> NDArray[np.float32]:
    """Rows of one number may come flat."""
    return numbers(name, given, (*rows, width), *[rows] * (width == 1)).reshape(-1, width)


def question(
    settings: Regression, states: ArrayLike, actions: ArrayLike | None
) -> tuple[Batch, tuple[int, ...]]:
    """The batch, and the shape of its rows, which is () for a lone state."""
    states = numbers("states", states)
    flat = settings.inputs == 1 and states.ndim == 1 and len(states) != 1
    rows = states.shape[: 1 if flat or states.ndim > 1 else 0]
    inputs = _rows("states", states, rows, settings.inputs)
    if settings.action_inputs:
        if actions is None:
            raise InputError("This Approximator has action_inputs, so it needs actions=.")
        amounts = _rows("actions", actions, rows, settings.action_inputs)
        return Batch(np.hstack([inputs, amounts])), rows
    if actions is None:
        return Batch(inputs), rows
    picked = _rows("actions", actions, rows, 1).ravel()
    if not np.isin(picked, range(settings.outputs)).all():
        raise InputError(
            f"actions pick among the outputs, so each is a whole number from 0 to "
            f"{settings.outputs - 1}. For amounts, set action_inputs."
        )
    return Batch(inputs, picked.astype(np.int32)), rows


def lesson(
    settings: Regression,
    states: ArrayLike,
    targets: ArrayLike,
    actions: ArrayLike | None,
    weights: ArrayLike | None,
) -> Batch:
    batch, rows = question(settings, states, actions)
    if not len(batch.inputs):
        raise InputError("states has no rows, so there is nothing to learn from.")
    width = settings.outputs if batch.picked is None else 1
    shares = _rows("weights", np.ones(rows) if weights is None else weights, rows, 1).ravel()
    return batch._replace(targets=_rows("targets", targets, rows, width), weights=shares)


def shuffled(rows: Batch, size: int, random: np.random.Generator) -> Batch:
    """A stack of batches that holds each row once. Rows without weight fill up the last."""
    count = len(rows.inputs)
    size = min(size, count)
    places = np.arange(-(-count // size) * size).reshape(-1, size)
    order: Any = random.permutation(count)[places % count]
    stack: Batch = jax.tree.map(lambda column: column[order], rows)
    return stack._replace(weights=stack.weights * (places < count))
