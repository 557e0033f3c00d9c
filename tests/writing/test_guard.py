"""nextbest replaces or removes only what it wrote, and never what it reads."""

import json
import os
import random
import shutil
import sys
from pathlib import Path

import polars as pl
import pytest

import nextbest
from harness.shop import Shop
from nextbest import InputError
from nextbest.cli import main
from tests.writing.conftest import contents

FLAGS = "--action offer --reward paid --propensity 1/3"
TRAIN = f"{FLAGS} --learner single --holdout 0"
FOREIGN = {
    "config.toml": b'gamma = 0.5\n[learner]\nname = "mine"\n',
    "report.html": b"<!doctype html><title>Sales</title>",
    **dict.fromkeys(["policy.onnx", "checkpoints/epoch9.pt", "checkpoints/model.npz"], b"\x08\x07"),
    **dict.fromkeys(["rules.txt", "rules.sql", "policies/travel.md", "list.parquet"], b"mine"),
    "list.csv": b"reward,action,probability\n1,call,0.5\n",
    **dict.fromkeys(
        [
            *(f"{name}.json" for name in ("policy", "history", "evaluation", "learned", "monitor")),
            *("metrics.jsonl", "checkpoints/request.json", "candidate/evaluation.json"),
        ],
        b'{"events": [], "format_version": 1}\n',
    ),
}
WRITERS = [
    f"train log.csv {TRAIN} --out theirs",
    f"train log.csv {TRAIN} --out theirs --overwrite",
    f"train log.csv {TRAIN} --out theirs --resume",
    "online nextbest/Chain4-v0 --learner lspi --steps 50 --out theirs --overwrite",
    "init --actions a,b --out theirs --overwrite",
    "promote good theirs",
    "promote flat theirs --force",
    "rollback theirs",
    "retrain theirs",
    "monitor theirs --report theirs/report.html",
    "monitor theirs",
    f"evaluate log.csv {FLAGS} --uniform --report theirs/report.html",
    "predict good log.csv --out theirs/list.csv",
    "predict good log.csv --out theirs/list.parquet",
    "predict good log.csv --out theirs/metrics.jsonl",
    "simulate chain --episodes 3 --out theirs/list.csv",
]


@pytest.fixture
def attempt(home, tmp_path, monkeypatch, capsys):
    """Runs a command in a copy of `home`, and gives its status and its messages."""
    shutil.copytree(home, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)

    def run(line):
        monkeypatch.setattr(sys, "argv", ["nextbest", *line.split()])
        with pytest.raises(SystemExit) as stop:
            main()
        return stop.value.code, capsys.readouterr().err

    return run


@pytest.mark.parametrize("line", WRITERS)
def test_no_foreign_file_changes(attempt, tmp_path, line):
    draws, theirs = random.Random(line), tmp_path / "theirs"
    for start, count in ((None, len(FOREIGN)), (None, 2), ("flat", 2), ("live", 2)):
        shutil.rmtree(theirs, ignore_errors=True)
        if start:
            shutil.copytree(tmp_path / start, theirs)
        planted = dict(draws.sample(sorted(FOREIGN.items()), count))
        for name, content in planted.items():
            (theirs / name).parent.mkdir(parents=True, exist_ok=True)
            (theirs / name).write_bytes(content)
        before = contents(theirs)
        status, _ = attempt(line)
        after = contents(theirs)
        assert {name: after.get(name) for name in planted} == planted
        assert status == 0 or (status == 2 and after == before)


def test_python_keeps_the_same_rule(home, tmp_path):
    for name in ("policy.json", "q.npz", "q.onnx", "played.csv"):
        (tmp_path / name).write_text("mine")
    line, before = nextbest.Approximator(inputs=1, outputs=1, hidden=[]), contents(tmp_path)
    walk = nextbest.online("nextbest/Chain4-v0", home / "walk", learner="lspi", steps=50).policy
    writers = {
        "policy.json": lambda path: nextbest.load(home / "good").save(path.parent),
        "q.npz": line.save,
        "q.onnx": line.export,
        "played.csv": lambda path: nextbest.rollout(walk, "nextbest/Chain4-v0", log=path),
    }
    for name, write in writers.items():
        with pytest.raises(InputError, match=name):
            write(tmp_path / name)
    assert contents(tmp_path) == before
    for name, write in [*writers.items()] * 2:  # what it wrote itself, it replaces
        write(tmp_path / "new" / name)


