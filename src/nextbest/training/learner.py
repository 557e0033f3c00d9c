"""What every learner is: frozen settings that turn a Dataset into something to export."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, ClassVar

from nextbest.features.graph import Graph, Outputs
from nextbest.policies.samplers import Sampler
from nextbest.settings import Settings
from nextbest.training.dataset import Dataset


class Learner(Settings):
    name: str
    takes: ClassVar[tuple[str, ...]] = ("choices",)  # the kinds of action


@dataclass(frozen=True)
class Fitted:
    learner: Learner  # settings that give this result again
    to_onnx: Callable[[Graph, str], Outputs]  # from the encoded state to "scores", and more
    stopped: str = ""  # why training stopped, as a sentence
    sampler: Sampler = field(default_factory=Sampler)  # unless the user names another
    details: dict[str, Any] = field(default_factory=dict)  # JSON, for metrics and the report


class DirectLearner(Learner, ABC):
    """Fits in one call, without the compiled loop."""

    @abstractmethod
    def fit(self, data: Dataset, seed: int) -> Fitted: ...
