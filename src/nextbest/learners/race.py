"""A race: candidates learn from some of the training episodes, and are judged on the others.

The favourite stands unless a paired t-test shows that another's lift is clearly higher.
"""

import json
import math
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field, fields, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
from scipy.special import ndtr, stdtrit

from nextbest.data.log import Log, Parts
from nextbest.data.table import Table
from nextbest.errors import InputError
from nextbest.evaluation.estimators import MARGINAL_DR
from nextbest.evaluation.intervals import plain_interval
from nextbest.evaluation.kinds.registry import served
from nextbest.evaluation.nuisances import Nuisances
from nextbest.files import check_version, write_whole
from nextbest.learners.dataset import Dataset
from nextbest.learners.examples import has_long_episodes
from nextbest.learners.learner import Task, fit, to_policy
from nextbest.learners.registry import build_learner
from nextbest.parallel import stream
from nextbest.policy.policy import Policy
from nextbest.progress import advance, listening

JUDGED = 0.25  # of the training episodes
FEWEST_EPISODES = 40  # so that ten judge
MOST_UNSUPPORTED = 0.02  # of decisions, beyond the favourite's share
MARGIN = 1.5  # standard errors by which a challenger must beat the favourite
OUTRIGHT = 3.0  # the same on long episodes, where a few of them decide an estimate
# Rows that are enough to tell apart candidates which differ by what a user would notice.
LEARNED_ROWS, JUDGED_ROWS = 120_000, 40_000
MOST_GROUPS = 200  # of episodes, whose mean lifts a checkpoint holds
FORMAT_VERSION = 1  # of that checkpoint
OUT_OF_TIME = "the time budget ran out"

Entries = dict[str, dict[str, Any]]  # each candidate's [learner] section, by its name in the race


@dataclass(frozen=True)
class Result:
    """What one candidate achieved."""

    name: str
    rows: int  # learned from
    seconds: float = 0.0
    # The mean lift in each of some groups of episodes, which are the same for every candidate.
    lifts: list[float] = field(default_factory=list)
    unsupported: float = 0.0  # the share of its decisions that the log never tried in such rows
    fault: str = ""  # why it has no lifts

    def beats(self, other: "Result", margin: float) -> bool:
        """Whether it leads by this many standard errors, widened where there are few groups."""
        gaps = np.subtract(self.lifts, other.lifts)
        rounding = 1e-6 * np.abs([self.lifts, other.lifts]).max()
        error = math.hypot(gaps.std(ddof=1) / math.sqrt(len(gaps)), rounding)
        return bool(gaps.mean() > error * stdtrit(len(gaps) - 1, ndtr(margin)))

    def strays_beside(self, other: "Result") -> bool:
        """Whether it leaves the log so much more often that its lift is only a model's word."""
        return self.unsupported > other.unsupported + MOST_UNSUPPORTED


@dataclass(frozen=True)
class RaceOutcome:
    winner: str
    said: str = ""  # how it won, or why there was no race
    outright: bool = False  # whether it won by more than this log's noise could explain
    results: Sequence[Result] = ()

    def standings(self, taken: str, faults: Mapping[str, str]) -> list[dict[str, Any]]:
        """For the report. `taken` was fitted in the end, after the refits in `faults` failed."""
        if not self.results:
            return []
        best = next(each for each in self.results if each.name == taken)

        def outcome(result: Result) -> str:
            if result is best:
                return "chosen"
            if fault := faults.get(result.name, result.fault):
                return fault
            if result.strays_beside(best):
                return f"leaves what the log tried in {result.unsupported:.0%} of rows"
            return "behind" if best.lifts and best.beats(result, MARGIN) else "too close to tell"

        def figures(result: Result) -> dict[str, float | None]:
            if not result.lifts:
                return dict.fromkeys(("lift", "low", "high"))
            lift = plain_interval(np.array(result.lifts))
            return {"lift": lift.value, "low": lift.low, "high": lift.high}

        return [
            {"name": each.name, **figures(each), "seconds": round(each.seconds, 2)}
            | {"rows": each.rows, "outcome": outcome(each)}
            for each in self.results
        ]


def race(task: Task, entries: Entries, seconds: float) -> RaceOutcome:
    """Race the candidates, of which the first is the favourite, for at most about this long."""
    results, long = _run(task, entries, seconds), has_long_episodes(task.data)
    favourite, best = results[0], winner(results, OUTRIGHT if long else MARGIN)
    if best is favourite:
        said = f"No candidate clearly beat {best.name}"
        said += "; on long episodes, estimates seldom can." if long else "."
    else:
        beaten = "had no result" if favourite.fault else "was clearly behind"
        said = f"The race went to {best.name}: the favourite, {favourite.name}, {beaten}."
    if any(result.fault == OUT_OF_TIME for result in results):
        said += " The time budget cut the race short, so another run may choose otherwise."
    outright = not favourite.lifts or best.beats(favourite, OUTRIGHT)
    return RaceOutcome(best.name, said, outright, results)


