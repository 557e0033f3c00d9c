import json
import logging
import pickle
import tomllib
from concurrent.futures import Executor

import numpy as np
import polars as pl
import pytest

import nextbest
from nextbest.errors import TrainingError
from nextbest.learners.auto import Auto
from nextbest.learners.baselines import Clone, Single
from nextbest.learners.blend.learner import Blend
from nextbest.learners.dataset import prepare
from nextbest.learners.learner import Task, to_policy
from nextbest.learners.race import Result, winner
from nextbest.learners.trees import Trees
from nextbest.parallel import INLINE
from nextbest.policy.run_folder import Workspace


def read(columns, **roles):
    return nextbest.read_log(pl.DataFrame(columns), action="action", reward="reward", **roles)


@pytest.fixture(scope="module")
def log():
    """Action 1 pays where x is above 0, and action 0 elsewhere. The log favours neither."""
    random = np.random.default_rng(0)
    x, action = random.normal(size=1200), random.integers(0, 2, 1200)
    reward = (action == (x > 0)) + 0.2 * random.normal(size=1200)
    return read({"x": x, "action": action, "reward": reward}, propensity=0.5)


FIELD = ("trees", "single", "clone")


def outcomes(fitted):
    return {entry["name"]: entry["outcome"] for entry in fitted.details["race"]}


def test_the_race_is_shown_and_the_config_reruns_the_winner(log, tmp_path, caplog):
    with caplog.at_level(logging.INFO, "nextbest"):
        run = nextbest.train(log, tmp_path / "first", learner={"candidates": FIELD}, holdout=0.3)
    assert run.evaluation.verdict == "better"
    assert all(word in caplog.text for word in ("single", "clone", "behind", "chosen"))
    config = run.folder / "config.toml"
    assert tomllib.loads(config.read_text())["learner"]["name"] == "trees"
    assert nextbest.train(log, tmp_path / "again", config=config).policy.model == run.policy.model


def test_a_challenger_that_is_clearly_ahead_wins_and_is_refitted_on_all_rows(log):
    fitted = Auto(candidates=("single", "trees")).fit(Task(prepare(log, 0.99)))
    assert outcomes(fitted) == {"single": "behind", "trees": "chosen"}
    assert [entry["rows"] for entry in fitted.details["race"]] == [900, 900]
    assert "1,200 rows" in fitted.stopped
    assert fitted.stage_learner == Trees()
    trees = fitted.details["race"][1]
    assert trees["low"] < 0.5 < trees["high"]


