"""The nuisance models of a target policy: its values Q(s, a), and its state ratios w(s).

Both may see an episode's earlier actions and rewards. `is_markov` tests whether they need to.
"""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import polars as pl

from nextbest import memory
from nextbest.arrays import Floats, Indices, Matrix
from nextbest.data.layout import ACTION, UNIT
from nextbest.evaluation.target import TargetActions
from nextbest.models.boosting import LEAST_GAIN, BoostedTrees
from nextbest.models.decisions import Decisions, carried
from nextbest.models.outcome import LinearModel, Sample, fit_linear
from nextbest.models.returns import returns_to_go
from nextbest.significance import critical_z

# These bound the time that a fit takes.
FITTED_OPTIONS = 2  # of a decision, drawn at random, that a fit's targets average over
ROUNDS_A_SWEEP = 4  # between updates of the targets
MOST_SLOPED = 32  # labels that each have slopes of their own
MEMORY_ROWS, MEMORY_MARKS = 3000, 4  # that `ratio_memory` looks at; a rough figure is enough

# Columns of an action that the model of state ratios sees. Without them, `fixed/offers` is narrower
# but holds less often (`nuisances/no-policy-summary`).
MOST_SUMMARISED = 8
LARGE_UNIT = 10  # rows; a test of 40 stores has intervals half as wide again without this
LEVEL_PRIOR = 10  # episodes; a step with fewer takes its rate of endings from the log
# Where rows tell little of the last action, the next weight still keeps this much of its ratio.
# It keeps all of it as the share of the action's variance that they tell rises across TOLD.
# `fixed/lending` needs that rise (`nuisances/fixed-ratio-memory`).
LEAST_MEMORY, TOLD = 0.4, (0.4, 0.7)
# Where states repeat and need no history, intervals halve (`nuisances/no-markov-test`).
FEWEST_ALIKE = 8  # rows that share a state, a step and an action, on average
MARKOV_GAIN = 0.5  # the least gain of a split there, as a chi-squared statistic


@dataclass(frozen=True)
class LinearStart:
    """A sparse linear model of the logged return, from which the trees of Q start.

    Trees only approach a slope in steps, so alone they would leave more noise than least squares.
    Where an action is a label, which then describes it first, each has its own slopes.
    """

    model: LinearModel
    mean: Matrix  # of the state's columns, which a history leaves unscaled
    deviation: Matrix

    @classmethod
    def fit(cls, decisions: Decisions, taken: Matrix, labelled: bool, target: Floats) -> Self:
        state = np.nan_to_num(decisions.state)
        mean, deviation = state.mean(axis=0), state.std(axis=0)
        varies = deviation > 1e-6 * np.abs(mean)
        if UNIT in decisions.rows.columns:
            _, first, unit = np.unique(decisions.rows[UNIT].to_numpy(), True, True)
            # Rows would pass for separate evidence on a column that describes a large unit.
            if LARGE_UNIT * len(first) <= len(unit):
                varies &= (state != state[first[unit]]).any(axis=0)
        deviation = np.where(varies, deviation, np.inf).astype(np.float32)
        weight = decisions.weight / (decisions.weight.mean() or 1)
        sample = Sample((state - mean) / deviation, decisions.categorical, weight, decisions.fold)
        if labelled and (action := _labels(taken)).max() < MOST_SLOPED:
            # The last stands for any label that these rows never took.
            sample = replace(sample, action=action, groupings=[np.arange(action.max() + 2)])
        return cls(fit_linear(sample, target), mean, deviation)

    def __call__(self, state: Matrix, actions: Matrix) -> Floats:
        action = _labels(actions).clip(0, self.model.weights.shape[1] - 1)
        return self.model((np.nan_to_num(state) - self.mean) / self.deviation, action)


def _labels(actions: Matrix) -> Indices:
    return np.nan_to_num(actions[:, 0]).clip(0, MOST_SLOPED).astype(np.intp)


