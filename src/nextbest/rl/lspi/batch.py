"""LSTDQ for one policy, and policy iteration, over chunks of samples.

The incremental form takes new samples without solving again, by keeping the inverse of A.
"""

from collections.abc import Callable, Iterable
from concurrent.futures import Executor
from copy import copy
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal

import numpy as np
from scipy import sparse

from nextbest import memory
from nextbest.arrays import Floats, Indices
from nextbest.errors import InputError, counted
from nextbest.progress import advance
from nextbest.rl.lspi.basis import FEWER, Basis
from nextbest.rl.lspi.rmax import RMax, Tracker, optimistic, settled
from nextbest.rl.lspi.samples import (
    BYTES_PER_ENTRY,
    BYTES_PER_WEIGHT,
    Samples,
    States,
    Workers,
    as_states,
    check_actions,
    check_room,
    numbers,
    whole,
    worker_pool,
)
from nextbest.rl.lspi.system import (
    SINGULAR,
    Chunk,
    Design,
    Share,
    Solution,
    Solver,
    check_solver,
    diagonal,
    greedy,
    singular,
    solve,
)

DAMPING = 1e-6
KEPT_CELLS = 20_000_000  # up to here, features are built once for all iterations: about 500 MB
STILL = 1e-9  # weights that move less than this, in proportion, have converged

Chunks = Callable[[], Iterable[Chunk]]  # one pass over the samples
Status = Literal["converged", "cycle", "limit"]


@dataclass(frozen=True, eq=False)
class Model:
    """What `fit` gives.

    Attributes:
        weights: A row for each action.
        status: "converged", "cycle", or "limit" where the iterations ran out.
        iterations: How many were made.
        residual: That of the last solve.
        cycle: How many policies follow one another round, or 0.
        changes: The most that a weight moved in each iteration.

    Example:
        >>> lspi.fit(samples, basis, 2).act([0, 1]).tolist()
        [1, 1]
    """

    basis: Basis = field(repr=False)
    weights: Floats = field(repr=False)
    status: Status
    iterations: int
    residual: float
    cycle: int
    changes: list[float] = field(repr=False)

    def values(self, states: States) -> Floats:
        """Q, with a row for each state and a column for each action."""
        return np.asarray(self.basis(as_states(states)) @ self.weights.T)

    def act(self, states: States, available: Any = None) -> Indices:
        """The best available action of each state."""
        return greedy(self.values(states), available)

    def __str__(self) -> str:
        taken = counted(self.iterations, "iteration")
        if self.status == "converged":
            return f"The policy stopped changing after {taken}."
        cause = f"went round a cycle of {self.cycle} policies" if self.cycle else "had not settled"
        return f"After {taken}, LSPI {cause}. The policy nearest to a fixed point was kept."


def lstdq(
    samples: Samples,
    basis: Basis,
    actions: int,
    policy: Any = None,
    *,
    damping: Any = DAMPING,
    rmax: RMax | None = None,
    solver: Solver = "auto",
    workers: int | None = None,
    executor: Executor | None = None,
    chunk_rows: int | None = None,
) -> Solution:
    """Value one policy, by least-squares temporal differences.

    Args:
        samples: The transitions.
        basis: Turns states into features.
        actions: How many actions there are.
        policy: Weights, for which the policy is greedy; zeros by default.
        damping: What is added to the diagonal of A: one number, or one for each feature.
        rmax: An `RMax`, which makes the system optimistic about what was seldom tried.
        solver: "auto", "dense", "direct" or "iterative".
        workers: How many build the system; the cores by default. No result depends on it.
        executor: Runs those workers, in place of threads.
        chunk_rows: How many samples a worker takes at a time.

    Returns:
        A `Solution`.

    Example:
        >>> lspi.lstdq(samples, basis, 2).w.round(3).ravel().tolist()  # of always taking action 0
        [1.0, 1.0, 0.5, 4.0]
    """
    check_solver(solver)
    chunks = split(samples, basis, actions, tracked(samples, basis, actions, rmax), chunk_rows)
    weights, ridge = as_weights(policy, basis, actions), as_ridge(damping, basis, actions)
    with worker_pool(executor, workers, len(list(chunks()))) as pool:
        a, b, _ = summed(chunks(), pool, weights)
    return solve(sparse.csr_array(a + ridge), np.asarray(b), solver)


