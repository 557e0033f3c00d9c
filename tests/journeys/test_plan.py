"""`plan`, beside the textbook's sizes."""

import numpy as np
import polars as pl
import pytest

import nextbest

Z = 1.96 + 0.8416  # for a test at 5% that succeeds four times in five
ROLES = {"action": "offer", "reward": "paid"}


@pytest.fixture(scope="module")
def past():
    """The old rule mails where z is above 0. Of the reward's variance of 5, x predicts 4."""
    x, z, noise = np.random.default_rng(0).normal(size=(3, 8000))
    offer = np.where(z > 0, "mail", "none")
    return pl.DataFrame({"x": x, "z": z, "offer": offer, "paid": 2 * x + noise})


def test_the_size_follows_the_noise_that_the_columns_leave(past):
    planned = nextbest.plan(past, detect=0.1, **ROLES)
    assert planned.episodes == pytest.approx(4 * 1 * (Z / 0.1) ** 2, rel=0.1)
    assert planned.unadjusted == pytest.approx(4 * 5 * (Z / 0.1) ** 2, rel=0.05)


def test_the_old_rule_with_a_random_share_keeps_a_limit(past, tmp_path):
    asked = {"actions": "none,mail,call", "explore": 0.3, "limit": "call=0.05"}
    nextbest.plan(past, tmp_path / "live", detect=0.5, **asked, **ROLES)
    rows = past.head(2000).select("x", "z", who=pl.int_range(2000))
    listed = nextbest.decide(tmp_path / "live", rows, id="who", campaign="first")
    assert 80 < (listed["action"] == "call").sum() <= 100
    assert (listed["action"] == past["offer"].head(2000)).mean() == pytest.approx(0.82, abs=0.04)


def test_the_old_rule_is_followed_where_one_column_gives_it_away(past):
    rows = past.with_columns(z=pl.col("z") > 0)
    chosen = nextbest.plan(rows, detect=0.5, explore=0.3, **ROLES).policy.predict(rows)["action"]
    assert (chosen == past["offer"]).mean() == pytest.approx(0.85, abs=0.03)


def test_a_fixed_rules_unclear_points_to_plan(past):
    assert "nextbest plan" in nextbest.evaluate(past, always="mail", **ROLES).reason
