"""A network with its loss and optimiser, for people who write their own agents.

The pure, compiled functions come first, then the checks of a user's arrays, which broadcast nothing
in silence, and then the public class.
"""

import copy
import json
import zipfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Float
from numpy.typing import ArrayLike, NDArray
from pydantic import Field, PositiveInt

from nextbest.arrays import Matrix
from nextbest.errors import InputError, TrainingError
from nextbest.files import PathLike, check_version, replacing, write_whole
from nextbest.outputs import MODEL, begins_as, check_file
from nextbest.plugins import name_of
from nextbest.policy.features.graph import ROWS, Graph
from nextbest.rl.layers import Body, Own, make_body
from nextbest.rl.losses import LOSSES
from nextbest.rl.optimiser import Adam, Moments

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


FORMAT_VERSION = 1

MOMENTS = {"mu": "first", "nu": "second", "count": "steps"}  # Optax's names, and the file's
Optional = ArrayLike | None


class Approximator:
    """A network with its loss and optimiser, behind NumPy arrays.

    Its methods take `states`: one state, or a row for each. `actions` pick one output for each
    row, or with `action_inputs` are amounts that enter beside the state. `targets` are what the
    outputs should be, and `weights` multiply each row's loss. Nothing is scaled, so keep states
    and targets near 1. An update that is not finite raises `InputError`, and changes nothing.

    Args:
        inputs: How many numbers a state has.
        outputs: How many numbers the network gives.
        module: Your own Equinox module, or a function from (inputs, outputs, key) to one.
        **settings: `hidden` has the widths of the ReLU layers, (64, 64) by default. `loss` is
            "squared", "huber" or your own. `half_life` is the updates in which the learning rate
            halves. There are also `action_inputs`, `seed`, and a network learner's
            `learning_rate`, `betas` and `max_gradient_norm`.

    Example:
        >>> line = nextbest.Approximator(inputs=1, hidden=[])
        >>> line.set_weights([2, 1])
        >>> line.predict([3]).tolist()
        [7.0]
    """

    def __init__(self, inputs: int, outputs: int = 1, *, module: Any = None, **settings: Any):
        self._settings = given = Regression.parse(dict(settings, inputs=inputs, outputs=outputs))
        sizes = [given.inputs + given.action_inputs, *given.hidden, given.outputs]
        self._module = None if module is None else name_of(module)
        self._network: Body = (
            Own(module, sizes[0], sizes[-1])
            if isinstance(module, eqx.Module)
            else make_body(sizes, jax.random.key(given.seed), module)
        )
        self._moments = given.moments(self._network)

    @property
    def learning_rate(self) -> float:
        """That of the next update."""
        return float(
            self._settings.learning_rate * self._settings.rate_factor(self._moments[1].count)
        )

    def predict(self, states: ArrayLike, actions: Optional = None) -> Matrix:
        """Give the outputs for `states`, or only the one that each of `actions` picks."""
        return self._answer(outputs, states, actions)

    def update(
        self,
        states: ArrayLike,
        targets: ArrayLike,
        actions: Optional = None,
        weights: Optional = None,
    ) -> float:
        """One step on these rows. Gives the loss before it: the mean of weight times loss."""
        batch = lesson(self._settings, states, targets, actions, weights)
        return float(self._descend(jax.tree.map(lambda rows: rows[None], batch))[0])

    def fit(
        self,
        states: ArrayLike,
        targets: ArrayLike,
        actions: Optional = None,
        weights: Optional = None,
        *,
        epochs: int = 1,
        batch_size: int = 128,
    ) -> list[float]:
        """Go on from the present weights, for `epochs` passes in shuffled batches of `batch_size`.

        Returns:
            Each epoch's mean loss.
        """
        if not all(isinstance(n, int | np.integer) and n > 0 for n in (epochs, batch_size)):
            raise InputError("epochs and batch_size must be whole numbers, 1 or more.")
        rows, history = lesson(self._settings, states, targets, actions, weights), []
        for _ in range(epochs):
            random = np.random.default_rng([self._settings.seed, int(self._moments[1].count)])
            batches = shuffled(rows, batch_size, random)
            padding = batches.weights.size / rows.weights.size
            history.append(float(self._descend(batches).mean() * padding))
        return history

    def loss_gradient(
        self,
        states: ArrayLike,
        targets: ArrayLike,
        actions: Optional = None,
        weights: Optional = None,
    ) -> Matrix:
        """Give the slope of the loss that `update` descends, in the order of `get_weights`."""
        batch = lesson(self._settings, states, targets, actions, weights)
        return np.array(loss_by_weights(self._settings, self._network, batch))

    def output_gradient(self, states: ArrayLike, actions: Optional = None) -> Matrix:
        """Give the slope of each number that `predict` gives, along a further axis of weights."""
        return self._answer(outputs_by_weights, states, actions)

    def action_gradient(self, states: ArrayLike, actions: ArrayLike) -> Matrix:
        """Give the slope of each number that `predict` gives, along a further axis of amounts."""
        if not self._settings.action_inputs:
            raise InputError("Only amounts have a gradient. Set action_inputs to their number.")
        slopes = self._answer(outputs_by_inputs, states, actions)
        return slopes[..., self._settings.inputs :]

    def get_weights(self) -> Matrix:
        """A copy of all weights, as one vector."""
        return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(self._network)])

    def set_weights(self, weights: ArrayLike) -> None:
        """Replace all `weights`, from a vector in the order of `get_weights`."""
        flat, shaped = ravel_pytree(self._network)
        self._network = shaped(jax.device_put(numbers("weights", weights, flat.shape)))

    def clone(self) -> Self:
        """An independent twin, optimiser included."""
        return copy.copy(self)  # its parts are never changed in place

    def save(self, path: PathLike) -> None:
        """Arrays and JSON in one .npz file. Of a user's own code, only the names are kept."""
        settings = self._settings.model_dump()
        own = {"module": self._module} if self._module else {}
        if callable(settings["loss"]):
            own["loss"] = name_of(settings.pop("loss"))
        note = json.dumps({"format_version": FORMAT_VERSION, "settings": settings, "own": own})
        moments = {stored: getattr(self._moments[1], own) for own, stored in MOMENTS.items()}
        with replacing(check_file(path, _is_saved)) as draft, draft.open("wb") as file:
            np.savez(file, note=note, weights=self.get_weights(), **moments)

    @classmethod
    def load(cls, path: PathLike, *, module: Any = None, loss: Any = None) -> Self:
        """It goes on exactly. The file runs no code, so pass your own module and loss again."""
        given = {"module": module} | ({} if loss is None else {"loss": loss})
        try:
            with Path(path).expanduser().open("rb") as file, np.load(file) as stored:
                note = json.loads(stored["note"].item())
                check_version(path, note.get("format_version"), FORMAT_VERSION)
                for role, name in note["own"].items():
                    if given.get(role) is None:
                        raise InputError(f"{path} was saved with the {role} {name}. Pass {role}=.")
                loaded = cls(**note["settings"] | given)
                loaded.set_weights(stored["weights"])
                clipping, fresh = loaded._moments
                moments = {
                    own: numbers(name, stored[name], getattr(fresh, own).shape)
                    for own, name in MOMENTS.items()
                }
        except InputError:
            raise
        except OSError as error:
            raise InputError(f"{path} cannot be read: {error.strerror}. Check the path.") from None
        except (ValueError, KeyError, TypeError, EOFError, zipfile.BadZipFile):
            raise InputError(f"{path} is damaged, or Approximator.save did not write it.") from None
        moments["count"] = moments["count"].astype(np.int32)
        loaded._moments = clipping, fresh._replace(**jax.device_put(moments))
        return loaded

    def export(self, path: PathLike) -> None:
        """An ONNX model from "states", and "actions" if they are amounts, to "outputs"."""
        graph, given = Graph(), self._settings
        widths = {"states": given.inputs, "actions": given.action_inputs}
        inputs = [graph.input(name, np.float32, (ROWS, n)) for name, n in widths.items() if n]
        outputs = self.to_onnx(graph, graph.join(inputs))
        model = graph.model({"outputs": (outputs, (ROWS, given.outputs))})
        write_whole(check_file(path, partial(begins_as, MODEL)), model)

    def to_onnx(self, graph: Graph, inputs: str) -> str:
        return self._network.to_onnx(graph, inputs)

    def _answer(self, compute: Any, states: ArrayLike, actions: Optional) -> Matrix:
        batch, rows = question(self._settings, states, actions)
        answers = np.array(compute(self._network, batch))
        return answers.reshape(rows + answers.shape[1 if batch.picked is None else 2 :])

    def _descend(self, batches: Batch) -> Matrix:
        *after, losses = descend(self._settings, self._network, self._moments, batches)
        if not np.isfinite(losses := np.asarray(losses)).all():
            raise TrainingError(
                "The loss or its gradient is not finite, so the weights stay as they were. "
                "Lower learning_rate, or rescale the states and targets."
            )
        self._network, self._moments = after
        return losses


def _is_saved(path: Path) -> bool:
    """Whether `Approximator.save` wrote this file."""
    if not zipfile.is_zipfile(path):
        return False
    with zipfile.ZipFile(path) as stored:
        names = {name.removesuffix(".npy") for name in stored.namelist()}
    return names == {"note", "weights", *MOMENTS.values()}
