from types import SimpleNamespace

import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from nextbest.data.layout import ACTION, EPISODE, REWARD
from nextbest.evaluation import intervals
from nextbest.evaluation.estimators import (
    DR,
    FQE,
    IPS,
    MARGINAL_DR,
    SNIPS,
    TWO_STEP_DR,
    WDR,
    DecisionTable,
    products,
)
from nextbest.evaluation.kinds.choices import repeats
from nextbest.evaluation.target import TargetActions
from nextbest.models.decisions import Decisions, history


def decisions(episodes, rewards=None, actions=None):
    zeros = [0] * len(episodes)
    cells = {EPISODE: episodes, REWARD: np.array(rewards or zeros, float), ACTION: actions or zeros}
    return Decisions(pl.DataFrame(cells), np.zeros((len(episodes), 1), np.float32))


# One episode of two steps and one of a single step, with gamma 0.5.
TABLE = DecisionTable(
    decisions([0, 0, 2], [1, 4, 2]),
    SimpleNamespace(ratio=np.array([2.0, 3.0, 0.5])),
    value=np.array([5.0, 2.0, 1.0]),
    action_value=np.array([3.0, 1.0, 6.0]),
    state_ratio=np.array([1.0, 1.5, 1.0]),
    gamma=0.5,
    longest=2,
)


def test_each_estimator_matches_a_calculation_by_hand():
    # The errors r + gamma V' - Q are -1, 3 and -4, and the products of ratios 2, 6 and 0.5.
    def found(estimator):
        return TABLE.term(estimator).values.tolist()

    assert found(IPS) == [2 * 1 + 0.5 * 6 * 4, 0.5 * 2]
    assert found(FQE) == [5, 1]
    assert found(DR) == [5 - 2 + 0.5 * 6 * 3, 1 - 0.5 * 4]
    assert found(MARGINAL_DR) == [5 - 2 + 0.5 * 1.5 * 3 * 3, -1]
    assert found(TWO_STEP_DR) == [12, -1]


def test_a_finished_episode_keeps_its_weight_when_later_steps_are_normalised():
    assert SNIPS.sums(TABLE).estimate().value == pytest.approx((2 + 1) / 2.5 + 0.5 * 24 / 6.5)
    assert WDR.sums(TABLE).estimate().value == pytest.approx(3 + (-2 - 2) / 2.5 + 0.5 * 18 / 6.5)


@given(st.lists(st.tuples(st.booleans(), st.floats(0, 5)), min_size=1, max_size=40))
def test_products_restart_with_each_episode(steps):
    fresh, ratios = zip(*steps, strict=True)
    expected = []
    for starts, ratio in steps:
        expected.append(ratio * (1 if starts or not expected else expected[-1]))
    found = products(decisions(np.cumsum(fresh).tolist()), np.array(ratios))
    assert found == pytest.approx(expected)


def test_a_history_holds_only_the_episodes_own_past():
    marks, first = np.array([[1.0], [2], [4], [8], [16], [32]]), np.array([1, 0, 0, 0, 1, 0], bool)
    expected = [[0, 0, 0], [1, 0, 1], [2, 1, 3], [4, 2, 7], [0, 0, 0], [16, 0, 16]]
    assert history(marks, first).tolist() == expected


def test_repeats_count_earlier_uses_within_the_episode():
    seen = decisions([0, 0, 0, 0, 4], actions=[1, 1, 0, 1, 1])
    found = repeats(seen, np.arange(5), np.ones(5, int))
    assert found.tolist() == [[0, 0], [1, 1], [2, 1], [2, 0.5], [0, 0]]


def test_thinning_a_plan_biases_no_mean():
    rows, chance = 1000, np.array([0.5, 0.3, 0.15, 0.05])
    row, bar = np.repeat(np.arange(rows), 4), np.tile(np.arange(4), rows)
    each = np.ones(rows)
    plan = TargetActions(
        row, np.tile(chance, rows), bar[:, None], bar, each[:, None], each, each, each
    )
    thin = plan.thinned(2, (np.arange(rows) + 0.5) / rows)
    assert np.bincount(thin.row).max() == 2
    assert np.bincount(thin.bar, thin.probability) / rows == pytest.approx(chance)
    assert thin.expected(np.ones(len(thin.row))) == pytest.approx(each)


def test_on_even_values_the_interval_is_students():
    values = np.array([1.0, 3.0] * 6)
    found = intervals.plain_interval(values)
    assert (found.low, found.high) == pytest.approx(
        stats.t.interval(0.95, 11, 2, stats.sem(values))
    )


def test_no_event_yet_leaves_room_for_one_as_wilsons_interval_does():
    found = intervals.interval(np.zeros(1000), np.ones(1000), intervals.Jumps(up=1))
    wilson = stats.binomtest(0, 1000).proportion_ci(method="wilson")
    assert (found.low, found.high) == pytest.approx((0, wilson.high), rel=0.01)


def test_intervals_hold_a_rare_heavy_tailed_mean_where_plain_ones_fail():
    random, truth, held, plain = np.random.default_rng(0), 0.02 * np.exp(1.5**2 / 2), [], []
    for _ in range(400):
        values = (random.random(1500) < 0.02) * random.lognormal(0, 1.5, 1500)
        jumps = intervals.jump_sizes(intervals.tails(np.ones(1)), intervals.tails(values))
        found = intervals.interval(values, np.ones(1500), jumps)
        held.append(found.low <= truth <= found.high)
        plain.append(abs(values.mean() - truth) <= 1.96 * stats.sem(values))
    assert np.mean(plain) < 0.87
    assert np.mean(held) >= 0.92
