"""What every learner is: frozen settings that turn a `Task` into a `Fitted` model.

`fit` runs any learner, and `to_policy` exports its result.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

from nextbest.data.log import Log
from nextbest.data.past import own_features
from nextbest.errors import counted
from nextbest.learners.confounding import balanced
from nextbest.learners.dataset import Dataset, winsorised
from nextbest.learners.problem import Problem
from nextbest.policy.catalogue import with_catalogue
from nextbest.policy.export import export
from nextbest.policy.features.graph import Graph, Outputs
from nextbest.policy.features.profile import profile_of
from nextbest.policy.manifest import Manifest
from nextbest.policy.policy import Policy
from nextbest.policy.reasons.tree import Tree
from nextbest.policy.run_folder import Workspace
from nextbest.policy.samplers import Sampler
from nextbest.settings import Settings


@dataclass(frozen=True)
class Task:
    data: Dataset
    seed: int = 0
    workspace: Workspace = field(default_factory=Workspace)
    deadline: float = math.inf  # by time.monotonic; a fit that can will wind down from then on
    ranks_rows: bool = False  # limits need scores that say where an action gains most


class Learner(Settings, ABC):
    name: str

    records_start: ClassVar[bool] = False  # whether `fit` does, with more to say than its settings
    # Whether `fit` takes the log as it is. Otherwise its weights first allow for what else the old
    # rule went by.
    allows_for_confounding: ClassVar[bool] = False
    clips_outliers: ClassVar[bool] = False  # whether it learns from winsorised rewards

    @abstractmethod
    def fit(self, task: Task) -> "Fitted": ...

    def likely_stage_learner(self, data: Dataset) -> "Learner | None":
        """What `Fitted.stage_learner` will probably be, so that it can learn while this one does.

        None where two fits cannot share a process.
        """
        return self


@dataclass(frozen=True)
class Fitted:
    learner: Learner  # settings that give this result again
    to_onnx: Callable[[Graph, str], Outputs]  # from the encoded state to "scores", and more
    stopped: str = ""  # why training stopped, as a sentence
    sampler: Sampler = field(default_factory=Sampler)  # unless the user names another
    details: dict[str, Any] = field(default_factory=dict)  # JSON, for metrics and the report
    # What learns from parts of the log for the verdict, if not the learner that was asked for.
    # It should be cheap, and owe nothing to this log's noise.
    stage_learner: Learner | None = None
    safer: Learner | None = None  # one that keeps to what the log tried, where this fit left it
    effects: Callable[[Graph, str], Outputs] | None = None  # the graph of an `EffectModel`
    rules: Tree | None = None  # where the model is that tree, and nothing more

    def manifest(self, problem: Problem, sampler: Sampler | None, **read: Any) -> Manifest:
        """`read` says how rows were read: the manifest's `columns`, `features` and `spellings`."""
        return Manifest(
            learner=self.learner.name,
            gamma=problem.gamma,
            actions=problem.served,
            sampler=sampler or self.sampler,
            encoder=problem.encoder,
            rules=self.rules,
            **read,
        )


def fit(learner: Learner, task: Task) -> Fitted:
    """Fit the learner, free of confounding, and record the fit in the run's metrics."""
    if not learner.records_start:
        task.workspace.record("start", device="cpu", settings=learner.model_dump(mode="json"))
    data, outliers = winsorised(task.data) if learner.clips_outliers else (task.data, 0)
    task = replace(task, data=data)
    if not learner.allows_for_confounding:
        task = replace(task, data=balanced(task.data, task.seed))
    fitted = learner.fit(task)
    if outliers:
        said = f"Drew in {counted(outliers, 'reward')} far beyond all others, for learning only."
        fitted = replace(fitted, stopped=f"{fitted.stopped} {said}")
    if (base := task.data.problem.base) and fitted.learner == learner:
        said = f"Rewards differ very little for their size, so scores leave out {base:.9g}."
        fitted = replace(fitted, stopped=f"{fitted.stopped} {said}".lstrip())
    task.workspace.record("stop", reason=fitted.stopped, details=fitted.details)
    return fitted


def to_policy(fitted: Fitted, data: Dataset, sampler: Sampler | None = None) -> Policy:
    log, problem = data.log, data.problem
    read = {"columns": log.columns, "features": own_features(log), "spellings": log.spellings}
    manifest = fitted.manifest(
        problem, sampler, **read, history=log.history, profile=profile_of(log, problem.encoder)
    )
    if fitted.rules:
        manifest = manifest.model_copy(update={"dotted": _dotted(log, fitted.rules)})
    if problem.items:
        manifest = with_catalogue(manifest, log, problem.items.encoder)
    return export(manifest, fitted.to_onnx)


def _dotted(log: Log, tree: Tree) -> tuple[str, ...]:
    """Names such as "sepal.length" that the source has as columns, so SQL can read them."""
    names = [name for name in (*tree.columns, log.columns.available or "") if "." in name]
    plain = {*log.history.kinds} if log.history else set()
    for piece in log.table.pieces if names and not log.table.origin else ():
        plain |= set(piece.frame.collect_schema())
    return tuple(name for name in names if name in plain)
