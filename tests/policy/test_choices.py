import json
import subprocess
import sys

import numpy as np
import onnxruntime
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from nextbest import InputError, load, read_log
from nextbest.learners.baselines import Single
from nextbest.learners.dataset import prepare
from nextbest.learners.learner import Fitted, to_policy
from nextbest.policy.features.graph import ROWS
from nextbest.policy.samplers import Sampler


def linear_policy(**sampler):
    """With z = (x - 100) / 10, actions 10, 20 and 30 score z, -z and 0.25."""
    rows = {"x": [90, 110] * 3, "a": [10, 20, 30] * 2, "r": 0, "open": "10|20|30"}
    log = read_log(pl.DataFrame(rows), action="a", reward="r", available="open")

    def to_onnx(graph, state):
        return {"scores": (graph.op("Gemm", state, [[1, -1, 0]], [0, 0, 0.25]), (ROWS, 3))}

    return to_policy(Fitted(Single(name="line"), to_onnx), prepare(log, 0.9), Sampler(**sampler))


@pytest.fixture
def run(tmp_path):
    linear_policy().save(tmp_path / "run")
    return tmp_path / "run"


def test_a_decision_has_the_logs_labels_and_each_available_score(run):
    decision = load(run).decide({"x": 105, "unknown": "ignored"})
    assert (decision.action, decision.probability) == (10, 1)
    assert decision.scores == {10: 0.5, 20: -0.5, 30: 0.25}
    for narrowed in ({"available": [20, 30]}, {"row": {"x": 105, "open": "20|30"}}):
        decision = load(run).decide(**{"row": {"x": 105}, **narrowed})
        assert (decision.action, decision.scores) == (30, {20: -0.5, 30: 0.25})


def test_bad_rows_are_refused_by_column(run):
    with pytest.raises(InputError, match="is 'lots', but it must be a number"):
        load(run).decide({"x": "lots"})
    with pytest.raises(InputError, match="available"):
        load(run).decide({"x": 1}, available=[])
    with pytest.raises(InputError, match='lacks "x"'):
        load(run).predict(pl.DataFrame({"y": [1]}))


@pytest.mark.parametrize("count", [0, 1, 2, 33, 3000])
def test_any_number_of_rows(run, count):
    policy, xs = load(run), np.linspace(80, 120, count)
    expected = [20 if x <= 97.5 else 10 if x >= 102.5 else 30 for x in xs]
    assert policy.predict(pl.DataFrame({"x": xs}))["action"].to_list() == expected
    assert [policy.decide({"x": x}).action for x in xs[:40]] == expected[:40]
    (scores,) = onnxruntime.InferenceSession(run / "policy.onnx").run(["scores"], {"x": xs})
    np.testing.assert_allclose(scores[:, 0], (xs - 100) / 10, atol=1e-6)


def test_predict_keeps_columns_and_answers_null_where_nothing_is_available(run):
    rows = pl.DataFrame({"id": ["007", "8"], "x": [120, 120], "open": ["20", None]})
    assert load(run).predict(rows, keep=["id"]).rows() == [("007", 20, 1.0), ("8", None, None)]


@pytest.mark.parametrize(
    ("sampler", "chance"),
    [
        ({"name": "epsilon", "epsilon": 0.4}, 0.8),
        ({"name": "softmax", "temperature": 1 / np.log(3)}, 0.75),
    ],
)
def test_actions_occur_as_often_as_their_stated_probability(tmp_path, sampler, chance):
    linear_policy(**sampler).save(tmp_path)
    policy, row = load(tmp_path, seed=1), {"x": 105, "open": "10|20"}
    table = policy.predict(pl.DataFrame([row] * 2000)).rows()
    single = [(each.action, each.probability) for each in map(policy.decide, [row] * 2000)]
    for answers in (table, single):
        assert dict(answers) == pytest.approx({10: chance, 20: 1 - chance})
        assert np.mean([action == 10 for action, _ in answers]) == pytest.approx(chance, abs=0.03)


@given(
    st.lists(st.tuples(st.floats(-1e30, 1e30), st.booleans()), min_size=1, max_size=5),
    st.sampled_from(["greedy", "epsilon", "softmax"]),
)
def test_probabilities_cover_the_available_actions_alone(actions, name):
    scores, available = (np.array([column]) for column in zip(*actions, strict=True))
    chances = Sampler(name=name).probabilities(scores, available)
    assert chances.sum() == pytest.approx(int(available.any()))
    assert not chances[~available].any()


def test_a_newer_format_is_refused_with_both_versions(run):
    manifest = json.loads((run / "policy.json").read_text())
    (run / "policy.json").write_text(json.dumps(manifest | {"format_version": 99}))
    with pytest.raises(InputError, match=r"version 99.*version 1"):
        load(run)


@pytest.mark.parametrize("name", ["policy.json", "policy.onnx"])
def test_a_damaged_folder_is_refused_by_file(run, name):
    (run / name).write_bytes((run / name).read_bytes()[:-20])
    with pytest.raises(InputError, match=f"{name} is damaged"):
        load(run)
    (run / name).unlink()
    with pytest.raises(InputError, match=name):
        load(run)


def test_deciding_imports_no_learning_library(run):
    script = (
        "import sys, nextbest; nextbest.load(sys.argv[1]).decide({'x': 1});"
        "print({'jax', 'lightgbm', 'scipy', 'gymnasium'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script, run], text=True) == "set()\n"
