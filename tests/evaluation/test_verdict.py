import json
import pickle
from concurrent.futures import Executor, Future

import numpy as np
import polars as pl
import pytest

import nextbest
from benchmarks.worlds.builtin import Lending
from benchmarks.worlds.designs import Subscribers
from nextbest import memory
from nextbest.evaluation.estimators import DR, IPS, SNIPS
from nextbest.evaluation.kinds.registry import always, chosen
from nextbest.evaluation.nuisances import Nuisances
from nextbest.evaluation.result import Estimate
from nextbest.evaluation.scores import Scores
from nextbest.evaluation.verdict import Assessment

ROLES = {"action": "a", "reward": "r", "propensity": "p"}


def judged(rows, policy, gamma=None, **columns):
    log = nextbest.read_log(pl.DataFrame(rows), **ROLES | columns)
    found = nextbest.evaluate(log, gamma=gamma, **policy)
    json.dumps(found.to_dict(), allow_nan=False)
    return found


def holds(estimate, truth):
    return estimate.low <= truth <= estimate.high


def said(found, words):
    return any(words in warning for warning in found.warnings)


def shop(count=2000, seed=0, chance=lambda x: 0.5 + 0 * x, effect=1.0):
    """One step, in which B earns `effect` more than A. The chance is B's."""
    random = np.random.default_rng(seed)
    x = random.normal(size=count)
    b = random.random(count) < chance(x)
    return {
        "x": x,
        "a": np.where(b, "B", "A"),
        "p": np.where(b, chance(x), 1 - chance(x)),
        "r": 2 * x + effect * b + random.normal(size=count),
    }


def steps(episodes, length, seed=0):
    """Offers at even odds."""
    offer = np.random.default_rng(seed).random((episodes, length)) < 0.5
    ids = np.repeat(np.arange(episodes), length)
    return offer, {"id": ids, "a": np.where(offer, "offer", "none").ravel(), "p": 0.5}


@pytest.mark.parametrize("episodes", [1, 8, 300])
def test_three_steps_that_pay_one_are_worth_271(episodes):
    rows = {"id": np.repeat(np.arange(episodes), 3), "a": "go", "r": 1.0, "p": 1.0}
    found = judged(rows, {"always": "go"}, 0.9, episode="id")
    assert [each.value for each in found.estimates.values()] == pytest.approx([2.71] * 6)
    assert (found.verdict, found.lift.value) == ("unclear", 0)


def test_weights_are_unclipped_and_an_impossible_estimate_is_flagged():
    found = judged({"a": "A", "r": [0, 1], "p": [1.0, 1 / 3]}, {"always": "A"})
    assert found.estimates["ips"].value == pytest.approx(1.5)
    assert found.estimates["snips"].value == pytest.approx(0.75)
    assert found.effective_sample_size == pytest.approx(16 / 10)
    assert said(found, "rewards allow, 0 to 1.00, and so not to be trusted: ips (1.50)")
    assert (found.verdict, found.lift.low) == ("unclear", None)
    assert "only 2 rows" in found.reason


def test_a_resample_is_normalised_by_its_own_weights():
    rows = {
        "a": list("AABB") * 12,
        "r": [0, 1, 1, 1] + [1] * 44,
        "p": [1, 1 / 3, 2 / 3, 2 / 3] * 12,
    }
    rows["p"] = np.array(rows["p"])
    snips = judged(rows, {"always": "A"}).estimates["snips"]
    assert snips.low < snips.value == pytest.approx(47 / 48)
    assert snips.value < snips.high <= 1


def test_the_logging_rule_does_not_beat_itself_when_episodes_are_cut_off():
    offer, rows = steps(600, 6)
    step = np.tile(np.arange(6), 600)
    rows = pl.DataFrame(rows | {"r": 5.0 + offer.ravel(), "ended": step == 5})
    rows = rows.filter((rows["id"].to_numpy() % 2 == 0) | (step < 2))
    found = judged(rows, {"uniform": True}, 1, episode="id", terminal="ended")
    assert holds(found.lift, 0)
    assert holds(found.policy, 5.5 * 4)
    assert found.lift.high - found.lift.low < 0.5
    assert said(found, "50% of the episodes were cut off")


