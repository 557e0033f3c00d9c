import numpy as np
import polars as pl
import pytest

from nextbest.worlds import lending


@pytest.mark.parametrize("rule", [lending.logging_rule, lending.myopic_rule])
def test_exact_values_agree_with_simulation(rule):
    rows = lending.simulate(30_000, seed=1, rule=rule)
    returns = rows.group_by("applicant").agg(
        (pl.col("margin") * 0.9 ** (pl.col("round") - 1)).sum()
    )
    people = rows.filter(round=1)
    error = returns["margin"].std() / np.sqrt(len(returns))
    exact = lending.true_value(rule, 0.9, people)
    assert returns["margin"].mean() == pytest.approx(exact, abs=3 * error)


def test_looking_one_step_ahead_falls_clearly_short():
    assert 0 < lending.gain(lending.myopic_rule) < 0.8


def test_no_funder_is_asked_twice_or_while_closed():
    rows = lending.simulate(500)
    assert not rows.select("applicant", "funder").is_duplicated().any()
    assert rows.select(pl.col("open_funders").str.contains(pl.col("funder")).all()).item()
