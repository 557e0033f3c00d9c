"""Parallel work goes through an Executor: this process by default, or a Dask cluster."""

import math
import os
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, Future
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any, TypeVar

from nextbest.errors import InputError

T = TypeVar("T")
R = TypeVar("R")


class Inline(Executor):
    """Runs each task at once. Polars, LightGBM and XLA already use every core."""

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
        raise InputError('--cluster needs Dask. Install it with: pip install "dask[distributed]"')
    from nextbest.cluster import dask_executor

    with dask_executor(cluster) as executor:
        yield executor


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
