"""Whether a policy beats the best single action. If it does not, no model is needed."""

import numpy as np

from nextbest.evaluation import wording
from nextbest.evaluation.hidden_bias import allowing_for
from nextbest.evaluation.nuisances import Nuisances
from nextbest.evaluation.result import OverSingle
from nextbest.evaluation.scores import Scores


def over_single(
    nuisances: Nuisances, scores: Scores, hidden_bias: float | None
) -> OverSingle | None:
    """The action is picked on the episodes that judge it, which errs on its side."""
    table = scores.sample["policy"].table
    advantage = table.td_error + table.predictions.taken - table.predictions.value
    if not np.isfinite(advantage).all():
        return None
    if (best := nuisances.ratios.best_single(nuisances.log, table.seen, advantage)) is None:
        return None
    action, target = best
    nuisances.lend(policy := scores.sides["policy"].target, target)
    found = allowing_for(nuisances.scores(policy, target), hidden_bias)
    return OverSingle(
        action, found.lift, found.verdict, wording.single(action, found.verdict, found.lift)
    )
