"""Run any learner on a task."""

from abc import ABC, abstractmethod

from nextbest.training.learner import DirectLearner, Fitted, Learner
from nextbest.training.task import Task


class Chooser(Learner, ABC):
    """Fits other learners, and returns the result of one."""

    @abstractmethod
    def choose(self, task: Task) -> Fitted: ...


def fit(learner: Learner, task: Task) -> Fitted:
    if isinstance(learner, Chooser):
        fitted = learner.choose(task)
    elif isinstance(learner, DirectLearner):
        task.workspace.record("start", device="cpu", settings=learner.model_dump(mode="json"))
        fitted = learner.fit(task.data, task.seed)
    else:
        # Only these learners pay for importing JAX.
        from nextbest.training.gradient import GradientLearner
        from nextbest.training.logged import fit_on_log

        assert isinstance(learner, GradientLearner)
        fitted = fit_on_log(learner, task)
    task.workspace.record("stop", reason=fitted.stopped, details=fitted.details)
    return fitted
