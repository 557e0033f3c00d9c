"""What each logged decision cost, and what it used of each limit."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import polars as pl

from nextbest.arrays import Floats
from nextbest.data.actions.space import ActionSpace
from nextbest.data.layout import ACTION, METRIC, REWARD, ROW, STEP, WEIGHT
from nextbest.data.log import Log, Parts
from nextbest.errors import InputError
from nextbest.policy.limits import COST, Costs, Ledger, Limit, check_terms, column_costs, cost_of


@dataclass(frozen=True)
class Accounts:
    log: Log  # with the limits' columns among its metrics
    actions: ActionSpace  # the log's, and then any others that costs and limits may name
    costs: Costs
    limits: Sequence[Limit]

    @classmethod
    def of(
        cls,
        log: Log,
        costs: Costs,
        limits: Sequence[Limit],
        known: ActionSpace | None = None,
    ) -> "Accounts":
        """`known` are a run's actions, which a later log need not all have taken."""
        actions = log.actions.including(known) if known else log.actions
        check_terms(actions, costs, limits)
        accounts = cls(log, actions, costs, limits)
        for name in accounts.column_costs:
            blanks = log.parts.where(
                pl.col(ACTION).is_not_null() & ~pl.col(name).is_finite().fill_null(False)
            )
            for (row,) in blanks.select(pl.min(ROW)).drop_nulls().sort(ROW).iter_rows():
                log.table.refuse(row, f'"{name}" is blank, but --costs goes by it. Fill it in.')
        return accounts

    @cached_property
    def column_costs(self) -> dict[str, Floats]:
        return column_costs(self.actions, self.costs, self.log.features)

    @property
    def cost(self) -> pl.Expr:
        """What each logged decision cost."""
        by_row = (_by_action(each) * pl.col(name) for name, each in self.column_costs.items())
        return pl.sum_horizontal(_by_action(cost_of(self.actions, self.costs)), *by_row)

    def net(self, log: Log) -> Log:
        """Return some of the log's episodes, with costs taken off their rewards."""
        return charged(log, self.cost) if self.costs else log

    def lacks(self, limit: Limit) -> str | None:
        return next((name for name in limit.columns if not self.log.table.find(name)), None)

    def is_certain(self, limit: Limit) -> bool:
        """Whether an episode's use follows from its action, with no model."""
        return self.log.size.longest == 1 and not limit.columns

    def above(self, limit: Limit) -> pl.Expr:
        """Return what a decision adds to the limit's total, or to the numerator of its ratio."""
        return self.amount(limit, limit.of)

    def below(self, limit: Limit) -> pl.Expr:
        """Return what it adds to the denominator, which for a plain total counts episodes."""
        return self.amount(limit, limit.per) if limit.per else (pl.col(STEP) == 0).cast(float)

    @cached_property
    def ledger(self) -> Ledger:
        bounds = [self._logged(each) if each.bound is None else each.bound for each in self.limits]
        return Ledger(self.actions, self.costs, self.limits, bounds)

    @cached_property
    def uses(self) -> list[pl.Expr]:
        """What a decision uses of each limit, signed and with any ratio multiplied out."""
        return [
            limit.sign * (self.above(limit) - (bound * self.below(limit) if limit.per else 0))
            for limit, bound in zip(self.limits, self.ledger.bounds, strict=True)
        ]

    @cached_property
    def sizes(self) -> Floats:
        """The scale of each limit in an episode: its bound, or else the old rule's use."""
        below = [self._total(self.below(each)) / self._episodes for each in self.limits]
        usual = [self._total(self.above(each).abs()) / self._episodes for each in self.limits]
        sizes = np.abs(np.multiply(self.ledger.bounds, below))
        return np.where(sizes > 0, sizes, np.where(usual, usual, 1.0))

    def amount(self, limit: Limit, name: str | None) -> pl.Expr:
        """Return each row's amount of `name`, which is the limit's `of` or its `per`."""
        if name is None or name == COST:
            return _by_action(limit.counted(self.actions)) * (self.cost if name else 1)
        outcome = pl.col(METRIC + self.log.table.need(name, f'The limit "{limit.title}"'))
        return outcome * _by_action(limit.counted(self.actions)) if limit.actions else outcome

    def _logged(self, limit: Limit) -> float:
        if not (below := self._total(self.below(limit))):
            raise InputError(
                f'The old rule had no "{limit.per}", so "{limit.title}" has no logged value. '
                "Give the limit a number."
            )
        return self._total(self.above(limit)) / below

    @cached_property
    def _episodes(self) -> float:
        return self._total(pl.col(STEP) == 0)

    def _total(self, amount: pl.Expr) -> float:
        weight = pl.when(pl.col(STEP) == 0).then(WEIGHT).forward_fill()  # an episode's own
        return float(self.log.parts.select((weight * amount).sum().alias("sum")).sum().item())


def _by_action(values: Floats) -> pl.Expr:
    """Look up each row's action in the values. A row that is only a state gets 0."""
    return pl.lit(pl.Series(values, dtype=pl.Float64)).gather(pl.col(ACTION)).fill_null(0)


def charged(log: Log, amount: pl.Expr) -> Log:
    """Return the log with this amount taken off each reward."""
    net = (query.with_columns(pl.col(REWARD) - amount) for query in log.parts.queries)
    return replace(log, parts=Parts(tuple(net)))
