"""Target policies that set amounts."""

from collections.abc import Sequence

import numpy as np
import polars as pl

from nextbest.actions.amounts import Amounts
from nextbest.arrays import Floats
from nextbest.errors import InputError, counted, listing
from nextbest.evaluation.targets.target import (
    AT_RANDOM,
    AmountTarget,
    Naming,
    decisions_of,
    describe,
)
from nextbest.logs.log import Log
from nextbest.policies.amounts import AmountPolicy
from nextbest.tables.layout import ROW


def _names(log: Log) -> tuple[str, ...]:
    assert isinstance(log.actions, Amounts)
    return log.actions.names


class ServedAmounts(AmountTarget):
    def __init__(self, policy: AmountPolicy, log: Log) -> None:
        self.policy, self.description = policy, describe(policy)
        names, own = _names(log), policy.amounts.names
        if not log.actions.is_like(policy.amounts):
            raise InputError(
                f"{log.table.name} has the amounts {listing(names)}, but the run sets "
                f"{listing(own)}. Check --action."
            )
        self._places = [own.index(name) for name in names] if len(names) > 1 else [0]

    def amounts(self, rows: pl.DataFrame, random: np.random.Generator) -> Floats:
        return self.policy.sample(self.policy.outputs(rows), random)[0][:, self._places]


class UniformAmounts(AmountTarget):
    description = AT_RANDOM

    def __init__(self, log: Log) -> None:
        pass

    def amounts(self, rows: pl.DataFrame, random: np.random.Generator) -> None:
        return None


class NamedAmounts(AmountTarget):
    def __init__(self, rule: Naming, log: Log) -> None:
        self.description, names = rule.description, _names(log)
        cell = pl.col(rule.column) if rule.column else _constant(rule, names)
        self._amounts = pl.concat_arr(cell).alias("amounts")
        for rows in decisions_of(log):
            amounts = self._of(rows)
            if amounts.shape[1] != len(names):
                raise InputError(
                    f"--choice holds one amount, but {log.table.name} has {listing(names)}. "
                    "Judge several with --always, --uniform or --run."
                )
            fault = f"{rule.subject} holds no number, but every decision needs a choice. Fill it."
            log.table.forbid(rows.filter(~np.isfinite(amounts.sum(axis=1))), pl.lit(True), fault)

    def amounts(self, rows: pl.DataFrame, random: np.random.Generator) -> Floats:
        return self._of(rows)

    def _of(self, rows: pl.DataFrame) -> Floats:
        return rows.select(ROW, self._amounts)["amounts"].to_numpy()


def _constant(rule: Naming, names: Sequence[str]) -> list[pl.Expr]:
    text = rule.text
    amounts = pl.Series(text.split(",")).str.strip_chars().cast(pl.Float64, strict=False).to_numpy()
    if len(amounts) != len(names) or not np.isfinite(amounts).all():
        raise InputError(
            f'{rule.subject} is "{text[:80]}", but the actions are amounts. Give '
            f"{counted(len(names), 'number')}, for {listing(names)}"
            + (", separated by commas." if len(names) > 1 else ".")
        )
    return [pl.lit(amount, pl.Float64) for amount in amounts]
