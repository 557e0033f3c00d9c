"""What nextbest works out about a log by itself, on logs whose true lift is known."""

import json

import numpy as np
import polars as pl
import pytest
from scipy.special import expit

import nextbest
from benchmarks.worlds import ROLES, mishaps
from nextbest import InputError
from nextbest.evaluation.diagnostics.diagnose import as_released
from nextbest.worlds import slates
from tests.evaluation.test_verdict import holds

HALF = {"propensity": 0.5}


def drawn(design, size=3000, clean=False, seed=0):
    rows = design(np.random.default_rng(seed), size, clean)
    rows = rows.filter("kept") if "kept" in rows else rows
    return rows.drop("gain", "usual", "today", "kept", strict=False)


def treating(rows, **flags):
    return nextbest.evaluate(rows, always=1, **ROLES | flags)


def kinds(found):
    return [(each.kind, each.column) for each in found.decided]


def width(found):
    return found.lift.high - found.lift.low


def inspected(rows, **flags):
    summary = nextbest.read_log(rows, **ROLES | flags).summary()
    return [(each["kind"], each["column"]) for each in summary["decided"]]


@pytest.mark.parametrize("absent", [("band", "member"), ("x", "z")])
def test_rows_that_a_join_repeated_count_once(absent):
    rows = drawn(mishaps.joined, 1500).drop(absent)
    found, naive = treating(rows, **HALF), treating(rows, overrule="unit", **HALF)
    assert (kinds(found), kinds(naive)) == ([("unit", None)], [])
    assert holds(found.lift, 0)
    # With 1 to 4 copies, the variance grows by E[m^2] / E[m] = 3.
    assert width(found) / width(naive) == pytest.approx(3**0.5, rel=0.15)
    assert found.scores()["unit"].n_unique() <= 1500


def test_a_join_that_added_a_column_is_found_too():
    rows = drawn(mishaps.joined, 1500).drop("band", "member")
    line = np.random.default_rng(1).normal(size=len(rows))
    assert inspected(rows.with_columns(line=line)) == [("unit", None)]


@pytest.mark.parametrize("flags", [{}, HALF])
@pytest.mark.parametrize("has_id", [True, False])
def test_customers_who_are_mostly_in_one_arm_are_the_units(has_id, flags):
    rows = drawn(mishaps.customers, 3600)
    found = (
        treating(rows, ignore="customer", **flags)
        if has_id
        else treating(rows.drop("customer"), **flags)
    )
    assert kinds(found) == [("unit", "customer" if has_id else None)]
    assert holds(found.lift, 0)
    # Levels of variance 1 give an error of sqrt((0.81 + 1 / 12) / 300) = 0.055.
    assert width(found) == pytest.approx(2 * 1.96 * 0.055, rel=0.35)


def test_an_ignored_id_that_repeats_is_the_unit_at_little_cost():
    rows = drawn(mishaps.customers, 3600, clean=True).select(
        "x", "action", "reward", user_id="customer"
    )
    found = treating(rows, ignore="user_id", **HALF)
    assert kinds(found) == [("unit", "user_id")]
    assert width(found) < 1.1 * width(treating(rows.drop("user_id"), **HALF))


def test_a_rule_that_goes_by_coarse_features_makes_no_units():
    random = np.random.default_rng(0)
    age, size, kind = (
        random.integers(18, 80, 4000),
        random.integers(0, 9, 4000),
        random.integers(0, 40, 4000),
    )
    action = 1 * (random.random(4000) < expit((age - 50) / 4 + size - 4))
    rows = pl.DataFrame({"age": age, "size": size, "kind": kind, "action": action})
    for reward in (age * action + size, (age > 40) * action, random.normal(size=4000).round(1)):
        assert ("unit", None) not in (found := inspected(rows.with_columns(reward=1.0 * reward)))
        assert ("unit", "age") not in found


@pytest.mark.parametrize(
    ("column", "ignored"), [("day", False), ("day", True), ("ticket", True), ("code", True)]
)
def test_a_time_that_nobody_named_keeps_a_trend_from_passing_for_a_gain(column, ignored):
    rows = drawn(mishaps.ramped, 8000).with_columns(code=pl.format("T-{}", "ticket"))
    found = treating(rows.select("x", "action", "reward", column), ignore=[column] * ignored)
    assert kinds(found) == [("time", column)]
    assert holds(found.lift, -0.05)


