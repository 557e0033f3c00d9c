"""Outcomes that are missing: rewards that are late, blank or censored, and blank metrics.

A decision whose reward is too recent to trust waits, and is left out. One whose reward is blank
after that, or censored, is left out too, and is lost: evaluation/unseen/ weights the rest for it.

A metric's blank counts as 0 where it means that there was nothing to record, and is otherwise
unknown. Each row records whether its cell was, so that it can be filled and a limit can ask.
"""

from collections.abc import Sequence
from typing import NamedTuple

import polars as pl

from nextbest.data.columns import Columns
from nextbest.data.layout import ACTION, EPISODE, LOST, METRIC, REWARD, ROW, TERMINAL, TIME
from nextbest.data.log import Log, Parts
from nextbest.data.spellings import MICROSECONDS_A_DAY
from nextbest.data.table import Table
from nextbest.errors import InputError, counted

# These exist only until the rows are arranged into episodes.
WAITING, CENSORED = "@waiting", "@censored"
TICKS_A_SECOND = {"ms": 1e3, "us": 1e6, "ns": 1e9}
FEWEST_SILENT, SILENT_SHARE = 5, 0.1  # so many suggest that failures are never reported

_acted, _reward = pl.col(ACTION).is_not_null(), pl.col(REWARD)

UNKNOWN = METRIC + "@unknown "  # and a metric's name: whether its cell was unknown, if any was
FALSE_GAPS = 1e-6  # the chance that a run of blanks between events passes for a gap in the record


def is_young(age: pl.Expr, wait: float | None) -> pl.Expr:
    """Whether a decision is younger than --reward-wait, given in the same units as its age."""
    return (age < wait).fill_null(False) if wait else pl.lit(False)


def known_reward(reported: pl.Expr, young: pl.Expr, default: float | None) -> pl.Expr:
    """Return a decision's reward, or null while it waits.

    Tables, journals and `monitor` all use this rule. A young decision waits even if a reward was
    reported, since the outcomes that come early are a biased sample. An older one with no reward
    gets the default, if there is one.
    """
    return pl.when(~young).then(reported if default is None else reported.fill_null(default))


def only_successes(rows: pl.DataFrame, columns: Columns) -> bool:
    """Whether a journal's silence means 0, since its caller never reports a failure.

    No first reward is 0 or of the other sign, and many of the older decisions have none. `rows`
    holds each decision's `time`, `reward` and `revised`. Either flag for blanks settles it instead.
    """
    if columns.default_reward is not None or columns.missing_reward:
        return False
    reward, time = pl.col("reward"), pl.col("time")
    due, first = time.filter(reward.is_not_null()).max(), reward.filter(pl.col("revised").is_null())
    older = time <= time.filter(time <= due).median()
    silent = (
        pl.min_horizontal((reward.is_null() & (time <= due)).sum(), first.count()) >= FEWEST_SILENT
    )
    many = silent & (reward.filter(older).is_null().mean() >= SILENT_SHARE)
    return bool(rows.select(many & ((first.min() > 0) | (first.max() < 0))).item())


class Marked(NamedTuple):
    rows: pl.LazyFrame  # with WAITING, a null REWARD there, and LOST if any may be
    lost: pl.LazyFrame | None  # those of them that wait for good
    notes: list[str]
    warnings: list[str]


def mark_waiting(table: Table, columns: Columns, rows: pl.LazyFrame, dated: bool) -> Marked:
    """Find the decisions whose reward is not known. `dated` says whether --time holds dates."""
    rows, censored = _within_horizon(table, columns, rows)
    journals = [piece for piece in table.pieces if piece.settled]
    if not (columns.may_wait or journals):
        return Marked(rows.with_columns(pl.lit(False).alias(WAITING)), None, [], [])
    young, notes = _young(table, columns, rows, dated)
    if columns.outcome:  # it is blank only where its window is still open
        young |= _acted & _reward.is_null() & ~table.within(journals)
    blank = _acted & ~young & _reward.is_null()
    silent = blank & table.within(journals)  # a journal has spoken of its own
    skipped = blank & ~silent & (columns.default_reward is None) & bool(columns.missing_reward)
    censored &= _acted & ~young
    sorts = {"acted": _acted, "young": young, "blank": blank & ~silent, "skipped": skipped}
    sorts |= {"lost": (lost := skipped | silent | censored)}
    query = rows.select(each.sum().alias(name) for name, each in sorts.items())
    count = table.collect(query).row(0, named=True)
    if count["young"] + count["lost"] == count["acted"]:
        way_out = "Name the column of outcomes with --reward"
        if columns.outcome:
            way_out = (
                'Under [outcome], say by when that table is complete, as until = "2025-03-31", or '
                "shorten within"
            )
        elif count["young"]:
            way_out = "Shorten --reward-wait, or log for longer. " + " ".join(notes)
        elif columns.censored:
            way_out = "Shorten --horizon, and check that --censored marks the unseen endings"
        raise InputError(
            f"{table.name}: every decision is still waiting for its reward. {way_out.rstrip('. ')}."
        )
    default, warnings = columns.default_reward, []
    notes += default_note(count["blank"], default)
    if default is not None and columns.minimize:  # REWARD has been negated already
        default = 0 - default
    causes = {"young": "younger than --reward-wait", "skipped": f'with a blank "{columns.reward}"'}
    causes |= {"young": "whose window under [outcome] is still open"} if columns.outcome else {}
    if left := [f"{counted(count[n], 'decision')} {why}" for n, why in causes.items() if count[n]]:
        warnings.append(f"Left out as still waiting: {' and '.join(left)}.")
    reward = pl.when(_acted).then(known_reward(_reward, young | lost, default)).otherwise(_reward)
    marked = rows.with_columns(
        (young | lost).alias(WAITING), lost.alias(LOST), reward.alias(REWARD)
    )
    unseen = rows.filter(lost) if count["lost"] else None
    return Marked(marked.drop(CENSORED, strict=False), unseen, notes, warnings)


