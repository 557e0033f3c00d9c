import csv
import io
import json

from nextbest.data.columns import flag
from nextbest.worlds import lending

FLAGS = [part for role, name in lending.COLUMNS.items() for part in (flag(role), name)]


def test_from_a_csv_to_predictions(command, installed, tmp_path):
    command("simulate", "lending", "--episodes", 1500, "--out", "loans.csv")
    summary = json.loads(command("inspect", "loans.csv", *FLAGS, "--json").stdout)
    assert summary["episodes"] == summary["terminal"] == 1500

    settings = "--learner", "dqn", "--holdout", 0.3
    trained = command("train", "loans.csv", *FLAGS, *settings, "--out", "run", "--json")
    assert json.loads(trained.stdout) == json.loads((tmp_path / "run/evaluation.json").read_text())
    assert json.loads(trained.stdout)["episodes"] == 450

    printed = installed("predict", "run", "loans.csv", "--keep", "open_funders").stdout
    answers = list(csv.DictReader(io.StringIO(printed)))
    assert len(answers) == summary["rows"]
    assert all(answer["action"] in answer["open_funders"].split("|") for answer in answers)
