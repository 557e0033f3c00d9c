"""The way of one decision: a repeat is answered, the row is scored, an action chosen and stored."""

import sqlite3
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from nextbest.errors import InputError
from nextbest.policies.policy import Policy
from nextbest.serving.caps import Caps
from nextbest.serving.decisions import Choose, Entry
from nextbest.serving.experiment import Experiment
from nextbest.serving.history import history_of
from nextbest.serving.messages import Question
from nextbest.serving.metrics import Metrics
from nextbest.serving.run import ServedRun
from nextbest.serving.scoring import ScoredRow, Scorer
from nextbest.serving.trial import ServedTrial
from nextbest.serving.writer import Writer


@dataclass(frozen=True)
class Decider:
    run: ServedRun
    journal: Writer
    metrics: Metrics
    experiment: Experiment | None = None
    caps: Caps = field(default_factory=Caps)
    trial: ServedTrial | None = None
    scorer: Scorer = field(default_factory=Scorer)

    @property
    def watched(self) -> list[ServedRun | Writer | ServedTrial]:
        control = self.experiment and self.experiment.run
        return [each for each in (self.run, self.journal, control, self.trial) if each]

    async def answer(self, question: Question, alone: bool) -> dict[str, Any]:
        """`alone` keeps a long request out of the others' batch."""
        if repeat := self.journal.answered(question):
            return repeat
        live = acting = await self._scored(self.run.policy, question, alone)
        tried = None
        if (trial := self.trial) and (candidate := trial.candidate(live.policy, question)):
            with suppress(InputError):  # a candidate may refuse nothing that the live one takes
                tried = await self._scored(candidate, question, alone)
                acting = tried if trial.has(question) else live
        choose: Choose = acting.entry
        policies: tuple[Policy, ...] = (live.policy,)
        if experiment := self.experiment:
            control, action = None, None
            if experiment.run:
                control = await self._scored(experiment.run.policy, question, alone)
                policies += (control.policy,)
            else:
                action = experiment.callers_action(question, live)
            held = experiment.holds_out(question, live.policy)
            choose = partial(experiment.entry, held, live, acting, control, action)
        if trial and tried:
            choose = partial(trial.entry, choose, live, tried)
        entry = choose(live.available)  # before the journal is locked, as workers take turns there
        stored, answer = await self.journal.queued(partial(self._store, entry, choose, policies))
        if stored:
            self.metrics.decided(stored, live)
        if notices := live.policy.notices(live.row, live.cells, live.available, live.candidates):
            self.metrics.noticed(notices)
            return answer | {"warnings": list(notices.values())}
        return answer

    async def _scored(self, policy: Policy, question: Question, alone: bool) -> ScoredRow:
        row = question.features
        cells = policy.read(row, await history_of(question, policy, self.journal))
        available, candidates = policy.offered(row, question.available, question.candidates)
        outputs = None
        if policy.scores_rows_alone:
            policy.refuse_candidates(candidates)
            outputs = await self.scorer.outputs(policy, cells, alone)
        return ScoredRow(policy, question, row, cells, available, candidates, outputs)

    def _store(
        self, entry: Entry, choose: Choose, policies: tuple[Policy, ...], sql: sqlite3.Connection
    ) -> tuple[Entry | None, dict[str, Any]]:
        """Inside the transaction: no other request, in any worker, comes between these steps."""
        if repeat := self.journal.answered(entry.question):
            return None, repeat
        if not self.caps.each:
            return entry, self.journal.store(entry)
        if left := self.caps.narrowed(sql, policies, entry.available):
            entry = choose(left)  # even if its action is open, since its probability has changed
        answer = self.journal.store(replace(entry, capped=True) if self.caps.full else entry)
        self.caps.count(sql, policies)
        return entry, answer
