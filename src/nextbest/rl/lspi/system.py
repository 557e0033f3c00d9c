"""The linear system A w = b of LSTDQ: what samples add to it, and its solvers.

Weight `action * size + feature` is one row of the system.
"""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from hashlib import blake2b
from typing import Any, Literal, NamedTuple, get_args

import numpy as np
from scipy import linalg, sparse
from scipy.sparse.csgraph import structural_rank
from scipy.sparse.linalg import LinearOperator, gcrotmk, splu

from nextbest.arrays import Flags, Floats, Indices
from nextbest.errors import InputError, TrainingError, suggestion
from nextbest.rl.lspi.basis import Basis, Features
from nextbest.rl.lspi.rmax import Tracker, optimistic
from nextbest.rl.lspi.samples import Samples, check_room

Solver = Literal["auto", "dense", "direct", "iterative"]

MOST_DENSE = 500  # weights; so is any system that is a tenth full
MOST_DIRECT = 10_000  # weights; beyond this, the factors may fill in too far
MOST_RESCUED = 2_000_000  # entries of a system that is factored after the iterations stall
MOST_ROUNDS = 40  # of an iterative solve, each of 25 products with A
TOLERANCE = 1e-11
ROUGH = 1e-3  # a residual above this is no solution at all
SINGULAR = 1e14  # a condition number at which rounding swamps the weights


@dataclass(frozen=True, eq=False)
class Solution:
    """What `lstdq` gives: the system A w = b, and how its solve went.

    Attributes:
        A: A sparse matrix, which holds the damping.
        b: The right-hand side.
        w: The weights, one action's after another's.
        method: The solver that was used.
        residual: |A w - b| / |b|.
        iterations: Products with A; 0 for a direct method.
        converged: Whether the solver reached its tolerance.

    Example:
        >>> solution = lspi.lstdq(samples, basis, 2)
        >>> solution.A.shape, solution.converged
        ((4, 4), True)
    """

    A: Any
    b: Floats
    w: Floats
    method: str
    residual: float
    iterations: int
    converged: bool


def singular(what: str = "The system is singular") -> TrainingError:
    return TrainingError(
        f"{what}: some features repeat others, are never seen, or value a loop that never ends. "
        "Raise damping, for example to 0.001 or 1, or use fewer features."
    )


def check_solver(solver: str) -> None:
    if solver not in get_args(Solver):
        raise InputError(f'"{solver}" is not a solver. {suggestion(solver, get_args(Solver))}')


def solve(a: Any, b: Floats, solver: Solver = "auto", start: Floats | None = None) -> Solution:
    """`a` is a sparse matrix or, if it is small, may be an array."""
    if solver not in ("auto", "dense"):
        a = sparse.csr_array(a)
    if not (np.isfinite(a.data if sparse.issparse(a) else a).all() and np.isfinite(b).all()):
        raise TrainingError("The system overflowed. Scale the features or the rewards down.")
    size, method = len(b), solver
    if solver == "auto":
        dense = size <= MOST_DENSE or not sparse.issparse(a) or 10 * a.nnz > size**2
        method = "dense" if dense else "direct" if size <= MOST_DIRECT else "iterative"
    if method == "iterative":
        w, iterations, converged = _iterate(a, b, start)
        if not converged and solver == "auto" and a.nnz <= MOST_RESCUED:
            method = "direct"
    if method != "iterative":
        w, iterations, converged = _factor(a, b, method == "dense"), 0, True
    residual = float(linalg.norm(a @ w - b, check_finite=False) / (linalg.norm(b) or 1))
    if not residual < ROUGH:
        raise singular("The system is too close to singular to be solved")
    return Solution(a, b, w, method, residual, iterations, converged)


