"""What an estimator is."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar, Protocol

from nextbest.arrays import Floats
from nextbest.evaluation.estimators.sums import Mean, Term
from nextbest.evaluation.estimators.table import DecisionTable
from nextbest.evaluation.result import Estimate


class Sums(Protocol):
    """A dataclass that `added` can add up."""

    def estimate(self) -> Estimate: ...


@dataclass(frozen=True)
class Estimator(ABC):
    name: ClassVar[str]  # in JSON
    title: ClassVar[str]  # in sentences
    method: ClassVar[str]  # for the report's reader
    has_interval: ClassVar[bool] = True

    @abstractmethod
    def sums(self, table: DecisionTable) -> Sums: ...

    def weights(self, table: DecisionTable) -> Floats:
        """Of each decision, for the effective sample size."""
        return table.cumulative_ratio


class MeanEstimator(Estimator):
    """The mean of one figure for each episode. Two policies can be compared episode by episode."""

    @abstractmethod
    def term(self, table: DecisionTable) -> Term: ...

    def sums(self, table: DecisionTable) -> Mean:
        return self.term(table).summed(table.seen)
