"""How many episodes a test needs to find a lift four times in five."""

from nextbest.evaluation.result import USUAL_ERRORS

POWER_ERRORS = 0.84  # the normal quantile of 0.8


def growth_needed(errors: float, critical: float = USUAL_ERRORS) -> float:
    """By what factor a sample must grow, if the lift is now this many standard `errors`.

    The test finds a lift that is estimated at `critical` standard errors or more.
    """
    return ((critical + POWER_ERRORS) / errors) ** 2
