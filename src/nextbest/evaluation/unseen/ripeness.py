"""The newest episodes of a log, whose outcomes may not be in yet.

What has come early is a biased sample, so episodes are left for later by when they began, and never
by what they have shown. There are three signs: episodes that must still have been running at the
export, rewards that are blank more often of late, and a kind of reward that dies out with youth.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import polars as pl

from nextbest.arrays import Flags, Floats
from nextbest.data.dates import weekdays
from nextbest.data.episodes import has_endings
from nextbest.data.layout import ACTION, EPISODE, REWARD, ROW, STEP, TERMINAL, TIME
from nextbest.data.log import Log
from nextbest.data.roles import EVERY_EPISODE
from nextbest.errors import Finding, counted
from nextbest.evaluation.unseen.bounds import arms_of, with_slack
from nextbest.policy.learned import journal_of, journal_start
from nextbest.significance import (
    CHEAP_FALSE_ALARMS,
    CUTS,
    FALSE_ALARMS,
    FEWEST_EFFECTIVE,
    critical_z,
)

MOST_LEFT = 0.75  # of the episodes, that may be left for later
STILL_RUNNING = 0.01  # the chance of running on, at the age from which episodes are kept
FAR = 9  # median absolute deviations, or six standard ones; noise and trends stay within that
EXPECTED_EVENTS = 20  # in the newest stretch, at the older rows' rate; none is then no accident
# That stretch's rate, over the older one. Below the first, the event dies out. Below the second,
# the log cannot tell a late outcome from a changed one.
DYING, FALLEN = 1 / 3, 0.4
OVERRULE = "Set the wait yourself with --reward-wait, where 0s keeps them all."


def ripe(log: Log) -> Log:
    """Return the log without the episodes that are too young to judge by, and with the reason."""
    columns = log.columns
    if not log.time or columns.reward_wait == 0 or columns.censored:
        return log
    if log.size.longest > 1 and columns.truncated != EVERY_EPISODE:
        log = _without_running(log)
    if columns.reward_wait is None:
        log = _without_unripe(_without_late(log))
    return log


def _episodes(log: Log) -> pl.DataFrame:
    """Return the episodes, newest first. Beside a journal, only the tables' were exported."""
    rows = log.parts.where(pl.col(EPISODE) < (journal_start(log) or np.inf))
    each = (
        query.group_by(EPISODE).agg(
            pl.col(ROW, ACTION, TIME).first(),
            pl.col(REWARD).sum(),
            pl.col(TERMINAL).any(),
            end=pl.col(TIME).last(),
        )
        for query in rows.queries
    )
    return pl.concat(query.collect() for query in each).sort(TIME, descending=True)


def _until(log: Log, time: float, kind: str, why: str) -> Log:
    """Leave out the episodes that began after this time."""
    start = pl.when(pl.col(STEP) == 0).then(TIME).forward_fill()
    later = pl.col(ROW) >= (journal_start(log) or np.inf)
    kept = log.where((start <= time) | later)
    kept = replace(
        kept, lost=None if log.lost is None else log.lost.filter((pl.col(TIME) <= time) | later)
    )
    if not (count := log.size.episodes - kept.size.episodes):
        return kept
    young = f"the latest {counted(count, 'episode')} of {log.size.episodes:,}"
    said = f"{why} So {young} are left for later. {OVERRULE}"
    return kept.with_findings(Finding(kind, said, log.time, "decided"))


def _longest_delay(log: Log) -> float:
    """Return the TIME before which a journal's outcomes are in, by the delays that it has seen."""
    if (journal := journal_of(log)) is None or journal_start(log):
        return -np.inf
    delays = pl.max_horizontal(journal.column("delay"), journal.column("revised")).max()
    longest = journal.table.collect(journal.table.frame.select(delays)).item()
    return float((journal.opened - (longest or 0)) * 1e6)


def _without_running(log: Log) -> Log:
    """Leave out the episodes that began too late to be sure of ending before the export.

    With S(t) the chance that an episode lasts longer than t, about the sum of S(age) over all
    episodes were running then. If each had been followed to its end, that sum would be near 0.
    """
    episodes = _episodes(log)
    start, end = (episodes[name].to_numpy().astype(float) for name in (TIME, "end"))
    age, lasted = end.max() - start, end - start  # ages rise
    # Of the episodes older than each age, the share that lasted longer; those are all older.
    longer = len(age) - np.sort(lasted).searchsorted(age, "right")
    running = longer / np.maximum(len(age) - age.searchsorted(age, "right"), 1)
    running = np.minimum.accumulate(running)
    young = running > STILL_RUNNING
    marked = has_endings(log.columns)
    expected = running.sum()
    if marked:
        expected = min(expected, np.count_nonzero(young & ~episodes[TERMINAL].to_numpy()))
    if expected <= -np.log(FALSE_ALARMS) or not young.any():
        return log
    why = f"About {expected:,.0f} episodes were still running when the log was exported."
    if young.mean() <= MOST_LEFT:
        return _until(log, episodes[TIME][int(young.sum())], "running", why)
    if marked or journal_of(log):  # each is known to be cut off, and the verdict says so
        return log
    said = (
        f"{why} Too few began early enough to show how they end. Export it again later, or pass "
        "--truncated all to judge by what was earned so far. If all had ended, pass "
        "--reward-wait 0s."
    )
    return log.with_findings(Finding("running", said, log.time, "doubt"))


