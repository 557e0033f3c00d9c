"""An order of a log's episodes that follows their contents, and not their place in the source.

Samples, folds and stages are all drawn by that order, so a shuffled file gives the same answers.
"""

from collections.abc import Sequence

import numpy as np
import polars as pl

from nextbest.data.kinds import KINDS
from nextbest.data.layout import EPISODE, PLACE, REWARD, ROW, STEP, TIME, UNIT
from nextbest.data.log import Log
from nextbest.policy.learned import episode_prints, mixed


def in_own_order(log: Log, unused: Sequence[str]) -> Log:
    """Give each episode its PLACE, sort the rows by it, and number any units by it.

    Episodes go by a hash of their features and actions, so that a reward in other units changes
    nothing either. Those that tie go by their return, and then by all their other cells, with the
    source's `unused` columns.
    """
    plain = [name for name, kind in log.features.items() if not KINDS[kind].is_nested]
    prints, firsts = map(np.concatenate, zip(*episode_prints(log, plain), strict=True))
    episodes = pl.DataFrame({EPISODE: firsts.astype(np.int64), "print": prints})
    if episodes["print"].is_duplicated().any():
        episodes = episodes.join(_tie_breaks(log, unused), EPISODE)
    episodes = episodes.sort(pl.exclude(EPISODE))
    # Ties lie in the order of their returns, which no part of a log may follow.
    places = np.argsort(mixed(np.arange(len(episodes), dtype=np.uint64)))
    episodes = episodes.select(EPISODE, pl.Series(PLACE, places, pl.Int64))
    if log.has_units:
        units = log.parts.where(pl.col(STEP) == 0).select(EPISODE, UNIT)
        episodes = episodes.join(units, EPISODE).with_columns(
            pl.col(PLACE).min().over(UNIT).alias(UNIT)
        )

    def ordered(part: pl.DataFrame) -> pl.DataFrame:
        placed = part.drop(PLACE, UNIT, strict=False).join(
            episodes, EPISODE, "left", maintain_order="left"
        )
        return placed.sort(PLACE, maintain_order=True)

    return log.with_parts(ordered)


def _tie_breaks(log: Log, unused: Sequence[str]) -> pl.DataFrame:
    """Return each episode's return, and hashes of its cells in the log and in the source."""
    positions = [ROW, EPISODE, UNIT, PLACE, *[TIME] * (not log.time)]
    others = pl.struct(pl.exclude(positions)).hash().alias("cells")
    rows = log.parts.select(ROW, EPISODE, REWARD, others)
    if names := [name for name in (log.columns.unit, *unused) if name in log.table.schema]:
        cells = pl.struct(pl.col(str(name)).cast(pl.String) for name in dict.fromkeys(names))
        source = log.table.collect(log.table.frame.select(ROW, cells.hash().alias("source")))
        rows = rows.join(source, ROW, "left", maintain_order="left")
    sums = (pl.col(REWARD).sum().cast(pl.Float32), pl.col(pl.UInt64).bitwise_xor())
    return rows.drop(ROW).group_by(EPISODE).agg(sums)
