"""The default verdict of `train`, its baselines, and the figures that it shows."""

import numpy as np
import polars as pl
import pytest
from scipy import stats
from scipy.optimize import linprog

import nextbest
from benchmarks.calibration import evaluated
from benchmarks.worlds import strains
from benchmarks.worlds.designs import Doses, FewStates, Forgotten, Subscribers, confounded
from nextbest.api import fit
from nextbest.api.fit import hold_out
from nextbest.evaluation.hidden_bias import breaking_point, pinball
from nextbest.evaluation.intervals import interval, jump_sizes, tails
from nextbest.evaluation.nuisances import Nuisances
from nextbest.evaluation.result import Estimate
from nextbest.evaluation.stages import Lead
from nextbest.evaluation.verdict import within
from nextbest.spec import Spec
from tests.evaluation.test_traps import share_of, stores, trained
from tests.evaluation.test_verdict import ROLES, holds, judged, said, shop, steps


def read(rows, **columns):
    return nextbest.read_log(pl.DataFrame(rows), **ROLES | columns)


def half_width(found):
    return (found.high - found.low) / 2


def members(log, condition, column="@episode"):
    return set(log.where(condition).parts.select(column)[column])


@pytest.mark.parametrize(
    ("rows", "unit", "sizes"), [(shop(400), None, [100, 220]), (stores(), "store", [10, 22])]
)
def test_each_stage_is_judged_once_by_what_it_did_not_learn_from(rows, unit, sizes):
    log, column = read(rows, unit=unit), "@unit" if unit else "@episode"
    split = hold_out(log, Spec())
    learned, judged = (
        [members(log, getattr(stage, side), column) for stage in split.stages]
        for side in ("learned", "judged")
    )
    assert split.learned.size == log.size
    assert list(map(len, learned)) == sizes
    assert learned[1] == learned[0] | judged[0]
    assert len(judged[0]) + len(judged[1]) + sizes[0] == log.units
    assert not any(own & other for own, other in zip(learned, judged, strict=True))
    assert members(split.held, pl.lit(True), column) == judged[0] | judged[1]


def test_only_fresh_episodes_judge():
    log, fresh = read(shop(400)), pl.col("@episode") >= 300
    split = hold_out(log, Spec(), fresh)
    assert members(split.held, pl.lit(True)) == set(range(300, 400))
    assert members(log, split.stages[0].learned) == set(range(300))


def test_a_large_log_and_a_given_share_are_held_out_plainly(monkeypatch):
    log = read(shop(400))
    assert hold_out(log, Spec(holdout=0.5)).learned.size.episodes == 200
    assert hold_out(log, Spec(holdout_by="time")).held.size.episodes == 120
    for name in ("LARGE_ROWS", "LARGE_UNITS", "LARGE_EARNING"):
        assert hold_out(log, Spec()).stages
        monkeypatch.setattr(fit, name, 100)
    assert hold_out(log, Spec()).learned.size.episodes == 280


def halves(count, seed=0):
    """B earns 1 more where x is above 0, and 1 less below. The best lift is 0.5."""
    rows = shop(count, seed, effect=0)
    rows["r"] += (rows["a"] == "B") * np.sign(rows["x"])
    return rows | {"pick": np.where(rows["x"] > 1, "B", "A")}


def test_the_whole_log_gives_a_shorter_interval_that_holds_for_the_saved_policy(tmp_path):
    rows, fresh = halves(2000), np.random.default_rng(9).normal(size=5000)
    run = trained(rows, tmp_path / "all", ignore="pick")
    held = trained(rows, tmp_path / "held", ignore="pick", holdout=0.3).evaluation
    chosen = (run.policy.predict(pl.DataFrame({"x": fresh}))["action"] == "B").to_numpy()
    found = run.evaluation
    assert (found.verdict, found.episodes, held.episodes) == ("better", 1500, 600)
    assert holds(found.lift, np.mean((chosen - 0.5) * np.sign(fresh)))
    assert half_width(found.lift) < 0.7 * half_width(held.lift)
    assert found.single.verdict == "better"
    assert holds(found.single.lift, 0.5)


def test_a_policy_that_is_one_action_needs_no_model_and_train_takes_a_baseline(tmp_path):
    rows = shop(1500) | {"pick": "A"}
    run = trained(rows, tmp_path, against_choice="pick")
    assert share_of(run, rows, "B") > 0.9
    assert list(run.policy.manifest.features) == ["x"]
    assert holds(run.evaluation.lift, 1)
    assert (run.evaluation.single.action, run.evaluation.single.verdict) == ("B", "unclear")
    assert "model" in run.evaluation.single.reason
    assert 'against_choice = "pick"' in (tmp_path / "config.toml").read_text()