def _without_late(log: Log) -> Log:
    """Leave out the newest decisions for as long as clearly fewer of them have a reward."""
    if log.lost is None:
        return log
    seen = log.parts.where(pl.col(ACTION).is_not_null()).select(
        ROW, TIME, pl.lit(True).alias("seen")
    )
    # Blanks after the last reward say nothing of what is seen in the end, nor do a journal's young
    # ones where they cut episodes.
    last, earliest = seen[TIME].max(), _longest_delay(log)
    due = pl.col(TIME) <= last
    if log.size.longest > 1 and journal_of(log):
        return replace(log, lost=log.lost.filter(due, pl.col(TIME) < earliest))
    log = replace(log, lost=(lost := log.lost.filter(due)))
    rows = pl.concat([seen, log.table.collect(lost.select(ROW, TIME, seen=False))])
    rows = rows.filter(pl.col(ROW) < (journal_start(log) or np.inf)).sort(TIME, descending=True)
    times, flags, left = rows[TIME].to_numpy(), rows["seen"].to_numpy(), 0
    while (more := _fall(times[left:], flags[left:], earliest)) and left + more <= MOST_LEFT * len(
        rows
    ):
        left += more
    why = "The newest decisions lack their reward more often than older ones."
    return _until(log, times[left].item(), "late", why) if left else log


def _fall(times: Floats, flags: Flags, earliest: float, tests: int = 1) -> int:
    """Return how many of the newest rows clearly have fewer flags than the rest, or 0.

    This is the largest standardised CUSUM, over the cuts from `earliest` on.
    """
    count, share = len(flags), flags.mean() if len(flags) else 0
    cuts = 1 + np.flatnonzero((times[1:] != times[:-1]) & (times[:-1] >= earliest))
    cuts = cuts[(cuts >= FEWEST_EFFECTIVE) & (cuts <= count - FEWEST_EFFECTIVE)]
    if not len(cuts) or not 0 < share < 1:
        return 0
    short = share * cuts - flags.cumsum()[cuts - 1] - 0.5
    z = short / np.sqrt(share * (1 - share) * cuts * (1 - cuts / count))
    is_clear = z.max() > critical_z(CUTS * tests, CHEAP_FALSE_ALARMS)
    return int(cuts[z.argmax()]) * bool(is_clear and (1 - share) * count >= 10)


@dataclass(frozen=True)
class Thinning:
    """A kind of reward, such as a sale or a default, that is rare in an action's newest rows."""

    until: float  # the time of the newest row before the fall
    dies_out: bool  # as an outcome does that takes time; otherwise the world may have changed


def _is_weekly(times: Floats, events: Flags, cut: int) -> bool:
    """Whether the newest rows have about as many events as earlier ones on the same weekdays."""
    weekday = weekdays(times)
    rows, counts = (np.bincount(weekday[cut:], each, 7) for each in (None, 1.0 * events[cut:]))
    alike = np.flatnonzero(rows[weekday[:cut]])
    if not len(alike):
        return False
    expected = counts[weekday[alike]] / rows[weekday[alike]]
    error = (np.mean(expected * (1 - expected)) * (1 / len(alike) + 1 / rows.sum())) ** 0.5
    return bool(expected.mean() - events[alike].mean() <= critical_z() * error)


def _thinnings(times: Floats, reward: Floats, earliest: float, tests: int) -> Iterator[Thinning]:
    off = reward - np.median(reward)
    far = FAR * np.median(np.abs(off))
    for events in (reward != 0, off < -far, off > far):
        if not (cut := _fall(times, events, earliest, 3 * tests)):
            continue
        if _is_weekly(times, events, cut):
            continue
        older, since = events[cut:].mean(), events[:cut].mean()
        if older > 0.9 and not (reward[:cut] == 0).any():  # one price took the place of another
            continue
        last = times[min(int(EXPECTED_EVENTS / older), len(times) - 1)]
        if (newest := events[times >= last].mean()) <= FALLEN * older:
            # A fall to a new level is a change. An outcome that takes time keeps on falling.
            goes_on = newest <= 2 * DYING * since or since <= DYING**2 * older
            yield Thinning(times[cut], bool(newest <= DYING * older and goes_on))


def _without_unripe(log: Log) -> Log:
    """Leave out the episodes that are too young to have had a kind of outcome that older ones had.

    The cut lies twice as far back as the fall, which comes midway through the ripening. A slow
    tail may outlast that, so the kept rows get a slack: together they lack no more than the
    younger ones do.
    """
    episodes, earliest = _episodes(log), _longest_delay(log)
    if len(episodes) < 2 * FEWEST_EFFECTIVE:
        return log
    times, reward = episodes[TIME].to_numpy(), episodes[REWARD].to_numpy()
    arm = arms_of(episodes[ACTION])
    arms = [arm == each for each in np.unique(arm)]
    each_arms = [list(_thinnings(times[own], reward[own], earliest, len(arms))) for own in arms]
    if not (found := [each for own in each_arms for each in own]):
        return log
    why = f'A kind of "{log.columns.reward}" that older rows have is rare among the newest'
    if not (any(each.dies_out for each in found) or earliest > -np.inf):
        said = (
            f"{why}. Either such outcomes take time to come, or the world has changed. Say how "
            "long they take with --reward-wait, which may be 0s."
        )
        return log.with_findings(Finding("unripe", said, log.time, "doubt"))
    fallen = np.count_nonzero(times > min(each.until for each in found))
    left = int(np.min([2 * fallen, MOST_LEFT * len(times), np.count_nonzero(times >= earliest)]))
    kept = times <= times[left]
    slack, share = np.zeros((len(times), 2)), min((~kept).sum() / kept.sum(), 1)
    for own in (own for own, its in zip(arms, each_arms, strict=True) if its):
        if (own & kept).any() and (own & ~kept).any():
            lacking = reward[own & kept].mean() - reward[own & ~kept].mean()
            slack[own, int(lacking > 0)] = share * abs(lacking)
    log = with_slack(log, episodes[ROW], slack)
    return _until(log, times[left].item(), "unripe", f"{why}, as if it had not come yet.")