@dataclass(frozen=True)
class ValueModel:
    """Q(s, a): what the policy earns after this action, up to where the log stops."""

    by_step: Floats
    linear: LinearStart
    scale: float
    trees: BoostedTrees
    bounds: tuple[float, float]

    def __call__(self, decisions: Decisions, row: Indices, actions: Matrix) -> Floats:
        size = memory.BATCH // (decisions.state.shape[1] + actions.shape[1])
        lifts = []
        for at in range(0, len(row) + 1, size):
            state, some = decisions.state[row[at : at + size]], actions[at : at + size]
            lifts.append(self.linear(state, some) + self.trees(np.hstack([some, state])))
        usual = self.by_step.take(decisions.step[row], mode="clip")
        return np.clip(usual + self.scale * np.concatenate(lifts), *self.bounds)


@dataclass(frozen=True)
class StateRatioModel:
    """w(s): how much more often the policy reaches a state than the behaviour policy did."""

    by_step: Floats
    trees: BoostedTrees

    def __call__(self, decisions: Decisions, policy_summary: Matrix) -> Floats:
        weights, later = np.ones(len(decisions)), ~decisions.first
        level = self.by_step.take(decisions.step[later], mode="clip")
        weights[later] = np.exp(level + self.trees(_with_summary(decisions, policy_summary)))
        return weights


def fit_nuisances(
    task: tuple[Decisions, TargetActions], gamma: float, categorical: tuple[int, ...]
) -> tuple[ValueModel, StateRatioModel]:
    decisions, policy = task
    values, value = fit_values(
        decisions, policy.thinned(FITTED_OPTIONS, decisions.uniforms), gamma, categorical
    )
    return values, fit_state_ratios(decisions, policy.ratio, policy_summary(policy, value), gamma)


def fit_outcome(
    task: tuple[Decisions, TargetActions], gamma: float, categorical: tuple[int, ...]
) -> ValueModel:
    decisions, policy = task
    return fit_values(
        decisions, policy.thinned(FITTED_OPTIONS, decisions.uniforms), gamma, categorical
    )[0]


def return_bounds(lowest: float, highest: float, steps: int, gamma: float) -> tuple[float, float]:
    """Return what an episode of up to this many steps can earn, given the range of one reward."""
    horizon = float(np.sum(gamma ** np.arange(steps)))
    return min(lowest, lowest * horizon), max(highest, highest * horizon)


def fit_values(
    decisions: Decisions, policy: TargetActions, gamma: float, categorical: tuple[int, ...]
) -> tuple[ValueModel, Floats]:
    """Fit Q inside one boosting run. Return it, and V of every row that follows another.

    The first targets are the logged returns. Later ones are Retrace's (Munos and others, 2016),
    which follow the log for as long as the policy would have. So values travel down long
    episodes in a few sweeps.
    """
    codes = [*categorical, *(policy.taken.shape[1] + column for column in decisions.categorical)]
    trees = BoostedTrees.start(
        np.hstack([policy.taken, decisions.state]),
        codes,
        min_gain_to_split=_least_gain(decisions, LEAST_GAIN),
    )
    bounds = return_bounds(
        decisions.reward.min(), decisions.reward.max(), decisions.step.max() + 1, gamma
    )
    discount, weight = np.where(decisions.last, 0.0, gamma), decisions.relative_weight + 1e-12

    def step_means(values: Floats) -> Floats:
        return np.bincount(decisions.step, weight * values) / np.bincount(decisions.step, weight)

    trace = discount * np.minimum(np.roll(policy.ratio, -1), 1)
    returns = returns_to_go(decisions.reward, discount)
    by_step = step_means(returns)
    missed = returns - by_step[decisions.step]
    scale = float(np.std(missed)) or 1.0
    linear = LinearStart.fit(decisions, policy.taken, categorical == (0,), missed / scale)
    start = linear(decisions.state, policy.taken)
    missed -= scale * start

    later = ~decisions.first[policy.row]
    options = np.hstack([policy.options[later], decisions.state[policy.row[later]]])
    lifts, value = np.zeros(len(policy.row)), np.zeros(len(decisions))
    lifts[later] = linear(decisions.state[policy.row[later]], policy.options[later])
    # No first split shows an effect that hangs on both state and action. Only the policy's own
    # actions count, and among those the state alone shows it, so they go on when the rest stall.
    focuses = np.ones(len(decisions)), 1.0 * (policy.ratio > 0)
    for sweep in range(_sweeps(decisions, gamma)):
        since, wanted = trees.rounds, trees.fitted + missed / scale
        noise = (np.average((missed / scale) ** 2, weights=weight) + 1e-4) / weight
        for _ in range(ROUNDS_A_SWEEP):
            missing = trees.fitted - wanted
            if not any(trees.grow(rows * missing / noise, rows / noise) for rows in focuses):
                break
        if sweep and trees.rounds == since:
            break
        lifts[later] += trees(options, since)
        value, taken = scale * policy.expected(lifts), scale * (start + trees.fitted)
        # Each step's mean is solved for exactly, and the trees learn the rest.
        rest = decisions.reward + discount * np.roll(value, -1) - taken
        by_step = returns_to_go(step_means(rest), step_means(discount))
        value = np.clip(value + by_step[decisions.step], *bounds)
        errors = decisions.reward + discount * np.roll(value, -1) - taken - by_step[decisions.step]
        missed = returns_to_go(errors, trace)
    return ValueModel(by_step, linear, scale, trees.finish(), bounds), value


