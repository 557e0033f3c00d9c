import numpy as np
import polars as pl
import pytest
from scipy.special import expit, softmax

import nextbest
from nextbest.worlds import chain, lending

ROWS = 3000


def trial(seed=0, rows=ROWS):
    """Three offers at random. Their effect differs, and `x` and `z` come before them."""
    random = np.random.default_rng(seed)
    x, z, action = random.normal(size=rows), random.normal(size=rows), random.integers(0, 3, rows)
    bought = random.random(rows) < expit(x - 2 + action)
    reward = bought * random.lognormal(size=rows)
    return pl.DataFrame({"x": x, "z": z, "action": action, "reward": reward}), random


def warnings_of(frame, **columns):
    roles = {"action": "action", "reward": "reward"} | columns
    return said_of(nextbest.read_log(frame, **roles))


def said_of(log):
    summary = log.summary()
    assert not {each["column"] for each in summary["decided"]} & set(summary["features"])
    return [each["message"] for each in summary["decided"]] + summary["warnings"]


def noise(random, size=1.0):
    return pl.Series(size * random.normal(size=ROWS))


BOUGHT, ACTION, REWARD = pl.col("reward") > 0, pl.col("action"), pl.col("reward")


@pytest.mark.parametrize(
    "leak",
    [
        lambda _: REWARD * 1.2 + 3,
        lambda _: -REWARD.log1p(),
        lambda r: REWARD + noise(r, 0.05),
        lambda _: BOUGHT,
        lambda _: pl.when(BOUGHT).then(pl.lit("won")).otherwise(pl.lit("lost")),
        lambda r: pl.when(BOUGHT).then(noise(r)),
        lambda r: pl.when(~BOUGHT).then(noise(r)),
        lambda r: (BOUGHT & (noise(r) > 0.5)) * noise(r).abs(),
    ],
)
def test_a_column_that_shows_the_reward_is_named_with_its_flag(leak):
    frame, random = trial()
    [warning] = warnings_of(frame.with_columns(later=leak(random)))
    assert '"later" gives away the reward' in warning
    assert "--features" in warning


def test_propensities_expose_a_noisy_outcome():
    frame, random = trial()
    frame = frame.with_columns(later=BOUGHT + noise(random, 0.4))
    [warning] = warnings_of(frame, propensity=1 / 3)
    assert "--after later" in warning


@pytest.mark.parametrize(
    ("leak", "propensity"),
    [
        (lambda _: pl.format("template {}", ACTION), None),
        (lambda _: 0.5 * ACTION, 1 / 3),
        (lambda r: ACTION + noise(r, 0.05), 1 / 3),
        (lambda r: pl.when(ACTION == 2).then(noise(r)), 1 / 3),
    ],
)
def test_a_column_that_shows_the_action_is_named(leak, propensity):
    frame, random = trial()
    [warning] = warnings_of(frame.with_columns(later=leak(random)), propensity=propensity)
    assert '"later" gives away the action' in warning
    assert "--features" in warning


def test_a_copy_of_an_amount_is_named():
    frame, random = trial()
    frame = frame.with_columns(action=noise(random)).with_columns(cents=100 * ACTION)
    [warning] = warnings_of(frame, continuous=True)
    assert '"cents" gives away the action' in warning


@pytest.mark.parametrize("propensity", [None, "chance"])
@pytest.mark.parametrize(
    "reward",
    [
        lambda x, a, r: 3 * x + r.normal(size=ROWS) * 0.6,
        lambda x, a, r: 30 * x + a,
        lambda x, a, r: 30 * x + (a - 1) * np.sign(x),
        lambda x, a, r: 1.0 * (r.random(ROWS) < expit(8 * x + 0.3 * a)),
        lambda x, a, r: 1.0 * (r.random(ROWS) < np.where(x > 0, 0.97, 0.03)),
        lambda x, a, r: 1.0 * ((x > 0) == (a == 0)),
        lambda x, a, r: (x > 0) * (r.random(ROWS) < 0.3 + 0.2 * a),
    ],
)
def test_a_column_that_merely_predicts_well_is_not_accused(reward, propensity):
    random = np.random.default_rng(0)
    x = random.normal(size=ROWS)
    chances = softmax(np.outer(x, [-1.5, 0, 1.5]), axis=1)  # the old rule leans on it too
    action = (chances.cumsum(axis=1) < random.random((ROWS, 1))).sum(axis=1)
    frame = pl.DataFrame({"x": x, "high": x > 0, "band": np.round(x).clip(-2, 2), "action": action})
    frame = frame.with_columns(reward=reward(x, action, random).astype(float))
    if propensity:
        frame = frame.with_columns(chance=chances[np.arange(ROWS), action])
    assert warnings_of(frame, propensity=propensity) == []


@pytest.mark.parametrize("world", [lending, chain])
def test_the_worlds_draw_no_warning(world):
    assert said_of(nextbest.read_log(world.simulate(800), **world.COLUMNS)) == []


def test_a_leak_is_found_in_episodes_too():
    frame = lending.simulate(800).with_columns(accepted=pl.col("margin") > 0, case="applicant")
    leak, identifier = said_of(nextbest.read_log(frame, **lending.COLUMNS))
    assert '"accepted" gives away the reward' in leak
    assert '"case" looks like an id: each episode' in identifier


def test_ids_are_named_and_measurements_are_not():
    frame, random = trial(rows=300)
    frame = frame.with_columns(
        customer=pl.Series([f"c{n}" for n in random.permutation(300)]),
        ticket=pl.Series(5000 + random.permutation(300)),
        orderId=pl.Series(random.integers(10**11, 10**12, 300)),
        income=pl.Series(random.choice(10**6, 300, replace=False)),
    )
    found = [w for w in warnings_of(frame) if "like an id" in w]
    assert [w.split('"')[1] for w in found] == ["customer", "ticket", "orderId"]


@pytest.mark.parametrize(
    ("rule", "named"),
    [
        (pl.col("x") > 0.3, '"x"'),
        (pl.when(pl.col("x") > 0).then(0).otherwise(1 + (pl.col("z") > 0)), '"x", "z"'),
        (pl.col("x") > 0.5 * pl.col("z"), '"x", "z"'),
        (pl.lit("same"), '"action"'),
    ],
)
def test_a_rule_that_never_varied_is_reported(rule, named):
    [warning] = warnings_of(trial()[0].with_columns(action=rule))
    assert "never" in warning
    assert named in warning
    assert "nextbest plan" in warning


def test_propensities_of_one_say_so_and_a_little_exploration_clears_the_rule():
    frame, random = trial()
    [warning] = warnings_of(frame.with_columns(p=1.0), propensity="p")
    assert 'never varied: "p"' in warning
    strays = pl.Series(random.random(ROWS) < 0.03)
    assert warnings_of(frame.with_columns(action=(pl.col("x") > 0) ^ strays)) == []


def test_hillstroms_other_outcomes_are_named(public_data):
    path = public_data / "hillstrom" / "hillstrom.csv.gz"
    found = warnings_of(path, action="segment", reward="visit", propensity=1 / 3)
    assert [warning.split('"')[1] for warning in found] == ["conversion", "spend"]
