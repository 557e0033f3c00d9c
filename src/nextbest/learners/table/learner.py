"""Pessimistic value iteration on the counts, with each pair's value shrunk by empirical Bayes."""

from dataclasses import replace

import numpy as np
from pydantic import Field

from nextbest.arrays import Floats
from nextbest.data.privacy import rounded
from nextbest.errors import counted
from nextbest.learners.learner import Fitted, Learner, Task
from nextbest.learners.problem import Problem
from nextbest.learners.table.counts import EmpiricalModel, count
from nextbest.learners.table.landmarks import Landmarks, find_landmarks
from nextbest.learners.table.posterior import Posterior
from nextbest.policy.features.graph import ROWS, Graph, Outputs
from nextbest.policy.samplers import TIED, Sampler

STEP = 1e-4  # of the spread of returns: the least gap between two ranks
PLANS = 2  # the first prior is of the old rule's values, and the next of the plan's own


def in_order(values: Floats, ranks: Floats) -> Floats:
    """`values`, each lowered as far as it takes for them to rank as `ranks` do."""
    order = np.argsort(-ranks, axis=1, kind="stable")
    steps = STEP * np.arange(values.shape[1])
    falling = np.minimum.accumulate(np.take_along_axis(values, order, 1) + steps, axis=1) - steps
    return np.take_along_axis(falling, order.argsort(axis=1), 1)


class Tabular(Learner):
    """Counts what each action earned in states that repeat.

    Attributes:
        pessimism: Standard errors taken off each value, at least.
        shrinkage: The pull toward a model of the effects; 1 is plain empirical Bayes.
    """

    name: str = "table"
    pessimism: float = Field(0.5, ge=0)
    shrinkage: float = Field(0.5, ge=0)

    def fit(self, task: Task) -> Fitted:
        data, seed = task.data, task.seed
        problem = data.problem
        states = data.sample(seed=seed).states["state"]
        landmarks = find_landmarks(problem.encoder, states, 30 * problem.action_count, seed)
        del states
        model = count(data, landmarks)
        values = self.solve(model, landmarks, problem, seed)
        scores = problem.offset - problem.base + problem.scale * values
        wanders = landmarks.exact and model.can_trap and not task.ranks_rows
        # Of the actions that are the best somewhere, each is all but tied with the first.
        useful = np.isin(range(problem.action_count), scores[model.visits.any(axis=1)].argmax(1))
        tie = problem.scale * STEP / TIED

        def to_onnx(graph: Graph, state: str) -> Outputs:
            found, is_known = landmarks.to_onnx(graph, state, scores)
            if wanders:
                first = graph.op("ReduceMax", found, graph.integers([1]))
                least = graph.op("Sub", first, np.where(useful, tie / 2, np.inf))
                found = graph.op("Where", is_known, found, graph.op("Max", found, least))
            return {"scores": (problem.untried_last_to_onnx(graph, found), (ROWS, "actions"))}

        stopped = f"Counted what followed each action in {counted(len(scores), 'distinct state')}."
        if wanders:
            stopped += " In any other it draws one of its usual actions, so as not to get stuck."
        if not landmarks.exact:
            stopped = (
                "The rows do not repeat, so the table pools like rows, in "
                f"{counted(len(scores), 'group')}. The learner trees would probably do better."
            )
        sampler = Sampler(name="softmax", temperature=tie) if wanders else Sampler()
        return Fitted(self, to_onnx, stopped, sampler, {"states": len(scores)})

    def solve(
        self, model: EmpiricalModel, landmarks: Landmarks, problem: Problem, seed: int
    ) -> Floats:
        """Pick actions by the pessimistic Q, and value them by the plain Q."""
        visits, state = model.visits, model.state

        def usual(q: Floats) -> Floats:
            return np.asarray((model.usual * q).sum(axis=1, keepdims=True))

        q, start = model.settle(np.zeros(len(state)), lambda q: usual(q)[state, 0])
        elsewhere = (visits * (q - usual(q))).sum(axis=0) / (visits.sum(axis=0) + 1)
        tried, visited = visits > 0, visits.any(axis=1, keepdims=True)
        # In spreads of returns: a clear step below the worst that was tried, and a faint ranking.
        untried = 0.1 * np.tanh(elsewhere) - np.where(visited, 0.5, 0.1)
        haste = STEP * (problem.gamma == 1)  # or dawdling would tie with getting on

        def completed(q: Floats) -> Floats:
            """What a state never tried comes last, in the order that other states suggest."""
            worst = np.where(visited, np.where(tried, q, np.inf).min(axis=1, keepdims=True), 0)
            return np.where(tried, q, worst + untried)

        def pessimistic(q: Floats) -> Floats:
            return completed(posterior.lower_bound(q, self.pessimism) - haste)

        def offered(q: Floats) -> Floats:
            return np.where(model.available, q[state], -np.inf)

        values = start
        for _ in range(1 if problem.one_step else PLANS):
            posterior = Posterior.flat(model, values).spread_by(q).fitted(q, landmarks, seed)
            posterior = replace(posterior, spread=posterior.spread / max(self.shrinkage, STEP))
            q, values = model.settle(start, lambda q: offered(pessimistic(q)).max(axis=1))
        chosen = offered(ranks := pessimistic(q)).argmax(axis=1)
        q, _ = model.settle(start, lambda q: completed(q)[state, chosen])
        if problem.one_step:  # the value of a single visit is that customer's own reward
            rewards = rounded(problem.offset + problem.scale * q, 10 * problem.scale)
            q = np.where(visits == 1, (rewards - problem.offset) / problem.scale, q)
        return in_order(completed(q), ranks)
