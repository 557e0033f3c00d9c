"""The times of a journal's decisions, corrected where the service's clock was wrong.

Decisions are numbered in the order that they were made, so their true times never fall and none is
in the future. The longest sequence of stored times that fits this is trusted. Every other time is
moved just far enough to lie between its trusted neighbours.
"""

from bisect import bisect_right

import numpy as np
import polars as pl


def corrected(times: pl.Series, now: float) -> pl.Series:
    """`times` are in the order of the decisions, in seconds since 1970."""
    stored = times.to_numpy()
    past = np.flatnonzero(stored <= now)
    # Only the times that are out of order with some other one need the slow search.
    disputed = np.maximum.accumulate(stored[past]) > np.minimum.accumulate(stored[past][::-1])[::-1]
    trusted = np.zeros(len(stored), bool)
    trusted[past[~disputed]] = True
    trusted[past[disputed][_longest_rise(stored[past[disputed]].tolist())]] = True
    next_trusted = np.minimum.accumulate(np.where(trusted, stored, now)[::-1])[::-1]
    return pl.Series(times.name, np.maximum.accumulate(np.minimum(stored, next_trusted)))


def _longest_rise(values: list[float]) -> list[int]:
    """The places of a longest subsequence that never falls, found by patience sorting."""
    ends: list[float] = []  # for each length, the lowest value that such a subsequence ends on
    places: list[int] = []  # where that value is
    previous: list[int] = []  # for each value, the place before it in its subsequence
    for place, value in enumerate(values):
        length = bisect_right(ends, value)
        previous.append(places[length - 1] if length else -1)
        ends[length : length + 1], places[length : length + 1] = [value], [place]
    rise, place = [], places[-1] if places else -1
    while place >= 0:
        rise.append(place)
        place = previous[place]
    return rise
