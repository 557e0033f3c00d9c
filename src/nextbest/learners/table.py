"""`table`: value iteration on the counted transitions between distinct states.

Each pair's advantage is shrunk by empirical Bayes, and lowered by a share of its standard error.
A state that the log never met borrows from the nearest ones.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import polars as pl
from numpy.typing import NDArray
from pydantic import Field
from scipy import sparse

from nextbest import memory
from nextbest.arrays import Floats, Indices, Matrix
from nextbest.data.privacy import FEWEST_CUSTOMERS, rounded, rounded_states
from nextbest.errors import counted
from nextbest.learners.dataset import Dataset
from nextbest.learners.examples import FEW_STATES, MOST_STATES, distinct, repeated_share
from nextbest.learners.learner import Fitted, Learner, Task
from nextbest.learners.problem import Problem
from nextbest.policy.features.encoder import Encoder
from nextbest.policy.features.graph import ROWS, Graph, Outputs
from nextbest.progress import advance

MOST_GROUPS = 500
BLUR = 0.1  # states this much further than the nearest, in squared distance, still count


@dataclass(frozen=True, eq=False)
class Landmarks:
    """States as points. Labels that are held as codes become points too, all about as far apart."""

    encoder: Encoder
    states: Matrix
    visits: Indices
    exact: bool  # else the rows do not repeat, and each landmark stands for the rows near it

    def _directions(self) -> dict[int, Floats]:
        """For each slot of codes, a unit vector for each; "other" lies in the middle of them."""
        found = {}
        for index, slot in enumerate(self.encoder.slots):
            if slot.ids and not slot.pooled:
                vectors = np.random.default_rng(index).normal(size=(slot.ids, 8))
                found[index] = vectors / np.linalg.norm(vectors, axis=1, keepdims=True)
                found[index][0] = 0
        return found

    def _points(self, states: Matrix) -> Floats:
        coded = [table[states[:, at].astype(int)] for at, table in self._directions().items()]
        return np.hstack([states[:, : self.encoder.dense].astype(float), *coded])

    def nearest(self, states: Matrix) -> Indices:
        first, sort, _ = distinct(states)
        marks, points = self._points(self.states), self._points(states[first])
        lengths, chunks = (marks**2).sum(axis=1), np.array_split(points, len(points) // 512 + 1)
        return np.concatenate([(lengths - 2 * rows @ marks.T).argmin(1) for rows in chunks])[sort]

    def to_onnx(self, graph: Graph, state: str, values: Floats) -> str:
        """A known state's own row of `values`. Any other gets a mean of the nearest rows."""

        def double(numbers: Floats | float) -> str:
            return graph.constant(numbers, np.float64)  # states may lie very close together

        parts = [graph.cast(graph.columns(state, 0, self.encoder.dense), np.float64)]
        for at, table in self._directions().items():
            codes = graph.cast(graph.op("Gather", state, graph.integers(at), axis=1), np.int64)
            parts.append(graph.op("Gather", double(table), codes))
        point, marks, axis = graph.join(parts), self._points(self.states), graph.integers([1])
        # Squared distances, less the point's own squared length.
        far = graph.op("Gemm", point, double(-2 * marks.T), double((marks**2).sum(axis=1)))
        least = graph.op("ReduceMin", far, axis)
        gap = graph.op("Abs", graph.op("Add", least, graph.op("ReduceSumSquare", point, axis)))
        bandwidth = graph.op("Add", graph.op("Mul", gap, double(BLUR)), double(1e-12))
        behind = graph.cast(graph.op("Sub", least, far), np.float32)
        logits = graph.op("Div", behind, graph.cast(bandwidth, np.float32))
        weights = graph.op("Softmax", graph.op("Add", logits, np.log(self.visits)))
        return graph.op("MatMul", weights, values)


