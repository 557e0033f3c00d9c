"""One step of fitted Q iteration: a value for every action, from a target for each one taken."""

from dataclasses import dataclass

import lightgbm
import numpy as np

from nextbest.features.graph import Graph
from nextbest.learners.boosting import draw_trees, grow
from nextbest.learners.examples import Examples
from nextbest.learners.linear import sparse_ridge, telling_columns
from nextbest.learners.states import Floats, Indices

MOST_SLOPES = 100
REACH = 6  # lines level off this many deviations out


@dataclass(frozen=True, eq=False)
class Lines:
    """A linear model for each action."""

    columns: Indices
    weights: Floats  # [action, 1 + column]
    means: Floats  # each action's, over the rows
    left: Floats  # what it does not explain of each target

    def draw(self, graph: Graph, state: str) -> str:
        if not len(self.columns):
            return graph.op("Add", graph.zeros(state, len(self.weights)), self.weights[:, 0])
        inputs = graph.op("Gather", state, graph.integers(self.columns), axis=1)
        inputs = graph.op("Clip", inputs, -REACH, REACH)
        return graph.op("Gemm", inputs, self.weights[:, 1:].T, self.weights[:, 0])


def fit_lines(examples: Examples, target: Floats, sloped: bool = True) -> Lines:
    """First what all actions share, and then how each differs."""
    action, count, weight = examples.action, examples.problem.action_count, examples.weight
    dense = examples.state[:, : examples.problem.encoder.dense if sloped else 0]
    columns = telling_columns(dense, target, action, min(MOST_SLOPES, int((1e6 / count) ** 0.5)))
    inputs = np.ones((examples.size, 1 + len(columns)), np.float32)
    inputs[:, 1:] = dense[:, columns].clip(-REACH, REACH)
    centre = inputs.mean(axis=0, dtype=float) * (np.arange(inputs.shape[1]) > 0)
    inputs -= centre.astype(np.float32)
    mean = weight @ target / examples.size
    weights, left = np.zeros((count, inputs.shape[1])), target - mean
    for group, groups in ((0 * action, 1), (action, count)):
        found = sparse_ridge(inputs, left, weight, group, groups)
        weights, left = weights + found, left - np.einsum("ri,ri->r", inputs, found[group])
    means = weights[:, 0] + mean
    weights[:, 0] = means - weights @ centre
    return Lines(columns, weights, means, left)


@dataclass(frozen=True, eq=False)
class Regression:
    """Lines, and trees that correct them. The trees take the action's group as their last input."""

    examples: Examples
    lines: Lines
    booster: lightgbm.Booster

    def draw(self, graph: Graph, state: str) -> str:
        groups, used = self.examples.group_count, self.booster.feature_importance() > 0
        used[-1] = True
        # One row for each pair of a state and a group, with only the inputs that a tree asks for.
        columns = graph.integers([*np.flatnonzero(used[:-1]), 0])
        inputs = graph.op(
            "Gather", state, graph.op("Unsqueeze", columns, graph.integers([0])), axis=1
        )
        last = np.arange(used.sum()) == used.sum() - 1
        inputs = graph.op("Where", graph.constant(last, bool), np.arange(groups)[:, None], inputs)
        inputs = graph.op("Reshape", inputs, graph.integers([-1, used.sum()]))
        found = draw_trees(graph, self.booster, inputs, used.cumsum() - 1)
        found = graph.op("Reshape", found, graph.integers([-1, groups]))
        found = graph.op("Gather", found, graph.integers(self.examples.groups), axis=1)
        return graph.op("Add", self.lines.draw(graph, state), found)


def regress(
    examples: Examples, target: Floats, smooth: bool, leaves: int, trees: int, final: bool
) -> Regression:
    """A smooth fit starts from slopes and splits at random. The other finds sharp thresholds."""
    lines, fewest = fit_lines(examples, target, smooth), int(np.clip(examples.size // 150, 1, 20))
    small = examples.held is None
    settings = {
        "seed": examples.seed,
        "num_leaves": leaves,
        "learning_rate": 0.3 if small or not final else 0.1,
        "extra_trees": smooth,
        "min_data_in_leaf": fewest,
        "min_data_per_group": fewest,
        "lambda_l2": (fewest - 1) / 2,
        "early_stopping_min_delta": 1e-5 * target.var(),
    }
    group = examples.groups[examples.action].astype(np.float32)
    booster = grow(
        np.column_stack([examples.state, group]),
        lines.left,
        settings,
        min(trees, 50) if small or not final else trees,
        examples.held,
        refit=final,
        coded=[*examples.coded, examples.state.shape[1]],
        weight=examples.weight,
    )
    return Regression(examples, lines, booster)
