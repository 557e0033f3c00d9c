"""Parallel work goes through an Executor: this process by default, or a Dask cluster."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, Future
from contextlib import contextmanager
from importlib.util import find_spec
from typing import Any, TypeVar

from nextbest.plugins import missing_extra

T = TypeVar("T")
R = TypeVar("R")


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
