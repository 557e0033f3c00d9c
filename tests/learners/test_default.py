"""The default learner under a good rule, beyond what was tried, and on logs that teach nothing."""

import logging
from unittest.mock import patch

import numpy as np
import polars as pl
import pytest

import nextbest
from benchmarks.worlds import ROLES, frame, good_rules, papers, share, tasks
from benchmarks.worlds.nurture import Nurture
from nextbest.learners.table.posterior import Posterior


def learned(rows, **settings):
    """The policy, and all that the run said."""
    with patch.object(logging.getLogger("nextbest"), "info") as told:
        run = nextbest.train(rows, holdout=0, **(ROLES | settings))
    return run.policy, " ".join(call.args[0] for call in told.call_args_list)


def gain(world, size, seed=0):
    policy, _ = learned(world.log(seed, size), **world.columns)
    return share(world.value(policy), world.old, world.best)


@pytest.mark.parametrize(
    ("world", "size"), [(good_rules.Steps(), 4000), (good_rules.Rare(), 20_000)]
)
def test_a_good_rule_is_left_only_on_evidence(world, size):
    assert gain(world, size) > 0.9


@pytest.mark.parametrize(("edge", "least", "most"), [(0.5, 0.97, 1), (-1, 0, 0.5)])
def test_the_table_keeps_to_a_good_rule_and_leaves_a_poor_one(edge, least, most):
    """Each state has about one try of each rare action, and half of the states have a lucky one."""
    random = np.random.default_rng(0)
    state, usual = np.arange(15_000) % 300, random.integers(6, size=300)
    action = np.where(random.random(15_000) < 0.1, random.integers(6, size=15_000), usual[state])
    reward = edge * (action == usual[state]) + random.normal(size=15_000)
    rows = pl.DataFrame({"x": state, "action": action, "reward": reward})
    policy, _ = learned(rows, learner="table")
    assert least <= (policy.predict(rows[:300])["action"].to_numpy() == usual).mean() <= most


def test_a_pair_is_shrunk_by_the_share_of_its_variance_that_is_noise():
    """Means of 0 and 1 have variances of 1 and 3 around the prior, so their level is 1/4.

    The second keeps a third of its lead of 3/4. The first would rise, which is not allowed.
    """
    visits, variance = np.array([[1e12, 1]]), np.full((1, 2), 2.0)
    posterior, q = Posterior(visits, variance, np.zeros((1, 2)), spread=1), np.array([[0, 1.0]])
    assert posterior.lower_bound(q, 0)[0] == pytest.approx([0, 0.5])
    assert posterior.lower_bound(q, 1)[0, 1] == pytest.approx(0.5 - (2 / 3) ** 0.5)


def test_a_taxi_does_not_drive_into_a_wall_for_ever_where_the_log_never_went():
    """One start in ten that looped would give a gain of -3."""
    assert gain(tasks.Grid("taxi", 0.1), 300) > 0.1


def test_many_labels_with_strong_effects_learn_from_each_other():
    random = np.random.default_rng(0)
    centres, kind = random.normal(size=(40, 6)), random.integers(40, size=8000)
    rows, action = frame(random.normal(centres[kind], 0.2)), random.integers(20, size=8000)
    policy, said = learned(rows.with_columns(action=action, reward=1.0 * (action == kind % 20)))
    assert "networks" in said
    assert (policy.predict(rows)["action"].to_numpy() == kind % 20).mean() > 0.85


def with_gap(effect, in_corner):
    """A quarter of the rows were never treated: those low in x, or in both x and y."""
    random = np.random.default_rng(0)
    x, y = random.uniform(-1, 1, (2, 3000))
    chance = np.where((x < 0) & (y < 0) if in_corner else x < -0.5, 0, 0.5)
    treated = random.random(3000) < chance
    reward = effect * treated + random.normal(size=3000)
    rows = pl.DataFrame({"x": x, "y": y, "action": 1 * treated, "reward": reward})
    return rows.with_columns(chance=np.where(treated, chance, 1 - chance))