def test_the_learner_allows_for_a_time_that_nobody_named():
    rows = drawn(mishaps.ramped).drop("day")
    rows = rows.with_columns(pl.col("reward") - 0.2 * pl.col("action"))  # the trend adds 0.47
    run = nextbest.train(rows, holdout=0, **ROLES)
    assert set(run.policy.manifest.features) == {"x", "z"}
    assert run.policy.predict(rows)["action"].mean() < 0.1


def test_a_number_given_after_sorting_is_no_time():
    rows = drawn(mishaps.in_order)
    found, plain = treating(rows, ignore="line"), treating(rows.drop("line"))
    assert (kinds(found), found.reason, found.lift) == ([], plain.reason, plain.lift)


def test_the_401k_file_gives_the_plain_estimate_in_any_order(public_data):
    pandas = pytest.importorskip("pandas")
    features = ["age", "inc", "fsize", "educ", "db", "marr", "twoearn", "pira", "hown"]
    rows = pandas.read_stata(public_data / "trials/sipp1991.dta")[["e401", "net_tfa", *features]]
    published, shuffled = (
        nextbest.evaluate(each, always=1, against_always=0, action="e401", reward="net_tfa").lift
        for each in (rows, rows.sample(frac=1, random_state=0).reset_index(drop=True))
    )
    assert published == shuffled
    assert published.value == pytest.approx(7231, abs=2262)


def with_ties():
    """Few distinct rows, with a unit and a metric that tell some of them apart."""
    random = np.random.default_rng(0)
    rows = drawn(mishaps.joined, 1200, clean=True).select("band", "member", "action")
    cells = {"reward": random.integers(0, 2, 1200), "calls": random.integers(0, 3, 1200)}
    return rows.with_columns(**cells, store=random.integers(0, 90, 1200))


def with_blanks():
    rows = drawn(mishaps.risky, 1200)
    return rows.with_columns(reward=pl.when(pl.col("z") + pl.col("risk") < 1).then("reward")).drop(
        "risk"
    )


