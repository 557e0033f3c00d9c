"""Writing the journal: every decision and its outcome, in one SQLite file that processes share.

A decision is stored once, and found again by its id. What it earned may be stored, replaced or
added to, and a retry never counts twice.
"""

import sqlite3
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from itertools import takewhile
from pathlib import Path
from secrets import token_hex
from typing import Any, NamedTuple, TypeVar

from pydantic_core import from_json

from nextbest.data.spellings import items_of, label_of
from nextbest.errors import InputError, listing
from nextbest.journal.caps import Caps
from nextbest.journal.features import MOST_METRICS
from nextbest.journal.format import FORMAT_VERSION, as_json, open_to_write, opened_to_read
from nextbest.journal.records import (
    MOST_REWARD,
    Answer,
    ConflictError,
    Entry,
    Outcome,
    PolicyRecord,
    Question,
    Receipt,
    UnknownIdError,
)
from nextbest.journal.rows import last_number
from nextbest.journal.sqlite import PATIENCE, LockedError, Pin, recover
from nextbest.progress import note

WAL_BYTES = 16_000_000  # what SQLite's log file shrinks back to, after a reader made it grow

Record = TypeVar("Record")
Result = TypeVar("Result")

FIRST = "first"  # in `revisions`, the mode of a reward that was sent without one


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
            with self.sql.transaction():
                self._writing, self._last_number = True, last_number(self.sql)
                yield
        except BaseException:
            self._stored_policies.clear()
            self._caps.counts = counts
            raise
        finally:
            self._writing = False

    def answer_to(self, question: Question) -> Answer | None:
        """Return the stored answer, if the question repeats one with the caller's own id."""
        if question.id is None:
            return None
        if answer := stored_answer(self.sql, question):
            return answer
        for path in filter(Path.exists, reversed(self._moved)):
            with opened_to_read(path) as moved:
                if answer := stored_answer(moved, question):
                    return answer
        return None

    def history(self, episode: str, steps: int) -> list[dict[str, Any]]:
        """Return an episode's last actions and rewards, oldest first. It needs the index."""
        latest = self.sql.execute(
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
        return bool(self.sql.execute(query).fetchone())

    def index_episodes(self) -> None:
        """Make `history` fast, inside a transaction. Only policies with history need the index."""
        self.sql.execute(
            "CREATE INDEX IF NOT EXISTS by_episode ON decisions (episode) WHERE episode IS NOT NULL"
        )

    def touch(self) -> None:
        """Make a write that changes nothing, inside a transaction, to test that commits work."""
        self.sql.execute(f"PRAGMA user_version = {FORMAT_VERSION}")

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
        if still_open := caps.narrowed(self.sql, entry.chooser):
            entry = entry.chooser.decide(still_open)
        answer = self._store(entry, bool(caps.full))
        caps.count(self.sql, entry.chooser.actions)
        return Receipt(answer, False)

    def _store(self, entry: Entry, capped: bool) -> Answer:
        if entry.policy.id not in self._stored_policies:
            store_policy(self.sql, entry.policy)
            self._stored_policies.add(entry.policy.id)
        self._last_number += 1
        return store_decision(self.sql, self._last_number, entry, capped)

    def _add_outcome(self, outcome: Outcome) -> bool:
        outcome.check()
        sql, name = self.sql, str(outcome.id)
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
        self.sql = open_to_write(self.path)  # this package's other modules store frames through it
        self.sql.wait_at_most(self._patience)
        self.sql.execute(f"PRAGMA journal_size_limit = {WAL_BYTES}")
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
            return self.sql.checkpoint()
        return False

    def _release(self, pin: Pin) -> None:
        self.sql.close()
        self._pin = None
        if fate := pin.release():
            self._warn(f"{self.path} {fate}")

    def _warn(self, notice: str) -> None:
        if notice != self.notice:
            note(f"warning: {notice}.")
        self.notice = notice


def store_policy(sql: sqlite3.Connection, policy: PolicyRecord) -> None:
    row = policy.id, policy.description.model_dump_json(), policy.items
    sql.execute("INSERT OR IGNORE INTO policies VALUES (?, ?, ?)", row)


def store_decision(sql: sqlite3.Connection, number: int, entry: Entry, capped: bool) -> Answer:
    """Insert a decision's rows, and return the answer for its caller.

    `capped` says whether any cap was full, even that of an action that was not available.
    """
    question = entry.question
    # The number finds the row without an index. The random part tells it from another journal's.
    name = f"{number}-{token_hex(8)}" if question.id is None else str(question.id)
    answer = {
        "id": name,
        "action": entry.action,
        "probability": entry.probability,
        "scores": entry.scores,
        "policy": entry.policy.id,
    }
    if entry.arm:
        answer["arm"] = entry.arm.name
    if question.explain:
        answer["explanation"] = entry.explanation
    row = (
        number,
        name,
        time.time(),
        entry.policy.id,
        _episode(question),
        as_json(entry.action),
        entry.probability,
        None if entry.available is None else as_json(items_of(entry.available)),
        as_json(question.features),
        None if entry.candidates is None else as_json(entry.candidates),
    )
    sql.execute("INSERT INTO decisions VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?)", row)
    if entry.arm:
        sql.execute("INSERT INTO arms VALUES (?, ?, ?, ?, ?)", (number, *entry.arm))
    if entry.trial:
        sql.execute("INSERT INTO trials VALUES (?, ?, ?, ?)", (number, *entry.trial))
    if capped:
        sql.execute("INSERT INTO capped VALUES (?)", (number,))
    if question.id is not None:
        sql.execute("INSERT INTO own_ids VALUES (?, ?)", (name, number))
        kept = number, as_json(question.available), as_json(answer)
        sql.execute("INSERT INTO answers VALUES (?, ?, ?)", kept)
    return answer


def number_of(sql: sqlite3.Connection, name: str) -> int | None:
    """Return the number of the decision with this id, whoever chose the id."""
    row = sql.execute(
        "SELECT number FROM decisions WHERE number = CAST(?1 AS INTEGER) AND id = ?1 "
        "UNION ALL SELECT number FROM own_ids WHERE id = ?1",
        (name,),
    ).fetchone()
    return None if row is None else int(row[0])


def stored_answer(sql: sqlite3.Connection, question: Question) -> Answer | None:
    """Return the earlier answer to this id. A different request may not reuse an id."""
    name = str(question.id)
    if (number := number_of(sql, name)) is None:
        return None
    row = sql.execute(
        "SELECT features, episode, answers.available, candidates, answer "
        "FROM decisions JOIN answers USING (number) WHERE number = ?",
        (number,),
    ).fetchone()
    if row is None:
        raise ConflictError(f'"id" is {name!r:.80}, which the service gave out. Use your own.')
    features, episode, available, candidates, answer = row
    same = {
        "features": _equal(question.features, features),
        "episode": _episode(question) == episode,
        "available": _equal(question.available, available),
        "candidates": question.candidates is None or _equal(question.candidates, candidates),
    }
    if field := next((field for field in same if not same[field]), None):
        raise ConflictError(
            f'"id" is {name!r:.80}, which was decided with other "{field}". Repeat that request '
            "to get its answer, or give this one a new id.",
        )
    return dict(from_json(answer))


def _equal(sent: Any, stored: str | None) -> bool:
    """Compare as JSON values, so the order of keys and the spelling of numbers do not count."""
    return bool(from_json(as_json(sent)) == from_json(stored or "null"))


def _episode(question: Question) -> str | None:
    return None if question.episode is None else str(question.episode)


class Earned(NamedTuple):
    """A decision's outcome, either as it is stored or as one request states it."""

    reward: float
    terminal: bool | None
    clicked: str | None
    metrics: dict[str, float]


def store_reward(sql: sqlite3.Connection, number: int, outcome: Outcome) -> bool:
    """Store an outcome, and return whether it was a duplicate. A refusal comes before any write."""
    action, first_time, *stored = sql.execute(
        "SELECT action, rewards.time, reward, terminal, clicked, metrics FROM decisions "
        "LEFT JOIN rewards USING (number) LEFT JOIN metrics USING (number) WHERE number = ?",
        (number,),
    ).fetchone()
    metrics = {name: float(value) for name, value in (outcome.metrics or {}).items()}
    sent = Earned(outcome.reward, outcome.terminal, _click(outcome, action), metrics)
    key = None if outcome.event is None else str(outcome.event)
    if first_time is None:
        if outcome.mode:
            _add_revision(sql, number, time.time(), outcome.mode, key, sent)
        _write(sql, number, time.time(), sent)
        return False
    current = _earned(*stored)
    revisions = [
        (mode, event, _earned(*values))
        for mode, event, *values in sql.execute(
            "SELECT mode, event, reward, terminal, clicked, metrics FROM revisions "
            "WHERE number = ? AND (mode != 'add' OR event = ? OR ? IS NULL) ORDER BY rowid",
            (number, key, outcome.mode),
        )
    ]
    if outcome.mode is None:
        return _store_again(sql, number, first_time, sent, current, revisions)
    for mode, event, earlier in revisions:
        if event is not None and event == key:
            if (mode, earlier) != (outcome.mode, sent):
                raise ConflictError(
                    f'"event" is {event!r:.80}, which is stored for this decision with other '
                    "values. Give each change a key of its own.",
                )
            return True
    revised = _checked(_added(current, sent) if outcome.mode == "add" else _replaced(current, sent))
    if revised == current and key is None:
        return True
    if not sql.execute("SELECT 1 FROM revisions WHERE number = ?", (number,)).fetchone():
        _add_revision(sql, number, first_time, FIRST, None, current)
    _add_revision(sql, number, time.time(), outcome.mode, key, sent)
    _write(sql, number, first_time, revised)
    return False


def _store_again(
    sql: sqlite3.Connection,
    number: int,
    first_time: float,
    sent: Earned,
    current: Earned,
    revisions: list[tuple[str, str | None, Earned]],
) -> bool:
    """Handle a second reward with no mode. It must agree, but may add an ending or a metric."""
    if revisions and all(mode == "add" for mode, _, _ in revisions):  # the additions came first
        total = _checked(_added(current, sent))
        _add_revision(sql, number, time.time(), FIRST, None, sent)
        _write(sql, number, first_time, total)
        return False
    first = next((earlier for mode, _, earlier in revisions if mode == FIRST), current)
    if _conflict(sent, first) and (conflict := _conflict(sent, current)):
        raise ConflictError(conflict)
    terminal = sent.terminal if current.terminal is None else current.terminal
    known = _checked(current._replace(terminal=terminal, metrics=sent.metrics | current.metrics))
    if known != current:
        _write(sql, number, first_time, known)
    return True


def _conflict(sent: Earned, stored: Earned) -> str | None:
    pairs: dict[str, tuple[Any, Any]] = {
        "reward": (sent.reward, stored.reward),
        "clicked": (sent.clicked, stored.clicked),
    }
    if sent.terminal is not None and stored.terminal is not None:
        pairs["terminal"] = sent.terminal, stored.terminal
    for name in sent.metrics.keys() & stored.metrics.keys():
        pairs[f"metrics.{name}"] = sent.metrics[name], stored.metrics[name]
    for name, (new, old) in pairs.items():
        if new != old:
            return (
                f'"{name}" is {as_json(new)}, but {as_json(old)} is already stored for this '
                'decision, and it stays. To correct it, send "mode": "replace".'
            )
    return None


def _replaced(current: Earned, sent: Earned) -> Earned:
    """Fields that the request leaves out keep their stored values."""
    terminal = current.terminal if sent.terminal is None else sent.terminal
    metrics = current.metrics | sent.metrics
    return Earned(sent.reward, terminal, sent.clicked or current.clicked, metrics)


def _added(current: Earned, sent: Earned) -> Earned:
    totals = {name: current.metrics.get(name, 0) + value for name, value in sent.metrics.items()}
    return _replaced(current, sent._replace(reward=current.reward + sent.reward, metrics=totals))


def _checked(earned: Earned) -> Earned:
    """Refuse totals past a log's limits, which would make the journal unreadable."""
    if max(map(abs, [earned.reward, *earned.metrics.values()])) >= MOST_REWARD:
        raise InputError('"reward" or a metric would add up to 1e30 or more.')
    if len(earned.metrics) > MOST_METRICS:
        raise InputError(f'"metrics" would give this decision more than {MOST_METRICS}.')
    return earned


def _earned(reward: float, terminal: int | None, clicked: str | None, text: str | None) -> Earned:
    ended = None if terminal is None else bool(terminal)
    return Earned(reward, ended, clicked, from_json(text) if text else {})


def _write(sql: sqlite3.Connection, number: int, first_time: float, earned: Earned) -> None:
    row = number, first_time, earned.reward, earned.terminal, earned.clicked
    sql.execute("INSERT OR REPLACE INTO rewards VALUES (?, ?, ?, ?, ?)", row)
    if earned.metrics:
        metrics = number, as_json(earned.metrics)
        sql.execute("INSERT OR REPLACE INTO metrics VALUES (?, ?)", metrics)


def _add_revision(
    sql: sqlite3.Connection, number: int, when: float, mode: str, event: str | None, sent: Earned
) -> None:
    metrics = as_json(sent.metrics) if sent.metrics else None
    row = number, when, mode, event, sent.reward, sent.terminal, sent.clicked, metrics
    sql.execute("INSERT INTO revisions VALUES (?, ?, ?, ?, ?, ?, ?, ?)", row)


def _click(outcome: Outcome, action: str) -> str | None:
    if not (clicked := label_of(outcome.clicked)):
        return None
    slate = from_json(action)
    if not isinstance(slate, list):
        raise InputError('"clicked" is for slates, but this decision was one action.')
    if clicked not in map(label_of, slate):
        raise InputError(f'"clicked" is "{clicked[:80]}", but {listing(slate)} were shown.')
    return clicked