def fit_state_ratios(
    decisions: Decisions, ratio: Floats, policy_summary: Matrix, gamma: float
) -> StateRatioModel:
    """Fit w by a Poisson regression of the weight that arrives in each state, with traces."""
    later = ~decisions.first
    rows = _with_summary(decisions, policy_summary)
    trees = BoostedTrees.start(
        rows,
        decisions.categorical,
        max_delta_step=1.5,
        lambda_l2=5,
        min_gain_to_split=_least_gain(decisions, 15),
    )
    if not later.any() or (noise := float(np.mean((np.roll(ratio, 1)[later] - 1) ** 2))) < 1e-9:
        return StateRatioModel(np.zeros(1), trees.finish())
    shape, by_step = (
        np.ones(len(decisions)),
        _levels(decisions, np.ones(len(decisions)), ratio, noise),
    )
    for _ in range(_sweeps(decisions, gamma)):
        since, weights = trees.rounds, np.exp(by_step[decisions.step]) * shape
        # Ratios average 1. Left alone, their chance excess would compound from step to step.
        held, passed = (np.bincount(decisions.step, w) + noise for w in (weights, weights * ratio))
        before = np.roll(ratio * (held / passed)[decisions.step], 1) * later
        trace = np.minimum(before, 1)
        arriving = carried(decisions.first + (before - trace) * np.roll(weights, 1), trace)[later]
        # Large weights are noisy in proportion to their square, and must not pass for signal.
        spread = np.maximum(weights[later], 1)
        spread *= max(noise, np.mean((arriving - weights[later]) ** 2 / spread**2))
        for _ in range(ROUNDS_A_SWEEP):
            fitted = np.exp(by_step[decisions.step[later]] + trees.fitted)
            if not trees.grow((fitted - arriving) / spread, fitted / spread):
                break
        if trees.rounds == since:
            break
        shape[later] = np.exp(trees.fitted)
        by_step = _levels(decisions, shape, np.exp(by_step[decisions.step]) * shape * ratio, noise)
    return StateRatioModel(by_step, trees.finish())


def _levels(decisions: Decisions, shape: Floats, flow: Floats, noise: float) -> Floats:
    """Return each step's log factor on `shape`, so that weight is lost only where episodes end."""
    counts, prior = np.bincount(decisions.step), LEVEL_PRIOR * (1 + noise)
    usual = np.bincount(decisions.step, ~decisions.last) / counts
    going, total = (np.bincount(decisions.step, x) for x in (flow * ~decisions.last, flow))
    kept = ((going + prior * usual) / (total + prior))[:-1] / usual[:-1]
    levels = np.cumsum(np.log(kept)) - np.log(np.bincount(decisions.step, shape) / counts)[1:]
    return np.append(0, levels)


