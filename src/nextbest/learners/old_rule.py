"""What the old rule tended to do in each state, as a model that can be served."""

from dataclasses import dataclass
from functools import cached_property

import lightgbm
import numpy as np

from nextbest.arrays import Floats
from nextbest.features.graph import Graph
from nextbest.learners.examples import Examples
from nextbest.models.boosting import grow, trees_to_onnx

MOST_CELLS = 400_000  # rows times classes
CHECKED_ROWS = 10_000
MOST_NEVER = 0.1
SETTINGS = {"objective": "multiclass", "learning_rate": 0.3, "num_leaves": 6, "max_bin": 63}


@dataclass(frozen=True, eq=False)
class OldRule:
    examples: Examples
    base: Floats  # the log of how often each action was taken
    booster: lightgbm.Booster | None

    def to_onnx(self, graph: Graph, state: str) -> str:
        """Each action's log chance, less that of the likeliest."""
        logits = graph.zeros(state, len(self.base))
        if self.booster is not None:
            groups = graph.integers(self.examples.groups)
            logits = graph.op("Gather", trees_to_onnx(graph, self.booster, state), groups, axis=1)
        logits = graph.op("Add", logits, self.base)
        return graph.op("Sub", logits, graph.op("ReduceMax", logits, graph.integers([1])))

    def probabilities_to_onnx(self, graph: Graph, state: str) -> str:
        return graph.op("Softmax", self.to_onnx(graph, state))

    @cached_property
    def never(self) -> float:
        """The chance below which the log all but never took an open action, or 0 if there is none.

        Boosting only approaches 0, and stops short of it where the old rule was certain.
        """
        examples, edges = self.examples, np.append(0, np.geomspace(1e-6, MOST_NEVER, 50))
        rows = np.random.default_rng(0).permutation(examples.size)[:CHECKED_ROWS]
        expected, seen = np.zeros((2, len(edges) - 1))
        for places, probabilities in examples.outputs(
            self.probabilities_to_onnx, examples.block.here[rows]
        ):
            offered = probabilities[examples.available[rows[places]]]
            expected += np.histogram(offered, edges, weights=offered)[0]
            seen += np.histogram(
                probabilities[np.arange(len(places)), examples.action[rows[places]]], edges
            )[0]
        absent = (seen.cumsum() + 0.5 <= 0.15 * expected.cumsum()) & (seen <= 0.3 * expected + 1)
        return float(edges[1:][absent].max(initial=0))


def fit_old_rule(examples: Examples) -> OldRule:
    """Whether an action was closed or passed over, it was not tried, so masks play no part."""
    classes = examples.group_count
    rate = np.bincount(examples.action, minlength=examples.problem.action_count) + 0.01
    if classes == 1:
        return OldRule(examples, np.log(rate), None)
    rows = np.random.default_rng(examples.seed).permutation(examples.size)
    rows = rows[: int(np.clip(MOST_CELLS // classes, 15_000, 50_000))]
    held = None if examples.held is None else examples.held[rows]
    settings = SETTINGS | {
        "num_class": classes,
        "seed": examples.seed,
        "min_data_in_leaf": int(np.clip(len(rows) // 30, 5, 30)),
        "min_sum_hessian_in_leaf": 1e-6,
        "lambda_l2": 0.5,
        "early_stopping_round": 0 if held is None else 5,
        "min_gain_to_split": 8,  # about what the best of many splits gains by chance
    }
    booster = grow(
        examples.state[rows],
        examples.groups[examples.action[rows]],
        settings,
        40,
        held,
        coded=examples.coded,
        init_score=np.tile(np.log(np.bincount(examples.groups, rate)), (len(rows), 1)),
    )
    return OldRule(examples, np.log(rate), booster)
