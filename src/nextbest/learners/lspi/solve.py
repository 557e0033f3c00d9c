"""Solving A w = b by the method that suits its size."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, get_args

import numpy as np
from scipy import linalg, sparse
from scipy.sparse.csgraph import structural_rank
from scipy.sparse.linalg import LinearOperator, gcrotmk, splu

from nextbest.arrays import Floats
from nextbest.errors import InputError, TrainingError, suggestion
from nextbest.learners.lspi.checks import check_room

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
