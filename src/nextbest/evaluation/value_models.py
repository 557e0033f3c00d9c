"""The nuisance models of a target policy: its values Q(s, a), and its state ratios w(s)."""

from dataclasses import dataclass

import numpy as np

from nextbest import memory
from nextbest.arrays import Floats, Indices, Matrix
from nextbest.evaluation.ratios.model import TargetActions
from nextbest.maths.returns import returns_to_go
from nextbest.models.boosting import LEAST_GAIN, BoostedTrees
from nextbest.models.decisions import Decisions, carried

FITTED_OPTIONS = 2  # the same, for targets
ROUNDS_A_SWEEP = 4  # between updates of the targets
MOST_SUMMARISED = 8  # columns; the first describe an action best
MARKOV_GAIN = 0.5  # of a split, as a chi-squared statistic

LEVEL_PRIOR = 10  # episodes; a step with fewer takes its rate of endings from the log
MEMORY_ROWS, MEMORY_MARKS = 3000, 4  # a rough figure is enough
# Where rows tell little of the last action, the next weight still keeps this much of its ratio.
# It keeps all of it as the share of the action's variance that they tell rises across TOLD.
LEAST_MEMORY, TOLD = 0.4, (0.4, 0.7)


@dataclass(frozen=True)
class ValueModel:
    """Q(s, a): what the policy earns after this action, up to where the log stops."""

    by_step: Floats
    scale: float
    trees: BoostedTrees
    bounds: tuple[float, float]

    def __call__(self, seen: Decisions, row: Indices, actions: Matrix) -> Floats:
        size = memory.BATCH // (seen.state.shape[1] + actions.shape[1])
        lifts = [
            self.trees(np.hstack([actions[at : at + size], seen.state[row[at : at + size]]]))
            for at in range(0, len(row) + 1, size)
        ]
        usual = self.by_step.take(seen.step[row], mode="clip")
        return np.clip(usual + self.scale * np.concatenate(lifts), *self.bounds)


@dataclass(frozen=True)
class StateRatioModel:
    """w(s): how much more often the policy reaches a state than the behaviour policy did."""

    by_step: Floats
    trees: BoostedTrees

    def __call__(self, seen: Decisions, policy_summary: Matrix) -> Floats:
        weights, later = np.ones(len(seen)), ~seen.first
        level = self.by_step.take(seen.step[later], mode="clip")
        weights[later] = np.exp(level + self.trees(_with_summary(seen, policy_summary)))
        return weights


def fit_nuisances(
    task: tuple[Decisions, TargetActions], gamma: float, categorical: tuple[int, ...]
) -> tuple[ValueModel, StateRatioModel]:
    seen, policy = task
    values, value = fit_values(
        seen, policy.thinned(FITTED_OPTIONS, seen.uniforms), gamma, categorical
    )
    return values, fit_state_ratios(seen, policy.ratio, policy_summary(policy, value), gamma)


def fit_outcome(
    task: tuple[Decisions, TargetActions], gamma: float, categorical: tuple[int, ...]
) -> ValueModel:
    seen, policy = task
    return fit_values(seen, policy.thinned(FITTED_OPTIONS, seen.uniforms), gamma, categorical)[0]


def return_bounds(lowest: float, highest: float, steps: int, gamma: float) -> tuple[float, float]:
    """What an episode of up to this many steps can return, given the range of one reward."""
    horizon = float(np.sum(gamma ** np.arange(steps)))
    return min(lowest, lowest * horizon), max(highest, highest * horizon)


def fit_values(
    seen: Decisions, policy: TargetActions, gamma: float, categorical: tuple[int, ...]
) -> tuple[ValueModel, Floats]:
    """Fitted Q evaluation inside one boosting run, and V of every row that follows another.

    The first targets are the logged returns. Later ones are Retrace's (Munos and others, 2016),
    which follow the log for as long as the policy would have. So values travel down long
    episodes in a few sweeps.
    """
    codes = [*categorical, *(policy.taken.shape[1] + column for column in seen.categorical)]
    trees = BoostedTrees.start(
        np.hstack([policy.taken, seen.state]),
        codes,
        min_gain_to_split=_least_gain(seen, LEAST_GAIN),
    )
    bounds = return_bounds(seen.reward.min(), seen.reward.max(), seen.step.max() + 1, gamma)
    discount, weight = np.where(seen.last, 0.0, gamma), seen.relative_weight + 1e-12

    def step_means(values: Floats) -> Floats:
        return np.bincount(seen.step, weight * values) / np.bincount(seen.step, weight)

    trace = discount * np.minimum(np.roll(policy.ratio, -1), 1)
    returns = returns_to_go(seen.reward, discount)
    by_step = step_means(returns)
    missed = returns - by_step[seen.step]
    scale = float(np.std(missed)) or 1.0

    later = ~seen.first[policy.row]
    options = np.hstack([policy.options[later], seen.state[policy.row[later]]])
    lifts, value = np.zeros(len(policy.row)), np.zeros(len(seen))
    # No first split shows an effect that hangs on both state and action. Only the policy's own
    # actions count, and among those the state alone shows it, so they go on when the rest stall.
    focuses = np.ones(len(seen)), 1.0 * (policy.ratio > 0)
    for sweep in range(_sweeps(seen, gamma)):
        since, wanted = trees.rounds, trees.fitted + missed / scale
        noise = (np.average((missed / scale) ** 2, weights=weight) + 1e-4) / weight
        for _ in range(ROUNDS_A_SWEEP):
            missing = trees.fitted - wanted
            if not any(trees.grow(own * missing / noise, own / noise) for own in focuses):
                break
        if sweep and trees.rounds == since:
            break
        lifts[later] += trees(options, since)
        value, taken = scale * policy.expected(lifts), scale * trees.fitted
        # Each step's mean is solved for exactly, and the trees learn the rest.
        rest = seen.reward + discount * np.roll(value, -1) - taken
        by_step = returns_to_go(step_means(rest), step_means(discount))
        value = np.clip(value + by_step[seen.step], *bounds)
        errors = seen.reward + discount * np.roll(value, -1) - taken - by_step[seen.step]
        missed = returns_to_go(errors, trace)
    return ValueModel(by_step, scale, trees.finish(), bounds), value


