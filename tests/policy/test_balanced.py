"""A random list keeps its limits in every draw, and its stated probabilities over many."""

import numpy as np
import pytest

from nextbest.policy.balanced import balanced_draw, safe_rooms, stated_probabilities
from nextbest.policy.market import Market
from nextbest.policy.samplers import FLOOR, Focused, Sampler

ROWS, DRAWS = 30, 500
LIMITS = {  # what each of three actions uses, and the rooms
    "a count": ([[0, 1, 0]], [7.5]),
    "nested counts": ([[0, 1, 1], [0, 0, 1]], [12, 4]),
    "a budget": ([[0, 0.3, 2.2]], [14]),
    "a budget and a lower bound": ([[0, 0.3, 2.2], [0, -1, 0]], [20, -12]),
    "costs by row": (None, [20]),
}


@pytest.mark.parametrize("name", LIMITS)
def test_totals_hold_and_frequencies_match(name):
    random, (uses, rooms) = np.random.default_rng(1), LIMITS[name]
    uses = np.array([uses], float) if uses else random.random((ROWS, 1, 3)) * [0, 1, 3]
    scores, available = random.normal([0, 1, 2], size=(ROWS, 3)), np.ones((ROWS, 3), bool)
    available[::5, 2] = False
    market = Market(scores, available, uses, np.array(rooms, float), np.ones(ROWS))
    safe = Market(scores, available, uses, safe_rooms(market), market.weight)
    stated = stated_probabilities(safe, Sampler(name="epsilon", epsilon=0.3))
    taken = np.eye(3)[[balanced_draw(stated, market, random) for _ in range(DRAWS)]]
    used = np.einsum("dra,rla->dl", taken, np.broadcast_to(uses, (ROWS, *uses.shape[1:])))
    assert (used <= market.rooms + 1e-9).all()
    if "count" in name:
        assert (used == np.floor(rooms)).all()
    assert (stated[available] > 0.01).all()
    assert not taken[:, ~available].any()
    errors = (taken.mean(axis=0) - stated)[available] / np.sqrt(stated * (1 - stated))[available]
    assert np.abs(errors).max() * DRAWS**0.5 < 4
    assert 0.6 < (errors**2).mean() * DRAWS < 1.5


def test_focused_exploring_leaves_the_best_as_often_as_even_but_loses_less():
    scores = np.random.default_rng(0).normal(size=(2000, 3))
    gaps, available = scores.max(axis=1, keepdims=True) - scores, np.ones(scores.shape, bool)
    focused = Focused.among(0.1, gaps[gaps > 0], 3).probabilities(scores, available)
    even = Sampler(name="epsilon", epsilon=0.1).probabilities(scores, available)
    assert focused.sum(axis=1) == pytest.approx(1)
    assert focused[gaps > 0].mean() == pytest.approx(0.1 / 3)
    assert focused.min() >= FLOOR * 0.1 / 3 * (1 - 1e-9)
    assert (focused * gaps).sum() < 0.6 * (even * gaps).sum()
