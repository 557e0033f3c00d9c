"""Outcomes that are unripe, blank, censored or never sent, in logs whose true lift is known."""

import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.worlds import unseen
from harness.shop import Shop
from nextbest import InputError, evaluate, memory, read_log, train
from nextbest.evaluation.unseen.bounds import trimming_shifts
from nextbest.evaluation.unseen.chances import kaplan_meier
from tests.serving.runs import at_random


def judged(world, size=3000, always=1, **flags):
    return evaluate(world.log(0, size), always=always, gamma=1, **world.columns | flags)


def holds(estimate, truth):
    return estimate.low <= truth <= estimate.high


def kinds(evaluation):
    return {each.kind for each in evaluation.decided}


@pytest.mark.parametrize(
    ("world", "always", "truth", "kind"),
    [
        (unseen.Loans, 1, -2.5, "unripe"),
        (unseen.Nudge, 1, 0, "unripe"),
        (unseen.Leads, 0, -4 * 0.8**4, "running"),
        (unseen.BlankByIncome, 1, -0.5, "unseen"),
        (unseen.BlankIfBad, 1, -0.05, "unseen"),
    ],
)
def test_the_interval_holds_and_a_clean_twin_is_left_alone(world, always, truth, kind):
    found = judged(world(), 6000, always)
    assert (holds(found.lift, truth), found.verdict != "better") == (True, True)
    assert kind in kinds(found)
    twin = world(clean=True)
    assert not read_log(twin.log(0, 6000), **twin.columns).diagnosis.findings


def test_a_date_that_nobody_named_shows_them_too():
    """A policy that saw the date would otherwise learn that new loans never fail."""
    start = pl.date(2025, 1, 1)
    loans = unseen.Loans().log(0, 4000).with_columns(day=start + pl.duration(days="day"))
    policy = train(loans, learner="trees", holdout=0, **unseen.COIN).policy
    assert policy.predict(loans.sort("day").tail(500))["action"].mean() < 0.5
    leads = unseen.Leads().log(0, 3000).with_columns(week=start + pl.duration(weeks="week"))
    found = evaluate(leads, always=0, **unseen.Leads.columns | {"time": None})
    assert (holds(found.lift, -4 * 0.8**4), "running" in kinds(found)) == (True, True)


def test_a_wait_of_0_keeps_every_episode():
    for world in (unseen.Loans(), unseen.Leads()):
        assert read_log(world.log(0, 3000), **world.columns, reward_wait=0).size.episodes == 3000


def test_marked_endings_do_not_hide_running_episodes():
    rows = unseen.Leads().log(0, 3000).with_columns(ended=pl.col("reward") != 0)
    found = evaluate(rows, always=0, gamma=1, terminal="ended", **unseen.Leads.columns)
    assert holds(found.lift, -4 * 0.8**4)


def test_a_sale_that_only_became_rarer_is_not_taken_for_a_late_one():
    random = np.random.default_rng(0)
    day, action = random.integers(100, size=6000), random.integers(2, size=6000)
    sold = random.random(6000) < np.where(action & (day >= 70), 0.2, 0.35)
    rows = pl.DataFrame({"day": day, "action": action, "reward": 1 * sold})
    assert not read_log(rows, **unseen.Nudge.columns).diagnosis.first("unripe")


def test_rewards_that_are_still_blank_wait_with_those_that_came_early():
    """Sales are reported at once, and other outcomes after 30 days. A fifth of all rows sell."""
    random = np.random.default_rng(0)
    day, sold = random.integers(100, size=3000), random.random(3000) < 0.2
    reward = np.where(sold, 1, np.where(day < 70, 0, np.nan))
    rows = pl.DataFrame({"day": day, "action": random.integers(2, size=3000), "reward": reward})
    found = evaluate(rows, always=1, **unseen.Nudge.columns, missing_reward="skip")
    assert (holds(found.logged, 0.2), "late" in kinds(found)) == (True, True)


def test_rows_that_are_never_seen_are_bounded():
    """Where x0 is below 0, the action loses 4, and no reward was recorded."""
    world = unseen.BlankByIncome(clean=True)
    rows = world.log(0, 3000).with_columns(pl.when(pl.col("x0") > 0).then("reward"))
    found = evaluate(rows, always=1, **world.columns)
    assert found.verdict == "unclear"


def test_a_learner_goes_by_the_weights():
    """The action gains 2 in three of four seen rows, and loses 4 in the fourth; truly, in half."""
    world = unseen.BlankByIncome()
    flags = world.columns | {"confounders": "x*", "learner": "single", "holdout": 0}
    assert train(world.log(0, 3000), **flags).policy.decide({}).action == 0


