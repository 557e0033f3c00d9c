"""From a Spec and a Log to a Run: check the one against the other, learn a policy, and judge it.

By default the policy learns from every episode, so none is left to judge it. Policies that are
learned in the same way from parts of the log stand in for it. Each is a stage of forward
validation, and is judged on episodes that it did not learn from.

`hold_out` makes that split, `Recipe.of` refuses what can be refused before any learning, and `fit`
does the work. None of them needs a folder.
"""

from concurrent.futures import Executor
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple

import polars as pl

from nextbest.api.run import Record, Run
from nextbest.api.verdict import Baseline, no_verdict, verdict, with_step
from nextbest.data.actions.choices import Choices, availability
from nextbest.data.layout import AVAILABLE, REWARD
from nextbest.data.log import Log
from nextbest.data.past import succeeding, with_history
from nextbest.errors import InputError
from nextbest.evaluation.actions import Compared
from nextbest.evaluation.diagnostics.diagnose import as_released, diagnosed
from nextbest.evaluation.kinds import registry as targets
from nextbest.evaluation.kinds.choices import probabilities
from nextbest.evaluation.kinds.kind import decisions_of
from nextbest.evaluation.nuisances import Nuisances
from nextbest.evaluation.result import Evaluation, SmallerStep
from nextbest.evaluation.scores import Scores
from nextbest.evaluation.stages import Stage, lead_over_stages, staged
from nextbest.learners import learner as learning
from nextbest.learners.blend.learner import effect_model
from nextbest.learners.cautious import cautious, cautious_obstacle, is_too_far
from nextbest.learners.dataset import Dataset, check_learnable, prepare
from nextbest.learners.history import choose_history, history_hint
from nextbest.learners.learner import Fitted, Learner, Task
from nextbest.learners.limited.accounts import Accounts
from nextbest.learners.limited.learn import check_limits, learn_within
from nextbest.learners.registry import check_fits
from nextbest.parallel import INLINE, both, one_blas_thread
from nextbest.policy.learned import content_digest, overlap_warning, remembered
from nextbest.policy.policy import Policy
from nextbest.policy.run_folder import Workspace
from nextbest.progress import advance, note, quietly
from nextbest.report.contents import ReportContents
from nextbest.spec import Spec

HOLDOUT = 0.3  # of a large log, or of one that is split by time
# A cautious step is proved for the very policy that is served, so it has no stages. Learning it and
# proving it need episodes alike.
CAUTIOUS_HOLDOUT = 0.5
# The shares of a log that the stages learn from. A third stage would cost a fit, and bring the
# judged policies little nearer to the served one.
STAGES = (0.25, 0.55)
# Beyond all three, what is held out is missed by neither the policy nor the interval.
LARGE_ROWS, LARGE_UNITS, LARGE_EARNING = 150_000, 20_000, 3_000
FEWEST_HELD = 10  # episodes; fewer would give no verdict, and are better learned from
WAY_OUT = "Judge the run on other episodes with nextbest evaluate."
UNDERSTOOD = "features used"  # in a run's request; those of earlier releases lack it
TOO_SMALL = f"The log is too small to split, so all of it was learned from. {WAY_OUT}"


@dataclass(frozen=True)
class Split:
    whole: Log
    learned: Log  # by the policy that is served
    held: Log | None = None  # the episodes that judge
    reason: str = ""  # why none does
    stages: tuple[Stage, ...] = ()  # where the served policy learns from those too


