"""What any learner has to beat: the best single action, and a copy of the logging rule."""

import numpy as np

from nextbest.data.actions.choices import Choices
from nextbest.learners.examples import Examples
from nextbest.learners.learner import Fitted, Learner, Task
from nextbest.learners.table.learner import in_order
from nextbest.models.behaviour import fit_behaviour
from nextbest.models.outcome import fit_linear
from nextbest.policy.features.graph import ROWS, Graph, Outputs

MOST_ROWS = 300_000
MOST_WEIGHT = 50  # times that of a row of a uniform log
PESSIMISM = 0.5  # standard errors
LEAN = 0.01  # spreads of the return for each unit of log chance: enough to rank, and no more


class Single(Learner):
    """One ranking of the actions for every row. A score is the action's value on average."""

    name: str = "single"

    def fit(self, task: Task) -> Fitted:
        data, seed = task.data, task.seed
        problem, examples = data.problem, Examples.of(data.with_propensities(seed), MOST_ROWS, seed)
        action, count = examples.action, problem.action_count
        propensity = examples.block.steps["propensity"]
        # Reweighted, so that no action gains by having been kept for the easy rows.
        weight = examples.weight / np.maximum(propensity, 1 / (MOST_WEIGHT * count))
        total = np.maximum(np.bincount(action, weight, count), 1e-12)
        linear = fit_linear(examples.sample, examples.returns)
        residual = examples.returns - linear(examples.state, action)
        values = linear.terms(examples.state).mean(axis=0) @ linear.weights
        values += np.bincount(action, weight * residual, count) / total
        rows = total**2 / np.maximum(np.bincount(action, weight**2, count), 1e-12)
        ranks = values - PESSIMISM * residual.std() / np.sqrt(rows + 1e-6)
        scores = in_order(values[None], ranks[None])[0]

        def to_onnx(graph: Graph, state: str) -> Outputs:
            found = problem.unscaled_to_onnx(
                graph, graph.op("Add", graph.zeros(state, count), scores)
            )
            return {"scores": (problem.untried_last_to_onnx(graph, found), (ROWS, "actions"))}

        assert isinstance(problem.actions, Choices)
        best = problem.actions.labels[np.where(rows > 1e-6, scores, -np.inf).argmax()]
        return Fitted(self, to_onnx, f'The best single action is "{best}".')


class Clone(Learner):
    """Does what the old rule most often did. Its first choice scores what that rule earned."""

    name: str = "clone"

    def fit(self, task: Task) -> Fitted:
        data, seed = task.data, task.seed
        problem, examples = data.problem, Examples.of(data, MOST_ROWS, seed)
        behaviour = fit_behaviour(data.log, problem.encoder, seed, masked=False)
        linear = fit_linear(examples.sample, examples.returns)

        def to_onnx(graph: Graph, state: str) -> Outputs:
            logits, axis = behaviour.to_onnx(graph, state), graph.integers([1])
            earned = graph.op("Mul", graph.op("Softmax", logits), linear.to_onnx(graph, state))
            found = graph.op(
                "Add", graph.op("ReduceSum", earned, axis), graph.op("Mul", logits, LEAN)
            )
            found = problem.untried_last_to_onnx(graph, problem.unscaled_to_onnx(graph, found))
            return {"scores": (found, (ROWS, "actions"))}

        return Fitted(self, to_onnx, "Copied the action that the logging rule most often took.")
