"""What every learner is: frozen settings that turn a Task into something to export."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, ClassVar

from nextbest.features.graph import Graph, Outputs
from nextbest.policies.manifest import Manifest
from nextbest.policies.samplers import Sampler
from nextbest.reasons.tree import Tree
from nextbest.settings import Settings
from nextbest.training.dataset import Dataset
from nextbest.training.problem import Problem
from nextbest.training.task import Task


class Learner(Settings, ABC):
    name: str

    records_start: ClassVar[bool] = False  # whether `fit` does, with more to say than its settings
    # Whether `fit` takes the log as it is. Otherwise its weights first allow for what else the old
    # rule went by.
    allows_for_confounding: ClassVar[bool] = False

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
