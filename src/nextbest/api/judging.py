"""The verdict on a run that has just been trained."""

from dataclasses import replace
from pathlib import Path

from nextbest.api.baselines import Baseline
from nextbest.api.findings import findings, with_warnings
from nextbest.api.holdout import WAY_OUT, Split
from nextbest.api.learn import Recipe, Trained
from nextbest.auto.cautious import cautious_obstacle, pointing_to_caution
from nextbest.errors import InputError, TrainingError
from nextbest.evaluation.judge import Judge
from nextbest.evaluation.result import Evaluation
from nextbest.evaluation.targets import kinds as targets
from nextbest.evaluation.targets.target import Target
from nextbest.files import strict_json, write_whole
from nextbest.progress import advance, quietly
from nextbest.report.page import write_report
from nextbest.report.portrait import Portrait
from nextbest.runs.folder import EVALUATION, REPORT, read_metrics
from nextbest.runs.learned import overlap_warning, remember
from nextbest.training.history import history_hint

HELD_OUT = "episodes that it did not learn from"
IN_STAGES = "episodes, each judging a policy that was learned in the same way without it"


def judge_run(
    split: Split, recipe: Recipe, trained: Trained, baseline: Baseline, folder: Path
) -> Evaluation:
    """Judge the policy, and leave the evaluation and the report in its folder."""
    log, policy = split.whole, trained.policy
    remember(log, split.learned, policy, folder)
    other = baseline.target(log)
    evaluation, portrait = _judged(split, recipe, trained, other, baseline.hidden(log))
    seen = [overlap_warning(split.held, run) for run in baseline.runs if split.held]
    if not (
        recipe.config.cautious or cautious_obstacle(recipe.config, recipe.learner, log.actions)
    ):
        evaluation = pointing_to_caution(evaluation)
    hint = history_hint(log, recipe.config.gamma)
    evaluation = with_warnings(evaluation, log, [warning for warning in (*seen, hint) if warning])
    write_whole(folder / EVALUATION, strict_json(evaluation.to_dict(), indent=1) + "\n")
    portrait = portrait or Portrait.of(log, "", targets.served(policy, log), other)
    write_report(folder / REPORT, evaluation, portrait, read_metrics(folder))
    return evaluation


def _judged(
    split: Split, recipe: Recipe, trained: Trained, other: Target | None, hidden: list[str]
) -> tuple[Evaluation, Portrait | None]:
    if split.held is None:
        return _unjudged(split.reason), None
    served = target = targets.served(trained.policy, split.held)
    if split.stages:
        try:
            target = _staged(split, recipe, trained, served)
        except (InputError, TrainingError) as error:
            cause = str(error).split(". ")[0].rstrip(".")
            reason = f"Nothing could be learned from a part of the log alone ({cause}). {WAY_OUT}"
            return _unjudged(reason), None
    config, accounts = recipe.config, recipe.accounts
    judge = Judge(accounts.net(split.held), config.gamma, config.seed, recipe.executor, hidden)
    found = findings(judge, accounts, target, other, config.hidden_bias)
    scope = IN_STAGES if split.stages else HELD_OUT
    return found, Portrait.of(accounts.net(split.whole), scope, target, other, (judge, found))


def _staged(split: Split, recipe: Recipe, trained: Trained, served: Target) -> Target:
    assert split.held is not None
    cheaper = replace(recipe, learner=trained.fitted.understudy or recipe.learner)
    stages = []
    for done, stage in enumerate(split.stages):
        advance("Learning from parts of the log, for the verdict", done, len(split.stages))
        with quietly():
            policy = stage.policy or cheaper.learn(split.whole.where(stage.learned)).policy
        stages.append((stage, targets.served(policy, split.held)))
    return targets.staged(served, stages, split.held)


def _unjudged(reason: str) -> Evaluation:
    return Evaluation(warnings=[reason], reason=reason)
