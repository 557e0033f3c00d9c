"""Columns that no model sees, and that may have guided the old rule.

No log tells a confounder from a column that the action changed, and the verdict must allow for the
one but not for the other. So where such a column matters, the user is asked which it is.
"""

import shlex
from collections.abc import Collection
from dataclasses import replace

import numpy as np

from nextbest.arrays import Floats
from nextbest.errors import listing
from nextbest.evaluation.diagnostics.evidence import (
    NEARLY_ALL,
    Evidence,
    Feature,
    partialled,
    standardised,
)
from nextbest.evaluation.diagnostics.leaks import is_outcome, shows_reward
from nextbest.evaluation.diagnostics.periods import is_sorted_by
from nextbest.evaluation.diagnostics.propensities import holds_propensities
from nextbest.evaluation.nuisances import Nuisances
from nextbest.evaluation.result import Allowance, span
from nextbest.evaluation.scores import Scores
from nextbest.evaluation.verdict import Assessment, LeftOut
from nextbest.significance import CHEAP_FALSE_ALARMS, critical_z

LEAST_UNTRIED = 0.05  # the share of rows whose action they must fix, to leave no second answer
MOST_SUSPECTS = 8  # that the verdict is worked out with; a question about more is not answered


def suspects(evidence: Evidence, spared: Collection[str]) -> list[Feature]:
    """Return the left-out columns that go with both the action and the reward, strongest first.

    This only screens them. Whether they matter is seen by working the verdict out with them.
    """
    columns = [each for each in evidence.left_out if each.name not in spared]
    columns = [each for each in columns if each.ordered or 10 * each.distinct <= len(each.codes)]
    if not columns:
        return []
    taken = evidence.action[:, None] == evidence.common_actions
    residual = _residual(standardised(evidence.reward.cells.to_numpy()), evidence)
    critical, strengths = critical_z(len(columns), CHEAP_FALSE_ALARMS), {}
    for column in columns:
        on_action = max(column.bearing_on(1.0 * each) for each in taken.T)
        # Over several steps it may bear on later rewards alone.
        on_reward = max(column.bearing_on(residual), critical * evidence.sequential)
        if min(on_action, on_reward) >= critical and not _came_after(column, evidence, residual):
            strengths[column] = on_action * on_reward
    return sorted(strengths, key=lambda column: -strengths[column])[:MOST_SUSPECTS]


def _residual(values: Floats, evidence: Evidence) -> Floats:
    """Return what a linear model of the action and the features leaves of these values."""
    design = np.column_stack([evidence.action[:, None] == evidence.common_actions, evidence.basis])
    return partialled(values[:, None], design, evidence.weight)[:, 0]


def _came_after(column: Feature, evidence: Evidence, residual: Floats) -> bool:
    """Whether it is an outcome, the logged propensity, or a row's number in order of reward."""
    if is_outcome(column, evidence) or shows_reward(column, evidence) in ("exact", "side"):
        return True
    if column.ordered:  # as a later weight is, where the reward is the weight gained
        own = _residual(standardised(column.numbers), evidence)
        if (own @ residual) ** 2 > NEARLY_ALL * (own @ own) * (residual @ residual):
            return True
    numbered = column.distinct == len(column.codes) and is_sorted_by(evidence.reward.codes, column)
    return numbered or holds_propensities(column, evidence)


def effect_of_left_out(assessment: Assessment) -> LeftOut:
    """Work the verdict out again, with the suspect columns among the confounders.

    Where that moves the lift, its interval is to span both answers until the user gives one.
    """
    scores, lift = assessment.scores, assessment.lift
    old, log = scores.nuisances, scores.log
    if not (unasked := log.diagnosis.unasked) or lift.low is None:
        return LeftOut()
    hidden = log.features.keys() - old.columns.keys()
    log = replace(log, confounders=log.confounders | unasked)
    nuisances = Nuisances(log, old.gamma, old.scorer.seed, old.executor, hidden)
    other = Assessment(Scores(nuisances, scores.target, scores.baseline, scores.lead))
    names = list(unasked)
    listed, them = shlex.quote(",".join(names)), "it" if len(names) == 1 else "them"
    asked = f"{'Was' if len(names) == 1 else 'Were'} {listing(names)} known before the decision?"
    answers = f"If so, pass --confounders {listed}, and if not, --after {listed}."
    untried = sum(other.unsupported.values()) - sum(assessment.unsupported.values())
    if other.lift.low is None or (untried > LEAST_UNTRIED and other.verdict != assessment.verdict):
        # They fix the action in some rows, as take-up does, so the log has no second answer.
        said = f"{asked} Allowing for {them} leaves too few like cases to compare. {answers}"
        return LeftOut(question=said, changes_verdict=True)
    now, then = (each.measurement("lift") for each in (assessment, other))
    if abs(then.mean.value - now.mean.value) <= (now.mean.standard_error or 0):
        return LeftOut()  # other models of the same columns would move it as far
    first, second = now.estimate, then.estimate
    down, up = (first.low or 0) - (second.low or 0), (second.high or 0) - (first.high or 0)
    said = (
        f"{asked} Allowing for {them} moves the lift's interval from {span(lift, '+')} to "
        f"{span(other.lift, '+')}, so the one that is given spans both. {answers}"
    )
    return LeftOut(Allowance(max(down, 0), max(up, 0)), said, other.verdict != assessment.verdict)
