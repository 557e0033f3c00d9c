"""Ridge regression by group, whose penalties are learned from the evidence (MacKay, 1992)."""

from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from nextbest.arrays import Floats, Indices, Matrix

STRICTNESS = 1.5  # above 1, a slope must stand further clear of the noise to be kept


SCEPTICISM = 5  # the same, where groups are taken to be alike until they clearly differ


LEVEL_PRIOR = 30  # rows; a group's own level is otherwise never doubted more than this

SUMMED_ROWS = 20_000  # at a time, so that the weighted copy stays small


class NormalEquations(NamedTuple):
    """X'WX and X'Wy of each group, and y'Wy of them all."""

    grams: Floats
    moments: Floats
    total: float

    @classmethod
    def of(
        cls, inputs: Matrix | Floats, target: Floats, weight: Floats, group: Indices, count: int
    ) -> Self:
        width = inputs.shape[1]
        grams, moments = np.zeros((count, width, width)), np.zeros((count, width))
        for at, rows in enumerate(by_group(group, count)):
            for part in np.array_split(rows, len(rows) // SUMMED_ROWS + 1):
                weighted = inputs[part].T * weight[part]
                grams[at] += weighted @ inputs[part]
                moments[at] += weighted @ target[part]
        return cls(grams, moments, float(weight @ target**2))

    def solve(self, penalty: Floats, rows: int) -> tuple[Floats, Floats, float]:
        """The weights, the share of each that the data settle, and the variance of the noise."""
        grams, moments, total = self
        inverse = np.linalg.inv(grams + np.eye(grams.shape[1]) * penalty[..., None, :])
        weights = np.einsum("gij,gj->gi", inverse, moments)
        settled = np.maximum(np.einsum("gij,gji->gi", inverse, grams), 1e-12)
        fitted = (weights[:, None] @ grams @ weights[..., None]).sum()
        left = total - 2 * (weights * moments).sum() + fitted
        return weights, settled, max(left, 0) / max(rows - settled.sum(), 1)


def by_group(group: Indices, count: int) -> list[Indices]:
    """The rows of each group."""
    order = np.argsort(group, kind="stable")
    return np.split(order, np.bincount(group, minlength=count).cumsum()[:-1])


def sparse_ridge(
    inputs: Matrix | Floats,
    target: Floats,
    weight: Floats,
    group: Indices,
    count: int,
    sceptical: bool = False,
) -> Floats:
    """Weights [group, input] for inputs whose first is a constant.

    Each weight has a prior variance of its own, found by MacKay's updates. The groups lend each
    other evidence, so that a column which matters to none drops out of all.
    """
    equations = NormalEquations.of(inputs, target, weight, group, count)
    return sparse_weights(equations, len(target), sceptical)


def sparse_weights(equations: NormalEquations, rows: int, sceptical: bool = False) -> Floats:
    """`sparse_ridge`, from the sums over this many rows."""
    count, width = equations.moments.shape
    if (total := equations.total) < 1e-18:
        return np.zeros((count, width))
    noise = total / rows
    prior, floor = np.full((count, width), noise), np.full(width, 1e-9)
    strictness, floor[0] = (SCEPTICISM, 1e-9) if sceptical else (STRICTNESS, 1 / LEVEL_PRIOR)
    for _ in range(10):
        weights, settled, noise = equations.solve(noise / prior, rows)
        noise = max(noise, 1e-6 * total / rows)
        prior = (weights**2 + (weights**2).mean(0)) / (settled + settled.mean(0)) / strictness
        prior = np.maximum(prior, noise * floor)
    return np.asarray(weights)


def telling_columns(
    inputs: NDArray[np.floating], target: Floats, group: Indices, most: int
) -> Indices:
    """The columns that go most with the target, in some group or in all."""
    if inputs.shape[1] <= most:
        return np.arange(inputs.shape[1])
    sizes = np.maximum(np.bincount(group), 1)
    left = target - (np.bincount(group, target) / sizes)[group]
    scores = []
    for column in inputs.T:
        products = np.bincount(group, (column - column.mean()) * left) / (column.std() + 1e-9)
        scores.append((products**2 / sizes).sum() + products.sum() ** 2 / len(target))
    return np.sort(np.argsort(scores)[-most:])
