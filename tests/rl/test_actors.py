import jax.numpy as jnp
import numpy as np
import pytest
from scipy import integrate

from nextbest.rl import losses


def test_target_noise_is_clipped_for_each_row_and_scales_with_the_range():
    positions = losses.jittered(jnp.array([[0.5], [0.5]]), jnp.array([[0.1], [-0.7]]), 0.5)
    amounts = losses.amount_at(positions, jnp.array([[10.0], [30.0]]))
    assert amounts.ravel().tolist() == pytest.approx([26, 20])


def test_target_noise_stays_within_the_range():
    assert losses.jittered(jnp.array([0.9, -0.9]), jnp.array([0.4, -0.4]), 0.5).tolist() == [1, -1]


def test_positions_and_amounts_are_inverses_and_a_range_may_have_no_width():
    ends = jnp.array([[10.0, 5.0], [30.0, 5.0]])
    assert losses.position_of(jnp.array([35.0, 6.0]), ends).tolist() == [1.5, 0]
    assert losses.amount_at(jnp.array([1.5, 0.7]), ends).tolist() == [35, 5]


def test_the_squashed_density_is_right_in_single_precision_where_tanh_rounds_to_one():
    ten = jnp.array([10.0], jnp.float32)
    density = losses.squashed_log_density(ten, ten, jnp.zeros(1))
    assert density.dtype == jnp.float32
    assert float(density) == pytest.approx(17.694767, abs=4e-6)


def test_the_squashed_density_integrates_to_one():
    samples = np.linspace(-5, 5, 2001)
    density = jnp.vectorize(losses.squashed_log_density, signature="(a),(a),(a)->()")
    logs = density(samples[:, None], jnp.array([0.4]), jnp.array([-0.5]))
    assert integrate.trapezoid(np.exp(logs), np.tanh(samples)) == pytest.approx(1, abs=1e-4)


def test_a_target_takes_the_lowest_critic_and_discounts_the_bonus():
    assert losses.soft_target(1.0, 0.5, jnp.array([8.0, 4.0, 6.0]), 2.0) == 4


def test_restraint_adds_cloning_to_saturation():
    mean, position, logged = jnp.array([-4.5, 2.0]), jnp.array([-1.0, 1.0]), jnp.array([0.0, 0.5])
    assert losses.restraint(mean, position, logged, 2.0) == 2 * (1 + 0.25) + 4
