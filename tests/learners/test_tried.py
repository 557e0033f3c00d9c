import numpy as np
import pytest
from scipy import stats

from nextbest.models.support import fit_amount_behaviour, fit_support

ROWS = 6000


@pytest.fixture
def random():
    return np.random.default_rng(0)


@pytest.fixture
def state(random):
    return random.uniform(-1, 1, (ROWS, 3)).astype(np.float32)


@pytest.mark.parametrize("slip", [0.0, 500.0])
def test_the_range_follows_the_old_rules_centre_and_spread(random, state, slip):
    centre = 0.4 * state[:, 0] + 0.2 * (state[:, 1] > 0)
    spread = np.where(state[:, 2] > 0, 0.08, 0.03)
    amounts = centre + spread * random.normal(size=ROWS)
    amounts[7] += slip
    low, high = fit_support(state, amounts[:, None]).of(state)[..., 0].T
    for end, share in ((low, 0.01), (high, 0.99)):
        assert np.median(np.abs((end - centre) / spread - stats.norm.ppf(share))) < 0.45


def test_a_cap_for_a_pair_of_groups_is_never_passed(random, state):
    state[:, :2] = state[:, :2] > 0.3
    cap = np.where(state[:, 0] * state[:, 1] > 0, 0.2, 0.9)
    amounts = np.minimum(random.uniform(-1, 1.2 * cap), cap)
    high = fit_support(state, amounts[:, None]).of(state)[:, 1, 0]
    assert (high <= cap + 1e-6).all()
    assert np.median(cap - high) < 0.05


def test_a_range_keeps_to_the_bounds_and_may_have_no_width(random, state):
    amounts = np.column_stack([random.normal(0, 2, ROWS), np.zeros(ROWS)])
    ends = fit_support(state, amounts).of(state * 1e4)
    assert np.abs(ends[:, :, 0]).max() == 1
    assert not ends[:, :, 1].any()


def test_a_label_with_many_values_moves_the_range(random, state):
    state[:, 2] = random.integers(40, size=ROWS)
    centre = np.where(state[:, 2] % 2, 0.5, -0.5)
    amounts = centre + random.uniform(-0.1, 0.1, ROWS)
    ends = fit_support(state, amounts[:, None], [2]).of(state)[..., 0]
    assert np.abs(ends - centre[:, None]).max() < 0.2


def test_only_wide_gaps_are_found(random, state):
    amounts = np.column_stack([random.choice([-1, 0.5, 1], ROWS), random.uniform(-1, 1, ROWS)])
    gaps = fit_support(state, amounts).gaps
    assert gaps[:, :, 0].tolist() == [[-1, 0.5], [0.5, 1]]
    assert (gaps[:, 0, 1] == gaps[:, 1, 1]).all()


@pytest.mark.parametrize("rows", [1, 2, 5])
def test_a_tiny_log_has_a_range_within_its_amounts(state, rows):
    amounts = np.linspace(0.1, 0.5, rows)[:, None]
    ends = fit_support(state[:rows], amounts).of(state)
    assert 0.1 - 1e-6 <= ends.min() <= ends.max() <= amounts.max() + 1e-6


def test_the_estimated_density_is_near_the_true_one(random, state):
    rule = stats.expon(state[:, 0], 0.2)
    amounts = rule.rvs(random_state=random)
    ratios = fit_amount_behaviour(state, amounts).density(state, amounts) / rule.pdf(amounts)
    assert np.median(np.abs(ratios - 1)) < 0.2
