"""Parallel work, at two levels. No result depends on how many cores or workers there are.

Within a process, `side_by_side` shares tasks among whatever cores are idle. Work that a cluster may
take goes through an Executor, which is this process by default, or a Dask cluster.
"""

import functools
import math
import os
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError, Executor, Future
from contextlib import contextmanager, nullcontext, suppress
from contextvars import copy_context
from importlib.util import find_spec
from operator import call
from pathlib import Path
from threading import Lock, Semaphore, Thread
from typing import Any, TypeVar

from nextbest.plugins import missing_extra
from nextbest.progress import in_background

T = TypeVar("T")
R = TypeVar("R")


def cores() -> int:
    """Those that this process may run on, or fewer where a container has a CPU quota."""
    found = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(found or 1, cpu_quota() or sys.maxsize)


def cpu_quota(cgroup: Path = Path("/sys/fs/cgroup")) -> int | None:
    """In whole cores. Version 2 of Linux's control groups has one file, and version 1 has two."""
    for names in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        with suppress(OSError, ValueError):  # absent, or "max"
            quota, period = map(int, " ".join((cgroup / n).read_text() for n in names).split())
            return math.ceil(quota / period) if quota > 0 else None
    return None


def allowed() -> int:
    """The cores, or fewer if OpenMP's variable asks for that, as other libraries take it."""
    asked = os.environ.get("OMP_NUM_THREADS", "")
    return min(cores(), int(asked) or 1) if asked.isdecimal() else cores()


_blas_lock, _blas_limits = Lock(), list[Any]()


@contextmanager
def one_blas_thread() -> Iterator[None]:
    """NumPy's own threads would fight `side_by_side` for the cores. A user's own number stands.

    The limit is the whole process's, so the last of several callers to leave lifts it.
    """
    from threadpoolctl import threadpool_limits  # which serving and --help do without

    with _blas_lock:
        asked = "OPENBLAS_NUM_THREADS" in os.environ
        _blas_limits.append(None if asked or _blas_limits else threadpool_limits(1, "blas"))
    try:
        yield
    finally:
        with _blas_lock:
            if limit := _blas_limits.pop():
                limit.restore_original_limits()


_idle = Semaphore(allowed() - 1)


def side_by_side(task: Callable[[T], R], items: Iterable[T]) -> list[R]:
    """Each item's result. The caller takes the first, and a thread on each idle core helps.

    Calls may nest, and never run more threads than cores. After a failure or Ctrl-C, helpers stop
    when they next report progress.
    """
    waiting = deque(enumerate(items))
    borrowed = [core for core in range(1, len(waiting)) if _idle.acquire(blocking=False)]
    if not borrowed:
        return [task(item) for _, item in waiting]
    results: dict[int, R] = {}
    failures: list[BaseException] = []

    def work(own: tuple[int, T] | None) -> None:
        try:
            while own and not failures:
                results[own[0]] = task(own[1])
                own = _taken(waiting)
        except BaseException as error:
            failures.append(error)
        # Whoever runs out first frees a core, so that the slower ones can borrow it.
        if _taken(loans):
            _idle.release()

    def check() -> None:
        if failures:
            raise CancelledError

    def assist(own: tuple[int, T]) -> None:
        in_background(check)
        work(own)

    loans, first = deque(borrowed), waiting.popleft()
    helpers = [Thread(target=copy_context().run, args=(assist, waiting.popleft())) for _ in loans]
    try:
        for helper in helpers:
            helper.start()
        work(first)
        for helper in helpers:
            helper.join()
    except BaseException as error:
        failures.append(error)
        raise
    if failures:
        raise failures[0]
    return [results[place] for place in sorted(results)]


def both(first: Callable[[], T], second: Callable[[], R]) -> tuple[T, R]:
    """As `side_by_side`, for two tasks of different kinds."""
    tasks: list[Callable[[], Any]] = [first, second]
    one, other = side_by_side(call, tasks)
    return one, other


class cached_property(functools.cached_property[R]):  # noqa: N801
    """Python 3.11's has one lock for all instances, so threads would wait for each other's."""

    def __init__(self, func: Callable[[Any], R]) -> None:
        super().__init__(func)
        self.lock = nullcontext()


def _taken(queue: deque[T]) -> T | None:
    try:
        return queue.popleft()
    except IndexError:
        return None


class Inline(Executor):
    """Runs each task at once, in the caller's thread."""

    width = 1

    def submit(self, fn: Callable[..., R], /, *args: Any, **kwargs: Any) -> Future[R]:
        future: Future[R] = Future()
        try:
            future.set_result(fn(*args, **kwargs))
        except Exception as error:
            future.set_exception(error)
        return future


INLINE = Inline()


def stream(
    executor: Executor, task: Callable[[T], R], items: Iterable[T], width: int | None = None
) -> Iterator[R]:
    """Like `executor.map`, but with only `width` items in memory at a time."""
    pending: deque[Future[R]] = deque()
    try:
        for item in items:
            pending.append(executor.submit(task, item))
            if len(pending) >= (width or getattr(executor, "width", 2)):
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        for future in pending:
            future.cancel()


@contextmanager
def connect(cluster: str | None) -> Iterator[Executor]:
    """The executor of the Dask scheduler at this address, or the local one."""
    if cluster is None:
        yield INLINE
        return
    if not find_spec("distributed"):
        raise missing_extra("dask", "--cluster")
    from nextbest.cluster import dask_executor

    with dask_executor(cluster) as executor:
        yield executor
