"""A member of the mix for effects that are strong and intricate, as those of naming a class are.

Wide networks share what they learn among the actions, which lines and trees cannot. Their link is
logistic over the range of the rewards. That suits clicks, and is nearly straight for bell curves.
"""

from functools import cache

import numpy as np
from scipy.special import expit, logit

from nextbest.arrays import Floats, Indices
from nextbest.learners.blend.designs import ActionDesign, ChoiceDesign
from nextbest.learners.blend.values import MOST_INPUTS
from nextbest.learners.confounding import bounded
from nextbest.models.effects import FOLDS, Effects, RLoss
from nextbest.models.linear import CLIP, LinearTerms, picked
from nextbest.models.perceptrons import BATCH, Perceptrons, Training
from nextbest.policy.features.graph import Graph

WIDE = Training(width=128, rate=0.01, lasso=0.02, decay=0.02, logistic=True)
UPDATES = 50  # between two looks at the held-out loss
MOST_EPOCHS, MOST_UPDATES = 100, 1_000
PATIENCE = 3  # looks
BEHIND = 1.2  # times the other members' squared error
CHECKED_ROWS = 20_000


def sharp_effects(design: ActionDesign, loss: RLoss, residual: Floats) -> Effects | None:
    """For labels, from the policy's numeric columns, for as long as the held-out error falls.

    It gives up while far behind the other members, which leave this `residual`.
    """
    sample, examples, columns = loss.sample, design.examples, loss.sample.numeric[1:]
    low, span = examples.returns.min(), np.ptp(examples.returns)
    if not (isinstance(design, ChoiceDesign) and len(columns) and span):
        return None
    scores = loss.scores(examples.returns - examples.returns.mean())
    columns = np.sort(LinearTerms.screened(sample.state, columns, scores, MOST_INPUTS).columns)
    target, action = (examples.returns - low) / span, examples.action
    inputs, everyone = sample.state[:, columns].clip(-CLIP, CLIP), np.arange(len(sample))
    rows = [np.flatnonzero(sample.fold != fold) for fold in range(FOLDS)]
    flags = np.eye(len(design.options))[action]
    # Halfway to inverse propensities, or the usual actions would take all of the capacity.
    weight = design.observed.weight * bounded(design.probabilities[everyone, action]) ** -0.5
    networks = Perceptrons(inputs, flags, weight / weight.mean(), rows, loss.seed, WIDE)
    networks.layers[-1][:, -1] = logit(target.mean())
    targets, best, errors = np.tile(target, (FOLDS, 1)), networks.flat.copy(), list[float]()

    def held_out(rows: Indices) -> Floats:
        return np.asarray(expit(networks.out_of_fold(inputs[rows], sample.fold[rows])))

    some = everyone[:: len(sample) // CHECKED_ROWS + 1]
    others = design.observed.weight[some] @ (residual[some] / span) ** 2
    most = int(min(MOST_UPDATES, MOST_EPOCHS * len(sample) / BATCH)) + UPDATES
    while networks.done < most and len(errors) - np.argmin(errors or [0]) <= PATIENCE:
        networks.train(targets, UPDATES, 3 * most)
        missed = (held_out(some) * flags[some]).sum(axis=1) - target[some]
        errors.append(design.observed.weight[some] @ missed**2)
        if len(errors) > 1 and min(errors) > BEHIND * others:
            return None
        best = networks.flat.copy() if errors[-1] == min(errors) else best
    networks.flat[:] = best
    numbers = design.effects_of(span * np.eye(len(design.options)))
    out_of_fold = held_out(everyone) @ numbers
    more = UPDATES * int(1 + np.argmin(errors))

    @cache
    def finished() -> Perceptrons:
        """As many updates again, on all rows, while the rate falls to 0, if they are served."""
        networks.rows = [everyone] * FOLDS
        networks.train(targets, more, networks.done + more)
        return networks

    def to_onnx(graph: Graph, state: str) -> str:
        found = finished().to_onnx(
            graph, graph.op("Clip", picked(graph, state, columns), -CLIP, CLIP)
        )
        return graph.op("MatMul", graph.op("Sigmoid", found), numbers)

    return Effects(out_of_fold, to_onnx)
