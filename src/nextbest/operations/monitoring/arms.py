"""An experiment's arms compared, by the total reward of an episode.

Episodes are compared only with those that had the same --share, so a share that was raised as the
rewards rose does not pass for an effect. All decisions with one episode id count as one episode,
even past an ending, because the id is what was randomised. A policy of one step is judged by the
decision, so there both arms' totals are divided by the mean number of decisions that an id has.
"""

import math
import sqlite3
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import polars as pl

from nextbest.data.columns import Columns
from nextbest.evaluation.power import anytime_interval
from nextbest.evaluation.result import Estimate
from nextbest.journal.campaigns import in_campaigns
from nextbest.journal.format import CONTROL, POLICY, decided_by, opened_to_read
from nextbest.journal.rows import last_archived, last_number, scan
from nextbest.operations.monitoring.recent import net_reward, stamp, with_costs
from nextbest.operations.monitoring.result import ArmTotal, Point
from nextbest.policy.limits import varies_by_row
from nextbest.policy.policy import Policy
from nextbest.significance import FEWEST_EFFECTIVE, critical_z

LOOKS = 26  # the times at which the chart shows the estimate so far
PARTITIONS = 8  # episodes are totalled one partition at a time, to bound the memory


@dataclass(frozen=True)
class ArmComparison:
    control: str
    arms: dict[str, ArmTotal]
    so_far: list[Point]  # the last is the estimate as it stands
    notes: list[str]
    decisions_per_id: float  # by which every reward here was divided


def compare_arms(
    path: Path, policy: Policy, columns: Columns, alone: bool = False
) -> ArmComparison | None:
    """Compare the arms since the control last changed, or give None if there never was one.

    With `alone`, the comparison also starts anew wherever another policy decided in this one's arm.
    """
    with opened_to_read(path) as journal:
        latest = journal.execute("SELECT control FROM arms ORDER BY number DESC LIMIT 1").fetchone()
        if latest is None:
            return None
        if not (batches := _batch_totals(journal, path, latest[0], policy, columns, alone)):
            return None
    first, last = batches[0]["number"].to_numpy().min(), batches[-1]["number"].to_numpy().max()
    ends = np.unique(np.linspace(first, last, LOOKS + 1)[1:].round().astype(int))
    times = [scan(path, ["time"], end - 1, end, lambda x: x["time"][0])[0] for end in ends.tolist()]
    totals = pl.concat(batches)
    cells = pl.concat(_cells(totals, partition, ends) for partition in range(PARTITIONS))
    ids = int(cells["count"].sum())
    each = int(cells["decisions"].sum()) / ids if ids and policy.takes_one_step else 1.0
    cells = cells.with_columns(pl.col("mean") / each, pl.col("spread") / each**2)
    so_far = [
        Point(stamp(time), difference(cells.filter(pl.col("look") <= look)))
        for look, time in enumerate(times)
    ]
    arms = {
        arm: _total(cells.filter(pl.col("held") == (arm == CONTROL))) for arm in (POLICY, CONTROL)
    }
    return ArmComparison(latest[0], arms, so_far, _notes(arms), each)


def _batch_totals(
    journal: sqlite3.Connection,
    path: Path,
    control: str,
    policy: Policy,
    columns: Columns,
    alone: bool,
) -> list[pl.DataFrame]:
    """For each batch of decisions, its episodes' totals. An episode may span several."""
    names = ["episode", "reward", "arm", "control", "share"] + ["policy"] * alone
    names += ["action"] * bool(policy.manifest.costs) + ["time"] * bool(columns.reward_wait)
    names += ["features"] * varies_by_row(policy.manifest.costs)
    listed, reward = in_campaigns(journal, single=True), net_reward(columns)

    def totalled(batch: pl.DataFrame) -> tuple[bool, pl.DataFrame]:
        """Whether the comparison starts anew in this batch, and the totals since."""
        restarts = pl.col("control") != control
        if alone:
            own = decided_by(policy.id, batch["policy"].unique(), pl.col("policy"))
            restarts |= (pl.col("arm") == POLICY) & ~own
        if len(other := batch.filter(restarts)):
            batch = batch.filter(pl.col("number") > other["number"][-1])
        key = pl.when(pl.col("episode").is_null()).then(pl.col("number").hash())
        batch = with_costs(policy, batch.drop_nulls("arm"))
        # A customer who is on every list always has a decision that waits.
        rows = batch.filter(pl.col("reward").is_not_null() | ~listed).select(
            pl.col("number").cast(pl.UInt32),
            pl.col("share").cast(pl.Float32),
            key=key.otherwise(pl.col("episode").hash()),
            held=pl.col("arm") == CONTROL,
            reward=reward.fill_null(math.nan),
            decisions=pl.lit(1, pl.UInt32),
        )
        return len(other) > 0, _by_episode(rows)

    first = journal.execute("SELECT min(number) FROM arms").fetchone()[0]
    after = 0 if last_archived(journal) else first - 1
    batches = scan(path, names, after, last_number(journal), totalled)
    start = max((at for at, (restarted, _) in enumerate(batches) if restarted), default=0)
    return [totals for _, totals in batches[start:] if len(totals)]


