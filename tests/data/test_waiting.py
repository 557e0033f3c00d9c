"""Rewards that are blank or late, in any table."""

from datetime import date, datetime, timedelta

import numpy as np
import polars as pl
import pytest

from nextbest import InputError, memory, read_log
from tests.serving.runs import Step, journal

FLAGS = {"action": "a", "reward": "r"}


def rows_of(log, *names):
    return pl.concat(log.parts).sort("@row").select(names).rows()


def warns(log, words):
    return any(words in warning for warning in log.warnings)


@pytest.mark.parametrize("part", [memory.PART, 40])
def test_a_blank_reward_cuts_its_episode_as_in_a_journal(monkeypatch, part):
    monkeypatch.setattr(memory, "PART", part)
    rewards = [None, 1, None, None, 4, 5, None]
    rows = pl.DataFrame({"x": range(7), "e": [1] * 6 + [2], "a": "p", "r": rewards, "m": 1})
    log = read_log(rows, **FLAGS, episode="e", metrics="m", missing_reward="skip")
    assert rows_of(
        log, "x", "@episode", "@step", "@action", "@reward", "@metric m", "@terminal"
    ) == [
        (1, 1, 0, 0, 1, 1, False),
        (2, 1, 1, None, 0, 0, False),  # only the state that followed
        (4, 4, 0, 0, 4, 1, False),
        (5, 4, 1, 0, 5, 1, True),
    ]
    assert (log.counts["rows"], log.counts["waiting"], log.size.transitions) == (3, 4, 3)
    assert warns(log, '4 decisions with a blank "r"')
    assert warns(log, "2 rows followed a waiting decision")


DAYS = [1, 2, 3, 9, 10]


@pytest.mark.parametrize(
    ("times", "wait"),
    [
        ([date(2025, 1, day) for day in DAYS], "7d"),
        ([datetime(2025, 1, day, 9, 1) for day in DAYS], timedelta(7)),
        (pl.Series([datetime(2025, 1, day) for day in DAYS], dtype=pl.Datetime("ns")), "168h"),
        ([f"2025-01-{day:02} 09:01:07" for day in DAYS], "7d"),
        ([1_700_000_000 + 86_400 * day for day in DAYS], "7d"),
        (DAYS, 7),
    ],
)
def test_young_decisions_wait_whatever_they_earned(times, wait):
    rows = pl.DataFrame({"t": times, "a": "p", "r": [5, None, 7, 8, None]})
    flags = FLAGS | {"time": "t", "reward_wait": wait}
    log = read_log(rows, **flags, default_reward=-1)
    assert (rows_of(log, "@reward"), log.counts["waiting"]) == ([(5,), (-1,), (7,)], 2)
    assert rows_of(read_log(rows, **flags, missing_reward="skip"), "@reward") == [(5,), (7,)]
    with pytest.raises(InputError, match=r"row 2: .*--missing-reward skip"):
        read_log(rows, **flags)


def test_a_default_reward_is_in_the_columns_own_sign():
    rows = pl.DataFrame({"a": "p", "r": [5, None]})
    log = read_log(rows, **FLAGS, minimize=True, default_reward=9, reward_wait=0)
    assert rows_of(log, "@reward") == [(-5,), (-9,)]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"reward_wait": "1d"}, "needs --time"),
        ({"reward_wait": "1d", "time": "t"}, "every decision is still waiting.*bare number"),
        ({"missing_reward": "zero"}, "should be 'skip'"),
        ({"missing_reward": "skip", "reward": "none"}, "every decision is still waiting"),
    ],
)
def test_refusals(flags, message):
    with pytest.raises(InputError, match=message):
        read_log(pl.DataFrame({"t": [1, 2], "a": "p", "r": 1, "none": None}), **FLAGS | flags)


@pytest.mark.parametrize("continuous", [False, True])
@pytest.mark.parametrize(("share", "weights"), [(0.1, [1, 1]), (0.3, [1 / 0.8, 1 / 0.4])])
def test_blanks_that_differ_by_action_are_weighted(continuous, share, weights):
    action = np.arange(1000) % 2
    blank = np.arange(1000) < 2000 * np.where(action, share, 0.1)
    rows = pl.DataFrame({"a": action, "r": np.where(blank, np.nan, 1)})
    log = read_log(rows, **FLAGS, continuous=continuous, missing_reward="skip")
    assert [each for (each,) in rows_of(log, "@weight")[-2:]] == pytest.approx(weights)


def test_a_journal_waits_alike(tmp_path):
    steps = [Step(reward=None, available=["a"]), Step(available=["b"])] * 20
    journal(tmp_path / "j", steps)
    log = read_log(tmp_path / "j", missing_reward="skip")
    assert (log.counts["rows"], log.counts["waiting"], log.size.episodes) == (20, 20, 20)
    with pytest.raises(InputError, match="None is as old"):
        read_log(tmp_path / "j", reward_wait="1h")
