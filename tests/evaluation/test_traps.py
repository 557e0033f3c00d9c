"""Logs on which a careless verdict is confident and wrong."""

import json

import numpy as np
import polars as pl
import pytest
from scipy.special import expit

import nextbest
from tests.evaluation.test_verdict import ROLES, holds, judged, said, shop


def trained(rows, folder, **settings):
    return nextbest.train(pl.DataFrame(rows), folder, learner="trees", **ROLES | settings)


def share_of(run, rows, action):
    return (run.policy.predict(pl.DataFrame(rows))["action"] == action).mean()


def ramp(count=20_000, seed=0, loss=0.02):
    """A new page goes to 10% and then to 50%, while sales rise. It always sells less."""
    random = np.random.default_rng(seed)
    day = random.integers(0, 28, count)
    chance = np.where(day < 14, 0.1, 0.5)
    new = random.random(count) < chance
    return {
        "day": day,
        "x": random.normal(size=count),
        "a": np.where(new, "new", "old"),
        "p": np.where(new, chance, 1 - chance),
        "r": 1.0 * (random.random(count) < 0.08 + 0.17 * day / 27 - loss * new),
    }


@pytest.mark.parametrize(("seed", "more"), [(0, {}), (1, {"confounders": "day"})])
def test_a_ramp_during_a_trend_does_not_pass_for_a_gain(seed, more):
    # The lift has a standard error of 0.005, so this loss is 7 of them. Without the day, the
    # ramp would add 0.029 to it.
    roles = {"time": "day", "propensity": None, "ignore": "p"}
    found = judged(ramp(seed=seed, loss=0.05), {"always": "new"}, **roles, **more)
    assert found.verdict == "worse"
    assert holds(found.lift, -0.05 * 0.7)
    assert said(found, 'The old rule changed over "day"')
    assert said(found, '"r" drifted over "day"')


def test_a_propensity_that_missed_the_ramp_is_noticed():
    found = judged(ramp(4000) | {"p": 0.5}, {"always": "new"}, time="day")
    assert (found.verdict, found.lift.low) == ("unclear", None)
    assert "propensities do not fit" in found.reason


def thinned(count=100_000, seed=0):
    """A mail costs 0.5, and lifts sales of 20 from 2% to 3%. One in 20 who did not buy is kept."""
    random = np.random.default_rng(seed)
    mail = random.random(count) < 0.5
    buys = random.random(count) < 0.02 + 0.01 * mail
    rows = {"x": random.normal(size=count), "a": np.where(mail, "mail", "none"), "p": 0.5}
    rows |= {"r": 20.0 * buys - 0.5 * mail, "w": np.where(buys, 1, 20)}
    return pl.DataFrame(rows).filter(buys | (random.random(count) < 0.05))


@pytest.mark.parametrize("roles", [{}, {"propensity": None, "ignore": "p"}])
def test_sampling_weights_count(roles):
    found = judged(thinned(), {"always": "mail"}, weight="w", **roles)
    assert found.verdict == "worse"
    assert holds(found.lift, -0.15)
    assert holds(found.logged, 0.25)


def test_a_few_weights_that_carry_the_log_give_no_interval():
    rows = shop() | {"w": np.where(np.arange(2000) < 5, 1e4, 1)}
    found = judged(rows, {"always": "B"}, weight="w")
    assert (found.verdict, found.lift.low) == ("unclear", None)
    assert "A few weights carry the log" in found.reason


def stores(count=40, seed=0):
    """The coin is tossed once a store, and the offer does nothing."""
    random = np.random.default_rng(seed)
    store = np.repeat(np.arange(count), 100)
    return {
        "store": np.char.add("s", store.astype(str)),
        "x": random.normal(size=len(store)),
        "size": random.lognormal(size=count)[store],
        "a": np.where(random.random(count) < 0.5, "offer", "none")[store],
        "p": 0.5,
        "r": random.normal(50, 5, count)[store] + random.normal(0, 10, len(store)),
    }


