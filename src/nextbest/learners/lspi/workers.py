"""Chunks run on threads, since SciPy's and NumPy's kernels release the interpreter's lock."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

from nextbest.errors import InputError, TrainingError
from nextbest.learners.lspi.checks import whole
from nextbest.parallel import INLINE

R = TypeVar("R")


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@dataclass(frozen=True)
class Workers:
    executor: Executor
    count: int

    def map(self, task: Callable[[Any], R], chunks: Iterable[Any]) -> Iterator[R]:
        """Results in order, so that their sum does not depend on who finished first."""
        pending: deque[tuple[int, Future[R]]] = deque()
        spare = self.executor is not INLINE  # queued, so that no worker waits for the sum
        try:
            for number, chunk in enumerate(chunks, start=1):
                with _reporting(number):
                    pending.append((number, self.executor.submit(task, chunk)))
                if len(pending) >= self.count + spare:
                    yield _result(*pending.popleft())
            while pending:
                yield _result(*pending.popleft())
        finally:
            for _, future in pending:
                future.cancel()


def _result(number: int, future: Future[R]) -> R:
    with _reporting(number):
        return future.result()


@contextmanager
def _reporting(number: int) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        raise TrainingError(
            f"A worker failed on chunk {number} of the samples: {error!r}. Nothing was fitted. "
            "Check the basis on a few states; if memory ran out, use fewer workers."
        ) from error


@contextmanager
def worker_pool(
    executor: Executor | None, workers: int | None, tasks: int | None = None
) -> Iterator[Workers]:
    """A caller's executor is left open. Our own threads have ended when the block does."""
    if workers is None:
        workers = getattr(executor, "width", None) or cores()
    workers = whole("workers", workers)
    if executor is not None or 1 in (workers, tasks):
        yield Workers(executor or INLINE, workers)
        return
    pool = ThreadPoolExecutor(workers, thread_name_prefix="lstdq")
    try:
        yield Workers(pool, workers)
    finally:
        pool.shutdown(cancel_futures=True)
