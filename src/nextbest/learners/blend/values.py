"""A first, smooth Q for `blend`: small networks, one for each fold, by fitted Q iteration.

Q(s, a) = f_0(s) + a . f(s), with the action as `ActionDesign` gives it. Targets are Q(lambda)'s
(Harutyunyan and others, 2016), which carry a late reward to an episode's start in a few rounds.

The networks train side by side in NumPy, in less time than JAX needs to compile one. A group lasso
(Yuan and Lin, 2006) on the input layer drops the columns that tell nothing.
"""

from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nextbest.arrays import Flags, Floats, Indices, Matrix
from nextbest.learners.blend.designs import ActionDesign
from nextbest.learners.confounding import Context
from nextbest.learners.trees import common_level
from nextbest.models.effects import FOLDS
from nextbest.models.linear import CLIP, LinearTerms, picked
from nextbest.models.outcome import Sample
from nextbest.models.returns import returns_to_go
from nextbest.policy.features.graph import Graph
from nextbest.progress import advance

WIDTH, BATCH, RATE = 32, 256, 0.03  # so that a few hundred updates, of under a millisecond, suffice
LASSO = 1.15  # over the root of the rows, as the noise in a useless column's gradient is
EASING = 3.0  # the norm of a column's weights at which the lasso presses half as hard
DECAY = 0.1  # of the later layers, which could otherwise grow to make up for the lasso
ONSET = 0.3  # of the updates; at full strength from the start, a weak column would never get going
MOMENTUM, MEMORY = 0.9, 0.99  # Adam's
RUN_ROWS = 512  # at a time, so that the layers stay in cache


