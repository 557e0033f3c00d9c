"""Which episodes may judge a run: those that it cannot have learned from, in the current period."""

import math
from dataclasses import dataclass
from pathlib import Path

import polars as pl

from nextbest.data.columns import Columns
from nextbest.data.layout import EPISODE, ROW
from nextbest.data.log import Log
from nextbest.journal.table import JournalTable
from nextbest.operations.live_folder import LiveFolder
from nextbest.operations.monitoring.payoffs import latest_change
from nextbest.operations.monitoring.recent import read_recent, stamp
from nextbest.outputs import MANIFEST
from nextbest.policy.learned import journal_of, learned_by, unlearned
from nextbest.policy.policy import Policy
from nextbest.progress import note


def journal_start(log: Log) -> int:
    """Return the first row that came from a journal. Such rows follow those of any tables."""
    return log.table.rows - (journal.table.rows if (journal := journal_of(log)) else 0)


def begun(log: Log, since: float = 0, until: float = math.inf) -> pl.Expr:
    """Whether an episode is a journal's, and began after `since`, and no later than `until`."""
    if (journal := journal_of(log)) is None:
        return pl.lit(False)
    within = journal.seconds.is_between(since, until, closed="right")
    rows = journal.table.collect(journal.table.frame.filter(within).select(ROW))[ROW]
    return pl.col(EPISODE).is_in((rows + journal_start(log)).implode())


def rows_until(log: Log, time: float) -> int:
    """Return how many decisions the log's journal held at this time."""
    if (journal := journal_of(log)) is None:
        return 0
    earlier = journal.table.frame.select((journal.seconds <= time).sum())
    return int(journal.table.collect(earlier).item())


def unseen_by(policy: Policy, log: Log) -> pl.Expr:
    """Whether an episode is one that the policy cannot have learned from.

    A table's episodes are recognised by their content. A journal's go by their time, since revised
    rewards change their content.
    """
    if not policy.manifest.features and policy.manifest.learner == "random":
        return pl.lit(True)
    tables = pl.col(EPISODE) < journal_start(log)
    unseen = tables & unlearned(log.where(tables), policy) if journal_start(log) else pl.lit(False)
    if journal := journal_of(log):
        unseen |= begun(log, since=read_until(policy, journal))
    return unseen


def read_until(policy: Policy, journal: JournalTable) -> float:
    """Return the time of the last decision in a journal that the policy may have learned from."""
    if (learned := learned_by(policy)) and learned.journal_until is not None:
        return learned.journal_until
    assert policy.folder is not None
    saved = (policy.folder / MANIFEST).stat().st_mtime  # later than the truth, if it was copied
    return min(saved, _before_serving(policy, journal))


def served_since(policy: Policy, log: Log) -> pl.Expr:
    """Whether an episode is a journal's, and began once this policy was in service."""
    journal = journal_of(log)
    return begun(log, since=_before_serving(policy, journal)) if journal else pl.lit(False)


def _before_serving(policy: Policy, journal: JournalTable) -> float:
    """Return a moment just before the policy's first decision."""
    times = journal.seconds.filter(journal.decided_by(policy.id))
    first = journal.table.collect(journal.table.frame.select(times.min()))
    return float((first.item() or math.inf) - 1e-6)


@dataclass(frozen=True)
class Period:
    """From the last change in what actions earn, until rewards are still coming or changing."""

    since: float = 0
    until: float = math.inf

    def of(self, log: Log) -> Log:
        """Return the episodes in this period. A change drops tables, which predate the journal."""
        if self == Period():
            return log
        tables = (pl.col(EPISODE) < journal_start(log)) & pl.lit(not self.since)
        return log.where(tables | begun(log, self.since, self.until))


def current_period(
    folder: LiveFolder, live: Policy, journal: Path, columns: Columns, keep_old: bool = False
) -> Period:
    since, until = 0 if keep_old else folder.since(live.id), math.inf
    if not (recent := journal.exists() and read_recent(journal, live, columns)):
        return Period(since)
    if not keep_old and (change := latest_change(recent, since)) and change.alone:
        since = change.time
        note(
            f'What "{change.action[:80]}" earns changed at {stamp(since)}, so only later episodes '
            "count. retrain --keep-old uses them all."
        )
    young = recent.rows.filter(~recent.matured("delay", "revised"))
    if len(young) and columns.reward_wait is None:
        until = young["time"][0]
        note(
            f"The latest {len(young):,} decisions are left for later, since their rewards are "
            "still coming in. Set the wait yourself with --reward-wait, in train or retrain."
        )
    return Period(since, until)