def hold_out(
    log: Log, spec: Spec, fresh: pl.Expr | None = None, tried: tuple[Stage, ...] = ()
) -> Split:
    """Choose the episodes that the policy learns from, and those that judge it.

    With `spec.holdout`, or on a large log, a share is kept for judging alone. Otherwise the policy
    learns from all, and forward validation judges it. If `fresh` is given, only the episodes that
    it selects may judge. `tried` are stages that exist already, and replace the usual ones.
    """
    if tried:
        judged = pl.any_horizontal(stage.judged for stage in tried)
        return Split(log, log, log.where(judged), stages=tried)
    if spec.holdout == 0:
        return Split(log, log, reason=f"No episode was held out, since --holdout is 0. {WAY_OUT}")
    if spec.holdout_by == "time" and not log.time:
        note("With no --time column, the latest episodes are the last in the file.")
    pool = log if fresh is None else log.where(fresh)
    holdout = spec.holdout or (CAUTIOUS_HOLDOUT if spec.cautious else None)
    in_stages = holdout is None and spec.holdout_by == "random" and not _is_large(pool)
    # Episodes that cannot judge come first, so that the stages learn from them.
    spent = 1 - pool.size.episodes / log.size.episodes
    share = min((1 - STAGES[0]) / (1 - spent or 1), 1) if in_stages else holdout or HOLDOUT
    if not FEWEST_HELD <= round(share * pool.size.episodes) < log.size.episodes:
        return Split(log, log, reason=TOO_SMALL)
    if log.units < 2:
        reason = f'"{log.unit}" has only one unit, so nothing could judge. {WAY_OUT}'
        return Split(log, log, reason=reason)

    def last(part: float) -> pl.Expr:
        marked = pl.lit(True) if part == 1 else pool.last(part, spec.holdout_by, spec.seed)
        return marked if fresh is None else marked & fresh

    held = last(share)
    if not in_stages:
        return Split(log, log.where(~held), log.where(held))
    left = [(1 - each) / (1 - STAGES[0]) for each in STAGES]  # of the judged episodes
    ends = [(part, last(share * part)) for part in left] + [(0, pl.lit(False))]
    stages = tuple(
        Stage(~own, own & ~later, part - rest) for (part, own), (rest, later) in pairwise(ends)
    )
    return Split(log, log, log.where(held), stages=stages)


def _is_large(log: Log) -> bool:
    if log.size.rows <= LARGE_ROWS or log.units < LARGE_UNITS:
        return False
    return bool(log.parts.select((pl.col(REWARD) != 0).sum()).sum().item() >= LARGE_EARNING)


@dataclass(frozen=True)
class Succession:
    """What `retrain` knows of the live policy that a run is to follow. `train` knows none of it."""

    fresh: pl.Expr | None = None  # the episodes that it did not learn from; only those may judge
    trials: tuple[Stage, ...] = ()  # earlier candidates, which take the place of the usual stages
    items_of: Policy | None = None  # the policy whose items to choose from, in place of the log's


@dataclass(frozen=True)
class Recipe:
    """The learner and the baseline are objects, since a user's own cannot be stated in a Spec."""

    spec: Spec
    learner: Learner
    baseline: Baseline
    succession: Succession
    log: Log  # as it was read, with the columns that the limits and the baseline need
    split: Split
    accounts: Accounts  # of the whole log
    released: bool = False  # whether it resumes a run that was begun before logs were acted on

    @classmethod
    def of(
        cls,
        spec: Spec,
        log: Log,
        learner: Learner,
        baseline: Baseline,
        succession: Succession | None = None,
        released: bool = False,
    ) -> "Recipe":
        succession = succession or Succession()
        baseline, log = baseline.asking(baseline.read(log))
        baseline.target(log)  # so that a baseline that cannot be judged is refused before learning
        check_fits(learner.name, log.actions)
        spec = spec.model_copy(update={"gamma": spec.gamma_for(log)})
        if spec.cautious and (obstacle := cautious_obstacle(spec, learner, log.actions)):
            raise InputError(f"--cautious {obstacle}.")
        has_period = succession.fresh is not None  # `retrain` chooses its own
        understood = (
            as_released(log)
            if released
            else diagnosed(log, baseline.runs, learns=True, whole_period=has_period)
        )
        split = hold_out(understood, spec, succession.fresh, succession.trials)
        check_learnable(split.learned, spec.gamma, spec.sampler)
        if spec.history:
            split = _with_history(split, spec.gamma, baseline.run)
        accounts = Accounts.of(split.whole, spec.costs or {}, spec.all_limits)
        if accounts.limits:
            check_limits(accounts, learner, spec.gamma, spec.sampler)
        return cls(spec, learner, baseline, succession, log, split, accounts, released)

    @property
    def settings(self) -> dict[str, Any]:
        """The Spec as it is stored, with the log's columns and every setting of the learner."""
        whole = {
            "columns": self.log.columns.given(),
            "learner": self.learner.model_dump(mode="json"),
        }
        return self.spec.model_dump(mode="json", exclude={"learner"}) | whole

    @cached_property
    def request(self) -> dict[str, Any]:
        """Enough to notice that a resumed run was given other settings, or another log."""
        log = self.log
        reward = log.parts.select(pl.col(REWARD).sum()).sum().item()
        outline = {"rows": log.size.rows, "features": list(log.features)}
        outline |= {"total reward": f"{reward:.9g}", "contents": content_digest(log)}
        outline |= {} if self.released else {UNDERSTOOD: list(self.split.whole.features)}
        return {"settings": self.settings, "log": outline}


