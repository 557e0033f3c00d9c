"""Heats: candidates learn from some of the training episodes, and are judged on the others."""

import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial

import numpy as np
import polars as pl

from nextbest.auto.field import Entry
from nextbest.auto.results import Result, grouped, load_results, save_results
from nextbest.errors import InputError
from nextbest.evaluation.estimators import MARGINAL_DR
from nextbest.evaluation.kinds.registry import served
from nextbest.evaluation.nuisances import Nuisances
from nextbest.learners.registry import parse_learner
from nextbest.logs.log import Log, Parts
from nextbest.parallel import stream
from nextbest.policies.policy import Policy
from nextbest.progress import advance, listening
from nextbest.tables.table import Table
from nextbest.training.dataset import Dataset
from nextbest.training.fit import fit, to_policy
from nextbest.training.task import Task

JUDGED = 0.25  # of the training episodes
JUDGED_ROWS = 40_000  # enough to tell apart candidates that differ by what a user would notice
USUAL_WIDTH = 32  # slots and actions
OUT_OF_TIME = "the time budget ran out"


def rows_for(data: Dataset, rows: int) -> int:
    """Fewer where rows are wide, so that a race takes about as long on any log."""
    width = data.problem.encoder.width + min(data.problem.action_count, 100)
    return min(rows, data.block_rows, max(rows * USUAL_WIDTH // width, rows // 5))


def failure(error: Exception) -> str:
    """One line, without advice that is meant for someone who chose the learner."""
    said = str(error).strip().split("\n")[0].split("; ")[0].split(". ")[0].rstrip(".")[:160]
    return "failed: " + (
        said if isinstance(error, InputError) else f"{type(error).__name__}: {said}"
    )


def attempt(job: tuple[Entry, float], data: Dataset, seed: int) -> tuple[Policy | str, float]:
    """A policy or why there is none, and the seconds taken. This may run on another machine."""
    (entry, allowed), started = job, time.monotonic()
    if allowed <= 0:
        return OUT_OF_TIME, 0.0
    try:
        with listening(lambda *_: None):
            fitted = fit(parse_learner(entry), Task(data, seed, deadline=started + allowed))
        if time.monotonic() > started + allowed:  # it wound down early, at no repeatable point
            return OUT_OF_TIME, time.monotonic() - started
        return to_policy(fitted, data), time.monotonic() - started
    except Exception as error:  # whatever one candidate does, the race goes on
        return failure(error), time.monotonic() - started


class Race:
    def __init__(self, task: Task, entries: Mapping[str, Entry], seconds: float) -> None:
        self.task, self.entries = task, entries
        self.learned, self.judged = task.data.log.split(JUDGED, seed=task.seed)
        self.path = task.workspace.named("race").checkpoint(".json")
        self.results = load_results(self.path)
        spent = sum(result.seconds for result in self.results)
        self.deadline = min(task.deadline, time.monotonic() + seconds - spent)

    @cached_property
    def nuisances(self) -> Nuisances:
        data = self.task.data
        rows = rows_for(data, JUDGED_ROWS)
        return Nuisances(self.judged, data.problem.gamma, self.task.seed, data.executor, rows=rows)

    def heat(self, number: int, names: Sequence[str], rows: int) -> list[Result]:
        """A result for each name. Those that an earlier run finished are not run again."""
        done = {result.name: result for result in self.results if result.heat == number}
        if waiting := [name for name in names if name not in done]:
            data = Dataset(_portable(self.learned, rows, self.task.seed), self.task.data.problem)

            def jobs() -> Iterator[tuple[Entry, float]]:
                for name in waiting:
                    advance(f"Racing {name}")
                    yield self.entries[name], self.deadline - time.monotonic()

            run = partial(attempt, data=data, seed=self.task.seed)
            attempts = stream(self.task.data.executor, run, jobs())
            for name, (policy, seconds) in zip(waiting, attempts, strict=True):
                done[name] = self._judged(Result(name, number, data.log.size.rows, seconds), policy)
                self.results.append(done[name])
                save_results(self.path, self.results)
        return [done[name] for name in names]

    def _judged(self, result: Result, policy: Policy | str) -> Result:
        if isinstance(policy, str):
            return replace(result, fault=policy)
        started = time.monotonic()
        try:
            with listening(lambda *_: None):
                target = served(policy, self.judged)
                lifts = self.nuisances.lifts(target, MARGINAL_DR)
                unsupported = float(self.nuisances.table(target).actions.unsupported.mean())
        except Exception as error:
            return replace(result, fault=failure(error))
        result = replace(result, seconds=result.seconds + time.monotonic() - started)
        if len(lifts) < 2 or not np.isfinite(lifts).all():
            return replace(result, fault="the log cannot judge it")
        return replace(result, lifts=grouped(lifts), unsupported=unsupported)


def _portable(log: Log, rows: int, seed: int) -> Log:
    """A sample that holds no file, so that a cluster's workers can be sent it."""
    parts = Parts((log.sample(rows, seed).lazy(),))
    return replace(log, table=Table(log.table.name, pl.LazyFrame(), ()), parts=parts)