def in_steps():
    rows = drawn(mishaps.faded, 1200, clean=True).drop("day")
    return rows.with_columns(who=pl.int_range(1200) // 3, step=pl.int_range(1200) % 3)


@pytest.mark.parametrize(
    ("rows", "flags"),
    [
        (drawn(mishaps.customers, 1200), {"ignore": "customer"}),
        (with_ties(), {"unit": "store", "metrics": "calls"}),
        (with_blanks(), {"missing_reward": "skip"}),
        (in_steps(), {"episode": "who", "time": "step"}),
        (drawn(mishaps.risky, 800).drop("action"), {"action": "risk", "continuous": True}),
    ],
)
def test_a_shuffle_changes_no_answer(rows, flags):
    first, second = (
        nextbest.train(each, **ROLES | flags)
        for each in (rows, rows.sample(fraction=1, shuffle=True, seed=1))
    )
    assert first.policy.predict(rows).equals(second.policy.predict(rows))
    assert vars(first.evaluation.lift) == pytest.approx(vars(second.evaluation.lift), rel=1e-9)
    assert first.evaluation.metrics == second.evaluation.metrics


@pytest.mark.parametrize(
    ("design", "column"), [(mishaps.bought, "bought"), (mishaps.late, "days_late")]
)
def test_a_column_that_gives_the_outcome_away_is_left_out(design, column):
    world = mishaps.Mishap(design, 0)
    run = nextbest.train(world.log(0, 3000), **world.columns)
    assert kinds(run.evaluation) == [("leaks_reward", column)]
    assert "--features" in run.evaluation.decided[0].message
    assert column not in run.policy.manifest.features
    assert holds(run.evaluation.lift, world.value(run.policy) - world.old)


def test_features_overrule_that():
    run = nextbest.train(drawn(mishaps.bought, 600), features="x,bought", holdout=0, **ROLES)
    assert (list(run.policy.manifest.features), run.evaluation.decided) == (["x", "bought"], [])


def test_a_policy_that_goes_by_a_leak_gets_no_verdict():
    rows = drawn(mishaps.bought)
    run = nextbest.train(drawn(mishaps.bought, 600, clean=True), holdout=0, **ROLES)
    for policy in (run.policy, lambda seen: seen["bought"].cast(pl.Int64)):
        found = nextbest.evaluate(rows, policy, **ROLES)
        assert (found.verdict, found.lift.low) == ("unclear", None)
        assert "The policy goes by it" in found.reason
    assert nextbest.evaluate(rows, lambda seen: [0] * len(seen), **ROLES).verdict == "better"


def test_the_last_step_of_a_process_is_no_leak():
    rows = in_steps().with_columns(stage="step")
    late = pl.when(pl.col("step") == 2).then(pl.col("reward") + 5 * pl.col("action")).otherwise(0)
    log = nextbest.read_log(rows.with_columns(reward=late), episode="who", time="step", **ROLES)
    assert (log.summary()["decided"], log.summary()["warnings"]) == ([], [])


@pytest.mark.parametrize("flags", [{"ignore": "risk"}, {"features": "x,z"}])
def test_a_left_out_column_that_would_change_the_verdict_is_asked_about(flags):
    rows = drawn(mishaps.risky)
    found = treating(rows, **flags)
    assert found.verdict == "unclear"
    assert holds(found.lift, -0.1)
    assert "--confounders risk" in found.reason
    assert "--after risk" in found.reason
    assert "--after risk" in nextbest.train(rows, **ROLES | flags).evaluation.reason


def test_either_answer_settles_it():
    assert holds(treating(drawn(mishaps.risky), confounders="risk").lift, -0.1)
    assert holds(treating(drawn(mishaps.mediated), after="visits").lift, -0.1)


def test_one_that_only_moves_the_lift_widens_its_interval():
    rows = drawn(mishaps.risky).with_columns(pl.col("reward") + pl.col("action"))
    found = treating(rows, ignore="risk")
    assert found.verdict == "better"
    assert holds(found.lift, 0.4)
    assert found.allowances["left_out_columns"].down > 0.2


def test_propensities_that_fit_the_features_are_believed():
    found = treating(drawn(mishaps.mediated), ignore="visits", **HALF)
    assert (found.verdict, found.warnings, kinds(found)) == ("worse", [], [("after", "visits")])
    assert holds(found.lift, -0.1)


@pytest.mark.parametrize("flag", ["features", "confounders", "protected", "segments"])
def test_a_column_cannot_come_both_before_and_after(flag):
    with pytest.raises(InputError, match='"visits" is both --after and'):
        nextbest.read_log(drawn(mishaps.mediated, 50), after="visits", **ROLES, **{flag: "visits"})


def test_a_run_remembers_what_came_after():
    run = nextbest.train(drawn(mishaps.mediated, 1500), after="visits", holdout=0, **ROLES)
    rows = drawn(mishaps.mediated, seed=1)
    assert (
        nextbest.evaluate(rows, run.policy).lift
        == nextbest.evaluate(rows.drop("visits"), run.policy).lift
    )


@pytest.mark.parametrize("flags", [{"time": "day"}, {"ignore": "day"} | HALF])
def test_an_effect_that_faded_is_judged_as_it_is_now(flags):
    found = treating(drawn(mishaps.faded), **flags)
    assert (found.verdict, kinds(found)[-1]) == ("worse", ("period", "day"))
    assert found.lift.value == pytest.approx(-0.2, abs=0.1)  # three standard errors
    assert 750 < found.episodes < 950
    assert holds(treating(drawn(mishaps.faded), overrule="period", **flags).lift, 0.15)


def test_a_policy_learns_from_the_current_period_and_is_not_judged_on_the_old():
    rows = drawn(mishaps.faded)
    run = nextbest.train(rows, time="day", **ROLES)
    assert run.policy.predict(rows)["action"].mean() < 0.1
    assert nextbest.evaluate(rows, run.policy).lift.low is None


def test_a_period_that_is_too_short_gives_no_verdict():
    rows = drawn(mishaps.faded, clean=True).with_columns(day=pl.int_range(3000))
    turned = pl.col("reward") - 5 * pl.col("action") * (pl.col("day") >= 2920)
    found = treating(rows.with_columns(reward=turned), time="day")
    assert (found.verdict, found.lift.low) == ("unclear", None)
    assert "too few to judge" in found.reason


def test_an_id_is_not_enough_to_drop_the_older_rows_by():
    rows = drawn(mishaps.faded).drop("day").with_row_index("customer_id")
    rows = rows.with_columns(pl.col("reward") + pl.col("action") * 0.1)
    assert "--time customer_id" in treating(rows, ignore="customer_id").reason


def test_losses_that_have_not_come_yet_are_not_taken_for_a_new_period():
    random = np.random.default_rng(0)
    day, action = random.integers(0, 365, 6000), random.integers(0, 2, 6000)
    lost = (random.random(6000) < 0.15) & (day + random.integers(60, 270, 6000) < 365)
    rows = pl.DataFrame({"day": day, "action": action, "reward": action * (10.0 - 110 * lost)})
    assert treating(rows, time="day", **HALF).verdict != "better"
    dated = rows.with_columns(day=mishaps.FIRST_DAY + day)
    assert ("unripe", "day") in kinds(treating(dated, ignore="day", **HALF))


def test_the_copies_of_a_counted_row_are_separate_cases():
    rows = drawn(mishaps.joined, 300, clean=True).drop("band", "member").with_columns(n=4)
    assert kinds(treating(rows, count="n", **HALF)) == []


def test_an_experiment_that_lost_rows_is_told_so():
    found = treating(drawn(mishaps.lost), **HALF)
    assert (found.verdict, found.lift.low) == ("unclear", None)
    assert 'lost rows: "1" has 3' in found.reason  # 60% of the 53% that earned less than 0


@pytest.mark.parametrize("design", mishaps.WAYS, ids=lambda design: design.__name__)
def test_nothing_is_dropped_or_doubted_in_a_clean_twin(design):
    for seed in range(len(mishaps.WAYS[design])):
        world = mishaps.Mishap(design, seed, clean=True)
        summary = nextbest.read_log(world.log(seed, 2400), **world.columns).summary()
        assert {each["kind"] for each in summary["decided"]} <= {"time", "id"}
        assert summary["warnings"] == []


def test_a_confounder_that_stray_text_turned_into_labels_is_still_allowed_for():
    rows = drawn(mishaps.risky).with_columns(risk=pl.format("{} pts", pl.col("risk").round(2)))
    assert holds(treating(rows).lift, -0.1)


def test_a_baseline_cannot_win_on_the_episodes_that_it_learned_from():
    rows = drawn(mishaps.faded, 1000, clean=True).drop("day")
    rival = nextbest.train(rows, learner="trees", holdout=0, **ROLES | HALF).policy
    found = nextbest.train(
        rows, learner="clone", against=rival, holdout=0.5, **ROLES | HALF
    ).evaluation
    assert (found.verdict, "flatters it" in found.reason) == ("unclear", True)


def test_predict_notices_a_column_that_is_never_filled_in_time(caplog):
    rows = drawn(mishaps.late, 1000)
    run = nextbest.train(rows, features="x,days_late", holdout=0, **ROLES)
    with caplog.at_level("INFO"):
        run.policy.predict(rows.with_columns(days_late=0))
    assert "filled in after the decision" in caplog.text


def test_a_run_that_an_earlier_release_began_keeps_its_features():
    rows = drawn(mishaps.bought, 600)
    log = nextbest.read_log(rows, **ROLES)
    earlier = as_released(log)
    assert list(earlier.features) == ["x", "z", "bought"]
    assert earlier.sample(600)["x"].equals(rows["x"])
    assert "--overwrite" in earlier.diagnosis.doubts[0].message


def test_one_coarse_trait_is_enough_to_keep_customers_together():
    rows = drawn(mishaps.customers, 3600).drop("customer", "tenure", "region")
    assert inspected(rows) == inspected(rows, **HALF) == [("unit", "age")]


@pytest.mark.parametrize("flags", [{"time": "step"}, {"ignore": "step"} | HALF])
def test_steps_that_a_join_repeated_give_no_verdict(flags):
    rows = in_steps()
    copies = np.repeat(np.arange(1200), np.random.default_rng(0).integers(1, 4, 1200))
    assert treating(rows, episode="who", **flags).verdict == "better"
    found = treating(rows[copies], episode="who", **flags)
    assert (found.verdict, "Remove the copies" in found.reason) == ("unclear", True)


def test_slates_that_a_join_repeated_count_once_in_any_order():
    rows = slates.simulate(600).unique(slates.COLUMNS["episode"], keep="first", maintain_order=True)
    flags = slates.COLUMNS | {"episode": None, "time": None}
    copies = rows[np.repeat(np.arange(len(rows)), 3)]
    once, thrice, shuffled = (
        nextbest.evaluate(each, uniform=True, **flags)
        for each in (rows, copies, copies.sample(fraction=1, shuffle=True, seed=0))
    )
    assert thrice.lift == shuffled.lift
    assert thrice.standard_errors["logged"] == pytest.approx(once.standard_errors["logged"], 0.02)


@pytest.mark.parametrize("flags", [{}, HALF, {"time": "tick"}, {"features": "x"}, {"ignore": "*"}])
@pytest.mark.parametrize("design", [mishaps.customers, mishaps.risky, mishaps.ramped])
def test_columns_of_any_type_can_be_checked(design, flags):
    rows = drawn(design, 900)
    row, tied = pl.int_range(pl.len()), (pl.col("reward") + pl.col("action")).round()
    rows = rows.with_columns(
        tick=row // 12,
        long=row.cast(pl.UInt64) + 2**63,
        exact=tied.cast(pl.Decimal(9, 2)),
        huge=pl.when(row % 7 == 0).then(1e300).otherwise(tied),
        gaps=pl.when(row % 3 > 0).then(tied).otherwise(float("nan")),
        flag=pl.when(row % 5 > 0).then(tied > 0),
        level=tied.cast(pl.String).cast(pl.Categorical),
        stamp=(row * 10**10).cast(pl.Datetime("us", "UTC")),
        tags=pl.concat_list(tied.cast(pl.String)),
        nothing=None,
    )
    found = treating(rows, **flags)
    assert found.episodes == 900
    json.dumps(found.to_dict(), allow_nan=False)


def by_date(name, days, reward_of, seed=0, count=3500, **flags):
    """Judge treating all over treating none, in a fair test with a column of dates."""
    random = np.random.default_rng(seed)
    day, action = random.integers(days, size=count), random.integers(2, size=count)
    dates = pl.Series(np.datetime64("2024-01-01") + day)
    dates = dates.scatter(5, None) if flags.pop("blank", False) else dates
    rows = pl.DataFrame({name: dates, "a": action, "y": 1.0 * reward_of(day, action, random)})
    roles = {"action": "a", "reward": "y", "propensity": 0.5} | flags
    return nextbest.evaluate(rows, always=1, against_always=0, **roles)


def turning(at):
    return lambda day, a, random: np.where(at(day), 0.6, -0.6) * a + random.normal(size=len(a))


def test_no_row_is_dropped_by_a_date_that_may_be_the_customers_own():
    found = by_date("contract_start", 1500, turning(lambda day: day > 1100))
    assert (found.verdict, found.episodes) == ("unclear", 3500)
    assert "--time contract_start" in found.reason
    assert by_date("last_order", 1500, turning(lambda day: day > 1100)).verdict == "worse"


@pytest.mark.parametrize("flags", [{}, {"time": "date"}])
def test_a_weekend_is_neither_a_new_period_nor_unripe(flags):
    found = by_date("date", 14, turning(lambda day: day % 7 >= 5), **flags)
    assert (found.verdict, found.episodes) == ("worse", 3500)

    def quiet(day, action, random):
        return random.random(len(day)) < np.where(day % 7 >= 5, 0.04, 0.2) * (1 + action)

    found = by_date("date", 28, quiet, **flags)
    assert (found.verdict, found.episodes) == ("better", 3500)


def test_a_blank_date_does_not_hide_a_change():
    assert by_date("sent_on", 300, turning(lambda day: day < 220), blank=True).verdict == "worse"


def test_unripe_outcomes_along_a_date_of_unknown_meaning_are_asked_about():
    def loans(day, action, random):
        due = day + random.integers(60, 240, len(day))
        return action * np.where((random.random(len(day)) < 0.13) & (due < 365), -100, 11)

    found = by_date("created_at", 365, loans)
    assert found.verdict == "unclear"
    assert "--time created_at" in found.reason


def test_a_segment_that_never_buys_may_be_what_the_old_rule_went_by():
    random = np.random.default_rng(0)
    free = random.random(3000) < 0.3
    action = 1 * (random.random(3000) < np.where(free, 0.2, 0.65))
    bought = 1 * (~free & (random.random(3000) < 0.75 - 0.03 * action))
    rows = pl.DataFrame({"free": free, "a": action, "y": bought})
    found = nextbest.evaluate(rows, always=1, against_always=0, action="a", reward="y")
    assert found.verdict != "better"


def test_strong_predictors_stay_features():
    random = np.random.default_rng(0)
    spent, action = random.lognormal(5, 1, 3000), random.integers(2, size=3000)
    price = random.choice([9, 19, 49, 99], 3000, p=[0.4, 0.3, 0.2, 0.1])
    renewed = price * (random.random(3000) < 0.98)
    for x, y in ((spent, spent * random.lognormal(0, 0.1, 3000)), (price, renewed)):
        rows = pl.DataFrame({"x": x, "a": action, "y": y})
        summary = nextbest.read_log(rows, action="a", reward="y", propensity=0.5).summary()
        assert (list(summary["features"]), summary["decided"]) == (["x"], [])