def test_baselines_are_paired():
    rows = halves(3000)
    assert judged(rows, {"always": "B", "against_always": "B"}).lift == Estimate(0, 0, 0)
    found = judged(rows, {"always": "A", "against_choice": "pick"})
    assert holds(found.lift, -0.1587)  # the share of a normal above 1
    assert half_width(found.lift) < 0.05
    assert 'than the choices in the column "pick"' in found.reason


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ({"against_always": "C"}, '--against-always is "C"'),
        ({"against_choice": "nowhere"}, "--against-choice"),
        ({"against_always": "A", "against_choice": "pick"}, "one baseline"),
        ({"hidden_bias": 0.5}, "hidden_bias"),
    ],
)
def test_a_baseline_that_cannot_be_judged_is_refused_before_learning(given, words, tmp_path):
    with pytest.raises(nextbest.InputError, match=words):
        trained(halves(100), tmp_path / "run", **given)
    assert not (tmp_path / "run").exists()


def saved(stages, least, most):
    return Lead(least, most).allowance(stages).applied(stages)


def test_a_lead_moves_each_end_by_its_own_bound_and_never_makes_a_verdict():
    assert saved(Estimate(5, 4, 6), 1, 3) == Estimate(6, 5, 9)
    assert saved(Estimate(5, 4, 6), -1, 3) == Estimate(5, 4, 9)
    assert saved(Estimate(0, -1, 1), 20, 30) == Estimate(0, -1, 31)
    assert saved(Estimate(-10, -11, -9), 2, 10) == Estimate(-10, -11, 1)


def test_a_saved_policy_that_trails_its_stages_is_charged_in_full():
    assert saved(Estimate(5, 4, 6), -12, -10) == Estimate(-5, -6, 6)


def strained(world, size, seed=0):
    run = nextbest.train(world.log(seed, size), **world.columns)
    return run.evaluation, world.value(run.policy) - world.old


def test_the_interval_holds_where_the_stages_fall_far_short_of_the_saved_policy():
    found, truth = strained(strains.Stores(1000), 4000)
    assert truth > 0.9
    assert found.verdict == "better"
    assert holds(found.lift, truth)


def test_a_single_action_is_judged_on_every_row_as_a_t_test_would():
    world = strains.Linear(0.3, slopes=0)
    rows = world.log(0, 2000).select("action", "chance", "reward")
    found = nextbest.train(rows, **world.columns).evaluation
    arms = [rows.filter(action=arm)["reward"] for arm in (1, 0)]
    expected = stats.ttest_ind(*arms).confidence_interval()
    assert found.episodes == 2000
    assert (2 * found.lift.low, 2 * found.lift.high) == pytest.approx(expected, abs=0.02)


def test_a_linear_reward_is_judged_as_closely_as_by_least_squares():
    world = strains.Linear(0.1)
    found = nextbest.evaluate(world.log(0, 3000), always=1, **world.columns)
    assert half_width(found.lift) < 1.1 * 1.96 / 3000**0.5


def test_rows_that_never_got_an_action_are_bounded_and_the_rest_are_judged():
    world = strains.Minors(0.06)
    found = nextbest.evaluate(world.log(0, 3000), always=1, **world.columns)
    assert found.verdict == "better"
    assert found.unsupported == pytest.approx(0.06, abs=0.015)
    assert holds(found.lift, 0.53)


def test_where_episodes_end_the_lift_is_the_plain_total():
    world = strains.Teaser(cost=12)
    rows = world.log(0, 200).with_columns(pick=(pl.col("month") == 0).cast(int))
    found = nextbest.evaluate(rows, choice="pick", **world.columns)
    assert (found.verdict, found.gamma) == ("worse", 1)
    assert holds(found.lift, -1)


def test_a_heavy_tail_that_the_log_hardly_shows_seldom_gives_a_verdict():
    random, false = np.random.default_rng(0), 0
    for _ in range(200):
        rewards = random.pareto(1.5, 1500) - 2
        jumps = jump_sizes(tails(np.ones(1500)), tails(rewards - rewards.mean()))
        false += interval(rewards, np.ones(1500), jumps).sign != 0
    assert false <= 16  # 5%, and two standard errors; a plain interval gives about 70


