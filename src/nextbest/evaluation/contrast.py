"""Where a policy departs from the old rule."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from nextbest.arrays import Floats, Indices
from nextbest.evaluation.ratios.model import TargetActions
from nextbest.logs.groups import OTHERS

MOST_BARS, MOST_MOVES = 12, 5  # that a reader can take in
RATIO_EDGES = (1e-12, 0.5, 2, 5, 10, 20, 50)


@dataclass(frozen=True)
class Contrast:
    """Shares of decisions, in the states that the log met."""

    bars: list[str]
    old: list[float]
    new: list[float]
    changed: float
    moves: list[tuple[str, str, float]]  # the commonest changes: from, to, share
    ratio_rows: list[float]  # the share of decisions between each pair of RATIO_EDGES
    ratio_weight: list[float]  # and their share of the weight


def action_shares(
    bars: Sequence[str], policy: TargetActions, other: TargetActions | None = None
) -> tuple[list[str], Floats, Floats]:
    """The commonest bars, and each one's chance in each decision: before, and under the policy."""
    count = len(policy.ratio)
    before = (np.arange(count), policy.taken_bar, np.ones(count))
    sides = (_options(other) if other else before), _options(policy)
    totals = sum(np.bincount(bar, np.abs(probability), len(bars)) for _, bar, probability in sides)
    shown = np.sort(np.argsort(-totals, kind="stable")[: min(MOST_BARS, np.count_nonzero(totals))])
    names = [bars[index] for index in shown] + [OTHERS] * int(np.count_nonzero(totals) > MOST_BARS)
    places = np.full(len(bars), len(names) - 1)
    places[shown] = np.arange(len(shown))
    old, new = (_shares(row, places[bar], p, count, len(names)) for row, bar, p in sides)
    return names, old, new


def contrast(
    bars: Sequence[str], policy: TargetActions, other: TargetActions | None, sampling: Floats
) -> Contrast:
    names, old, new = action_shares(bars, policy, other)
    count, sampling = len(old), sampling[:, None] / sampling.mean()
    old, new = old * sampling, new * sampling
    # Two rules that are alike but random have not changed anything, so only the excess moves.
    lost, gained = np.maximum(old - new, 0), np.maximum(new - old, 0)
    flows = lost.T @ (gained / np.maximum(gained.sum(axis=1, keepdims=True), 1e-12)) / count
    largest = np.unravel_index(np.argsort(-flows, axis=None)[:MOST_MOVES], flows.shape)
    moves = [(names[a], names[b], float(flows[a, b])) for a, b in zip(*largest, strict=True)]
    band = np.searchsorted(RATIO_EDGES, policy.ratio, side="right")
    weight = np.bincount(band, policy.ratio, len(RATIO_EDGES) + 1)
    return Contrast(
        bars=names,
        old=old.mean(axis=0).tolist(),
        new=new.mean(axis=0).tolist(),
        changed=float(flows.sum()),
        moves=[move for move in moves if move[2] > 0],
        ratio_rows=(np.bincount(band, minlength=len(weight)) / count).tolist(),
        ratio_weight=(weight / (weight.sum() or 1)).tolist(),
    )


def _options(policy: TargetActions) -> tuple[Indices, Indices, Floats]:
    return policy.row, policy.bar, policy.probability


def _shares(row: Indices, place: Indices, probability: Floats, rows: int, bars: int) -> Floats:
    shares = np.bincount(row * bars + place, probability, rows * bars).reshape(rows, bars).clip(0)
    return np.asarray(shares / np.maximum(shares.sum(axis=1, keepdims=True), 1e-12))
