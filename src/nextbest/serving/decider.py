"""One request, from its parsed body to its commit.

Requests that arrive together are scored in one run of the model, which costs little more than one
row does, and are stored in one transaction (group commit). Each is answered once that commits.
"""

import asyncio
import sqlite3
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple, TypeVar

from nextbest.errors import InputError
from nextbest.journal.journal import Journal
from nextbest.journal.records import Answer, Outcome, Question
from nextbest.journal.sqlite import PATIENCE, RETRY_SECONDS, is_locked
from nextbest.operations.deployment import Deployment
from nextbest.outputs import MONITOR
from nextbest.policy.features.blocks import Cells
from nextbest.policy.features.graph import Feed
from nextbest.policy.mixture import Component, ScoredRow
from nextbest.policy.policy import Policy
from nextbest.progress import note
from nextbest.serving.messages import RefusalError
from nextbest.serving.metrics import Metrics

RELOAD_SECONDS = 0.2  # between checks of the run folders

Waiting = list[tuple[Cells, asyncio.Future[Feed]]]

WATCH_SECONDS = 0.1  # between checks that the journal is still in its place

T = TypeVar("T")


class Decider:
    """Answers requests with the mixture that is in service, and journals them."""

    def __init__(self, deployment: Deployment, journal: Journal) -> None:
        self.deployment, self.journal = deployment, journal
        self.commits = GroupCommit(journal)
        self.metrics = Metrics(deployment.live.folder / MONITOR)
        self._scorer = BatchScorer()

    async def answer(self, question: Question, alone: bool = False) -> Answer:
        """Decide a request, and return the answer once it is committed.

        A retry gets its stored answer. Otherwise every policy of the mixture scores the row, since
        the journal records each one's probability of the action. One of them is assigned the
        episode, and draws the action. If a cap has closed some actions by the time of the commit,
        the journal has it draw again among the rest.

        `alone` scores the request by itself, and not in a batch.
        """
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
        """Read a request as one policy does, with its episode's history, and run the model."""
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
            outputs = policy.beside(await self._scorer.outputs(policy, cells, alone), cells)
        return ScoredRow(component, cells, available, candidates, outputs)


class BatchScorer:
    """Collects the rows of one turn of the event loop, and runs each policy's model once."""

    def __init__(self) -> None:
        self._waiting: dict[Policy, Waiting] = {}  # several in an experiment, or after a swap

    def outputs(self, policy: Policy, cells: Cells, alone: bool = False) -> asyncio.Future[Feed]:
        """Return the model's outputs for one row. `alone` keeps it out of the batch."""
        loop = asyncio.get_running_loop()
        answer = loop.create_future()
        if alone:
            answer.set_result(policy.session.run(policy.manifest.encoder.pack_row(cells)))
            return answer
        if policy not in self._waiting:
            loop.call_soon(self._run, policy)
        self._waiting.setdefault(policy, []).append((cells, answer))
        return answer

    def _run(self, policy: Policy) -> None:
        rows, answers = zip(*self._waiting.pop(policy), strict=True)
        try:
            outputs = policy.session.run(policy.manifest.encoder.pack_rows(rows))
        except Exception as error:  # nobody may be left waiting
            for answer in answers:
                if not answer.done():
                    answer.set_exception(error)
            return
        for row, answer in enumerate(answers):
            if not answer.done():
                answer.set_result({name: values[row : row + 1] for name, values in outputs.items()})


class Job(NamedTuple):
    write: Callable[[], Any]
    answer: asyncio.Future[Any]
    since: float


class GroupCommit:
    """Commits on the event loop itself, so the requests that queue meanwhile are the next group.

    A thread would overlap the two, but would fight for the interpreter's lock at every row. Open
    the journal with no patience: a locked one is retried here, without blocking the loop.
    """

    def __init__(self, journal: Journal) -> None:
        self.journal = journal
        self.fault: str | None = None  # why the last commit failed
        self._jobs: list[Job] = []

    def submit(self, write: Callable[[], T]) -> asyncio.Future[T]:
        """Run one request's write in the next transaction. The result comes after the commit."""
        loop = asyncio.get_running_loop()
        if not self._jobs:
            loop.call_soon(self._commit)
        self._jobs.append(Job(write, loop.create_future(), time.monotonic()))
        return self._jobs[-1].answer

    async def probe(self) -> None:
        """Try a commit, to update `fault`. A service that is taken out of use gets no other."""
        with suppress(RefusalError):
            await self.submit(self.journal.touch)

    async def watch(self) -> None:
        """Notice a moved or deleted journal even while no request comes."""
        while True:
            await asyncio.sleep(WATCH_SECONDS)
            if not self.journal.keep_pinned():
                await self.probe()

    def _commit(self) -> None:
        jobs, self._jobs = self._jobs, []
        try:
            with self.journal.transaction():
                results = [_attempt(job.write) for job in jobs]
        except (sqlite3.Error, OSError, InputError) as error:
            if isinstance(error, sqlite3.Error) and is_locked(error):
                overdue = time.monotonic() - PATIENCE
                self._jobs = [job for job in jobs if job.since > overdue]
                jobs = [job for job in jobs if job.since <= overdue]
                if self._jobs:
                    asyncio.get_running_loop().call_later(RETRY_SECONDS, self._commit)
            if jobs:
                self._report(str(error).rstrip("."))
            detail = f"The journal cannot be written ({self.fault}). Nothing was stored; try again."
            results = [RefusalError(503, detail) for _ in jobs]
        else:
            self._report(None)
        for job, result in zip(jobs, results, strict=True):
            if not job.answer.done():
                failed = isinstance(result, Exception)
                (job.answer.set_exception if failed else job.answer.set_result)(result)

    def _report(self, fault: str | None) -> None:
        if fault and fault != self.fault:
            note(f"warning: {self.journal.path} cannot be written ({fault}), so requests get 503.")
        elif self.fault and not fault:
            note(f"{self.journal.path} can be written again.")
        self.fault = fault


def _attempt(write: Callable[[], Any]) -> Any:
    """A fault of one request is its own answer. A fault of the journal fails the whole group."""
    try:
        return write()
    except sqlite3.Error:
        raise
    except Exception as error:
        return error
