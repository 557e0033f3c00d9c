"""Which action a choice beat, and whether anything but its score made it."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nextbest.arrays import Flags, Floats, Indices

NOTES = {
    "exploration": 'Picked at random, to explore. The policy\'s own choice is "{}".',
    "limit": '"{}" scores as high or higher, but a limit keeps it for rows where it gains more.',
    "mask": '"{}" scores higher, but was not available.',
}
ALONE = "No other action was available."
MOVED = "Drawn at random, to explore. The reasons are for the policy's own amount."


@dataclass(frozen=True)
class Contest:
    """For each row. Actions are places among its scores, and -1 is none."""

    chosen: Indices
    over: Indices  # the best of the other available actions
    gap: Floats  # the chosen one's score less that one's
    cause: list[str]  # a key of NOTES, or empty where the highest score won
    passed: Indices  # the action that the cause ruled out

    def note(self, row: int, passed: Any) -> str:
        if self.over[row] < 0:
            return ALONE
        return self.cause[row] and NOTES[self.cause[row]].format(passed)


def contest(
    scores: NDArray[np.floating],
    available: Flags,
    chosen: Indices,
    explores: bool,
    priced: NDArray[np.floating] | None = None,
) -> Contest:
    """`priced` are the scores less the prices of any limits, which is what a policy maximises."""
    rows, scores = np.arange(len(scores)), scores.astype(np.float64)
    priced = scores if priced is None else priced
    others = available & (np.arange(scores.shape[1]) != chosen[:, None])
    over = np.where(others.any(axis=1), np.where(others, scores, -np.inf).argmax(axis=1), -1)
    own, free = np.where(available, priced, -np.inf).argmax(axis=1), priced.argmax(axis=1)
    gap = np.where(over < 0, 0, scores[rows, chosen] - scores[rows, over])
    held = [
        (chosen != own) & explores,
        (chosen != own) | (gap < 0),
        (priced[rows, free] > priced[rows, own]) | (over < 0),
    ]
    cause = np.select(held, list(NOTES), "")
    return Contest(chosen, over, gap, cause.tolist(), np.select(held, [own, over, free], -1))
