"""One step of fitted Q iteration: a value for every action, from a target for each one taken."""

from dataclasses import dataclass
from typing import NamedTuple

import lightgbm
import numpy as np

from nextbest.arrays import Floats
from nextbest.features.graph import Graph
from nextbest.learners.examples import Examples
from nextbest.learners.linear import LinearModel, fit_linear
from nextbest.models.boosting import grow, trees_to_onnx

QUICK_TREES = 50  # at most, at a higher learning rate, in the rounds before the last


@dataclass(frozen=True, eq=False)
class QRegression:
    """Lines, and trees that correct them. The trees take the action's group as their last input."""

    examples: Examples
    lines: LinearModel
    booster: lightgbm.Booster
    misses: Floats  # on the rows that the trees were first grown without

    def to_onnx(self, graph: Graph, state: str) -> str:
        groups, used = self.examples.group_count, self.booster.feature_importance() > 0
        used[-1] = True
        # One row for each pair of a state and a group, with only the inputs that a tree asks for.
        columns = graph.integers([[*np.flatnonzero(used[:-1]), 0]])
        inputs = graph.op("Gather", state, columns, axis=1)
        last = graph.constant(np.arange(used.sum()) == used.sum() - 1, bool)
        inputs = graph.op("Where", last, np.arange(groups)[:, None], inputs)
        inputs = graph.op("Reshape", inputs, graph.integers([-1, used.sum()]))
        found = trees_to_onnx(graph, self.booster, inputs, used.cumsum() - 1)
        found = graph.op("Reshape", found, graph.integers([-1, groups]))
        found = graph.op("Gather", found, graph.integers(self.examples.groups), axis=1)
        return graph.op("Add", self.lines.to_onnx(graph, state), found)


class Growth(NamedTuple):
    leaves: int
    trees: int  # at most
    final: bool  # else the fit is rough, and serves only to make the next targets
    sceptical: bool  # whether an effect must stand well clear of the noise


def regress(examples: Examples, target: Floats, smooth: bool, growth: Growth) -> QRegression:
    """A smooth fit starts from slopes and splits at random. The other finds sharp thresholds."""
    leaves, trees, final, sceptical = growth
    lines, held = fit_linear(examples, target, smooth, sceptical), examples.held
    fewest, quick = int(np.clip(examples.size // 150, 1, 20)), held is None or not final
    settings = {
        "seed": examples.seed,
        "num_leaves": leaves,
        "learning_rate": 0.3 if quick else 0.1,
        "extra_trees": smooth,
        "min_data_in_leaf": fewest,
        "min_data_per_group": fewest,
        "lambda_l2": (fewest - 1) / 2,
        "min_gain_to_split": 12 * lines.left.var() * sceptical,
        "early_stopping_min_delta": 1e-5 * target.var(),
    }
    group = examples.groups[examples.action].astype(np.float32)
    inputs = np.column_stack([examples.state, group])
    coded = [*examples.coded, inputs.shape[1] - 1]

    def grown(most: int, held: np.ndarray | None) -> lightgbm.Booster:
        patience = {"early_stopping_round": 6} if quick and held is not None else {}
        return grow(
            inputs, lines.left, settings | patience, most, held, coded=coded, weight=examples.weight
        )

    booster = grown(min(trees, QUICK_TREES) if quick else trees, held)
    if held is None:
        return QRegression(examples, lines, booster, np.zeros(0))
    misses = lines.left[held] - np.asarray(booster.predict(inputs[held]))
    if final:
        booster = grown(min(trees, round(1.1 * booster.num_trees())), None)
    return QRegression(examples, lines, booster, misses)


def first_share(first: Floats, second: Floats) -> float:
    """The first model's share in the best mix of two with these misses, drawn toward a half."""
    gap = second - first
    if (size := float(gap @ gap)) < 1e-12:
        return 0.5
    best = second @ gap / size
    error = ((second - best * gap) ** 2 @ gap**2) / size**2  # the variance of `best`
    return float(np.clip(0.5 + (best - 0.5) / (1 + error / 0.3**2), 0, 1))
