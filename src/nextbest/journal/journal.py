"""The journal: every decision and its outcome, in one SQLite file that several processes share."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from itertools import takewhile
from pathlib import Path
from typing import Any, TypeVar

from pydantic_core import from_json

from nextbest.errors import InputError
from nextbest.journal.caps import Caps
from nextbest.journal.decisions import number_of, store_decision, store_policy, stored_answer
from nextbest.journal.format import FORMAT_VERSION, PATIENCE, open_to_write, opened_to_read
from nextbest.journal.pin import Pin, recover
from nextbest.journal.records import Answer, Entry, Outcome, Question, Receipt, UnknownIdError
from nextbest.journal.rewards import store_reward
from nextbest.journal.rows import last_number
from nextbest.journal.sqlite import LockedError
from nextbest.progress import note

WAL_BYTES = 16_000_000  # what SQLite's log file shrinks back to, after a reader made it grow

Record = TypeVar("Record")
Result = TypeVar("Result")


class Journal:
    """Stores batches of decisions and of outcomes, each whole or not at all.

    Retries, revisions and caps are settled inside the transaction, so they hold across processes.
    A record that cannot be taken raises `InputError`, and a fault of the file `sqlite3.Error`.
    Reading needs no `Journal`, which would migrate and pin the file: see `table.open_journals`.

    path: the file. It is created, or migrated to the current format, if need be.
    caps: hard caps on how often actions are served.
    patience: the seconds to wait for another writer's lock.
    """

    def __init__(self, path: Path, caps: Caps | None = None, patience: float = PATIENCE) -> None:
        self.path = path.resolve()  # a link that is repointed later does not move the journal
        self.notice: str | None = None  # the last warning that the file was moved or deleted
        self._caps, self._patience = caps or Caps(), patience
        self._moved: list[Path] = []  # earlier files at this path, which still take late rewards
        self._pin: Pin | None = None
        self._stored_policies: set[str] = set()
        self._writing = False
        self._last_number = 0
        self._open()

    def add_decisions(self, entries: Iterable[Entry]) -> list[Receipt]:
        """Store decisions in order. A repeated request gets its first answer, and adds nothing."""
        return self._add_all(self._add_decision, entries)

    def add_outcomes(self, outcomes: Iterable[Outcome]) -> list[bool]:
        """Store or revise rewards, and say of each whether it was a duplicate."""
        return self._add_all(self._add_outcome, outcomes)

    @contextmanager
    def transaction(self) -> Iterator[None]:
        """Commit all the batches that the block adds at once, or none if the block raises.

        A record is refused before any of it is written, so the block may catch the refusal of a
        batch of one and go on.
        """
        if not (self._pin and self._pin.in_place):
            self._reopen()
        counts = dict(self._caps.counts)
        try:
            with self._sql.transaction():
                self._writing, self._last_number = True, last_number(self._sql)
                yield
        except BaseException:
            self._stored_policies.clear()
            self._caps.counts = counts
            raise
        finally:
            self._writing = False

    def answer_to(self, question: Question) -> Answer | None:
        """The stored answer, if the question repeats one with the caller's own id."""
        if question.id is None:
            return None
        if answer := stored_answer(self._sql, question):
            return answer
        for path in filter(Path.exists, reversed(self._moved)):
            with opened_to_read(path) as moved:
                if answer := stored_answer(moved, question):
                    return answer
        return None

    def history(self, episode: str, steps: int) -> list[dict[str, Any]]:
        """An episode's last actions and rewards, oldest first. Call `index_episodes` before."""
        latest = self._sql.execute(
            "SELECT action, reward, terminal FROM decisions LEFT JOIN rewards USING (number) "
            "WHERE episode = ? ORDER BY number DESC LIMIT ?",
            (episode, steps),
        ).fetchall()
        # An id that is used again after an ending starts a new episode.
        rows = reversed(list(takewhile(lambda row: not row[2], latest)))
        return [{"action": from_json(action), "reward": reward} for action, reward, _ in rows]

    @property
    def has_episode_index(self) -> bool:
        query = "SELECT 1 FROM sqlite_master WHERE name = 'by_episode'"
        return bool(self._sql.execute(query).fetchone())

    def index_episodes(self) -> None:
        """Make `history` fast, inside a transaction. Only policies with history need the index."""
        self._sql.execute(
            "CREATE INDEX IF NOT EXISTS by_episode ON decisions (episode) WHERE episode IS NOT NULL"
        )

    def touch(self) -> None:
        """Make a write that changes nothing, inside a transaction, to test that commits work."""
        self._sql.execute(f"PRAGMA user_version = {FORMAT_VERSION}")

    @property
    def location(self) -> Path:
        """Where decisions go now: `path`, unless its folder was moved and none took its place."""
        return (self._pin and self._pin.location) or self.path

    def keep_pinned(self) -> bool:
        """Renew the pin, which another process removes when it stops. False if the file moved."""
        if not (self._pin and self._pin.in_place):
            return False
        self._pin.hold()
        return True

    def close(self) -> None:
        if pin := self._pin:
            if not pin.in_place:
                self._checkpoint()
            self._release(pin)

    def _add_all(self, add: Callable[[Record], Result], batch: Iterable[Record]) -> list[Result]:
        if self._writing:
            return [add(record) for record in batch]
        with self.transaction():
            return [add(record) for record in batch]

    def _add_decision(self, entry: Entry) -> Receipt:
        if answer := self.answer_to(entry.question):
            return Receipt(answer, True)
        caps = self._caps
        if not caps.each:
            return Receipt(self._store(entry, False), False)
        # Decide again even if the action is still open, since its probability has changed.
        if still_open := caps.narrowed(self._sql, entry.chooser):
            entry = entry.chooser.decide(still_open)
        answer = self._store(entry, bool(caps.full))
        caps.count(self._sql, entry.chooser.actions)
        return Receipt(answer, False)

    def _store(self, entry: Entry, capped: bool) -> Answer:
        if entry.policy.id not in self._stored_policies:
            store_policy(self._sql, entry.policy)
            self._stored_policies.add(entry.policy.id)
        self._last_number += 1
        return store_decision(self._sql, self._last_number, entry, capped)

    def _add_outcome(self, outcome: Outcome) -> bool:
        outcome.check()
        sql, name = self._sql, str(outcome.id)
        if number := number_of(sql, name):
            return store_reward(sql, number, outcome)
        for path in filter(Path.exists, reversed(self._moved)):
            with closing(open_to_write(path)) as moved, moved.transaction():
                if number := number_of(moved, name):
                    return store_reward(moved, number, outcome)
        unknown = f'"id" is {outcome.id!r:.80}, which names no decision in this journal.'
        if isinstance(outcome.id, int) and not sql.execute("SELECT 1 FROM own_ids").fetchone():
            raise InputError(f"{unknown} The ids that /decide makes are text.")
        if sql.execute("SELECT 1 FROM archives").fetchone():
            unknown += " Archived decisions take no more rewards."
        raise UnknownIdError(unknown)

    def _open(self) -> None:
        recover(self.path)
        self._sql = open_to_write(self.path)
        self._sql.wait_at_most(self._patience)
        self._sql.execute(f"PRAGMA journal_size_limit = {WAL_BYTES}")
        self._pin = Pin(self.path)
        self._stored_policies.clear()

    def _reopen(self) -> None:
        """Complete the file that was moved or deleted, and start a new one in its place."""
        pin = self._pin
        if not self.path.parent.is_dir():
            if pin is None or pin.deleted:
                raise InputError("its folder was deleted")
            self._warn(f"{self.path.parent} was moved, and the journal with it")
            return
        if pin:
            if not self._checkpoint():  # another connection prevents it, so the file stays in use
                self._warn(f"{self.path} was {'deleted' if pin.deleted else 'moved'}")
                return
            if moved_to := pin.location:
                self._moved.append(moved_to)
            self._release(pin)
        self._open()
        note(f"Decisions now go to a new file at {self.path}.")

    def _checkpoint(self) -> bool:
        """Move every commit from SQLite's side file into the journal itself."""
        with suppress(LockedError):
            return self._sql.checkpoint()
        return False

    def _release(self, pin: Pin) -> None:
        self._sql.close()
        self._pin = None
        if fate := pin.release():
            self._warn(f"{self.path} {fate}")

    def _warn(self, notice: str) -> None:
        if notice != self.notice:
            note(f"warning: {notice}.")
        self.notice = notice
