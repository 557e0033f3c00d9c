"""The compiled parts of training on a log."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, UInt

from nextbest.maths import sum_tree
from nextbest.maths.sum_tree import Tree
from nextbest.training.gradient import GradientLearner, State, Stats
from nextbest.training.priorities import Prioritised
from nextbest.training.problem import Problem
from nextbest.training.transitions import Block, Rows, Transitions

SCORED_ROWS = 1024  # at a time; a block is padded to a multiple of this


class Schedule(NamedTuple):
    """What each update of a round needs. Random numbers drawn here cost nothing to compile."""

    picks: Rows  # [update, row]; priorities overrule them
    rate_factor: Rows  # the share of the learning rate
    annealed: Rows  # how far the weights of priorities have come, from 0 to 1
    key: UInt[Rows, "update 2"]


def schedule_round(
    learner: GradientLearner, rows: range, updates: range, total: float, earliest: int, seed: int
) -> Schedule:
    """A function of the seed and the place in the run, so that a resumed run repeats it."""
    random = np.random.default_rng([seed, updates.start])
    passes, rest = divmod(len(updates) * learner.batch_size, len(rows))
    # Without replacement, which halves the noise on a small log.
    whole = random.permuted(np.arange(passes * len(rows)).reshape(-1, len(rows)), axis=1)
    picks = rows.start + np.append(whole % len(rows), random.choice(len(rows), rest, replace=False))
    done = np.array(updates)
    return Schedule(
        picks.reshape(len(updates), -1).astype(np.int32),
        np.minimum(1, (1 - done / total) / max(learner.decay, 1e-9)).astype(np.float32),
        np.minimum(1, done / earliest).astype(np.float32),
        random.integers(2**32, size=(len(updates), 2), dtype=np.uint32),
    )


def first_state(learner: GradientLearner, problem: Problem, seed: int) -> State:
    """This runs once, so optimising it would take far longer than it saves."""
    init = jax.jit(
        lambda seed: learner.init(problem, jax.random.key(seed)),
        compiler_options={"xla_backend_optimization_level": 0},
    )
    return init(seed)


@partial(jax.jit, static_argnames="learner")
def run_round(
    learner: GradientLearner, state: State, tree: Tree | None, block: Block, schedule: Schedule
) -> tuple[State, Tree | None, Float[Array, ""]]:
    """The plan's updates, and their mean loss. With a tree, rows are drawn by priority."""

    def step(carry: tuple[State, Tree | None], now: Schedule) -> tuple[Any, Float[Array, ""]]:
        (state, tree), key = carry, jax.random.wrap_key_data(now.key, impl="threefry2x32")
        if tree is None:
            state, stats = learner.update(state, block.take(now.picks), now.rate_factor, key)
            return (state, None), stats.loss
        assert isinstance(learner, Prioritised)
        drawing, key = jax.random.split(key)
        picks, weight = learner.sample_rows(tree, learner.batch_size, now.annealed, drawing)
        batch = block.take(picks)
        batch = batch._replace(weight=batch.weight * weight)
        state, stats = learner.update(state, batch, now.rate_factor, key)
        return (state, learner.reprioritised(tree, picks, stats.priority)), stats.loss

    (state, tree), losses = jax.lax.scan(step, (state, tree), schedule)
    return state, tree, losses.mean()


def _stats(learner: GradientLearner, state: State, batch: Transitions) -> Stats:
    """The compiler drops the unused step."""
    return learner.update(state, batch, jnp.zeros(()), jax.random.key(0))[1]


@partial(jax.jit, static_argnames="learner")
def measure(learner: GradientLearner, state: State, batch: Transitions) -> tuple[Array, Array]:
    """The mean value and the loss."""
    stats = _stats(learner, state, batch)
    return stats.value, stats.loss


@partial(jax.jit, static_argnames="learner")
def plant(learner: GradientLearner, state: State, block: Block, start: int, stop: int) -> Tree:
    """The priorities that a range of the block's rows have now. Other rows are never drawn."""
    assert isinstance(learner, Prioritised)
    rows = jnp.arange(block.size)
    priority = jax.lax.map(
        lambda picks: _stats(learner, state, block.take(picks)).priority,
        rows.reshape(-1, SCORED_ROWS),
    )
    masses = jnp.where((start <= rows) & (rows < stop), learner.mass(priority.ravel()), 0)
    return sum_tree.build(masses)
