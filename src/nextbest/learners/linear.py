"""Linear models that decide for themselves which columns matter."""

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]

STRICTNESS = 1.5  # above 1, a slope must stand further clear of the noise to be kept
LEVEL_PRIOR = 30  # rows; a group's own level is never doubted more than this


def sparse_ridge(
    inputs: NDArray[np.floating],
    target: Floats,
    weight: Floats,
    group: NDArray[np.intp],
    count: int,
) -> Floats:
    """Weights [group, input] for inputs whose first is a constant.

    Each weight has a prior variance of its own, found by MacKay's updates. The groups lend each
    other evidence, so that a column which matters to none drops out of all.
    """
    width = inputs.shape[1]
    grams, sums = np.zeros((count, width, width)), np.zeros((count, width))
    order = np.argsort(group, kind="stable")
    for at, rows in enumerate(np.split(order, np.bincount(group, minlength=count).cumsum()[:-1])):
        for part in np.array_split(rows, len(rows) // 20_000 + 1):
            weighted = inputs[part].T * weight[part]
            grams[at] += weighted @ inputs[part]
            sums[at] += weighted @ target[part]
    total = float(weight @ target**2)
    if total < 1e-18:
        return sums * 0
    noise = total / len(target)
    prior = np.full((count, width), noise)
    for _ in range(10):
        inverse = np.linalg.inv(grams + np.eye(width) * (noise / prior)[:, None])
        weights = np.einsum("gij,gj->gi", inverse, sums)
        pinned = np.maximum(np.einsum("gij,gji->gi", inverse, grams), 1e-12)  # by the data
        left = total - 2 * (weights * sums).sum() + np.einsum("gi,gij,gj", weights, grams, weights)
        noise = max(left / max(len(target) - pinned.sum(), 1), 1e-6 * total / len(target))
        prior = (weights**2 + (weights**2).mean(0)) / (pinned + pinned.mean(0)) / STRICTNESS
        prior = np.maximum(prior, noise * np.where(np.arange(width), 1e-9, 1 / LEVEL_PRIOR))
    return np.asarray(weights)


def telling_columns(
    inputs: NDArray[np.floating], target: Floats, group: NDArray[np.intp], most: int
) -> NDArray[np.intp]:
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
