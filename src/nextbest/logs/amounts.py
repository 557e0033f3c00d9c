"""Reading actions that are amounts, such as prices and doses."""

from dataclasses import dataclass

import polars as pl

from nextbest.errors import InputError, counted
from nextbest.logs.actions import Amounts
from nextbest.logs.columns import Columns
from nextbest.logs.layout import ACTION, AVAILABLE
from nextbest.logs.survey import survey
from nextbest.logs.table import Table


@dataclass(frozen=True)
class AmountReader:
    actions: Amounts
    amounts: list[pl.Expr]
    items: None = None

    def read(self) -> list[pl.Expr]:
        action = pl.when(self.amounts[0].is_not_null()).then(pl.concat_arr(self.amounts))
        return [action.alias(ACTION), pl.lit(None, pl.List(pl.Int32)).alias(AVAILABLE)]


def survey_amounts(table: Table, columns: Columns) -> AmountReader:
    """The table's structs are flat by now, so a struct of amounts is several columns."""
    action = str(columns.action)
    sources = table.matching(action.split(","), "--action")
    struct = all(source.startswith(action + ".") for source in sources)
    names = [source.removeprefix(action + ".") if struct else source for source in sources]
    readings = survey(table, dict.fromkeys(sources, "number"))
    amounts = [readings[source].value.alias(source) for source in sources]
    acted = pl.any_horizontal(amount.is_not_null() for amount in amounts)
    for source, amount in zip(sources, amounts, strict=True):
        table.forbid(
            table.frame,
            acted & ~amount.is_finite().fill_null(False),
            f'"{source}" is <cell>, but an amount must be a finite number. Correct the row.',
            cell=pl.col(source),
        )
    low = table.collect(table.frame.select(amounts).min()).row(0)
    high = table.collect(table.frame.select(amounts).max()).row(0)
    if None in low:
        raise InputError(f'{table.name}: "{action}" is empty. Name the column of actions.')
    if columns.bounds is not None:
        pairs = columns.bounds * len(names) if len(columns.bounds) == 2 else columns.bounds
        low, high = pairs[::2], pairs[1::2]
        if len(pairs) != 2 * len(names) or any(a >= b for a, b in zip(low, high, strict=True)):
            raise InputError(
                f"--bounds takes LOW,HIGH with LOW below HIGH, once or for each of the "
                f"{counted(len(names), 'amount')}."
            )
    return AmountReader(Amounts(names=tuple(names), low=low, high=high, struct=struct), amounts)
