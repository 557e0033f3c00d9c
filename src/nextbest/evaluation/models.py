"""The two models of a policy that doubly robust estimates use: its values and its weights."""

from dataclasses import dataclass

import numpy as np

from nextbest.evaluation.decisions import Decisions, Floats, Indices, Matrix, carried
from nextbest.evaluation.lens import Plan
from nextbest.evaluation.trees import Trees
from nextbest.maths.returns import returns_to_go

MOST_OPTIONS = 8  # a decision with more is judged on a random draw of them
FITTED_OPTIONS = 2  # the same, for targets
ROUNDS_A_SWEEP = 4  # between updates of the targets
SLICE_CELLS = 4_000_000


@dataclass(frozen=True)
class Values:
    """Q(s, a): what the policy earns after this action, up to where the log stops."""

    by_step: Floats
    scale: float
    trees: Trees
    bounds: tuple[float, float]

    def __call__(self, seen: Decisions, row: Indices, actions: Matrix) -> Floats:
        size = SLICE_CELLS // (seen.state.shape[1] + actions.shape[1])
        lifts = [
            self.trees(np.hstack([actions[at : at + size], seen.state[row[at : at + size]]]))
            for at in range(0, len(row) + 1, size)
        ]
        usual = self.by_step.take(seen.step[row], mode="clip")
        return np.clip(usual + self.scale * np.concatenate(lifts), *self.bounds)


@dataclass(frozen=True)
class Weights:
    """w(s): how much more often the policy reaches a state than the logging rule did."""

    level: float
    trees: Trees

    def __call__(self, seen: Decisions, worth: Floats) -> Floats:
        weights, later = np.ones(len(seen)), ~seen.first
        weights[later] = np.exp(self.level + self.trees(_with_worth(seen, worth)))
        return weights


def fit_models(
    task: tuple[Decisions, Plan], gamma: float, categorical: tuple[int, ...]
) -> tuple[Values, Weights]:
    seen, plan = task
    values, worth = fit_values(seen, plan.thinned(FITTED_OPTIONS, seen.dice), gamma, categorical)
    return values, fit_weights(seen, plan.ratio, worth)


def return_bounds(lowest: float, highest: float, steps: int, gamma: float) -> tuple[float, float]:
    """What an episode of up to this many steps can return, given the range of one reward."""
    horizon = float(np.sum(gamma ** np.arange(steps)))
    return min(lowest, lowest * horizon), max(highest, highest * horizon)


def fit_values(
    seen: Decisions, plan: Plan, gamma: float, categorical: tuple[int, ...]
) -> tuple[Values, Floats]:
    """Fitted Q evaluation inside one boosting run; and V of every row that follows another.

    The first targets are the logged returns. Later ones are Retrace's, which follow the log for
    as long as the policy would have, so values travel down long episodes in a few sweeps.
    """
    codes = [*categorical, *(plan.taken.shape[1] + column for column in seen.categorical)]
    trees = Trees(np.hstack([plan.taken, seen.state]), codes)
    if not len(seen):
        return Values(np.zeros(1), 1.0, trees.finish(), (0, 0)), np.zeros(0)
    bounds = return_bounds(seen.reward.min(), seen.reward.max(), seen.step.max() + 1, gamma)
    discount, counts = gamma * ~seen.last, np.bincount(seen.step)
    trace = discount * np.minimum(np.roll(plan.ratio, -1), 1)
    targets = returns_to_go(seen.reward, discount)
    by_step = np.bincount(seen.step, targets) / counts
    scale = float(np.std(targets - by_step[seen.step])) or 1.0

    later = ~seen.first[plan.row]
    options = np.hstack([plan.options[later], seen.state[plan.row[later]]])
    lifts, worth, flat = np.zeros(len(plan.row)), np.zeros(len(seen)), np.ones(len(seen))
    for _ in range(_sweeps(len(seen))):
        since, wanted = trees.rounds, (targets - by_step[seen.step]) / scale
        for _ in range(ROUNDS_A_SWEEP):
            if not trees.grow(trees.fitted - wanted, flat):
                break
        lifts[later] += trees(options, since)
        worth = np.clip(by_step[seen.step] + scale * plan.expected(lifts), *bounds)
        taken = by_step[seen.step] + scale * trees.fitted
        targets = taken + returns_to_go(seen.reward + discount * np.roll(worth, -1) - taken, trace)
        by_step = np.bincount(seen.step, targets - scale * trees.fitted) / counts
    return Values(by_step, scale, trees.finish(), bounds), worth


def fit_weights(seen: Decisions, ratio: Floats, worth: Floats) -> Weights:
    """Poisson regression of the weight that arrives in each state, with traces run forwards."""
    later = ~seen.first
    trees = Trees(_with_worth(seen, worth), seen.categorical, max_delta_step=1.5, lambda_l2=5.0,min_gain_to_split=WG[0])
    before = np.roll(ratio, 1) * later
    if not later.any() or (noise := np.mean((before[later] - 1) ** 2)) < 1e-9:
        return Weights(0.0, trees.finish())
    trace, weights, level = np.minimum(before, 1), np.ones(len(seen)), 0.0
    for _ in range(_sweeps(len(seen))):
        arriving = carried(seen.first + (before - trace) * np.roll(weights, 1), trace)[later]
        fitted = weights[later]
        level += np.log((arriving.sum() + noise) / (fitted.sum() + noise))
        # Large weights are noisy in proportion to their square, and must not pass for signal.
        spread = np.maximum(fitted, 1)
        spread *= max(noise, np.mean((arriving - fitted) ** 2 / spread**2))
        for _ in range(ROUNDS_A_SWEEP):
            fitted = np.exp(level + trees.fitted)
            if not trees.grow((fitted - arriving) / spread, fitted / spread):
                break
        weights[later] = np.exp(level + trees.fitted)
    return Weights(level, trees.finish())


WG=[12.]
def _with_worth(seen: Decisions, worth: Floats) -> Matrix:
    """An error in the weights does harm only where it lines up with values, so they see them."""
    return np.column_stack([seen.state[~seen.first], worth[~seen.first].astype(np.float32)])


def _sweeps(rows: int) -> int:
    return int(np.clip(np.sqrt(rows) / 10, 8, 20))
