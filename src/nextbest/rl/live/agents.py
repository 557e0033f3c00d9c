"""How a gradient learner acts live, and what it learns from.

`ReplayAgent` learns from a replay buffer, in compiled bursts of updates. `EpisodeAgent` learns once
from each batch of whole episodes, as REINFORCE must.

A call into JAX costs more than a small network does. So the state is kept as a flat list, which
is quick to pass, and all else that a decision needs travels in one array.
"""

import math
from abc import ABC, abstractmethod
from dataclasses import replace
from functools import lru_cache
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray
from numpy.typing import NDArray

from nextbest.arrays import Flags
from nextbest.data.actions.amounts import Amounts
from nextbest.errors import InputError, TrainingError
from nextbest.learners.learner import Fitted
from nextbest.learners.problem import Problem, Transitions
from nextbest.models.returns import n_step_from, scaled_reward
from nextbest.policy.run_folder import Arrays
from nextbest.progress import note
from nextbest.rl.agent import Step
from nextbest.rl.gradient import GradientLearner, State, first_state, named, restored
from nextbest.rl.live.config import LiveConfig
from nextbest.rl.live.replay import (
    LAST,
    REWARD,
    TERMINAL,
    BurstPlan,
    Layout,
    Moment,
    Replay,
    burst,
    store,
)
from nextbest.rl.live.scales import RewardScale, reward_scale
from nextbest.rl.priorities import Prioritised, sum_tree

RUNAWAY = 1e6  # scaled values are near 1
SURPRISE = 4.0  # a return this many times the largest expected calls for a new scale
LEARNING = 1 << 31  # sets the keys of updates apart from those of decisions


def key_of(words: Array) -> PRNGKeyArray:
    """The seed and the step are the key, so there is no random state to keep.

    On a CPU the default generator compiles to loops, which treble the cost of a decision.
    """
    key: PRNGKeyArray = jax.random.wrap_key_data(words, impl="philox4x32")
    return key


@lru_cache(maxsize=16)
def _compiled_act(learner: GradientLearner, layout: Layout, structure: Any) -> Any:
    def act(leaves: list[Array], packet: Array) -> Array:
        numbers = jax.lax.bitcast_convert_type(packet[None, 2:], jnp.float32)
        observed, mask = numbers[:, 1 : 1 + layout.slots], numbers[:, 1 + layout.slots :] > 0
        state, available = jax.tree.unflatten(structure, leaves), mask if layout.choices else None
        action: Array = learner.act(state, observed, available, numbers[0, 0], key_of(packet[:2]))
        return action[0]

    return jax.jit(act)


