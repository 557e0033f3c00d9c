"""Run any learner on a log, and make its result a policy."""

from dataclasses import replace

from nextbest.features.profile import profile_of
from nextbest.logs.log import Log
from nextbest.logs.past import own_features
from nextbest.policies.catalogue import with_catalogue
from nextbest.policies.policy import Policy
from nextbest.policies.samplers import Sampler
from nextbest.reasons.tree import Tree
from nextbest.runs.export import export
from nextbest.training.balance import balanced
from nextbest.training.dataset import Dataset
from nextbest.training.learner import Fitted, Learner
from nextbest.training.task import Task


def fit(learner: Learner, task: Task) -> Fitted:
    """With a record of it in the run's metrics."""
    if not learner.records_start:
        task.workspace.record("start", device="cpu", settings=learner.model_dump(mode="json"))
    if not learner.allows_for_confounding:
        task = replace(task, data=balanced(task.data, task.seed))
    fitted = learner.fit(task)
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
