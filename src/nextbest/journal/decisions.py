"""Storing a decision, and finding it again by its id."""

import sqlite3
import time
from secrets import token_hex
from typing import Any

from pydantic_core import from_json

from nextbest.journal.format import as_json
from nextbest.journal.records import Answer, ConflictError, Entry, PolicyRecord, Question
from nextbest.tables.spellings import items_of


def store_policy(sql: sqlite3.Connection, policy: PolicyRecord) -> None:
    row = policy.id, policy.description.model_dump_json(), policy.items
    sql.execute("INSERT OR IGNORE INTO policies VALUES (?, ?, ?)", row)


def store_decision(sql: sqlite3.Connection, number: int, entry: Entry, capped: bool) -> Answer:
    """`capped` says whether any cap was full, even that of an action that was not available."""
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
    """The number of the decision with this id, whether the journal or the caller chose the id."""
    found = sql.execute(
        "SELECT number FROM decisions WHERE number = CAST(?1 AS INTEGER) AND id = ?1 "
        "UNION ALL SELECT number FROM own_ids WHERE id = ?1",
        (name,),
    ).fetchone()
    return None if found is None else int(found[0])


def stored_answer(sql: sqlite3.Connection, question: Question) -> Answer | None:
    """The earlier answer to a request with this id. A different request may not reuse an id."""
    name = str(question.id)
    if (number := number_of(sql, name)) is None:
        return None
    found = sql.execute(
        "SELECT features, episode, answers.available, candidates, answer "
        "FROM decisions JOIN answers USING (number) WHERE number = ?",
        (number,),
    ).fetchone()
    if found is None:
        raise ConflictError(f'"id" is {name!r:.80}, which the service gave out. Use your own.')
    features, episode, available, candidates, answer = found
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
