"""A real Dask scheduler and its workers, on loopback, give the run that one machine gives."""

import json
import os
import signal
import socket
import subprocess
import sys
import threading
from contextlib import contextmanager, suppress
from functools import partial

import pytest

from nextbest import InputError, read_log, train
from nextbest.parallel import connect
from nextbest.worlds import lending

distributed = pytest.importorskip("distributed")


@contextmanager
def started(folder, workers, **workers_environment):
    card = folder / "scheduler.json"
    shared = ["--host", "127.0.0.1", "--scheduler-file", card, "--no-dashboard"]
    shared += ["--dashboard-address", "127.0.0.1:0"]

    def start(*role, **environment):
        words = [sys.executable, "-m", "dask", *role, *shared]
        return subprocess.Popen(words, stderr=subprocess.DEVNULL, env=os.environ | environment)

    worker = partial(start, "worker", "--nthreads", "1", "--no-nanny", **workers_environment)
    processes = [start("scheduler", "--port", "0"), *(worker() for _ in range(workers))]
    try:
        with distributed.Client(scheduler_file=str(card), timeout=120, set_as_default=False) as own:
            own.wait_for_workers(workers, timeout=120)
        yield json.loads(card.read_text())["address"]
    finally:
        for process in processes:
            process.kill()
            process.wait()


def test_runs_are_the_same_though_a_worker_dies(tmp_path, monkeypatch):
    log, victim = read_log(lending.simulate(1200), **lending.COLUMNS), tmp_path / "victim"
    submit, sent = distributed.cfexecutor.ClientExecutor.submit, []

    def run_or_die(task, item):
        with suppress(FileExistsError):
            victim.touch(exist_ok=False)
            os.kill(os.getpid(), signal.SIGKILL)
        return task(item)

    def fragile(executor, task, item):
        sent.append(task)
        return submit(executor, partial(run_or_die, task), item)

    monkeypatch.setattr(distributed.cfexecutor.ClientExecutor, "submit", fragile)
    with started(tmp_path, 2) as address:
        for learner in ("auto", "lspi"):
            sent.clear()
            local = train(log, tmp_path / f"local-{learner}", learner=learner)
            remote = train(log, tmp_path / f"remote-{learner}", learner=learner, cluster=address)
            assert sent
            assert remote.policy.model == local.policy.model
            assert remote.evaluation.lift.value == pytest.approx(local.evaluation.lift.value)
    assert victim.exists()


def test_the_loss_of_the_only_worker_ends_the_wait(tmp_path, monkeypatch):
    monkeypatch.setattr("nextbest.cluster.WORKERLESS_SECONDS", 1)
    with (
        started(tmp_path, 1) as address,
        pytest.raises(InputError, match=r"no worker for 1 seconds.*--resume"),
        connect(address) as executor,
    ):
        executor.submit(os._exit, 1).result()


def test_a_worker_without_nextbest_is_named(tmp_path):
    (tmp_path / "nextbest.py").write_text("raise ImportError")
    with (
        started(tmp_path, 1, PYTHONPATH=str(tmp_path)) as address,
        pytest.raises(InputError, match="cannot import nextbest"),
        connect(address),
    ):
        pass


def test_a_scheduler_that_does_not_answer_is_named(monkeypatch):
    monkeypatch.setattr("nextbest.cluster.CONNECT_SECONDS", 0.3)
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{silent.getsockname()[1]}"
        with pytest.raises(InputError, match="no Dask scheduler answered"), connect(address):
            pass


def test_a_client_that_its_scheduler_closed_is_watched_no_more(monkeypatch):
    """Dask closes a client, and drops its scheduler, when that shuts down."""
    monkeypatch.setattr("nextbest.cluster.WORKERLESS_SECONDS", 0.1)
    monkeypatch.setattr("threading.excepthook", (raised := []).append)
    local = {"processes": False, "n_workers": 0, "dashboard_address": "127.0.0.1:0"}
    with distributed.LocalCluster(host="127.0.0.1", protocol="tcp", **local) as cluster:
        client = distributed.Client(cluster, set_as_default=False)
        client.close()
    from nextbest.cluster import _watched  # only where Dask is installed

    before = set(threading.enumerate())
    with _watched(client):
        for watcher in set(threading.enumerate()) - before:
            watcher.join(10)
    assert not raised
