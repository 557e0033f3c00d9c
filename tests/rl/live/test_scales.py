import math

import numpy as np
import polars as pl
import pytest

from nextbest.rl.live.config import Exploration
from nextbest.rl.live.environment import Column
from nextbest.rl.live.scales import encoder_for, reward_scale


def scale_of(rewards, ends=(), gamma=0.99):
    terminal = np.isin(np.arange(len(rewards)), ends)
    return reward_scale(np.array(rewards, float), terminal, terminal, gamma)


def test_returns_leave_room_for_a_better_policy():
    """Episodes of 10 and 40 steps pay 1 a step. One that never ends is worth 100."""
    assert scale_of([1] * 50, ends=[9, 49]).highest == pytest.approx(100)


def test_no_room_is_left_where_only_endings_pay():
    found = scale_of([0, 0, 3, 0, -1], ends=[2, 4])
    assert (found.lowest, found.highest) == (-1, 3)


def test_the_scale_follows_the_reward():
    rewards = np.random.default_rng(0).normal(size=100)
    assert scale_of(1e6 * rewards) == pytest.approx(1e6 * np.array(scale_of(rewards)))


def test_a_large_constant_does_not_hide_small_differences():
    found = scale_of([999, 1001] * 5, ends=range(10))
    assert found == pytest.approx((1000, 1, 999, 1001))


def test_bounds_scale_a_column_unless_they_say_little():
    columns = [
        Column("tight", 0, 12**0.5),
        Column("loose", -1e6, 1e6),
        Column("open", -math.inf, math.inf),
        Column("still", -math.inf, math.inf),
        Column("room", 1, 3, label=True),
    ]
    encoder = encoder_for(columns, np.array([[0, -1, 8, 0, 1], [1, 1, 12, 0, 1]], float))
    row = {"tight": 12**0.5, "loose": 5.0, "open": 14.0, "still": 2.0, "room": "3"}
    assert encoder.encode(pl.DataFrame([row]))[0] == pytest.approx([3**0.5, 1, 2, 2, 0, 0, 1])


def test_schedules():
    assert Exploration(start=1, end=0.1, steps=100).at(75) == pytest.approx(0.325)
    falling = Exploration(start=1, end=0.01, steps=100, shape="exponential")
    assert [falling.at(step) for step in (0, 50, 100, 999)] == pytest.approx([1, 0.1, 0.01, 0.01])