def test_what_the_rewards_rule_out_is_not_shown():
    assert within(Estimate(0.01, -0.04, 0.08), 0, 1) == Estimate(0.01, 0, 0.08)
    assert within(Estimate(1.5), 0, 1) == within(Estimate(2, 1.5, 2.5), 0, 1) == Estimate()
    rows = {"a": ["A", "B"] * 50, "r": [1, 1, 1, 0] * 25, "p": 0.1}
    found = judged(rows, {"always": "A"})
    assert found.estimates["ips"] == Estimate()
    assert said(found, "not to be trusted: ips")
    assert said(found, "weights of the policy average 5.00")


def test_weights_that_stray_from_one_by_chance_draw_no_warning():
    # 58 heads in 100 tosses are 1.6 standard errors from 50, and make the weights average 1.16.
    rows = {"a": ["B"] * 58 + ["A"] * 42, "r": [0, 1] * 50, "p": 0.5}
    assert not said(judged(rows, {"always": "B"}), "where 1 is expected")


def test_without_an_interval_the_terminal_shows_no_lift(command, tmp_path):
    pl.DataFrame(shop(20)).write_csv(tmp_path / "log.csv")
    shown = command("evaluate", "log.csv", "--action", "a", "--reward", "r", "--always", "B").stdout
    assert "old rule  " in shown
    assert "lift" not in shown


def test_no_number_of_episodes_is_promised_where_the_lift_may_well_be_0():
    found = [judged(shop(300, seed, effect=0), {"always": "B"}) for seed in range(6)]
    near = [each for each in found if abs(each.lift.value) < half_width(each.lift) / 2]
    assert near
    assert all(each.more_episodes is None for each in near)


@pytest.mark.parametrize("odds", [1.3, 4])
def test_the_pinball_loss_is_the_optimum_of_the_linear_programme(odds):
    outcomes = np.random.default_rng(0).exponential(size=200)
    most = linprog(-outcomes, A_eq=np.ones((1, 200)), b_eq=[200], bounds=(1 / odds, odds))
    centre = np.quantile(outcomes, odds / (1 + odds), method="inverted_cdf")
    assert pinball(outcomes - centre, odds).sum() == pytest.approx(-most.fun - outcomes.sum())


def test_the_breaking_point_is_the_least_odds_that_undo_a_verdict():
    assert 37 <= breaking_point(lambda odds: odds < 37) < 37.2
    assert breaking_point(lambda odds: True) is None


def test_hidden_bias_at_the_true_odds_reaches_the_truth_and_little_further():
    rows, sharp = confounded(2, 0, 8000)
    roles = {"action": "action", "reward": "reward", "always": True}
    assert nextbest.evaluate(rows, **roles).verdict == "better"
    found = nextbest.evaluate(rows, **roles, hidden_bias=2)
    assert holds(found.lift, 0)
    assert sharp < half_width(found.lift) < 1.3 * sharp
    assert any("Only the verdict" in each for each in found.warnings)  # and not `actions`
    found = nextbest.evaluate(rows.with_columns(m="reward"), **roles, hidden_bias=2, metrics="m")
    assert any("Only the verdict allows for hidden bias" in each for each in found.warnings)


@pytest.mark.parametrize("length", [3, 10])
def test_hidden_bias_covers_short_episodes_and_says_where_it_cannot(length):
    """The keen earn 1 more at every step, and get offers at 2 to 1 odds. Offers do nothing."""
    random, rows = np.random.default_rng(0), steps(2000, length)[1]
    keen = np.repeat(random.random(2000) < 0.5, length)
    rows["a"] = np.where(random.random(len(keen)) < np.where(keen, 2 / 3, 1 / 3), "offer", "none")
    rows["r"] = keen + random.normal(0, 1, len(keen))
    roles = {"episode": "id", "propensity": None, "ignore": "p"}
    plain, found = (
        judged(rows, {"always": "offer", "hidden_bias": odds}, **roles) for odds in (None, 2)
    )
    assert (plain.verdict, found.verdict) == ("better", "unclear")
    if length == 3:
        assert holds(found.lift, 0)
        assert 1 < plain.breaks_at < 2
    else:
        assert (found.lift.low, plain.breaks_at) == (None, None)
        assert "No bound" in found.reason
        assert "No bound" in plain.proviso