class Perceptrons:
    """f(x) in y = z . f(x) + noise, by weighted least squares. Each net is blind to a fold."""

    def __init__(
        self,
        inputs: Matrix,
        design: Floats,
        weight: Floats,
        rows: list[Indices],
        seed: int,
        decay: float = DECAY,
    ) -> None:
        """`rows` are those that each net learns from."""
        self.inputs, self.rows, self.decay = inputs, rows, decay
        self.design, self.weight = design.astype(np.float32), weight.astype(np.float32)
        self.random = np.random.default_rng(seed)
        self.shapes = [
            (a + 1, b) for a, b in pairwise([inputs.shape[1], WIDTH, WIDTH, design.shape[1]])
        ]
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

    def _forward(self, inputs: Matrix) -> list[Matrix]:
        found = [inputs]
        for layer in self.layers:
            found.append(found[-1] @ layer[:, :-1])
            found[-1] += layer[:, -1:]
            if layer is not self.layers[-1]:
                np.maximum(found[-1], _ZEROS[: inputs.shape[-2]], out=found[-1])
        return found

    def __call__(self, inputs: Matrix) -> NDArray[Any]:
        """The outputs of every network, as [net, row, output]."""
        parts = np.array_split(inputs, len(inputs) // RUN_ROWS + 1)
        return np.concatenate([self._forward(part)[-1] for part in parts], axis=1)

    def train(self, targets: Floats, updates: int, total: int) -> None:
        """Make some of the `total` updates. The targets, [net, row], have a spread of about 1."""
        targets, nets = targets.astype(np.float32), np.arange(len(self.rows))[:, None]
        slopes = self._as_layers(flat_slope := np.zeros_like(self.flat))
        for picks in self._batches(updates):
            found, design = self._forward(self.inputs.take(picks, 0)), self.design.take(picks, 0)
            missed = np.einsum("nro,nro->nr", found.pop(), design) - targets[nets, picks]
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
            self._step(flat_slope, RATE * min(1, 1.5 * (1 - self.done / total)))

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
        slopes[0][:, :-1] += first * (LASSO * pressure / norms / (1 + norms / EASING))
        for layer, slope in zip(self.layers[1:], slopes[1:], strict=True):
            slope[:, :-1] += self.decay * pressure * layer[:, :-1]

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


# NumPy is several times quicker with these than with a sum and a scalar.
_ONES, _ZEROS = np.ones(BATCH, np.float32), np.zeros((RUN_ROWS, WIDTH), np.float32)


MOST_INPUTS = 100  # of a wider table, the networks see the columns that go most with the return
# Updates grow with the root of the rows, from this many at 5,000 rows, between these bounds.
UPDATES, UPDATE_BOUNDS = 220, (150, 1_200)
FEWEST_A_ROUND = 50  # updates; with fewer, the value of a rare state falls short
ONWARD_DECAY = 0.03  # with several steps, since a value that is shrunk biases every earlier target
ROUNDS = 6  # of targets, where there are several steps
TRACE = 0.75  # lambda. Less leaves late rewards undervalued, and more brings in their noise.
FLATTEST = 0.05  # of the spread of returns; a level that varies less is not stretched to look large
# A column is relevant if its weights have this share of the largest norm, held within these bounds.
# A useless column's norm seldom passes the upper one, however strong the others are.
RELEVANT, RELEVANT_BOUNDS = 0.15, (0.02, 0.09)


class Values(NamedTuple):
    """The networks, and what they predict out of fold for each transition."""

    networks: Perceptrons
    columns: Indices  # that the networks take
    relevant: Flags  # for each numeric column, whether the group lasso kept it
    target: Floats  # r + gamma max Q(s', a')
    taken: Floats  # Q of the logged action
    mean: Floats  # the mean of Q under the old rule
    centre: Floats  # the mean action, from which f_0 is measured
    curve: list[float]  # the mean value after each round


def fit_values(design: ActionDesign, states: Matrix) -> Values:
    """`states` are all of the block's, as `design.observed` holds those of its transitions."""
    examples, observed = design.examples, design.observed
    block, target = examples.block, np.tile(examples.returns, (FOLDS, 1))
    scores = (observed.weight * examples.returns)[:, None]
    columns = np.sort(
        LinearTerms.screened(observed.state, observed.numeric, scores, MOST_INPUTS).columns
    )
    inputs, centre = states[:, columns].clip(-CLIP, CLIP), design.taken.mean(axis=0)
    actions = np.column_stack([np.ones(examples.size), design.taken - centre])
    rows = [np.flatnonzero((observed.fold != k) | (examples.size == 1)) for k in range(FOLDS)]
    rounds, decay = (1, DECAY) if examples.problem.one_step else (ROUNDS, ONWARD_DECAY)
    networks = Perceptrons(inputs[block.here], actions, observed.weight, rows, examples.seed, decay)
    updates = int(np.clip(UPDATES * (examples.size / 5_000) ** 0.5, *UPDATE_BOUNDS)) // rounds
    updates = max(updates, FEWEST_A_ROUND)
    reward, discount, curve = block.steps["reward"], block.steps["discount"], []
    options = (design.options - centre).T.astype(np.float32)
    for done in range(rounds):
        advance("Learning values", done, rounds)
        networks.train(target, updates, rounds * updates)
        outputs = networks(inputs)
        taken, backup = (outputs[:, block.here] * actions).sum(axis=2), np.tile(reward, (FOLDS, 1))
        for fold in range(FOLDS if rounds > 1 else 0):
            gains = np.where(design.allowed, outputs[fold, :, 1:] @ options, -np.inf)
            best = outputs[fold, :, 0] + gains.max(axis=1)
            td_errors = reward + discount * best[block.there] - taken[fold]
            if discount.all():
                taken[fold] += common_level(td_errors, examples.problem.gamma)
                td_errors -= td_errors.mean()
            backup[fold] = taken[fold] + td_errors
            target[fold] = taken[fold] + returns_to_go(td_errors, TRACE * examples.onward)
        curve.append(float(backup.mean()))
    unseen = observed.fold, np.arange(examples.size)
    taken, slopes = taken[unseen], outputs[:, block.here, 1:][unseen]
    mean = taken + ((design.expected - design.taken) * slopes).sum(axis=1)
    norms, relevant = networks.norms(), np.zeros(len(observed.numeric), bool)
    relevant[columns] = norms > np.clip(RELEVANT * norms.max(), *RELEVANT_BOUNDS)
    return Values(networks, columns, relevant, backup[unseen], taken, mean, centre, curve)


class ServedValues:
    """The networks as a policy can run them, with the time and the confounders at their means.

    `inputs` are those of the effect models: f_0, standardised, and then the policy's own columns.
    An effect is often a share of the baseline, which trees could hardly build from the columns.
    """

    def __init__(self, values: Values, context: Context, observed: Sample) -> None:
        self.networks, self.columns, self.centre = values.networks, values.columns, values.centre
        dense = context.dense
        numbers = observed.state[:, :dense].clip(-CLIP, CLIP)
        self.padding = np.append(numbers.mean(axis=0), observed.state[0, dense:])
        self.visible = np.isin(np.arange(len(self.padding)), context.visible)
        numbers = np.where(self.visible[:dense], numbers, self.padding[:dense])
        # The mean of the folds, as served. Trees would learn the quirks of a single network.
        level = self.networks(numbers[:, self.columns])[..., 0].mean(axis=0)
        self.mean, self.factor = level.mean(), 1 / max(float(level.std()), FLATTEST)
        standardised = (level - self.mean) * self.factor
        self.inputs = np.column_stack([standardised, observed.state[:, self.visible]])
        # The baseline shows what bears on the outcome far more clearly than any effect can.
        relevant = np.append(True, values.relevant[self.visible[:dense]])
        self.relevant = np.flatnonzero(relevant).tolist()

    def to_onnx(self, graph: Graph, state: str) -> tuple[str, str, str, str]:
        """The state padded with its context; Q where the action's numbers are 0; f; `inputs`."""
        padded = picked(graph, state, np.maximum(self.visible.cumsum() - 1, 0))
        padded = graph.op("Where", graph.constant(self.visible, bool), padded, self.padding)
        numbers = graph.op("Clip", picked(graph, padded, self.columns), -CLIP, CLIP)
        outputs = self.networks.to_onnx(graph, numbers)
        baseline = graph.op("Sub", graph.columns(outputs, 0, 1), self.mean)
        inputs = graph.join([graph.op("Mul", baseline, self.factor), state])
        level = graph.op("MatMul", outputs, np.append(1, -self.centre)[:, None])
        return padded, level, graph.columns(outputs, 1, 1 + len(self.centre)), inputs
