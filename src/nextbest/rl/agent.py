"""What learns in an environment. The live loop does the rest: episodes, checkpoints, export."""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from nextbest.arrays import Flags
from nextbest.learners.learner import Fitted
from nextbest.learners.problem import Problem
from nextbest.policy.run_folder import Arrays


class Step(NamedTuple):
    """One decision and what followed. States are encoded, and the reward is in the user's units."""

    state: NDArray[np.float32]
    available: Flags | None
    action: Any  # an index, or an array of amounts between -1 and 1
    reward: float
    next_state: NDArray[np.float32]
    next_available: Flags | None
    terminal: bool  # a true ending
    last: bool  # a true ending or a cut-off


class Agent(Protocol):
    """Sees every step of the run in order, the random ones of the warm-up included."""

    def act(self, state: NDArray[np.float32], available: Flags | None, noise: float) -> Any:
        """`noise` follows the exploration schedule, from 1 down to 0, the best guess."""

    def observe(self, step: Step) -> None: ...

    def export(self) -> Fitted:
        """The policy as it is now. This changes nothing."""

    def figures(self) -> dict[str, float]:
        """For metrics.jsonl."""

    def snapshot(self) -> Arrays:
        """All that `restore` needs to go on exactly, random state too. Shapes may vary."""

    def restore(self, arrays: Arrays) -> None: ...


class LiveLearner(ABC):
    """A learner that brings its own agent. Gradient learners need none."""

    @abstractmethod
    def agent(self, problem: Problem, seed: int) -> Agent: ...