def test_the_balance_table_finds_the_column_that_moved_the_odds():
    rows = shop(4000, chance=lambda x: np.where(x > 0, 0.75, 0.25))
    rows["z"] = np.random.default_rng(1).normal(size=4000)
    strong, idle = judged(rows, {"always": "B"}, propensity=None, ignore="p").balance
    assert (strong.column, strong.odds) == ("x", pytest.approx(3, rel=0.15))
    assert strong.before == pytest.approx(0.8, abs=0.08)  # twice half the mean of |x|
    assert strong.after < 0.15
    assert idle.odds < 1.2
    assert judged(rows, {"always": "B"}).breaks_at is None


def test_few_states_that_hold_the_past_give_an_interval_near_the_efficiency_bound():
    world = FewStates(0, 6)
    policy, rows = world.good(), world.log(0, 1500)
    rows = rows.with_columns(pick=policy.predict(rows)["action"])
    found = nextbest.evaluate(rows, choice="pick", **world.columns)
    assert holds(found.lift, world.value(policy) - world.old)
    assert 0.8 < half_width(found.lift) / (1.96 * world.least_error(policy, 1500)) < 1.3


@pytest.mark.parametrize("cost", [0.0, 0.2])
def test_history_is_dropped_only_where_it_tells_nothing(cost):
    offer, rows = steps(1500, 4)
    reward = offer - cost * np.pad(offer[:, :-1], ((0, 0), (1, 0)))
    reward += np.random.default_rng(1).normal(size=reward.shape)
    assert Nuisances(read(rows | {"r": reward.ravel()}, episode="id"), 1).sample.markov == (
        cost == 0
    )


def test_the_interval_holds_where_only_the_whole_log_finds_a_moving_peak(tmp_path):
    world = Doses(4017)
    run = nextbest.train(world.log(4017, 3000), tmp_path, **world.columns)
    assert holds(run.evaluation.lift, world.value(run.policy) - world.old)


def test_the_weight_of_paths_that_the_log_never_took_is_bounded_and_not_averaged():
    """A fifth of the cases are bold, and stray twice under the policy. The log never shows that."""
    random, count = np.random.default_rng(0), 6000
    bold, strayed = random.random(count) < 0.2, random.random((2, count)) < 0.25
    strayed[1] &= ~(bold & strayed[0])
    steps = [
        pl.DataFrame({"id": range(count), "bold": bold, "step": step, "a": 1 * strayed[step]})
        .with_columns(pick=1 * bold, first=step * (bold & strayed[0]))
        .with_columns(r=step * random.uniform(-1, 1, count))
        for step in range(2)
    ]
    chance = pl.when(pl.col("first") == 1).then(1).otherwise(0.75 - pl.col("a") / 2)
    rows = pl.concat(steps).with_columns(p=chance).sort("id", "step")
    roles = {"action": "a", "reward": "r", "propensity": "p", "episode": "id"}
    found = nextbest.evaluate(rows, choice="pick", **roles)
    # Only one bold case in four got so far in the log, but under the policy they all do.
    assert found.unsupported < 0.05
    assert found.allowances["untried_actions"].down == pytest.approx(0.2, abs=0.04)
    assert any("a series of actions" in each for each in found.warnings)


def test_the_interval_holds_where_the_saved_policy_found_a_pattern_that_its_stages_missed():
    found, truth = strained(strains.Parity(3), 4000, seed=22)
    assert found.allowances["saved_policy"].up > 0.3
    assert holds(found.lift, truth)


def of_good_policy(world, size, seed):
    policy = world.good()
    return evaluated(world, world.log(seed, size), policy), world.value(policy) - world.old


def test_weights_too_heavy_to_keep_the_last_ratio_still_give_an_interval():
    found, truth = of_good_policy(Subscribers(), 150, seed=0)
    assert found.effective_sample_size > 30
    assert holds(found.lift, truth)


def test_a_gap_that_is_not_yet_clear_widens_the_interval_on_its_side():
    found, truth = of_good_policy(Forgotten(), 3000, seed=18)
    assert (found.estimator, found.allowances["history"].up) == ("marginal_dr", 0)
    assert holds(found.lift, truth)


def test_a_gap_that_chance_explains_adds_three_standard_errors_at_most():
    """These rows forget nothing, but their gap of six errors is itself three errors wide."""
    found, truth = of_good_policy(FewStates(7, steps=3), 4000, seed=7)
    most = 3 * found.standard_errors["lift"]
    assert found.allowances["history"].down == pytest.approx(most, rel=0.05)
    assert holds(found.lift, truth)
