"""A network with its loss and optimiser, for people who write their own agents."""

import copy
import json
import zipfile
from functools import partial
from pathlib import Path
from typing import Any, Self

import equinox as eqx
import jax
import numpy as np
from jax.flatten_util import ravel_pytree
from numpy.typing import ArrayLike

from nextbest.arrays import Matrix
from nextbest.errors import InputError, TrainingError
from nextbest.features.graph import ROWS, Graph
from nextbest.files import PathLike, check_version, replacing, write_whole
from nextbest.networks import regression
from nextbest.networks.batches import lesson, numbers, question, shuffled
from nextbest.networks.own import Body, Own, make_body
from nextbest.networks.regression import Batch, Regression
from nextbest.outputs import MODEL, begins_as, check_file
from nextbest.plugins import name_of

FORMAT_VERSION = 1

MOMENTS = {"mu": "first", "nu": "second", "count": "steps"}  # Optax's names, and the file's
Optional = ArrayLike | None


class Approximator:
    """A network with its loss and optimiser, behind NumPy arrays.

    Its methods take `states`: one state, or a row for each. `actions` pick one output for each
    row, or with `action_inputs` are amounts that enter beside the state. `targets` are what the
    outputs should be, and `weights` multiply each row's loss.

    Args:
        inputs: How many numbers a state has.
        outputs: How many numbers the network gives.
        module: Your own Equinox module, or a function from (inputs, outputs, key) to one.
        **settings: `action_inputs`, `hidden`, `loss`, `learning_rate`, `half_life`, `betas`,
            `max_gradient_norm` and `seed`.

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
        return self._answer(regression.outputs, states, actions)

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
        return np.array(regression.loss_by_weights(self._settings, self._network, batch))

    def output_gradient(self, states: ArrayLike, actions: Optional = None) -> Matrix:
        """Give the slope of each number that `predict` gives, along a further axis of weights."""
        return self._answer(regression.outputs_by_weights, states, actions)

    def action_gradient(self, states: ArrayLike, actions: ArrayLike) -> Matrix:
        """Give the slope of each number that `predict` gives, along a further axis of amounts."""
        if not self._settings.action_inputs:
            raise InputError("Only amounts have a gradient. Set action_inputs to their number.")
        slopes = self._answer(regression.outputs_by_inputs, states, actions)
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
        *after, losses = regression.descend(self._settings, self._network, self._moments, batches)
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
