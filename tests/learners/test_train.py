import json
import tomllib

import polars as pl
import pytest

from nextbest import InputError, load, read_log, train
from nextbest.policy.run_folder import claim, read_metrics

ROWS = pl.DataFrame({"x": [0, 0, 1, 1] * 10, "a": ["p", "q"] * 20, "r": [1, 0, 0, 1] * 10})
FLAGS = ["log.csv", "--action", "a", "--reward", "r", "--out", "run", "--holdout", 0]
QUICK = {"name": "dqn", "updates": 250}


@pytest.fixture(autouse=True)
def files(tmp_path):
    ROWS.write_csv(tmp_path / "log.csv")
    (tmp_path / "quick.toml").write_text('gamma = 0.5\n[learner]\nname = "dqn"\nupdates = 250\n')


@pytest.fixture
def log():
    return read_log(ROWS, action="a", reward="r")


def test_the_stored_config_reruns_the_training(command, tmp_path):
    result = command("train", *FLAGS, "--config", "quick.toml", "--gamma", 0.8, "--json")
    evaluation = json.loads(result.stdout)
    assert (evaluation["verdict"], evaluation["lift"]["value"]) == ("unclear", None)
    assert "--holdout is 0" in result.stdout
    stored = tomllib.loads((tmp_path / "run/config.toml").read_text())
    assert (stored["gamma"], stored["learner"]["updates"]) == (0.8, 250)
    start, *_, stop = read_metrics(tmp_path / "run")
    assert start["device"]
    assert "250 updates" in stop["reason"]

    command("train", "log.csv", "--config", "run/config.toml", "--out", "again")
    assert load(tmp_path / "again").model == load(tmp_path / "run").model
    assert command("predict", "again", "log.csv").stdout.splitlines()[:4:3] == [
        "action,probability",
        "q,1.0",
    ]


def test_a_folder_that_holds_a_run_is_kept_unless_told(log, tmp_path):
    first = train(log, tmp_path / "run", learner=QUICK, holdout=0)
    (tmp_path / "run/notes.txt").write_text("mine")
    with pytest.raises(InputError, match=r"--resume.*--overwrite"):
        train(log, tmp_path / "run", learner=QUICK)
    with pytest.raises(InputError, match="seed = 0, not 1"):
        train(log, tmp_path / "run", seed=1, resume=True)
    with pytest.raises(InputError, match="rows = 40, not 39"):
        train(read_log(ROWS[1:], action="a", reward="r"), tmp_path / "run", resume=True)
    assert train(log, tmp_path / "run", resume=True).policy.id == first.policy.id

    second = train(log, tmp_path / "run", learner=QUICK, holdout=0, seed=1, overwrite=True)
    assert load(tmp_path / "run").id == second.policy.id != first.policy.id
    assert (tmp_path / "run/notes.txt").read_text() == "mine"


def test_a_folder_in_use_is_refused(log, tmp_path):
    with (
        claim(tmp_path / "run", {"settings": {}}, False, False),
        pytest.raises(InputError, match="in use"),
    ):
        train(log, tmp_path / "run", learner=QUICK, overwrite=True)


@pytest.mark.parametrize(
    ("toml", "flags", "message"),
    [
        ('[learner]\nname = "dqn"\nhiden = [8]', [], 'Did you mean "hidden"'),
        ('[learner]\nname = "dqn"\nbatch_size = 0', [], "[learner] batch_size = 0"),
        ('[colums]\naction = "a"', [], 'Did you mean "columns"'),
        ('[sampler]\nname = "best"', [], "[sampler] name"),
        ("learner = 3", [], "learner"),
        ("gamma = ", [], "bad.toml is not valid TOML"),
        ("", ["--learner", "dq"], 'Did you mean "dqn"'),
        ("", ["--learner", "sac"], "--continuous"),
        ("", ["--gamma", 1.5], "gamma = 1.5"),
        ("", ["--gamma", 1, "--episode", "x", "--truncated", "all"], "no episode ends"),
        ("", ["--truncated", "all"], "nothing to learn from"),
        ("", ["--out", "log.csv"], "is a file"),
        ("", ["--out", "log.csv/run"], "log.csv/run"),
        ("", ["--cluster", "nonsense://"], "--cluster"),
    ],
)
def test_bad_input_gets_a_message_and_leaves_no_run(command, tmp_path, toml, flags, message):
    (tmp_path / "bad.toml").write_text(toml)
    assert message in command("train", *FLAGS, "--config", "bad.toml", *flags, status=2).stderr
    assert not (tmp_path / "run").exists()