def fit(
    samples: Samples,
    basis: Basis,
    actions: int,
    policy: Any = None,
    *,
    iterations: int = 100,
    damping: Any = DAMPING,
    rmax: RMax | None = None,
    solver: Solver = "auto",
    workers: int | None = None,
    executor: Executor | None = None,
    chunk_rows: int | None = None,
) -> Model:
    """Repeat `lstdq` until the policy stops changing, or comes round again.

    Args:
        samples: The transitions.
        basis: Turns states into features.
        actions: How many actions there are.
        policy: The weights to start from; zeros by default.
        iterations: The most that are made.
        damping: What is added to the diagonal of A: one number, or one for each feature.
        rmax: An `RMax`, which makes the system optimistic about what was seldom tried.
        solver: "auto", "dense", "direct" or "iterative".
        workers: How many build the system; the cores by default. No result depends on it.
        executor: Runs those workers, in place of threads.
        chunk_rows: How many samples a worker takes at a time.

    Returns:
        A `Model`.

    Example:
        >>> lspi.fit(samples, basis, 2).status
        'converged'
    """
    check_solver(solver)
    tracker = tracked(samples, basis, actions, rmax)
    chunks = split(samples, basis, actions, tracker, chunk_rows, keep=True)
    weights, ridge = as_weights(policy, basis, actions), as_ridge(damping, basis, actions)
    with worker_pool(executor, workers, len(list(chunks()))) as pool:
        return iterate(chunks, pool, basis, weights, ridge, whole("iterations", iterations), solver)


def iterate(
    chunks: Chunks,
    pool: Workers,
    basis: Basis,
    weights: Floats,
    ridge: Any,
    iterations: int,
    solver: Solver = "auto",
) -> Model:
    a, b, policy = summed(chunks(), pool, weights)
    a, b, seen, tried = a + ridge, np.asarray(b), [policy], []
    changes: list[float] = []

    def result(status: Status, weights: Floats, cycle: int = 0) -> Model:
        return Model(basis, weights, status, len(changes), solution.residual, cycle, changes)

    for done in range(iterations):
        advance("Iterating the policy", done + 1)
        solution = solve(a, b, solver, weights.ravel())
        before, weights = weights, solution.w.reshape(weights.shape)
        changes.append(float(np.abs(weights - before).max()))
        if changes[-1] <= STILL * np.abs(weights).max():
            return result("converged", weights)
        change, _, policy = summed(chunks(), pool, weights, before)
        if policy == seen[-1]:
            return result("converged", weights)
        a = a + change
        # Weights at a fixed point would also solve the system of their own policy.
        tried.append((np.sum((a @ weights.ravel() - b) ** 2 / diagonal(a)), weights))
        if policy in seen:
            length = len(seen) - seen.index(policy)
            return result("cycle", _nearest(tried[-length:]), length)
        seen.append(policy)
    return result("limit", _nearest(tried))


def _nearest(tried: list[tuple[Any, Floats]]) -> Floats:
    return min(tried, key=lambda each: each[0])[1]


def summed(
    chunks: Iterable[Chunk], pool: Workers, weights: Floats, before: Floats | None = None
) -> Share:
    shares = pool.map(partial(Chunk.share, weights=weights, before=before), chunks)
    a, b, policy = next(shares)
    for share in shares:
        a, b, policy = a + share.A, b + share.b, policy + share.policy
    return Share(a, b, policy)


