"""A cross-fitted, calibrated model of a logging rule that chooses among labels."""

from concurrent.futures import Executor
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from scipy.optimize import minimize_scalar
from scipy.special import softmax

from nextbest.actions.choices import availability
from nextbest.arrays import Flags, Floats, Indices, Matrix
from nextbest.evaluation.trees import FEWEST_IN_LEAF, Trees
from nextbest.models.decisions import FOLDS, Decisions
from nextbest.parallel import INLINE, stream
from nextbest.tables.layout import ACTION, AVAILABLE

MOST_MODELLED = 40  # actions with trees of their own; the rarer ones keep their overall odds
MOST_CELLS = 2_000_000  # rows times actions, in one fold's fit


@dataclass(frozen=True)
class Habit:
    """One fold's model: each action's overall log-odds, and trees for the commonest."""

    overall: Floats
    modelled: Indices
    clear: Trees
    faint: Trees

    def odds(self, state: Matrix) -> tuple[Floats, Floats]:
        """The log-odds, as the part that is taken as it is and the part to calibrate."""
        fixed, clear = (
            np.tile(self.overall, (len(state), 1)),
            np.zeros((len(state), len(self.overall))),
        )
        shape = len(state), len(self.modelled)
        fixed[:, self.modelled] += self.faint(state).reshape(shape)
        clear[:, self.modelled] = self.clear(state).reshape(shape)
        return fixed, clear


@dataclass(frozen=True)
class LoggingRule:
    habits: tuple[Habit, ...]
    sharpness: float = 1.0  # scales the clear trees, so that chances match frequencies out of fold

    def probabilities(self, state: Matrix, fold: Indices, available: Flags) -> Floats:
        """[rows, actions], each row by the model that did not see its episode."""
        fixed, clear = self._odds(state, fold, available)
        return np.asarray(softmax(fixed + self.sharpness * clear, axis=1))

    def calibrated(self, seen: Decisions, available: Flags) -> "LoggingRule":
        fixed, clear = self._odds(seen.state, seen.fold, available)
        taken = np.arange(len(seen)), seen.rows[ACTION].to_numpy()

        def surprise(sharpness: float) -> float:
            probabilities = softmax(fixed + sharpness * clear, axis=1)
            return float(-np.log(probabilities[taken] + 1e-12).sum())

        best = minimize_scalar(surprise, bounds=(0, 2), options={"xatol": 0.03})
        return replace(self, sharpness=float(best.x))

    def _odds(self, state: Matrix, fold: Indices, available: Flags) -> tuple[Floats, Floats]:
        fixed, clear = np.empty((2, *available.shape))
        for index, habit in enumerate(self.habits):
            fixed[fold == index], clear[fold == index] = habit.odds(state[fold == index])
        return np.where(available, fixed, -np.inf), clear


def fit_logging_rule(
    seen: Decisions, actions: int, executor: Executor = INLINE, rough: bool = False
) -> LoggingRule:
    """A `rough` model is enough to find gaps and misfits, but not to divide by."""
    share = MOST_CELLS * FOLDS / (len(seen) * actions)
    if share < 1:
        groups = seen.groups(10_000)
        seen = seen.where(groups <= np.quantile(groups, share))
    others = (seen.where(seen.others(fold)) for fold in range(FOLDS))
    habits = stream(executor, partial(_fit_habit, actions=actions, rough=rough), others)
    return LoggingRule(tuple(habits)).calibrated(seen, availability(seen.rows[AVAILABLE], actions))


def _fit_habit(seen: Decisions, actions: int, rough: bool) -> Habit:
    available = availability(seen.rows[AVAILABLE], actions)
    taken = seen.rows[ACTION].to_numpy()
    counts = np.bincount(taken, minlength=actions)
    overall = np.zeros(actions)
    for _ in range(5):  # iterative scaling, since actions compete only where they are open
        odds = np.where(available, np.exp(overall), 0.0)
        expected = (odds / odds.sum(axis=1, keepdims=True)).sum(axis=0)
        overall += np.log((counts + 0.5) / (expected + 0.5))
    modelled = np.argsort(-counts, kind="stable")[:MOST_MODELLED]
    modelled = modelled[: max(1, (counts >= FEWEST_IN_LEAF).sum())]
    odds = np.where(available, np.exp(overall), 0.0)
    own, rest = odds[:, modelled], np.delete(odds, modelled, axis=1).sum(axis=1, keepdims=True)

    def boost(rounds: int, **settings: float) -> Trees:
        state = seen.state if rounds and actions > 1 else seen.state[:0]
        trees = Trees(state, seen.categorical, len(modelled), learning_rate=0.3, **settings)
        for _ in range(rounds if len(state) else 0):
            probabilities = own * np.exp(trees.fitted).reshape(own.shape)
            probabilities = probabilities / (probabilities.sum(axis=1, keepdims=True) + rest)
            gradient, curvature = (
                probabilities - (taken[:, None] == modelled),
                probabilities * (1 - probabilities),
            )
            if not trees.grow(
                *(x.reshape(trees.fitted.shape) for x in (gradient, curvature + 1e-9))
            ):
                break
        if len(state):
            own[:] *= np.exp(trees.fitted).reshape(own.shape)
        return trees.finish()

    clear = boost(12 if rough else 40, max_delta_step=2.0, lambda_l2=1.0, max_bin=255)
    # What a cautious model leaves out lines up with what the value model leaves out, and biases
    # the estimate. Noise does not. So stumps go on to pick up leanings too faint to be sure of.
    faint = boost(0 if rough else 20, num_leaves=2, min_gain_to_split=1.0, lambda_l2=30.0)
    return Habit(overall, modelled, clear, faint)
