"""Which of a journal's decisions have their reward, and how the others cut their episodes short.

A decision is settled once its reward is known. A stretch is a run of an episode's decisions up to
and including the first that still waits. The log treats each stretch as an episode.
"""

from dataclasses import dataclass

import polars as pl

from nextbest.errors import NotYetError, counted
from nextbest.journal.format import CONTROL
from nextbest.journal.rows import episode_starts
from nextbest.journal.table import JournalTable
from nextbest.logs.waiting import default_note, is_young, known_reward, uneven_warning
from nextbest.tables.columns import Columns
from nextbest.tables.layout import ROW

FEWEST_OVERDUE, OVERDUE_SHARE = 5, 0.1  # so many suggest that failures are never reported


@dataclass(frozen=True)
class Settlement:
    # For each decision, in order: its `reward` if it is settled, whether it is `kept` in the log,
    # and the first row of its `stretch`.
    rows: pl.DataFrame
    counts: dict[str, int]
    notes: list[str]
    warnings: list[str]


def settle(journal: JournalTable, columns: Columns) -> Settlement:
    own = ("time", "episode", "reward", "delay", "terminal")
    # A control that never explored has no propensity. Arms are random, so dropping it is unbiased.
    certain = journal.column("arm").eq_missing(CONTROL) & journal.column("probability").is_null()
    readable = journal.column("action").is_not_null() & ~certain
    query = journal.table.frame.select(
        ROW, *(journal.column(n).alias(n) for n in own), readable=readable, certain=certain
    )
    rows = journal.table.collect(query).with_columns(
        age=journal.opened - pl.col("time").dt.epoch("us") / 1e6,
        reported=pl.col("reward").is_not_null(),
    )
    young = is_young(pl.col("age"), columns.reward_wait)
    reward = known_reward(pl.col("reward"), young, columns.default_reward)
    rows = _in_stretches(rows.with_columns(reward=pl.when("readable").then(reward)))
    counts = rows.select(
        rows=pl.col("settled").sum(),
        waiting=(pl.col("readable") & ~pl.col("settled")).sum(),
        defaulted=(pl.col("settled") & ~pl.col("reported")).sum(),
        unreadable=(~pl.col("readable") & ~pl.col("certain")).sum(),
        certain=pl.col("certain").sum(),
        resumed=pl.col("resumed").sum(),
        ended=(pl.col("settled") & pl.col("terminal")).sum(),
    ).row(0, named=True)
    if not counts["rows"]:
        way_out = "Send rewards to /reward, or pass --default-reward with --reward-wait"
        if rows["age"].lt(columns.reward_wait or 0).all():
            way_out = "None is as old as --reward-wait; wait, or shorten it"
        raise NotYetError(
            f"{journal.table.name} holds {counted(counts['waiting'], 'decision')}, all still "
            f"waiting for a reward. {way_out}."
        )
    notes = default_note(counts["defaulted"], columns.default_reward)
    if counts["certain"]:
        notes.append(
            f"Left out: {counted(counts['certain'], 'decision')} of a control that never explored."
        )
    warnings = _warnings(rows, counts, columns)
    if counts["waiting"] and journal.latest.actions.is_labelled:
        warnings += _uneven(journal, rows)
    return Settlement(rows.select("reward", "kept", "stretch"), counts, notes, warnings)


def _in_stretches(rows: pl.DataFrame) -> pl.DataFrame:
    """Cut each episode off at a waiting decision, which is kept only as the last state."""
    rows = rows.with_columns(settled=pl.col("reward").is_not_null()).sort("time", ROW)
    episode = episode_starts(rows["episode"], rows["terminal"])
    stretch = episode_starts(rows["episode"], rows["terminal"] | ~rows["settled"])
    place = pl.int_range(pl.len())
    return rows.with_columns(
        kept=pl.col("settled") | (place != stretch),
        stretch=pl.col(ROW).gather(stretch),
        resumed=pl.col("settled") & (place == stretch) & (place != episode),
    ).sort(ROW)


def _warnings(rows: pl.DataFrame, counts: dict[str, int], columns: Columns) -> list[str]:
    found = []
    if waiting := counts["waiting"]:
        cause = "with no reward yet"
        if columns.default_reward is not None:
            cause = "younger than --reward-wait"
        elif columns.reward_wait:
            cause += ", or younger than --reward-wait"
        found.append(f"Left out as still waiting: {counted(waiting, 'decision')} {cause}.")
    if counts["resumed"]:
        found.append(
            f"{counted(counts['resumed'], 'decision')} followed a waiting one in the same episode. "
            "The episode is cut off at the gap, and what comes after counts as a new one."
        )
    if columns.default_reward is None and _only_successes(rows.filter("readable")):
        found.append(
            "It seems that only successes are reported: no reward is 0, and many decisions are "
            "overdue. Without the failures every action looks good. If silence means failure, pass "
            "--default-reward 0 and the time after which it does, such as --reward-wait 2h."
        )
    if not counts["ended"]:
        found.append(
            'No reward said "terminal", so every episode is cut off and its last reward teaches '
            'nothing. Send "terminal": true where one ends, or no "episode" for single decisions.'
        )
    if counts["unreadable"]:
        found.append(
            f"Left out: {counted(counts['unreadable'], 'decision')} of a policy with another kind "
            "of action than the latest one's."
        )
    return found


def _uneven(journal: JournalTable, rows: pl.DataFrame) -> list[str]:
    """Test only up to the last settled decision, since a new policy's latest ones all wait."""
    actions = journal.table.collect(journal.table.frame.select(action=journal.column("action")))
    due = pl.col("time") <= pl.col("time").filter("settled").max()
    each = rows.hstack(actions).filter("readable", due).group_by("action")
    return uneven_warning(
        each.agg(waiting=(~pl.col("settled")).sum(), rows=pl.len()).sort("action")
    )


def _only_successes(rows: pl.DataFrame) -> bool:
    """Whether no reward is 0 and many are overdue, as when failures are never reported.

    A decision is overdue if it has waited longer than any reward took, or a later one has its own.
    """
    reward, reported, age = pl.col("reward"), pl.col("reported"), pl.col("age")
    late = (age > pl.col("delay").max()) | (age > age.filter(reported).min())
    overdue = (~reported & late).sum()
    many = (overdue >= FEWEST_OVERDUE) & (overdue >= OVERDUE_SHARE * (overdue + reported.sum()))
    return bool(rows.select(many & ((reward.min() > 0) | (reward.max() < 0))).item())
