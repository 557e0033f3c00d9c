"""From a Recipe to a Run: learn a policy, and judge it.

By default the policy learns from every episode, so none is left to judge it. Policies that are
learned in the same way from parts of the log stand in for it. Each is a stage of forward
validation, and is judged on episodes that it did not learn from.
"""

from concurrent.futures import Executor
from typing import NamedTuple

from nextbest.api.recipe import Recipe
from nextbest.api.run import Record, Run
from nextbest.api.split import WAY_OUT
from nextbest.api.verdict import no_verdict, verdict
from nextbest.auto.cautious import cautious, cautious_obstacle
from nextbest.errors import InputError
from nextbest.evaluation.kinds import registry as targets
from nextbest.evaluation.nuisances import Nuisances
from nextbest.evaluation.result import Evaluation
from nextbest.evaluation.scores import Scores
from nextbest.evaluation.target import staged
from nextbest.limited.learn import learn_within
from nextbest.logs.log import Log
from nextbest.parallel import INLINE
from nextbest.policies.policy import Policy
from nextbest.progress import advance, note, quietly
from nextbest.report.contents import ReportContents
from nextbest.runs.folder import Workspace
from nextbest.runs.learned import overlap_warning, remembered
from nextbest.threads import both
from nextbest.training import fit as learning
from nextbest.training.dataset import Dataset, prepare
from nextbest.training.history import history_hint
from nextbest.training.learner import Fitted, Learner
from nextbest.training.task import Task

HELD_OUT = "episodes that it did not learn from"
IN_STAGES = "episodes, each judging a policy that was learned in the same way without it"


class Stages(NamedTuple):
    policies: tuple[Policy, ...] = ()  # one for each stage of the split
    failure: str = ""  # why there are none, if they could not be learned


def fit(recipe: Recipe, workspace: Workspace | None = None, executor: Executor = INLINE) -> Run:
    """The run, in memory. Only a `workspace` with a folder writes anything, to resume from."""
    workspace, split = workspace or Workspace(), recipe.split
    data = _dataset(recipe, split.learned, executor)
    # A spare core learns the stages meanwhile, if their learner is known and memory holds two fits.
    likely = recipe.learner.likely_stage_learner(data) if len(data.log.parts) == 1 else None
    learned, stages = both(
        lambda: _learn(recipe, recipe.learner, data, workspace),
        lambda: _learn_stages(recipe, likely, executor) if likely else Stages(),
    )
    policy, fitted = learned
    if fitted.stopped:
        note(fitted.stopped)
    if (stage_learner := fitted.stage_learner or recipe.learner) != likely:
        stages = _learn_stages(recipe, stage_learner, executor)

    advance("Preparing the verdict")
    policy.learned, hint = both(
        lambda: remembered(split.whole, split.learned, policy),
        lambda: history_hint(split.whole, recipe.spec.gamma),
    )
    evaluation, contents = _judge(recipe, policy, stages, executor, [hint] if hint else [])
    settings = recipe.settings | {"learner": fitted.learner.model_dump(mode="json")}
    if not recipe.spec.cautious:  # which sets its own sampler anew for each log
        settings["sampler"] = policy.manifest.sampler.model_dump(mode="json")
    return Run(
        None, policy, evaluation, Record(recipe.request, settings, workspace.read(), contents)
    )


def _dataset(recipe: Recipe, log: Log, executor: Executor) -> Dataset:
    return prepare(recipe.accounts.net(log), recipe.spec.gamma, executor, recipe.spec.sampler)


def _learn(
    recipe: Recipe, learner: Learner, data: Dataset, workspace: Workspace
) -> tuple[Policy, Fitted]:
    """Uses nothing but these episodes, so any others can judge the result."""
    spec, succession = recipe.spec, recipe.succession
    task = Task(data, spec.seed, workspace)
    if recipe.accounts.limits:
        return learn_within(recipe.accounts, learner, task, spec.sampler)
    fitted = learning.fit(learner, task)
    if spec.cautious:
        like = data.log if succession.fresh is None else data.log.where(succession.fresh)
        judged = recipe.split.held.size.episodes if recipe.split.held else 0
        fitted = cautious(fitted, task, like, judged, recipe.baseline.run)
    policy = learning.to_policy(fitted, data, spec.sampler)
    if succession.items_of:
        policy = policy.with_items_of(succession.items_of)
    return policy.revised(costs=spec.costs) if spec.costs else policy, fitted


def _learn_stages(recipe: Recipe, learner: Learner, executor: Executor) -> Stages:
    split, policies = recipe.split, []
    try:
        for done, stage in enumerate(split.stages):
            advance("Learning from parts of the log, for the verdict", done, len(split.stages))
            if (policy := stage.policy) is None:
                with quietly():
                    data = _dataset(recipe, split.whole.where(stage.learned), executor)
                    policy, _ = _learn(recipe, learner, data, Workspace())
            policies.append(policy)
    except InputError as error:
        cause = str(error).split(". ")[0].rstrip(".")
        failure = f"Nothing could be learned from a part of the log alone ({cause}). {WAY_OUT}"
        return Stages(failure=failure)
    return Stages(tuple(policies))


def _judge(
    recipe: Recipe, policy: Policy, stages: Stages, executor: Executor, remarks: list[str]
) -> tuple[Evaluation, ReportContents]:
    spec, split, accounts, baseline = recipe.spec, recipe.split, recipe.accounts, recipe.baseline
    log, held, against = split.whole, split.held, baseline.target(split.whole)
    if held and baseline.run and (overlap := overlap_warning(held, baseline.run)):
        remarks = [overlap, *remarks]
    if held is None or stages.failure:
        evaluation = no_verdict(split.reason or stages.failure, log, policy, remarks)
        return evaluation, ReportContents.of(log, "", targets.served(policy, log), against)

    target = targets.served(policy, held)
    if split.stages:
        each = (targets.served(own, held) for own in stages.policies)
        target = staged(target, list(zip(split.stages, each, strict=True)))
    nuisances = Nuisances(accounts.net(held), spec.gamma, spec.seed, executor, baseline.hidden(log))
    caution = not (spec.cautious or cautious_obstacle(spec, recipe.learner, log.actions))
    evaluation, assessment = verdict(
        Scores(nuisances, target, against),
        accounts,
        hidden_bias=spec.hidden_bias,
        remarks=remarks,
        suggests_caution=caution,
    )
    scope = IN_STAGES if split.stages else HELD_OUT
    return evaluation, ReportContents.of(accounts.net(log), scope, target, against, assessment)
