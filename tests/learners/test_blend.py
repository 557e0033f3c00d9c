from dataclasses import replace

import numpy as np
import polars as pl
import pytest

import nextbest
from nextbest.learners.blend.learner import Blend
from nextbest.learners.dataset import prepare, winsorised
from nextbest.learners.learner import Task, fit
from nextbest.models.effects import RLoss, boosted_effects, effect_members, linear_effects
from nextbest.models.outcome import Sample, cross_fit_outcome, out_of_fold
from nextbest.models.perceptrons import Perceptrons, Training
from nextbest.policy.features.graph import ROWS, Graph, Session
from tests.learners.test_direct import learned


def served(to_onnx, state):
    graph = Graph()
    given = graph.input("state", np.float32, (ROWS, state.shape[1]))
    model = graph.model({"found": (to_onnx(graph, given), (ROWS, "outputs"))})
    return Session(model).run({"state": state})["found"]


@pytest.fixture(scope="module")
def loss():
    random = np.random.default_rng(0)
    state, design = random.normal(size=(1500, 5)).astype(np.float32), random.normal(size=(1500, 2))
    return RLoss(Sample(state, (), np.ones(1500), np.arange(1500) % 3), design, seed=0)


def effects_of(state):
    return np.column_stack([state[:, 0], state[:, 1] * state[:, 2]])


def test_lines_recover_a_slope_and_a_product_from_their_sum(loss):
    state = loss.sample.state
    effects = linear_effects(loss, loss.predicted(truth := effects_of(state)), np.arange(5))
    assert np.quantile(abs(served(effects.to_onnx, state) - truth), 0.99) < 0.05
    assert np.quantile(abs(effects.out_of_fold - truth), 0.99) < 0.05


def test_trees_find_a_step_in_the_columns_that_they_are_given(loss):
    state = loss.sample.state
    truth = np.column_stack([np.sign(state[:, 3]), np.zeros(1500)])
    effects = boosted_effects(loss, loss.predicted(truth), np.array([1, 3]))
    assert np.median(abs(served(effects.to_onnx, state) - truth)) < 0.05
    assert np.median(abs(effects.out_of_fold - truth)) < 0.05


def test_no_member_foretells_noise_out_of_fold(loss):
    noise = np.random.default_rng(1).normal(size=1500)
    for effects in effect_members(loss, noise).values():
        assert ((noise - loss.predicted(effects.out_of_fold)) ** 2).mean() > 0.98 * noise.var()


def test_the_outcome_model_finds_a_slope_and_a_step_for_each_action_and_serves_them(loss):
    state, action = loss.sample.state, np.random.default_rng(1).integers(3, size=1500)
    truth = np.column_stack([state[:, 0], np.sign(state[:, 1]), np.full(1500, 2)])
    sample = replace(loss.sample, action=action, groupings=[np.arange(3)])
    models = cross_fit_outcome(sample, truth[np.arange(1500), action])
    for other in range(3):
        predicted = out_of_fold(models, sample, np.full(1500, other))
        assert np.median(abs(predicted - truth[:, other])) < 0.1
        exported = served(models.models[0].to_onnx, state)[:, other]
        assert exported[::3] == pytest.approx(predicted[::3], abs=1e-4)


def test_networks_learn_a_product_drop_useless_columns_and_export_what_they_compute(loss):
    sample = loss.sample
    rows = [np.flatnonzero(sample.fold != fold) for fold in range(3)]
    networks = Perceptrons(sample.state, loss.design, sample.weight, rows, 0, Training())
    truth = effects_of(sample.state)
    networks.train(np.tile(loss.predicted(truth), (3, 1)), 300, 300)
    found = networks(sample.state)
    assert ((loss.out_of_fold(found) - truth) ** 2).mean() < 0.1
    assert networks.norms()[3:].max() < 0.1 * networks.norms()[:3].min()
    assert served(networks.to_onnx, sample.state) == pytest.approx(found.mean(axis=0), abs=1e-4)


def test_an_effect_too_faint_in_the_return_is_found_in_the_state_that_it_moves():
    """A call moves interest by 1 or -1, which is later worth 0.3 a unit, in noise of 3."""
    random, count = np.random.default_rng(0), 4000
    x, called = random.normal(size=(count, 3)), random.integers(2, size=(2, count))
    moves = np.sign(np.sin(2.5 * x[:, 0]) * x[:, 1])
    interest = called[0] * moves + random.normal(size=count)
    later = 0.3 * interest + x.sum(axis=1) + 3 * random.normal(size=count)
    people = pl.DataFrame(x).with_row_index("id")
    first = people.with_columns(month=0, interest=0.0, action=called[0], reward=0.0)
    second = people.with_columns(month=1, interest=interest, action=called[1], reward=later)
    policy = learned("blend", pl.concat([first, second]).sort("id", "month"), episode="id")
    assert moves @ policy.predict(first)["action"].to_numpy() > 0.7 * (moves > 0).sum()


