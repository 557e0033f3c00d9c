"""Decisions whose reward is not known: left blank, or too recent to trust."""

from statistics import NormalDist

import polars as pl

from nextbest.actions.space import ActionSpace, LoggedActions
from nextbest.errors import InputError, counted
from nextbest.tables.columns import Columns
from nextbest.tables.layout import ACTION, REWARD, TIME
from nextbest.tables.spellings import MICROSECONDS_A_DAY
from nextbest.tables.table import Table

WAITING = "@waiting"  # exists only until the rows are arranged into episodes
FALSE_ALARMS = 0.05  # the share of logs that get a warning, where rewards go missing at random
TICKS_A_SECOND = {"ms": 1e3, "us": 1e6, "ns": 1e9}

_acted, _reward = pl.col(ACTION).is_not_null(), pl.col(REWARD)


def is_young(age: pl.Expr, wait: float | None) -> pl.Expr:
    """Whether a decision is younger than --reward-wait, given in the same units as its age."""
    return (age < wait).fill_null(False) if wait else pl.lit(False)


def known_reward(reported: pl.Expr, young: pl.Expr, default: float | None) -> pl.Expr:
    """A decision's reward, or null while it waits. Tables, journals and `monitor` all use this.

    A young decision waits even if a reward was reported, since the outcomes that come early are a
    biased sample. An older one with no reward gets the default, if there is one.
    """
    return pl.when(~young).then(reported if default is None else reported.fill_null(default))


def mark_waiting(
    table: Table,
    columns: Columns,
    rows: pl.LazyFrame,
    dated: bool,
    actions: LoggedActions[ActionSpace],
) -> tuple[pl.LazyFrame, list[str], list[str]]:
    """Add WAITING to a table's rows, with a null REWARD there. Also return notes and warnings.

    `dated` says whether --time holds dates.
    """
    if not columns.may_wait:
        return rows.with_columns(pl.lit(False).alias(WAITING)), [], []
    young, notes = _young(table, columns, rows, dated)
    blank = _acted & ~young & _reward.is_null()
    skipped = blank & (columns.default_reward is None) & bool(columns.missing_reward)
    query = rows.select(
        acted=_acted.sum(), young=young.sum(), blank=blank.sum(), skipped=skipped.sum()
    )
    count = table.collect(query).row(0, named=True)
    if count["young"] + count["skipped"] == count["acted"]:
        way_out = "Name the column of outcomes with --reward"
        if count["young"]:
            way_out = "Shorten --reward-wait, or log for longer. " + " ".join(notes)
        raise InputError(
            f"{table.name}: every decision is still waiting for its reward. {way_out.rstrip('. ')}."
        )
    default, warnings = columns.default_reward, []
    notes += default_note(count["blank"], default)
    if default is not None and columns.minimize:  # REWARD has been negated already
        default = 0 - default
    causes = {"young": "younger than --reward-wait", "skipped": f'with a blank "{columns.reward}"'}
    if left := [f"{counted(count[n], 'decision')} {why}" for n, why in causes.items() if count[n]]:
        warnings.append(f"Left out as still waiting: {' and '.join(left)}.")
    reward = pl.when(_acted).then(known_reward(_reward, young, default)).otherwise(_reward)
    rows = rows.with_columns((young | skipped).alias(WAITING), reward.alias(REWARD))
    if left:
        warnings += uneven_warning(_by_action(table, rows.filter(_acted), actions))
    return rows, notes, warnings


def default_note(count: int, default: float | None) -> list[str]:
    if default is None or not count:
        return []
    return [f"{counted(count, 'decision')} got the default reward of {default:g}."]


def _young(
    table: Table, columns: Columns, rows: pl.LazyFrame, dated: bool
) -> tuple[pl.Expr, list[str]]:
    """Which of a table's decisions are younger than --reward-wait, and any notes about that.

    Age counts from the latest row, since a table does not say when it was exported.
    """
    pieces = [piece for piece in table.pieces if not piece.settled]
    if not (wait := columns.reward_wait) or not pieces:
        return pl.lit(False), []
    if columns.time is None:
        raise InputError(
            f"{table.name}: --reward-wait needs --time, the column that says when each decision "
            "was made."
        )
    unsettled = table.within(pieces)
    if (latest := table.collect(rows.filter(unsettled).select(pl.max(TIME))).item()) is None:
        return pl.lit(False), []
    notes = []
    if isinstance(dtype := table.schema[columns.time], pl.Datetime):
        wait *= TICKS_A_SECOND[dtype.time_unit]
    elif dated:
        # Dates are floats of days, which may be off by up to a microsecond.
        wait = (wait * 1e6 - 1) / MICROSECONDS_A_DAY
    else:
        notes.append(
            f'"{columns.time}" holds numbers, so --reward-wait is {wait:,.10g} of its units. '
            "Unless those are seconds, give the wait as a bare number."
        )
    return _acted & unsettled & is_young(latest - pl.col(TIME), wait), notes


def _by_action(
    table: Table, rows: pl.LazyFrame, actions: LoggedActions[ActionSpace]
) -> pl.DataFrame:
    """Count each action's rows, and those that wait. A slate counts for each of its items."""
    names, action = actions.space.strata(table, rows, actions.items)
    taken = rows.select(WAITING, pl.concat_list(action).alias(ACTION)).explode(ACTION)
    counts = table.collect(taken.group_by(ACTION).agg(waiting=pl.sum(WAITING), rows=pl.len())).sort(
        ACTION
    )
    return counts.with_columns(pl.Series(names).gather(counts[ACTION]).alias(ACTION))


def uneven_warning(counts: pl.DataFrame) -> list[str]:
    """Warn if rewards are unknown more often for one action than for the others.

    `counts` has each action's name, `rows` and `waiting`. Each action is tested against the others,
    with Bonferroni's correction.
    """
    waiting, rows = pl.col("waiting").cast(pl.Float64), pl.col("rows").cast(pl.Float64)
    pooled, rest = waiting.sum() / rows.sum(), rows.sum() - rows
    spread = (pooled * (1 - pooled) * rows * rest / rows.sum()).sqrt()
    # With a correction for continuity, lest one blank in a rare action count as a pattern.
    score = (((waiting - pooled * rows).abs() - 0.5) / spread).fill_nan(0)
    found = counts.select(
        pl.nth(0), share=waiting / rows, others=(waiting.sum() - waiting) / rest, score=score
    ).sort(pl.col("score").round(6), "share", descending=True)
    name, share, others, highest = found.row(0)
    tests = len(counts) if len(counts) > 2 else 1  # of two actions, each is the other's test
    if highest < NormalDist().inv_cdf(1 - FALSE_ALARMS / (2 * tests)):
        return []
    return [
        f'The reward is unknown for {share:.0%} of the decisions for "{str(name)[:80]}", but for '
        f"{others:.0%} of the others. If the action affects whether a reward is recorded, the "
        "rows that remain are not comparable, and the verdict may be biased."
    ]