def fit_state_ratios(
    seen: Decisions, ratio: Floats, policy_summary: Matrix, gamma: float
) -> StateRatioModel:
    """Poisson regression of the weight that arrives in each state, with traces run forwards."""
    later = ~seen.first
    rows = _with_summary(seen, policy_summary)
    trees = BoostedTrees.start(
        rows,
        seen.categorical,
        max_delta_step=1.5,
        lambda_l2=5,
        min_gain_to_split=_least_gain(seen, 15),
    )
    if not later.any() or (noise := float(np.mean((np.roll(ratio, 1)[later] - 1) ** 2))) < 1e-9:
        return StateRatioModel(np.zeros(1), trees.finish())
    shape, by_step = np.ones(len(seen)), _levels(seen, np.ones(len(seen)), ratio, noise)
    for _ in range(_sweeps(seen, gamma)):
        since, weights = trees.rounds, np.exp(by_step[seen.step]) * shape
        # Ratios average 1. Left alone, their chance excess would compound from step to step.
        held, passed = (np.bincount(seen.step, w) + noise for w in (weights, weights * ratio))
        before = np.roll(ratio * (held / passed)[seen.step], 1) * later
        trace = np.minimum(before, 1)
        arriving = carried(seen.first + (before - trace) * np.roll(weights, 1), trace)[later]
        # Large weights are noisy in proportion to their square, and must not pass for signal.
        spread = np.maximum(weights[later], 1)
        spread *= max(noise, np.mean((arriving - weights[later]) ** 2 / spread**2))
        for _ in range(ROUNDS_A_SWEEP):
            fitted = np.exp(by_step[seen.step[later]] + trees.fitted)
            if not trees.grow((fitted - arriving) / spread, fitted / spread):
                break
        if trees.rounds == since:
            break
        shape[later] = np.exp(trees.fitted)
        by_step = _levels(seen, shape, np.exp(by_step[seen.step]) * shape * ratio, noise)
    return StateRatioModel(by_step, trees.finish())


def _levels(seen: Decisions, shape: Floats, flow: Floats, noise: float) -> Floats:
    """Each step's log factor on `shape`, so that weight is lost only where episodes end."""
    counts, prior = np.bincount(seen.step), LEVEL_PRIOR * (1 + noise)
    usual = np.bincount(seen.step, ~seen.last) / counts
    going, total = (np.bincount(seen.step, x) for x in (flow * ~seen.last, flow))
    kept = ((going + prior * usual) / (total + prior))[:-1] / usual[:-1]
    levels = np.cumsum(np.log(kept)) - np.log(np.bincount(seen.step, shape) / counts)[1:]
    return np.append(0, levels)


def ratio_memory(seen: Decisions, marks: Matrix, columns: int) -> float:
    """How much of a decision's ratio the next decision's weight keeps as it is, up to all of it.

    A ratio averages out only as far as the next row forgets the action. Where the row tells what
    was done, as a list of funders who refused does, the true weight holds the ratio in full, and
    trees are too coarse to learn that. So this follows how well the row's own `columns` tell it.
    """
    later = np.flatnonzero(~seen.first)
    later = later[:: len(later) // MEMORY_ROWS + 1]
    done = marks[later - 1, :MEMORY_MARKS]
    done = done[:, np.ptp(done, axis=0) > 0] if len(later) else done
    if not done.size:
        return 1.0
    done = ((done - done.mean(axis=0)) / done.std(axis=0)).squeeze()
    own = seen.state[later, :columns]
    trees = BoostedTrees.start(own, seen.categorical, done.size // len(later), learning_rate=0.5)
    for _ in range(10):
        trees.grow(trees.fitted - done, np.ones(done.shape))
    explained = 1 - np.mean((trees.fitted - done) ** 2)
    return float(np.interp(explained, TOLD, (LEAST_MEMORY, 1)))


def policy_summary(policy: TargetActions, value: Floats) -> Matrix:
    """An error in the weights does harm only where it lines up with an error in the values.

    So their model also sees each state's value, and the mean of what the policy would do there.
    """
    means = [policy.expected(column) for column in policy.options.T[:MOST_SUMMARISED]]
    return np.column_stack([value, *means]).astype(np.float32)


def _with_summary(seen: Decisions, policy_summary: Matrix) -> Matrix:
    return np.hstack([seen.state[~seen.first], policy_summary[~seen.first]])


def _least_gain(seen: Decisions, usual: float) -> float:
    """A few states leave little noise to fit, and a model that is cautious there stays biased."""
    return MARKOV_GAIN if seen.markov else usual


def _sweeps(seen: Decisions, gamma: float) -> int:
    """More for a large sample, and for long episodes, since a sweep reaches about one step."""
    horizon = min(2 * seen.step.mean(), 1 / (1 - gamma + 1e-9))
    return int(np.clip(np.sqrt(len(seen)) / 10, 7, 16) + min(horizon, 60))