def winner(results: Sequence[Result], margin: float) -> Result:
    """The first that finished, or the best of those that beat it without leaving the log."""
    first, *others = [result for result in results if result.lifts] or results[:1]
    ahead = (each for each in others if each.beats(first, margin) and not each.strays_beside(first))
    return max(ahead, key=lambda each: sum(each.lifts), default=first)


def failure(error: Exception) -> str:
    """One line, without advice that is meant for someone who chose the learner."""
    said = str(error).strip().split("\n")[0].split("; ")[0].split(". ")[0].rstrip(".")[:160]
    return "failed: " + (
        said if isinstance(error, InputError) else f"{type(error).__name__}: {said}"
    )


def _run(task: Task, entries: Entries, seconds: float) -> list[Result]:
    """A result for each entry. Those that an interrupted run finished are not run again."""
    data, path = task.data, task.workspace.named("race").checkpoint(".json")
    learned, judged = data.log.split(JUDGED, seed=task.seed)
    learned = _portable(learned, min(LEARNED_ROWS, data.block_rows), task.seed)
    done = {each.name: each for each in _load(path) if each.rows == learned.size.rows}
    spent = sum(result.seconds for result in done.values())
    deadline = min(task.deadline, time.monotonic() + seconds - spent)
    waiting = [name for name in entries if name not in done]

    def jobs() -> Iterator[tuple[dict[str, Any], float]]:
        for name in waiting:
            advance(f"Racing {name}")
            yield entries[name], deadline - time.monotonic()

    attempt = partial(_attempt, data=Dataset(learned, data.problem), seed=task.seed)
    rows = min(JUDGED_ROWS, data.block_rows)
    nuisances = Nuisances(judged, data.problem.gamma, task.seed, data.executor, rows=rows)
    for name, (policy, took) in zip(waiting, stream(data.executor, attempt, jobs()), strict=True):
        done[name] = _judged(Result(name, learned.size.rows, took), policy, nuisances)
        if path:
            results = [asdict(each) for each in done.values()]
            write_whole(path, json.dumps({"format_version": FORMAT_VERSION, "results": results}))
    return [done[name] for name in entries]


def _attempt(
    job: tuple[dict[str, Any], float], data: Dataset, seed: int
) -> tuple[Policy | str, float]:
    """A policy or why there is none, and the seconds taken. This may run on another machine."""
    (entry, allowed), started = job, time.monotonic()
    if allowed <= 0:
        return OUT_OF_TIME, 0.0
    try:
        with listening(lambda *_: None):
            fitted = fit(build_learner(entry), Task(data, seed, deadline=started + allowed))
        if time.monotonic() > started + allowed:  # it wound down early, at no repeatable point
            return OUT_OF_TIME, time.monotonic() - started
        return to_policy(fitted, data), time.monotonic() - started
    except Exception as error:  # whatever one candidate does, the race goes on
        return failure(error), time.monotonic() - started


def _judged(result: Result, policy: Policy | str, nuisances: Nuisances) -> Result:
    """With the policy's lifts, by the verdict's own estimator."""
    if isinstance(policy, str):
        return replace(result, fault=policy)
    started = time.monotonic()
    try:
        with listening(lambda *_: None):
            target = served(policy, nuisances.log)
            lifts = nuisances.lifts(target, MARGINAL_DR)
            unsupported = float(nuisances.table(target).actions.unsupported.mean())
    except Exception as error:
        return replace(result, fault=failure(error))
    result = replace(result, seconds=result.seconds + time.monotonic() - started)
    if len(lifts) < 2 or not np.isfinite(lifts).all():
        return replace(result, fault="the log cannot judge it")
    groups = min(len(lifts), MOST_GROUPS)
    means = np.bincount(np.arange(len(lifts)) % groups, lifts) * groups / len(lifts)
    return replace(result, lifts=means.tolist(), unsupported=unsupported)


def _portable(log: Log, rows: int, seed: int) -> Log:
    """A sample that holds no file, so that a cluster's workers can be sent it."""
    parts = Parts((log.sample(rows, seed).lazy(),))
    return replace(log, table=Table(log.table.name, pl.LazyFrame(), ()), parts=parts)


def _load(path: Path | None) -> list[Result]:
    if not (path and path.exists()):
        return []
    try:
        stored = json.loads(path.read_bytes())
        check_version(path, stored.get("format_version"), FORMAT_VERSION)
        return [Result(*(each[f.name] for f in fields(Result))) for each in stored["results"]]
    except InputError:
        raise
    except (ValueError, TypeError, KeyError, AttributeError):
        raise InputError(f"{path} is damaged. Start again with --overwrite.") from None
