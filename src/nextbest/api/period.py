"""The period of a journal that is fit to learn from and to judge by."""

import math
from dataclasses import dataclass
from pathlib import Path

import polars as pl

from nextbest.api.unseen import begun, journal_start
from nextbest.logs.log import Log
from nextbest.monitoring.payoffs import latest_change
from nextbest.monitoring.recent import read_recent, stamp
from nextbest.policies.policy import Policy
from nextbest.progress import note
from nextbest.runs.live_folder import LiveFolder
from nextbest.tables.columns import Columns
from nextbest.tables.layout import EPISODE


@dataclass(frozen=True)
class Period:
    """From the last change in what actions earn, until rewards are still coming or changing."""

    since: float = 0
    until: float = math.inf

    def of(self, log: Log) -> Log:
        """The log's episodes in this period. Tables predate the journal, so a change drops them."""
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
