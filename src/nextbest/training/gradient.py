"""Learners that improve by small updates. The logged and the live loop call the same ones."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar, NamedTuple, Self

from jaxtyping import Array, Float, PRNGKeyArray
from pydantic import Field, PositiveInt

from nextbest.networks.optimiser import Adam
from nextbest.networks.own import OwnModule
from nextbest.training.dataset import Dataset
from nextbest.training.learner import Fitted, Learner
from nextbest.training.problem import Problem
from nextbest.training.transitions import Rows, Transitions

State = Any  # a pytree of arrays: everything that the next update needs


class Stats(NamedTuple):
    loss: Float[Array, ""]
    value: Float[Array, ""]  # of the batch's own actions, on average
    priority: Float[Array, "row"]  # how much is left to learn from each row


class GradientLearner(Learner, Adam, ABC):
    """Batches come as `Problem.scaled` gives them. The settings are a static argument of jit."""

    records_start = True
    on_policy: ClassVar[bool] = False  # whether, live, it learns only from its own latest episodes

    hidden: tuple[PositiveInt, ...] = (64, 64)
    module: OwnModule | None = None  # a user's own network, in place of the hidden layers
    batch_size: int = Field(128, ge=1)
    updates: int | None = Field(None, ge=1)  # without it, training stops when it has converged
    loss_slack: ClassVar[float] = 0.0  # a fall in the loss that is no reason to train on
    decay: float = Field(0.25, ge=0, le=1)  # the last share of a run, where the rate falls to 0
    n_step: int = Field(1, ge=1)

    @property
    def lag(self) -> int:
        """About how many updates a reward needs to reach the values one step before it."""
        return 100

    def likely_stage_learner(self, data: Dataset) -> Learner | None:
        """While jax2onnx exports a user's module, it replaces JAX's functions for every thread."""
        return None if self.module else self

    def suited_to(self, problem: Problem) -> Self:
        """These settings, with those that depend on the problem filled in."""
        return self

    def suited_to_log(self, transitions: int) -> Self:
        """These settings, with those that depend on the size of a log filled in."""
        return self

    @abstractmethod
    def init(self, problem: Problem, key: PRNGKeyArray) -> State: ...

    @abstractmethod
    def update(
        self, state: State, batch: Transitions, rate_factor: Float[Array, ""], key: PRNGKeyArray
    ) -> tuple[State, Stats]:
        """One step, at `rate_factor` times the learning rate. The stats are from before it."""

    @abstractmethod
    def act(
        self, state: State, observed: Rows, available: Rows, noise: Rows, key: PRNGKeyArray
    ) -> Rows:
        """An action for each encoded row. `noise` runs from 0, the best guess, to 1."""

    @abstractmethod
    def export(self, state: State, problem: Problem) -> Fitted: ...
