"""Prices that are fitted to a model's own word are optimistic, so the log has the last one."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np
import polars as pl

from nextbest import memory
from nextbest.arrays import Floats
from nextbest.evaluation.intervals import ONE_ERROR, Mean, Term
from nextbest.evaluation.kinds.registry import served
from nextbest.evaluation.nuisances import Nuisances
from nextbest.evaluation.scores import Scores, Tables
from nextbest.limited.accounts import Accounts
from nextbest.limited.noise import Noise
from nextbest.limited.uses import counted
from nextbest.policies.limits import margin
from nextbest.policies.policy import Policy
from nextbest.training.task import Task

MODELLED_ROWS = 50_000  # that the audit's models are fitted on; its sums take every row
MOST_AUDITS = 4
RESPONSES = (0.5, 3.0)  # the least and the most that a model's slope is multiplied by
AGREED = 0.06  # of a limit: after a smaller step, another audit would find only its own noise
CLEAR = 2  # standard errors, past which residuals show what the linear model has missed


@dataclass(frozen=True)
class Audit:
    """One policy on the log, by the doubly robust estimate."""

    used: Floats  # of each limit, in an episode
    error: Floats  # its standard error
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
    noise: Noise

    @cached_property
    def nuisances(self) -> Nuisances:
        data = self.task.data
        cells = data.log.actions.count * len(self.accounts.limits)
        rows = min(MODELLED_ROWS, memory.SAMPLE // cells)
        return Nuisances(data.log, data.problem.gamma, self.task.seed, data.executor, rows=rows)

    def converge(self, policy: Policy, step: Step) -> Policy:
        """The last policy, which notes how well each use was measured."""
        sizes, rooms = self.accounts.sizes, self.accounts.ledger.rooms
        for _ in range(MOST_AUDITS):
            scores = Scores(self.nuisances, served(policy, self.nuisances.log))
            used, error = np.transpose([self._use(scores, k) for k in range(len(sizes))])
            table = scores.tables["policy"]
            visits = table.decisions.weight * table.state_ratio.clip(1e-3)
            policy, moved = step(Audit(used, error, rooms - sizes * margin(error / sizes), visits))
            if (np.abs(moved) < np.maximum(AGREED * sizes, error)).all():
                break
        prices, errors = policy.manifest.prices, tuple((error / sizes).tolist())
        assert prices is not None
        return policy.revised(prices=prices.model_copy(update={"errors": errors}))

    def _use(self, scores: Scores, place: int) -> tuple[float, float]:
        """An estimate and its standard error.

        The linear model's fitted values pool many rows, so they are far steadier than a rare
        outcome. The residuals are added as far as they are more than noise.
        """
        accounts, noise = self.accounts, self.noise
        if accounts.is_certain(accounts.limits[place]):
            known = np.append(accounts.ledger.known[0, place], 0)
            return counted(scores, known).policy.value, 0
        sums = scores.outcomes({"": noise.fitted[place]}, gamma=1)[""]
        fitted, error = _with_error(sums.policy)
        if not (hidden := noise.hidden[place]):
            return fitted, error
        left, spread = _with_error(scores.summed(partial(_reweighed, noise.unlearned[place])))
        chance = max(spread**2 - hidden**2, hidden**2)  # the fit has taken some of their noise
        real = max(noise.roughness[place] ** 2, left**2 - CLEAR**2 * chance)
        believed = real / (real + chance)
        return fitted + believed * left, np.sqrt(error**2 + hidden**2 + believed**2 * chance)


def _reweighed(residual: pl.Expr, tables: Tables) -> Mean:
    """The policy's total of what no model would predict."""
    table = tables["policy"]
    seen, weights = table.decisions.earning(residual), table.marginal_ratio * table.tilt
    return Term(seen.per_episode(weights * seen.reward), weights, seen.reward).summed(seen)


def _with_error(mean: Mean) -> tuple[float, float]:
    found = mean.estimate(ONE_ERROR)
    return mean.value, ((found.high or 0) - (found.low or 0)) / 2
