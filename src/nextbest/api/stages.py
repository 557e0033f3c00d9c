"""The policies that stand for the served one in its verdict, each from a part of the log."""

from collections.abc import Callable
from dataclasses import replace

from nextbest.api.holdout import WAY_OUT, Split
from nextbest.api.learn import Recipe, Trained
from nextbest.errors import InputError, TrainingError
from nextbest.evaluation.targets.staged import Stage
from nextbest.policies.policy import Policy
from nextbest.progress import advance, quietly
from nextbest.threads import both
from nextbest.training.dataset import Dataset
from nextbest.training.learner import Learner

Understudies = list[Policy] | str  # one for each stage, or why there is none


def learn_with_stages(
    split: Split, recipe: Recipe, learn: Callable[[Dataset], Trained]
) -> tuple[Trained, Understudies]:
    """`learn` gives the served policy. Where a core is idle, the stages learn meanwhile."""
    data = recipe.prepare(split.learned)
    if not split.stages:
        return learn(data), []
    # A log of several parts has room in memory for one fit.
    likely = recipe.learner.likely_understudy(data) if len(data.log.parts) == 1 else None
    trained, early = both(
        lambda: learn(data), lambda: _understudies(split, recipe, likely) if likely else []
    )
    learner = trained.fitted.understudy or recipe.learner
    return trained, early if learner == likely else _understudies(split, recipe, learner)


def _understudies(split: Split, recipe: Recipe, learner: Learner) -> Understudies:
    recipe, policies = replace(recipe, learner=learner), []

    def learned(stage: Stage) -> Policy:
        return recipe.learn(recipe.prepare(split.whole.where(stage.learned))).policy

    try:
        for done, stage in enumerate(split.stages):
            advance("Learning from parts of the log, for the verdict", done, len(split.stages))
            with quietly():
                policies.append(stage.policy or learned(stage))
    except (InputError, TrainingError) as error:
        cause = str(error).split(". ")[0].rstrip(".")
        return f"Nothing could be learned from a part of the log alone ({cause}). {WAY_OUT}"
    return policies
