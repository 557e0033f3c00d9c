"""Whether a policy beats the best single action. If it does not, no model is needed."""

import numpy as np

from nextbest.evaluation import wording
from nextbest.evaluation.comparison import Comparison
from nextbest.evaluation.hidden_bias import allowing_for
from nextbest.evaluation.judge import Judge
from nextbest.evaluation.result import OverSingle


def over_single(
    judge: Judge, comparison: Comparison, hidden_bias: float | None
) -> OverSingle | None:
    """The action is picked on the episodes that judge it, which errs on its side."""
    table = comparison.sample["policy"].table
    advantage = table.td_error + table.nuisances.taken - table.nuisances.value
    if not np.isfinite(advantage).all():
        return None
    if (best := judge.ratios.best_single(judge.log, table.seen, advantage)) is None:
        return None
    action, target = best
    judge.lend(policy := comparison.sides["policy"].target, target)
    found = allowing_for(judge.compare(policy, target), hidden_bias)
    return OverSingle(
        action, found.lift, found.verdict, wording.single(action, found.verdict, found.lift)
    )
