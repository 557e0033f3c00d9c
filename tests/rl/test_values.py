import math

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx  # noqa: PT013
from scipy.optimize import brentq

from nextbest.rl import losses
from tests.hasty import jit

SUPPORT = np.array([0.0, 1.0, 2.0])
projected = jit(losses.projected)


def test_the_conservative_penalty_counts_only_available_actions():
    q, available = np.log([1.0, 1000.0, 3.0]), np.array([True, False, True])
    assert jit(losses.conservative_penalty)(q, 0, available) == approx(math.log(4))


def test_dueling_centres_the_advantages():
    q = jit(losses.dueling)(np.array([[10.0]]), np.array([[1.0], [2.0], [6.0]]))
    assert q.ravel().tolist() == [8, 9, 13]


def test_the_lasso_adds_the_norms_of_groups_and_has_a_slope_at_zero():
    lasso = jax.value_and_grad(lambda weights: losses.group_lasso(weights**2, (0, 1, 0, 2)))
    total, slope = jit(lasso)(np.array([3.0, -2.0, 4.0, 0.0]))
    assert total == approx(7, abs=1e-5)
    assert slope == approx([0.6, -1, 0.8, 0])


@pytest.mark.parametrize(
    ("reward", "discount", "expected"),
    [(1, 0.5, [0, 0.35, 0.65]), (1, 0, [0, 1, 0]), (5, 0.5, [0, 0, 1]), (-5, 0.5, [1, 0, 0])],
)
def test_projection(reward, discount, expected):
    chances = projected(reward + discount * SUPPORT, np.array([0.2, 0.3, 0.5]), SUPPORT)
    assert chances == approx(expected, abs=1e-6)


@given(st.lists(st.floats(0, 2), min_size=3, max_size=3))
def test_projection_keeps_mass_and_mean_within_the_support(moved):
    chances = np.array([0.2, 0.3, 0.5])
    after = np.asarray(projected(np.array(moved), chances, SUPPORT))
    assert (after.sum(), after @ SUPPORT) == approx((1, chances @ moved), abs=1e-5)


def test_cross_entropy_and_divergence_allow_empty_atoms():
    logits, target = np.log([0.25, 0.25, 0.5]) + 7, np.array([0, 0.5, 0.5])
    assert jit(losses.cross_entropy)(logits, target) == approx(1.5 * math.log(2))
    assert jit(losses.divergence)(logits, target) == approx(0.5 * math.log(2))


def test_the_tilted_loss_is_least_at_the_smoothed_quantiles():
    slope = jit(jax.grad(lambda at: losses.tilted_loss(at, np.array([0.0, 10.0]), 1)))
    least = [brentq(lambda x, i=i: slope(np.array([x, x]))[i], -1, 11) for i in (0, 1)]
    assert least == approx([1 / 3, 29 / 3], abs=1e-5)


def test_the_tilted_loss_without_smoothing():
    loss = jit(lambda at: losses.tilted_loss(at, np.array([3.0]), 0))
    assert loss(np.array([1.0, 7.0])) == approx((0.25 * 2 + 0.25 * 4) / 2)


def test_the_worst_share_takes_part_of_an_atom():
    worst = jit(losses.worst_probabilities)(np.array([0.1, 0.3, 0.6]), 0.25)
    assert worst == approx([0.4, 0.6, 0], abs=1e-6)
