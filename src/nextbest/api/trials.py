"""When a candidate goes on trial, and how past trials judge the next one.

A verdict is forward validation: policies that were learned from less stand in for the one that
learned from all. Each candidate was learned before the episodes of its trial, so it is such a
stage, and one that the service really followed.
"""

import math
from collections.abc import Mapping
from typing import Any

import polars as pl

from nextbest.actions.choices import Choices
from nextbest.api.gate import GateEvidence
from nextbest.api.period import Period
from nextbest.api.unseen import FEWEST_UNSEEN, begun
from nextbest.evaluation.target import Stage
from nextbest.journal.format import ServedId
from nextbest.logs.log import Log
from nextbest.runs.folder import stored_request
from nextbest.runs.learned import journal_of
from nextbest.runs.live_folder import Event, LiveFolder
from nextbest.runs.loading import load
from nextbest.runs.spec import Spec
from nextbest.tables.layout import STEP
from nextbest.training.learner import Learner

MOST_STAGES = 12  # the latest; older candidates are too unlike the new one to speak for it
# Of the time that a candidate learned from. A change's estimated moment moves a little each week.
AFTER_THE_CHANGE = 0.75


def can_be_tried(log: Log, spec: Spec, evidence: GateEvidence) -> bool:
    """Random exploration serves single steps, and a cautious step is proved in its own way."""
    several = isinstance(log.actions, Choices) and log.size.longest > 1
    unsafe = evidence.broken or evidence.unchecked
    return several and not (spec.cautious or unsafe or evidence.verdict == "worse")


def tried_stages(
    folder: LiveFolder, log: Log, period: Period, spec: Spec, learner: Learner
) -> tuple[Stage, ...]:
    """The candidates that were learned with these settings, and then followed in this log."""
    if not (trials := folder.trials()[-MOST_STAGES:]) or (journal := journal_of(log)) is None:
        return ()
    settings = spec.model_dump(mode="json", exclude={"columns"})
    settings["learner"] = learner.model_dump(mode="json")
    starts = [each.time.timestamp() for each in trials]
    within = journal.seconds.is_between(period.since, period.until)
    served = journal.table.frame.filter(within).group_by(journal.column("policy")).len()
    decisions = dict(journal.table.collect(served).iter_rows())
    found, followed = [], 0
    for event, start, end in zip(trials, starts, [*starts[1:], math.inf], strict=True):
        own = decisions.get(str(ServedId(str(event.previous), candidate=event.policy)), 0)
        judged = begun(log, start, end)
        if own and _is_current(folder, event, period, settings) and (size := _count(log, judged)):
            found.append((~begun(log, start), judged, size, event.policy))
            followed += own
    if followed < FEWEST_UNSEEN:
        return ()
    total = sum(size for *_, size, _ in found)
    return tuple(
        Stage(
            learned,
            judged,
            max(_count(log, learned), 1) / log.size.episodes,
            size / total,
            load(folder.kept(policy)),
        )
        for learned, judged, size, policy in found
    )


def _is_current(
    folder: LiveFolder, event: Event, period: Period, settings: Mapping[str, Any]
) -> bool:
    time, asked = event.time.timestamp(), stored_request(folder.kept(event.policy))
    alike = all(asked.get("settings", {}).get(name) == each for name, each in settings.items())
    return alike and time - period.since >= AFTER_THE_CHANGE * (time - (event.since or 0))


def _count(log: Log, episodes: pl.Expr) -> int:
    return int(log.parts.select((episodes & (pl.col(STEP) == 0)).sum()).sum().item())
