"""Cross-fitting (Chernozhukov and others, 2018): no row is predicted by a model that saw it."""

from collections.abc import Callable, Iterator
from concurrent.futures import Executor
from dataclasses import dataclass
from typing import Generic, TypeVar

from nextbest.arrays import Flags, Indices
from nextbest.parallel import INLINE, side_by_side, stream

FOLDS = 2  # more would cost a fit each, and the estimators are robust to the models' errors

Data = TypeVar("Data")
M = TypeVar("M")


@dataclass(frozen=True)
class CrossFit(Generic[M]):
    models: tuple[M, ...]  # for each fold, the model that was fitted on the other folds

    def out_of_fold(self, fold: Indices) -> Iterator[tuple[M, Flags]]:
        """Each model, with the rows that it may predict."""
        return ((model, fold == index) for index, model in enumerate(self.models))

    def each(self, predict: Callable[[M, Flags], object], fold: Indices) -> None:
        """Call `predict` with each model and its rows, side by side."""
        side_by_side(lambda pair: predict(*pair), self.out_of_fold(fold))


def cross_fit(
    fit: Callable[[Data], M],
    subset: Callable[[Flags], Data],
    fold: Indices,
    executor: Executor = INLINE,
    folds: int = FOLDS,
) -> CrossFit[M]:
    """Fit a model on the rows outside each fold.

    `subset` gives the data of some rows, and `fit` may run on another machine.
    """
    others = (fold != index for index in range(folds))
    # A log with one fold is too small for a verdict, but it still needs models.
    tasks = (subset(rows if rows.any() else ~rows) for rows in others)
    fitted = side_by_side(fit, tasks) if executor is INLINE else stream(executor, fit, tasks)
    return CrossFit(tuple(fitted))