def test_an_offer_that_costs_more_later_is_worse_though_no_column_records_it():
    offer, rows = steps(2000, 6)
    reward = offer - 2.0 * np.pad(offer[:, :-1], ((0, 0), (1, 0)))
    reward += np.random.default_rng(1).normal(0, 0.3, reward.shape)
    found = judged(rows | {"r": reward.ravel()}, {"always": "offer"}, 1, episode="id")
    assert found.verdict == "worse"
    assert holds(found.lift, -2)
    assert found.lift.high < -1.5


def test_ordinary_dr_takes_over_where_the_rows_forget_what_matters():
    # The first row's sign is gone from the later rows, and then decides what an offer does.
    random, count = np.random.default_rng(0), 6000
    offer, rows = steps(count, 3)
    sign = random.choice([-1.0, 1.0], count)
    x = np.column_stack([sign, np.zeros((count, 2))])
    reward = random.normal(0, 0.1, (count, 3))
    reward[:, 2] += np.where(offer[:, 0], sign, -sign)
    pick = np.where(x.ravel() >= 0, "offer", "none")
    rows |= {"x": x.ravel(), "r": reward.ravel(), "pick": pick}
    found = judged(rows, {"choice": "pick"}, 1, episode="id")
    assert holds(found.lift, 1)
    assert found.estimator == "dr"
    assert said(found, "may hide something from earlier in the episode")


def test_a_column_recorded_afterwards_cannot_hide_the_effect():
    rows = shop(8000, effect=0.3)
    found = judged(rows | {"spent": rows["r"]}, {"always": "B"}, features="x,spent")
    assert found.estimator == "ips"
    assert holds(found.lift, 0.15)
    assert said(found, "recorded after the action")


@pytest.mark.parametrize("propensity", ["p", None])
def test_leaving_what_the_log_tried_is_unclear_with_the_share_of_rows(propensity):
    rows = shop(chance=lambda x: np.where(x > 0.5244, 0, 0.5))  # in 30% of rows
    found = judged(rows, {"always": "B"}, propensity=propensity, features="x")
    assert (found.verdict, found.more_episodes) == ("unclear", None)
    assert found.lift.low < 0.25 * (rows["r"].min() - rows["r"].mean()) + found.lift.value
    assert found.unsupported == pytest.approx(0.3, abs=0.04)
    assert f"In {found.unsupported:.0%} of rows" in found.reason
    assert [name for name, each in found.estimates.items() if each.low is not None] == ["dr"]


def test_a_small_gap_widens_the_interval_by_its_worst_case():
    rows = shop(10_000, chance=lambda x: np.where(x > 2.326, 0, 0.5))  # in 1% of rows
    found = judged(rows, {"always": "B"})
    assert (found.verdict, found.unsupported) == ("better", pytest.approx(0.01, abs=0.005))
    assert found.lift.value - found.lift.low > 0.005 * (rows["r"].mean() - rows["r"].min())
    assert said(found, "allows for the worst")
    # The standard error is that of the scores alone, and the allowance makes up the rest.
    scores, untried = found.scores(), found.allowances["untried_actions"]
    error = (scores["policy"] - scores["baseline"]).std() / 100
    assert found.standard_errors["lift"] == pytest.approx(error, rel=0.05)
    assert found.lift.value - found.lift.low == pytest.approx(1.96 * error + untried.down, rel=0.05)


def test_a_rare_action_with_enough_rows_is_no_gap():
    found = judged(shop(8000, chance=lambda x: 0.04 + 0 * x), {"always": "B"})
    assert (found.verdict, found.unsupported) == ("better", 0)
    assert holds(found.lift, 0.96)


