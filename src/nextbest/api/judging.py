"""The verdict on a run that has just been trained."""

from dataclasses import replace
from functools import partial
from pathlib import Path

from nextbest.api.baselines import Baseline
from nextbest.api.findings import findings, with_warnings
from nextbest.api.holdout import Split
from nextbest.api.learn import Recipe
from nextbest.api.stages import Understudies
from nextbest.auto.cautious import cautious_obstacle, pointing_to_caution
from nextbest.evaluation.judge import Judge
from nextbest.evaluation.result import Evaluation
from nextbest.evaluation.targets import kinds as targets
from nextbest.files import strict_json, write_whole
from nextbest.outputs import EVALUATION, REPORT
from nextbest.policies.policy import Policy
from nextbest.report.page import write_report
from nextbest.report.portrait import Portrait
from nextbest.runs.folder import read_metrics
from nextbest.runs.learned import overlap_warning, remember
from nextbest.threads import both
from nextbest.training.history import history_hint

HELD_OUT = "episodes that it did not learn from"
IN_STAGES = "episodes, each judging a policy that was learned in the same way without it"


def judge_run(
    split: Split,
    recipe: Recipe,
    policy: Policy,
    understudies: Understudies,
    baseline: Baseline,
    folder: Path,
) -> Evaluation:
    """Judge the policy, and leave the evaluation and the report in its folder."""
    log, held = split.whole, split.held

    def meanwhile() -> str | None:
        remember(log, split.learned, policy, folder)
        return history_hint(log, recipe.config.gamma)

    judged = partial(_judged, split, recipe, policy, understudies, baseline)
    found, hint = both(judged, meanwhile)
    evaluation, portrait = found
    seen = [overlap_warning(held, run) for run in baseline.runs if held]
    if not (
        recipe.config.cautious or cautious_obstacle(recipe.config, recipe.learner, log.actions)
    ):
        evaluation = pointing_to_caution(evaluation)
    evaluation = with_warnings(evaluation, log, [warning for warning in (*seen, hint) if warning])
    evaluation = replace(evaluation, policy_id=policy.id)
    write_whole(folder / EVALUATION, strict_json(evaluation.to_dict(), indent=1) + "\n")
    write_report(folder / REPORT, evaluation, portrait, read_metrics(folder))
    return evaluation


def _judged(
    split: Split, recipe: Recipe, policy: Policy, understudies: Understudies, baseline: Baseline
) -> tuple[Evaluation, Portrait]:
    log, held, other = split.whole, split.held, baseline.target(split.whole)
    if held is None or isinstance(understudies, str):
        reason = split.reason or str(understudies)
        portrait = Portrait.of(log, "", targets.served(policy, log), other)
        return Evaluation(warnings=[reason], reason=reason), portrait
    target = targets.served(policy, held)
    if split.stages:
        each = (targets.served(understudy, held) for understudy in understudies)
        target = targets.staged(target, list(zip(split.stages, each, strict=True)), held)
    config, accounts, hidden = recipe.config, recipe.accounts, baseline.hidden(log)
    judge = Judge(accounts.net(held), config.gamma, config.seed, recipe.executor, hidden)
    found = findings(judge, accounts, target, other, config.hidden_bias)
    scope = IN_STAGES if split.stages else HELD_OUT
    return found, Portrait.of(accounts.net(log), scope, target, other, (judge, found))
