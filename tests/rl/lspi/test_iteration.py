import numpy as np
import polars as pl
import pytest

import nextbest
from benchmarks.worlds.control import (
    CHAIN_BASIS,
    PENDULUM_BASIS,
    balanced,
    chain_samples,
    exact_chain_samples,
    pendulum_samples,
    right_positions,
)
from nextbest import InputError
from nextbest.lspi import Custom, OneHot, RMax, Samples, Tiles, Tracker, fit, lstdq
from nextbest.worlds.chain import Chain

FOUR = exact_chain_samples(Chain(4, paid=(2, 3)))


def test_the_chain_of_four_is_solved_exactly():
    model = fit(FOUR, OneHot(4), 2, damping=0)
    expected = [[7.38, 8.1], [8.38, 9.1], [9.1, 8.38], [8.1, 7.38]]
    np.testing.assert_allclose(model.values(range(4)), expected, rtol=0, atol=1e-12)
    assert (model.status, model.act(range(4)).tolist()) == ("converged", [1, 1, 0, 0])
    assert model.act([0], available=[[True, False]]) == 0


def test_the_chain_of_twenty_with_a_polynomial():
    models = (fit(chain_samples(Chain(), 5000, seed), CHAIN_BASIS, 2) for seed in range(10))
    assert sum(right_positions(Chain(), model).all() for model in models) >= 9


def test_the_pendulum_is_balanced():
    model = fit(pendulum_samples(1000, 0), PENDULUM_BASIS, 3)
    assert balanced(lambda states, _: model.act(states), trials=10, steps=300).mean() >= 250


@pytest.mark.parametrize("basis", [CHAIN_BASIS, Tiles(1, 20, 5, tilings=3)])
def test_a_fit_is_lstdq_repeated(basis):
    samples, weights = chain_samples(Chain(), 500, 0), None
    model = fit(samples, basis, 2, damping=0.1, chunk_rows=200)
    for _ in range(model.iterations):
        weights = lstdq(samples, basis, 2, weights, damping=0.1).w
    assert model.iterations > 2
    np.testing.assert_allclose(model.weights.ravel(), weights, atol=1e-8)


def test_a_cycle_is_reported():
    # Action 1 is worth 0. Action 0 pays 1 and leads from feature 1 to feature 2, so it has
    # w = 1 / (1 - 0.9 * 2) if it is taken again, which is bad, and w = 1 if not, which is good.
    samples = Samples([1, 1], [0, 1], [1, 0], [0.9, 0], [2, 2])
    model = fit(samples, Custom(lambda x: x[:, None], 1), 2, damping=0)
    assert (model.status, model.cycle, model.iterations) == ("cycle", 2, 2)
    assert "cycle of 2 policies" in str(model)
    assert model.changes == pytest.approx([1.25, 2.25])
    assert model.weights[0, 0] in (pytest.approx(1), pytest.approx(-1.25))


def test_the_limit_is_reported():
    model = fit(chain_samples(Chain(), 500, 0), CHAIN_BASIS, 2, iterations=1)
    assert (model.status, model.iterations) == ("limit", 1)


def test_tied_actions_do_not_cycle():
    model = fit(exact_chain_samples(Chain(9, paid=(1, 9))), OneHot(9), 2, damping=0)
    assert model.status == "converged"


def test_a_log_gives_samples_whose_states_are_frames():
    rows = {"walk": [1, 1, 2], "room": ["hall", "den", "den"], "go": list("bab"), "pay": [1, 4, 2]}
    log = nextbest.read_log(pl.DataFrame(rows), episode="walk", action="go", reward="pay")
    basis = Custom(lambda rooms: np.eye(2)[(rooms["room"] == "den").to_numpy().astype(int)], 2)
    model = fit(Samples.from_log(log, gamma=0.5), basis, 2, damping=1e-12)
    np.testing.assert_allclose(model.weights, [[0, 4], [3, 2]], atol=1e-9)


def test_rmax_values_the_unknown_at_its_best():
    model = fit(Samples([0], 0, 0.5, 0.9, [1]), OneHot(2), 2, damping=1e-12, rmax=RMax(1, 0.9))
    np.testing.assert_allclose(model.values([0]), [[9.5, 10]])


def test_the_tracker_knows_a_state_when_its_available_actions_are_known():
    tracker = Tracker(RMax(1, 0.9, visits=2), OneHot(2), 2)
    tracker.observe(Samples([0, 0, 0, 0], [0, 0, 1, 1], 0, 0, [0] * 4, weight=[1, 1, 1, 0]))
    assert tracker.known_pairs([0, 1]).tolist() == [[True, False], [False, False]]
    assert tracker.known_states([0, 0], [[True, True], [True, False]]).tolist() == [False, True]


def test_where_every_step_costs_the_unknown_is_an_ending():
    assert RMax(-1, 0.9).vmax == -1


def test_rmax_refuses_what_breaks_its_optimism():
    with pytest.raises(InputError, match="cannot take a gamma of 1"):
        RMax(1, 1)
    with pytest.raises(InputError, match=r"rmax is 0\.5, but .* reward of 1.* at least 1\."):
        fit(FOUR, OneHot(4), 2, rmax=RMax(0.5, 0.9))
    with pytest.raises(InputError, match="Polynomial basis has no cells"):
        fit(FOUR, CHAIN_BASIS, 2, rmax=RMax(1, 0.9))
    two_steps = Samples([0], 0, 1.9, 0.81, [0])
    assert lstdq(two_steps, OneHot(1), 1, damping=0, rmax=RMax(1, 0.9)).w == pytest.approx(10)
