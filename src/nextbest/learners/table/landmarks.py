"""The states that a table keeps apart. One that the log never met borrows from the nearest."""

from dataclasses import dataclass

import numpy as np

from nextbest.arrays import Floats, Indices, Matrix
from nextbest.data.privacy import FEWEST_CUSTOMERS, rounded_states
from nextbest.learners.examples import FEW_STATES, MOST_STATES, distinct, repeated_share
from nextbest.policy.features.encoder import Encoder
from nextbest.policy.features.graph import Graph

MOST_GROUPS = 500
BLUR = 0.1  # states this much further than the nearest, in squared distance, still count
ROUNDED = 1e-4  # the squared distance in each slot by which rounding may move a landmark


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

    def to_onnx(self, graph: Graph, state: str, values: Floats) -> tuple[str, str]:
        """A known state's own row of `values`, or else a mean of the nearest, and which it is."""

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
        is_known = graph.op("Less", gap, double(ROUNDED * marks.shape[1]))
        return graph.op("MatMul", weights, values), is_known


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
