"""Check a priced policy against the log, since prices fitted to a model's own word are optimistic.

A policy that is priced on a rare outcome also seeks out the rows that were lucky in it, so the log
flatters it. To undo this, each use is split into the linear model's fitted values and its
residuals. The optimism in the former is estimated by a bootstrap, as a covariance penalty (Efron,
2004). Of the latter, the learner sees one half and the audit the other.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np
import polars as pl

from nextbest import memory
from nextbest.arrays import Floats
from nextbest.data.layout import ROW
from nextbest.data.log import Log
from nextbest.evaluation.intervals import ONE_ERROR, Mean, Term
from nextbest.evaluation.kinds.registry import served
from nextbest.evaluation.nuisances import Nuisances
from nextbest.evaluation.scores import Scores, Tables
from nextbest.learners.learner import Task
from nextbest.learners.limited.accounts import Accounts
from nextbest.learners.limited.plan import Plan
from nextbest.learners.limited.uses import counted
from nextbest.models.linear import by_group
from nextbest.policy.limits import margin
from nextbest.policy.market import Market
from nextbest.policy.policy import Policy
from nextbest.policy.samplers import Sampler

# As a share of a limit, about how far off the linear model of one decision's outcome is: where it
# sees every column, and where it is blind to some, such as a label with hundreds of values.
ROUGHNESS, BLIND_ROUGHNESS = 0.04, 0.15
DRAWS = 32  # each row gets one of them, and their mean is then good to a few percent
SEED = 7919  # not a usual one, whose draws a simulated log would share


@dataclass(frozen=True)
class BootstrapErrors:
    """Errors that the linear model might as well have made."""

    scores: Floats  # [row, action]
    uses: Floats  # [row, limit, action], of the model that the policy goes by
    audited: Floats  # the same, of the plain model, which the audit goes by

    def optimism(self, market: Market, prices: Floats, sampler: Sampler) -> Floats:
        """How much more of each limit the policy at these prices uses than the log shows."""
        priced, nudge = market.priced(prices), (self.scores - prices @ self.uses) / 2
        up, down = (sampler.probabilities(priced + n, market.available) for n in (nudge, -nudge))
        return replace(market, uses=self.audited).used(down - up)


class Noise:
    """Each list has an item for each limit. A count has no residuals, and stays as it is."""

    def __init__(self, plan: Plan, log: Log) -> None:
        self._plan, flow = plan, plan.flow
        self._share = len(flow.rows) / log.size.decisions  # that the model was fitted on
        plain, shrunk = flow.ridge.plain_residuals[:, flow.uses], flow.ridge.residuals[:, flow.uses]
        influence, rough = flow.influence(plan.forecast), flow.smoothed_off
        variance = influence**2 @ plain**2
        for place, rate in flow.rates.items():
            variance[place] += rate.influence(influence) ** 2 @ rough[:, place] ** 2
        # From here on, residuals are those of the outcomes as they were logged.
        plain, shrunk, error = plain + rough, shrunk + rough, np.sqrt(variance)
        unsmoothed = np.sqrt(influence**2 @ plain**2)  # the error that those would give
        self.hidden = self._share * error  # the standard error that fitted values do not show
        blind = flow.encoder.width > flow.encoder.dense
        self.roughness = (BLIND_ROUGHNESS if blind else ROUGHNESS) * plan.accounts.sizes
        trust = self._trust = self.roughness**2 / (self.roughness**2 + unsmoothed**2)
        half = 2 * np.random.default_rng(SEED).integers(2, size=(len(flow.rows), 1))
        self.learned = self._uses_less((1 - trust * half) * shrunk)  # what the learner pays for
        # The audit's two parts of each use.
        self.fitted = self._uses_less(plain)
        self.unlearned = list(map(self._of_rows, ((2 - half) * plain).T))

    def luck(self, rows: pl.DataFrame) -> BootstrapErrors:
        """For labels. Residuals are dealt anew among an action's rows, as lucky ones show none."""
        flow, ridge, random = self._plan.flow, self._plan.flow.ridge, np.random.default_rng(SEED)
        hinges, carried = flow.hinges_of(rows), self._plan.forecast.carried
        actions, trust = flow.taken.shape[1], np.append(1, self._trust)
        groups, dealt = by_group(flow.taken.argmax(axis=1), actions), ridge.plain_residuals.copy()
        decided, audited = np.zeros((2, len(rows), flow.uses.stop, actions))
        for draw in range(DRAWS):
            for group in groups:
                dealt[group] = ridge.plain_residuals[random.choice(group, len(group))]
            signs = random.choice([-1, 1], len(dealt))
            for place, rate in flow.rates.items():
                dealt[:, 1 + place] += rate.smoothed(signs * flow.smoothed_off[:, place])
            plain, own = ridge.solver @ dealt, slice(draw, None, DRAWS)
            learned = trust * plain + (1 - trust) * ridge.shrunk(plain)
            for found, errors in ((decided, learned), (audited, plain)):
                found[own] = np.tensordot(hinges[own], flow.by_action(carried @ errors), 1)
        return BootstrapErrors(
            decided[:, 0], decided[:, flow.uses], self._share * audited[:, flow.uses]
        )

    def _uses_less(self, values: Floats) -> list[pl.Expr]:
        pairs = zip(self._plan.accounts.uses, values.T, strict=True)
        return [use - self._of_rows(own) if own.any() else use for use, own in pairs]

    def _of_rows(self, values: Floats) -> pl.Expr:
        """0 in the rows of a large log that the model did not see."""
        return pl.col(ROW).replace_strict(self._plan.flow.rows[ROW], pl.Series(values), default=0.0)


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
            return counted(scores, known, accounts, accounts.ledger.per_cost[place]).policy.value, 0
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
