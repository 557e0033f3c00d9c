import threading
from concurrent.futures import CancelledError

import numpy as np
import pytest
from threadpoolctl import threadpool_info, threadpool_limits

from nextbest import parallel, train
from nextbest.models.boosting import BoostedTrees
from nextbest.parallel import side_by_side
from nextbest.progress import advance, listening
from nextbest.worlds import lending

PATIENCE = 30  # seconds, after which a wait that should end at once fails its test


@pytest.fixture
def idle(monkeypatch):
    def with_cores(count):
        monkeypatch.setattr(parallel, "_idle", found := threading.Semaphore(count - 1))
        return found

    return with_cores


@pytest.mark.parametrize("cores", [1, 2, 5])
def test_nested_work_keeps_its_order_and_gives_every_core_back(idle, cores):
    spare = idle(cores)
    found = side_by_side(lambda a: side_by_side(lambda b: 10 * a + b, range(3)), range(4))
    assert found == [[0, 1, 2], [10, 11, 12], [20, 21, 22], [30, 31, 32]]
    assert sum(spare.acquire(blocking=False) for _ in range(9)) == cores - 1


def test_tasks_run_at_once_and_only_the_caller_shows_progress(idle):
    idle(2)
    both, shown = threading.Barrier(2, timeout=PATIENCE), []

    def task(name):
        both.wait()
        advance(name)

    with listening(lambda phase, *_: shown.append(phase)):
        side_by_side(task, ["caller", "helper"])
    assert shown == ["caller"]


def test_an_interrupt_stops_a_helper_at_its_next_report(idle):
    idle(2)
    stopped = []

    def task(helps):
        if not helps:
            raise KeyboardInterrupt
        with pytest.raises(CancelledError):  # noqa: PT012
            for _ in range(100 * PATIENCE):
                advance("working")
                threading.Event().wait(0.01)
        stopped.append(True)

    with pytest.raises(KeyboardInterrupt):
        side_by_side(task, [False, True])
    assert stopped == [True]


def test_the_number_of_cores_changes_neither_policy_nor_verdict(idle, tmp_path):
    def run(cores):
        idle(cores)
        found = train(lending.simulate(500), tmp_path / str(cores), **lending.COLUMNS)
        return found.policy.id, found.evaluation.lift

    assert run(1) == run(4)


def test_trees_that_grow_on_other_threads_print_nothing(idle, capfd):
    idle(3)
    rows = np.random.default_rng(0).normal(size=(200, 2))
    each = [BoostedTrees.start(rows) for _ in range(3)]
    assert all(side_by_side(lambda trees: trees.grow(5 * rows[:, 0], np.ones(200)), each))
    assert capfd.readouterr().out == ""


@pytest.mark.parametrize(("asked", "allowed"), [("1", 1), ("3", 3), ("9", 4), ("", 4), ("2,1", 4)])
def test_openmps_variable_limits_the_threads(monkeypatch, asked, allowed):
    monkeypatch.setattr(parallel, "cores", lambda: 4)
    monkeypatch.setenv("OMP_NUM_THREADS", asked)
    assert parallel.allowed() == allowed


def test_overlapping_calls_give_numpy_its_threads_back(monkeypatch):
    def threads():
        return {pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"}

    monkeypatch.delenv("OPENBLAS_NUM_THREADS", raising=False)
    with threadpool_limits(2, "blas"):
        first, second = parallel.one_blas_thread(), parallel.one_blas_thread()
        first.__enter__()
        second.__enter__()
        first.__exit__(None, None, None)
        assert threads() == {1}
        second.__exit__(None, None, None)
        assert threads() == {2}