def test_an_offer_whose_cost_no_column_records_is_not_made():
    """It pays 1 now and costs 2 at the next step, which one-step targets blame on nothing."""
    offer = np.random.default_rng(0).integers(0, 2, (1500, 6))
    reward = offer - 2.0 * np.pad(offer, ((0, 0), (1, 0)))[:, :-1]
    columns = {"id": np.arange(9000) // 6, "action": offer.ravel(), "reward": reward.ravel()}
    data = prepare(read(columns, episode="id", propensity=0.5), 1)
    for learner in (Auto(), Blend()):
        assert to_policy(learner.fit(Task(data)), data).decide({}).action == 0


def test_a_failure_is_reported_and_the_race_goes_on(log, monkeypatch):
    def diverge(*_):
        raise TrainingError("Training diverged. Lower learning_rate.")

    monkeypatch.setattr(Trees, "fit", diverge)
    monkeypatch.setattr(Clone, "fit", lambda *_: 1 / 0)
    fitted = Auto(candidates=FIELD).fit(Task(prepare(log, 0.99)))
    assert outcomes(fitted) == {
        "trees": "failed: Training diverged",
        "single": "chosen",
        "clone": "failed: ZeroDivisionError: division by zero",
    }
    alone = Auto(time_budget=0, candidates=FIELD).fit(Task(prepare(log, 0.99)))
    assert alone.learner.name == "single"
    assert "trees failed" in alone.details["rule"]


def test_without_time_the_favourite_is_taken(log):
    fitted = Auto(time_budget=0, candidates=("clone", "trees")).fit(Task(prepare(log, 0.99)))
    assert outcomes(fitted) == {"clone": "chosen", "trees": "the time budget ran out"}
    assert "cut the race short" in fitted.details["rule"]


def test_a_resumed_race_runs_only_what_is_left(log, tmp_path, monkeypatch):
    task, auto = Task(prepare(log, 0.99), 0, Workspace(tmp_path)), Auto(candidates=FIELD)

    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(Clone, "fit", interrupt)
        with pytest.raises(KeyboardInterrupt):
            auto.fit(task)
    monkeypatch.setattr(Single, "fit", interrupt)
    assert outcomes(auto.fit(task)) == {"trees": "chosen", "single": "behind", "clone": "behind"}

    path = tmp_path / "checkpoints" / "race.json"
    path.write_text(json.dumps({"format_version": 99}))
    with pytest.raises(nextbest.InputError, match="version 99"):
        auto.fit(task)
    path.write_text("[")
    with pytest.raises(nextbest.InputError, match="damaged"):
        auto.fit(task)


def test_candidates_can_be_sent_to_other_processes(log):
    class Remote(Executor):
        def submit(self, *call):
            future = INLINE.submit(*pickle.loads(pickle.dumps(call)))
            return INLINE.submit(pickle.loads, pickle.dumps(future.result()))

    fitted = Auto(candidates=("clone", "table")).fit(Task(prepare(log, 0.99, Remote())))
    assert outcomes(fitted) == {"clone": "behind", "table": "chosen"}


@pytest.mark.parametrize(
    ("columns", "said"),
    [
        ({"x": range(10), "action": list("ab") * 5, "reward": [0, 1] * 5}, "The learner is single"),
        ({"x": np.sin(range(300)), "action": "b", "reward": range(300)}, "only one action"),
        ({"action": list("bba") * 99, "reward": 2}, "reward is always 2"),
        ({"action": list("ab") * 99, "reward": [0, 1] * 99}, "The learner is blend"),
        ({"action": ["b"], "reward": [1]}, "only one action"),
    ],
)
def test_a_thin_log_gives_a_policy_and_a_plain_note(columns, said):
    data = prepare(read(columns), 0.99)
    fitted = Auto().fit(Task(data))
    assert said in fitted.details["rule"]
    assert to_policy(fitted, data).decide({"x": 3}).action == "b"


def test_the_favourite_goes_by_whether_states_repeat():
    random = np.random.default_rng(0)
    taken = {"action": random.integers(0, 2, 2000), "reward": random.normal(size=2000)}

    def chosen(count):
        states = random.normal(size=(count, 5))[random.integers(0, count, 2000)]
        log = read(pl.DataFrame(states).with_columns(**taken))
        return nextbest.train(log, holdout=0).policy.manifest.learner

    assert chosen(2) == "table"
    assert chosen(200) == chosen(50_000) == "blend"


@pytest.mark.parametrize(
    ("candidates", "said"),
    [(("auto",), "other than auto"), (("tress",), "Did you mean"), (({"hidden": [1]},), "hidden")],
)
def test_bad_candidates_are_refused(log, candidates, said):
    with pytest.raises(nextbest.InputError, match=said):
        Auto(candidates=candidates).fit(Task(prepare(log, 0.99)))


def test_a_lead_counts_only_if_it_is_clear_paired_and_supported():
    shared, wobble = 100 * np.sin(np.arange(100)), np.tile([-1.0, 1.0], 50)  # an error of 0.1

    def won(ahead, margin, unsupported=0.0):
        challenger = Result("challenger", 0, 0, list(shared + wobble + ahead), unsupported)
        return winner([Result("favourite", 0, 0, list(shared)), challenger], margin).name

    assert won(0.1, 1.5) == won(0.2, 3) == won(9, 1.5, unsupported=0.3) == "favourite"
    assert won(0.2, 1.5) == "challenger"


def test_too_few_episodes_are_not_raced():
    data = prepare(read({"x": range(10), "action": list("ab") * 5, "reward": [0, 1] * 5}), 1)
    assert "too few episodes" in Auto(candidates=FIELD).fit(Task(data)).details["rule"]


def test_rules_may_not_race_under_a_limit_which_their_sql_would_break(log):
    with pytest.raises(nextbest.InputError, match="rules cannot keep limits in a race"):
        nextbest.train(log, learner={"candidates": ["rules", "blend"]}, limit="1=0.1")