class GradientAgent(ABC):
    def __init__(self, learner: GradientLearner, problem: Problem, config: LiveConfig) -> None:
        self._asked, self.config, self.steps = learner, config, 0
        count, amounts = problem.action_count, isinstance(problem.actions, Amounts)
        self.layout = Layout(problem.encoder.width, 0 if amounts else count, count * amounts)
        self._packet = np.full(3 + self.layout.slots + self.layout.choices, config.seed, np.uint32)
        self._earned = 0.0  # lately, in this episode: about as large as its returns
        self._hold = config.exploration.hold
        self._numbers = self._packet[2:].view(np.float32)
        self._begin(problem)

    def _begin(self, problem: Problem) -> None:
        self.problem, self.learner = problem, self._asked.suited_to(problem)
        state = first_state(self.learner, problem, self.config.seed)
        self.leaves, self.structure = jax.tree.flatten(state)
        self._act = _compiled_act(self.learner, self.layout, self.structure)
        self.latest: Any = np.zeros(2, np.float32)  # the loss and the value

    @abstractmethod
    def remember(self, step: Step) -> None:
        """Keep the step, and learn if it is time."""

    @abstractmethod
    def remembered(self) -> NDArray[np.float32]:
        """The rows of the steps that are kept, oldest first."""

    @abstractmethod
    def memory(self) -> Arrays: ...

    @abstractmethod
    def recall(self, arrays: Arrays) -> None: ...

    @property
    def state(self) -> State:
        return jax.tree.unflatten(self.structure, self.leaves)

    @property
    def rate_factor(self) -> float:
        return min(1, (1 - (self.steps - 1) / self.config.steps) / max(self.learner.decay, 1e-9))

    @property
    def words(self) -> NDArray[np.uint32]:
        """The key for learning at this step."""
        return np.array([self.config.seed, LEARNING + self.steps], np.uint32)

    def act(self, state: NDArray[np.float32], available: Flags | None, noise: float) -> Any:
        numbers, after = self._numbers, 1 + len(state)
        self._packet[1], numbers[0], numbers[1:after] = self.steps // self._hold, noise, state
        if available is not None:
            numbers[after:] = available
            return int(np.asarray(self._act(self.leaves, self._packet)))
        amounts = np.array(self._act(self.leaves, self._packet))
        if math.isnan(amounts.sum()):
            raise self._diverged()
        return amounts

    def observe(self, step: Step) -> None:
        self.steps += 1
        self._earned = step.reward + self.config.gamma * self._earned
        expected = max(-self.problem.lowest, self.problem.highest)
        if abs(self._earned) > SURPRISE * expected and self.steps > self.config.live.warmup:
            if expected:
                note(f"Returns are far larger by step {self.steps:,}; relearning at their scale.")
            self._rescale(step)
        if step.last:
            self._earned = 0.0
        self.remember(step)

    def _rescale(self, step: Step) -> None:
        """What was learned in the old scale is small beside the new, so it can go."""
        newest = [step.reward, step.terminal, step.last]
        flow = np.vstack([self.remembered()[:, [REWARD, TERMINAL, LAST]], newest])
        scale = reward_scale(flow[:, 0], flow[:, 1] > 0, flow[:, 2] > 0, self.config.gamma)
        self._earned = 0.0
        self._begin(replace(self.problem, **scale._asdict()))

    def figures(self) -> dict[str, float]:
        loss, value = np.asarray(self.latest).tolist()
        if not (abs(value) < RUNAWAY and math.isfinite(loss)):
            raise self._diverged()
        return {"loss": loss, "value": self.problem.offset + self.problem.scale * value}

    def _diverged(self) -> TrainingError:
        return TrainingError(
            f"Training diverged by step {self.steps:,}; the last good checkpoint is kept. "
            "Lower learning_rate or --gamma, and run again with --overwrite."
        )

    def _sound(self) -> State:
        """A copy of the state, since the next update writes over it."""
        self.figures()
        state = jax.tree.map(np.array, self.state)
        if not all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(state)):
            raise self._diverged()
        return state

    def export(self) -> Fitted:
        return self.learner.export(self._sound(), self.problem)

    def snapshot(self) -> Arrays:
        scale = [getattr(self.problem, name) for name in RewardScale._fields]
        arrays = {"steps": np.array(self.steps), "scale": np.array(scale)}
        arrays |= {"latest": np.array(self.latest), "earned": np.array(self._earned)}
        return arrays | named(self._sound()) | self.memory()

    def restore(self, arrays: Arrays) -> None:
        scale = RewardScale(*arrays["scale"].tolist())._asdict()
        if any(getattr(self.problem, name) != value for name, value in scale.items()):
            self._begin(replace(self.problem, **scale))
        self.leaves = [jnp.array(leaf) for leaf in jax.tree.leaves(restored(arrays, self.state))]
        self.steps, self.latest = int(arrays["steps"]), arrays["latest"]
        self._earned = float(arrays["earned"])
        self.recall(arrays)


USUAL_STEPS, USUAL_CELLS = 1_000_000, 32_000_000  # 128 MB, of which a checkpoint takes a copy
MOST_INDEXED = 2**31  # cells; JAX indexes arrays with 32 bits

_store = jax.jit(store, donate_argnums=0)
_build = jax.jit(sum_tree)


@lru_cache(maxsize=16)
def _compiled_burst(plan: BurstPlan, structure: Any) -> Any:
    def learn(
        leaves: list[Array], replay: Replay, fresh: Array, moment: Array, words: Array
    ) -> Any:
        state, replay = jax.tree.unflatten(structure, leaves), store(replay, fresh)
        state, replay, latest = burst(plan, state, replay, Moment(*moment), key_of(words))
        return jax.tree.leaves(state), replay, latest

    return jax.jit(learn, donate_argnums=(0, 1))


