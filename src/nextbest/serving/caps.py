"""Hard caps: an action that has been served so often in a period is closed until the next.

Counts live in the journal and are kept inside its transaction, so they hold across workers and
kills. They are taken from the decisions themselves, so a new cap counts the whole of its period.
"""

import re
import sqlite3
import time
from bisect import bisect_left
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import lru_cache
from typing import Any, NamedTuple

from pydantic_core import from_json

from nextbest.actions.choices import Choices
from nextbest.errors import InputError
from nextbest.policies.choices import ChoicePolicy
from nextbest.policies.policy import Policy
from nextbest.serving.messages import RefusalError
from nextbest.tables.spellings import items_of, label_of

SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86_400, "w": 604_800}
MONDAY = 4 * 86_400  # periods are counted from the first one in 1970, so weeks start on a Monday
FULL = 429


class Count(NamedTuple):
    start: float  # of the period
    number: int  # of the last decision that was counted
    used: int


@dataclass(frozen=True)
class Cap:
    actions: tuple[str, ...]
    most: int
    seconds: float

    @classmethod
    def parse(cls, text: str) -> "Cap":
        spelled = re.fullmatch(r"(.+)=\s*(\d{1,15})\s*/\s*(\d{1,6}(?:\.\d+)?)?([smhdw])\s*", text)
        if not (spelled and items_of(spelled[1]) and float(spelled[3] or 1)):
            raise InputError(
                f"--cap {text[:80]} cannot be read. Write actions, a whole number and a period in "
                "s, m, h, d or w, as in --cap call=500/1d or --cap 'email|sms=100/1h'."
            )
        seconds = float(spelled[3] or 1) * SECONDS[spelled[4]]
        return cls(tuple(sorted(items_of(spelled[1]))), int(spelled[2]), seconds)

    @property
    def key(self) -> str:
        """Without the number, so that a cap that is raised or lowered keeps its count."""
        return f"{'|'.join(self.actions)}/{self.seconds:g}"

    def start(self, now: float) -> float:
        return MONDAY + (now - MONDAY) // self.seconds * self.seconds


class Caps:
    def __init__(self, texts: Sequence[str] = ()) -> None:
        self.each = [Cap.parse(text) for text in texts]
        self._known: dict[str, Count] = {}  # outlives a journal that is moved away

    def check(self, policies: tuple[Policy, ...]) -> None:
        """`policies` are the live one and any control, here and below."""
        for cap in self.each:
            for name in cap.actions:
                _choices(policies).named(name, "--cap")

    def narrowed(
        self, sql: sqlite3.Connection, policies: tuple[Policy, ...], available: Any
    ) -> list[str] | None:
        """The available actions that are not full, or None if that is all of them."""
        if not (full := self.count(sql, policies)):
            return None
        offered = {
            label_of(policy.labels[index])
            for policy in policies
            if isinstance(policy, ChoicePolicy)
            for index in policy.open_indices(available)
        }
        closed = {text for cap in full for text in _members(cap, policies)}
        if offered - closed:
            return sorted(offered - closed) if offered & closed else None
        ends = (self._known[cap.key].start + cap.seconds for cap in full)
        opens = datetime.fromtimestamp(min(ends), UTC)
        raise RefusalError(
            FULL,
            "Every available action has reached its cap, so nothing was decided or stored. "
            f"The next period starts at {opens:%Y-%m-%d %H:%M:%S} UTC.",
        )

    def count(self, sql: sqlite3.Connection, policies: tuple[Policy, ...]) -> list[Cap]:
        """Bring the counts up to date, and give the caps that are full."""
        for cap in self.each:
            self._known[cap.key] = self._counted(sql, cap, policies)
        return self.full

    @property
    def full(self) -> list[Cap]:
        """As they were last counted."""
        return [cap for cap in self.each if self._known[cap.key].used >= cap.most]

    def _counted(self, sql: sqlite3.Connection, cap: Cap, policies: tuple[Policy, ...]) -> Count:
        start = cap.start(time.time())
        query = "SELECT start, number, used FROM caps WHERE cap = ?"
        stored = sql.execute(query, (cap.key,)).fetchone()
        count = Count(*stored) if stored else Count(start, _last_before(sql, start), 0)
        if count.start < start:  # a clock that was set back reopens no period
            count = Count(start, count.number, 0)
        query = "SELECT action, count(*), max(number) FROM decisions WHERE number > ? AND time >= ?"
        number, used = count.number, count.used
        for action, times, last in sql.execute(f"{query} GROUP BY 1", (number, count.start)):
            used += times * (_text(action, policies) in _members(cap, policies))
            number = max(number, last)
        known = self._known.get(cap.key)
        if known and known.start == count.start:
            used = max(used, known.used)
        if (count := Count(count.start, number, used)) != stored:
            sql.execute("INSERT OR REPLACE INTO caps VALUES (?, ?, ?, ?)", (cap.key, *count))
        return count


def _last_before(sql: sqlite3.Connection, start: float) -> int:
    """The number of the last decision before this time. Times have no index, but they rise."""

    def time_of(number: int) -> float:
        query = "SELECT time FROM decisions WHERE number > ? ORDER BY number LIMIT 1"
        return float(sql.execute(query, (number,)).fetchone()[0])

    last = sql.execute("SELECT max(number) FROM decisions").fetchone()[0] or 0
    return bisect_left(range(last), start, key=time_of)


@lru_cache(maxsize=2)
def _choices(policies: tuple[Policy, ...]) -> Choices:
    """The actions of the live policy and of any control."""
    own, *others = (policy.manifest.actions for policy in policies)
    if not isinstance(own, Choices):
        raise InputError(
            f"--cap is for a few named actions, but this policy chooses {own.noun}. Leave it out, "
            "and keep what is full out of each request."
        )
    return own.including(others[0]) if others and isinstance(others[0], Choices) else own


@lru_cache(maxsize=256)
def _members(cap: Cap, policies: tuple[Policy, ...]) -> frozenset[str]:
    choices, texts = _choices(policies), set(cap.actions)
    for name in cap.actions:
        with suppress(InputError):  # a policy that was promoted since may lack the action
            named = zip(choices.labels, choices.named(name, "--cap"), strict=True)
            texts |= {label_of(label) for label, is_named in named if is_named}
    return frozenset(texts)


def _text(action: str, policies: tuple[Policy, ...]) -> str:
    return _choices(policies).text_of(from_json(action))
