"""Storing what a decision earned: once, replaced, or added to. A retry never counts twice."""

import sqlite3
import time
from typing import Any, NamedTuple

from pydantic_core import from_json

from nextbest.errors import listing
from nextbest.journal.metrics import MOST_METRICS
from nextbest.serving.decisions import as_json
from nextbest.serving.messages import MOST_REWARD, Outcome, RefusalError
from nextbest.tables.spellings import label_of

FIRST = "first"  # in `revisions`, the mode of a reward that was sent without one


class Earned(NamedTuple):
    """What stands for a decision, or what one request says of it."""

    reward: float
    terminal: bool | None
    clicked: str | None
    metrics: dict[str, float]


def store_reward(sql: sqlite3.Connection, number: int, outcome: Outcome) -> bool:
    """Gives whether it was there already. Whatever is refused is refused before any write."""
    action, since, *held = sql.execute(
        "SELECT action, rewards.time, reward, terminal, clicked, metrics FROM decisions "
        "LEFT JOIN rewards USING (number) LEFT JOIN metrics USING (number) WHERE number = ?",
        (number,),
    ).fetchone()
    metrics = {name: float(value) for name, value in (outcome.metrics or {}).items()}
    sent = Earned(outcome.reward, outcome.terminal, _click(outcome, action), metrics)
    key = None if outcome.event is None else str(outcome.event)
    if since is None:
        if outcome.mode:
            _record(sql, number, time.time(), outcome.mode, key, sent)
        _write(sql, number, time.time(), sent)
        return False
    stands = _earned(*held)
    revisions = [
        (mode, event, _earned(*values))
        for mode, event, *values in sql.execute(
            "SELECT mode, event, reward, terminal, clicked, metrics FROM revisions "
            "WHERE number = ? AND (mode != 'add' OR event = ? OR ? IS NULL) ORDER BY rowid",
            (number, key, outcome.mode),
        )
    ]
    if outcome.mode is None:
        return _store_again(sql, number, since, sent, stands, revisions)
    for mode, event, earlier in revisions:
        if event is not None and event == key:
            if (mode, earlier) != (outcome.mode, sent):
                raise RefusalError(
                    409,
                    f'"event" is {event!r:.80}, which is stored for this decision with other '
                    "values. Give each change a key of its own.",
                )
            return True
    revised = _sound(_added(stands, sent) if outcome.mode == "add" else _replaced(stands, sent))
    if revised == stands and key is None:
        return True
    if not sql.execute("SELECT 1 FROM revisions WHERE number = ?", (number,)).fetchone():
        _record(sql, number, since, FIRST, None, stands)
    _record(sql, number, time.time(), outcome.mode, key, sent)
    _write(sql, number, since, revised)
    return False


def _store_again(
    sql: sqlite3.Connection,
    number: int,
    since: float,
    sent: Earned,
    stands: Earned,
    revisions: list[tuple[str, str | None, Earned]],
) -> bool:
    """A reward with no mode, for a decision that has one. It may bring an ending or a metric."""
    if revisions and all(mode == "add" for mode, _, _ in revisions):  # they overtook it
        total = _sound(_added(stands, sent))
        _record(sql, number, time.time(), FIRST, None, sent)
        _write(sql, number, since, total)
        return False
    first = next((earlier for mode, _, earlier in revisions if mode == FIRST), stands)
    if _clash(sent, first) and (clash := _clash(sent, stands)):
        raise RefusalError(409, clash)
    terminal = sent.terminal if stands.terminal is None else stands.terminal
    known = _sound(stands._replace(terminal=terminal, metrics=sent.metrics | stands.metrics))
    if known != stands:
        _write(sql, number, since, known)
    return True


def _clash(sent: Earned, stored: Earned) -> str | None:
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


def _replaced(stands: Earned, sent: Earned) -> Earned:
    """What the request does not mention stays."""
    terminal = stands.terminal if sent.terminal is None else sent.terminal
    metrics = stands.metrics | sent.metrics
    return Earned(sent.reward, terminal, sent.clicked or stands.clicked, metrics)


def _added(stands: Earned, sent: Earned) -> Earned:
    totals = {name: stands.metrics.get(name, 0) + value for name, value in sent.metrics.items()}
    return _replaced(stands, sent._replace(reward=stands.reward + sent.reward, metrics=totals))


def _sound(earned: Earned) -> Earned:
    """A journal cannot be corrected as a file can, so nothing goes in that a log would refuse."""
    if max(map(abs, [earned.reward, *earned.metrics.values()])) >= MOST_REWARD:
        raise RefusalError(422, '"reward" or a metric would add up to 1e30 or more.')
    if len(earned.metrics) > MOST_METRICS:
        raise RefusalError(422, f'"metrics" would give this decision more than {MOST_METRICS}.')
    return earned


def _earned(reward: float, terminal: int | None, clicked: str | None, text: str | None) -> Earned:
    ended = None if terminal is None else bool(terminal)
    return Earned(reward, ended, clicked, from_json(text) if text else {})


def _write(sql: sqlite3.Connection, number: int, since: float, earned: Earned) -> None:
    row = number, since, earned.reward, earned.terminal, earned.clicked
    sql.execute("INSERT OR REPLACE INTO rewards VALUES (?, ?, ?, ?, ?)", row)
    if earned.metrics:
        metrics = number, as_json(earned.metrics)
        sql.execute("INSERT OR REPLACE INTO metrics VALUES (?, ?)", metrics)


def _record(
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
        raise RefusalError(422, '"clicked" is for slates, but this decision was one action.')
    if clicked not in map(label_of, slate):
        raise RefusalError(422, f'"clicked" is "{clicked[:80]}", but {listing(slate)} were shown.')
    return clicked
