"""Group commit: requests that arrive together share one transaction, and wait for it."""

import asyncio
import sqlite3
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple, TypeVar

from nextbest.errors import InputError
from nextbest.journal.format import PATIENCE
from nextbest.journal.journal import Journal
from nextbest.journal.sqlite import RETRY_SECONDS, is_locked
from nextbest.progress import note
from nextbest.serving.messages import RefusalError

WATCH_SECONDS = 0.1  # between checks that the journal is still in its place

T = TypeVar("T")


class Job(NamedTuple):
    write: Callable[[], Any]
    answer: asyncio.Future[Any]
    since: float


class GroupCommit:
    """Commits on the event loop itself, so the requests that queue meanwhile are the next group.

    A thread would overlap the two, but would fight for the interpreter's lock at every row. Open
    the journal with no patience: a locked one is retried here, without blocking the loop.
    """

    def __init__(self, journal: Journal) -> None:
        self.journal = journal
        self.fault: str | None = None  # why the last commit failed
        self._jobs: list[Job] = []

    def submit(self, write: Callable[[], T]) -> asyncio.Future[T]:
        """Run one request's write in the next transaction. The result comes after the commit."""
        loop = asyncio.get_running_loop()
        if not self._jobs:
            loop.call_soon(self._commit)
        self._jobs.append(Job(write, loop.create_future(), time.monotonic()))
        return self._jobs[-1].answer

    async def probe(self) -> None:
        """Try a commit, to update `fault`. A service that is taken out of use gets no other."""
        with suppress(RefusalError):
            await self.submit(self.journal.touch)

    async def watch(self) -> None:
        """Notice a moved or deleted journal even while no request comes."""
        while True:
            await asyncio.sleep(WATCH_SECONDS)
            if not self.journal.keep_pinned():
                await self.probe()

    def _commit(self) -> None:
        jobs, self._jobs = self._jobs, []
        try:
            with self.journal.transaction():
                results = [_attempt(job.write) for job in jobs]
        except (sqlite3.Error, OSError, InputError) as error:
            if isinstance(error, sqlite3.Error) and is_locked(error):
                overdue = time.monotonic() - PATIENCE
                self._jobs = [job for job in jobs if job.since > overdue]
                jobs = [job for job in jobs if job.since <= overdue]
                if self._jobs:
                    asyncio.get_running_loop().call_later(RETRY_SECONDS, self._commit)
            if jobs:
                self._report(str(error).rstrip("."))
            detail = f"The journal cannot be written ({self.fault}). Nothing was stored; try again."
            results = [RefusalError(503, detail) for _ in jobs]
        else:
            self._report(None)
        for job, result in zip(jobs, results, strict=True):
            if not job.answer.done():
                failed = isinstance(result, Exception)
                (job.answer.set_exception if failed else job.answer.set_result)(result)

    def _report(self, fault: str | None) -> None:
        if fault and fault != self.fault:
            note(f"warning: {self.journal.path} cannot be written ({fault}), so requests get 503.")
        elif self.fault and not fault:
            note(f"{self.journal.path} can be written again.")
        self.fault = fault


def _attempt(write: Callable[[], Any]) -> Any:
    """A fault of one request is its own answer. A fault of the journal fails the whole group."""
    try:
        return write()
    except sqlite3.Error:
        raise
    except Exception as error:
        return error
