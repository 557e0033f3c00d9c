"""A cross-fitted, calibrated model of a logging rule that chooses among labels."""

from concurrent.futures import Executor
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from scipy.optimize import minimize_scalar
from scipy.special import softmax

from nextbest.evaluation.decisions import FOLDS, Decisions, Flags, Floats, Indices, Matrix
from nextbest.evaluation.trees import FEWEST_IN_LEAF, Trees
from nextbest.logs.choices import availability
from nextbest.logs.layout import ACTION, AVAILABLE
from nextbest.parallel import INLINE, stream

MOST_MODELLED = 40  # actions with trees of their own; the rarer ones keep their overall odds
MOST_CELLS = 2_000_000  # rows times actions, in one fold's fit


@dataclass(frozen=True)
class Habit:
    """One fold's model: each action's overall log-odds, and trees for the commonest."""

    overall: Floats
    modelled: Indices
    trees: Trees

    def leanings(self, state: Matrix) -> Floats:
        leanings = np.zeros((len(state), len(self.overall)))
        leanings[:, self.modelled] = self.trees(state).reshape(len(state), len(self.modelled))
        return leanings


@dataclass(frozen=True)
class LoggingRule:
    habits: tuple[Habit, ...]
    sharpness: float = 1.0  # scales the trees, so that chances match frequencies out of fold

    def chances(self, state: Matrix, fold: Indices, available: Flags) -> Floats:
        """[rows, actions], each row by the model that did not see its episode."""
        overall, leanings = self._odds(state, fold, available)
        return np.asarray(softmax(overall + self.sharpness * leanings, axis=1))

    def calibrated(self, seen: Decisions, available: Flags) -> "LoggingRule":
        overall, leanings = self._odds(seen.state, seen.fold, available)
        taken = np.arange(len(seen)), seen.rows[ACTION].to_numpy()

        def surprise(sharpness: float) -> float:
            chances = softmax(overall + sharpness * leanings, axis=1)
            return float(-np.log(chances[taken] + 1e-12).sum())

        best = minimize_scalar(surprise, bounds=(0, 2), options={"xatol": 0.03})
        return replace(self, sharpness=float(best.x))

    def _odds(self, state: Matrix, fold: Indices, available: Flags) -> tuple[Floats, Floats]:
        overall = np.array([habit.overall for habit in self.habits])[fold]
        leanings = np.empty(available.shape)
        for index, habit in enumerate(self.habits):
            leanings[fold == index] = habit.leanings(state[fold == index])
        return np.where(available, overall, -np.inf), leanings


def fit_logging_rule(
    seen: Decisions, actions: int, executor: Executor = INLINE, rounds: int = 40
) -> LoggingRule:
    share = MOST_CELLS * FOLDS / (len(seen) * actions)
    if share < 1:
        groups = seen.groups(10_000)
        seen = seen.where(groups <= np.quantile(groups, share))
    others = (seen.where(seen.fold != fold) for fold in range(FOLDS))
    habits = stream(executor, partial(_fit_habit, actions=actions, rounds=rounds), others)
    return LoggingRule(tuple(habits)).calibrated(seen, availability(seen.rows[AVAILABLE], actions))


def _fit_habit(seen: Decisions, actions: int, rounds: int) -> Habit:
    available = availability(seen.rows[AVAILABLE], actions)
    taken = seen.rows[ACTION].to_numpy()
    counts = np.bincount(taken, minlength=actions)
    overall = np.zeros(actions)
    for _ in range(5):  # iterative scaling, since actions compete only where they are open
        odds = available * np.exp(overall)
        expected = (odds / odds.sum(axis=1, keepdims=True)).sum(axis=0)
        overall += np.log((counts + 0.5) / (expected + 0.5))
    modelled = np.argsort(-counts, kind="stable")[:MOST_MODELLED]
    modelled = modelled[: max(1, (counts >= FEWEST_IN_LEAF).sum())]
    trees = Trees(
        seen.state,
        seen.categorical,
        len(modelled),
        learning_rate=0.3,
        max_delta_step=2.0,
        lambda_l2=1.0,
    )
    odds = available * np.exp(overall)
    own, rest = odds[:, modelled], np.delete(odds, modelled, axis=1).sum(axis=1, keepdims=True)
    chosen = taken[:, None] == modelled
    for _ in range(rounds if actions > 1 else 0):
        chances = own * np.exp(trees.fitted).reshape(own.shape)
        chances /= chances.sum(axis=1, keepdims=True) + rest
        gradient, curvature = chances - chosen, chances * (1 - chances) + 1e-9
        if not trees.grow(*(each.reshape(trees.fitted.shape) for each in (gradient, curvature))):
            break
    return Habit(overall, modelled, trees.finish())
