"""Writing the journal. Requests that arrive together share a commit, and wait for it."""

import asyncio
import sqlite3
import time
from collections.abc import Callable
from contextlib import closing, suppress
from functools import partial
from pathlib import Path
from secrets import token_hex
from typing import Any, NamedTuple, TypeVar

from pydantic_core import from_json, to_json

from nextbest.errors import InputError, listing
from nextbest.journal.format import FORMAT_VERSION, PATIENCE, Description, is_locked, open_to_write
from nextbest.policies.policy import Decision, Policy
from nextbest.progress import note
from nextbest.serving.messages import Outcome, Question, RefusalError
from nextbest.serving.pin import Pin, recover
from nextbest.tables.spellings import items_of, label_of

RETRY_SECONDS = 0.005
WATCH_SECONDS = 0.1  # between looks at whether the journal is still in its place
WAL_BYTES = 16_000_000  # what SQLite's log file shrinks back to, after a reader made it grow

T = TypeVar("T")


class Job(NamedTuple):
    write: Callable[[], Any]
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
        self._sql.execute("PRAGMA busy_timeout = 0")  # `_commit` waits without blocking the loop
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

    def add_decision(
        self, policy: Policy, question: Question, decision: Decision
    ) -> asyncio.Future[str]:
        """Gives the decision's id."""
        listed, candidates = policy.offered(
            question.features, question.available, question.candidates
        )
        row = (
            time.time(),
            policy.id,
            None if question.episode is None else str(question.episode),
            _json(decision.action),
            decision.probability,
            None if listed is None else _json(items_of(listed)),
            _json(question.features),
            None if candidates is None else _json(candidates),
        )
        return self._queued(partial(self._insert_decision, policy, row))

    def add_reward(self, outcome: Outcome) -> asyncio.Future[bool]:
        """Gives whether the same reward was there already."""
        return self._queued(partial(self._insert_reward, outcome))

    async def recover(self) -> None:
        """Try a small write: a service that is taken out of use for a fault gets no other."""
        with suppress(RefusalError):
            await self._queued(lambda: self._sql.execute(f"PRAGMA user_version = {FORMAT_VERSION}"))

    def _insert_decision(self, policy: Policy, row: tuple[Any, ...]) -> str:
        if policy.id not in self._described:
            description = Description.model_validate(policy.manifest, from_attributes=True)
            stored = policy.id, description.model_dump_json(), policy.manifest.catalogue
            self._sql.execute("INSERT OR IGNORE INTO policies VALUES (?, ?, ?)", stored)
            self._described.add(policy.id)
        self._number += 1
        # The number finds the row without an index. The rest tells it from another journal's.
        name = f"{self._number}-{token_hex(8)}"
        self._sql.execute(
            "INSERT INTO decisions VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?)",
            (self._number, name, *row),
        )
        return name

    def _insert_reward(self, outcome: Outcome) -> bool:
        if found := _decision(self._sql, outcome.id):
            return self._store_reward(self._sql, outcome, found)
        for path in filter(Path.exists, reversed(self._earlier)):
            with closing(open_to_write(path)) as earlier, earlier:
                earlier.execute("BEGIN IMMEDIATE")
                if found := _decision(earlier, outcome.id):
                    return self._store_reward(earlier, outcome, found)
        raise RefusalError(
            404, f'"id" is {outcome.id!r:.80}, which names no decision in this journal.'
        )

    @staticmethod
    def _store_reward(sql: sqlite3.Connection, outcome: Outcome, found: tuple[Any, ...]) -> bool:
        number, action, reward, terminal, clicked = found
        sent = {"reward": outcome.reward, "clicked": _click(outcome, action)}
        if reward is None:
            row = number, time.time(), outcome.reward, outcome.terminal, sent["clicked"]
            sql.execute("INSERT INTO rewards VALUES (?, ?, ?, ?, ?)", row)
            return False
        stored = {"reward": reward, "clicked": clicked}
        if terminal is not None and outcome.terminal is not None:
            sent["terminal"], stored["terminal"] = outcome.terminal, bool(terminal)
        for name in sent:
            if sent[name] != stored[name]:
                raise RefusalError(
                    409,
                    f'"{name}" is {_json(sent[name])}, but {_json(stored[name])} is already stored '
                    "for this decision, and it stays.",
                )
        if terminal is None and outcome.terminal is not None:  # an ending is often learned later
            change = outcome.terminal, number
            sql.execute("UPDATE rewards SET terminal = ? WHERE number = ?", change)
        return True

    def _queued(self, write: Callable[[], T]) -> asyncio.Future[T]:
        loop = asyncio.get_running_loop()
        if not self._jobs:
            loop.call_soon(self._commit)
        self._jobs.append(Job(write, loop.create_future(), time.monotonic()))
        return self._jobs[-1].answer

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
        with self._sql:  # commits, or rolls back
            self._sql.execute("BEGIN IMMEDIATE")
            self._number = self._sql.execute("SELECT max(number) FROM decisions").fetchone()[0] or 0
            return [_attempt(job.write) for job in jobs]

    def _start_again(self) -> None:
        """Make whole the file that left, and start a new one in its place."""
        pin = self._pin
        if not self.path.parent.is_dir():
            if pin is None or pin.deleted:
                raise InputError("its folder was deleted")
            self._tell(f"{self.path.parent} was moved, and the journal with it")
            return
        if pin:
            if not self._checkpoint():  # a reader holds it up, so it stays in use until the next
                self._tell(f"{self.path} was {'deleted' if pin.deleted else 'moved'}")
                return
            if moved_to := pin.whereabouts:
                self._earlier.append(moved_to)
            self._let_go(pin)
        self._open()
        note(f"Decisions now go to a new file at {self.path}.")

    def _checkpoint(self) -> bool:
        """Move every commit from SQLite's side file into the journal itself."""
        return not self._sql.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()[0]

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


def _attempt(write: Callable[[], Any]) -> Any:
    """A fault of one request is its own answer. A fault of the journal fails the whole group."""
    try:
        return write()
    except sqlite3.Error:
        raise
    except Exception as error:
        return error


def _decision(sql: sqlite3.Connection, name: str) -> tuple[Any, ...] | None:
    found: tuple[Any, ...] | None = sql.execute(
        "SELECT number, action, reward, terminal, clicked FROM decisions "
        "LEFT JOIN rewards USING (number) WHERE number = CAST(?1 AS INTEGER) AND id = ?1",
        (name,),
    ).fetchone()
    return found


def _click(outcome: Outcome, action: str) -> str | None:
    if not (clicked := label_of(outcome.clicked)):
        return None
    slate = from_json(action)
    if not isinstance(slate, list):
        raise RefusalError(422, '"clicked" is for slates, but this decision was one action.')
    if clicked not in map(label_of, slate):
        raise RefusalError(422, f'"clicked" is "{clicked[:80]}", but {listing(slate)} were shown.')
    return clicked


def _json(value: Any) -> str:
    return to_json(value, inf_nan_mode="null").decode()
