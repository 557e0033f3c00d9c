"""A user's own function is judged, and their own learner is trained, as the built-in ones are."""

import runpy
import shutil
import sys
from datetime import date
from pathlib import Path

import lightgbm
import numpy as np
import pandas as pd
import polars as pl
import pytest
from onnx import TensorProto, helper, numpy_helper

import nextbest
from nextbest import InputError
from nextbest.worlds import lending, pricing, slates

EXAMPLES = Path(__file__).parents[2] / "examples"
ROLES = {"action": "offer", "reward": "paid", "propensity": 0.5}


@pytest.fixture(scope="module")
def table():
    """Mail pays 2 from members and -1 from the others, who are as many. Nothing pays 0."""
    member, mail = np.tile([True, False], 400), np.repeat([True, False], 400)
    paid, offer = mail * np.where(member, 2.0, -1.0), np.where(mail, "mail", "none")
    return pl.DataFrame({"member": member, "day": date(2025, 4, 25), "offer": offer, "paid": paid})


@pytest.fixture(scope="module")
def log(table):
    return nextbest.read_log(table, **ROLES)


def to_members(rows):
    return np.where(rows["member"], "mail", "none")


@pytest.mark.parametrize(
    ("function", "value"),
    [
        (lambda rows: ["mail" if member else "none" for member in rows["member"]], 1),
        (lambda rows: np.where(rows["day"].dt.weekday() == 5, "mail", "none"), 0.5),
        (lambda rows: pl.when("member").then(pl.lit("none")).otherwise(pl.lit("mail")), -0.5),
        (lambda rows: rows.select(none=1 - pl.col("member") / 4, mail=pl.col("member") / 4), 0.25),
        (lambda rows: {"none": 1 - rows["member"] / 4, "mail": rows["member"] / 4}, 0.25),
        (lambda rows: rows.with_columns(offer=pl.Series(to_members(rows))), 1),
        (lambda rows: to_members(rows)[:, None], 1),
        (lambda rows: pd.Series(to_members(rows)).sort_values(), 1),
    ],
)
def test_a_function_gets_its_true_value(log, function, value):
    assert nextbest.evaluate(log, function).policy.value == pytest.approx(value, abs=0.02)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda rows: ["mail"], "1 answer for 800 rows"),
        (lambda rows: rows.sort("member").with_columns(offer=pl.lit("mail")), "another order"),
        (lambda rows: "mail", "an action for each row"),
        (lambda rows: ["mial"] * len(rows), 'row 1: .*"mial".*Did you mean "mail"'),
        (lambda rows: rows.select(mail="member", none="member"), "row 1: .*1.0, 1.0.*add up"),
        (lambda rows: rows.select(mial="member", none=~pl.col("member")), 'Did you mean "mail"'),
    ],
)
def test_a_faulty_function_is_refused(log, function, message):
    with pytest.raises(InputError, match=message):
        nextbest.evaluate(log, function)


@pytest.mark.parametrize(("world", "column"), [(pricing, "rival_price"), (slates, "first")])
def test_a_function_is_judged_as_a_column_of_its_answers_is(world, column):
    table = world.simulate(400)
    if world is slates:
        table = table.with_columns(first=pl.col("candidates").str.split("|").list.head(3))
    log = nextbest.read_log(table, **world.COLUMNS)
    by_function = nextbest.evaluate(log, lambda rows: rows[column])
    by_column = nextbest.evaluate(log, choice=column)
    assert by_function.estimates["ips"].value == pytest.approx(
        by_column.estimates["ips"].value, rel=0.1
    )


def test_probabilities_for_items_are_those_of_labels(table):
    items = pl.DataFrame({"offer": ["mail", "none"], "cost": [1.0, 0.0]})
    log = nextbest.read_log(table, action_features=items, **ROLES)
    found = nextbest.evaluate(
        log, lambda rows: rows.select(none=1 - pl.col("member") / 4, mail=pl.col("member") / 4)
    )
    assert found.estimates["ips"].value == pytest.approx(0.25)


def linear(weights):
    matrix = numpy_helper.from_array(np.float32(weights), "w")
    ends = [helper.make_tensor_value_info(name, TensorProto.FLOAT, [None, None]) for name in "xy"]
    node = helper.make_node("MatMul", ["x", "w"], ["y"])
    graph = helper.make_graph([node], "linear", ends[:1], ends[1:], [matrix])
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 15)])


