"""What a chunk of samples adds to A and b. Weight `action * size + feature` is one row of A."""

from hashlib import blake2b
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from nextbest.arrays import Flags, Floats, Indices
from nextbest.learners.lspi.basis import Basis, Features
from nextbest.learners.lspi.rmax import Tracker, optimistic
from nextbest.learners.lspi.samples import Samples
from nextbest.learners.lspi.solve import MOST_DENSE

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