@pytest.mark.parametrize(
    "line",
    [
        "evaluate live --run good --report live/journal.sqlite",
        "evaluate live --run good --report live/journal.sqlite-wal",
        "evaluate log.csv --run good --report good/report.html",
        "evaluate log.csv --run good --report log.csv",
        "evaluate log.csv --run good --config mine.toml --report mine.toml",
        "monitor live --report live/policy.json",
        "monitor live --report live/report.html",
        "monitor live --report live/policies/new.html",
        "predict good days --out days/a.csv",
        "predict good days --out days/new.csv",
        "predict good days/*.csv --out days/new.csv",
        "predict good days/a.csv --out days/../days/a.csv",
        "predict good log.csv --out good/metrics.jsonl",
        "predict good log.csv --out live/journal-archive/list.parquet",
        "simulate chain --episodes 3 --out log.csv",
        f"train days {TRAIN} --out days/run",
        f"train log.csv {TRAIN} --config good/config.toml --out good --overwrite",
        f"train log.csv {TRAIN} --against good --out good --overwrite",
        f"train log.csv {TRAIN} --out live/policies/new",
        "retrain live --config live/config.toml",
    ],
)
def test_no_output_lands_on_an_input_or_on_a_runs_files(attempt, tmp_path, line):
    before = contents(tmp_path)
    status, message = attempt(line)
    assert (status, contents(tmp_path)) == (2, before)
    assert "another" in message


def test_an_earlier_output_is_replaced(attempt, tmp_path):
    for line in (
        "predict good log.csv --scores --out list.csv.gz",
        "predict good days --keep age --out list.csv.gz",
        *["predict good days --out list.jsonl", "predict good days --out list.parquet"] * 2,
        *["simulate chain --episodes 3 --out chain.tsv", "monitor live --report live/w.html"] * 2,
    ):
        assert attempt(line)[0] == 0
    assert pl.read_csv(tmp_path / "list.csv.gz").shape == (120, 3)


def test_a_run_leaves_other_files_beside_it(attempt, tmp_path):
    for name in ("checkpoints/epoch9.pt", "rules.sql", "notes.md"):
        (tmp_path / "flat" / name).write_text("mine")
    assert attempt(f"train log.csv {TRAIN} --out flat --overwrite")[0] == 0
    assert attempt("init --actions a,b --out flat --overwrite")[0] == 0
    left = set(contents(tmp_path / "flat")) - {"policy.json", "policy.onnx"}
    assert left == {"checkpoints/epoch9.pt", "rules.sql", "notes.md"}


def test_an_edit_of_the_live_config_stays_and_applies_to_later_policies(attempt, tmp_path):
    config = tmp_path / "live" / "config.toml"
    config.write_text(edited := config.read_text().replace("seed = 0", "seed = 7  # lucky"))
    for line in ("promote flat live --force", "rollback live", "promote flat live --force"):
        assert (attempt(line)[0], config.read_text()) == (0, edited)
    Shop(tmp_path / "live", explore=1, seed=1).week(60)
    assert "worse" in nextbest.retrain("live").reason  # so the forced promotion is undone
    nextbest.retrain("live")
    asked = json.loads((tmp_path / "live/candidate/checkpoints/request.json").read_text())
    assert (asked["settings"]["seed"], asked["settings"]["learner"]["name"]) == (7, "rules")
    assert config.read_text() == edited


@pytest.mark.parametrize("cell", [" =1+1", "\u00a0@SUM(A1)", "\n+x", "\uff1d1+1", "\u200b-1+1"])
def test_a_formula_behind_a_space_stays_text(attempt, tmp_path, cell):
    pl.read_csv("log.csv").head(2).with_columns(note=pl.Series([cell, " -5"])).write_parquet("t.pq")
    attempt("predict good t.pq --keep note --out list.csv")
    assert pl.read_csv("list.csv")["note"].to_list() == ["'" + cell, " -5"]


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs a device that is always full")
@pytest.mark.parametrize("name", ["list.parquet", "list.csv", "list.jsonl"])
def test_a_full_disk_is_a_message_that_names_the_file(attempt, tmp_path, name):
    before = contents(tmp_path)
    (tmp_path / f".{name}.nextbest-{os.getpid()}.part").symlink_to("/dev/full")
    status, message = attempt(f"predict good log.csv --out {name}")
    assert (status, contents(tmp_path)) == (2, before)
    assert f"{name}: No space left" in message


def test_edits_are_told_in_a_folder_from_an_earlier_release(attempt, tmp_path):
    """Which kept no hidden copies."""
    for name, edit in (("config.toml", ("seed = 0", "seed = 7")), ("rules.sql", ("CASE", "case"))):
        run = shutil.copytree(tmp_path / "good", tmp_path / f"old-{name}")
        for copy in run.glob(".*"):
            copy.unlink()
        (run / name).write_text(edited := (run / name).read_text().replace(*edit))
        for line in (
            f"train log.csv {TRAIN} --out {run} --overwrite",
            f"promote flat {run} --force",
        ):
            attempt(line)
            assert (run / name).read_text() == edited
