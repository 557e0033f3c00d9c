import json
import shutil

import numpy as np
import onnxruntime
import polars as pl
import pytest

import nextbest
from nextbest import InputError
from nextbest.worlds import slates as world

QUICK = {"name": "dqn", "updates": 500, "hidden": [16], "learning_rate": 0.01}
COLUMNS = {"action": "item", "reward": "reward", "available": "offered", "propensity": 0.5}
# The reward is taste times trait. Items 20 and 21 are never logged, and are the most extreme.
ITEMS = pl.DataFrame({"item": range(22), "trait": [*np.linspace(-1, 1, 20), -1.3, 1.3]})


@pytest.fixture(scope="module")
def table():
    random = np.random.default_rng(0)
    item, taste = random.integers(20, size=2000), random.normal(size=2000)
    offered = [[each, (each + 10) % 20] for each in item.tolist()]
    reward = taste * ITEMS["trait"].to_numpy()[item]
    return pl.DataFrame({"taste": taste, "item": item, "offered": offered, "reward": reward})


@pytest.fixture(scope="module")
def run(table, tmp_path_factory):
    log = nextbest.read_log(table, action_features=ITEMS, **COLUMNS)
    return nextbest.train(log, tmp_path_factory.mktemp("items") / "run", learner=QUICK)


def test_items_that_were_never_logged_are_chosen(run):
    assert run.evaluation.verdict == "better"
    assert run.policy.predict(pl.DataFrame({"taste": [-1, 1]}))["action"].to_list() == [20, 21]
    decision = run.policy.decide({"taste": 1, "offered": "0|19|19"})
    assert (decision.action, decision.probability) == (19, 1)
    assert decision.scores == pytest.approx({0: -1, 19: 1}, abs=0.1)


def test_candidates_may_be_new_or_override_the_table(run):
    candidates = [{"item": "new", "trait": 0.5}, {"item": 19, "trait": "-0.5"}, {"item": "0"}]
    decision = run.policy.decide({"taste": 1}, candidates=candidates)
    assert decision.scores == pytest.approx({"new": 0.5, 19: -0.5, 0: -1}, abs=0.1)
    assert run.policy.decide({"taste": 1}, [3, 5], ITEMS).action == 5
    rows = pl.DataFrame(
        {
            "taste": [1.0] * 2,
            "offered": [[{"item": 1, "trait": 1.0}, {"item": 15, "trait": None}], []],
        }
    )
    assert run.policy.predict(rows).rows() == [(1, 1), (None, None)]


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"available": [1, 99]}, '"99", which the item table lacks'),
        ({"available": []}, "is empty"),
        ({"candidates": []}, "No candidate"),
        ({"candidates": [{"trait": 1}]}, 'Candidate 1 has no "item"'),
        ({"candidates": [{"item": 1}, {"item": "1"}]}, 'Candidate 2 is "1" again'),
        ({"candidates": [{"item": 1, "trait": "high"}]}, 'Candidate 1: "trait"'),
        ({"candidates": [{"item": 1, "trait": 10**400}]}, 'Candidate 1: "trait"'),
        ({"candidates": [1, 2]}, "must map"),
    ],
)
def test_bad_candidates_are_refused(run, given, message):
    with pytest.raises(InputError, match=message):
        run.policy.decide({"taste": 1}, **given)


@pytest.mark.parametrize("rows", [0, 1, 33])
def test_a_table_gets_each_rows_own_answer(run, table, rows):
    part = table.head(rows)
    singly = [run.policy.decide(row).action for row in part.to_dicts()]
    assert run.policy.predict(part)["action"].to_list() == singly


def test_plain_onnx_runtime_takes_raw_items(run):
    feed = {
        "taste": np.array([1.0]),
        "item/trait": np.array([0.3, 1.3]),
        "@candidates": np.array([[1, 0]]),
    }
    feed["item/item"] = np.array(["new", "21"], object)
    (scores,) = onnxruntime.InferenceSession(run.folder / "policy.onnx").run(["scores"], feed)
    decision = run.policy.decide(
        {"taste": 1}, candidates=[{"item": 21}, {"item": "new", "trait": 0.3}]
    )
    assert scores[0] == pytest.approx(list(decision.scores.values()), abs=1e-5)