def _factor(a: Any, b: Floats, dense: bool) -> Floats:
    # With a unit diagonal, the test for singularity does not depend on the features' units.
    unit = 1 / np.sqrt(diagonal(a))
    divide: Callable[[Floats], Floats]
    if dense:
        check_room(24 * len(b) ** 2, f"A dense solve of {len(b):,} weights", 'Use solver "auto".')
        scaled = (a.toarray() if sparse.issparse(a) else a) * unit * unit[:, None]
        with warnings.catch_warnings(action="ignore", category=linalg.LinAlgWarning):
            divide = partial(linalg.lu_solve, linalg.lu_factor(scaled), check_finite=False)
    else:
        scaled = sparse.csc_array(sparse.diags_array(unit) @ a @ sparse.diags_array(unit))
        if structural_rank(scaled) < len(b):  # SuperLU would print errors of its own
            raise singular()
        try:
            divide = splu(scaled).solve
        except RuntimeError:
            raise singular() from None
    probe = np.random.default_rng(0).standard_normal(len(b))
    if not np.abs(divide(probe)).max() * abs(scaled).sum(axis=1).max() < SINGULAR:
        raise singular()
    return unit * divide(unit * b)


def _iterate(a: Any, b: Floats, start: Floats | None) -> tuple[Floats, int, bool]:
    if not np.diff(a.indptr).all():
        raise singular()
    products = 0

    def times(vector: Floats) -> Floats:
        nonlocal products
        products += 1
        return np.asarray(a @ vector)

    w, unfinished = gcrotmk(
        LinearOperator(a.shape, times, dtype=float),
        b,
        start,
        rtol=TOLERANCE,
        maxiter=MOST_ROUNDS,
        M=sparse.diags_array(1 / diagonal(a)),
        m=25,
        k=10,
    )
    return w, products, not unfinished


def diagonal(a: Any) -> Floats:
    """The size of each weight's own entry, or 1 where it has none."""
    sizes = np.abs(a.diagonal())
    return np.where(sizes > 0, sizes, 1.0)


TIE = 1e-11  # values this close, in proportion, differ by rounding alone
FEWEST_DENSE = 16  # features; with fewer and many actions, one sparse product beats many dense
FEW_ACTIONS, MOST_FULL = 32, 2500  # up to here, dense features fill most of A, so it is an array


def greedy(values: Floats, available: Flags | None = None) -> Indices:
    """The best available action of each row. The first wins a tie, so that ties cannot cycle."""
    if available is not None:
        values = np.where(available, values, -np.inf)
    by_action = np.ascontiguousarray(values.T)  # NumPy is slow along a short axis
    best = by_action.max(axis=0)
    return np.asarray((by_action >= best - TIE * np.abs(best)).argmax(axis=0))


class Pairs(NamedTuple):
    """Rows of Phi, before each is moved into its action's block."""

    features: Features
    action: Indices

    def take(self, rows: Indices) -> "Pairs":
        return Pairs(self.features[rows], self.action[rows])

    def spread(self, actions: int, scale: Floats | None = None) -> Any:
        """Phi itself, with each row times its scale."""
        block = sparse.csr_array(self.features)
        (rows, size), lengths = block.shape, np.diff(block.indptr)
        index = block.indices.dtype if size * actions < 2**31 else np.int64
        places = block.indices + np.repeat((self.action * size).astype(index), lengths)
        values = block.data if scale is None else block.data * np.repeat(scale, lengths)
        return sparse.csr_array((values, places, block.indptr), shape=(rows, size * actions))


