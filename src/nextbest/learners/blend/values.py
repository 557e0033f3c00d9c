"""A first, smooth Q for `blend`: small networks, one for each fold, by fitted Q iteration.

Q(s, a) = f_0(s) + a . f(s), with the action as `ActionDesign` gives it. Targets are Q(lambda)'s
(Harutyunyan and others, 2016), which carry a late reward to an episode's start in a few rounds.
"""

from typing import NamedTuple

import numpy as np

from nextbest.arrays import Flags, Floats, Indices, Matrix
from nextbest.learners.blend.designs import ActionDesign
from nextbest.learners.confounding import Context
from nextbest.learners.trees import common_level
from nextbest.models.effects import FOLDS
from nextbest.models.linear import CLIP, LinearTerms, picked
from nextbest.models.outcome import Sample
from nextbest.models.perceptrons import Perceptrons, Training
from nextbest.models.returns import returns_to_go
from nextbest.policy.features.graph import Graph
from nextbest.progress import advance

MOST_INPUTS = 100  # of a wider table, the networks see the columns that go most with the return
# Updates grow with the root of the rows, from this many at 5,000 rows, between these bounds.
UPDATES, UPDATE_BOUNDS = 220, (150, 1_200)
FEWEST_A_ROUND = 50  # updates; with fewer, the value of a rare state falls short
ONWARD = Training(decay=0.03)  # with several steps, a shrunk value biases every earlier target
ROUNDS = 6  # of targets, where there are several steps
TRACE = 0.85  # lambda. Less leans on the networks' errors, and more brings in the rewards' noise.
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
    rounds, how = (1, Training()) if examples.problem.one_step else (ROUNDS, ONWARD)
    networks = Perceptrons(inputs[block.here], actions, observed.weight, rows, examples.seed, how)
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
            # The other networks choose, or each would count on its own luck (van Hasselt, 2010).
            theirs = (outputs.sum(axis=0) - outputs[fold])[:, 1:] @ options
            chosen = options.T[np.where(design.allowed, theirs, -np.inf).argmax(axis=1)]
            best = outputs[fold, :, 0] + (outputs[fold, :, 1:] * chosen).sum(axis=1)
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
