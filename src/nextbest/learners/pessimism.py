"""Values are lowered for actions that like states rarely saw, as in pessimistic value iteration."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from nextbest.arrays import Flags, Floats
from nextbest.learners.dataset import Dataset
from nextbest.learners.examples import Examples
from nextbest.models.behaviour import ChoiceBehaviour, fit_behaviour
from nextbest.policy.features.graph import Graph

UNKNOWN = 5  # spreads of returns, taken off an action that such states never saw
NEVER = 0.1  # with fewer visits than this nearby, an action counts as never tried there
# A larger log is cut into more neighbourhoods, which also hold more rows each. Regression in a few
# dimensions is at its best when a neighbourhood holds about this power of the rows.
NEARBY_POWER = 0.6
CHECKED_ROWS = 10_000  # are enough to find where the log's actions stop
# Pessimism grows by this many times the correlation of the old rule's habits with true values. The
# better that rule is, the more of the rare actions that look better are only lucky (`good-rule/*`).
DEFERENCE = 4
MOST_NEVER = 0.1  # no action that is likelier than this counts as never tried


def deference(explained: float, rest: float) -> float:
    """What multiplies pessimism, given the variance of effects that the rule's habits explain."""
    return float(1 + DEFERENCE * np.sqrt(explained / (explained + rest or 1)))


def held_back(share: float) -> str:
    """A sentence to add, if the policy passes over the model's first choice in these rows."""
    return (share >= 0.005) * (
        f" In {share:.0%} of rows the model prefers an action that such rows never got, and the "
        "policy holds back from it. To learn what it earns, serve with --explore."
    )


@dataclass(frozen=True, eq=False)
class Pessimism:
    behaviour: ChoiceBehaviour
    nearby: float  # rows that a state's value is in effect learned from
    never: float  # an action that is less likely than this counts as never tried
    unknown: float = UNKNOWN  # what such an action loses

    @classmethod
    def of(cls, data: Dataset, examples: Examples) -> Self:
        behaviour = fit_behaviour(data.log, data.problem.encoder, examples.seed, masked=False)
        nearby = examples.size**NEARBY_POWER
        return cls(behaviour, nearby, max(never_taken(examples, behaviour, nearby), NEVER / nearby))

    def overrules(self, probability: Floats, values: Floats, available: Flags) -> float:
        """The share of rows whose best action by these values is passed over as never tried."""
        values = np.where(available, values, -np.inf)
        lowered = values - self.unknown * (probability < self.never)
        return float((values.argmax(axis=1) != lowered.argmax(axis=1)).mean())

    def lowered(self, graph: Graph, probability: str, values: str, size: float) -> str:
        """Lower confidence bounds: each value less `size` over the root of its expected visits.

        An action that counts as never tried is vetoed. The commonest action loses nothing.
        """
        if not size:
            return values
        visits = graph.op("Add", graph.op("Mul", probability, self.nearby), 0.25)
        error = graph.op("Mul", graph.op("Pow", visits, -0.5), size)
        unknown = graph.cast(graph.op("Less", probability, self.never), np.float32)
        penalty = graph.op("Add", error, graph.op("Mul", unknown, self.unknown))
        least = graph.op("ReduceMin", penalty, graph.integers([1]))
        return graph.op("Sub", values, graph.op("Sub", penalty, least))


def never_taken(examples: Examples, behaviour: ChoiceBehaviour, nearby: float) -> float:
    """The probability below which the log all but never took an open action, or else 0.

    Boosting only approaches 0, and stops short of it where the behaviour policy was certain.
    """
    edges = np.append(0, np.geomspace(1e-6, MOST_NEVER, 50))
    rows = np.random.default_rng(0).permutation(examples.size)[:CHECKED_ROWS]
    expected, seen = np.zeros((2, len(edges) - 1))
    for places, found in examples.outputs(
        behaviour.probabilities_to_onnx, examples.block.here[rows]
    ):
        offered = found[examples.available[rows[places]]]
        expected += np.histogram(offered, edges, weights=offered)[0]
        seen += np.histogram(found[np.arange(len(places)), examples.action[rows[places]]], edges)[0]
    # Far fewer were taken than the model expects, both up to a band and within it.
    absent = (seen.cumsum() + 0.5 <= 0.15 * expected.cumsum()) & (seen <= 0.3 * expected + 1)
    # Or none was taken, and not one would be expected among a state's neighbours.
    absent |= (seen.cumsum() == 0) & (edges[1:] < 1 / nearby)
    return float(edges[1:][absent].max(initial=0))
