"""How often a check may raise a false alarm, and the thresholds that follow from that."""

from statistics import NormalDist

# The chance that one check accuses a sound log, withholds its verdict, or calls for a person.
FALSE_ALARMS = 0.001
# The same for a check whose alarm only makes an estimate more careful. With the rate above in its
# place, the scoreboard's `traps/*` lose right verdicts and gain no coverage (`interval/one-level`).
CHEAP_FALSE_ALARMS = 0.01
# The usual rule of thumb for the independent cases whose mean is near enough to normal.
FEWEST_EFFECTIVE = 30
# The share by which logged propensities may be off without an alarm. Rounding to two places moves
# one of 0.25 by this much.
ROUNDED_PROPENSITY = 0.02


def critical_z(tests: int = 1) -> float:
    """Return the z that any of this many one-sided tests passes by chance at most `FALSE_ALARMS`.

    This is Bonferroni's correction. One test needs 3.1, and a thousand need 4.8.
    """
    return -NormalDist().inv_cdf(FALSE_ALARMS / max(tests, 1))