class LeastSquares:
    def fit(self, data):
        rows = [data.action == action for action in range(len(data.actions))]
        each = [np.linalg.lstsq(data.state[own], data.reward[own])[0] for own in rows]
        return linear(np.column_stack(each))


class Gives:
    def __init__(self, model):
        self.fit = lambda data: model(data)


def test_an_onnx_model_is_served_with_its_scores(log, tmp_path):
    nextbest.train(log, tmp_path, learner=LeastSquares(), holdout=0)
    decision = nextbest.load(tmp_path).decide({"member": True, "day": "2025-04-25"})
    assert decision.scores == pytest.approx({"mail": 2, "none": 0}, abs=1e-4)


def boosted(data, target, **settings):
    rows = [data.action == action for action in range(len(data.actions))]
    tables = [lightgbm.Dataset(data.state[own], target[own]) for own in rows]
    return [lightgbm.train({"verbosity": -1, **settings}, table, 200) for table in tables]


@pytest.mark.parametrize("objective", ["gamma", "tweedie"])
def test_lightgbm_is_served_through_its_link(log, tmp_path, objective):
    learner = Gives(lambda data: boosted(data, data.reward + 3, objective=objective))
    run = nextbest.train(log, tmp_path, learner=learner, holdout=0)
    scores = run.policy.decide({"member": True, "day": "2025-04-25"}).scores
    assert scores == pytest.approx({"mail": 5, "none": 3}, abs=0.01)


def test_a_learner_that_raises_leaves_the_folder_free(log, tmp_path):
    with pytest.raises(ZeroDivisionError):
        nextbest.train(log, tmp_path, learner=Gives(lambda data: 1 / 0))
    run = nextbest.train(log, tmp_path, learner={"name": LeastSquares}, holdout=0)
    assert run.policy.decide({"member": False, "day": "2025-04-25"}).action == "none"


def test_an_approximator_sets_amounts_within_the_bounds(tmp_path):
    def constant(data):
        model = nextbest.Approximator(len(data.inputs), hidden=[])
        model.set_weights([0] * len(data.inputs) + [47.5])
        return model

    log = nextbest.read_log(pricing.simulate(200), **pricing.COLUMNS)
    run = nextbest.train(log, tmp_path, learner=Gives(constant), holdout=0)
    assert run.policy.decide({}).action == pytest.approx(47.5)


@pytest.mark.parametrize(
    ("learner", "message"),
    [
        (object(), "has no fit"),
        (Gives(lambda data: "trees"), "gave a str, but it cannot be served"),
        (Gives(lambda data: linear(np.ones((len(data.inputs), 3)))), r"\(800, 3\), not \(800, 2\)"),
        ("no_such_module:Learner", "cannot be imported"),
        ("./no/such_file.py:Learner", "cannot be imported"),
        (type("Regressor", (), {"fit": lambda self, x, y: self}), "must take one argument"),
        (Gives(lambda data: boosted(data, data.reward + 3, reg_sqrt=True)), "what it predicts"),
    ],
)
def test_a_faulty_learner_is_refused(log, tmp_path, learner, message):
    with pytest.raises(InputError, match=message):
        nextbest.train(log, tmp_path, learner=learner, holdout=0)


def test_only_the_flag_imports_a_learner(command, tmp_path):
    shutil.copy(EXAMPLES / "own_learner.py", tmp_path)
    lending.simulate(3000).write_parquet(tmp_path / "loans.parquet")
    flags = [word for role, name in lending.COLUMNS.items() for word in (f"--{role}", name)]
    path, own = list(sys.path), ["--learner", "own_learner:FittedQ"]
    assert "better" in command("train", "loans.parquet", *flags, *own, "--out", "run").stdout
    assert sys.path == path
    del sys.modules["own_learner"]
    for how in (["--out", "run", "--resume"], ["--out", "again", "--config", "run/config.toml"]):
        assert "pass --learner" in command("train", "loans.parquet", *how, status=2).stderr
    command("predict", "run", "loans.parquet", "--out", "actions.csv")
    assert "own_learner" not in sys.modules


@pytest.mark.parametrize("name", ["own_function", "own_learner"])
def test_the_examples_run(name, capsys):
    runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")
    assert "more per episode than the old rule" in capsys.readouterr().out


def test_python_reads_a_source_with_a_runs_columns_as_the_command_does(table, tmp_path):
    run = nextbest.train(table, tmp_path, learner="table", holdout=0, **ROLES)
    (tmp_path / "learned.json").unlink()  # so that its own log may judge it
    assert nextbest.evaluate(table, run.folder).policy.value == pytest.approx(1, abs=0.02)
