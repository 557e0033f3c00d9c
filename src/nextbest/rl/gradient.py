"""Learners that improve by gradient updates, and the one compiled scan that runs those updates.

A log's block and a live replay each give the scan their batches. A checkpoint holds the learner's
state, with each array named by its place in that state.
"""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable
from itertools import pairwise
from typing import Any, ClassVar, NamedTuple, Self

import jax
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray
from pydantic import Field, PositiveInt

from nextbest.learners.dataset import Dataset
from nextbest.learners.learner import Fitted, Learner
from nextbest.learners.problem import Problem, Rows, Transitions
from nextbest.policy.run_folder import Arrays
from nextbest.rl.layers import OwnModule
from nextbest.rl.optimiser import Adam
from nextbest.rl.priorities import Prioritised, Tree

State = Any  # a pytree of arrays: everything that the next update needs


class Stats(NamedTuple):
    loss: Float[Array, ""]
    value: Float[Array, ""]  # of the batch's own actions, on average
    priority: Float[Array, "row"]  # how much is left to learn from each row


class GradientLearner(Learner, Adam, ABC):
    """Batches come as `Problem.scaled` gives them. The settings are a static argument of jit.

    Attributes:
        hidden: The widths of the layers.
        module: Your own network, in place of those layers, as "module:name".
        batch_size: How many rows an update takes.
        updates: Exactly this many are made. By default, training stops once it has converged.
        decay: The last share of a run, in which the learning rate falls to 0.
        n_step: How many rewards a target sums.
    """

    records_start = True
    on_policy: ClassVar[bool] = False  # whether, live, it learns only from its own latest episodes

    hidden: tuple[PositiveInt, ...] = (64, 64)
    module: OwnModule | None = None
    batch_size: int = Field(128, ge=1)
    updates: int | None = Field(None, ge=1)
    loss_slack: ClassVar[float] = 0.0  # a fall in the loss that is no reason to train on
    decay: float = Field(0.25, ge=0, le=1)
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

    def suited_to_log(self, transitions: int, one_step: bool) -> Self:
        """These settings, with those that depend on the shape of a log filled in."""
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


# Checkpoints of version 1 held Adam's moments under names of their own.
OLD_MOMENTS = re.compile(r"(.*moments(?:\.actor|\.critics)?)\.(first|second|steps)")
OPTAX_NAMES = {"first": "mu", "second": "nu", "steps": "count"}


def named(state: State) -> Arrays:
    leaves = jax.tree.leaves_with_path(state)
    return {jax.tree_util.keystr(path): np.asarray(leaf) for path, leaf in leaves}


def restored(arrays: Arrays, like: State) -> State:
    """`like` is a fresh state, which gives the structure. Raises KeyError or ValueError."""
    fresh = named(like)
    if any(map(OLD_MOMENTS.fullmatch, arrays)):
        arrays = _from_version_1(arrays, fresh)
    for name, leaf in fresh.items():
        if arrays[name].shape != leaf.shape:
            raise ValueError(f"{name} has another shape")
    leaves = [arrays[name].astype(leaf.dtype) for name, leaf in fresh.items()]
    return jax.tree.unflatten(jax.tree.structure(like), leaves)


def _from_version_1(arrays: Arrays, fresh: Arrays) -> Arrays:
    def renamed(name: str) -> str:
        old = OLD_MOMENTS.fullmatch(name)
        return f"{old[1]}[1].{OPTAX_NAMES[old[2]]}" if old else name

    arrays = {renamed(name): array for name, array in arrays.items()}
    if not any(".networks.critic." in name for name in fresh):
        return arrays
    # The critic of `reinforce` had further outputs after its first, for the behaviour policy.
    weights = [name for name in fresh if ".networks." in name]
    kept = {name: tuple(map(slice, fresh[name].shape)) for name in weights}
    places = np.cumsum([0, *(arrays[name].size for name in weights)])
    among_moments = np.concatenate(
        [
            np.arange(start, stop).reshape(arrays[name].shape)[kept[name]].ravel()
            for name, (start, stop) in zip(weights, pairwise(places), strict=True)
        ]
    )
    moments = [name for name in fresh if name.endswith((".mu", ".nu"))]
    arrays |= {name: arrays[name][among_moments] for name in moments}
    return arrays | {name: arrays[name][kept[name]] for name in weights}
