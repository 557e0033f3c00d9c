"""With tiny parts, a small log takes the path of one that is larger than memory."""

import errno
import gc
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
from contextlib import suppress
from functools import partial

import numpy as np
import polars as pl
import pytest

from nextbest import InputError, evaluate, memory, read_log, train
from nextbest.logs import partition
from nextbest.parallel import connect, stream
from nextbest.training import dataset, feed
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
        monkeypatch.setattr(partition, "MOST_PILES", 3)
        monkeypatch.setattr(memory, "BATCH", 20_000)
        monkeypatch.setattr(memory, "BLOCK", 1)

    return apply


def test_streaming_gives_the_same_answers_and_cleans_up(folder, shrink, tmp_path, monkeypatch):
    whole = read_log(folder, **lending.COLUMNS)
    run = train(whole, tmp_path / "whole", learner=LEARNER, holdout=0)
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
    monkeypatch.setattr("nextbest.training.logged.ROUND", 10)
    streamed = train(cut, tmp_path / "cut", learner=LEARNER, holdout=0)
    gains = [lending.gain(lending.rule_of(each.policy)) for each in (run, streamed)]
    assert gains[1] == pytest.approx(gains[0], abs=0.15)
    del cut
    gc.collect()
    assert not list((tmp_path / "scratch").iterdir())


def test_shards_hold_every_transition_once(folder, shrink):
    shrink()
    log = read_log(folder, **lending.COLUMNS)
    shards = feed.BlockFeed(dataset.prepare(log, 0.9), 1, seed=0)
    turns = (shards.at(turn) for turn in range(len(shards.sizes)))
    steps = np.concatenate([np.asarray(block.done["step"])[:size] for block, size in turns])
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
    assert "--resume" in message
    assert "Converged" in command("train", folder, "--out", "run", "--resume").stderr


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """A real scheduler and two workers, on loopback."""
    pytest.importorskip("distributed")
    card = tmp_path_factory.mktemp("dask") / "scheduler.json"
    shared = ["--host", "127.0.0.1", "--scheduler-file", card, "--no-dashboard"]
    shared += ["--dashboard-address", "127.0.0.1:0"]
    roles = [["scheduler", "--port", "0"], *[["worker", "--nthreads", "1", "--no-nanny"]] * 2]
    processes = [
        subprocess.Popen([sys.executable, "-m", "dask", *role, *shared], stderr=subprocess.DEVNULL)
        for role in roles
    ]
    try:
        from distributed import Client

        with Client(scheduler_file=str(card), timeout=120, set_as_default=False) as client:
            client.wait_for_workers(2, timeout=120)
        yield json.loads(card.read_text())["address"]
    finally:
        for process in processes:
            process.kill()
            process.wait()


def test_a_cluster_gives_the_same_run_though_a_worker_dies(
    folder, shrink, cluster, tmp_path, monkeypatch
):
    shrink()
    log = read_log(folder, **lending.COLUMNS)
    local = train(log, tmp_path / "local", learner=LEARNER)
    victim = tmp_path / "victim"

    def encode_or_die(rows, encode):
        with suppress(FileExistsError):
            victim.touch(exist_ok=False)
            os.kill(os.getpid(), signal.SIGKILL)
        return encode(rows)

    def fragile(executor, task, items):
        return stream(executor, partial(encode_or_die, encode=task), items)

    monkeypatch.setattr(dataset, "stream", fragile)
    remote = train(log, tmp_path / "remote", learner=LEARNER, cluster=cluster)
    assert victim.exists()
    assert remote.policy.model == local.policy.model
    assert remote.evaluation.lift.value == pytest.approx(local.evaluation.lift.value)


def test_a_scheduler_that_does_not_answer_is_named(monkeypatch):
    pytest.importorskip("distributed")
    monkeypatch.setattr("nextbest.parallel.CONNECT_SECONDS", 0.3)
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{silent.getsockname()[1]}"
        with pytest.raises(InputError, match="no Dask scheduler answered"), connect(address):
            pass
