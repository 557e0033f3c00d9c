import json
from itertools import combinations
from math import comb

import numpy as np
import pandas as pd
import polars as pl
import pytest

import nextbest
from harness.service import Server
from nextbest.learners.baselines import Single
from nextbest.learners.dataset import prepare
from nextbest.learners.learner import Fitted, to_policy
from nextbest.policy.amounts import plain_amounts_to_onnx
from nextbest.policy.limits import Limit, Prices
from nextbest.policy.loading import assemble
from tests.serving.runs import offers, policy_for, shop

NAMES = ["a", "b", "c", "d", "idle"]


def people(rows, seed):
    random = np.random.default_rng(seed)
    numbers = {name: random.normal(50, 10, rows) for name in NAMES}
    return pl.DataFrame(numbers | {"offer": random.choice(["x", "y", "z"], rows), "paid": 0.0})


@pytest.fixture(scope="module")
def network():
    """A small random network that takes no notice of "idle"."""
    random = np.random.default_rng(0)
    first, second = (
        random.normal(size=(5, 8)) * [[1], [1], [1], [1], [0]],
        random.normal(size=(8, 3)),
    )

    def scores(graph, state):
        return graph.op("MatMul", graph.op("Relu", graph.op("MatMul", state, first)), second)

    return policy_for(nextbest.read_log(people(2000, 0), action="offer", reward="paid"), scores)


def exact_shapley(gap, row, behind):
    """By the definition: over every set of the other columns."""

    def worth(known):
        return gap(behind.with_columns(pl.lit(row[name]).alias(name) for name in known)).mean()

    worths = {frozenset(s): worth(s) for size in range(6) for s in combinations(NAMES, size)}
    return {
        name: sum(
            (worths[known | {name}] - value) / (5 * comb(4, len(known)))
            for known, value in worths.items()
            if name not in known
        )
        for name in NAMES
    }


def effects(explanation):
    return {reason["feature"]: reason["effect"] for reason in explanation["reasons"]}


def test_reasons_are_close_to_exact_shapley_values_and_add_up(network):
    behind, agreed = people(2000, 0).select(NAMES), 0
    for row in people(30, 1).select(NAMES).to_dicts():
        decision = network.decide(row, explain=True)
        found, (first, second) = decision.explanation, sorted(decision.scores.values())[:0:-1]
        assert decision.scores[found["over"]] == second
        assert found["usual"] + sum(effects(found).values()) == pytest.approx(
            first - second, abs=1e-12
        )
        assert found["reasons"][-1] == {"feature": "idle", "value": row["idle"], "effect": 0}
        sides = np.array([(x == decision.action) - (x == found["over"]) for x in network.labels])
        exact = exact_shapley(lambda rows, sides=sides: network.scores(rows) @ sides, row, behind)
        assert effects(found) == pytest.approx(exact, abs=0.15 * max(1, *map(abs, exact.values())))
        agreed += found["reasons"][0]["feature"] == max(exact, key=lambda name: abs(exact[name]))
    assert agreed >= 28


def test_a_row_has_the_same_reasons_alone_in_a_table_and_after_loading(network, tmp_path):
    rows = people(40, 2)
    network.save(tmp_path)
    texts = nextbest.load(tmp_path).predict(rows, explain=True)["explanation"]
    assert network.predict(rows.reverse(), explain=True)["explanation"].reverse().equals(texts)
    found = network.decide(rows.row(7, named=True), explain=True).explanation
    three = (
        f"{r['feature']} = {r['value']:.6g} ({r['effect']:+.3g})" for r in found["reasons"][:3]
    )
    assert texts[7] == f"Over {found['over']}: {'; '.join(three)}."
    assert network.decide(rows.row(7, named=True)).explanation is None
    kept = (tmp_path / "policy.json").read_text()
    assert not any(repr(value) in kept for value in people(2000, 0)["a"])


def test_minor_columns_of_a_wide_table_get_their_effects_too():
    """In a linear model, an effect is the slope times the distance from the mean."""
    slopes, x = np.array([3, -2, *[0.1] * 7, 0]), np.random.default_rng(0).normal(size=(3000, 10))
    rows = pl.DataFrame(x).with_columns(offer=pl.int_range(3000) % 2, paid=0)
    log = nextbest.read_log(rows, action="offer", reward="paid")
    policy = policy_for(
        log, lambda graph, state: graph.op("MatMul", state, np.outer(slopes, [1, 0]))
    )
    row = dict.fromkeys(log.features, 1.0)
    found = effects(policy.decide(row, explain=True).explanation)
    expected = slopes * (1 - x.mean(axis=0)) / x.std(axis=0)
    assert [found[name] for name in row] == pytest.approx(expected, rel=0.02)
    assert [len(walks.columns) for walks in policy.explainer._walks] == [2, 8]


def test_reasons_name_raw_columns_of_every_kind():
    """call scores (x - 100) / 10 and none 0.25. x is 100 on average."""
    row = {"x": 120, "city": "Faro", "member": "yes", "joined": "2025-02-01", "tags": ["new"]}
    found = offers().decide(row, explain=True).explanation
    assert (found["over"], found["usual"]) == ("none", pytest.approx(-0.25))
    assert found["reasons"][0] == {"feature": "x", "value": 120, "effect": pytest.approx(2)}
    values = {r["feature"]: r["value"] for r in json.loads(json.dumps(found))["reasons"][1:]}
    assert values == {"likes": {}} | {k: v for k, v in row.items() if k != "x"} | {"member": True}
    assert "cause" not in found