def test_a_named_unit_within_a_wider_one_is_a_question():
    rows = stores() | {"customer": np.arange(4000) // 2}
    found = judged(rows, {"always": "offer"}, unit="customer")
    assert (found.verdict, found.lift.low) == ("unclear", None)
    assert "--overrule unit" in found.reason
    overruled = judged(rows, {"always": "offer"}, unit="customer", overrule="unit")
    assert "--overrule unit" not in overruled.reason


@pytest.mark.parametrize("roles", [{}, {"propensity": None, "ignore": "p"}])
def test_intervals_go_by_units(roles):
    found = [judged(stores(seed=n), {"always": "offer"}, unit="store", **roles) for n in range(6)]
    assert sum(holds(each.lift, 0) for each in found) >= 5
    # Half the difference of two means of 20 stores has an error of sqrt(26 / 10) / 2 = 0.81.
    assert np.mean([each.lift.high - each.lift.low for each in found]) == pytest.approx(3.3, 0.3)
    assert not any(said(each, "--ignore") for each in found)


@pytest.mark.parametrize("roles", [{}, {"ignore": "store,size"}, {"features": "x"}])
def test_a_unit_that_nobody_named_is_noticed_even_if_it_is_ignored(roles):
    found = judged(stores(), {"always": "offer"}, **roles)
    assert next((each.kind, each.column) for each in found.decided) == ("unit", "store")
    assert not said(found, "--ignore")
    assert found.verdict == "unclear"
    assert found.lift.low is None or found.lift.high - found.lift.low > 2


def test_too_few_units_give_no_interval():
    found = judged(stores(12), {"always": "offer"}, unit="store")
    assert (found.verdict, found.lift.low) == ("unclear", None)
    assert 'Only 12 units of "store"' in found.reason


def uplift_style(count=4000, seed=0):
    """The column holds the chance of the offer in every row. The offer does nothing."""
    random = np.random.default_rng(seed)
    x = random.random(count)
    offer = random.random(count) < 0.4 + 0.2 * x
    rows = {"x": x, "a": np.where(offer, "offer", "none"), "p": 0.4 + 0.2 * x}
    return rows | {"r": 100 * x + random.normal(0, 5, count)}


@pytest.mark.parametrize("roles", [{}, {"ignore": "x"}])
def test_the_chance_of_treatment_in_control_rows_is_named(roles):
    found = judged(uplift_style(), {"always": "none"}, **roles)
    assert (found.verdict, found.lift.low) == ("unclear", None)
    assert '"p" seems to be the chance of "offer" in every row' in found.reason
    assert 'write 1 minus it in the rows of "none"' in found.reason
    assert not said(found, "--ignore")


def test_the_chance_of_the_other_action_is_named():
    rows = shop(chance=lambda x: expit(x))
    assert "was not taken" in judged(rows | {"p": 1 - rows["p"]}, {"always": "B"}).reason


def test_an_even_chance_where_the_rule_went_by_a_column_is_noticed():
    rows = shop(4000, chance=lambda x: expit(0.5 * x)) | {"p": 0.5}
    found = judged(rows, {"always": "B"})
    assert 'do not fit the column "x"' in found.reason
    assert "--confounders x" in judged(rows, {"always": "B"}, ignore="x").decided[0].message


@pytest.mark.parametrize("seed", range(4))
def test_true_propensities_draw_no_warning_when_rounded(seed):
    rows = shop(3000, seed, lambda x: expit(x).clip(0.1, 0.9))
    rows |= {"p": rows["p"].round(2), "z": rows["x"] ** 2, "t": np.arange(3000)}
    assert (
        nextbest.read_log(pl.DataFrame(rows), **ROLES, ignore="z", time="t").summary()["warnings"]
        == []
    )


def keen_calls(count=6000, seed=0):
    """Calls do nothing and cost 2. Agents call the keen, at 3 to 1 odds, and the rest at 1 to 3."""
    random = np.random.default_rng(seed)
    keen = random.random(count) < 0.5
    call = random.random(count) < np.where(keen, 0.75, 0.25)
    paid = 12 * keen - 2 * call + random.normal(0, 1, count)
    return pl.DataFrame(
        {"x": random.normal(size=count), "a": np.where(call, "call", "no"), "r": paid}
    )


def test_the_headline_says_what_it_assumes_and_how_little_would_undo_it(command, tmp_path):
    keen_calls().write_csv(tmp_path / "calls.csv")
    flags = ["evaluate", "calls.csv", "--action", "a", "--reward", "r", "--always", "call"]
    headline = command(*flags).stdout.splitlines()[0]
    assert headline.startswith("Verdict: better, on an assumption.")
    assert "would undo the verdict" in headline
    assert 'strongest recorded column, "x"' in headline

    def at(odds):
        return json.loads(command(*flags, "--hidden-bias", odds, "--json").stdout)

    breaks_at = at(1)["breaks_at"]
    assert 1.3 < breaks_at < 3
    assert (at(breaks_at)["verdict"], at(0.98 * breaks_at)["verdict"]) == ("unclear", "better")
    assert at(3)["lift"]["low"] < -1


def test_a_lower_reward_can_be_the_better_one(tmp_path):
    rows = shop(3000, effect=0)
    rows["r"] = 1.0 * (np.random.default_rng(1).random(3000) < np.where(rows["a"] == "B", 0.1, 0.3))
    run = trained(rows, tmp_path, minimize=True)
    assert share_of(run, rows, "B") > 0.95
    assert run.evaluation.verdict == "better"
    assert run.evaluation.lift.value == pytest.approx(-0.1, abs=0.025)
    assert nextbest.evaluate(pl.DataFrame(rows), tmp_path).minimize


@pytest.mark.parametrize("depth", [0.45, -0.45, 0])
def test_intervals_allow_for_smoothing_over_a_dip_or_a_peak(depth):
    random = np.random.default_rng(0)
    dose = random.random(20_000)
    paid = 1 - 4 * (dose - 0.5) ** 2 - depth * np.exp(-0.5 * ((dose - 0.5) / 0.025) ** 2)
    rows = {"a": dose, "p": 1.0, "r": paid + random.normal(0, 0.5, len(dose))}
    found = judged(rows, {"always": 0.5}, continuous=True)
    assert holds(found.lift, 1 / 3 - depth * (1 - 0.025 * (2 * np.pi) ** 0.5))
    assert found.lift.high - found.lift.low < (0.2 if depth else 0.08)
    assert said(found, "changes sharply") == bool(depth)


def test_weights_that_average_far_from_one_are_remarked_on(public_data):
    path = public_data / "karlan_zinman/offers.csv.gz"
    rows = pl.read_csv(path, columns=["offer4", "grossinterest", "risk", "wave"])
    roles = {"action": "offer4", "reward": "grossinterest", "continuous": True}
    found = nextbest.evaluate(rows.gather_every(5), always=11.5, **roles)
    assert found.estimates["ips"].value < found.estimates["snips"].value
    assert said(found, "where 1 is expected")
