"""The learner `lspi`: how a log or an environment reaches it."""

from collections.abc import Iterator
from dataclasses import replace

from nextbest.learners.lspi.agent import Explorer
from nextbest.learners.lspi.fitting import Source, fitted
from nextbest.learners.lspi.samples import Samples
from nextbest.learners.lspi.settings import LSPISettings
from nextbest.learners.lspi.workers import worker_pool
from nextbest.parallel import INLINE
from nextbest.training.agent import Agent, LiveLearner
from nextbest.training.learner import Fitted
from nextbest.training.problem import Problem
from nextbest.training.task import Task
from nextbest.training.transitions import Transitions


class LSPI(LSPISettings, LiveLearner):
    """Least-squares policy iteration (Lagoudakis and Parr, 2003)."""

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
            return fitted(self, data.problem, source, pool)

    def agent(self, problem: Problem, seed: int) -> Agent:
        return Explorer(self, problem, seed)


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
