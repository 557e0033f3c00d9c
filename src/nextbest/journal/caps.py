"""Hard caps: an action that has been served so often in a period is closed until the next.

Counts live in the journal and are kept inside its transaction, so they hold across workers and
kills. They are taken from the decisions themselves, so a new cap counts the whole of its period.

A clock can be wrong, so a period's count is every decision that was made since the period's first,
whatever their dates. A clock that comes back to a period finds its count again.
"""

import re
import sqlite3
import time
from bisect import bisect_left
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from statistics import median
from typing import NamedTuple

from pydantic_core import from_json

from nextbest.data.actions.choices import Choices
from nextbest.data.actions.space import ActionSpace
from nextbest.data.recipe import SECONDS
from nextbest.data.spellings import items_of, label_of
from nextbest.errors import InputError
from nextbest.journal.records import CapError, Chooser
from nextbest.journal.rows import last_number

MONDAY = 4 * 86_400  # periods are counted from the first one in 1970, so weeks start on a Monday
MOST_WEEKS = 5_000  # in a period
PERIODS_KEPT = 3  # the counts that are kept besides the current one
LEAP_SECONDS = 30 * 86_400  # a clock that gains this much at once is not believed the first time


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
        if seconds > MOST_WEEKS * SECONDS["w"]:
            raise InputError(
                f"--cap {text[:80]} has a period past the limit of {MOST_WEEKS}w. Shorten it."
            )
        return cls(tuple(sorted(items_of(spelled[1]))), int(spelled[2]), seconds)

    @property
    def key(self) -> str:
        """Its name in the journal. It omits `most`, so raising a cap keeps the count."""
        return f"{'|'.join(self.actions)}/{self.seconds:g}"

    def start(self, now: float) -> float:
        return MONDAY + (now - MONDAY) // self.seconds * self.seconds

    def labels(self, choices: Choices) -> set[str]:
        """The labels that it covers. One name may cover several, as a lever's level does."""
        texts = set(self.actions)
        for name in self.actions:
            with suppress(InputError):  # a policy that was promoted since may lack the action
                named = zip(choices.labels, choices.named(name, "--cap"), strict=True)
                texts |= {label_of(label) for label, is_named in named if is_named}
        return texts


