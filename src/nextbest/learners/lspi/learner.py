"""The lspi learner's settings, and how a log or an environment reaches it."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Literal

from pydantic import Field

from nextbest.learners.lspi.agent import Explorer
from nextbest.learners.lspi.columns import Kind
from nextbest.learners.lspi.fitting import Source, fitted
from nextbest.learners.lspi.samples import Samples
from nextbest.learners.lspi.solve import Solver
from nextbest.learners.lspi.workers import worker_pool
from nextbest.parallel import INLINE
from nextbest.training.agent import Agent, LiveLearner
from nextbest.training.dataset import Dataset
from nextbest.training.learner import DirectLearner, Fitted
from nextbest.training.problem import Problem
from nextbest.training.transitions import Transitions


class LSPI(DirectLearner, LiveLearner):
    name: str = "lspi"
    basis: Kind = "auto"
    degree: int = Field(2, ge=0, le=20)  # of a polynomial
    resolution: int | None = Field(None, ge=1)  # centres or tiles along each column
    tilings: int = Field(8, ge=1)
    damping: float | None = Field(None, ge=0)
    iterations: int | None = Field(None, ge=1)
    solver: Solver = "auto"
    workers: int | None = Field(None, ge=1, le=1024)
    rmax: float | None = None  # on a log, giving it turns R-max on
    visits: int | None = Field(None, ge=1)  # after which R-max knows a state and action
    explore: Literal["rmax", "epsilon"] = "rmax"  # live only

    def fit(self, data: Dataset, seed: int) -> Fitted:
        """The seed is not used: the same log always gives the same weights."""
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
