import numpy as np
import polars as pl
import pytest

from nextbest.worlds import slates as world


@pytest.mark.parametrize("rule", [world.logging_rule, world.click_rule])
def test_true_values_match_simulation(rule):
    rows = world.simulate(20_000, 1, rule)
    worth = (pl.col("minutes") * 0.99 ** (pl.col("page") - 1)).sum()
    returns = rows.group_by("user").agg(worth)["minutes"].to_numpy()
    assert abs(world.true_value(rule) - returns.mean()) < 3 * returns.std() / np.sqrt(len(returns))


def test_ranking_by_clicks_earns_most_at_first_and_far_less_in_the_end():
    assert world.true_value(world.click_rule, 0) > world.true_value(world.logging_rule, 0)
    assert world.true_value(world.click_rule) < 0.8 * world.true_value(None)
