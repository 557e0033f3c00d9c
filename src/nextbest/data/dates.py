"""What the name of a date says of it; and days and weeks in a log's TIME, a bare number."""

import re

import numpy as np

from nextbest.arrays import Floats, Indices

# A date is counted from 1970 in days, or in seconds down to nanoseconds. Its size tells which.
DAY_LENGTHS, DATES = (1, 864e2, 864e5, 864e8, 864e11), (7_000, 50_000)

# No row is dropped by a date unless its name says that it is the decision's. Nothing is asked about
# one whose name says that it is not.
OF_DECISION = re.compile(
    r"^(date|day|time|timestamp|datetime|ts|week|month)$|(^|[\W_])(sent|send|decid|decision|offer"
    r"|mail|campaign|treat|assign|expos|fund|contact|call|shown|served)",
    re.IGNORECASE,
)
OF_CUSTOMER = re.compile(r"birth|dob|last|prev|since|expir|renew|(^|[\W_])(end|due)", re.IGNORECASE)


def dates_decisions(name: str) -> bool:
    """Whether a date's name says that it tells when each decision was made."""
    return bool(OF_DECISION.search(name) and not OF_CUSTOMER.search(name))


def day_length(time: float) -> float | None:
    """Return how long a day is in the units of this time, if it is a date."""
    return next((each for each in DAY_LENGTHS if DATES[0] < time / each < DATES[1]), None)


def weekdays(times: Floats) -> Indices:
    """Return each time's day of the week, from 0 to 6. Bare numbers count as days."""
    return np.asarray(np.floor(times / (day_length(float(times.max())) or 1)) % 7, np.intp)
