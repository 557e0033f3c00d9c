"""Blank cells of a metric: those that mean "none" count as 0, and the others are unknown.

Known cells stand in for unknown ones by augmented inverse probability weighting (Robins, Rotnitzky
and Zhao, 1994) among decisions with the same action. That assumes that blanks fall at random
there, so each row also records whether its cell was unknown, and a limit can ask how many were.
"""

from collections.abc import Sequence

import polars as pl

from nextbest.errors import counted
from nextbest.logs.log import Log, Parts
from nextbest.tables.layout import ACTION, EPISODE, METRIC, ROW, TERMINAL, TIME
from nextbest.tables.table import Table

UNKNOWN = METRIC + "@unknown "  # and a metric's name: whether its cell was unknown, if any was
FALSE_ALARMS = 1e-6  # the chance that a run of blanks between events passes for a gap in the record
_acted = pl.col(ACTION).is_not_null()


def settle_blanks(
    table: Table, names: Sequence[str], parts: Parts, labelled: bool
) -> tuple[Parts, list[str]]:
    """The parts with no blank metric, and a warning for each metric that had any.

    `labelled` says whether actions are a few labels, and not amounts, items or slates.
    """
    filled, warnings = [], []
    # Tables and journals are judged apart, since callers need not send what a table held.
    journal = table.within(piece for piece in table.pieces if piece.settled).alias("journal")
    keys = [journal, pl.col(TERMINAL), pl.col(ACTION) if labelled else pl.lit(0).alias(ACTION)]
    for name in names:
        cell = pl.col(METRIC + name)
        if not (blank := _count(parts, cell.is_null())):
            continue
        unknown = cell.is_null() & _acted & ~_means_none(parts, name, names, journal)
        if count := _count(parts, unknown):
            known = pl.when(~unknown).then(cell.fill_null(0))
            filled += [_weighted(parts, known, keys).alias(METRIC + name)]
            filled += [unknown.alias(UNKNOWN + name)]
            warnings.append(
                f'The metric "{name}" is unknown in {_rows(table, parts, unknown, count)}. The '
                "other rows stand in for them. If a blank means that there was none, write 0."
            )
        else:
            filled.append(cell.fill_null(0))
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
    """The rows in which a blank says that there was nothing to record."""
    cell, found = pl.col(METRIC + name), [pl.lit(False)]
    filled = cell.is_not_null()
    for source in (journal, ~journal):
        if _count(parts, source & filled) and not _count(parts, source & (cell == 0)):
            found.append(_where_events_are_written(parts, cell, source))
    # It is written only at an episode's end, or only where another metric is not 0, as whether a
    # loan defaulted is known only of those that were accepted.
    others = (pl.col(METRIC + other).eq_missing(0) for other in names if other != name)
    if _count(parts, filled):
        found += [r for r in (~pl.col(TERMINAL), *others) if not _count(parts, r & filled)]
    return pl.any_horizontal(found)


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
        if (1 - share) ** _count(parts, source & outside) < FALSE_ALARMS:
            source &= ~outside
    return source


def _weighted(parts: Parts, known: pl.Expr, keys: list[pl.Expr]) -> pl.Expr:
    """m + (y - m) / p where y is known, and else m: the mean m and share p that are known, in the
    rows with the same keys. Where none of those is known, m is the mean of all known rows.
    """
    group = pl.concat_str(keys, separator=" ").alias("group")
    sums = {"rows": pl.len(), "seen": known.count(), "total": known.sum()}
    each = (query.filter(_acted).group_by(group).agg(**sums).collect() for query in parts.queries)
    groups = pl.concat(each).group_by("group").sum().sort("group")
    overall = groups.select(pl.sum("total") / pl.sum("seen")).fill_nan(0).item()

    def of_group(figure: pl.Expr) -> pl.Expr:
        figures = groups.select(figure).to_series()
        return group.replace_strict(groups["group"], figures, default=None)

    mean = of_group((pl.col("total") / pl.col("seen")).fill_nan(overall))
    weighted = mean + ((known - mean) / of_group(pl.col("seen") / pl.col("rows"))).fill_null(0)
    return pl.when(_acted).then(weighted).otherwise(0.0)


def _count(parts: Parts, rows: pl.Expr) -> int:
    """Of the decisions among these rows."""
    return int(parts.select((rows & _acted).sum()).to_series().sum())


def _rows(table: Table, parts: Parts, rows: pl.Expr, count: int) -> str:
    first, _ = parts.extremes(pl.col(ROW).filter(rows & _acted))
    return f"{counted(count, 'row')}, first at {table.place(int(first))}"
