"""Chunks run on threads, since SciPy's and NumPy's kernels release the interpreter's lock."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

from nextbest.errors import InputError, TrainingError
from nextbest.learners.lspi.checks import whole
from nextbest.parallel import INLINE, stream
from nextbest.threads import cores

R = TypeVar("R")


@dataclass(frozen=True)
class Workers:
    executor: Executor
    count: int

    def map(self, task: Callable[[Any], R], chunks: Iterable[Any]) -> Iterator[R]:
        """Results in order, so that their sum does not depend on who finished first."""
        spare = self.executor is not INLINE  # queued, so that no worker waits for the sum
        done = 0
        try:
            for result in stream(self.executor, task, chunks, self.count + spare):
                done += 1
                yield result
        except InputError:
            raise
        except Exception as error:
            raise TrainingError(
                f"A worker failed on chunk {done + 1} of the samples: {error!r}. Nothing was "
                "fitted. Check the basis on a few states; if memory ran out, use fewer workers."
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
