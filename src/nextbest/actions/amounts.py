"""Reading actions that are amounts, such as prices and doses."""

from dataclasses import dataclass

import polars as pl

from nextbest.actions.spaces import Amounts
from nextbest.errors import InputError, counted
from nextbest.tables.columns import Columns
from nextbest.tables.layout import ACTION, AVAILABLE, ROW
from nextbest.tables.survey import survey
from nextbest.tables.table import Table

FEW_LEVELS = 10


@dataclass(frozen=True)
class AmountReader:
    actions: Amounts
    amounts: list[pl.Expr]
    warnings: tuple[str, ...] = ()
    items: None = None

    def read(self) -> list[pl.Expr]:
        action = pl.when(self.amounts[0].is_not_null()).then(pl.concat_arr(self.amounts))
        return [action.alias(ACTION), pl.lit(None, pl.List(pl.Int32)).alias(AVAILABLE)]


def survey_amounts(table: Table, columns: Columns) -> AmountReader:
    """The table's structs are flat by now, so a struct of amounts is several columns."""
    if columns.available:
        raise InputError("--available lists choices, so amounts have none. Use --bounds instead.")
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
    found = (_finding(table, *each) for each in zip(amounts, low, high, strict=True))
    actions = Amounts(names=tuple(names), low=low, high=high, struct=struct)
    return AmountReader(actions, amounts, tuple(filter(None, found)))


def _finding(table: Table, amount: pl.Expr, low: float, high: float) -> str | None:
    name, outside = amount.meta.output_name(), ~amount.is_between(low, high)
    figures = table.frame.select(
        outside=outside.sum(),
        first=pl.col(ROW).filter(outside).min(),
        inside=(~outside).sum(),
        levels=amount.drop_nulls().approx_n_unique(),
    )
    beyond, first, inside, levels = table.collect(figures).row(0)
    if not inside:
        raise InputError(
            f'{table.name}: no value of "{name}" lies within --bounds {low:g},{high:g}. '
            "Give the bounds in the column's units, or leave them out."
        )
    if beyond:
        return (
            f'{counted(beyond, "row")} had a "{name}" outside --bounds {low:g},{high:g}, first at '
            f"{table.place(first)}. They are learned from, but the policy keeps to the bounds."
        )
    if levels == 1:
        return f'"{name}" never varies, so the log cannot show what another amount would earn.'
    if levels <= FEW_LEVELS and inside >= 10 * levels:
        return (
            f'"{name}" takes only {levels} values. If no others are possible, leave out '
            "--continuous: choices are judged more exactly than amounts."
        )
    return None
