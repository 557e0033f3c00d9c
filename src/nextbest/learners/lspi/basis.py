"""What a basis is, and the two that are made of other things: a function, and other bases."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from scipy import sparse

from nextbest.arrays import Floats, Indices
from nextbest.errors import InputError
from nextbest.features.graph import Graph
from nextbest.learners.lspi.checks import (
    BYTES_PER_ENTRY,
    BYTES_PER_WEIGHT,
    check_room,
    figure,
    numbers,
    whole,
)
from nextbest.learners.lspi.samples import States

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