def outer_sum(left: Pairs, right: Pairs, scale: Floats, actions: int) -> Any:
    """The sum of scale * phi(left) phi(right)^T over the rows: sparse, unless it is small."""
    size, keys = left.features.shape[1], left.action * actions + right.action
    if sparse.issparse(left.features) or (actions * size > MOST_DENSE and size < FEWEST_DENSE):
        return left.spread(actions, scale).T.tocsr() @ right.spread(actions)
    # Dense features take one matrix product for each block of A.
    order = np.argsort(keys.astype(np.min_scalar_type(actions**2)), kind="stable")
    starts = np.flatnonzero(np.diff(keys[order], prepend=-1))
    blocks, products = keys[order[starts]], np.empty((len(starts), size, size))
    for product, rows in zip(products, np.split(order, starts[1:]), strict=False):
        product[:] = (left.features.take(rows, 0).T * scale[rows]) @ right.features.take(rows, 0)
    shape = actions * size, actions * size
    if actions * size <= (MOST_FULL if actions <= FEW_ACTIONS else MOST_DENSE):
        total = np.zeros((actions, size, actions, size))
        total[blocks // actions, :, blocks % actions] = products
        return total.reshape(shape)
    firsts = np.searchsorted(blocks // actions, np.arange(actions + 1)).astype(np.int32)
    return sparse.bsr_array((products, (blocks % actions).astype(np.int32), firsts), shape).tocsr()


class Design:
    """The features of some samples, which every policy shares."""

    def __init__(self, samples: Samples, basis: Basis, actions: int) -> None:
        features = basis(samples.state)
        if sparse.issparse(features) and features.nnz > len(samples):
            # With like samples side by side, a sparse product finds its rows in the cache.
            first = features.indices.take(features.indptr[:-1], mode="clip")
            rank = (samples.action * basis.size + first) // (1 + basis.size * actions // 2**16)
            order = np.argsort(rank.astype(np.uint16), kind="stable")  # a radix sort
            samples, features = samples[order], features[order]
        self.actions, self.weight, self.reward = actions, samples.weight, samples.reward
        self.here = Pairs(features, samples.action)
        follows = samples.discount > 0
        if samples.next_available is not None:
            follows &= samples.next_available.any(axis=1)
        self.going = np.flatnonzero(follows)
        going = samples if follows.all() else samples[self.going]
        self.there = basis(going.next_state) if len(going) else self.here.features[:0]
        self.discount, self.next_available = going.discount, going.next_available

    def chosen(self, weights: Floats) -> Indices:
        return greedy(self.there @ weights.T, self.next_available)

    def difference(self, chosen: Indices) -> Any:
        """Phi - diag(d) Phi', as a sparse matrix."""
        onward = Pairs(self.there, chosen).spread(self.actions, self.discount)
        lengths = np.zeros(len(self.weight) + 1, onward.indptr.dtype)
        lengths[self.going + 1] = np.diff(onward.indptr)
        phi = self.here.spread(self.actions)
        content = onward.data, onward.indices, lengths.cumsum(dtype=lengths.dtype)
        return phi - sparse.csr_array(content, shape=phi.shape)

    def system(self, chosen: Indices) -> tuple[Any, Floats]:
        """A without its damping, and b."""
        if sparse.issparse(self.here.features):
            weighted = self.here.spread(self.actions, self.weight).T.tocsr()
            return weighted @ self.difference(chosen), weighted @ self.reward
        own = outer_sum(self.here, self.here, self.weight, self.actions)
        rows = np.arange(len(self.weight))
        paid = sparse.csc_array(
            (self.weight * self.reward, self.here.action, np.append(rows, len(rows))),
            shape=(self.actions, len(rows)),
        )
        return own - self._onward(rows[: len(chosen)], chosen), (paid @ self.here.features).ravel()

    def change(self, before: Indices, chosen: Indices) -> Any:
        """What a new policy adds to A. Few rows change their action, so this is quick."""
        rows = np.flatnonzero(before != chosen)
        return self._onward(rows, before) - self._onward(rows, chosen)

    def _onward(self, rows: Indices, chosen: Indices) -> Any:
        origins = self.going[rows]
        there, scale = Pairs(self.there, chosen), self.weight[origins] * self.discount[rows]
        return outer_sum(self.here.take(origins), there.take(rows), scale, self.actions)


class Share(NamedTuple):
    A: Any
    b: Floats | float
    policy: bytes  # a digest of the next actions


class Chunk:
    """A worker's task. It is light until it runs, and keeps its features afterwards if asked."""

    def __init__(self, samples: Samples, basis: Basis, tracker: Tracker | None, keep: bool) -> None:
        self.samples, self.basis, self.tracker, self.keep = samples, basis, tracker, keep
        self._design: Design | None = None

    def share(self, weights: Floats, before: Floats | None) -> Share:
        """Its part of the system under `weights`, less its part under `before` if given."""
        design = self._design
        if design is None:
            samples = optimistic(self.samples, self.tracker) if self.tracker else self.samples
            design = Design(samples, self.basis, len(weights))
            self._design = design if self.keep else None
        chosen = design.chosen(weights)
        digest = blake2b(chosen.astype(np.uint16).tobytes(), digest_size=16).digest()
        if before is None:
            return Share(*design.system(chosen), digest)
        return Share(design.change(design.chosen(before), chosen), 0.0, digest)