def split(
    samples: Samples,
    basis: Basis,
    actions: int,
    tracker: Tracker | None = None,
    rows: int | None = None,
    keep: bool = False,
) -> Chunks:
    """Chunks of a size that the samples alone decide, after a check that A will fit."""
    if not len(samples):
        raise InputError("There are no samples to learn from. Give at least one.")
    first = basis(samples.state[:1])
    active = first.nnz if sparse.issparse(first) else basis.size
    blocks = actions + min(actions * (actions - 1), int(np.count_nonzero(samples.discount)))
    needed = blocks * active**2 * BYTES_PER_ENTRY + basis.size * actions * BYTES_PER_WEIGHT
    check_room(needed, f"A basis of {basis.size:,} features for {actions:,} actions", FEWER)
    cells = (active + actions) * (actions if tracker else 1)
    step = max(memory.SMALL_SAMPLE // cells, 1) if rows is None else whole("chunk_rows", rows)
    keep = keep and len(samples) * cells <= KEPT_CELLS
    return [Chunk(part, basis, tracker, keep) for part in samples.slices(step)].copy


def tracked(samples: Samples, basis: Basis, actions: int, rmax: RMax | None) -> Tracker | None:
    """Check the samples against the actions, and count their visits if R-max is to be used."""
    check_actions(samples, whole("actions", actions))
    if not isinstance(basis, Basis):
        raise InputError(f"{basis!r} is not a basis. Wrap a function in Custom(function, size).")
    if rmax is None:
        return None
    tracker = Tracker(rmax, basis, actions)
    tracker.observe(samples)
    return tracker


def as_weights(policy: Any, basis: Basis, actions: int) -> Floats:
    shape = actions, basis.size
    weights = np.zeros(shape) if policy is None else numbers("policy", policy)
    if weights.shape not in (shape, (actions * basis.size,)):
        raise InputError(
            f"policy has shape {weights.shape}. Give weights of shape {shape}, or the w of a solve."
        )
    return weights.reshape(shape)


def as_ridge(damping: Any, basis: Basis, actions: int) -> Any:
    values = numbers("damping", damping)
    if values.shape not in ((), (basis.size,)) or (values < 0).any():
        raise InputError("damping must be at least 0: one number, or one for each feature.")
    return sparse.diags_array(np.broadcast_to(values, (actions, basis.size)).ravel(), format="csr")


BLOCK_ROWS = 128


def sherman_morrison(inverse: Floats, u: Floats, v: Floats) -> Floats:
    """The inverse of A + u v^T."""
    left = inverse @ u
    pivot = 1 + v @ left
    if not abs(pivot) * SINGULAR > 1 + np.abs(v) @ np.abs(left):
        raise singular()
    return inverse - np.outer(left / pivot, v @ inverse)


def woodbury(inverse: Floats, u: Floats, v: Floats) -> Floats:
    """The inverse of A + u^T v, where u and v have a row for each sample."""
    left = inverse @ u.T
    try:
        return inverse - left @ np.linalg.solve(np.eye(len(u)) + v @ left, v @ inverse)
    except np.linalg.LinAlgError:
        raise singular() from None


class Incremental:
    """`lstdq`, kept up to date: after every `add`, `w` is what it gives on all samples so far.

    Args:
        samples: The first transitions, or None.
        basis: Turns states into features.
        actions: How many actions there are.
        policy: Weights, for which the policy is greedy. To update a fitted model, give its own.
        damping: What is added to the diagonal of A: one number, or one for each feature.
        rmax: An `RMax`, which makes the system optimistic about what was seldom tried.

    Example:
        >>> lspi.Incremental(samples[:2], basis, 2).add(samples[2:]).round(3).ravel().tolist()
        [1.0, 1.0, 0.5, 4.0]
    """

    def __init__(
        self,
        samples: Samples | None,
        basis: Basis,
        actions: int,
        policy: Any = None,
        *,
        damping: Any = DAMPING,
        rmax: RMax | None = None,
    ) -> None:
        samples = Samples([], [], [], [], []) if samples is None else samples
        self.tracker = tracked(samples, basis, actions, rmax)
        size = basis.size * actions
        check_room(
            24 * size**2,
            f"The dense inverse for {size:,} weights",
            "Use lstdq, which keeps A sparse, or a smaller basis.",
        )
        self._basis, self._policy = basis, as_weights(policy, basis, actions)
        self._a, self.b = as_ridge(damping, basis, actions), np.zeros(size)
        if len(samples):
            start = lstdq(samples, basis, actions, policy, damping=damping, rmax=rmax)
            self._a, self.b = start.A, start.b
        elif not self._a.diagonal().all():
            raise singular("Without samples or damping, the system is singular")
        self.inverse: Floats = np.linalg.inv(self._a.toarray())
        self._unsettled = _unsettled([samples] if len(samples) else [], self.tracker)
        self.w: Floats = self.inverse @ self.b

    def add(self, samples: Samples) -> Floats:
        """Take one sample or many, and return the new `w`. After an error, nothing has changed."""
        check_actions(samples, len(self._policy))
        tracker, changes = self.tracker, [(samples, 1)]
        if self.tracker:
            tracker = copy(self.tracker)
            tracker.observe(samples)
            changes = [(optimistic(samples, tracker), 1), *self._revisions(self.tracker, tracker)]
        inverse, a, b = self.inverse, self._a, self.b
        for changed, sign in changes:
            for block in changed.slices(BLOCK_ROWS):
                design = Design(block, self._basis, len(self._policy))
                u = design.here.spread(design.actions, sign * design.weight)
                v = design.difference(design.chosen(self._policy))
                if len(block) == 1:
                    inverse = sherman_morrison(inverse, u.toarray()[0], v.toarray()[0])
                else:
                    inverse = woodbury(inverse, u.toarray(), v.toarray())
                a, b = a + u.T @ v, b + u.T @ design.reward
        w = inverse @ b
        for _ in range(2):  # takes out the rounding that the inverse has gathered
            w += inverse @ (b - a @ w)
        if not np.isfinite(w).all():
            raise singular()
        self.inverse, self._a, self.b, self.w, self.tracker = inverse, a, b, w, tracker
        self._unsettled = _unsettled([*self._unsettled, samples], tracker)
        return w

    def _revisions(self, before: Tracker, now: Tracker) -> list[tuple[Samples, int]]:
        """Earlier samples are put in again as they count now, then taken out as they counted."""
        visits = now.rmax.visits
        if np.array_equal(before.counts >= visits, now.counts >= visits):
            return []
        views = (now, 1), (before, -1)
        return [(optimistic(old, view), sign) for view, sign in views for old in self._unsettled]


def _unsettled(groups: list[Samples], tracker: Tracker | None) -> list[Samples]:
    if tracker is None:
        return []
    return [kept for group in groups if len(kept := group[~settled(group, tracker)])]