def ratio_memory(decisions: Decisions, marks: Matrix, columns: int) -> float:
    """Return the share of a decision's exact ratio that the next decision's weight keeps.

    A ratio averages out only as far as the next row forgets the action. Where the row tells what
    was done, as a list of funders who refused does, the true weight holds the ratio in full, and
    trees are too coarse to learn that. So this follows how well the row's own `columns` tell it.
    """
    later = np.flatnonzero(~decisions.first)
    later = later[:: len(later) // MEMORY_ROWS + 1]
    done = marks[later - 1, :MEMORY_MARKS]
    done = done[:, np.ptp(done, axis=0) > 0] if len(later) else done
    if not done.size:
        return 1.0
    done = ((done - done.mean(axis=0)) / done.std(axis=0)).squeeze()
    state = decisions.state[later, :columns]
    trees = BoostedTrees.start(
        state, decisions.categorical, done.size // len(later), learning_rate=0.5
    )
    for _ in range(10):
        trees.grow(trees.fitted - done, np.ones(done.shape))
    explained = 1 - np.mean((trees.fitted - done) ** 2)
    return float(np.interp(explained, TOLD, (LEAST_MEMORY, 1)))


def policy_summary(policy: TargetActions, value: Floats) -> Matrix:
    """Return each state's value, and the mean of what the policy would do there.

    The model of state ratios sees these, since an error in a weight does harm only where it lines
    up with an error in the values.
    """
    means = [policy.expected(column) for column in policy.options.T[:MOST_SUMMARISED]]
    return np.column_stack([value, *means]).astype(np.float32)


def _with_summary(decisions: Decisions, policy_summary: Matrix) -> Matrix:
    return np.hstack([decisions.state[~decisions.first], policy_summary[~decisions.first]])


def _least_gain(decisions: Decisions, usual: float) -> float:
    """A few states leave little noise to fit, and a model that is cautious there stays biased."""
    return MARKOV_GAIN if decisions.markov else usual


def _sweeps(decisions: Decisions, gamma: float) -> int:
    """Return more for a large sample, and for long episodes, as a sweep reaches about one step."""
    horizon = min(2 * decisions.step.mean(), 1 / (1 - gamma + 1e-9))
    return int(np.clip(np.sqrt(len(decisions)) / 10, 7, 16) + min(horizon, 60))


def is_markov(decisions: Decisions, columns: int, gamma: float) -> bool:
    """Test whether the first `columns` of the state hold all of the past that matters.

    State ratios that follow an episode's earlier actions are safe where rows forget something, but
    over six steps they can double the interval. Where states repeat, each column of the history
    gets a score test against what an action brought in like states. Actions must be whole numbers.
    """
    states = pl.DataFrame(np.column_stack([decisions.state[:, :columns], decisions.step]))
    state = _numbered(states.hash_rows().to_numpy())
    cell = _numbered(
        state * (1 + decisions.rows[ACTION].to_numpy().max()) + decisions.rows[ACTION].to_numpy()
    )
    if len(decisions) < FEWEST_ALIKE * (cell.max() + 1):
        return False
    discount = np.where(decisions.last, 0.0, gamma)
    value = _means(returns_to_go(decisions.reward, discount), state)
    brought = decisions.reward + discount * np.roll(value, -1)
    residual = _centred(brought, cell)
    scores = (
        residual * _centred(column.astype(float), cell) for column in decisions.state.T[columns:]
    )
    # A false alarm here only keeps the history, so the number of columns is not corrected for.
    return all(abs(score.sum()) <= critical_z() * np.linalg.norm(score) for score in scores)


def _numbered(keys: np.ndarray) -> Indices:
    return np.unique(keys, return_inverse=True)[1]


def _means(values: Floats, group: Indices) -> Floats:
    return np.asarray((np.bincount(group, values) / np.bincount(group))[group])


def _centred(values: Floats, group: Indices) -> Floats:
    """Take each group's mean off. What is left is 0 where it is only rounding."""
    left = values - _means(values, group)
    return np.where(np.abs(left) > 1e-9 * np.abs(values).max(), left, 0)
