"""Bases over numbers that lie between `low` and `high`, one of each for every column."""

import math
from collections.abc import Sequence
from itertools import combinations_with_replacement
from typing import Any, NamedTuple

import numpy as np

from nextbest.arrays import Floats, Indices
from nextbest.errors import InputError
from nextbest.policy.features.graph import Graph
from nextbest.rl.lspi.basis import Basis, Features, as_matrix, checked_size, double, ones_at
from nextbest.rl.lspi.samples import States, numbers, whole


class Ramp(NamedTuple):
    """(x - centre) * factor, where x is a column held between `low` and `high`."""

    column: int
    low: float
    high: float
    centre: float = 0.0
    factor: float = 1.0
    bends: bool = False  # whether it covers only one side of the column's range


class Products(Basis):
    """Each feature is the product of some ramps. The product of none is the constant."""

    def __init__(self, width: int, ramps: Sequence[Ramp], terms: Sequence[Sequence[int]]) -> None:
        self.width, self.ramps, self.terms, self.size = width, ramps, terms, len(terms)
        # Short terms are filled up with a last ramp that is always 1.
        degree = max(1, *map(len, terms))
        factors = np.array([[*term, *[len(ramps)] * (degree - len(term))] for term in terms]).T
        used, self._factors = np.unique(factors, return_inverse=True)
        table = np.array([*ramps, Ramp(0, 1, 1)])[used].T
        self._columns, self._shapes = table[0].astype(np.intp), table[1:5]

    def __call__(self, states: States) -> Features:
        low, high, centre, factor = self._shapes
        ramps = as_matrix(states, self.width).take(self._columns, axis=1)
        ramps.clip(low, high, out=ramps)
        ramps -= centre
        ramps *= factor
        features = ramps.take(self._factors[0], axis=1)
        for picks in self._factors[1:]:
            features *= ramps.take(picks, axis=1)
        return features

    def to_onnx(self, graph: Graph, states: str, weights: Floats) -> str:
        ramps = graph.op("Gather", states, graph.integers(self._columns), axis=1)
        for kind, values in zip(("Max", "Min", "Sub", "Mul"), self._shapes, strict=True):
            ramps = graph.op(kind, ramps, double(graph, values))
        features, *others = (
            graph.op("Gather", ramps, graph.integers(picks), axis=1) for picks in self._factors
        )
        for other in others:
            features = graph.op("Mul", features, other)
        return graph.op("MatMul", features, double(graph, weights.T))


class Polynomial(Products):
    """Products of the columns, by rising degree, once each is mapped to [-1, 1].

    Args:
        low: The lowest value of each column.
        high: The highest.
        degree: The most columns in a product.

    Example:
        >>> lspi.fit(samples, lspi.Polynomial(0, 1, degree=1), 2).act([0, 1]).tolist()
        [1, 1]
    """

    def __init__(self, low: Any, high: Any, degree: int = 2) -> None:
        low, high = _bounds(low, high)
        checked_size(math.comb(len(low) + whole("degree", degree, 0), degree), dense=True)
        shapes = zip(low, high, (low + high) / 2, 2 / (high - low), strict=True)
        ramps = [Ramp(column, *shape) for column, shape in enumerate(shapes)]
        powers = (combinations_with_replacement(range(len(low)), n) for n in range(degree + 1))
        super().__init__(len(low), ramps, [term for terms in powers for term in terms])


class Radial(Basis):
    """A constant, and then Gaussians on a grid.

    Args:
        low: The lowest value of each column.
        high: The highest.
        count: How many centres each column has.
        width: Their standard deviation; by default, the distance between centres.

    Example:
        >>> lspi.fit(samples, lspi.Radial(0, 1, count=3), 2).weights.shape
        (2, 4)
    """

    def __init__(self, low: Any, high: Any, count: Any = 3, width: Any = None) -> None:
        low, high = _bounds(low, high)
        counts = _counts(count, len(low))
        self.size = checked_size(1 + math.prod(counts), dense=True)
        if width is None:
            width = (high - low) / np.maximum(np.array(counts) - 1, 1)
        self.width = _for_each("width", numbers("width", width), len(low))
        if (self.width <= 0).any():
            raise InputError(f"width is {width}, but must be above 0.")
        self.middle = (low + high) / 2
        axes = [np.linspace(-1, 1, n) if n > 1 else [0.0] for n in counts]
        grid = np.stack(np.meshgrid(*axes, indexing="ij"), axis=-1).reshape(-1, len(low))
        self._grid = grid * (high - low) / 2 / self.width  # in widths from the middle
        self.centres = self.middle + self._grid * self.width

    def _exponents(self, states: States) -> Floats:
        at = (as_matrix(states, len(self.middle)) - self.middle) / self.width
        exponents: Floats = at @ self._grid.T
        exponents -= (self._grid**2).sum(axis=1) / 2
        exponents -= (at**2).sum(axis=1, keepdims=True) / 2
        return exponents

    def __call__(self, states: States) -> Features:
        features = np.ones((len(states), self.size))
        np.exp(self._exponents(states), out=features[:, 1:])
        return features

    def cells(self, states: States) -> Indices:
        """The nearest centre."""
        return np.asarray(1 + self._exponents(states).argmax(axis=1))

    def to_onnx(self, graph: Graph, states: str, weights: Floats) -> str:
        at = graph.op("Sub", states, double(graph, self.middle))
        at = graph.op("Div", at, double(graph, self.width))
        slopes = np.vstack([self._grid.T, np.full(self._grid.T.shape, -0.5)])
        both = graph.join([at, graph.op("Mul", at, at)])
        exponents = graph.op("MatMul", both, double(graph, slopes))
        exponents = graph.op("Sub", exponents, double(graph, (self._grid**2).sum(axis=1) / 2))
        values = graph.op("MatMul", graph.op("Exp", exponents), double(graph, weights[:, 1:].T))
        return graph.op("Add", values, double(graph, weights[:, 0]))


