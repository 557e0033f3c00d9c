"""What any learner has to beat: the best single action, and a copy of the logging rule."""

import numpy as np

from nextbest.features.graph import ROWS, Graph, Outputs
from nextbest.learners.dataset import Dataset
from nextbest.learners.examples import Examples
from nextbest.learners.learner import DirectLearner, Fitted
from nextbest.learners.lines import fit_lines
from nextbest.learners.old_rule import fit_old_rule
from nextbest.learners.table import in_order
from nextbest.logs.actions import Choices

MOST_ROWS = 300_000
MOST_WEIGHT = 50  # times that of a row of a uniform log
PESSIMISM = 0.5  # standard errors
LEAN = 0.01  # spreads of the return for each unit of log chance: enough to rank, and no more


class Single(DirectLearner):
    """One ranking of the actions for every row. A score is the action's value on average."""

    name: str = "single"

    def fit(self, data: Dataset, seed: int) -> Fitted:
        problem, examples = data.problem, Examples.of(data, MOST_ROWS, seed)
        action, count = examples.action, problem.action_count
        chance = examples.block.done["propensity"]
        if np.isnan(chance).any():
            chance = examples.at_taken(fit_old_rule(examples).draw_chances)
        # Reweighted, so that no action gains by having been kept for the easy rows.
        weight = examples.weight / np.maximum(chance, 1 / (MOST_WEIGHT * count))
        total = np.maximum(np.bincount(action, weight, count), 1e-12)
        lines = fit_lines(examples, examples.returns)
        values = np.bincount(action, weight * lines.left, count) / total + lines.means
        rows = total**2 / np.maximum(np.bincount(action, weight**2, count), 1e-12)
        ranks = values - PESSIMISM * lines.left.std() / np.sqrt(rows + 1e-6)
        scores = in_order(values[None], ranks[None])[0]

        def draw(graph: Graph, state: str) -> Outputs:
            found = problem.draw_unscaled(graph, graph.op("Add", graph.zeros(state, count), scores))
            return {"scores": (problem.draw_untried_last(graph, found), (ROWS, "actions"))}

        assert isinstance(problem.actions, Choices)
        best = problem.actions.labels[np.where(rows > 1e-6, scores, -np.inf).argmax()]
        return Fitted(self, draw, f'The best single action is "{best}".')


class Clone(DirectLearner):
    """Does what the old rule most often did. Its first choice scores what that rule earned."""

    name: str = "clone"

    def fit(self, data: Dataset, seed: int) -> Fitted:
        problem, examples = data.problem, Examples.of(data, MOST_ROWS, seed)
        old_rule, lines = fit_old_rule(examples), fit_lines(examples, examples.returns)

        def draw(graph: Graph, state: str) -> Outputs:
            logits, axis = old_rule.draw(graph, state), graph.integers([1])
            earned = graph.op("Mul", graph.op("Softmax", logits), lines.draw(graph, state))
            found = graph.op(
                "Add", graph.op("ReduceSum", earned, axis), graph.op("Mul", logits, LEAN)
            )
            found = problem.draw_untried_last(graph, problem.draw_unscaled(graph, found))
            return {"scores": (found, (ROWS, "actions"))}

        return Fitted(self, draw, "Copied the action that the logging rule most often took.")
