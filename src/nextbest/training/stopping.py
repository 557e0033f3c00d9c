"""When a run has converged. Values come scaled, so the rule does not depend on the reward's."""

from collections.abc import Sequence

import numpy as np

MOST_UPDATES = 100_000
FEWEST_ROUNDS = 6
DRIFT = 0.02  # of the spread of returns
GAIN = 0.002  # of the loss


def converged(values: Sequence[float], losses: Sequence[float]) -> bool:
    """Whether the mean value has settled and the loss has stopped falling, on rows held back.

    The last two stretches of the run are compared. They grow with it, so a slow drift counts.
    """
    if len(values) < FEWEST_ROUNDS:
        return False
    span = max(2, len(values) // 6)

    def stretches(history: Sequence[float]) -> tuple[float, float]:
        return float(np.mean(history[-2 * span : -span])), float(np.mean(history[-span:]))

    (value_before, value), (loss_before, loss) = stretches(values), stretches(losses)
    return abs(value - value_before) < DRIFT and loss_before - loss < GAIN * abs(loss) + 1e-5
