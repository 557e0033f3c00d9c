"""A policy that is priced on a rare outcome seeks out the rows that were lucky in it.

So the log flatters that policy. To undo this, each use is split into the linear model's fitted
values and its residuals. What the prices find in the errors of the former is estimated as a
covariance penalty (Efron, 2004), by a bootstrap. Of the latter, the learner sees one half
and the audit the other.
"""

from dataclasses import dataclass, replace

import numpy as np
import polars as pl

from nextbest.arrays import Floats
from nextbest.limited.plan import Plan
from nextbest.logs.log import Log
from nextbest.models.linear import by_group
from nextbest.policies.market import Market
from nextbest.policies.samplers import Sampler
from nextbest.tables.layout import ROW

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
        error = np.sqrt(flow.influence(plan.forecast) ** 2 @ plain**2)
        self.hidden = self._share * error  # the standard error that fitted values do not show
        blind = flow.encoder.width > flow.encoder.dense
        self.roughness = (BLIND_ROUGHNESS if blind else ROUGHNESS) * plan.accounts.sizes
        trust = self._trust = self.roughness**2 / (self.roughness**2 + error**2)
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
