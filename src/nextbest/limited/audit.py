"""Prices that are fitted to a model's own word are optimistic, so the log has the last one."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from nextbest import memory
from nextbest.arrays import Floats
from nextbest.evaluation.judge import Judge
from nextbest.evaluation.ladder import ONE_ERROR
from nextbest.evaluation.targets.kinds import served
from nextbest.limited.accounts import Accounts
from nextbest.limited.uses import counted
from nextbest.policies.policy import Policy
from nextbest.training.task import Task

MODELLED_ROWS = 50_000  # that the audit's models are fitted on; its sums take every row
MOST_AUDITS = 4
RESPONSES = (0.5, 3.0)  # the least and the most that a model's slope is multiplied by
AGREED = 0.06  # of a limit: after a smaller step, another audit would find only its own noise
# A limit may be passed by this share on one log in ten. Where the estimate is too noisy to promise
# that, the aim is lowered, but never so far that a limit that binds is left much unused.
ALLOWED, ONE_IN_TEN, MOST_MARGIN = 0.04, 1.28, 0.05


@dataclass(frozen=True)
class Audit:
    """One policy on the log, by the doubly robust estimate."""

    used: Floats  # of each limit, in an episode
    aim: Floats  # the most that it should be
    visits: Floats  # for each of the auditor's rows, how many of the policy's decisions it is


# From an audit of the last policy: the next one, and how far that should move each use.
Step = Callable[[Audit], tuple[Policy, Floats]]


class Strides:
    """The secant method's correction: how far each use really moves, for what a model expects."""

    def __init__(self, sizes: Floats) -> None:
        self._least, self._response = AGREED * sizes, np.ones(len(sizes))
        self._used = self._expected = np.zeros(len(sizes))

    def response(self, used: Floats) -> Floats:
        told = np.abs(self._expected) > self._least
        found = (used - self._used) / np.where(told, self._expected, 1)
        self._response, self._used = np.where(told, found.clip(*RESPONSES), self._response), used
        return self._response

    def taken(self, expected: Floats) -> Floats:
        """Note a step, and give how far it should really move each use."""
        self._expected = expected
        return expected * self._response


@dataclass(frozen=True)
class Auditor:
    accounts: Accounts
    task: Task

    @cached_property
    def judge(self) -> Judge:
        data = self.task.data
        cells = data.log.actions.count * len(self.accounts.limits)
        rows = min(MODELLED_ROWS, memory.SAMPLE // cells)
        return Judge(data.log, data.problem.gamma, self.task.seed, data.executor, rows=rows)

    def converge(self, policy: Policy, step: Step) -> Policy:
        sizes, rooms = self.accounts.sizes, self.accounts.ledger.rooms
        for _ in range(MOST_AUDITS):
            used, error, visits = self._estimates(policy)
            margin = np.clip(ONE_IN_TEN * error - ALLOWED * sizes, 0, MOST_MARGIN * sizes)
            policy, moved = step(Audit(used, rooms - margin, visits))
            if (np.abs(moved) < np.maximum(AGREED * sizes, error)).all():
                break
        return policy

    def _estimates(self, policy: Policy) -> tuple[Floats, Floats, Floats]:
        """Each use and its standard error, and the visits."""
        comparison = self.judge.compare(served(policy, self.judge.log))
        used, error = np.zeros((2, len(self.accounts.limits)))
        for place, limit in enumerate(self.accounts.limits):
            if self.accounts.is_certain(limit):
                known = self.accounts.ledger.known[0, place]
                used[place] = counted(comparison, np.append(known, 0)).policy.value
                continue
            mean = comparison.outcomes({"": self.accounts.uses[place]}, gamma=1)[""].policy
            found, used[place] = mean.estimate(ONE_ERROR), mean.value
            error[place] = ((found.high or 0) - (found.low or 0)) / 2
        table = comparison.sample["policy"].table
        return used, error, table.seen.weight * table.nuisances.state_ratio.clip(1e-3)