def _with_history(split: Split, gamma: float, rival: Policy | None) -> Split:
    """Chosen once, as the verdict needs the same columns on the episodes that judge."""
    history = choose_history(split.learned, gamma)
    if rival and (its := rival.manifest).history and split.whole.table.origin:
        history = succeeding(history, its.history, its.columns, split.whole.columns)
    recalled = "; ".join(recall.words for recall in history.recalls)
    note(f"From each episode's past, the policy recalls: {recalled or 'nothing that rows lack'}.")
    whole = with_history(split.whole, history)
    learned = whole if split.learned is split.whole else with_history(split.learned, history)
    held = split.held and with_history(split.held, history)
    return replace(split, whole=whole, learned=learned, held=held)


HELD_OUT = "episodes that it did not learn from"
BEYOND = (
    "All rows seem to follow one curve, so the policy may give a row an amount that only other "
    "rows got. No log shows whether that does harm. If it could, set extrapolate = false under "
    '[learner], with name = "blend".'
)
IN_STAGES = "episodes, each judging a policy that was learned in the same way without it"


class Stages(NamedTuple):
    policies: tuple[Policy, ...] = ()  # one for each stage of the split
    failure: str = ""  # why there are none, if they could not be learned


class Learned(NamedTuple):
    """What is kept of a fit, whose arrays would only take memory from the verdict."""

    policy: Policy
    learner: Learner
    safer: Learner | None
    stages: Stages


@one_blas_thread()
def fit(recipe: Recipe, workspace: Workspace | None = None, executor: Executor = INLINE) -> Run:
    """The run, in memory. Only a `workspace` with a folder writes anything, to resume from."""
    workspace, split = workspace or Workspace(), recipe.split
    policy, learner, safer, stages = _learn_all(recipe, workspace, executor)
    hint = history_hint(split.whole, recipe.spec.gamma)
    remarks = [each for each in (BEYOND * bool(safer), hint) if each]
    evaluation, contents, is_far = _judge(recipe, policy, stages, executor, remarks)
    settings = recipe.settings | {"learner": learner.model_dump(mode="json")}
    if not recipe.spec.cautious:  # which sets its own sampler anew for each log
        settings["sampler"] = policy.manifest.sampler.model_dump(mode="json")
    contents = replace(contents, title=recipe.spec.title)
    record = Record(recipe.request, settings, workspace.read(), contents)
    run = Run(None, policy, evaluation, _record=record)
    smaller = _smaller(recipe, safer, is_far) if evaluation.verdict == "unclear" else None
    return _offering(run, smaller, executor) if smaller else run


def _learn_all(recipe: Recipe, workspace: Workspace, executor: Executor) -> Learned:
    """The policy with its effects and fingerprints, and its stages."""
    split = recipe.split
    data = _dataset(recipe, split.learned, executor)
    # A spare core learns the stages meanwhile, if their learner is known and memory holds two fits.
    is_spare = split.stages and len(data.log.parts) == 1
    likely = recipe.learner.likely_stage_learner(data) if is_spare else None
    learned, stages = both(
        lambda: _learn(recipe, recipe.learner, data, workspace),
        lambda: _learn_stages(recipe, likely, executor) if likely else Stages(),
    )
    policy, fitted = learned
    policy = policy.with_gaps(split.learned)
    if fitted.stopped:
        note(fitted.stopped)
    if (stage_learner := fitted.stage_learner or recipe.learner) != likely:
        stages = _learn_stages(recipe, stage_learner, executor)
    advance("Preparing the verdict")
    # Episodes from before a change are not new to the policy, although it did not learn from them.
    seen = recipe.log if split.whole.diagnosis.first("period") else split.learned
    # Under a limit on an outcome, the learner saw rewards less their prices.
    own = fitted if all(map(recipe.accounts.is_certain, recipe.accounts.limits)) else None
    effects, fingerprints = both(
        lambda: effect_model(own, Task(data, recipe.spec.seed)),
        lambda: remembered(recipe.log, seen, policy),
    )
    policy = policy.revised(effects=effects)
    policy.learned = fingerprints
    return Learned(policy, fitted.learner, fitted.safer, stages)


