"""The one wrapper of LightGBM: small, repeatable models that can be served."""

import threading
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import lightgbm
import numpy as np

from nextbest.arrays import Flags, Floats, Indices, Matrix
from nextbest.features.graph import Graph
from nextbest.models.tree_onnx import trees_to_onnx

FEWEST_IN_LEAF = 20  # rows; fewer would let one lucky episode make a leaf
# Where losses are log-likelihoods, a split's gain is a chi-squared statistic. Asking for this much
# ends the boosting when only noise is left, with no need for a validation set.
LEAST_GAIN = 6.0
ROWS_A_LEAF = 500  # a larger sample can support deeper trees, from 8 leaves up to 31
BINNED_ROWS = 7_000  # place the bins' edges well; rare labels need more
PATIENCE = 12  # rounds without a gain on the rows held back
# LightGBM keeps its number of threads in a global, so models can only be fitted side by side if all
# ask for the same. With one, no thread of OpenMP's spins while it waits either.
ALONE: dict[str, Any] = {"num_threads": 1}
REPEATABLE = {"verbosity": -1, "deterministic": True, "force_col_wise": True} | ALONE

_thread = threading.local()


@dataclass
class BoostedTrees:
    """Gradient boosting (Friedman, 2001). Without a booster, it gives 0 everywhere.

    `fit` is for a fixed target. `start` and `grow` are for one that moves between rounds.
    """

    booster: lightgbm.Booster | None
    outputs: int = 1
    fitted: Floats = field(default_factory=lambda: np.empty(0))  # on the rows that `start` took

    @classmethod
    def fit(
        cls,
        rows: Matrix,
        target: Floats,
        rounds: int,
        held: Flags | None = None,
        categorical: Sequence[int] = (),
        weight: Floats | None = None,
        **settings: Any,
    ) -> Self:
        """As many of the rounds as help on the `held` rows. The rows hold no NaN."""
        settings = {
            **REPEATABLE,
            "boost_from_average": False,
            "use_missing": False,  # the encoder has marked what is missing
            "feature_pre_filter": False,
            "max_bin": 127,
            "min_data_in_bin": 1,
            "cat_smooth": 1,
        } | settings
        data = lightgbm.Dataset(
            rows, target, weight=weight, categorical_feature=[*categorical], params=settings
        )
        if held is None:
            return cls(lightgbm.train(settings, data, rounds))
        learned, checked = (data.subset(np.flatnonzero(part).tolist()) for part in (~held, held))
        patient = {"early_stopping_round": PATIENCE} | settings
        return cls(lightgbm.train(patient, learned, rounds, valid_sets=[checked]))

    @classmethod
    def start(
        cls, rows: Matrix, categorical: Sequence[int] = (), outputs: int = 1, **settings: Any
    ) -> Self:
        """A model of no rounds, ready to `grow` on these rows."""
        trees = cls(None, outputs)
        trees.fitted = trees(rows)
        if len(rows) < 2 * FEWEST_IN_LEAF:
            return trees
        settings = {
            **REPEATABLE,
            "objective": "none",
            "num_class": outputs,
            "learning_rate": 0.2,
            "num_leaves": int(np.clip(len(rows) // ROWS_A_LEAF, 8, 31)),
            "min_data_in_leaf": FEWEST_IN_LEAF,
            "min_data_per_group": FEWEST_IN_LEAF,
            "min_gain_to_split": LEAST_GAIN,
            "max_cat_to_onehot": 8,
            "max_bin": 63,
            "bin_construct_sample_cnt": BINNED_ROWS * (3 if len(categorical) else 1),
        } | settings
        data = lightgbm.Dataset(rows, params=settings, categorical_feature=[*categorical])
        data.construct()
        if any(data.feature_num_bin(column) > 1 for column in range(rows.shape[1])):
            trees.booster = lightgbm.Booster(settings, data)
        return trees

    def twin(self, seed: int) -> Self:
        """Before any round: another on the same binned rows, with random draws of its own."""
        if self.booster is None:
            return self
        settings = self.booster.params | dict.fromkeys(("extra_seed", "bagging_seed"), seed % 2**31)
        return replace(self, booster=lightgbm.Booster(settings, self.booster.train_set))

    @property
    def rounds(self) -> int:
        return self.booster.current_iteration() if self.booster else 0

    def grow(self, gradient: Floats, curvature: Floats) -> bool:
        """Add a round and bring `fitted` up to date. False if no split was worth making."""
        _hush()
        if self.booster is None or self.booster.update(fobj=lambda *_: (gradient, curvature)):
            return False
        self.booster.eval_train(self._keep)
        return True

    def _keep(self, fitted: Any, _: Any) -> tuple[str, float, bool]:
        """A metric is the one public way to read the scores that LightGBM holds for its rows."""
        self.fitted = fitted
        return "", 0.0, False

    def cut(self, rounds: int) -> Self:
        """Leave the rounds after these out of the export."""
        if self.booster and rounds:
            self.booster.best_iteration = rounds
        else:
            self.booster = None
        return self

    def finish(self) -> Self:
        """Let go of the training rows."""
        self.fitted = np.empty(0)
        if self.booster:
            self.booster.free_dataset()
        return self

    def __call__(self, rows: Matrix, since: int = 0) -> Floats:
        """The sum of the rounds from `since` on, before any link function."""
        if self.booster is None or since >= self.rounds or not len(rows):
            return np.zeros((len(rows), self.outputs) if self.outputs > 1 else len(rows))
        return np.asarray(self.booster.predict(rows, since, raw_score=True, **ALONE))

    def gains(self, inputs: int) -> Floats:
        """How much of the loss the splits on each input removed."""
        if self.booster is None:
            return np.zeros(inputs)
        return np.asarray(self.booster.feature_importance("gain"), np.float64)

    def to_onnx(self, graph: Graph, inputs: str, places: Indices | None = None) -> str:
        """A column for each output. `places` says where each input is, if they have moved."""
        return sum_to_onnx(graph, [self], inputs, places)


def _hush() -> None:
    """Each thread has a log level of its own, and prints to stdout until it is given settings."""
    if not getattr(_thread, "hushed", False):
        lightgbm.Dataset(np.zeros((1, 1)), params=REPEATABLE).construct()
        _thread.hushed = True


def sum_to_onnx(
    graph: Graph, models: Sequence[BoostedTrees], inputs: str, places: Indices | None = None
) -> str:
    if grown := [each.booster for each in models if each.booster is not None and each.rounds]:
        return trees_to_onnx(graph, grown, inputs, places)
    return graph.zeros(inputs, models[0].outputs)