@pytest.mark.parametrize(
    ("effect", "in_corner", "settings"),
    [
        (0.5, True, {"ignore": "chance"}),
        (4, True, {"propensity": "chance"}),
        (4, False, {"ignore": "chance"}),
        (4, True, {"ignore": "chance", "learner": "trees"}),
    ],
)
def test_a_policy_holds_back_from_a_gap_and_says_how_often(effect, in_corner, settings):
    policy, said = learned(with_gap(effect, in_corner), **settings)
    assert [policy.decide({"x": x, "y": x}).action for x in (-0.8, 0.8)] == [0, 1]
    percent = int(said.split("% of rows the model prefers")[0].split()[-1])
    assert percent == pytest.approx(25, abs=4)


def test_an_effect_far_beyond_the_noise_is_carried_into_a_gap_that_no_column_marks():
    policy, said = learned(with_gap(4, in_corner=True), ignore="chance")
    assert policy.decide({"x": -0.8, "y": -0.8}).action == 1
    assert "holds back" not in said


def test_a_rule_that_ignored_the_rows_is_no_prior():
    for seed in range(4):
        random = np.random.default_rng(seed)
        columns = {"action": random.integers(3, size=1000), "reward": random.normal(size=1000)}
        _, said = learned(frame(random.normal(size=(1000, 3))).with_columns(**columns))
        assert "usual actions" not in said


@pytest.mark.parametrize(
    ("rows", "actions", "spread", "learner", "reason"),
    [
        (500, 1, 1, "clone", "The log has only one action."),
        (500, 3, 0, "clone", "The reward is always 2."),
        (20, 3, 1, "single", "There are only 20 rows."),
    ],
)
def test_a_log_that_teaches_nothing_gets_a_plain_policy_and_the_reason(
    rows, actions, spread, learner, reason
):
    random = np.random.default_rng(0)
    columns = {"action": np.arange(rows) % actions, "reward": random.normal(2, spread, rows)}
    policy, said = learned(pl.DataFrame(columns | {"x": random.normal(size=rows)}))
    assert policy.manifest.learner == learner
    assert reason in said


def test_rows_that_share_one_dose_curve_learn_from_each_other():
    world = papers.WAVE
    run = nextbest.train(world.log(1, 500), **world.columns)
    assert share(world.value(run.policy), world.old, world.best) > 0.9
    assert "only other rows got" in " ".join(run.evaluation.warnings)
    assert run.evaluation.verdict == "unclear"
    assert "ready for a live test" in run.evaluation.reason
    assert 0.4 < share(world.value(run.step.policy), world.old, world.best) < 0.8


def test_a_cap_on_a_small_group_keeps_every_row_within_its_range():
    random = np.random.default_rng(0)
    weight, frail = random.uniform(2, 9, 4000), random.random(4000) < 0.08
    dose = np.minimum(random.normal(weight, 0.6), np.where(frail, 3.5, np.inf))
    reward = random.normal(3 - (dose - 7.5) ** 2 / 8, 0.5)
    rows = pl.DataFrame({"weight": weight, "frail": frail, "action": dose, "reward": reward})
    policy, _ = learned(rows, continuous=True)
    assert policy.decide({"weight": 6, "frail": True}).action < 3.7


@pytest.mark.parametrize("cause", ["cap", "own curve"])
def test_a_dose_stays_within_a_cap_or_a_curve_of_its_own(cause):
    """More is better as far as the log goes, so only the edge of a row's range holds it back."""
    random = np.random.default_rng(0)
    frail = random.random(3000) < 0.4
    if cause == "cap":
        dose = random.uniform(0, np.where(frail, 40, 100))
        reward = dose / 20
    else:
        dose = random.normal(np.where(frail, 25, 70), 6)
        reward = np.tanh((dose - np.where(frail, 25, 70)) / 15) * 3
    rows = pl.DataFrame({"frail": frail, "action": dose, "reward": random.normal(reward, 0.5)})
    policy, _ = learned(rows, continuous=True)
    assert 30 < policy.decide({"frail": True}).action < 45


def test_trees_keep_a_good_rule_over_long_episodes():
    world = tasks.Control("car", 0.1)
    assert gain(world, 100, seed=1) > 0.7


def test_dqn_finds_what_leads_to_one_late_sale():
    world = Nurture()
    policy, _ = learned(world.log(0, 5000), learner="dqn", **world.columns)
    assert share(world.value(policy), world.old, world.best) > 0.6
