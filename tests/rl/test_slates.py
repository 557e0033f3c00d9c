from itertools import permutations

import jax
import jax.numpy as jnp
import numpy as np
from pytest import approx  # noqa: PT013

from nextbest.learners.problem import Transitions
from nextbest.rl.dqn import QState
from nextbest.rl.losses import best_slate, click_loss, slate_value
from nextbest.rl.slate_q import SlateQ

CLICKS, VALUES = np.array([1, 2, 4, 0.2]), np.array([4, 3, 0.5, 4.5])
best = jax.jit(best_slate)


def test_the_slate_weighs_clicks_against_values():
    slate, shown = best(CLICKS, VALUES, np.ones(4, bool), np.ones(2))
    assert set(slate.tolist()) == {0, 1}
    assert slate_value(np.array(shown), VALUES[slate]) == approx(2.5)


class Fixed:
    def __init__(self, values):
        self.values = values

    def __call__(self, state, candidates):
        return jnp.log(CLICKS[None]), jnp.array(self.values[None]), jnp.zeros(1)

    def notice(self):
        return np.ones(2)


def target(online, lagging, available=(True,) * 4):
    batch = Transitions(None, None, np.ones(1), 0.9, None, next_available=np.array([available]))
    state = QState(Fixed(online), Fixed(lagging), None, 0)
    return jax.jit(lambda: SlateQ().targets(batch, SlateQ().following(state, batch)))()[0]


def test_the_target_is_the_reward_and_the_next_slates_value():
    assert target(VALUES, VALUES) == approx(3.25)


def test_one_network_picks_the_available_slate_and_the_other_values_it():
    # Without the second item, the first and the last are picked: (1 * 2 + 0.2 * 1) / 2.2.
    assert target(VALUES, np.array([2, 9, 9, 1.0]), (True, False, True, True)) == approx(1.9)


def test_too_few_candidates_give_a_shorter_slate():
    slate, shown = best(CLICKS, VALUES, np.arange(4) == 2, np.ones(2))
    assert (slate.tolist(), shown.tolist()) == ([2, -1], [4, 0])


def test_the_slate_is_the_best_of_all_that_there_are():
    random, notice = np.random.default_rng(0), np.array([1, 0.6])
    for clicks, values in zip(
        random.lognormal(size=(50, 4)), random.normal(1, 1, (50, 4)), strict=True
    ):
        each = [slate_value(notice * clicks[[*s]], values[[*s]]) for s in permutations(range(4), 2)]
        slate, shown = best(clicks, values, np.ones(4, bool), notice)
        assert slate_value(np.array(shown), values[slate]) == approx(max(each), abs=1e-5)


def test_the_click_loss_counts_taking_nothing_but_no_empty_place():
    loss, logits, shown = jax.jit(click_loss), np.log([1, 2, 50]), np.array([True, True, False])
    assert loss(logits, shown, 1) == approx(np.log(2))
    assert loss(logits, shown, -1) == approx(np.log(4))
