"""Writing the journal. Requests that arrive together share a commit, and wait for it."""

import asyncio
import sqlite3
import time
from collections.abc import Callable
from contextlib import closing, suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from nextbest.errors import InputError
from nextbest.journal.format import FORMAT_VERSION, PATIENCE, open_to_write, opened_to_read
from nextbest.journal.sqlite import RETRY_SECONDS, LockedError, is_locked
from nextbest.policies.policy import Decision, Policy
from nextbest.progress import note
from nextbest.serving.decisions import Entry, number_of, store_decision, store_policy, stored_answer
from nextbest.serving.messages import Outcome, Question, RefusalError
from nextbest.serving.pin import Pin, recover
from nextbest.serving.rewards import store_reward

WATCH_SECONDS = 0.1  # between looks at whether the journal is still in its place
WAL_BYTES = 16_000_000  # what SQLite's log file shrinks back to, after a reader made it grow

T = TypeVar("T")


class Job(NamedTuple):
    write: Callable[[sqlite3.Connection], Any]
    answer: asyncio.Future[Any]
    since: float


class Writer:
    """Commits on the event loop itself, so the requests that queue meanwhile are the next group.

    A thread would overlap the two, but would fight for the interpreter's lock at every row.
    """

    def __init__(self, path: Path) -> None:
        self.path = path.resolve()  # a link that is repointed later does not move the journal
        self.fault: str | None = None  # why the last commit failed
        self.notice: str | None = None  # what last befell the file
        self._earlier: list[Path] = []  # journals that were moved away, and still get rewards
        self._pin: Pin | None = None
        self._jobs: list[Job] = []
        self._described: set[str] = set()
        self._number = 0
        self._open()

    def _open(self) -> None:
        recover(self.path)
        self._sql = open_to_write(self.path)
        self._sql.wait_at_most(0)  # `_commit` waits without blocking the loop
        self._sql.execute(f"PRAGMA journal_size_limit = {WAL_BYTES}")
        self._pin = Pin(self.path)
        self._described.clear()

    def close(self) -> None:
        if pin := self._pin:
            if not pin.in_place:
                self._checkpoint()
            self._let_go(pin)

    @property
    def whereabouts(self) -> Path:
        """Where decisions go now: `path`, unless its folder was moved and none took its place."""
        return (self._pin and self._pin.whereabouts) or self.path

    async def watch(self) -> None:
        """An idle service too makes a moved journal whole, and tells of a deleted one."""
        while True:
            await asyncio.sleep(WATCH_SECONDS)
            if self._pin and self._pin.in_place:
                self._pin.hold()  # another service on this journal lets go of it when it stops
            else:
                await self.recover()

    def read(self, query: Callable[[sqlite3.Connection], T]) -> T:
        """What is committed, by any worker. A reader waits for no lock."""
        try:
            return query(self._sql)
        except sqlite3.Error as error:
            raise RefusalError(503, f"The journal cannot be read ({error}). Try again.") from None

    def queued(self, write: Callable[[sqlite3.Connection], T]) -> asyncio.Future[T]:
        """Run this in the next transaction. If it refuses, it must do so before it writes."""
        loop = asyncio.get_running_loop()
        if not self._jobs:
            loop.call_soon(self._commit)
        self._jobs.append(Job(write, loop.create_future(), time.monotonic()))
        return self._jobs[-1].answer

    def answered(self, question: Question) -> dict[str, Any] | None:
        """The stored answer, if the request repeats one with the caller's own id."""
        if question.id is None:
            return None
        if found := self.read(lambda sql: stored_answer(sql, question)):
            return found
        for path in filter(Path.exists, reversed(self._earlier)):
            with opened_to_read(path) as earlier:
                if found := stored_answer(earlier, question):
                    return found
        return None

    def store(self, entry: Entry) -> dict[str, Any]:
        """Add a decision, from inside a queued job. Gives the answer."""
        if entry.policy.id not in self._described:
            store_policy(self._sql, entry.policy)
            self._described.add(entry.policy.id)
        self._number += 1
        return store_decision(self._sql, self._number, entry)

    def add_decision(
        self, policy: Policy, question: Question, decision: Decision
    ) -> asyncio.Future[str]:
        """Store a decision that is made already. Gives its id."""
        offered = policy.offered(question.features, question.available, question.candidates)
        entry = Entry(policy, question, decision, *offered)
        return self.queued(lambda _: str(self.store(entry)["id"]))

    def add_reward(self, outcome: Outcome) -> asyncio.Future[bool]:
        """Gives whether the same reward was there already."""
        return self.queued(partial(self._store_reward, outcome))

    async def recover(self) -> None:
        """Try a small write: a service that is taken out of use for a fault gets no other."""
        with suppress(RefusalError):
            await self.queued(lambda sql: sql.execute(f"PRAGMA user_version = {FORMAT_VERSION}"))

    def _store_reward(self, outcome: Outcome, sql: sqlite3.Connection) -> bool:
        name = str(outcome.id)
        if number := number_of(sql, name):
            return store_reward(sql, number, outcome)
        for path in filter(Path.exists, reversed(self._earlier)):
            with closing(open_to_write(path)) as earlier, earlier.transaction():
                if number := number_of(earlier, name):
                    return store_reward(earlier, number, outcome)
        unknown = f'"id" is {outcome.id!r:.80}, which names no decision in this journal.'
        if isinstance(outcome.id, int) and not sql.execute("SELECT 1 FROM own_ids").fetchone():
            raise RefusalError(422, f"{unknown} The ids that /decide makes are text.")
        if sql.execute("SELECT 1 FROM archives").fetchone():
            unknown += " Archived decisions take no more rewards."
        raise RefusalError(404, unknown)

    def _commit(self) -> None:
        jobs, self._jobs = self._jobs, []
        try:
            results = self._transaction(jobs)
        except (sqlite3.Error, OSError, InputError) as error:
            self._described.clear()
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

    def _transaction(self, jobs: list[Job]) -> list[Any]:
        if not (self._pin and self._pin.in_place):
            self._start_again()
        with self._sql.transaction():
            self._number = self._sql.execute("SELECT max(number) FROM decisions").fetchone()[0] or 0
            return [_attempt(job.write, self._sql) for job in jobs]

    def _start_again(self) -> None:
        """Make whole the file that left, and start a new one in its place."""
        pin = self._pin
        if not self.path.parent.is_dir():
            if pin is None or pin.deleted:
                raise InputError("its folder was deleted")
            self._tell(f"{self.path.parent} was moved, and the journal with it")
            return
        if pin:
            if not self._checkpoint():  # another connection holds it up, so it stays in use
                self._tell(f"{self.path} was {'deleted' if pin.deleted else 'moved'}")
                return
            if moved_to := pin.whereabouts:
                self._earlier.append(moved_to)
            self._let_go(pin)
        self._open()
        note(f"Decisions now go to a new file at {self.path}.")

    def _checkpoint(self) -> bool:
        """Move every commit from SQLite's side file into the journal itself."""
        with suppress(LockedError):
            return self._sql.checkpoint()
        return False

    def _let_go(self, pin: Pin) -> None:
        self._sql.close()
        self._pin = None
        if befell := pin.release():
            self._tell(f"{self.path} {befell}")

    def _tell(self, notice: str) -> None:
        if notice != self.notice:
            note(f"warning: {notice}.")
        self.notice = notice

    def _report(self, fault: str | None) -> None:
        if fault and fault != self.fault:
            note(f"warning: {self.path} cannot be written ({fault}), so requests get 503.")
        elif self.fault and not fault:
            note(f"{self.path} can be written again.")
        self.fault = fault


def _attempt(write: Callable[[sqlite3.Connection], Any], sql: sqlite3.Connection) -> Any:
    """A fault of one request is its own answer. A fault of the journal fails the whole group."""
    try:
        return write(sql)
    except sqlite3.Error:
        raise
    except Exception as error:
        return error
