"""The learner `lspi`: how a log or an environment reaches it."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from nextbest.learners.examples import has_long_episodes
from nextbest.learners.lspi.agent import Explorer
from nextbest.learners.lspi.fitting import Source, fitted
from nextbest.learners.lspi.samples import Samples
from nextbest.learners.lspi.settings import LSPISettings
from nextbest.learners.lspi.workers import worker_pool
from nextbest.parallel import INLINE
from nextbest.training.agent import Agent, LiveLearner
from nextbest.training.dataset import Dataset
from nextbest.training.learner import Fitted
from nextbest.training.problem import Problem
from nextbest.training.task import Task
from nextbest.training.transitions import Transitions

UNSETTLED = "LSPI did not settle, so the policy takes one step of improvement on the old rule."


class LSPI(LSPISettings, LiveLearner):
    """Least-squares policy iteration (Lagoudakis and Parr, 2003)."""

    def likely_stage_learner(self, data: Dataset) -> None:
        """One fit already uses every core."""

    def fit(self, task: Task) -> Fitted:
        """The seed is not used: the same log always gives the same weights."""
        data = task.data
        if self.rmax is not None:  # what was never tried is then the best, and rewards stay put
            data = replace(data, problem=replace(data.problem, tried=None, offset=0.0))
        sample = _centred(data.transitions(), data.problem)

        def blocks() -> Iterator[Samples]:
            return (_centred(block.take(), data.problem) for block in data.blocks())

        source = Source(sample, blocks if len(sample) < data.log.size.transitions else None)
        with worker_pool(None if data.executor is INLINE else data.executor, self.workers) as pool:
            found = fitted(self, data.problem, source, pool)
            as_asked = self.iterations or self.rmax is not None or found.details["basis"] != "terms"
            if as_asked or found.details["status"] == "converged" or not has_long_episodes(data):
                return found
            # Errors in the values of actions that the log seldom took feed on themselves. The old
            # rule's own values need none of those, and acting on them still improves on it.
            found = fitted(self, data.problem, Source(_as_logged(data)), pool)
            return replace(found, stopped=UNSETTLED)

    def agent(self, problem: Problem, seed: int) -> Agent:
        return Explorer(self, problem, seed)


def _as_logged(data: Dataset) -> Samples:
    """With only the logged action open in each next state, so that LSTDQ values the old rule."""
    block = data.sample()
    batch, taken = block.take(), block.seen["available"].copy()
    taken[block.here] = batch.action[:, None] == np.arange(data.problem.action_count)
    return _centred(batch._replace(next_available=taken[block.there]), data.problem)


def _centred(batch: Transitions, problem: Problem) -> Samples:
    """Damping then draws values towards the usual value, and not towards 0."""
    return Samples(
        batch.state,
        batch.action,
        batch.reward - (1 - batch.discount) * problem.offset,
        batch.discount,
        batch.next_state,
        weight=batch.weight,
        available=batch.available,
        next_available=batch.next_available,
    )
