"""What a basis is; those made of a function or of other bases; and those over labels.

A basis with one feature for each state makes LSPI exact.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from scipy import sparse

from nextbest.arrays import Flags, Floats, Indices
from nextbest.errors import InputError
from nextbest.policy.features.graph import Graph
from nextbest.rl.lspi.samples import (
    BYTES_PER_ENTRY,
    BYTES_PER_WEIGHT,
    States,
    check_room,
    figure,
    numbers,
    whole,
)

Features = Any  # a float64 array or CSR matrix: a row for each state, a column for each feature
FEWER = "Use fewer columns, a lower degree or a coarser grid."


class Basis(ABC):
    """Features of states. Each action has its own block of `size` weights for them."""

    size: int

    @abstractmethod
    def __call__(self, states: States) -> Features: ...

    def cells(self, states: States) -> Indices:
        """For each state a number below `size`, by which R-max counts its visits."""
        raise InputError(
            f"R-max counts visits by cell, and a {type(self).__name__} basis has no cells. "
            "Give RMax cells=Tiles(...) or cells=OneHot(...)."
        )

    def one(self) -> Floats:
        """Weights that value every state at 1. Unless overridden, feature 0 is the constant."""
        return np.eye(1, self.size).ravel()

    def to_onnx(self, graph: Graph, states: str, weights: Floats) -> str:
        """The values of rows and actions, in double precision like `states`."""
        raise InputError(f"A {type(self).__name__} basis cannot be exported.")


class Custom(Basis):
    """A basis of your own. It is not exported.

    Args:
        function: Takes many states, and gives an array or a sparse matrix of their features.
        size: How many features it gives.

    Example:
        >>> import numpy as np
        >>> line = lspi.Custom(lambda states: np.column_stack([np.ones(len(states)), states]), 2)
        >>> lspi.fit(samples, line, 2).act([0, 1]).tolist()
        [1, 1]
    """

    def __init__(self, function: Callable[[States], Any], size: int) -> None:
        self.function, self.size = function, checked_size(whole("size", size))

    def __call__(self, states: States) -> Features:
        features, name = self.function(states), "The result of the basis function"
        if sparse.issparse(features):
            features = sparse.csr_array(features, dtype=np.float64)
            numbers(name, features.data)
        else:
            features = numbers(name, features)
        if features.shape != (len(states), self.size):
            raise InputError(
                f"{name} has shape {features.shape}, not {(len(states), self.size)}. It is given "
                "many states at once, and must return one row of features for each."
            )
        return features


class Joined(Basis):
    """The features of several bases side by side. Each sees its own columns of the state."""

    def __init__(self, parts: Sequence[tuple[Basis, Sequence[int]]]) -> None:
        self.parts = [(basis, list(columns)) for basis, columns in parts]
        self.size = sum(basis.size for basis, _ in parts)

    def __call__(self, states: States) -> Features:
        blocks = [basis(states[:, columns]) for basis, columns in self.parts]
        if len(blocks) == 1:
            return blocks[0]
        if any(map(sparse.issparse, blocks)):
            return sparse.hstack([sparse.csr_array(block) for block in blocks], format="csr")
        return np.hstack(blocks)

    def cells(self, states: States) -> Indices:
        basis, columns = self.parts[0]
        return basis.cells(states[:, columns])

    def one(self) -> Floats:
        first = self.parts[0][0]
        return np.pad(first.one(), (0, self.size - first.size))

    def to_onnx(self, graph: Graph, states: str, weights: Floats) -> str:
        total, start = "", 0
        for basis, columns in self.parts:
            seen = graph.op("Gather", states, graph.integers(columns), axis=1)
            values = basis.to_onnx(graph, seen, weights[:, start : start + basis.size])
            total, start = graph.op("Add", total, values) if total else values, start + basis.size
        return total


def checked_size(size: int, dense: bool = False) -> int:
    needed = size * BYTES_PER_WEIGHT + dense * size**2 * BYTES_PER_ENTRY
    check_room(needed, f"A basis of {figure(size)} features", FEWER)
    return size


def as_matrix(states: States, columns: int) -> Floats:
    matrix = numbers("state", states)
    matrix = matrix[:, None] if matrix.ndim == 1 else matrix
    if matrix.shape[1:] != (columns,):
        raise InputError(
            f"The states have shape {np.shape(states)}, but the basis takes rows of {columns}. "
            "Give one row for each state, and build the basis for as many columns."
        )
    return matrix


def ones_at(places: Indices, size: int) -> Features:
    """A sparse matrix that has a 1 at each row's places."""
    rows, each = places.shape
    index = np.int32 if max(size, places.size) < 2**31 else np.int64
    starts = np.arange(rows + 1, dtype=index) * each
    content = np.ones(places.size), places.astype(index, copy=False).ravel(), starts
    return sparse.csr_array(content, shape=(rows, size))


def double(graph: Graph, values: Any) -> str:
    return graph.constant(values, np.float64)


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
