"""Bases with one feature for each state, which makes LSPI exact."""

import math

import numpy as np

from nextbest.arrays import Flags, Floats, Indices
from nextbest.errors import InputError
from nextbest.features.graph import Graph
from nextbest.learners.lspi.basis import Basis, Features, as_matrix, checked_size, double, ones_at
from nextbest.learners.lspi.checks import whole
from nextbest.learners.lspi.samples import States


class OneHot(Basis):
    """A feature for each state, where states are whole numbers from 0.

    Args:
        *counts: How many values each column has.

    Example:
        >>> lspi.fit(samples, lspi.OneHot(2), 2).weights.shape
        (2, 2)
    """

    def __init__(self, *counts: int) -> None:
        self.counts = [whole("A count of states", count) for count in counts or [0]]
        self.size = checked_size(math.prod(self.counts))

    def __call__(self, states: States) -> Features:
        return ones_at(self.cells(states)[:, None], self.size)

    def cells(self, states: States) -> Indices:
        matrix = as_matrix(states, len(self.counts))
        wrong = (matrix < 0) | (matrix >= self.counts) | (matrix != np.floor(matrix))
        if wrong.any():
            row, column = np.argwhere(wrong)[0]
            raise InputError(
                f"A state holds {matrix[row, column]:g}, but this OneHot takes whole numbers from "
                f"0 to {self.counts[column] - 1}. Number the states from 0, or raise the count."
            )
        return np.asarray(np.ravel_multi_index(tuple(matrix.T.astype(np.intp)), self.counts))


class Lookup(Basis):
    """One feature for each distinct row of `states`, after feature 0 for all other rows.

    A column of codes must match. Any other column counts as its nearest known value.
    A row is found by its key: a random multiple of each code, plus a random step at each border
    between values that it lies above. Keys span 62 bits, so two rows all but never share one.
    """

    def __init__(self, states: Floats, codes: Flags) -> None:
        random, states = np.random.default_rng(0), states.astype(np.float64)
        known = [np.unique(column) for column in states.T]
        self.borders = [
            (values[:-1] + values[1:])[: 0 if code else None] / 2
            for values, code in zip(known, codes, strict=True)
        ]
        largest = 2**62 // (sum(map(len, self.borders)) + int(codes.sum()) * 2**20 + 1)
        self.steps = [random.integers(largest, size=len(borders)) for borders in self.borders]
        self.multiples = codes * random.integers(largest, size=len(codes))
        self.keys, first = np.unique(self._keys(states), return_index=True)
        self.states = states[first]
        self.size = len(first) + 1

    def _keys(self, states: Floats) -> Indices:
        keys = np.zeros(len(states), np.int64)
        for index, column in enumerate(states.T):
            if self.multiples[index]:
                keys += column.astype(np.int64) * self.multiples[index]
            else:
                climbed = np.concatenate([[0], self.steps[index].cumsum()])
                keys += climbed[np.searchsorted(self.borders[index], column)]
        return keys

    def __call__(self, states: States) -> Features:
        return ones_at(self.cells(states)[:, None], self.size)

    def cells(self, states: States) -> Indices:
        keys = self._keys(states)
        places = np.searchsorted(self.keys, keys).clip(max=len(self.keys) - 1)
        return np.where(self.keys[places] == keys, places + 1, 0)

    def one(self) -> Floats:
        return np.ones(self.size)

    def to_onnx(self, graph: Graph, states: str, weights: Floats) -> str:
        terms, factors = [graph.cast(states, np.int64)], [self.multiples, *self.steps]
        owners = np.repeat(np.arange(len(self.borders)), [len(each) for each in self.borders])
        if len(owners):
            values = graph.op("Gather", states, graph.integers(owners), axis=1)
            above = graph.op("Greater", values, double(graph, np.concatenate(self.borders)))
            terms.append(graph.cast(above, np.int64))
        keys = graph.op(
            "MatMul", graph.join(terms), graph.integers(np.concatenate(factors)[:, None])
        )
        places = graph.op(
            "LabelEncoder",
            graph.op("Squeeze", keys, graph.integers([1])),
            domain="ai.onnx.ml",
            keys_int64s=self.keys.tolist(),
            values_int64s=list(range(1, self.size)),
            default_int64=0,
        )
        return graph.op("Gather", double(graph, weights.T), places)