def find_landmarks(encoder: Encoder, states: Matrix, rows_each: int, seed: int) -> Landmarks:
    """The commonest states. Where rows do not repeat, the means of groups of about `rows_each`.

    Landmarks are stored with the policy, so none may be one customer's row. Numbers are rounded,
    and states do not count as repeating where a number has many values of a few rows each.
    """
    states, dense = states.copy(), encoder.dense
    counts = (np.unique(column, return_counts=True)[1] for column in states.T[:dense])
    personal = any(len(each) > FEW_STATES and np.median(each) < FEWEST_CUSTOMERS for each in counts)
    states[:, :dense] = rounded_states(states[:, :dense])
    first, _, sizes = distinct(states[:, : encoder.plain])
    if not personal and (len(first) <= FEW_STATES or repeated_share(sizes) >= 0.5):
        kept = np.argsort(-sizes, kind="stable")[:MOST_STATES]
        return Landmarks(encoder, states[first[kept]], sizes[kept], exact=True)
    count = np.clip(len(first) // rows_each, 1, MOST_GROUPS)
    marks = states[np.random.default_rng(seed).choice(first, count, replace=False)]
    group = Landmarks(encoder, marks, np.ones(count, np.intp), exact=False).nearest(states[first])
    sizes, sums = np.bincount(group, minlength=count), np.zeros((count, dense))
    np.add.at(sums, group, states[first, :dense])
    marks[:, :dense] = sums / np.maximum(sizes, 1)[:, None]
    marks = marks[sizes >= min(FEWEST_CUSTOMERS, sizes.max())]
    return Landmarks(encoder, marks, np.ones(len(marks), np.intp), exact=False)


MOST_SWEEPS, MOST_WORK = 3_000, 2e9  # the second in cells times sweeps
POOLED = 20  # a state's noise is judged as if it also had this many visits like the rest
MOST_PRIOR = 100  # visits
MOST_SHRUNK = 3  # standard errors, so that a plain difference is never explained away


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

    def noise(self, values: Floats) -> Floats:
        """For each state, the deviation of one visit's outcome from its pair's mean."""
        later = self.discount * values[self.successor]
        squares = self.mean(self.square + 2 * self.reward * later + later**2)
        spread = (self.visits * np.maximum(squares - self.mean(self.reward + later) ** 2, 0)).sum(1)
        free = np.maximum(self.visits - 1, 0).sum(axis=1)
        pooled = spread.sum() / max(free.sum(), 1)
        return np.asarray(np.sqrt((spread + POOLED * pooled) / (free + POOLED))[:, None])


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


def prior_visits(advantage: Floats, visits: Floats, noise: Floats) -> float:
    """How many visits it takes to tell as much about an action as its neighbours already do.

    This is empirical Bayes, with a t distribution so that a few stark states do not decide it.
    """
    others = 1 - visits / np.maximum(visits.sum(axis=1, keepdims=True), 1)
    usable = (visits > 0) & (others > 0) & (noise > 1e-6)
    if not usable.any():
        return 0.0
    squares = (advantage / np.maximum(noise, 1e-6))[usable] ** 2 / others[usable]

    def surprise(prior: float) -> float:
        variance = 1 / visits[usable] + 1 / prior
        return float((np.log(variance) + 9 * np.log1p(squares / variance / 8)).sum())

    # Among few pairs the estimate is itself noisy, and is kept low.
    return float(min(np.geomspace(0.01, min(10 * usable.sum(), MOST_PRIOR), 40), key=surprise))


def in_order(values: Floats, ranks: Floats) -> Floats:
    """`values`, each lowered as far as it takes for them to rank as `ranks` do."""
    order = np.argsort(-ranks, axis=1, kind="stable")
    steps = 1e-4 * np.arange(values.shape[1])
    falling = np.minimum.accumulate(np.take_along_axis(values, order, 1) + steps, axis=1) - steps
    return np.take_along_axis(falling, order.argsort(axis=1), 1)


class Tabular(Learner):
    name: str = "table"
    pessimism: float = Field(0.25, ge=0)  # standard errors taken off each pair's value
    shrinkage: float = Field(0.5, ge=0)  # toward the state's mean; 1 is plain empirical Bayes

    def fit(self, task: Task) -> Fitted:
        data, seed = task.data, task.seed
        problem = data.problem
        states = data.sample(seed=seed).states["state"]
        landmarks = find_landmarks(problem.encoder, states, 30 * problem.action_count, seed)
        del states
        values = self.solve(count(data, landmarks), problem)
        scores = problem.offset - problem.base + problem.scale * values

        def to_onnx(graph: Graph, state: str) -> Outputs:
            found = problem.untried_last_to_onnx(graph, landmarks.to_onnx(graph, state, scores))
            return {"scores": (found, (ROWS, "actions"))}

        stopped = f"Counted what followed each action in {counted(len(scores), 'distinct state')}."
        if not landmarks.exact:
            stopped = (
                "The rows do not repeat, so the table pools like rows, in "
                f"{counted(len(scores), 'group')}. The learner trees would probably do better."
            )
        return Fitted(self, to_onnx, stopped, details={"states": len(scores)})

    def solve(self, model: EmpiricalModel, problem: Problem) -> Floats:
        """Pick actions by the pessimistic Q, and value them by the plain Q."""
        visits, state = model.visits, model.state
        behaviour = visits / np.maximum(visits.sum(axis=1, keepdims=True), 1)

        def usual(q: Floats) -> Floats:
            return np.asarray((behaviour * q).sum(axis=1, keepdims=True))

        q, values = model.settle(np.zeros(len(state)), lambda q: usual(q)[state, 0])
        noise, advantage = model.noise(values), q - usual(q)
        error = noise / np.sqrt(np.maximum(visits, 1))
        prior = self.shrinkage * prior_visits(advantage, visits, noise)
        doubt, limit = prior / np.maximum(visits + prior, 1), MOST_SHRUNK * error
        # Without a discount, dawdling would tie with getting on.
        penalty = self.pessimism * error + 1e-4 * (problem.gamma == 1)
        elsewhere = (visits * advantage).sum(axis=0) / (visits.sum(axis=0) + 1)
        tried, visited = visits > 0, visits.any(axis=1, keepdims=True)
        # In spreads of returns: a clear step below the worst that was tried, and a faint ranking.
        untried = 0.1 * np.tanh(elsewhere) - np.where(visited, 0.5, 0.1)

        def completed(q: Floats) -> Floats:
            """What a state never tried comes last, in the order that other states suggest."""
            worst = np.where(visited, np.where(tried, q, np.inf).min(axis=1, keepdims=True), 0)
            return np.where(tried, q, worst + untried)

        def pessimistic(q: Floats) -> Floats:
            return completed(q - np.clip(doubt * (q - usual(q)), -limit, limit) - penalty)

        def offered(q: Floats) -> Floats:
            return np.where(model.available, q[state], -np.inf)

        ranks = pessimistic(model.settle(values, lambda q: offered(pessimistic(q)).max(axis=1))[0])
        chosen = offered(ranks).argmax(axis=1)
        q, _ = model.settle(values, lambda q: completed(q)[state, chosen])
        if problem.one_step:  # the value of a single visit is that customer's own reward
            rewards = rounded(problem.offset + problem.scale * q, 10 * problem.scale)
            q = np.where(visits == 1, (rewards - problem.offset) / problem.scale, q)
        return in_order(completed(q), ranks)
