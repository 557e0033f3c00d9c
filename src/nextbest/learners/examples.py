"""A sample of a log, as the learners that are built on trees take it."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from nextbest.arrays import Floats, Indices, Matrix
from nextbest.features.graph import ROWS, Graph, Session
from nextbest.learners.states import distinct
from nextbest.maths.returns import returns_to_go
from nextbest.tables.layout import EPISODE, UNIT
from nextbest.training.dataset import Dataset, to_block
from nextbest.training.problem import Problem
from nextbest.training.transitions import Block

ToOnnx = Callable[[Graph, str], str]  # from the encoded state to a column for each action

MOST_GROUPS = 64  # trees tell this many actions apart, and take the rarest together
FEWEST_TO_HOLD = 150  # with fewer rows, none can be spared to say when to stop growing
FEWEST_UNITS = 25  # or episodes; folds of fewer would say too little about new ones
LONG = 12  # decisions between endings, from which errors in values compound


def has_long_chains(data: Dataset) -> bool:
    """Whether some decisions have many more after them, however little those count."""
    size = data.log.size
    return size.longest > 2 * LONG or size.transitions > LONG * size.terminal


def has_long_episodes(data: Dataset) -> bool:
    """Whether decisions often have many more after them, and the discount lets those matter."""
    size, gamma = data.log.size, data.problem.gamma
    if data.problem.one_step or gamma < 1 - 1 / LONG:
        return False
    endless = size.transitions > LONG * size.terminal
    return endless or (size.longest > 2 * LONG and size.transitions > LONG / 2 * size.terminal)


@dataclass(frozen=True, eq=False)
class Examples:
    """Rewards are scaled as `Problem` scales them. Arrays have a row for each transition."""

    block: Block
    problem: Problem
    seed: int
    rows: pl.DataFrame  # of the log, one for each of the block's states

    @classmethod
    def of(cls, data: Dataset, rows: int, seed: int) -> "Examples":
        frame, problem = data.log.sample(min(rows, data.block_rows), seed), data.problem
        return cls(problem.scaled(to_block(frame, problem)), problem, seed, frame)

    @property
    def size(self) -> int:
        return self.block.size

    @cached_property
    def coded(self) -> list[int]:
        return list(range(self.problem.encoder.dense, self.problem.encoder.plain))

    @cached_property
    def state(self) -> Matrix:
        """Without the slots of pooled lists, which mean nothing one at a time."""
        return np.asarray(self.block.seen["state"][self.block.here, : self.problem.encoder.plain])

    @cached_property
    def available(self) -> NDArray[np.bool_]:
        return np.asarray(self.block.seen["available"][self.block.here])

    @cached_property
    def action(self) -> Indices:
        return np.asarray(self.block.done["action"], np.intp)

    @cached_property
    def weight(self) -> Floats:
        weight = np.asarray(self.block.done["weight"], float)
        return np.asarray(weight / (weight.mean() or 1))

    @cached_property
    def groups(self) -> Indices:
        """Each action's group. The commonest have one to themselves."""
        taken = np.bincount(self.action, minlength=self.problem.action_count)
        return np.minimum(np.argsort(-taken, kind="stable").argsort(), MOST_GROUPS - 1)

    @property
    def group_count(self) -> int:
        return min(self.problem.action_count, MOST_GROUPS)

    @cached_property
    def held(self) -> NDArray[np.bool_] | None:
        """A fifth of the rows."""
        if self.size < FEWEST_TO_HOLD:
            return None
        return np.asarray(self.folds(5) == 0)

    def folds(self, count: int) -> Indices:
        """Each holds whole units or episodes, unless there are too few of those."""
        whole = self.rows[UNIT if UNIT in self.rows.columns else EPISODE].fill_null(-1).to_numpy()
        units, unit = np.unique(whole[self.block.here], return_inverse=True)
        if len(units) < FEWEST_UNITS:
            unit = np.arange(self.size)
        return np.asarray(
            np.random.default_rng(self.seed).permutation(unit.max() + 1)[unit] % count
        )

    @cached_property
    def onward(self) -> Floats:
        """The discount, where the next transition carries on from this one, and otherwise 0."""
        linked = np.append(self.block.there[:-1] == self.block.here[1:], False)
        return np.asarray(self.block.done["discount"] * linked)

    @cached_property
    def returns(self) -> Floats:
        """What the old rule went on to earn. Beyond a cut-off, that is taken to be as usual."""
        return returns_to_go(self.block.done["reward"], self.onward)

    @cached_property
    def sorts(self) -> tuple[Indices, Indices]:
        """Of the block's states: the first of each sort, and each one's sort."""
        return distinct(self.block.seen["state"])[:2]

    def outputs(self, to_onnx: ToOnnx, rows: Indices) -> Iterator[tuple[Indices, NDArray[Any]]]:
        """Run a model just as it will be served, on these of the block's states, some at a time."""
        graph, states = Graph(), self.block.seen["state"]
        state = graph.input("state", np.float32, (ROWS, states.shape[1]))
        session = Session(graph.model({"scores": (to_onnx(graph, state), (ROWS, "actions"))}))
        first, sort = self.sorts
        order = np.argsort(sort[rows], kind="stable")
        for places in np.array_split(order, len(rows) // 1024 + 1):
            needed, again = np.unique(sort[rows[places]], return_inverse=True)
            yield places, session.run({"state": states[first[needed]]})["scores"][again]
