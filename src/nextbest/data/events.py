"""Events before and after decisions, by as-of joins. Times are microseconds since 1970.

Both frames have KEY and TIME. An event at a decision's very moment is neither before it nor after.
"""

from collections.abc import Mapping, Sequence

import polars as pl

from nextbest.data.layout import ROW, TIME

KEY = "@key"
DAY = 86_400_000_000
_LAST, _COUNT = "@last", "@count"


def summary_names(title: str, values: Sequence[str], windows: Sequence[str]) -> list[str]:
    """In the order of `summaries`. The window "" is all of the past."""
    each = ["count", *(f"{value}_{how}" for value in values for how in ("sum", "mean"))]
    named = (f"{title}_{own}_{window}".removesuffix("_") for window in windows for own in each)
    return [f"{title}_days_since", *named]


def summaries(
    decisions: pl.DataFrame,
    events: pl.DataFrame,
    title: str,
    values: Sequence[str],
    windows: Mapping[str, int | None],
) -> pl.DataFrame:
    """For each decision's ROW, the events of its key from a window's start until just before it.

    A window's total is the difference of two running totals. These run within a key and forward in
    time, so no later event can move one even by rounding.
    """
    running = [
        pl.int_range(1, pl.len() + 1).alias(_COUNT),
        *(pl.col(name).fill_null(0).cum_sum().alias(f"@sum {name}") for name in values),
        *(pl.col(name).cum_count().cast(pl.Int64).alias(f"@count {name}") for name in values),
    ]
    totals = events.sort(KEY, TIME, maintain_order=True).select(
        KEY, TIME, pl.col(TIME).alias(_LAST), *(each.over(KEY) for each in running)
    )
    decisions = decisions.sort(KEY, TIME)

    def before(length: int) -> pl.DataFrame:
        moments = decisions.select(KEY, pl.col(TIME) - length)
        return _latest_before(moments, totals).drop(KEY, TIME)

    now = before(0)
    columns = [(decisions[TIME] - now[_LAST]) / DAY]
    now = now.drop(_LAST).fill_null(0)
    for length in windows.values():
        within = now if length is None else now - before(length).drop(_LAST).fill_null(0)
        columns.append(within[_COUNT])
        for name in values:
            total, count = within[f"@sum {name}"], within[f"@count {name}"]
            columns += [total, total / count.replace(0, None)]
    names = summary_names(title, values, list(windows))
    return pl.DataFrame({ROW: decisions[ROW], **dict(zip(names, columns, strict=True))})


def credited(decisions: pl.DataFrame, events: pl.DataFrame, within: int) -> pl.DataFrame:
    """The events, each with the ROW of its key's latest decision before it, if that is so recent.

    Of decisions at one moment, the last row counts as the latest.
    """
    earlier = decisions.select(KEY, TIME, ROW).sort(KEY, TIME, ROW)
    return _latest_before(events.sort(KEY, TIME, maintain_order=True), earlier, within)


def _latest_before(
    rows: pl.DataFrame, earlier: pl.DataFrame, within: int | None = None
) -> pl.DataFrame:
    return rows.join_asof(
        earlier,
        on=TIME,
        by=KEY,
        tolerance=within,
        allow_exact_matches=False,
        check_sortedness=False,
    )
