"""The compiled parts of training on a log."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from nextbest.maths import sum_tree
from nextbest.maths.sum_tree import Tree
from nextbest.training.gradient import GradientLearner, State, Stats
from nextbest.training.priorities import Prioritised
from nextbest.training.transitions import Block, Transitions
from nextbest.training.updates import Schedule, run_updates

SCORED_ROWS = 1024  # at a time; a block is padded to a multiple of this


def schedule_round(
    learner: GradientLearner, rows: range, updates: range, total: float, earliest: int, seed: int
) -> Schedule:
    """A function of the seed and the place in the run, so that a resumed run repeats it.

    Random numbers that NumPy draws cost nothing to compile.
    """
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


@partial(jax.jit, static_argnames="learner")
def run_round(
    learner: GradientLearner, state: State, tree: Tree | None, block: Block, schedule: Schedule
) -> tuple[State, Tree | None, Float[Array, ""]]:
    """The schedule's updates, and their mean loss."""
    keys = jax.random.wrap_key_data(schedule.key, impl="threefry2x32")
    state, tree, stats = run_updates(learner, state, tree, block.take, schedule._replace(key=keys))
    return state, tree, stats.loss.mean()


def _stats(learner: GradientLearner, state: State, batch: Transitions) -> Stats:
    """The compiler drops the unused step."""
    return learner.update(state, batch, jnp.zeros(()), jax.random.key(0))[1]


@partial(jax.jit, static_argnames="learner")
def measure(learner: GradientLearner, state: State, batch: Transitions) -> tuple[Array, Array]:
    """The mean value and the loss."""
    stats = _stats(learner, state, batch)
    return stats.value, stats.loss


@partial(jax.jit, static_argnames="learner")
def priority_tree(
    learner: GradientLearner, state: State, block: Block, start: int, stop: int
) -> Tree:
    """The priorities that a range of the block's rows have now. Other rows are never drawn."""
    assert isinstance(learner, Prioritised)
    rows = jnp.arange(block.size)
    priority = jax.lax.map(
        lambda picks: _stats(learner, state, block.take(picks)).priority,
        rows.reshape(-1, SCORED_ROWS),
    )
    masses = jnp.where((start <= rows) & (rows < stop), learner.mass(priority.ravel()), 0)
    return sum_tree.build(masses)
