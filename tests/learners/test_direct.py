"""The learners that need no network: trees, table and the two baselines."""

import numpy as np
import polars as pl
import pytest

import nextbest
from nextbest.learners.auto import parse_learner
from nextbest.learners.dataset import prepare
from nextbest.learners.examples import distinct
from nextbest.learners.learner import Task, fit, to_policy
from nextbest.learners.table.learner import in_order
from nextbest.learners.trees import first_share
from nextbest.models.linear import NormalEquations, product_test, score_test
from nextbest.worlds import lending

ALL = pytest.mark.parametrize("name", ["trees", "table", "single", "clone"])
BOTH = pytest.mark.parametrize("name", ["trees", "table"])


def learned(name, columns, gamma=0.9, settings=(), **roles):
    log = nextbest.read_log(pl.DataFrame(columns), action="action", reward="reward", **roles)
    data = prepare(log, gamma)
    return to_policy(fit(parse_learner({"name": name, **dict(settings)}), Task(data)), data)


@pytest.mark.parametrize("name", ["trees", "table", "single"])
def test_a_rare_large_reward_is_valued_at_its_mean(name):
    reward = [100.0 * (row % 10 == 0) for row in range(1000)] + [6.0] * 1000
    policy = learned(name, {"action": ["bold"] * 1000 + ["sure"] * 1000, "reward": reward})
    decision = policy.decide({})
    assert decision.action == "bold"
    assert decision.scores == pytest.approx({"bold": 10, "sure": 6}, abs=0.5)
    assert policy.decide({}, available=["sure"]).action == "sure"


