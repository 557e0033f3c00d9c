"""Replay: a ring of steps on the device, and the compiled burst that learns from it."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int, PRNGKeyArray
from numpy.typing import NDArray

from nextbest.learners.problem import Rows, Transitions
from nextbest.models.returns import n_step, scaled_reward
from nextbest.rl.agent import Step
from nextbest.rl.gradient import GradientLearner, Schedule, State, run_updates
from nextbest.rl.priorities import Prioritised, Tree, with_masses

REWARD, TERMINAL, LAST = range(3)


class Layout(NamedTuple):
    """A row holds the reward, the two endings, the action, and then both states and masks."""

    slots: int
    choices: int
    amounts: int

    @property
    def start(self) -> int:
        return 3 + (self.amounts or 1)

    @property
    def width(self) -> int:
        return self.start + 2 * (self.slots + self.choices)

    def write(self, row: NDArray[np.float32], step: Step) -> None:
        start, slots = self.start, self.slots
        middle = start + slots + self.choices
        row[:3], row[3:start] = (step.reward, step.terminal, step.last), step.action
        row[start : start + slots], row[middle : middle + slots] = step.state, step.next_state
        if self.choices:
            row[start + slots : middle], row[middle + slots :] = step.available, step.next_available

    def transitions(self, first: Rows, final: Rows, reward: Rows, discount: Rows) -> Transitions:
        """From the state of each `first` row to the next state of each `final` one."""
        start, slots = self.start, self.slots
        middle = start + slots + self.choices
        return Transitions(
            state=first[:, start : start + slots],
            action=first[:, 3:start] if self.amounts else first[:, 3].astype(np.int32),
            reward=reward,
            discount=discount,
            next_state=final[:, middle : middle + slots],
            available=first[:, start + slots : middle] > 0 if self.choices else None,
            next_available=final[:, middle + slots :] > 0 if self.choices else None,
        )


class Replay(NamedTuple):
    rows: Float[Array, "row column"]
    stored: Int[Array, ""]  # steps, ever
    tree: Tree | None = None  # with priorities
    peak: Float[Array, ""] | None = None  # the largest mass so far, which new rows get


def store(replay: Replay, fresh: Float[Array, "step column"]) -> Replay:
    places = (replay.stored + jnp.arange(len(fresh))) % len(replay.rows)
    tree = replay.tree
    if tree is not None and replay.peak is not None:
        tree = with_masses(tree, places, jnp.full(len(fresh), replay.peak))
    return Replay(replay.rows.at[places].set(fresh), replay.stored + len(fresh), tree, replay.peak)


def follow(
    replay: Replay, picks: Int[Array, "pick"], gamma: float, steps: int
) -> tuple[Rows, Rows, Rows]:
    """For each pick: the summed reward, the discount, and the last of up to `steps` rows.

    The sum stops at an ending, at a cut-off, and at the newest row.
    """
    size = len(replay.rows)
    places = (picks[:, None] + jnp.arange(steps)) % size
    stops = (replay.rows[places, LAST] > 0) | (places == (replay.stored - 1) % size)
    rewards, terminal = replay.rows[places, REWARD], replay.rows[places, TERMINAL] > 0
    reward, discount, last = n_step(rewards, terminal, stops, gamma)
    return reward, discount, (picks + last) % size


class BurstPlan(NamedTuple):
    """All that a compiled burst depends on."""

    learner: GradientLearner
    layout: Layout
    gamma: float
    updates: int


class Moment(NamedTuple):
    """What changes from one burst to the next."""

    rate_factor: ArrayLike
    progress: ArrayLike
    offset: ArrayLike
    scale: ArrayLike


def burst(
    plan: BurstPlan, state: State, replay: Replay, moment: Moment, key: PRNGKeyArray
) -> tuple[State, Replay, Float[Array, "2"]]:
    """Several updates, and their mean loss and value."""
    learner, layout, gamma, updates = plan
    draws, noise = jax.random.split(key)
    filled = jnp.minimum(replay.stored, len(replay.rows))
    shares = jax.random.uniform(draws, (updates, learner.batch_size))

    def take(picks: Rows) -> Transitions:
        reward, discount, final = follow(replay, picks, gamma, learner.n_step)
        reward = scaled_reward(reward, discount, moment.offset, moment.scale)
        return layout.transitions(replay.rows[picks], replay.rows[final], reward, discount)

    schedule = Schedule(
        picks=jnp.minimum((shares * filled).astype(jnp.int32), filled - 1),
        rate_factor=jnp.full(updates, moment.rate_factor),
        annealed=jnp.full(updates, moment.progress),
        key=jax.random.split(noise, updates),
    )
    state, tree, stats = run_updates(learner, state, replay.tree, take, schedule)
    if replay.peak is not None:
        assert isinstance(learner, Prioritised)
        peak = jnp.maximum(replay.peak, learner.mass(stats.priority).max())
        replay = replay._replace(tree=tree, peak=peak)
    return state, replay, jnp.stack([stats.loss, stats.value], axis=1).mean(axis=0)
