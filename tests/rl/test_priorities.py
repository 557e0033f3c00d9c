import jax
import numpy as np
import pytest

from nextbest.rl.priorities import Prioritised, sum_tree


def drawn(priorities, progress, **settings):
    method = Prioritised(priorities=True, **settings)

    def draw(priorities):
        tree = method.reprioritised(sum_tree(np.ones(4)), np.arange(4), priorities)
        return method.sample_rows(tree, 1500, progress, jax.random.key(0))

    rows, weights = map(np.asarray, jax.jit(draw)(np.array(priorities, np.float32)))
    return np.bincount(rows), [weights[rows == row][0] for row in range(4)]


def test_rows_come_in_proportion_and_weights_undo_it():
    counts, weights = drawn([1, 2, 4, 8], 0.0, priority_alpha=1, priority_beta=1)
    assert counts == pytest.approx([100, 200, 400, 800], abs=1)
    assert weights == pytest.approx([1, 1 / 2, 1 / 4, 1 / 8])


def test_the_floor_the_exponent_and_annealing():
    # The masses are the roots of 1, 4, 16 and 64. Half way from 0, beta is 1/2.
    counts, weights = drawn(
        [0, 4, 16, 64], 0.5, priority_alpha=0.5, priority_beta=0, priority_floor=1
    )
    assert counts == pytest.approx([100, 200, 400, 800], abs=1)
    assert weights == pytest.approx([1, 2**-0.5, 1 / 2, 8**-0.5])
