"""Parallel work goes through an Executor: this process by default, or a Dask cluster."""

import math
import os
import sys
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError, Executor, Future
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

from nextbest.errors import InputError

T = TypeVar("T")
R = TypeVar("R")

CONNECT_SECONDS = 5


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
    try:
        from distributed import Client, KilledWorker
        from distributed.comm.core import CommClosedError
    except ImportError:
        raise InputError(
            '--cluster needs Dask. Install it with: pip install "dask[distributed]"'
        ) from None
    open_client: Any = Client
    try:
        client = open_client(cluster, timeout=CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise InputError(
            f"--cluster {cluster}: no Dask scheduler answered ({error}). "
            "Start one with `dask scheduler`, or leave out --cluster."
        ) from None
    with client:
        try:
            client.wait_for_workers(1, timeout=CONNECT_SECONDS)
        except TimeoutError:
            raise InputError(
                f"--cluster {cluster}: the scheduler has no workers. "
                f"Start one with `dask worker {cluster}`."
            ) from None
        executor = client.get_executor(pure=False)
        executor.width = 1 + sum(client.nthreads().values())
        try:
            with warnings.catch_warnings():
                # Tasks carry their rows, so that workers need no shared disk and can be lost.
                warnings.filterwarnings("ignore", "Sending large graph")
                yield executor
        except Exception as error:
            if isinstance(error, KilledWorker):
                cause = "a task killed several workers. Give them more memory"
            elif client.status != "running" or isinstance(error, CancelledError | CommClosedError):
                cause = "the scheduler went away. Start it again"
            else:
                raise
            raise InputError(f"--cluster {cluster}: {cause}, and go on with --resume.") from None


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
