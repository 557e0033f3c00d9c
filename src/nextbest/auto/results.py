"""What a candidate achieved in a heat, how two compare, and the file that lets a race resume."""

import json
import math
from dataclasses import asdict, dataclass, field
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from scipy.special import ndtr, stdtrit

from nextbest.errors import InputError
from nextbest.evaluation.intervals import plain_interval
from nextbest.files import check_version, write_whole

FORMAT_VERSION = 1
MOST_GROUPS = 200


@dataclass(frozen=True)
class Result:
    name: str
    heat: int
    rows: int  # learned from
    seconds: float = 0.0
    # The mean lift in each of some groups of episodes, which are the same for every candidate.
    lifts: list[float] = field(default_factory=list)
    unsupported: float = 0.0  # the share of its decisions that the log never tried in such rows
    fault: str = ""  # why it has no lifts

    def figures(self) -> dict[str, float | None]:
        if not self.lifts:
            return dict.fromkeys(("lift", "low", "high"))
        found = plain_interval(np.array(self.lifts))
        return {"lift": found.value, "low": found.low, "high": found.high}


def grouped(lifts: NDArray[np.float64]) -> list[float]:
    """At most MOST_GROUPS figures with the same mean."""
    groups = min(len(lifts), MOST_GROUPS)
    sums = np.bincount(np.arange(len(lifts)) % groups, lifts)
    return [float(each) for each in sums * groups / len(lifts)]


def lead(one: Result, other: Result) -> float:
    """How far `one` is ahead on the same episodes, in standard errors."""
    gaps = np.subtract(one.lifts, other.lifts)
    rounding = 1e-6 * np.abs([one.lifts, other.lifts]).max()
    error = math.hypot(gaps.std(ddof=1) / math.sqrt(len(gaps)), rounding)
    return float(gaps.mean() / error) if error else 0.0


def beats(one: Result, other: Result, margin: float) -> bool:
    """The margin is in standard errors, and widens where there are few episodes."""
    return lead(one, other) > float(stdtrit(len(one.lifts) - 1, ndtr(margin)))


def save_results(path: Path | None, results: list[Result]) -> None:
    if path:
        stored = {"format_version": FORMAT_VERSION, "results": [asdict(each) for each in results]}
        write_whole(path, json.dumps(stored))


def load_results(path: Path | None) -> list[Result]:
    if not (path and path.exists()):
        return []
    try:
        stored = json.loads(path.read_bytes())
        check_version(path, stored.get("format_version"), FORMAT_VERSION)
        return [Result(**each) for each in stored["results"]]
    except InputError:
        raise
    except (ValueError, TypeError, KeyError, AttributeError):
        raise InputError(f"{path} is damaged. Start again with --overwrite.") from None
