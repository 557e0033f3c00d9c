"""Several outcomes regressed on the same inputs, each shrunk as far as its own noise calls for."""

import numpy as np

from nextbest.arrays import Floats, Indices
from nextbest.models.linear import NormalEquations

EVIDENCE_STEPS = 8  # of MacKay's updates, by when a useless group has all but dropped out
EXACT = 1e-4  # of an outcome's size: with residuals this small it is a count, and has no noise


class Ridge:
    """A plain fit has only the small `prior`, and so is all but unbiased. A shrunken one is better
    to decide by. Inputs of one `group` share its further penalty, and group 0 has none.
    """

    def __init__(
        self, inputs: Floats, outcomes: Floats, weight: Floats, prior: Floats, group: Indices
    ) -> None:
        weighted = inputs.T * weight
        gram = weighted @ inputs
        self.solver = np.linalg.solve(gram + np.diag(prior), weighted)  # [coefficient, row]
        plain = self.solver @ outcomes
        missed = outcomes - inputs @ plain
        noisy = missed.std(axis=0) > EXACT * np.abs(outcomes).max(axis=0)
        self._shrinkers = {}
        for place in np.flatnonzero(noisy):
            own = outcomes[:, place]
            sums = NormalEquations(gram[None], (weighted @ own)[None], float(weight @ own**2))
            penalised = gram + np.diag(_by_evidence(sums, len(own), prior, group))
            self._shrinkers[place] = np.linalg.solve(penalised, gram + np.diag(prior))
        self.coefficients = self.shrunk(plain)
        # Each is [row, outcome], and 0 for an outcome without noise.
        self.plain_residuals = missed * noisy
        self.residuals = (outcomes - inputs @ self.coefficients) * noisy

    def shrunk(self, plain: Floats) -> Floats:
        """Of [coefficient, outcome]."""
        found = plain.copy()
        for place, shrinker in self._shrinkers.items():
            found[:, place] = shrinker @ plain[:, place]
        return found


def _by_evidence(sums: NormalEquations, rows: int, prior: Floats, group: Indices) -> Floats:
    """Each input's penalty (MacKay, 1992)."""
    penalties = prior
    for _ in range(EVIDENCE_STEPS):
        [weights], [settled], noise = sums.solve(penalties, rows)
        variances = np.bincount(group, weights**2) / np.bincount(group, settled)
        learned = noise / np.maximum(variances, 1e-9 * noise + 1e-300)
        penalties = np.where(group > 0, np.maximum(learned[group], prior), prior)
    return penalties