def test_a_few_heavy_weights_give_no_interval():
    found = judged(shop(1500, chance=lambda x: 0.01 + 0 * x, effect=5), {"always": "B"})
    assert (found.verdict, found.lift.low) == ("unclear", None)
    assert "A few rows carry the weight" in found.reason
    assert found.more_episodes > 1500


def test_estimated_propensities_use_confounders_and_say_so():
    rows = shop(4000, chance=lambda x: np.where(x > 0, 0.8, 0.2), effect=-0.5)
    found = judged(rows, {"always": "B"}, propensity=None, ignore="p", confounders="x")
    assert (found.verdict, found.propensities) == ("worse", "estimated")
    assert holds(found.lift, -0.25)
    assert said(found, "estimated")
    blind = judged(rows, {"always": "B"}, propensity=None, ignore="p,x")
    assert blind.lift.value > 0  # no model sees an ignored column, so the user is asked
    assert (blind.verdict, "--confounders x" in blind.reason) == ("unclear", True)


def test_the_logs_own_rule_has_no_lift():
    found = judged(shop(), {"choice": "a"})
    assert (found.verdict, found.lift) == ("unclear", Estimate(0, 0, 0))
    rows = shop(chance=lambda x: 1.0 * (x > 0))
    found = judged(rows | {"pick": rows["a"]}, {"choice": "pick"}, propensity=None, ignore="p")
    assert (found.verdict, found.lift) == ("unclear", Estimate(0, 0, 0))


def test_a_choice_column_is_no_feature():
    rows = shop()
    rows["pick"] = np.where(np.random.default_rng(5).random(2000) < 0.3, rows["a"], "B")
    found = judged(rows, {"choice": "pick"}, propensity=None, ignore="p")
    assert found.verdict == "unclear"
    assert "knowing the logged action" in found.reason


@pytest.mark.parametrize("wrong", ["even", "other", "shuffled", "high"])
def test_propensities_that_do_not_fit_the_actions_are_noticed(wrong):
    rows = shop(chance=lambda x: np.where(x > 0, 0.85, 0.3))
    shuffled = np.random.default_rng(1).permutation(rows["p"])
    rows["p"] = {"even": 0.5, "other": 1 - rows["p"], "shuffled": shuffled, "high": 1.0}[wrong]
    found = judged(rows, {"always": "B"})
    assert found.verdict == "unclear"
    assert found.lift.low is None or wrong == "high"  # where weight is missing, it is bounded
    assert "propensities" in found.reason


def test_the_episodes_that_it_asks_for_follow_from_the_interval():
    judgements = (judged(shop(300, seed, effect=0.15), {"always": "B"}) for seed in range(20))
    found = next(each for each in judgements if each.more_episodes)
    assert found.verdict == "unclear"
    assert "holds 0" in found.reason
    error = (found.lift.high - found.lift.low) / 2 / 1.96
    needed = 300 * (2.8 * error / found.lift.value) ** 2 - 300
    assert found.more_episodes == pytest.approx(needed, rel=0.2)


@pytest.mark.parametrize(
    ("reward", "words"), [(0.0, "earned the same"), (np.arange(500) < 3, "Only 3 rows")]
)
def test_rewards_that_hardly_vary_give_no_interval(reward, words):
    found = judged(shop(500) | {"r": 1.0 * reward}, {"always": "B"})
    assert (found.verdict, found.lift.low) == ("unclear", None)
    assert words in found.reason


@pytest.mark.parametrize(("factor", "offset"), [(1e-9, 0), (1e20, 0), (1, 1e7)])
def test_the_lift_follows_the_rewards_units(factor, offset):
    rows = shop(600)
    plain = judged(rows, {"always": "B"}).lift
    moved = judged(rows | {"r": factor * rows["r"] + offset}, {"always": "B"}).lift
    assert (moved.low, moved.high) == pytest.approx((factor * plain.low, factor * plain.high), 1e-3)


def test_weights_that_overflow_leave_strict_json():
    rows = {"id": np.repeat(np.arange(40), 120), "a": "A", "r": 1.0, "p": 1e-3}
    found = judged(rows, {"always": "A"}, episode="id")
    assert (found.verdict, found.estimates["ips"].value) == ("unclear", None)