def test_a_small_joint_effect_is_found_under_a_large_baseline_and_a_leaning_rule():
    random = np.random.default_rng(0)
    x = random.normal(size=(4000, 12))
    effect = 0.5 * np.sign(x[:, 0] * x[:, 1])
    action = random.random(4000) < np.where(x[:, 2] > 0, 0.75, 0.25)
    reward = 4 * np.sin(x[:, 2]) + x[:, 3] ** 2 + effect * action + 0.5 * random.normal(size=4000)
    rows = pl.DataFrame(x)
    policy = learned("blend", rows.with_columns(action=1 * action, reward=reward))
    assert effect @ policy.predict(rows)["action"].to_numpy() > 0.75 * effect.clip(0).sum()


def test_an_action_is_not_taken_where_the_rule_never_tried_it():
    x = np.random.default_rng(0).uniform(-1, 1, 600)
    columns = {"x": x, "action": np.where(x > 0, "up", "down"), "reward": np.where(x > 0, 5 - x, x)}
    policy = learned("blend", columns)
    assert policy.decide({"x": -0.8}).action == "down"
    assert policy.decide({"x": 0.8}).scores["up"] == pytest.approx(4.2, abs=0.2)


def test_an_effect_is_found_for_each_of_many_labels():
    random = np.random.default_rng(0)
    shop, action = random.integers(80, size=4000), random.integers(2, size=4000)
    reward = (shop % 2 == action) + 0.5 * random.normal(size=4000)
    policy = learned(
        "blend", {"shop": shop, "action": action, "reward": reward}, categorical="shop"
    )
    assert (
        policy.predict(pl.DataFrame({"shop": range(80)}))["action"] == np.arange(80) % 2
    ).mean() > 0.95


def test_the_best_dose_is_found_near_an_end_of_its_range():
    random = np.random.default_rng(0)
    dose = random.uniform(0, 2, 3000)
    reward = -((dose - 0.15) ** 2) + 0.01 * random.normal(size=3000)
    policy = learned("auto", {"action": dose, "reward": reward}, continuous=True)
    assert policy.decide({}).action == pytest.approx(0.15, abs=0.05)


@pytest.mark.parametrize(
    ("curve", "best"),
    [
        (lambda a: (a > 7) * (12 - a), (7, 7.5)),
        (lambda a: 3 * np.exp(-4 * (a - 3) ** 2), (2.85, 3.15)),
    ],
)
def test_a_cliff_and_a_sharp_peak_are_not_blurred(curve, best):
    random = np.random.default_rng(1)
    amount = random.uniform(0, 10, 1500)
    rows = {"action": amount, "reward": curve(amount) + 0.3 * random.normal(size=1500)}
    assert best[0] < learned("blend", rows, continuous=True).decide({}).action < best[1]


def test_stores_that_were_assigned_whole_are_not_mistaken_for_effects():
    """Rows of one store share its luck, which folds of single rows would take for a pattern."""
    random = np.random.default_rng(0)
    store = np.arange(4000) // 100
    size, luck = random.normal(size=(2, 40))[:, store]
    columns = {"store": store, "size": size, "action": store % 2}
    columns["reward"] = luck + 0.5 * random.normal(size=4000)
    policy = learned("blend", columns, unit="store", propensity=0.5)
    gaps = np.diff(policy.scores(policy.typed(pl.DataFrame({"size": size}))))
    assert gaps.std() < 0.6  # each store's luck, learned by heart, would give 2


@pytest.mark.parametrize("rows", [1, 2, 5, 60])
def test_a_handful_of_amounts_gives_one_that_was_tried(rows):
    amounts = np.linspace(1, 2, rows)
    columns = {"x": np.arange(rows), "action": amounts, "reward": amounts}
    assert 1 <= learned("blend", columns, continuous=True).decide({"x": 0}).action <= 2


def test_several_amounts_are_refused():
    table = pl.DataFrame({"a": [1.0, 2], "b": [2.0, 1], "r": [0, 1]})
    log = nextbest.read_log(table, action="a,b", reward="r", continuous=True)
    with pytest.raises(nextbest.InputError, match="one amount"):
        fit(Blend(), Task(prepare(log, 0.9)))


@pytest.mark.parametrize("name", ["blend", "trees", "rules"])
def test_a_few_outlying_rewards_do_not_drown_an_effect(name):
    random = np.random.default_rng(0)
    x, action = random.normal(size=1500), random.integers(2, size=1500)
    reward = action * x + random.normal(size=1500)
    reward[:3] = 1e4, -1e4, 3e3
    policy = learned(name, {"x": x, "action": action, "reward": reward})
    assert x @ policy.predict(pl.DataFrame({"x": x}))["action"].to_numpy() > 0.9 * x.clip(0).sum()


@pytest.mark.parametrize(
    ("usual", "large", "highest"),
    [([0, 1], 4, 2), ([0, 1], 5, 50), ([0, 0], 4, 50)],  # the last are all that was ever earned
)
def test_only_a_few_rewards_beyond_the_range_of_the_rest_are_drawn_in(usual, large, highest):
    rows = pl.DataFrame({"action": "a", "reward": usual * 50 + [50] * large})
    data, outliers = winsorised(
        prepare(nextbest.read_log(rows, action="action", reward="reward"), 1)
    )
    assert data.sample().steps["reward"].max() == highest
    assert outliers == large * (highest < 50)
