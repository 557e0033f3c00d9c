"""Outcomes that are missing: rewards that have not come yet, and blank cells of metrics.

A decision whose reward is blank, or too recent to trust, waits and is left out.

A metric's blank counts as 0 where it means that there was nothing to record, and is otherwise
unknown. Known cells stand in for unknown ones by augmented inverse probability weighting (Robins,
Rotnitzky and Zhao, 1994) among decisions with the same action. That assumes that blanks fall at
random there, so each row also records whether its cell was unknown, and a limit can ask.
"""

from collections.abc import Sequence
from statistics import NormalDist

import polars as pl

from nextbest.data.actions.space import ActionSpace, LoggedActions
from nextbest.data.columns import Columns
from nextbest.data.layout import ACTION, EPISODE, METRIC, REWARD, ROW, TERMINAL, TIME
from nextbest.data.log import Log, Parts
from nextbest.data.spellings import MICROSECONDS_A_DAY
from nextbest.data.table import Table
from nextbest.errors import InputError, counted

WAITING = "@waiting"  # exists only until the rows are arranged into episodes
FALSE_ALARMS = 0.05  # the share of logs that get a warning, where rewards go missing at random
TICKS_A_SECOND = {"ms": 1e3, "us": 1e6, "ns": 1e9}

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
    ranked = counts.select(
        pl.nth(0), share=waiting / rows, others=(waiting.sum() - waiting) / rest, score=score
    ).sort(pl.col("score").round(6), "share", descending=True)
    name, share, others, highest = ranked.row(0)
    tests = len(counts) if len(counts) > 2 else 1  # of two actions, each is the other's test
    if highest < NormalDist().inv_cdf(1 - FALSE_ALARMS / (2 * tests)):
        return []
    return [
        f'The reward is unknown for {share:.0%} of the decisions for "{str(name)[:80]}", but for '
        f"{others:.0%} of the others. If the action affects whether a reward is recorded, the "
        "rows that remain are not comparable, and the verdict may be biased."
    ]


def settle_blanks(
    table: Table, names: Sequence[str], parts: Parts, labelled: bool
) -> tuple[Parts, list[str]]:
    """Fill in the metrics' blanks. Return the parts, and a warning for each such metric.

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
    """Count the decisions among these rows."""
    return int(parts.select((rows & _acted).sum()).to_series().sum())


def _rows(table: Table, parts: Parts, rows: pl.Expr, count: int) -> str:
    first, _ = parts.extremes(pl.col(ROW).filter(rows & _acted))
    return f"{counted(count, 'row')}, first at {table.place(int(first))}"