def _by_episode(rows: pl.DataFrame) -> pl.DataFrame:
    first = pl.col("number", "share", "held").first()
    return rows.group_by("key").agg(first, pl.sum("reward", "decisions"))


def _cells(totals: pl.DataFrame, partition: int, ends: np.ndarray) -> pl.DataFrame:
    """The moments of one partition's episodes, by share, arm and the first look they are in."""
    episodes = _by_episode(totals.filter(pl.col("key") % PARTITIONS == partition))
    look = pl.Series("look", np.searchsorted(ends, episodes["number"].to_numpy()))
    return moments_of(episodes.with_columns(look))


def moments_of(episodes: pl.DataFrame) -> pl.DataFrame:
    """Cells: the count, mean and sum of squares of the rewards, by share, arm and look."""
    reward = pl.col("reward").fill_nan(None)
    return episodes.group_by("share", "held", "look").agg(
        count=reward.count().cast(pl.Int64),
        decisions=(pl.col("decisions") * reward.is_not_null()).sum().cast(pl.Int64),
        waiting=reward.null_count(),
        mean=reward.mean().fill_null(0),
        spread=(reward.var(ddof=0) * reward.count()).fill_null(0),
    )


def _moments(cells: pl.DataFrame) -> tuple[int, float, float]:
    """The count, mean and variance of these cells together."""
    counts, means, spreads = (cells[name].to_numpy() for name in ("count", "mean", "spread"))
    count = int(counts.sum())
    mean = float(counts @ means / max(count, 1))
    return count, mean, float((spreads.sum() + counts @ (means - mean) ** 2) / max(count - 1, 1))


def difference(cells: pl.DataFrame) -> Estimate:
    """The policy's mean less the control's, stratified by share, as a confidence sequence."""
    strata = []
    for alike in cells.partition_by("share"):
        (n, mean, variance), (m, other, other_variance) = (
            _moments(alike.filter(pl.col("held") == held)) for held in (False, True)
        )
        if n and m:
            # A small arm may have missed the rare large rewards, so the pooled variance is a floor.
            pooled = (n * variance + m * other_variance) / (n + m)
            error = max(variance / n + other_variance / m, pooled * (1 / n + 1 / m))
            strata.append((n + m, mean - other, error, min(n, m)))
    if not strata:
        return Estimate()
    sound = [each for each in strata if each[3] >= FEWEST_EFFECTIVE]
    sizes, differences, variances, _ = np.array(sound or strata).T
    shares = sizes / sizes.sum()
    if not sound:
        return Estimate(float(shares @ differences))
    return anytime_interval(float(shares @ differences), shares**2 @ variances, sizes.sum())


def _total(cells: pl.DataFrame) -> ArmTotal:
    count, mean, _ = _moments(cells)
    return ArmTotal(count, mean if count else None, int(cells["waiting"].sum()))


def _notes(arms: dict[str, ArmTotal]) -> list[str]:
    sizes = np.array([max(arm.episodes + arm.waiting, 1) for arm in arms.values()])
    waiting = np.array([arm.waiting for arm in arms.values()]) / sizes
    pooled = waiting @ sizes / sizes.sum()
    if abs(waiting[0] - waiting[1]) <= critical_z() * math.sqrt(
        pooled * (1 - pooled) * (1 / sizes).sum()
    ):
        return []
    return [
        f"{waiting[0]:.0%} of the policy's episodes wait for a reward, and {waiting[1]:.0%} of the "
        "control's. They are left out, which may bias the comparison. If silence means failure, "
        "pass --default-reward 0 with --reward-wait."
    ]
