"""Days and weeks in a log's TIME, which is a bare number."""

import numpy as np

from nextbest.arrays import Floats, Indices

# A date is counted from 1970 in days, or in seconds down to nanoseconds. Its size tells which.
DAY_LENGTHS, DATES = (1, 864e2, 864e5, 864e8, 864e11), (7_000, 50_000)


def day_length(time: float) -> float | None:
    """Return how long a day is in the units of this time, if it is a date."""
    return next((each for each in DAY_LENGTHS if DATES[0] < time / each < DATES[1]), None)


def weekdays(times: Floats) -> Indices:
    """Return each time's day of the week, from 0 to 6. Bare numbers count as days."""
    return np.asarray(np.floor(times / (day_length(float(times.max())) or 1)) % 7, np.intp)
