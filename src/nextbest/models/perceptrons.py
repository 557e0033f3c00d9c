"""Small networks, one for each fold, that train side by side in NumPy.

That takes less time than JAX needs to compile one. A group lasso (Yuan and Lin, 2006) on the input
layer drops the columns that tell nothing.
"""

from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.special import expit

from nextbest.arrays import Floats, Indices, Matrix
from nextbest.policy.features.graph import Graph

BATCH = 256
EASING = 3.0  # the norm of a column's weights at which the lasso presses half as hard
ONSET = 0.3  # of the updates; at full strength from the start, a weak column would never get going
MOMENTUM, MEMORY = 0.9, 0.99  # Adam's
RUN_ROWS = 512  # at a time, so that the layers stay in cache
EVERY = slice(None)


class Training(NamedTuple):
    """By default a few hundred updates, of under a millisecond, suffice."""

    width: int = 32  # of both hidden layers
    rate: float = 0.03
    lasso: float = 1.15  # over the root of the rows, as the noise in a useless column's gradient is
    decay: float = 0.1  # of the later layers, which could otherwise grow to make up for the lasso
    logistic: bool = False  # whether z . f(x) is the log-odds of a target between 0 and 1


class Perceptrons:
    """f(x) in y = z . f(x) + noise, by weighted least squares. Each net is blind to a fold."""

    def __init__(
        self,
        inputs: Matrix,
        design: Floats,
        weight: Floats,
        rows: list[Indices],
        seed: int,
        how: Training,
    ) -> None:
        """`rows` are those that each net learns from."""
        self.inputs, self.rows, self.how = np.ascontiguousarray(inputs), rows, how
        self.zeros = np.zeros((RUN_ROWS, how.width), np.float32)  # quicker than a scalar
        self.design, self.weight = design.astype(np.float32), weight.astype(np.float32)
        self.random = np.random.default_rng(seed)
        widths = inputs.shape[1], how.width, how.width, design.shape[1]
        self.shapes = [(a + 1, b) for a, b in pairwise(widths)]
        size = sum(a * b for a, b in self.shapes)
        self.flat, self.mean, self.square = np.zeros((3, len(rows), size), np.float32)
        self.layers, self.done, self.noise = self._as_layers(self.flat), 0, 1.0
        for layer in self.layers[:-1]:
            layer[:] = self.random.normal(0, layer.shape[1] ** -0.5, layer.shape)

    def _as_layers(self, flat: Matrix) -> list[Matrix]:
        """Views, each [net, input and then the bias, output]."""
        ends = np.cumsum([a * b for a, b in self.shapes])
        parts = np.split(flat, ends[:-1], axis=1)
        return [part.reshape(-1, *shape) for part, shape in zip(parts, self.shapes, strict=True)]

    def _forward(self, inputs: Matrix, nets: slice = EVERY) -> list[Matrix]:
        found = [inputs]
        for layer in self.layers:
            found.append(found[-1] @ layer[nets, :-1])
            found[-1] += layer[nets, -1:]
            if layer is not self.layers[-1]:
                np.maximum(found[-1], self.zeros[: inputs.shape[-2]], out=found[-1])
        return found

    def __call__(self, inputs: Matrix, nets: slice = EVERY) -> NDArray[Any]:
        """The outputs of these networks, as [net, row, output]."""
        parts = np.array_split(inputs, len(inputs) // RUN_ROWS + 1)
        return np.concatenate([self._forward(part, nets)[-1] for part in parts], axis=1)

    def out_of_fold(self, inputs: Matrix, fold: Indices) -> Matrix:
        """Each row's outputs, by the network that is blind to its fold."""
        outputs = np.empty((len(inputs), self.design.shape[1]), np.float32)
        for net in range(len(self.rows)):
            [outputs[fold == net]] = self(inputs[fold == net], slice(net, net + 1))
        return outputs

    def train(self, targets: Floats, updates: int, total: int) -> None:
        """Make some of the `total` updates. The targets, [net, row], have a spread of about 1."""
        targets, nets = targets.astype(np.float32), np.arange(len(self.rows))[:, None]
        slopes = self._as_layers(flat_slope := np.zeros_like(self.flat))
        for picks in self._batches(updates):
            found, design = self._forward(self.inputs.take(picks, 0)), self.design.take(picks, 0)
            fitted = np.einsum("nro,nro->nr", found.pop(), design)
            missed = (expit(fitted) if self.how.logistic else fitted) - targets[nets, picks]
            weighted = missed * self.weight[picks]
            self.noise += 0.05 * (float(np.sqrt((weighted**2).mean())) - self.noise)
            back = design * (weighted / BATCH)[..., None]
            for layer, slope in zip(self.layers[::-1], slopes[::-1], strict=True):
                below = found.pop()
                slope[:, :-1], slope[:, -1] = below.mT @ back, _ONES @ back
                if found:
                    back = back @ layer[:, :-1].mT.copy()
                    back *= below > 0
            self._penalise(slopes, min(1, self.done / (ONSET * total)) ** 2)
            self._step(flat_slope, self.how.rate * min(1, 1.5 * (1 - self.done / total)))

    def _batches(self, updates: int) -> Indices:
        """[update, net, row], without replacement, which halves the noise on a small log."""
        count = updates * BATCH
        each = [
            np.concatenate([self.random.permutation(rows) for _ in range(count // len(rows) + 1)])
            for rows in self.rows
        ]
        return np.stack([picks[:count].reshape(updates, BATCH) for picks in each], axis=1)

    def _penalise(self, slopes: list[Matrix], onset: float) -> None:
        """Add the penalties' gradients, scaled by the noise so that an exact log fits exactly."""
        pressure = onset * self.noise / len(self.rows[0]) ** 0.5
        first = self.layers[0][:, :-1]
        norms = np.sqrt(np.einsum("nio,nio->ni", first, first))[..., None] + 1e-6
        slopes[0][:, :-1] += first * (self.how.lasso * pressure / norms / (1 + norms / EASING))
        for layer, slope in zip(self.layers[1:], slopes[1:], strict=True):
            slope[:, :-1] += self.how.decay * pressure * layer[:, :-1]

    def _step(self, slope: Matrix, rate: float) -> None:
        """Adam (Kingma and Ba, 2015)."""
        self.done += 1
        self.mean += (1 - MOMENTUM) * (slope - self.mean)
        self.square += (1 - MEMORY) * (slope**2 - self.square)
        rate *= (1 - MEMORY**self.done) ** 0.5 / (1 - MOMENTUM**self.done)
        self.flat -= rate * self.mean / (np.sqrt(self.square) + 1e-5)
        # Subnormal numbers would slow every product down a hundredfold.
        if self.done % 16 == 0:
            for each in (self.flat, self.mean, self.square):
                each[np.abs(each) < 1e-12] = 0

    def norms(self) -> Floats:
        """The norm of each input's weights, which the group lasso drives to 0 if it is useless."""
        return np.asarray((self.layers[0][:, :-1] ** 2).sum(axis=2).mean(axis=0) ** 0.5, float)

    def to_onnx(self, graph: Graph, inputs: str) -> str:
        """The mean of the nets."""
        for layer in self.layers:
            inputs = graph.op("Add", graph.op("MatMul", inputs, layer[:, :-1]), layer[:, -1:])
            inputs = inputs if layer is self.layers[-1] else graph.op("Relu", inputs)
        return graph.op("ReduceMean", inputs, graph.integers([0]), keepdims=0)


_ONES = np.ones(BATCH, np.float32)  # a product with these is several times quicker than a sum