def test_a_mask_a_limit_and_exploration_are_named():
    policy, row = offers(), {"x": 120}
    masked = policy.decide(row, ["email", "none"], explain=True).explanation
    assert (masked["over"], masked["cause"]) == ("email", "mask")
    assert masked["note"] == '"call" scores higher, but was not available.'
    alone = policy.decide(row, ["email"], explain=True).explanation
    assert (alone["over"], alone["reasons"], alone["cause"]) == (None, [], "mask")

    terms = {
        "limits": (Limit(actions="call", at_most=0.1),),
        "prices": Prices(each=[3], bounds=[0.1], missed=[0]),
    }
    limited = assemble(policy.manifest.model_copy(update=terms), policy.model)
    decision = limited.decide(row, explain=True)
    found = decision.explanation
    assert (decision.action, found["over"], found["cause"]) == ("none", "call", "limit")
    assert found["usual"] + sum(effects(found).values()) == pytest.approx(0.25 - 2)

    exploring = policy.exploring(1)
    drawn = [exploring.decide(row, explain=True) for _ in range(60)]
    causes = {each.action: each.explanation.get("cause") for each in drawn}
    assert causes == {"call": None, "email": "exploration", "none": "exploration"}


def test_an_amount_is_explained_in_its_own_units():
    rows = people(1000, 0).with_columns(dose=pl.int_range(1000) % 101)
    log = nextbest.read_log(rows, action="dose", continuous=True, reward="paid", features=NAMES)

    def to_onnx(graph, state):
        dose = graph.op("Gemm", state, [[0], [10], [0], [0], [0]], [40])
        return plain_amounts_to_onnx(graph, log.actions, dose)

    policy = to_policy(Fitted(Single(name="by hand"), to_onnx), prepare(log, 0.9))
    row = dict.fromkeys(NAMES, rows["b"].mean() + 2 * rows["b"].std())
    found = policy.decide(row, explain=True).explanation
    assert found["usual"] == pytest.approx(40, abs=0.1)
    assert effects(found) == dict.fromkeys(NAMES, 0) | {"b": pytest.approx(20, abs=0.1)}
    [text] = policy.predict(pl.DataFrame([row]), explain=True)["explanation"]
    assert text.startswith("From a usual dose of 40")


@pytest.mark.parametrize("slates", [False, True])
def test_an_item_is_explained_against_the_next_best(slates):
    policy = shop(slates)
    row = dict.fromkeys(policy.manifest.features, 1)
    decision = policy.decide(row, [1, 3], explain=True)
    found = decision.explanation
    assert (found["over"], found["usual"]) == (1, decision.scores[3] - decision.scores[1])
    texts = policy.predict(pl.DataFrame([row] * 2), explain=True)["explanation"]
    assert texts.to_list() == ["Over 2: no column makes a difference."] * 2


def test_a_run_without_a_profile_says_to_train_again(network):
    old = assemble(network.manifest.model_copy(update={"profile": None}), network.model)
    with pytest.raises(nextbest.InputError, match="Train it again"):
        old.decide({}, explain=True)


def test_the_command_adds_a_column_even_to_an_empty_table(network, command, tmp_path):
    network.save(tmp_path / "run")
    for rows in (0, 2):
        people(rows, 3).write_csv(tmp_path / "new.csv")
        lines = command("predict", "run", "new.csv", "--explain").stdout.splitlines()
        assert (lines[0], len(lines)) == ("action,probability,explanation", 1 + rows)


def test_the_service_gives_the_same_reasons_on_request(network, tmp_path):
    network.save(tmp_path)
    row = people(1, 5).select(NAMES).row(0, named=True)
    with Server(tmp_path) as server:
        plain, explained = server.decide(row), server.decide(row, explain=True)
    assert "explanation" not in plain
    assert explained["explanation"] == network.decide(row, explain=True).explanation


def test_pandas_output_keeps_the_index(network):
    rows = pd.DataFrame(people(3, 4).to_dict(as_series=False), index=["r", "q", "q"])
    answers = network.predict(rows, keep=["a"], output="pandas")
    assert list(answers.index) == ["r", "q", "q"]
    assert answers.to_dict("list") == network.predict(rows, keep=["a"]).to_dict(as_series=False)
    with pytest.raises(nextbest.InputError, match='"polars" or "pandas"'):
        network.predict(rows, output="arrow")


def test_a_minor_columns_interaction_is_counted_once():
    """So the usual lead is the same in every row: that of the usual row, which is about 0."""
    x = np.random.default_rng(0).normal(size=(3000, 2))
    rows = pl.DataFrame(x, ["x", "z"]).with_columns(offer=pl.int_range(3000) % 2, paid=0)

    def scores(graph, state):
        x, z = graph.columns(state, 0, 1), graph.columns(state, 1, 2)
        lead = graph.op("Mul", x, graph.op("Add", graph.op("Mul", z, 0.4), 5))
        return graph.join([lead, graph.zeros(state, 1)])

    policy = policy_for(nextbest.read_log(rows, action="offer", reward="paid"), scores)
    each = [policy.decide({"x": 2, "z": z}, explain=True).explanation for z in (-2, 0, 2)]
    assert [len(walks.columns) for walks in policy.explainer._walks] == [1, 1]
    assert [found["usual"] for found in each] == pytest.approx([0, 0, 0], abs=0.1)
