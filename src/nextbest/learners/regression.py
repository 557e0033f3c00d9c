"""One step of fitted Q iteration: a value for every action, from a target for each one taken."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from nextbest.arrays import Flags, Floats
from nextbest.features.graph import Graph
from nextbest.learners.examples import Examples
from nextbest.learners.linear import LinearModel, fit_linear
from nextbest.models.boosting import BoostedTrees

QUICK_TREES = 50  # at most, at a higher learning rate, in the rounds before the last

REFIT_GROWTH = 1.1  # the refit has a quarter more rows than the fit that told when to stop
SCEPTICAL_GAIN = 12  # times the noise: about what the best of all splits gains by chance
SHARE_PRIOR = 0.3  # the deviation around a half that is expected of the best mix


@dataclass(frozen=True, eq=False)
class QRegression:
    """A linear model, and trees that correct it. The trees' last input is the action's group."""

    examples: Examples
    linear: LinearModel
    trees: BoostedTrees
    misses: Floats  # on the rows that the trees were first grown without

    def to_onnx(self, graph: Graph, state: str) -> str:
        groups, used = (
            self.examples.group_count,
            self.trees.gains(self.examples.state.shape[1] + 1) > 0,
        )
        used[-1] = True
        # One row for each pair of a state and a group, with only the inputs that a tree asks for.
        columns = graph.integers([[*np.flatnonzero(used[:-1]), 0]])
        inputs = graph.op("Gather", state, columns, axis=1)
        last = graph.constant(np.arange(used.sum()) == used.sum() - 1, bool)
        inputs = graph.op("Where", last, np.arange(groups)[:, None], inputs)
        inputs = graph.op("Reshape", inputs, graph.integers([-1, used.sum()]))
        found = self.trees.to_onnx(graph, inputs, used.cumsum() - 1)
        found = graph.op("Reshape", found, graph.integers([-1, groups]))
        found = graph.op("Gather", found, graph.integers(self.examples.groups), axis=1)
        return graph.op("Add", self.linear.to_onnx(graph, state), found)


class Growth(NamedTuple):
    leaves: int
    trees: int  # at most
    final: bool  # else the fit is rough, and serves only to make the next targets
    sceptical: bool  # whether an effect must stand well clear of the noise


def regress(examples: Examples, target: Floats, smooth: bool, growth: Growth) -> QRegression:
    """A smooth fit starts from slopes and splits at random. The other finds sharp thresholds."""
    leaves, trees, final, sceptical = growth
    linear, held = fit_linear(examples, target, smooth, sceptical), examples.held
    fewest, quick = int(np.clip(examples.size // 150, 1, 20)), held is None or not final
    settings: dict[str, Any] = {
        "seed": examples.seed,
        "num_leaves": leaves,
        "learning_rate": 0.3 if quick else 0.1,
        "extra_trees": smooth,
        "min_data_in_leaf": fewest,
        "min_data_per_group": fewest,
        "lambda_l2": (fewest - 1) / 2,
        "min_gain_to_split": SCEPTICAL_GAIN * linear.left.var() * sceptical,
        "early_stopping_min_delta": 1e-5 * target.var(),
    }
    group = examples.groups[examples.action].astype(np.float32)
    inputs = np.column_stack([examples.state, group])
    coded = [*examples.coded, inputs.shape[1] - 1]

    def grown(most: int, held: Flags | None) -> BoostedTrees:
        patience = {"early_stopping_round": 6} if quick and held is not None else {}
        return BoostedTrees.fit(
            inputs, linear.left, most, held, coded, examples.weight, **settings | patience
        )

    booster = grown(min(trees, QUICK_TREES) if quick else trees, held)
    if held is None:
        return QRegression(examples, linear, booster, np.zeros(0))
    misses = linear.left[held] - booster(inputs[held])
    if final:
        booster = grown(min(trees, round(REFIT_GROWTH * booster.rounds)), None)
    return QRegression(examples, linear, booster, misses)


def first_share(first: Floats, second: Floats) -> float:
    """The first model's share in the best mix of two with these misses, drawn toward a half."""
    gap = second - first
    if (size := float(gap @ gap)) < 1e-12:
        return 0.5
    best = second @ gap / size
    error = ((second - best * gap) ** 2 @ gap**2) / size**2  # the variance of `best`
    return float(np.clip(0.5 + (best - 0.5) / (1 + error / SHARE_PRIOR**2), 0, 1))