class ReplayAgent(GradientAgent):
    replay: Replay
    _fresh: NDArray[np.float32]  # rows that the next burst will store
    _waiting: int  # how many of them are filled

    def __init__(self, learner: GradientLearner, problem: Problem, config: LiveConfig) -> None:
        live = config.live
        self._every = max(live.train_every, math.ceil(1 / live.updates_per_step))
        self._updates = round(self._every * live.updates_per_step)
        super().__init__(learner, problem, config)
        width = self.layout.width
        wanted = live.replay or min(USUAL_STEPS, USUAL_CELLS // width)
        self._size = max(self._every, min(wanted, config.steps))
        if self._size * width > MOST_INDEXED:
            raise InputError(
                f"[live] replay = {wanted}: here the limit is {MOST_INDEXED // width:,}."
            )
        nothing = np.zeros((0, width), np.float32)
        self.recall({"rows": nothing, "fresh": nothing, "masses": np.zeros(0), "peak": np.ones(())})

    def _begin(self, problem: Problem) -> None:
        super()._begin(problem)
        plan = BurstPlan(self.learner, self.layout, problem.gamma, self._updates)
        self._learn = _compiled_burst(plan, self.structure)

    def remember(self, step: Step) -> None:
        self.layout.write(self._fresh[self._waiting], step)
        self._waiting += 1
        if self._waiting < self._every:
            return
        # JAX may still be reading this array when the next step comes.
        fresh, self._fresh, self._waiting = self._fresh, np.empty_like(self._fresh), 0
        if self.steps < self.config.live.warmup:
            self.replay = _store(self.replay, fresh)
            return
        progress = self.steps / self.config.steps
        moment = Moment(self.rate_factor, progress, self.problem.offset, self.problem.scale)
        self.leaves, self.replay, self.latest = self._learn(
            self.leaves, self.replay, fresh, np.array(moment, np.float32), self.words
        )

    def remembered(self) -> NDArray[np.float32]:
        held = self.memory()
        in_order = np.roll(held["rows"], -int(self.replay.stored) % self._size, axis=0)
        wrapped = int(self.replay.stored) > self._size
        return np.vstack([in_order if wrapped else held["rows"], held["fresh"]])

    def memory(self) -> Arrays:
        rows, count, tree, peak = self.replay
        filled = min(int(count), self._size)
        arrays = {"rows": np.asarray(rows)[:filled].copy(), "fresh": self._fresh[: self._waiting]}
        if tree is not None:
            masses = np.asarray(tree)[len(tree) // 2 :][:filled].copy()
            arrays |= {"masses": masses, "peak": np.array(peak)}
        return arrays

    def recall(self, arrays: Arrays) -> None:
        """The ring may have grown since, if the run was given more steps."""

        def padded(rows: NDArray[Any], length: int) -> NDArray[np.float32]:
            room = np.zeros((length, *rows.shape[1:]), np.float32)
            room[: len(rows)] = rows
            return room

        self._fresh, self._waiting = padded(arrays["fresh"], self._every), len(arrays["fresh"])
        count = np.int32(self.steps - self._waiting)
        replay = Replay(*jax.device_put((padded(arrays["rows"], self._size), count)))
        if isinstance(self.learner, Prioritised) and self.learner.priorities:
            tree = _build(padded(arrays["masses"], self._size))
            replay = replay._replace(tree=tree, peak=jnp.array(arrays["peak"], jnp.float32))
        self.replay = replay


FEWEST_ROWS = 1024  # batches are padded to this times a power of two, so that few are compiled


@lru_cache(maxsize=16)
def _compiled_update(learner: GradientLearner, structure: Any) -> Any:
    def learn(leaves: list[Array], batch: Transitions, rate_factor: Array, words: Array) -> Any:
        state = jax.tree.unflatten(structure, leaves)
        state, stats = learner.update(state, batch, rate_factor, key_of(words))
        return jax.tree.leaves(state), jnp.stack([stats.loss, stats.value])

    return jax.jit(learn)


class EpisodeAgent(GradientAgent):
    def __init__(self, learner: GradientLearner, problem: Problem, config: LiveConfig) -> None:
        super().__init__(learner, problem, config)
        self._hold = 1
        self._rows: list[NDArray[np.float32]] = []

    def act(self, state: NDArray[np.float32], available: Flags | None, noise: float) -> Any:
        """Whatever the schedule says, since the gradient holds only for the policy's own draws."""
        return super().act(state, available, 1.0)

    def remember(self, step: Step) -> None:
        if self.steps <= self.config.live.warmup:
            return  # another policy took this step
        self._rows.append(row := np.empty(self.layout.width, np.float32))
        self.layout.write(row, step)
        if step.last and len(self._rows) >= self.config.live.train_every:
            learn = _compiled_update(self.learner, self.structure)
            batch, self._rows = self._batch(self.remembered()), []
            self.leaves, self.latest = learn(
                self.leaves, batch, np.float32(self.rate_factor), self.words
            )

    def _batch(self, rows: NDArray[np.float32]) -> Transitions:
        count, gamma, steps = len(rows), self.problem.gamma, self.learner.n_step
        flow = rows[:, REWARD].astype(float), rows[:, TERMINAL] > 0, rows[:, LAST] > 0
        reward, discount, final = n_step_from(np.arange(count), *flow, gamma, steps)
        reward = scaled_reward(reward, discount, self.problem.offset, self.problem.scale)
        batch = self.layout.transitions(rows, rows[final], reward, discount)
        places = np.arange(max(FEWEST_ROWS, 1 << (count - 1).bit_length()))
        padded: Transitions = jax.tree.map(
            lambda part: part[places % count], batch._replace(weight=None)
        )
        return padded._replace(weight=(places < count) * len(places) / count)

    def remembered(self) -> NDArray[np.float32]:
        return np.array(self._rows, np.float32).reshape(-1, self.layout.width)

    def memory(self) -> Arrays:
        return {"rows": self.remembered()}

    def recall(self, arrays: Arrays) -> None:
        self._rows = list(arrays["rows"])
