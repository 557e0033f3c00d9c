"""Storing what a decision earned: once, replaced, or added to. A retry never counts twice."""

import sqlite3
import time
from typing import Any, NamedTuple

from pydantic_core import from_json

from nextbest.errors import InputError, listing
from nextbest.journal.format import as_json
from nextbest.journal.metrics import MOST_METRICS
from nextbest.journal.records import MOST_REWARD, ConflictError, Outcome
from nextbest.tables.spellings import label_of

FIRST = "first"  # in `revisions`, the mode of a reward that was sent without one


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