def _smaller(recipe: Recipe, safer: Learner | None, is_far: bool) -> Recipe | None:
    """The recipe of a step that the log may prove. `retrain` takes such steps by itself."""
    spec, whole = recipe.spec, recipe.split.whole
    if recipe.succession.fresh is not None or not recipe.split.held or spec.cautious:
        return None
    if safer:
        return replace(recipe, learner=safer)
    if not is_far or cautious_obstacle(spec, recipe.learner, whole.actions):
        return None
    spec = spec.model_copy(update={"cautious": True})
    return replace(recipe, spec=spec, split=hold_out(whole, spec))


def _offering(run: Run, smaller: Recipe, executor: Executor) -> Run:
    """The run with that step, if it is proved. The reason says how it fared."""
    advance("Trying a smaller step")
    try:
        with quietly():
            step = fit(smaller, executor=executor)
    except InputError:  # half of the log may be too little to learn from
        return run
    offer = SmallerStep(f"step-{step.policy.id}", step.evaluation.lift)
    evaluation = with_step(run.evaluation, step.evaluation, offer)
    return replace(run, evaluation=evaluation, step=step if evaluation.step else None)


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
) -> tuple[Evaluation, ReportContents, bool]:
    """Return the verdict, the report's contents, and whether the policy `is_too_far`."""
    spec, split, accounts, baseline = recipe.spec, recipe.split, recipe.accounts, recipe.baseline
    log, held, against = split.whole, split.held, baseline.target(split.whole)
    is_fresh = recipe.succession.fresh is not None  # known exactly, which fingerprints cannot match
    overlap = (
        overlap_warning(held, baseline.run) if held and baseline.run and not is_fresh else None
    )
    remarks = [overlap, *remarks] if overlap else remarks
    if held is None or stages.failure:
        evaluation = no_verdict(split.reason or stages.failure, log, policy, remarks)
        return evaluation, ReportContents.of(log, "", targets.served(policy, log), against), False

    target, in_stages = targets.served(policy, held), bool(split.stages)
    if in_stages and not baseline.run and _is_one_action(policy, log):
        # There are so few such policies that the whole log can both pick one and judge it.
        held, in_stages = log, False
        target = replace(targets.served(policy, log), picked_from=log.actions.count)
    if in_stages:
        each = (targets.served(own, held) for own in stages.policies)
        target = staged(target, list(zip(split.stages, each, strict=True)))
    nuisances = Nuisances(accounts.net(held), spec.gamma, spec.seed, executor, baseline.hidden(log))
    lead = (
        lead_over_stages(nuisances, target, split.stages, accounts.net(log)) if in_stages else None
    )
    evaluation, assessment = verdict(
        Scores(nuisances, target, against, lead),
        accounts,
        hidden_bias=spec.hidden_bias,
        remarks=remarks,
        units=spec.units,
        compared=Compared(spec.against_always),
    )
    if overlap and evaluation.verdict == "worse":  # only a win over a flattered baseline counts
        unjudged = no_verdict(overlap, log, policy, remarks)
        return unjudged, ReportContents.of(log, "", targets.served(policy, log), against), False
    scope = IN_STAGES if in_stages else "episodes" if held is log else HELD_OUT
    contents = ReportContents.of(accounts.net(log), scope, target, against, assessment)
    return evaluation, contents, is_too_far(assessment)


def _is_one_action(policy: Policy, log: Log) -> bool:
    """Whether the policy takes one and the same label in every row of the log."""
    if not isinstance(log.actions, Choices):
        return False
    target, always = targets.served(policy, log), True
    for rows in decisions_of(log):
        for some in (rows.head(100), rows):  # a few rows mostly tell
            chances = probabilities(target, some, availability(some[AVAILABLE], log.actions.count))
            if not (always := always & (chances == 1).all(axis=0)).any():
                return False
    return True