@pytest.mark.parametrize("part", [memory.PART, 5_000])
def test_an_unknown_metric_is_weighted_by_the_features(monkeypatch, part):
    monkeypatch.setattr(memory, "PART", part)
    rows = unseen.BlankByIncome().log(0, 3000).with_columns(m="reward", reward=pl.col("x1"))
    rows = rows.with_columns(pl.when(pl.col("x2") < -1.5).then(0.0).otherwise("m").alias("m"))
    log = read_log(rows, **unseen.COIN, metrics="m", ignore="x1")
    assert pl.concat(log.parts)["@metric m"].mean() == pytest.approx(-0.5 * 0.933, abs=0.15)


def test_uneven_blanks_in_longer_episodes_leave_the_verdict_unclear():
    rows = unseen.Leads(clean=True).log(0, 1000)
    hidden = (pl.col("action") == 0) & (pl.col("lead") % 2 == 0)
    rows = rows.with_columns(pl.when(~hidden).then("reward"))
    found = evaluate(rows, always=0, missing_reward="skip", **unseen.Leads.columns)
    assert (found.verdict, "are blank" in " ".join(found.warnings)) == ("unclear", True)


def test_even_blanks_in_longer_episodes_do_not_hide_a_late_reward():
    rows = unseen.Leads(clean=True).log(0, 4000)
    seen = pl.Series(np.random.default_rng(0).random(len(rows)) < 0.8)
    rows = rows.with_columns(pl.when(seen).then("reward"))
    found = evaluate(rows, always=0, missing_reward="skip", **unseen.Leads.columns)
    assert (holds(found.lift, -4 * 0.8**4), holds(found.logged, unseen.Leads.old)) == (True, True)


def test_a_journal_of_sales_alone_counts_silence_as_0(tmp_path):
    """A sale of 10 comes 20% of the time, and one of 14 only 8.6%: 2 against 1.2."""
    at_random("cheap,dear").save(tmp_path)
    shop, terms = Shop(tmp_path, explore=0), {"cheap": (0.2, 10), "dear": (1.2 / 14, 14)}
    answers = [(a["id"], *terms[a["action"]]) for a in shop.decide([{"features": {}}] * 2000)]
    shop.reward({"id": id, "reward": paid} for id, p, paid in answers if shop.random.random() < p)
    found = evaluate(tmp_path, always="dear")
    assert (found.verdict, holds(found.lift, -0.4), kinds(found)) == ("worse", True, {"silence"})
    assert "silence" not in kinds(evaluate(tmp_path, always="dear", missing_reward="skip"))


def test_censored_lifetimes():
    found = judged(unseen.Lifetimes())
    lived = [life * (1 - np.exp(-24 / life)) for life in (12, 16)]
    assert (found.verdict, holds(found.policy, lived[1])) == ("better", True)
    assert holds(found.lift, (lived[1] - lived[0]) / 2)


@given(st.lists(st.tuples(st.integers(1, 9), st.booleans()), max_size=30), st.booleans())
def test_the_weighted_mean_is_the_area_under_the_survival_curve(cases, minimize):
    months, left = np.array([*cases, *[(9, False)] * 2]).T
    surviving, area = 1.0, 0.0
    for month in range(1, 8):
        area += surviving
        surviving *= 1 - ((months == month) & (left == 0)).sum() / (months >= month).sum()
    rows = pl.DataFrame({"a": "p", "months": months, "left": left})
    flags = {"censored": "left", "horizon": 7, "minimize": minimize}
    seen = pl.concat(read_log(rows, action="a", reward="months", **flags).parts)
    assert abs(np.average(seen["@reward"], weights=seen["@weight"])) == pytest.approx(area)


def test_hand_calculations():
    time, lost = np.array([1.0, 2, 2, 3, 4]), np.array([True, False, True, False, False])
    assert kaplan_meier(time, lost, np.ones(5))[0][~lost] == pytest.approx([0.8, 8 / 15, 8 / 15])
    assert trimming_shifts(np.array([0.0, 1, 2, 9]), np.ones(4), 0.25) == pytest.approx([1, 2])


@pytest.mark.parametrize(
    ("cells", "flags", "message"),
    [
        ({}, {}, '--censored "left" needs --horizon'),
        ({}, {"horizon": 0}, "horizon"),
        ({"r": [3, -1]}, {"horizon": 5}, 'row 2: "r" is -1.*a duration'),
        ({"left": [0, 2]}, {"horizon": 5}, 'row 2: "left" is 2'),
        ({"left": [1, 1]}, {"horizon": 5}, "Shorten --horizon"),
    ],
)
def test_bad_durations_are_refused_by_name(cells, flags, message):
    rows = pl.DataFrame({"a": "p", "r": [3, 4], "left": [0, 1]} | cells)
    with pytest.raises(InputError, match=message):
        read_log(rows, action="a", reward="r", censored="left", **flags)
