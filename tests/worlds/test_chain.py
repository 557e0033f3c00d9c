import gymnasium
import numpy as np
import polars as pl
import pytest
from gymnasium.utils.env_checker import check_env

import nextbest
import nextbest.environments
from nextbest.worlds import chain


@pytest.mark.parametrize("name", ["Chain", "Chain4", "Chain50", "Lock", "Pendulum"])
def test_gymnasium_accepts_each_world(name):
    check_env(gymnasium.make(f"nextbest/{name}-v0").unwrapped, skip_render_check=True)


def test_true_values_are_the_published_ones():
    expected = [[7.38, 8.1], [8.38, 9.1], [9.1, 8.38], [8.1, 7.38]]
    np.testing.assert_allclose(chain.Chain(4, paid=(2, 3)).true_values(0.9), expected)
    assert chain.Chain().true_values(0.9)[0].max() == pytest.approx(9.0226, abs=1e-4)


def test_logged_moves_succeed_nine_times_in_ten():
    rows = chain.simulate(400)
    moved = pl.col("position").diff(-1).over("walk") == 1 - 2 * pl.col("move")
    inside = rows.select(moved.filter(pl.col("position").is_between(2, 19)).mean())
    assert inside.item() == pytest.approx(0.9, abs=0.015)
    assert rows.filter(pl.col("reward") == 1)["position"].unique().sort().to_list() == [1, 20]
    assert nextbest.read_log(rows, **chain.COLUMNS).summary()["cut_off"] == 400


def test_only_the_whole_combination_opens_the_lock():
    lock = chain.Lock()
    lock.reset()
    *start, last = lock.combination
    assert [lock.step(action)[0] for action in start] == list(range(2, 21))
    assert lock.step(1 - last)[:3] == (1, 0, False)
    assert [lock.step(action)[1:3] for action in lock.combination][-2:] == [(0, False), (1, True)]
