from collections import Counter
from itertools import permutations

import numpy as np
import pytest

from nextbest.policy.samplers import Sampler

SCORES, OPEN = np.log([[1, 9, 2, 3.0]]), np.array([[True, False, True, True]])


def drawn(sampler, size, rows=1):
    scores, available = SCORES.repeat(rows, 0), OPEN.repeat(rows, 0)
    return sampler.select_slates(scores, available, size, np.random.default_rng(0))


def test_top_k_gives_the_best_available_in_order():
    slates, chances = drawn(Sampler(name="top-k"), 2)
    assert (slates.tolist(), chances.tolist()) == ([[3, 2]], [1])
    assert drawn(Sampler(name="top-k"), 5)[0].tolist() == [[3, 2, 0, -1, -1]]


@pytest.mark.parametrize(
    ("sampler", "of_the_best"),
    [
        (Sampler(name="top-k", epsilon=0.3), 0.7 + 0.3 / 6),
        (Sampler(name="softmax"), 3 / 6 * 2 / 3),
        (Sampler(name="softmax").exploring(0.5), 0.5 / 3 + 0.5 / 6),
    ],
)
@pytest.mark.parametrize("size", [2, 4])
def test_an_exploring_slate_carries_its_true_probability(sampler, of_the_best, size):
    slates, chances = drawn(sampler, size, 20_000)
    starts = list(map(tuple, slates[:, :2].tolist()))
    stated = dict(zip(starts, chances, strict=True))
    assert set(stated) == set(permutations([0, 2, 3], 2))
    assert stated[3, 2] == pytest.approx(of_the_best)
    for slate, count in Counter(starts).items():
        assert count / len(slates) == pytest.approx(stated[slate], abs=0.012)
