"""When a run has converged. Values come scaled, so the rule does not depend on the reward's."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from nextbest.training.gradient import GradientLearner
from nextbest.training.transitions import Transitions

ROUND = 250  # updates between looks at the probe
FEWEST_UPDATES, MOST_UPDATES = 1_500, 100_000
LONGEST_HORIZON = 200  # steps that a run waits for before it looks at the drift
DRIFT = 0.02  # of the spread of returns, or of the lift over the log if that is larger
GAIN = 0.002  # of the loss
# Earlier than so many passes over the log, a growing loss may only mean that values are arriving.
MANY_PASSES = 100
WORSENED, LEAST_WORSE = 1.3, 0.05  # times the lowest loss, and beyond that; chance moves it less


@dataclass(frozen=True)
class Progress:
    """With the learner's state, all that a run needs to go on exactly."""

    done: int = 0
    total: int | None = None  # unknown until the run has converged
    stopped: str = ""
    values: list[float] = field(default_factory=list)  # on the probe, after each round
    losses: list[float] = field(default_factory=list)

    def after(self, updates: int, value: float, loss: float) -> "Progress":
        values, losses = [*self.values, value], [*self.losses, loss]
        return replace(self, done=self.done + updates, values=values, losses=losses)


def fewest_updates(learner: GradientLearner, probe: Transitions, gamma: float, rows: int) -> int:
    """Until then a flat curve proves nothing: rows are unseen, or rewards still on their way."""
    one_pass = rows / learner.batch_size
    # The probe's discounts span n steps, as does each refresh of the targets.
    ending = 1 / max(1 - float(np.mean(probe.discount)), 1e-9)
    longest = min(float(np.quantile(probe.step, 0.99)) + 1, 1 / max(1 - gamma, 1e-9))
    horizon = min(max(ending, longest / learner.n_step), LONGEST_HORIZON)
    return round(max(FEWEST_UPDATES, horizon * learner.lag, one_pass, min(3 * one_pass, 20_000)))


def converged(values: Sequence[float], losses: Sequence[float], slack: float = 0.0) -> bool:
    """Whether the mean value has settled and the loss has stopped falling, on rows held back.

    The last two stretches of the run are compared. They grow with it, so a slow drift counts.
    """
    span = max(2, len(values) // 6)

    def stretches(history: Sequence[float]) -> tuple[float, float]:
        return float(np.mean(history[-2 * span : -span])), float(np.mean(history[-span:]))

    (value_before, value), (loss_before, loss) = stretches(values), stretches(losses)
    settled = abs(value - value_before) < DRIFT * max(1, abs(value))
    return settled and loss_before - loss < GAIN * abs(loss) + 1e-5 + slack


def overfits(losses: Sequence[float], passes: float) -> bool:
    """Whether a log has been seen so often that errors grow, as they feed on their own maxima."""
    return passes >= MANY_PASSES and min(losses[-2:]) > WORSENED * min(losses) + LEAST_WORSE


def reviewed(
    progress: Progress, fewest: int, decay: float, late: bool, slack: float = 0.0, passes: float = 0
) -> Progress:
    """Once there is a reason to stop, a run has only the decay of its learning rate left."""
    done = progress.done
    if progress.total is not None:
        return progress
    if done >= fewest and converged(progress.values, progress.losses, slack):
        reason = f"Converged after {done:,} updates: values settled and the loss stopped falling."
    elif done >= fewest and overfits(progress.losses, passes):
        reason = (
            f"Stopped after {done:,} updates, as errors had begun to grow. The log is small for a "
            "network, so its scores may be too high."
        )
    elif done >= max(MOST_UPDATES, 2 * fewest):
        reason = f"Stopped at the limit of {done:,} updates, before values had settled."
    elif late:
        reason = f"Ran out of time after {done:,} updates, before values had settled."
    else:
        return progress
    cooling = math.ceil(done * decay / max(1 - decay, 0.25) / ROUND) * ROUND
    return replace(progress, total=done + cooling, stopped=reason)


def runaway(reward: np.ndarray, gamma: float) -> float:
    """A mean value that is far beyond anything these scaled rewards could add up to."""
    return 100 + 10 * float(np.abs(reward).max()) / max(1 - gamma, 1e-3)
