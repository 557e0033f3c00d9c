"""One request: score it in a batch, let the mixture decide, and store it in a shared commit."""

import asyncio
from contextlib import suppress
from functools import partial

from nextbest.errors import InputError
from nextbest.journal.journal import Journal
from nextbest.journal.records import Answer, Outcome, Question
from nextbest.outputs import MONITOR
from nextbest.policies.mixture import Component, ScoredRow
from nextbest.runs.deployment import Deployment
from nextbest.serving.commits import GroupCommit
from nextbest.serving.metrics import Metrics
from nextbest.serving.scoring import Scorer

RELOAD_SECONDS = 0.2  # between checks of the run folders


class Decider:
    def __init__(self, deployment: Deployment, journal: Journal) -> None:
        self.deployment, self.journal = deployment, journal
        self.commits = GroupCommit(journal)
        self.metrics = Metrics(deployment.live.folder / MONITOR)
        self._scorer = Scorer()

    async def answer(self, question: Question, alone: bool = False) -> Answer:
        """Decide, and return once that is committed. `alone` scores the request by itself."""
        if repeat := self.journal.answer_to(question):
            return repeat
        mixture, candidate, control = self.deployment.mixture, None, None
        live = await self._scored(mixture.live, question, alone)
        if mixture.candidate and question.episode is not None:
            with suppress(InputError):  # a request that only the candidate refuses skips the trial
                candidate = await self._scored(mixture.candidate, question, alone)
        if mixture.control:
            control = await self._scored(mixture.control, question, alone)
        # Decide before the journal is locked, since workers take turns there.
        entry = mixture.assign(question, live, control, candidate).decide(live.available)
        store = partial(self.journal.add_decisions, [entry])
        [(answer, repeated)] = await self.commits.submit(store)
        policy, row = mixture.live.policy, question.features
        if not repeated:
            self.metrics.decided(answer, entry.policy.description.actions)
            self.metrics.read(policy.manifest, row, live.cells)
        if notices := policy.notices(row, live.cells, live.available, live.candidates):
            self.metrics.noticed(notices)
            return answer | {"warnings": list(notices.values())}
        return answer

    async def reward(self, outcome: Outcome) -> bool:
        """Store an outcome, and return whether it was a duplicate."""
        return (await self.commits.submit(partial(self.journal.add_outcomes, [outcome])))[0]

    async def watch(self) -> None:
        """Take up new policies, loading them in a thread so that requests go on."""
        while True:
            await asyncio.sleep(RELOAD_SECONDS)
            if self.deployment.is_stale:
                await asyncio.to_thread(self.deployment.reload)

    async def _scored(self, component: Component, question: Question, alone: bool) -> ScoredRow:
        policy, row, history = component.policy, question.features, None
        if policy.manifest.history and question.episode is not None:
            if not self.journal.has_episode_index:
                await self.commits.submit(self.journal.index_episodes)
            history = self.journal.history(str(question.episode), policy.manifest.history.steps)
        cells = policy.read(row, history)
        available, candidates = policy.offered(row, question.available, question.candidates)
        outputs = None
        if policy.scores_rows_alone:
            policy.refuse_candidates(candidates)
            outputs = await self._scorer.outputs(policy, cells, alone)
        return ScoredRow(component, cells, available, candidates, outputs)