class Caps:
    def __init__(self, texts: Sequence[str] = ()) -> None:
        self.each = [Cap.parse(text) for text in texts]
        self.counts: dict[str, Count] = {}  # by key; they outlive a journal that is moved away
        self._choices: Choices | None = None
        self._labels: dict[Cap, set[str]] = {}  # what each cap covers, among `_choices`
        self._now, self._ticks = time.time(), time.monotonic()
        self._leapt = False

    def check(self, actions: ActionSpace) -> None:
        """Refuse a cap that names none of these actions."""
        for cap in self.each:
            for name in cap.actions:
                self._as_choices(actions).named(name, "--cap")

    def narrowed(self, sql: sqlite3.Connection, chooser: Chooser) -> list[str] | None:
        """The request's actions that no full cap closes, or None if that is all of them."""
        self._read_clock()
        self.count(sql, chooser.actions)
        if not (full := self.full):
            return None
        offered = chooser.open_labels()
        closed = {text for cap in full for text in self._labels[cap]}
        if offered - closed:
            return sorted(offered - closed) if offered & closed else None
        ends = (self.counts[cap.key].start + cap.seconds for cap in full)
        opens = datetime.fromtimestamp(min(ends), UTC)
        raise CapError(
            "Every available action has reached its cap, so nothing was decided or stored. "
            f"The next period starts at {opens:%Y-%m-%d %H:%M:%S} UTC."
        )

    def rooms(
        self, sql: sqlite3.Connection, actions: ActionSpace, now: float
    ) -> list[tuple[Cap, set[str], int]]:
        """Each cap, with its labels and how many more of them its period at this time allows."""
        self._now = now
        self.count(sql, actions)
        left = (max(cap.most - self.counts[cap.key].used, 0) for cap in self.each)
        return [(cap, self._labels[cap], room) for cap, room in zip(self.each, left, strict=True)]

    def count(self, sql: sqlite3.Connection, actions: ActionSpace) -> None:
        """Count the decisions since the last count, in the period that `narrowed` last saw."""
        for cap in self.each:
            self.counts[cap.key] = self._counted(sql, cap, self._as_choices(actions))

    @property
    def full(self) -> list[Cap]:
        """The caps that were full at the last count."""
        return [cap for cap in self.each if self.counts[cap.key].used >= cap.most]

    def _as_choices(self, actions: ActionSpace) -> Choices:
        """Refuse other kinds of action, and match the caps to the labels when these change."""
        if not isinstance(actions, Choices):
            raise InputError(
                f"--cap is for a few named actions, but this policy chooses {actions.noun}. Leave "
                "it out, and keep what is full out of each request."
            )
        if actions is not self._choices:
            self._choices, self._labels = actions, {cap: cap.labels(actions) for cap in self.each}
        return actions

    def _read_clock(self) -> None:
        """Read the time, but believe a leap far ahead only once a second reading confirms it."""
        now, ticks = time.time(), time.monotonic()
        expected = self._now + ticks - self._ticks
        self._leapt = now - expected > LEAP_SECONDS and not self._leapt
        self._now, self._ticks = expected if self._leapt else now, ticks

    def _counted(self, sql: sqlite3.Connection, cap: Cap, choices: Choices) -> Count:
        start = cap.start(self._now)
        count = stored = _stored(sql, cap.key)
        if count is None or count.start != start:
            count = _entered(sql, cap, start, stored)
        query = "SELECT action, count(*), max(number) FROM decisions WHERE number > ? GROUP BY 1"
        number, used = count.number, count.used
        for action, times, last in sql.execute(query, (number,)):
            used += times * (choices.text_of(from_json(action)) in self._labels[cap])
            number = max(number, last)
        known = self.counts.get(cap.key)
        if known and known.start == start:
            used = max(used, known.used)
        if (count := Count(start, number, used)) != stored:
            _store(sql, cap.key, count)
        return count


def _entered(sql: sqlite3.Connection, cap: Cap, start: float, left: Count | None) -> Count:
    """The count for the period at `start`, which the clock has entered from that of `left`."""
    if left is None:
        return Count(start, _last_before(sql, start), 0)
    earlier = _stored(sql, f"{cap.key} {start}")
    _store(sql, f"{cap.key} {left.start}", left)
    sql.execute(
        "DELETE FROM caps WHERE cap IN (SELECT cap FROM caps WHERE instr(cap, ?) = 1 "
        "ORDER BY number DESC LIMIT -1 OFFSET ?)",
        (f"{cap.key} ", PERIODS_KEPT),
    )
    if earlier or start < left.start:  # a clock that is set back gains no fresh count
        return earlier or left
    # A service without this cap may have decided since.
    query = "SELECT min(number) - 1 FROM decisions WHERE number > ? AND time >= ?"
    before = sql.execute(query, (left.number, start)).fetchone()[0]
    return Count(start, last_number(sql) if before is None else before, 0)


def _stored(sql: sqlite3.Connection, key: str) -> Count | None:
    row = sql.execute("SELECT start, number, used FROM caps WHERE cap = ?", (key,)).fetchone()
    return Count(*row) if row else None


def _store(sql: sqlite3.Connection, key: str, count: Count) -> None:
    sql.execute("INSERT OR REPLACE INTO caps VALUES (?, ?, ?, ?)", (key, *count))


def _last_before(sql: sqlite3.Connection, start: float) -> int:
    """The number of the last decision before this time.

    Times have no index, but they rise, so this bisects. A median of three ignores one wrong date.
    """

    def time_of(number: int) -> float:
        query = "SELECT time FROM decisions WHERE number >= ? ORDER BY number LIMIT 3"
        return float(median(seconds for (seconds,) in sql.execute(query, (number,))))

    near = bisect_left(range(last_number(sql)), start, key=time_of)
    query = "SELECT min(number) - 1 FROM decisions WHERE number >= ? AND time >= ? AND time <= ?"
    before = sql.execute(query, (near, start, time.time() + LEAP_SECONDS)).fetchone()[0]
    return int(last_number(sql) if before is None else before)
