"""The agent that learns once from each batch of whole episodes, as REINFORCE must."""

from functools import lru_cache
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array
from numpy.typing import NDArray

from nextbest.arrays import Flags
from nextbest.live.config import LiveConfig
from nextbest.live.gradient_agent import GradientAgent, key_of
from nextbest.live.replay import LAST, REWARD, TERMINAL
from nextbest.maths.returns import n_step_from, scaled_reward
from nextbest.runs.checkpoints import Arrays
from nextbest.training.agent import Step
from nextbest.training.gradient import GradientLearner
from nextbest.training.problem import Problem
from nextbest.training.transitions import Transitions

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
