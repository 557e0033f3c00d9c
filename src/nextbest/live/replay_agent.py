"""The agent that learns from replay, in compiled bursts of updates."""

import math
from functools import lru_cache
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array
from numpy.typing import NDArray

from nextbest.errors import InputError
from nextbest.live.config import LiveConfig
from nextbest.live.gradient_agent import GradientAgent, key_of
from nextbest.live.replay import BurstPlan, Moment, Replay, burst, store
from nextbest.maths import sum_tree
from nextbest.runs.checkpoints import Arrays
from nextbest.training.agent import Step
from nextbest.training.gradient import GradientLearner
from nextbest.training.priorities import Prioritised
from nextbest.training.problem import Problem

USUAL_STEPS, USUAL_CELLS = 1_000_000, 32_000_000  # 128 MB, of which a checkpoint takes a copy
MOST_INDEXED = 2**31  # cells; JAX indexes arrays with 32 bits

_store = jax.jit(store, donate_argnums=0)
_build = jax.jit(sum_tree.build)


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
