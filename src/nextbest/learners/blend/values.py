"""A first, smooth Q: small networks, trained by fitted Q iteration.

Q(s, a) = f_0(s) + a . f(s), with the action as `Options` describes it. Targets are Q(lambda)'s
(Harutyunyan and others, 2016), which carry a late reward to an episode's start in a few rounds.
"""

from typing import NamedTuple

import numpy as np

from nextbest.arrays import Flags, Floats, Indices, Matrix
from nextbest.features.graph import Graph
from nextbest.learners.blend.options import Options
from nextbest.learners.trees import common_level
from nextbest.maths.returns import returns_to_go
from nextbest.models.members import CLIP, FOLDS, Member, Sample, clearness, picked
from nextbest.models.perceptrons import DECAY, Perceptrons
from nextbest.progress import advance
from nextbest.training.context import Context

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
    """Arrays are out of fold, with a row for each transition."""

    networks: Perceptrons
    columns: Indices  # that the networks take
    relevant: Flags  # of all the numbers
    target: Floats  # r + gamma max Q(s', a')
    own: Floats  # Q of the logged action
    usual: Floats  # the mean of Q under the old rule
    centre: Floats  # of actions, from which f_0 is measured
    curve: list[float]  # the mean value after each round


class BlindValues:
    """The networks as a policy can run them: with the time and the confounders at usual values.

    Their level joins the state as an input, since an effect is often a share of the baseline.
    """

    def __init__(self, values: Values, context: Context, seen: Sample) -> None:
        self.networks, self.columns, self.centre = values.networks, values.columns, values.centre
        self.usual = np.append(seen.numbers.mean(axis=0), seen.state[0, seen.dense :])
        self.own = np.isin(np.arange(len(self.usual)), context.own)
        numbers = np.where(self.own[: seen.dense], seen.numbers, self.usual[: seen.dense])
        outputs = self.networks(numbers[:, self.columns])
        level = outputs[..., 0].mean(axis=0)  # as served; trees would learn one net's quirks
        self.mean, self.factor = level.mean(), 1 / max(float(level.std()), FLATTEST)
        self.inputs = np.column_stack([(level - self.mean) * self.factor, seen.state[:, self.own]])
        # The baseline shows what bears on the outcome far more clearly than any effect can.
        self.known = np.flatnonzero(
            np.append(True, values.relevant[self.own[: seen.dense]])
        ).tolist()
        last = -len(self.centre), np.iinfo(np.int64).max
        self.member = Member(outputs[..., 1:], lambda graph, inputs: graph.columns(inputs, *last))

    def to_onnx(self, graph: Graph, state: str) -> tuple[str, str, str, str]:
        """The state with its context; Q where the action's numbers are 0; f; and `inputs`.

        Those have f after them, where `member` finds it, so that the networks run only once.
        """
        places = np.maximum(self.own.cumsum() - 1, 0)
        padded = picked(graph, state, places)
        padded = graph.op("Where", graph.constant(self.own, bool), padded, self.usual)
        numbers = graph.op("Clip", picked(graph, padded, self.columns), -CLIP, CLIP)
        outputs = self.networks.to_onnx(graph, numbers)
        extra = graph.op("Sub", graph.columns(outputs, 0, 1), self.mean)
        slopes = graph.columns(outputs, 1, 1 + len(self.centre))
        inputs = graph.join([graph.op("Mul", extra, self.factor), state, slopes])
        level = graph.op("MatMul", outputs, np.append(1, -self.centre)[:, None])
        return padded, level, slopes, inputs


def fit_values(options: Options, states: Matrix) -> Values:
    """`states` are all of the block's, as `options.seen` holds those of its transitions."""
    examples, seen = options.examples, options.seen
    block, target = examples.block, np.tile(examples.returns, (FOLDS, 1))
    order = np.argsort(-clearness(seen, examples.returns, seen.numbers), kind="stable")
    columns, centre = np.sort(order[:MOST_INPUTS]), options.taken.mean(axis=0)
    inputs = states[:, columns].clip(-CLIP, CLIP)
    design = np.column_stack([np.ones(examples.size), options.taken - centre])
    rows = [np.flatnonzero((seen.fold != fold) | (examples.size == 1)) for fold in range(FOLDS)]
    rounds, decay = (1, DECAY) if examples.problem.one_step else (ROUNDS, ONWARD_DECAY)
    networks = Perceptrons(inputs[block.here], design, seen.weight, rows, seen.seed, decay)
    updates = int(np.clip(UPDATES * (examples.size / 5_000) ** 0.5, *UPDATE_BOUNDS)) // rounds
    updates = max(updates, FEWEST_A_ROUND)
    reward, discount, curve = block.done["reward"], block.done["discount"], []
    table = (options.table - centre).T.astype(np.float32)
    for done in range(rounds):
        advance("Learning values", done, rounds)
        networks.train(target, updates, rounds * updates)
        outputs = networks(inputs)
        own, backup = (outputs[:, block.here] * design).sum(axis=2), np.tile(reward, (FOLDS, 1))
        for fold in range(FOLDS if rounds > 1 else 0):
            gains = np.where(options.allowed, outputs[fold, :, 1:] @ table, -np.inf)
            best = outputs[fold, :, 0] + gains.max(axis=1)
            errors = reward + discount * best[block.there] - own[fold]
            if discount.all():
                own[fold] += common_level(errors, examples.problem.gamma)
                errors -= errors.mean()
            backup[fold] = own[fold] + errors
            target[fold] = own[fold] + returns_to_go(errors, TRACE * examples.onward)
        curve.append(float(backup.mean()))
    own, slopes = seen.out_of_fold(own), seen.out_of_fold(outputs[:, block.here, 1:])
    usual = own + ((options.expected - options.taken) * slopes).sum(axis=1)
    norms, relevant = networks.norms(), np.zeros(seen.dense, bool)
    relevant[columns] = norms > np.clip(RELEVANT * norms.max(), *RELEVANT_BOUNDS)
    return Values(networks, columns, relevant, seen.out_of_fold(backup), own, usual, centre, curve)
