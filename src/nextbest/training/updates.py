"""The one compiled scan of updates. A log's block and a live replay each give it their batches."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax

from nextbest.maths.sum_tree import Tree
from nextbest.training.gradient import GradientLearner, State, Stats
from nextbest.training.priorities import Prioritised
from nextbest.training.problem import Problem
from nextbest.training.transitions import Rows, Transitions


class Schedule(NamedTuple):
    """What each of a stretch of updates needs, along the first axis."""

    picks: Rows  # [update, row]; priorities overrule them
    rate_factor: Rows  # the share of the learning rate
    annealed: Rows  # how far the weights of priorities have come, from 0 to 1
    key: Rows


def run_updates(
    learner: GradientLearner,
    state: State,
    tree: Tree | None,
    take: Callable[[Rows], Transitions],
    schedule: Schedule,
) -> tuple[State, Tree | None, Stats]:
    """Each update's stats hold its largest priority. With a tree, rows are drawn by priority."""

    def step(carry: tuple[State, Tree | None], now: Schedule) -> tuple[Any, Stats]:
        state, tree = carry
        if tree is None:
            state, stats = learner.update(state, take(now.picks), now.rate_factor, now.key)
        else:
            assert isinstance(learner, Prioritised)
            sampling, key = jax.random.split(now.key)
            picks, weight = learner.sample_rows(tree, learner.batch_size, now.annealed, sampling)
            batch = take(picks)
            batch = batch._replace(weight=batch.weight * weight)
            state, stats = learner.update(state, batch, now.rate_factor, key)
            tree = learner.reprioritised(tree, picks, stats.priority)
        return (state, tree), stats._replace(priority=stats.priority.max())

    (state, tree), stats = jax.lax.scan(step, (state, tree), schedule)
    return state, tree, stats


def first_state(learner: GradientLearner, problem: Problem, seed: int) -> State:
    """This runs once, so optimising it would take far longer than it saves."""
    init = jax.jit(
        lambda seed: learner.init(problem, jax.random.key(seed)),
        compiler_options={"xla_backend_optimization_level": 0},
    )
    return init(seed)
