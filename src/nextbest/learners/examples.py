"""A sample of a log, as the learners that are built on trees take it."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from nextbest.arrays import Floats, Indices, Matrix
from nextbest.data.layout import UNIT
from nextbest.data.log import EPISODE_NUMBER
from nextbest.learners.dataset import Dataset, to_block
from nextbest.learners.problem import Block, Problem
from nextbest.models.outcome import Sample
from nextbest.models.returns import returns_to_go
from nextbest.parallel import cached_property
from nextbest.policy.features.graph import ROWS, Graph, Session

ToOnnx = Callable[[Graph, str], str]  # from the encoded state to a column for each action

MOST_STATES = 5_000  # that a table holds
FEW_STATES = 64  # so few are kept apart even if none repeats
FEWEST_TO_HOLD = 150  # with fewer rows, none can be spared to say when to stop growing
FEWEST_UNITS = 25  # or episodes; folds of fewer would say too little about new ones
LONG = 12  # decisions between endings, from which errors in values compound


def distinct(rows: NDArray[np.float32] | NDArray[np.bool_]) -> tuple[Indices, Indices, Indices]:
    """`np.unique` over rows, by hashing: each one's first index, the inverse, and the counts."""
    factors = np.random.default_rng(0).integers(2**63, size=rows.shape[1], dtype=np.uint64) * 2 + 1
    keys = np.zeros(len(rows), np.uint64)
    for start in range(0, len(rows), 4096):
        # Adding 0 makes -0 into 0. The fold brings a round number's bits down from the top.
        bits = (rows[start : start + 4096] + np.float32(0)).view(np.uint32)
        keys[start : start + 4096] = (bits ^ (bits >> 16)).astype(np.uint64) @ factors
    _, first, sort, sizes = np.unique(keys, True, True, True)
    return first, sort, sizes


def repeated_share(sizes: Indices) -> float:
    """The share of rows in a state that repeats and that a table has room for."""
    kept = np.sort(sizes)[-MOST_STATES:]
    return float(kept[kept > 1].sum() / sizes.sum())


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
    def state(self) -> Matrix:
        """Each transition's state, without the slots of pooled lists, which mean nothing alone."""
        return np.asarray(self.block.states["state"][self.block.here, : self.problem.encoder.plain])

    @cached_property
    def available(self) -> NDArray[np.bool_]:
        return np.asarray(self.block.states["available"][self.block.here])

    @cached_property
    def action(self) -> Indices:
        return np.asarray(self.block.steps["action"], np.intp)

    @cached_property
    def weight(self) -> Floats:
        weight = np.asarray(self.block.steps["weight"], float)
        return np.asarray(weight / (weight.mean() or 1))

    @cached_property
    def sample(self) -> Sample:
        """For the outcome model of each action."""
        codes, actions = (
            range(self.problem.encoder.dense, self.state.shape[1]),
            self.problem.actions,
        )
        return Sample(
            self.state, codes, self.weight, self.folds(5), self.action, actions.groupings()
        )

    @cached_property
    def held(self) -> NDArray[np.bool_] | None:
        """A fifth of the rows, which say when boosting stops."""
        if self.size < FEWEST_TO_HOLD:
            return None
        return np.asarray(self.sample.fold == 0)

    def folds(self, count: int) -> Indices:
        """Each row's fold. A unit or an episode stays whole, unless there are too few of those."""
        number = pl.col(UNIT) if UNIT in self.rows.columns else EPISODE_NUMBER
        whole = self.rows.select(number).to_series().fill_null(-1).to_numpy()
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
        return np.asarray(self.block.steps["discount"] * linked)

    @cached_property
    def returns(self) -> Floats:
        """The logged return from each transition on. After a cut-off, it is taken to be average."""
        return returns_to_go(self.block.steps["reward"], self.onward)

    @cached_property
    def distinct_states(self) -> tuple[Indices, Indices]:
        """The first index of each distinct state in the block, and the inverse."""
        return distinct(self.block.states["state"])[:2]

    def outputs(self, to_onnx: ToOnnx, rows: Indices) -> Iterator[tuple[Indices, NDArray[Any]]]:
        """Run a model just as it will be served, on these of the block's states, some at a time."""
        graph, states = Graph(), self.block.states["state"]
        state = graph.input("state", np.float32, (ROWS, states.shape[1]))
        session = Session(graph.model({"scores": (to_onnx(graph, state), (ROWS, "actions"))}))
        first, sort = self.distinct_states
        order = np.argsort(sort[rows], kind="stable")
        for places in np.array_split(order, len(rows) // 1024 + 1):
            needed, again = np.unique(sort[rows[places]], return_inverse=True)
            yield places, session.run({"state": states[first[needed]]})["scores"][again]
