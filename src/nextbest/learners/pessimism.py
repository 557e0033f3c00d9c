"""Values are lowered for actions that like states rarely saw, as in pessimistic value iteration."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from nextbest.arrays import Flags, Floats, Matrix
from nextbest.data.privacy import rounded
from nextbest.learners.dataset import Dataset
from nextbest.learners.examples import FEWEST_TO_HOLD, Examples
from nextbest.models.behaviour import NEARBY_POWER, ChoiceBehaviour, fit_behaviour
from nextbest.models.linear import by_group
from nextbest.models.support import SLIPS
from nextbest.policy.features.graph import Graph

UNKNOWN = 5  # spreads of returns, taken off an action that such states never saw
NEVER = 0.1  # with fewer visits than this nearby, an action counts as never tried there
# Pessimism grows by this many times the correlation of the old rule's habits with true values. The
# better that rule is, the more of the rare actions that look better are only lucky (`good-rule/*`).
DEFERENCE = 4
TELLING = 7  # takes that were expected beyond a range; chance leaves none once in a thousand times


def deference(explained: float, rest: float) -> float:
    """What multiplies pessimism, given the variance of effects that the rule's habits explain."""
    return float(1 + DEFERENCE * np.sqrt(explained / (explained + rest or 1)))


def held_back(share: float) -> str:
    """A sentence to add, if the policy passes over the model's first choice in these rows."""
    return (round(100 * share) > 0) * (
        f" In {share:.0%} of rows the model prefers an action that such rows never got, and the "
        "policy holds back from it. To learn what it earns, serve with --explore."
    )


@dataclass(frozen=True, eq=False)
class Pessimism:
    behaviour: ChoiceBehaviour
    nearby: float  # rows that a state's value is in effect learned from
    never: float  # an action that is less likely than this counts as never tried
    # Where given, such an action loses only this much in a state that lies within its `box`.
    lenient: float = UNKNOWN
    box: Matrix | None = None  # [2, action, slot]: the lowest and the highest that it was taken at

    @classmethod
    def of(cls, data: Dataset, examples: Examples) -> Self:
        behaviour = fit_behaviour(data.log, data.problem.encoder, examples.seed, masked=False)
        nearby = examples.size**NEARBY_POWER
        return cls(behaviour, nearby, max(behaviour.never, NEVER / nearby))

    def within_boxes(self, examples: Examples, noise: float) -> Self:
        """Let a gain of more than the noise carry an action into a gap between what was tried.

        A rule that forbids an action mostly sets a limit on one column, such as an age. So each
        column must lie in the range where the action was taken.
        """
        state, count = examples.state, examples.problem.action_count
        box = np.stack([np.full((count, state.shape[1]), end) for end in (np.inf, -np.inf)])
        for action, rows in enumerate(by_group(examples.action, count)):
            if len(rows) >= FEWEST_TO_HOLD:
                low, high = np.quantile(state[rows], [SLIPS, 1 - SLIPS], axis=0, method="nearest")
                ends = rounded(low, how=np.floor), rounded(high, how=np.ceil)
                beyond = np.mean([state < ends[0], state > ends[1]], axis=1) * len(rows)
                box[:, action] = np.where(beyond > TELLING, ends, [[-np.inf], [np.inf]])
        return replace(self, lenient=min(noise, UNKNOWN), box=box.astype(np.float32))

    def overrules(
        self, state: Matrix, probability: Floats, values: Floats, available: Flags
    ) -> float:
        """The share of rows whose best action by these values is passed over as never tried."""
        values = np.where(available, values, -np.inf)
        unknown = np.full(values.shape, float(UNKNOWN))
        for action, (low, high) in enumerate(() if self.box is None else self.box.swapaxes(0, 1)):
            unknown[((low <= state) & (state <= high)).all(axis=1), action] = self.lenient
        lowered = values - unknown * (probability < self.never)
        return float((values.argmax(axis=1) != lowered.argmax(axis=1)).mean())

    def lowered(self, graph: Graph, state: str, probability: str, values: str, size: float) -> str:
        """Lower confidence bounds: each value less `size` over the root of its expected visits.

        An action that counts as never tried is vetoed. The commonest action loses nothing.
        """
        if not size:
            return values
        visits = graph.op("Add", graph.op("Mul", probability, self.nearby), 0.25)
        error = graph.op("Mul", graph.op("Pow", visits, -0.5), size)
        unknown = graph.cast(graph.op("Less", probability, self.never), np.float32)
        penalty = graph.op("Add", error, graph.op("Mul", unknown, self._unknown(graph, state)))
        least = graph.op("ReduceMin", penalty, graph.integers([1]))
        return graph.op("Sub", values, graph.op("Sub", penalty, least))

    def _unknown(self, graph: Graph, state: str) -> str | float:
        if self.box is None:
            return UNKNOWN
        (low, high), plain = self.box, graph.columns(state, 0, self.box.shape[2])
        each = graph.op("Unsqueeze", plain, graph.integers([1]))  # for each action
        beyond = graph.op("Max", graph.op("Sub", low, each), graph.op("Sub", each, high))
        beyond = graph.op("ReduceMax", beyond, graph.integers([2]), keepdims=0)
        return graph.op("Where", graph.op("Greater", beyond, 0.0), float(UNKNOWN), self.lenient)