def test_the_command_takes_new_items_with_two_files_alone(run, table, command, tmp_path):
    (tmp_path / "run").mkdir()
    for name in ("policy.onnx", "policy.json"):
        shutil.copy(run.folder / name, tmp_path / "run")
    table.write_parquet(tmp_path / "log.parquet")
    judged = command("evaluate", "log.parquet", "--run", "run", "--json")
    assert json.loads(judged.stdout)["verdict"] == "better"

    (tmp_path / "new.csv").write_text("Item;Trait\nlow;-0,8\nhigh;0,8\n")
    (tmp_path / "rows.csv").write_text("taste\n1\n-1\n")
    expected = "action,probability\nhigh,1.0\nlow,1.0\n"
    assert command("predict", "run", "rows.csv", "--action-features", "new.csv").stdout == expected
    command("catalogue", "run", "new.csv")
    assert command("predict", "run", "rows.csv").stdout == expected
    assert 'row 1: "offered" names' in command("predict", "run", "log.parquet", status=2).stderr


def test_other_settings_compose_and_values_travel_over_candidates(tmp_path):
    # The first step pays nothing. The second pays an item's size, and offers at most 2 of 3.
    random = np.random.default_rng(0)
    offered = [[{"size": 0.0}, {"size": 3.0}], [{"size": 1.0}, {"size": 2.0}]] * 300
    taken = [each[random.integers(2)] for each in offered]
    table = pl.DataFrame({"a": taken, "o": offered, "step": [0, 1] * 300, "e": np.arange(600) // 2})
    table = table.with_columns(r=pl.col("step") * pl.col("a").struct["size"])
    log = nextbest.read_log(table, action="a", reward="r", available="o", episode="e")
    settings = QUICK | {"name": "qr-dqn", "quantiles": 4, "priorities": True, "conservative": 0.001}
    policy = nextbest.train(log, tmp_path / "run", learner=settings, gamma=0.5, holdout=0).policy
    first, second = (policy.decide(row) for row in table.head(2).to_dicts())
    assert first.scores == pytest.approx({0: 1, 1: 1}, abs=0.1)
    assert second.action == policy.predict(table)["action"][1] == {"size": 2.0}
    assert second.distributions[1]["returns"] == pytest.approx([2] * 4, abs=0.2)
    policy.learned = b""  # so that its own log may judge it
    assert nextbest.evaluate(log, policy).policy.value == pytest.approx(1, abs=0.1)


def test_slate_q_learns_what_wears_users_out(tmp_path):
    log = nextbest.read_log(world.simulate(4000), **world.COLUMNS)
    settings = {"name": "slate-q", "updates": 1500, "hidden": [32], "target_every": 50}
    policy = nextbest.train(log, tmp_path / "run", learner=settings, holdout=0).policy
    assert world.gain(world.rule_of(policy)) > 0.7 > 0.3 > world.gain(world.click_rule)

    rows = world.simulate(5, 1)
    for row, slate in zip(rows.to_dicts(), policy.predict(rows)["action"], strict=True):
        decision = policy.decide(row)
        ranked = sorted(decision.scores, key=decision.scores.get, reverse=True)
        assert decision.action == slate.to_list() == ranked[:3]
    short = policy.exploring(1).decide(row, ["food-news", "never-seen"])
    assert (sorted(short.action), short.probability) == (["food-news", "never-seen"], 0.5)
    few = policy.predict(rows.head(2).with_columns(candidates=pl.Series(["never-seen", ""])))
    assert few.rows() == [(["never-seen"], 1), (None, None)]


def test_top_k_is_for_slates(table, tmp_path):
    log = nextbest.read_log(table, action_features=ITEMS, **COLUMNS)
    with pytest.raises(InputError, match="for slates"):
        nextbest.train(log, tmp_path / "run", sampler="top-k")
