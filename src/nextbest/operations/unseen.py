"""Which of a journal's episodes may judge a run: those of the current period."""

import math
from dataclasses import dataclass
from pathlib import Path

import polars as pl

from nextbest.data.columns import Columns
from nextbest.data.layout import EPISODE
from nextbest.data.log import Log
from nextbest.operations.live_folder import LiveFolder
from nextbest.operations.monitoring.payoffs import latest_change
from nextbest.operations.monitoring.recent import read_recent, stamp
from nextbest.policy.learned import before_serving, begun, journal_of, journal_start
from nextbest.policy.policy import Policy
from nextbest.progress import note


def rows_until(log: Log, time: float) -> int:
    """Return how many decisions the log's journal held at this time."""
    if (journal := journal_of(log)) is None:
        return 0
    earlier = journal.table.frame.select((journal.seconds <= time).sum())
    return int(journal.table.collect(earlier).item())


def served_since(policy: Policy, log: Log) -> pl.Expr:
    """Whether an episode is a journal's, and began once this policy was in service."""
    journal = journal_of(log)
    return begun(log, since=before_serving(policy, journal)) if journal else pl.lit(False)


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
        # A whole list may share the moment of the change, and a log rounds that to microseconds.
        return log.where(tables | begun(log, max(self.since - 2e-6, 0), self.until))


def current_period(
    folder: LiveFolder, live: Policy, journal: Path, columns: Columns, keep_old: bool = False
) -> Period:
    """A change that was found stays known, since it fades as later rewards join the model."""
    since, until = 0 if keep_old else folder.known_change(), math.inf
    if not (recent := read_recent(journal, live, columns)):
        return Period(since)
    if not keep_old and (change := latest_change(recent, since)) and change.alone:
        since = change.time
        note(
            f'What "{change.action[:80]}" earns changed at {stamp(since)}, so only later episodes '
            "count. retrain --keep-old uses them all."
        )
    if len(young := recent.unsettled):
        until = young[0]
        note(
            f"The latest {len(young):,} decisions are left for later, since their rewards are "
            "still coming in. Set the wait yourself with --reward-wait, in train or retrain."
        )
    return Period(since, until)
