"""With tiny parts, a small log takes the path of one that is larger than memory."""

import errno
import gc
import tempfile

import numpy as np
import polars as pl
import pytest

from nextbest import evaluate, memory, read_log, train
from nextbest.learners import dataset
from nextbest.rl import logged
from nextbest.worlds import lending

LEARNER = {"name": "dqn", "updates": 1000}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Episodes scattered over three files."""
    folder = tmp_path_factory.mktemp("log")
    rows = lending.simulate(2500).sample(fraction=1, shuffle=True, seed=0)
    for number, piece in enumerate(rows.iter_slices(1500)):
        piece.write_parquet(folder / f"{number}.parquet")
    return folder


@pytest.fixture
def shrink(monkeypatch, tmp_path):
    def apply():
        (tmp_path / "scratch").mkdir()
        monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "scratch"))
        monkeypatch.setattr(memory, "PART", 25_000)
        monkeypatch.setattr("nextbest.data.episodes.MOST_PILES", 3)
        monkeypatch.setattr(memory, "BATCH", 20_000)
        monkeypatch.setattr(memory, "BLOCK", 1)

    return apply


def test_streaming_gives_the_same_answers_and_cleans_up(folder, shrink, tmp_path, monkeypatch):
    whole = read_log(folder, **lending.COLUMNS)
    run = train(whole, tmp_path / "whole", learner=LEARNER, holdout=0)
    run.policy.learned = b""  # so that its own log may judge it
    judged, answers = evaluate(whole, run.policy), run.policy.predict(folder)
    shrink()
    cut = read_log(folder, **lending.COLUMNS)
    assert len(cut.parts) > 3
    assert cut.summary() == whole.summary()
    assert cut.split(0.3)[1].size == whole.split(0.3)[1].size
    assert run.policy.predict(folder).equals(answers)
    again = evaluate(cut, run.policy)
    assert again.estimates["ips"].value == pytest.approx(judged.estimates["ips"].value)
    assert again.lift.value == pytest.approx(judged.lift.value)

    # As with real shards, a turn is about one pass.
    monkeypatch.setattr("nextbest.rl.logged.ROUND", 10)
    streamed = train(cut, tmp_path / "cut", learner=LEARNER, holdout=0)
    gains = [lending.gain(lending.rule_of(each.policy)) for each in (run, streamed)]
    assert gains[1] == pytest.approx(gains[0], abs=0.15)
    del cut
    gc.collect()
    assert not list((tmp_path / "scratch").iterdir())


def test_shards_hold_every_transition_once(folder, shrink):
    shrink()
    log = read_log(folder, **lending.COLUMNS)
    shards = logged.BlockFeed(dataset.prepare(log, 0.9), 1, seed=0)
    turns = (shards.at(turn) for turn in range(len(shards.sizes)))
    steps = np.concatenate([np.asarray(block.steps["step"])[:size] for block, size in turns])
    rounds = pl.read_parquet(folder)["round"].to_numpy()
    assert np.bincount(steps).tolist() == np.bincount(rounds - 1).tolist()


def test_a_full_disk_gets_a_message_and_the_run_resumes(folder, shrink, command, monkeypatch):
    def full(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    shrink()
    flags = [folder, "--action", "funder", "--reward", "margin", "--learner", "dqn", "--holdout", 0]
    with monkeypatch.context() as patched:
        patched.setattr(np, "save", full)
        message = command("train", *flags, "--out", "run", status=2).stderr
    assert "No space left" in message
    assert "run the command again" in message
    assert "Converged" in command("train", folder, "--out", "run", "--resume").stderr