class Tiles(Basis):
    """Shifted grids. A state lies in one tile of each.

    Args:
        low: The lowest value of each column.
        high: The highest.
        count: How many tiles each column has.
        tilings: How many grids there are.

    Example:
        >>> lspi.fit(samples, lspi.Tiles(0, 1, count=4, tilings=2), 2).act([0, 1]).tolist()
        [1, 1]
    """

    def __init__(self, low: Any, high: Any, count: Any = 8, tilings: int = 8) -> None:
        self.low, self.high = _bounds(low, high)
        self.counts, tilings = _counts(count, len(self.low)), whole("tilings", tilings)
        self.size = checked_size(tilings * math.prod(self.counts))
        # The grids overhang the range by the largest shift. `high` itself stays in the last tile.
        spans = np.array(self.counts) - (tilings - 1) / tilings - 1e-9
        self.scale = spans / (self.high - self.low)
        # Shifts by odd multiples keep the grids from lining up along the diagonal.
        odd = 2 * np.arange(len(self.low)) + 1
        self.shifts = np.arange(tilings)[:, None] * odd % tilings / tilings
        self.strides = np.cumprod([1, *self.counts[:0:-1]])[::-1]
        self.starts = np.arange(tilings) * math.prod(self.counts)

    def _places(self, states: States, tilings: slice) -> Indices:
        columns = np.ascontiguousarray(as_matrix(states, len(self.low)).T)
        at = (columns.clip(self.low[:, None], self.high[:, None]).T - self.low) * self.scale
        # A row for each tiling, since NumPy is slow along a short last axis.
        places = np.repeat(self.starts[tilings, None].astype(np.int32), len(at), axis=1)
        for row, shifts in zip(places, self.shifts[tilings], strict=True):
            for column, shift, stride in zip(at.T, shifts, self.strides.tolist(), strict=True):
                row += (column + shift).astype(np.int32) * stride
        return np.asarray(places.T)

    def __call__(self, states: States) -> Features:
        return ones_at(self._places(states, slice(None)), self.size)

    def cells(self, states: States) -> Indices:
        """The tile of the first grid."""
        return self._places(states, slice(1))[:, 0]

    def one(self) -> Floats:
        return np.full(self.size, 1 / len(self.starts))

    def centre(self, feature: int) -> Floats:
        tiling, *tile = np.unravel_index(feature, (len(self.starts), *self.counts))
        return np.asarray(self.low + (np.array(tile) + 0.5 - self.shifts[tiling]) / self.scale)

    def to_onnx(self, graph: Graph, states: str, weights: Floats) -> str:
        steps = ("Max", self.low), ("Min", self.high), ("Sub", self.low), ("Mul", self.scale)
        for kind, values in steps:
            states = graph.op(kind, states, double(graph, values))
        shifted = graph.op("Unsqueeze", states, graph.integers([1]))
        tiles = graph.cast(graph.op("Add", shifted, double(graph, self.shifts)), np.int64)
        places = graph.op("MatMul", tiles, graph.integers(self.strides[:, None]))
        places = graph.op("Add", places, graph.integers(self.starts[:, None]))
        values = graph.op("Gather", double(graph, weights.T), places)
        return graph.op("ReduceSum", values, graph.integers([1, 2]), keepdims=0)


def _bounds(low: Any, high: Any) -> tuple[Floats, Floats]:
    low, high = numbers("low", low), numbers("high", high)
    columns = max(low.size, high.size, 1)
    low, high = _for_each("low", low, columns), _for_each("high", high, columns)
    if (low >= high).any():
        raise InputError(f"low is {low} and high is {high}, but each low must be below its high.")
    return low, high


def _counts(count: Any, columns: int) -> list[int]:
    return [whole("count", each) for each in _for_each("count", count, columns).tolist()]


def _for_each(name: str, values: Any, columns: int) -> Floats:
    if np.shape(values) not in ((), (1,), (columns,)):
        raise InputError(f"{name} is {values}. Give one number, or one for each of the columns.")
    return np.broadcast_to(values, columns)
