"""Storing a decision, and finding it again by its id."""

import sqlite3
import time
from collections.abc import Callable
from dataclasses import dataclass
from secrets import token_hex
from typing import Any, NamedTuple

from pydantic_core import from_json, to_json

from nextbest.journal.format import Description
from nextbest.policies.policy import Decision, Policy
from nextbest.serving.messages import Question, RefusalError
from nextbest.tables.spellings import items_of


@dataclass(frozen=True)
class Arm:
    """Where a decision stands in an experiment. The fields are those of the table `arms`."""

    name: str  # POLICY or CONTROL
    control: str
    share: float
    other: float | None


class Chances(NamedTuple):
    """Of a decision's action while a candidate is on trial, as the table `trials` has them."""

    share: float
    live: float | None
    tried: float | None


@dataclass(frozen=True)
class Entry:
    """A decision that is ready to be stored."""

    policy: Policy
    question: Question
    decision: Decision
    available: Any  # the actions that were open, or None for all
    candidates: Any
    arm: Arm | None = None
    trial: Chances | None = None
    capped: bool = False  # whether any cap was full, even of an action that was not available

    def answer(self, name: str) -> dict[str, Any]:
        decision = self.decision
        answer = {
            "id": name,
            "action": decision.action,
            "probability": decision.probability,
            "scores": decision.scores,
            "policy": self.policy.id,
        }
        if self.arm:
            answer["arm"] = self.arm.name
        if self.question.explain:
            answer["explanation"] = decision.explanation
        return answer


Choose = Callable[[Any], Entry]  # from the available actions


def store_policy(sql: sqlite3.Connection, policy: Policy) -> None:
    description = Description.model_validate(policy.manifest, from_attributes=True)
    stored = policy.id, description.model_dump_json(), policy.manifest.catalogue
    sql.execute("INSERT OR IGNORE INTO policies VALUES (?, ?, ?)", stored)


def store_decision(sql: sqlite3.Connection, number: int, entry: Entry) -> dict[str, Any]:
    """Gives the answer."""
    question, decision = entry.question, entry.decision
    # The number finds the row without an index. The rest tells it from another journal's.
    name = f"{number}-{token_hex(8)}" if question.id is None else str(question.id)
    answer = entry.answer(name)
    row = (
        number,
        name,
        time.time(),
        entry.policy.id,
        _episode(question),
        as_json(decision.action),
        decision.probability,
        None if entry.available is None else as_json(items_of(entry.available)),
        as_json(question.features),
        None if entry.candidates is None else as_json(entry.candidates),
    )
    sql.execute("INSERT INTO decisions VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?)", row)
    if arm := entry.arm:
        placed = number, arm.name, arm.control, arm.share, arm.other
        sql.execute("INSERT INTO arms VALUES (?, ?, ?, ?, ?)", placed)
    if entry.trial:
        sql.execute("INSERT INTO trials VALUES (?, ?, ?, ?)", (number, *entry.trial))
    if entry.capped:
        sql.execute("INSERT INTO capped VALUES (?)", (number,))
    if question.id is not None:
        sql.execute("INSERT INTO own_ids VALUES (?, ?)", (name, number))
        kept = number, as_json(question.available), as_json(answer)
        sql.execute("INSERT INTO answers VALUES (?, ?, ?)", kept)
    return answer


def number_of(sql: sqlite3.Connection, name: str) -> int | None:
    """Of the decision with this id, be it the service's or the caller's own."""
    found = sql.execute(
        "SELECT number FROM decisions WHERE number = CAST(?1 AS INTEGER) AND id = ?1 "
        "UNION ALL SELECT number FROM own_ids WHERE id = ?1",
        (name,),
    ).fetchone()
    return None if found is None else int(found[0])


def stored_answer(sql: sqlite3.Connection, question: Question) -> dict[str, Any] | None:
    """What a request with this id was told before. Another request may not use the id again."""
    name = str(question.id)
    if (number := number_of(sql, name)) is None:
        return None
    found = sql.execute(
        "SELECT features, episode, answers.available, candidates, answer "
        "FROM decisions JOIN answers USING (number) WHERE number = ?",
        (number,),
    ).fetchone()
    if found is None:
        raise RefusalError(409, f'"id" is {name!r:.80}, which the service gave out. Use your own.')
    features, episode, available, candidates, answer = found
    same = {
        "features": _equal(question.features, features),
        "episode": _episode(question) == episode,
        "available": _equal(question.available, available),
        "candidates": question.candidates is None or _equal(question.candidates, candidates),
    }
    for field in (field for field in same if not same[field]):
        raise RefusalError(
            409,
            f'"id" is {name!r:.80}, which was decided with other "{field}". Repeat that request '
            "to get its answer, or give this one a new id.",
        )
    return dict(from_json(answer))


def as_json(value: Any) -> str:
    return to_json(value, inf_nan_mode="null").decode()


def _equal(sent: Any, stored: str | None) -> bool:
    """Whatever the order of the keys, and however a number is written."""
    return bool(from_json(as_json(sent)) == from_json(stored or "null"))


def _episode(question: Question) -> str | None:
    return None if question.episode is None else str(question.episode)
