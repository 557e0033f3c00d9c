"""LSTDQ that takes new samples without solving again, by keeping the inverse of A."""

from copy import copy
from typing import Any

import numpy as np

from nextbest.arrays import Floats
from nextbest.learners.lspi.basis import Basis
from nextbest.learners.lspi.batch import DAMPING, as_ridge, as_weights, lstdq, tracked
from nextbest.learners.lspi.checks import check_room
from nextbest.learners.lspi.rmax import RMax, Tracker, optimistic, settled
from nextbest.learners.lspi.samples import Samples, check_actions
from nextbest.learners.lspi.solve import SINGULAR, singular
from nextbest.learners.lspi.system import Design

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
