"""All that a verdict keeps of a log: sums that do not depend on how the log was cut."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from nextbest.arrays import Floats
from nextbest.evaluation import estimators
from nextbest.evaluation.estimators import GROUPS, STEP_GROUPS, Nuisances, Term
from nextbest.evaluation.intervals import (
    USUAL,
    interval,
    jump_sizes,
    percentile_interval,
    resamples,
)
from nextbest.evaluation.result import Estimate
from nextbest.models.decisions import Decisions

# Each assumes less than the one before, and is noisier.
LADDER = ("marginal_dr", "dr", "ips")
SIDES = ("policy", "against")


@dataclass(frozen=True)
class Totals:
    sums: dict[str, Floats]

    def __add__(self, other: "Totals") -> "Totals":
        return Totals({name: sums + other.sums[name] for name, sums in self.sums.items()})

    @property
    def sides(self) -> list[str]:
        return [side for side in SIDES if f"{side} steps" in self.sums]

    @property
    def episodes(self) -> int:
        return int(self.sums["episodes"].sum())

    @property
    def earning(self) -> int:
        """Episodes that returned anything but 0."""
        return int(self.sums["earning"].sum())

    @property
    def length(self) -> float:
        """An episode's mean number of decisions."""
        return float(self.sums["decisions"].sum()) / self.episodes

    def mean(self, name: str, level: float = USUAL) -> Estimate:
        sums, (weights, surprises) = self.sums[name][:GROUPS], self._tails(name)
        if name.startswith(("lift", "gap")):  # rounding must not pass for a difference
            sums = np.where(
                np.abs(sums) < 1e-10 * np.abs(self.sums["logged"][:GROUPS]).max(), 0, sums
            )
        return interval(sums, self.sums["episodes"], jump_sizes(weights, surprises), level)

    def surely(self, name: str, level: float) -> float:
        """The end of a mean's interval that is nearest to 0, or 0 if the interval holds it."""
        found = self.mean(name, level)
        return {1: found.low, -1: found.high}.get(found.sign) or 0.0

    def differs(self) -> bool:
        """Whether the two sides ever weigh a decision differently."""
        return bool(self._tails("lift dr")[0].max() > 1e-6)

    def _tails(self, name: str) -> Floats:
        return self.sums[name][GROUPS:].reshape(2, -1)

    def effective_size(self, estimator: str, sides: Sequence[str] = ()) -> float:
        """Kish's (sum w)^2 / sum w^2 over decisions, as episodes, for the poorest of the sides."""
        kind = "marginal_dr" if estimator == "marginal_dr" else "dr"
        spreads = [self.sums[f"{side} spread {kind}"] for side in sides or self.sides]
        count, total, squares = np.transpose(spreads)
        size = np.min(self.episodes * (total / count) * (total / squares))
        return float(size) if np.isfinite(size) else 0.0

    def self_normalised(self) -> dict[str, Estimate]:
        episodes = self.sums["episodes"].reshape(STEP_GROUPS, -1).sum(axis=1)
        found = estimators.self_normalised(
            self.sums["policy steps"], episodes, resamples(STEP_GROUPS)
        )
        return {name: percentile_interval(values) for name, values in found.items()}


def add_up(
    seen: Decisions, sides: Sequence[Nuisances], gamma: float, usual_reward: float, steps: int
) -> Totals:
    """`sides` is the policy, and then the run that it is set against, if any."""
    logged = estimators.logged_term(seen, gamma, usual_reward)
    groups = seen.groups(GROUPS)[seen.first]
    means: dict[str, Term] = {"logged": logged}
    sums = {
        "episodes": np.bincount(groups, minlength=GROUPS).astype(np.float64),
        "decisions": np.array([len(seen)], np.float64),
        "earning": np.array([np.count_nonzero(logged.values)], np.float64),
    }
    for side, nuisances in zip(SIDES, sides, strict=False):
        found = estimators.terms(seen, nuisances, gamma) | estimators.checks(seen, nuisances)
        means |= {f"{side} {name}": term for name, term in found.items()}
        spreads = estimators.spreads(seen, nuisances, gamma)
        sums |= {f"{side} spread {name}": spread for name, spread in spreads.items()}
        sums[f"{side} steps"] = estimators.step_sums(seen, nuisances, gamma, steps)
    for name in (*LADDER, "deeper"):
        means[f"lift {name}"] = means[f"policy {name}"] - means.get(f"against {name}", logged)
    for bolder, safer in (*pairwise(LADDER), ("marginal_dr", "deeper")):
        means[f"gap {safer}"] = means[f"lift {safer}"] - means[f"lift {bolder}"]
    return Totals(sums | {name: term.sums(groups) for name, term in means.items()})
