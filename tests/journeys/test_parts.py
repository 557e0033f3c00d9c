"""A run in memory, and the scores that its verdict rests on."""

import pickle

import numpy as np
import polars as pl
import pytest

import nextbest
from harness.shop import COLUMNS, simulate
from nextbest import InputError
from nextbest.worlds import lending

SETTINGS = {"learner": "trees", "holdout": 0.5, **COLUMNS}


@pytest.fixture(scope="module")
def run():
    return nextbest.train(simulate(400), **SETTINGS)


def test_a_run_needs_no_folder_and_saves_what_train_would_have(run, tmp_path):
    assert run.folder is None
    trained = nextbest.train(simulate(400), tmp_path / "trained", **SETTINGS)
    saved = run.save(tmp_path / "saved")
    copied = nextbest.open_run(saved.folder).save(tmp_path / "copied")
    for each in (saved, copied):
        assert {path.name for path in each.folder.rglob("*")} == {
            path.name for path in trained.folder.rglob("*")
        }
        for name in ("policy.json", "config.toml", "evaluation.json", "learned.json"):
            assert (each.folder / name).read_bytes() == (trained.folder / name).read_bytes()
    with pytest.raises(InputError, match="already holds a run"):
        run.save(tmp_path / "trained")
    assert nextbest.promote(copied.folder, tmp_path / "live").promoted


def test_a_run_in_memory_knows_what_it_learned_from(run):
    policy = pickle.loads(pickle.dumps(run.policy))
    assert nextbest.evaluate(simulate(400), policy).episodes == 200


def test_scores_average_to_the_lift(run):
    scores = run.evaluation.scores()
    assert scores.columns == ["episode", "unit", "weight", "baseline", "policy"]
    assert scores["baseline"].to_list() == simulate(400)["paid"][scores["episode"]].to_list()
    assert (scores["policy"] - scores["baseline"]).mean() == pytest.approx(
        run.evaluation.lift.value
    )
    assert pickle.loads(pickle.dumps(run.evaluation)) == run.evaluation


def test_scores_have_the_users_ids_weights_and_sign():
    log = lending.simulate(300).with_columns(
        branch=pl.format("b{}", pl.col("applicant") % 40), size=1 + pl.col("applicant") % 3
    )
    flags = lending.COLUMNS | {"unit": "branch", "weight": "size", "minimize": True, "gamma": 1}
    found = nextbest.evaluate(log, uniform=True, **flags)
    scores = found.scores()
    expected = log.group_by("applicant", maintain_order=True).agg(
        pl.first("branch"), pl.first("size"), pl.sum("margin")
    )
    assert scores.select("episode", "unit", "weight").rows() == expected.drop("margin").rows()
    assert scores["baseline"].to_list() == pytest.approx(expected["margin"].to_list())
    mean = np.average(scores["policy"], weights=scores["weight"])
    assert mean == pytest.approx(found.policy.value)


def test_a_stored_verdict_has_no_scores(run, tmp_path):
    with pytest.raises(InputError, match="no scores"):
        nextbest.open_run(run.save(tmp_path / "run").folder).evaluation.scores()


def test_saving_an_opened_run_loses_nothing(run, tmp_path):
    first, second = (run.save(tmp_path / name).folder for name in ("first", "second"))
    opened = nextbest.open_run(first)
    assert opened.save(first) is opened
    (first / "config.toml").write_text("gamma = 0.5")
    with pytest.raises(InputError, match=r"config\.toml"):  # the copy knows that it is an edit
        run.save(opened.save(tmp_path / "copy").folder, overwrite=True)
    opened.policy.exploring(0.5).save(first)
    with pytest.raises(InputError, match="has changed"):
        opened.save(second, overwrite=True)
    assert nextbest.open_run(second).evaluation == run.evaluation
