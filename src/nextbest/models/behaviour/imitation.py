"""mu(a | s) for labels, fitted to logged propensities, which say far more than the actions do."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import softmax

from nextbest.arrays import Flags, Floats, Indices, Matrix
from nextbest.features.graph import Graph
from nextbest.models.behaviour.choices import MOST_MODELLED
from nextbest.models.boosting import BoostedTrees

ROUNDS = 80
RAREST = 0.02  # a rarer action is weighed as if it had this chance, or a few rows would rule
CLOSE = 1e-4  # in divergence a decision; nearer than this, no verdict could tell the two apart


@dataclass(frozen=True)
class Imitation:
    """Each action's overall log-odds, and trees for the commonest."""

    overall: Floats
    modelled: Indices
    trees: BoostedTrees

    def to_onnx(self, graph: Graph, state: str) -> str:
        """Each action's log-probability less the likeliest's."""
        spread = self.modelled[:, None] == np.arange(len(self.overall))
        logits = graph.op("Gemm", self.trees.to_onnx(graph, state), spread, self.overall)
        return graph.op("Sub", logits, graph.op("ReduceMax", logits, graph.integers([1])))


def imitate(
    state: Matrix,
    categorical: Sequence[int],
    available: Flags,
    taken: Indices,
    chance: Floats,
    propensity: Floats,
) -> Imitation:
    """Softmax boosting on the cross-entropy between the taken action's `chance` and the model's.

    Rows are weighed by 1 / propensity, so each action of each state counts alike. Where one state
    had several chances, as in the journal of several policies, that gives their mean.
    """
    rows, count = np.arange(len(taken)), available.shape[1]
    weight, times = 1 / np.maximum(propensity, RAREST), np.bincount(taken, minlength=count)
    overall = np.where(times > 0, 0.0, -np.log(len(taken)))

    def chances(logits: Floats) -> Floats:
        return np.asarray(softmax(np.where(available, logits, -np.inf), axis=1))

    for _ in range(10):  # iterative scaling, since actions compete only where they are open
        fitted = chances(overall)[rows, taken]
        wanted, found = (np.bincount(taken, weight * each, count) for each in (chance, fitted))
        overall += np.log((wanted + 1e-9) / (found + 1e-9))
    modelled = np.argsort(-times, kind="stable")[:MOST_MODELLED]
    trees = BoostedTrees.start(
        state,
        categorical,
        len(modelled),
        learning_rate=0.5,
        min_gain_to_split=0.5,  # the targets hold no noise, unless the rule saw more than the rows
        max_delta_step=2.0,
        lambda_l2=1.0,
        max_bin=255,
    )
    logits = np.tile(overall, (len(taken), 1))
    for _ in range(ROUNDS):
        logits[:, modelled] = overall[modelled] + trees.fitted.reshape(len(taken), -1)
        fitted = chances(logits)
        own = fitted[rows, taken]
        if np.mean(weight * (own - chance) ** 2 / (own + chance)) < CLOSE / 2:
            break
        # What the taken action has too much of, the others lack in proportion.
        shares = fitted / np.maximum(1 - own, 1e-9)[:, None]
        shares[rows, taken] = -1
        gradient = shares * (weight * (chance - own))[:, None]
        curvature = abs(shares) * (weight * np.maximum(own * (1 - own), abs(chance - own)))[:, None]
        if not trees.grow(
            *(x[:, modelled].reshape(trees.fitted.shape) for x in (gradient, curvature))
        ):
            break
    return Imitation(overall, modelled, trees.finish())