@ALL
def test_a_cut_off_is_not_an_ending(name):
    columns = {"piece": np.arange(60) // 3, "x": 1.0, "action": "stay", "reward": 1.0}
    policy = learned(name, columns, episode="piece", truncated="all")
    assert policy.decide({"x": 1}).scores["stay"] == pytest.approx(10, abs=0.01)


@BOTH
def test_the_level_is_that_of_the_best_action_where_nothing_ends(name):
    action = np.random.default_rng(0).integers(0, 2, 300)
    columns = {"piece": np.arange(300) // 5, "action": action, "reward": 1.0 * action}
    policy = learned(name, columns, episode="piece", truncated="all")
    assert policy.decide({}).scores == pytest.approx({0: 9, 1: 10}, abs=0.1)


@BOTH
@pytest.mark.parametrize("gamma", [0.9, 1])
def test_a_handful_of_rows_gives_exact_values(name, gamma):
    columns = {
        "id": [1, 2, 2, 3, 3],
        "room": ["hall", "hall", "vault", "hall", "vault"],
        "action": ["take", "go", "take", "go", "go"],
        "reward": [1.0, 0, 5, 0, -2],
    }
    policy = learned(name, columns, gamma, episode="id")
    hall, vault = (policy.decide({"room": room}).scores for room in ("hall", "vault"))
    assert hall == pytest.approx({"take": 1, "go": 5 * gamma}, abs=0.02)
    assert vault == pytest.approx({"take": 5, "go": -2}, abs=0.02)


@BOTH
def test_targets_use_only_what_is_available_next(name):
    """The jackpot is open only to those who start in the second room."""
    columns = {
        "id": [1, 1, 2, 2, 3],
        "room": [1, 2, 1, 2, 2],
        "open": ["low", "low|high", "low", "low|high", "low|jackpot|high"],
        "action": ["low", "low", "low", "high", "jackpot"],
        "reward": [1.0, 2, 1, 3, 100],
    }
    policy = learned(name, columns, episode="id", available="open")
    assert policy.decide({"room": 1}).scores["low"] == pytest.approx(3.7, abs=0.1)


@BOTH
def test_weights_count(name):
    columns = {"action": ["a", "a", "b", "b"], "reward": [0.0, 4, 2.5, 2.5], "w": [1, 3, 2, 2]}
    assert learned(name, columns, weight="w").decide({}).scores["a"] == pytest.approx(3, abs=0.1)


@BOTH
def test_a_few_lucky_tries_do_not_beat_a_well_known_action(name):
    reward = [*np.tile([-2.0, 4.0], 200), *[1.25] * 4]
    columns = {"action": ["known"] * 400 + ["lucky"] * 4, "reward": reward}
    assert learned(name, columns).decide({}).action == "known"
    bold = learned(name, columns, settings={"pessimism": 0})
    assert bold.decide({}).action == "lucky"


@pytest.mark.parametrize("name", ["trees", "clone"])
def test_an_action_is_not_taken_far_from_where_it_was_tried(name):
    x = np.random.default_rng(0).uniform(-1, 1, 600)
    columns = {"x": x, "action": np.where(x > 0, "up", "down"), "reward": np.where(x > 0, 5 - x, x)}
    policy = learned(name, columns)
    assert [policy.decide({"x": x}).action for x in (-0.8, 0.8)] == ["down", "up"]


def test_trees_find_thresholds_products_and_many_labels_among_noise():
    random = np.random.default_rng(0)
    x, shop = random.normal(size=(5000, 6)), random.integers(0, 80, 5000)
    effects = np.column_stack(
        [2 * (x[:, 0] > 0.5), (1 + x[:, 1]) * (1 + x[:, 2]) - 1, shop % 2 * 2]
    )
    action = random.integers(0, 3, 5000)
    rows = pl.DataFrame(x).with_columns(shop=pl.Series([f"s{each}" for each in shop]))
    reward = effects[np.arange(5000), action] + 0.5 * random.normal(size=5000)
    policy = learned("trees", rows.with_columns(action=action, reward=reward))
    earned = effects[np.arange(5000), policy.predict(rows)["action"].to_numpy()].mean()
    assert earned - effects.mean() > 0.93 * (effects.max(axis=1).mean() - effects.mean())


def test_trees_take_more_actions_than_they_tell_apart():
    action = np.concatenate([np.arange(1800) % 90, np.arange(640) % 64])
    policy = learned("trees", {"action": action, "reward": 1.0 * (action == 80)})
    assert policy.decide({}).action == 80


def test_the_table_keeps_close_states_apart_and_falls_back_on_the_nearest():
    """Each has ten rows. With fewer it could be one customer, and would be pooled."""
    states = np.random.default_rng(0).normal(size=(100, 30))
    states[1] = states[0] + 0.02
    state, action = np.divmod(np.arange(1000) % 200, 2)
    rows = pl.DataFrame(states[state]).with_columns(action=action, reward=action == state % 2)
    policy = learned("table", rows.cast({"reward": pl.Float64}))
    assert policy.predict(pl.DataFrame(states))["action"].to_list() == [0, 1] * 50
    assert policy.predict(pl.DataFrame(states[2:] + 0.05))["action"].to_list() == [0, 1] * 49


@pytest.mark.parametrize("count", [3, 90])
def test_the_table_gives_an_unseen_label_what_suits_most(count):
    city, action = np.divmod(np.arange(4 * count) % (2 * count), 2)
    reward = 1.0 * (action == (city > 0))
    policy = learned("table", {"city": [f"c{c}" for c in city], "action": action, "reward": reward})
    assert [policy.decide({"city": name}).action for name in ("c0", "c1", "new")] == [0, 1, 1]
    assert policy.decide({"city": "new"}).scores[1] == pytest.approx(1 - 1 / count, abs=0.01)


def test_the_table_pools_rows_that_do_not_repeat():
    random = np.random.default_rng(0)
    x, action = random.normal(size=900), random.integers(0, 2, 900)
    policy = learned("table", {"x": x, "action": action, "reward": x * action})
    assert [policy.decide({"x": x}).action for x in (-1.5, 1.5)] == [0, 1]


@pytest.mark.parametrize("roles", [{"propensity": "p"}, {"ignore": "p"}])
def test_the_best_single_action_is_not_the_one_kept_for_easy_rows(roles):
    easy, usual = np.arange(1000) % 2, np.arange(1000) % 20 > 1
    action = np.where(usual, easy, 1 - easy)
    columns = {"easy": easy, "action": action, "reward": 10.0 * easy - action}
    policy = learned("single", columns | {"p": np.where(usual, 0.9, 0.1)}, **roles)
    assert policy.decide({"easy": 1}).scores == pytest.approx({0: 5, 1: 4}, abs=0.1)


def test_sparse_ridge_keeps_a_real_slope_and_drops_most_noise():
    random = np.random.default_rng(0)
    inputs = np.column_stack([np.ones(2000), random.normal(size=(2000, 40))])
    group = np.arange(2000) % 2
    target = inputs[:, 1] * (1 - 2 * group) + random.normal(size=2000)
    weights = NormalEquations.of(inputs, target, np.ones(2000), group, 2).sparse_weights()
    assert weights[:, 1] == pytest.approx([1, -1], abs=0.1)
    # Least squares would leave each about 1 / sqrt(1000).
    assert weights[:, 2:].std() < 0.5 / np.sqrt(1000)


def test_a_mix_goes_by_the_inverse_of_independent_variances():
    first, second = np.random.default_rng(0).normal(size=(2, 50_000))
    assert first_share(first, 2 * second) == pytest.approx(0.8, abs=0.01)
    assert first_share(first, first) == 0.5


def test_values_are_lowered_only_as_far_as_their_ranks_need():
    found = in_order(np.array([[5.0, 9, 1]]), np.array([[3.0, 2, 1]]))[0]
    assert found == pytest.approx([5, 5, 1], abs=1e-3)
    assert found[0] > found[1]


def test_distinct_rows_agree_with_sorting():
    rows = np.random.default_rng(0).choice([-1, -0.0, 0, 1, 2], (3000, 5)).astype(np.float32)
    first, sort, sizes = distinct(rows)
    assert len(first) == len({tuple(row) for row in rows.tolist()})
    assert (rows[first][sort] == rows).all()
    assert sizes.sum() == 3000


def test_trees_take_most_of_the_possible_gain_where_actions_are_often_closed():
    data = prepare(nextbest.read_log(lending.simulate(2000), **lending.COLUMNS), 0.99)
    policy = to_policy(fit(parse_learner({"name": "trees"}), Task(data)), data)
    people = lending.applicants(300, np.random.default_rng(1))
    logged, own, best = (
        lending.true_value(rule, people=people)
        for rule in (lending.logging_rule, lending.rule_of(policy), None)
    )
    assert own - logged > 0.87 * (best - logged)


def test_a_noisy_future_does_not_drown_what_an_action_pays_at_once():
    random = np.random.default_rng(0)
    x, action = random.normal(size=2000), random.integers(0, 2, 2000)
    columns = {"id": np.cumsum(random.random(2000) < 0.04), "x": x, "action": action}
    columns["reward"] = 10 + 0.5 * x * action + 0.1 * random.normal(size=2000)
    policy = learned("trees", columns, 0.99, {"rounds": 3}, episode="id")
    assert [policy.decide({"x": x}).action for x in (-2, 2)] == [0, 1]


def test_the_test_of_products_equals_that_of_the_products_written_out():
    random = np.random.default_rng(0)
    factors = random.normal(0.5, 1, size=(500, 4))
    scores = random.normal(size=(500, 3)) * (random.random((500, 3)) < 0.5)
    written = (factors[:, :, None] * factors[:, None]).reshape(500, -1)
    assert product_test(factors, scores).ravel() == pytest.approx(score_test(written, scores))


def test_pooled_equations_of_residuals_equal_those_summed_anew():
    random = np.random.default_rng(0)
    inputs, target, weight = random.normal(size=(90, 3)), random.normal(size=90), random.random(90)
    group, grouping, slopes = np.arange(90) % 3, np.array([1, 0, 1]), random.normal(size=(3, 3))
    found = NormalEquations.of(inputs, target, weight, group, 3).less(slopes).pooled(grouping)
    residual = target - (inputs * slopes[group]).sum(axis=1)
    anew = NormalEquations.of(inputs, residual, weight, grouping[group], 2)
    for one, other in zip(found, anew, strict=True):
        assert one == pytest.approx(other)


@pytest.mark.parametrize(("total", "best"), [(-1, "wait"), (1, "end")])
def test_where_every_episode_earns_the_same_a_loss_is_put_off_and_a_gain_hastened(total, best):
    ends = np.append(np.random.default_rng(0).random(1999) < 0.5, True)
    rows = pl.DataFrame({"action": np.where(ends, "end", "wait"), "reward": total * ends, "x": 1})
    roles = {"action": "action", "reward": "reward", "terminal": "ends", "propensity": 0.5}
    policy = nextbest.train(
        rows.with_columns(ends=ends), learner="table", holdout=0, **roles
    ).policy
    assert (policy.manifest.gamma, policy.decide({"x": 1}).action) == (0.99, best)
