"""mu(a | s) for labels: multinomial boosting, cross-fitted and then calibrated."""

from concurrent.futures import Executor
from dataclasses import dataclass, replace
from functools import partial
from typing import Self

import numpy as np
from scipy.optimize import minimize_scalar
from scipy.special import softmax

from nextbest import memory
from nextbest.actions.choices import availability
from nextbest.arrays import Flags, Floats, Indices, Matrix
from nextbest.features.graph import Graph
from nextbest.models.boosting import FEWEST_IN_LEAF, BoostedTrees
from nextbest.models.crossfit import FOLDS, CrossFit, cross_fit
from nextbest.models.decisions import Decisions
from nextbest.parallel import INLINE
from nextbest.tables.layout import ACTION, AVAILABLE

MOST_MODELLED = 40  # actions with trees of their own; the rarer ones keep their overall odds
# Rounds. A rough model finds gaps and misfits. One that is divided by needs to be closer.
ROUGH_ROUNDS, CLOSE_ROUNDS = 12, 40
# What a cautious model leaves out lines up with what the value model leaves out, and biases the
# estimate. Noise does not. So stumps go on to pick up leanings too faint to be sure of.
FAINT_ROUNDS = 20
MOST_SHARPNESS = 2.0  # boosting stops short of certainty, but not by more than this factor


@dataclass(frozen=True)
class ChoiceLogits:
    """One fold's model: each action's overall log-odds, and trees for the commonest."""

    overall: Floats
    modelled: Indices
    clear: BoostedTrees
    faint: BoostedTrees

    def __call__(self, state: Matrix) -> tuple[Floats, Floats]:
        """The log-odds, as the part that is taken as it is and the part to calibrate."""
        fixed = np.tile(self.overall, (len(state), 1))
        clear, shape = np.zeros_like(fixed), (len(state), len(self.modelled))
        fixed[:, self.modelled] += self.faint(state).reshape(shape)
        clear[:, self.modelled] = self.clear(state).reshape(shape)
        return fixed, clear

    def to_onnx(self, graph: Graph, state: str, sharpness: float) -> str:
        trees = graph.op("Mul", self.clear.to_onnx(graph, state), sharpness)
        trees = graph.op("Add", trees, self.faint.to_onnx(graph, state))
        spread = self.modelled[:, None] == np.arange(len(self.overall))
        return graph.op("Gemm", trees, spread, self.overall)


@dataclass(frozen=True)
class ChoiceBehaviour:
    folds: CrossFit[ChoiceLogits]
    sharpness: float = 1.0  # scales the clear trees, as in temperature scaling (Guo, 2017)

    def probabilities(self, seen: Decisions, available: Flags) -> Floats:
        """[row, action], each row by the model that did not see its episode."""
        fixed, clear = self._logits(seen, available)
        return np.asarray(softmax(fixed + self.sharpness * clear, axis=1))

    def calibrated(self, seen: Decisions, available: Flags) -> Self:
        """With the sharpness that makes the logged actions likeliest, out of fold."""
        fixed, clear = self._logits(seen, available)
        taken, weight = (np.arange(len(seen)), seen.rows[ACTION].to_numpy()), seen.action_weight

        def surprise(sharpness: float) -> float:
            probabilities = softmax(fixed + sharpness * clear, axis=1)
            return float(-weight @ np.log(probabilities[taken] + 1e-12))

        best = minimize_scalar(surprise, bounds=(0, MOST_SHARPNESS), options={"xatol": 0.03})
        return replace(self, sharpness=float(best.x))

    def gains(self, inputs: int) -> Floats:
        """How much each input tells of the action."""
        return np.asarray(np.sum([each.clear.gains(inputs) for each in self.folds.models], axis=0))

    def to_onnx(self, graph: Graph, state: str) -> str:
        """For new rows: each action's log-probability less the likeliest's, by all the folds."""
        each = (model.to_onnx(graph, state, self.sharpness) for model in self.folds.models)
        logits = graph.op("Mean", *each)
        return graph.op("Sub", logits, graph.op("ReduceMax", logits, graph.integers([1])))

    def probabilities_to_onnx(self, graph: Graph, state: str) -> str:
        return graph.op("Softmax", self.to_onnx(graph, state))

    def _logits(self, seen: Decisions, available: Flags) -> tuple[Floats, Floats]:
        fixed, clear = np.empty((2, *available.shape))

        def fill(model: ChoiceLogits, own: Flags) -> None:
            fixed[own], clear[own] = model(seen.state[own])

        self.folds.each(fill, seen.fold)
        return np.where(available, fixed, -np.inf), clear


def fit_choice_behaviour(
    seen: Decisions, actions: int, executor: Executor = INLINE, rough: bool = False
) -> ChoiceBehaviour:
    share = memory.SMALL_SAMPLE * FOLDS / (len(seen) * actions)
    if share < 1:
        groups = seen.groups(10_000)
        seen = seen.where(groups <= np.quantile(groups, share))
    fit = partial(_fit_logits, actions=actions, rough=rough)
    behaviour = ChoiceBehaviour(cross_fit(fit, seen.where, seen.fold, executor))
    return behaviour.calibrated(seen, availability(seen.rows[AVAILABLE], actions))


def _fit_logits(seen: Decisions, actions: int, rough: bool) -> ChoiceLogits:
    available = availability(seen.rows[AVAILABLE], actions)
    taken = seen.rows[ACTION].to_numpy()
    weight = seen.action_weight[:, None]
    counts = np.bincount(taken, weight[:, 0], actions)
    overall = np.zeros(actions)
    for _ in range(5):  # iterative scaling, since actions compete only where they are open
        odds = np.where(available, np.exp(overall), 0.0)
        expected = (weight * odds / odds.sum(axis=1, keepdims=True)).sum(axis=0)
        overall += np.log((counts + 0.5) / (expected + 0.5))
    modelled = np.argsort(-counts, kind="stable")[:MOST_MODELLED]
    modelled = modelled[: max(1, (counts >= FEWEST_IN_LEAF).sum())]
    odds = np.where(available, np.exp(overall), 0.0)
    own, rest = odds[:, modelled], np.delete(odds, modelled, axis=1).sum(axis=1, keepdims=True)

    def boost(rounds: int, **settings: float) -> BoostedTrees:
        state = seen.state if rounds and actions > 1 else seen.state[:0]
        trees = BoostedTrees.start(
            state, seen.categorical, len(modelled), learning_rate=0.3, **settings
        )
        for _ in range(rounds if len(state) else 0):
            probabilities = own * np.exp(trees.fitted).reshape(own.shape)
            probabilities = probabilities / (probabilities.sum(axis=1, keepdims=True) + rest)
            gradient, curvature = (
                weight * (probabilities - (taken[:, None] == modelled)),
                weight * probabilities * (1 - probabilities),
            )
            if not trees.grow(
                *(x.reshape(trees.fitted.shape) for x in (gradient, curvature + 1e-9))
            ):
                break
        if len(state):
            own[:] *= np.exp(trees.fitted).reshape(own.shape)
        return trees.finish()

    clear = boost(
        ROUGH_ROUNDS if rough else CLOSE_ROUNDS, max_delta_step=2.0, lambda_l2=1.0, max_bin=255
    )
    faint = boost(0 if rough else FAINT_ROUNDS, num_leaves=2, min_gain_to_split=1.0, lambda_l2=30.0)
    return ChoiceLogits(overall, modelled, clear, faint)
