"""The empirical model of a log: what followed each pair of a state and an action."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import polars as pl
from numpy.typing import NDArray
from scipy import sparse

from nextbest import memory
from nextbest.arrays import Floats, Indices
from nextbest.learners.dataset import Dataset
from nextbest.learners.examples import distinct
from nextbest.learners.table.landmarks import Landmarks
from nextbest.progress import advance

MOST_SWEEPS, MOST_WORK = 3_000, 2e9  # the second in cells times sweeps
# A pair's variance is judged as if it also had so many visits like its state's other pairs, and a
# state's as if it also had so many pairs like the rest.
POOLED_VISITS, POOLED_PAIRS = 30, 2


@dataclass(frozen=True)
class EmpiricalModel:
    """What followed each pair of a state and an action, with rewards as `Problem` scales them.

    A successor is a state together with the actions that were open in it.
    """

    visits: Floats  # [state, action]
    pair: Indices  # for each sort of transition; pairs count along the rows of `visits`
    share: Floats  # of its pair's transitions
    reward: Floats
    square: Floats  # the mean of the squared reward
    discount: Floats
    successor: Indices
    state: Indices  # for each successor
    available: NDArray[np.bool_]

    def mean(self, values: Floats) -> Floats:
        """From a value for each sort of transition, one for each pair."""
        sums = np.bincount(self.pair, self.share * values, self.visits.size)
        return np.asarray(sums, float).reshape(self.visits.shape)

    def settle(self, values: Floats, backup: Callable[[Floats], Floats]) -> tuple[Floats, Floats]:
        """Sweep until nothing moves. `backup` values each successor, given each pair's value."""
        moves = sparse.csr_array(
            (self.share * self.discount, (self.pair, self.successor)),
            (self.visits.size, len(self.state)),
        )
        rewards, work = self.mean(self.reward), moves.nnz + self.available.size + self.visits.size
        for _ in range(int(min(MOST_SWEEPS, MOST_WORK / work))):
            q = rewards + (moves @ values).reshape(rewards.shape)
            values, before = backup(q), values
            if np.abs(values - before).max() < 1e-6:
                break
        return q, values

    def variance(self, values: Floats) -> Floats:
        """For each pair, the variance of one visit's outcome.

        Pairs count alike in the pooling, however often they were visited. The usual action of a
        good rule is often a safe one, and says little of the noise in the others.
        """
        later, free = self.discount * values[self.successor], np.maximum(self.visits - 1, 0)
        squares = self.mean(self.square + 2 * self.reward * later + later**2)
        spread = self.visits * np.maximum(squares - self.mean(self.reward + later) ** 2, 0)
        own, trust = spread / (free + POOLED_VISITS), free / (free + POOLED_VISITS)
        pooled = POOLED_PAIRS * own.sum() / (trust.sum() or 1)
        of_state = (own.sum(axis=1) + pooled) / (trust.sum(axis=1) + POOLED_PAIRS)
        return np.asarray(own + (1 - trust) * of_state[:, None])

    @cached_property
    def usual(self) -> Floats:
        """The share of each state's visits in which the old rule took each action."""
        return np.asarray(self.visits / np.maximum(self.visits.sum(axis=1, keepdims=True), 1))

    @property
    def can_trap(self) -> bool:
        """Whether a fixed choice could go round for ever, in a state that the log never met.

        That takes moves with no chance in them, of which some go nowhere. States that were met
        once show that there are others (Good, 1953).
        """
        stays = self.state[self.successor] == self.pair // self.visits.shape[1]
        going, once = self.discount > 0, self.visits.sum(axis=1) == 1
        is_certain = len(np.unique(self.pair[going])) == going.sum()
        return bool(is_certain and (stays & going).any() and once.any())


def count(data: Dataset, landmarks: Landmarks) -> EmpiricalModel:
    actions, sorts, done = data.problem.action_count, pl.DataFrame(), 0
    successors = np.zeros((0, 1 + actions), np.float32)
    for block in map(data.problem.scaled, data.blocks()):
        advance("Counting", done := done + block.size, data.log.size.transitions)
        state = landmarks.nearest(block.states["state"])
        seen = np.column_stack([state.astype(np.float32), block.states["available"]])
        # Those that earlier blocks met keep their numbers.
        known, seen = len(successors), np.vstack([successors, seen])
        first, sort, _ = distinct(seen)
        successors, number = seen[np.sort(first)], first.argsort().argsort()[sort[known:]]
        weight, reward = block.steps["weight"].astype(float), block.steps["reward"]
        keys = {
            "pair": state[block.here] * actions + block.steps["action"],
            "discount": block.steps["discount"],
            "successor": number[block.there],
        }
        sums = {"weight": weight, "reward": weight * reward, "square": weight * reward**2}
        rows = pl.DataFrame(keys | sums | {"visits": np.ones(block.size)}).filter(weight > 0)
        sorts = pl.concat([sorts, rows], how="diagonal").group_by(*keys, maintain_order=True).sum()
        if 4 * len(sorts) + successors.size > memory.BLOCK:  # the rest of the log goes unread
            break
    pair, weight = sorts["pair"].to_numpy(), sorts["weight"].to_numpy()
    visits = np.bincount(pair, sorts["visits"], len(landmarks.states) * actions)
    return EmpiricalModel(
        visits=visits.reshape(-1, actions).astype(float),
        pair=pair,
        share=weight / np.bincount(pair, weight)[pair],
        reward=sorts["reward"].to_numpy() / weight,
        square=sorts["square"].to_numpy() / weight,
        discount=sorts["discount"].to_numpy(),
        successor=sorts["successor"].to_numpy(),
        state=successors[:, 0].astype(np.intp),
        available=successors[:, 1:] > 0,
    )