def with_good_choices(world, episodes):
    rows = world.log(0, episodes)
    return rows.with_columns(good=world.good().predict(rows)["action"])


# Each lift is from the world's own values, which take seconds to work out.
@pytest.mark.parametrize(
    ("world", "truth"),
    [
        (Lending(), 17.9),
        (Subscribers(hidden=True), 15.8),
        (Lending(cut_off=True), 16.6),
        (Lending(propensities=False), 17.9),
    ],
)
def test_worlds_with_a_known_lift(world, truth):
    log = nextbest.read_log(with_good_choices(world, 2500), **world.columns)
    found = nextbest.evaluate(log, choice="good")
    assert (found.verdict, found.estimator) == ("better", "marginal_dr")
    assert holds(found.lift, truth)


class Elsewhere(Executor):
    """Like a cluster, it gives a task only what pickling carries."""

    def submit(self, task, *arguments):
        task, arguments = pickle.loads(pickle.dumps((task, arguments)))
        future = Future()
        future.set_result(pickle.loads(pickle.dumps(task(*arguments))))
        return future


def test_a_log_in_parts_gives_the_same_answer_and_covers_every_row(monkeypatch):
    rows = with_good_choices(world := Subscribers(), 500)
    whole = nextbest.read_log(rows, **world.columns)
    monkeypatch.setattr(memory, "PART", 15_000)
    cut = nextbest.read_log(rows, **world.columns)
    assert len(cut.parts) > 2

    def judge(log, **settings):
        return Assessment(
            Scores(Nuisances(log, 0.99, hidden=["good"], **settings), chosen("good", log))
        )

    everything, sampled = judge(whole), judge(whole, rows=800)
    streamed = judge(cut, rows=800, executor=Elsewhere())
    assert streamed.episodes == 500
    assert streamed.estimates[IPS].value == pytest.approx(everything.estimates[IPS].value)
    assert vars(streamed.lift) == pytest.approx(vars(sampled.lift))


def test_lifts_pair_episodes_and_average_to_the_verdicts():
    judge = Nuisances(nextbest.read_log(pl.DataFrame(shop(500)), **ROLES), 0.99)
    lifts = judge.lifts(always("B", judge.log), DR)
    assert len(lifts) == 500
    assert lifts.mean() == pytest.approx(
        Assessment(Scores(judge, always("B", judge.log))).lift.value
    )


@pytest.mark.parametrize(
    ("name", "ips", "snips", "size"),
    [("men_bts", 0.003009, 0.003189, 656), ("all_bts", 0.002360, 0.002334, 340)],
)
def test_open_bandit(public_data, name, ips, snips, size):
    roles = {"action": "item_id", "reward": "click", "propensity": "propensity_score"}
    log = nextbest.read_log(public_data / f"obd/{name}.csv.gz", **roles, features="user_feature*")
    found = nextbest.evaluate(log, uniform=True)
    assert round(found.estimates["ips"].value, 6) == ips
    assert round(found.estimates["snips"].value, 6) == snips
    assert round(found.effective_sample_size) == size
    assert found.verdict != "better"
    assert found.unsupported == 0


def test_hillstrom(public_data):
    roles = {"action": "segment", "reward": "visit", "propensity": 1 / 3}
    path = public_data / "hillstrom/hillstrom.csv.gz"
    judge = Nuisances(
        nextbest.read_log(path, **roles, ignore="conversion,spend"), 0.99, rows=10_000
    )
    for action, visits, verdict in (
        ("No E-Mail", 0.106167, "worse"),
        ("Mens E-Mail", 0.182757, "better"),
        ("Womens E-Mail", 0.151400, "better"),
    ):
        found = Assessment(Scores(judge, always(action, judge.log)))
        assert round(found.estimates[SNIPS].value, 6) == visits
        assert holds(found.estimate("policy"), visits)
        assert (found.verdict, found.episodes) == (verdict, 64_000)