def _within_horizon(
    table: Table, columns: Columns, rows: pl.LazyFrame
) -> tuple[pl.LazyFrame, pl.Expr]:
    """Cut durations at --horizon. Also return which rows were censored before they reached it."""
    if columns.horizon is None:
        return rows, pl.lit(False)
    sign = -1 if columns.minimize else 1
    duration = sign * _reward
    message = f'"{columns.reward}" is <cell>, but under --horizon it is a duration, of 0 or more.'
    table.forbid(rows, _acted & (duration < 0), f"{message} Correct the row.", cell=duration)
    rows = rows.with_columns((sign * duration.clip(upper_bound=columns.horizon)).alias(REWARD))
    if columns.censored is None:
        return rows, pl.lit(False)
    mark, message = (
        pl.col(CENSORED),
        f'"{columns.censored}" is <cell>, but --censored is true or false.',
    )
    table.forbid(rows, ~mark.is_in([0.0, 1.0]), f"{message} Correct the row.", cell=mark)
    return rows, ((mark == 1) & (duration < columns.horizon)).fill_null(False)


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


def settle_blanks(table: Table, names: Sequence[str], parts: Parts) -> tuple[Parts, list[str]]:
    """Mark the metrics' unknown cells, and put 0 in all blanks. Also warn of each such metric."""
    filled, warnings = [], []
    # Tables and journals are judged apart, since callers need not send what a table held.
    journal = table.within(piece for piece in table.pieces if piece.settled).alias("journal")
    for name in names:
        cell = pl.col(METRIC + name)
        if not (blank := _count(parts, cell.is_null())):
            continue
        filled.append(cell.fill_null(0))
        unknown = cell.is_null() & _acted & ~_means_none(parts, name, names, journal)
        if count := _count(parts, unknown):
            filled.append(unknown.alias(UNKNOWN + name))
            warnings.append(
                f'The metric "{name}" is unknown in {_rows(table, parts, unknown, count)}. Like '
                "rows stand in for them. If a blank means that there was none, write 0."
            )
        else:
            rows = _rows(table, parts, cell.is_null(), blank)
            warnings.append(f'The metric "{name}" is blank in {rows}. A blank counts as 0.')
    if not filled:
        return parts, []
    return Parts(tuple(query.with_columns(filled) for query in parts.queries)), warnings


def unknown_share(log: Log, name: str) -> float:
    """The share of a log's episodes in which this metric is unknown."""
    if UNKNOWN + name not in log.parts.queries[0].collect_schema():
        return 0.0
    episodes = log.parts.select(pl.col(EPISODE).filter(pl.col(UNKNOWN + name)).n_unique())
    return int(episodes.to_series().sum()) / max(log.size.episodes, 1)


def _means_none(parts: Parts, name: str, names: Sequence[str], journal: pl.Expr) -> pl.Expr:
    """Return the rows in which a blank says that there was nothing to record."""
    cell, reasons = pl.col(METRIC + name), [pl.lit(False)]
    filled = cell.is_not_null()
    for source in (journal, ~journal):
        if _count(parts, source & filled) and not _count(parts, source & (cell == 0)):
            reasons.append(_where_events_are_written(parts, cell, source))
    # It is written only at an episode's end, or only where another metric is not 0, as whether a
    # loan defaulted is known only of those that were accepted.
    others = (pl.col(METRIC + other).eq_missing(0) for other in names if other != name)
    if _count(parts, filled):
        reasons += [r for r in (~pl.col(TERMINAL), *others) if not _count(parts, r & filled)]
    return pl.any_horizontal(reasons)


def _where_events_are_written(parts: Parts, cell: pl.Expr, source: pl.Expr) -> pl.Expr:
    """The rows of a source that never has 0, in which the metric is written only if it happened.

    A measure that most rows have, such as days to deliver, is no such event. Nor does a blank say
    anything before the writing began or after it ended.
    """
    filled, start = source & cell.is_not_null(), pl.col(TIME).first().over(EPISODE)
    first, last = parts.extremes(start.filter(filled))
    # The first and the last are filled by definition, so they say nothing of the share.
    between = _count(parts, source & start.is_between(first, last))
    share = max(_count(parts, filled) - 2, 0) / max(between - 2, 1)
    is_flag = not _count(parts, source & (cell != 1))
    if share > 0.5 and not is_flag:
        return pl.lit(False)
    for outside in (start < first, start > last) if share < 1 else ():  # else they were sorted
        if (1 - share) ** _count(parts, source & outside) < FALSE_GAPS:
            source &= ~outside
    return source


def _count(parts: Parts, rows: pl.Expr) -> int:
    """Count the decisions among these rows."""
    return int(parts.select((rows & _acted).sum()).to_series().sum())


def _rows(table: Table, parts: Parts, rows: pl.Expr, count: int) -> str:
    first, _ = parts.extremes(pl.col(ROW).filter(rows & _acted))
    return f"{counted(count, 'row')}, first at {table.place(int(first))}"
