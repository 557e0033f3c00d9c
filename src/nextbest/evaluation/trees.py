"""Small, repeatable LightGBM models whose targets may move while they are boosted."""

from collections.abc import Sequence
from typing import Any

import lightgbm
import numpy as np

from nextbest.arrays import Floats, Matrix

FEWEST_IN_LEAF = 20
# Losses are log-likelihoods, so a split's gain is a chi-squared statistic. Asking for this much
# ends the boosting when only noise is left, with no need for a validation set.
LEAST_GAIN = 6.0
THREADED_ROWS = 20_000  # below this, threads cost more than they save


class Trees:
    """Starts as a model that gives 0 everywhere."""

    def __init__(
        self, rows: Matrix, categorical: Sequence[int] = (), outputs: int = 1, **settings: Any
    ) -> None:
        self.outputs, self.booster = outputs, None
        self.fitted = np.zeros((len(rows), outputs) if outputs > 1 else len(rows))
        if len(rows) < 2 * FEWEST_IN_LEAF:
            return
        settings = {
            "objective": "none",
            "num_class": outputs,
            "learning_rate": 0.2,
            "num_leaves": int(np.clip(len(rows) // 500, 8, 31)),
            "min_data_in_leaf": FEWEST_IN_LEAF,
            "min_data_per_group": FEWEST_IN_LEAF,
            "min_gain_to_split": LEAST_GAIN,
            "max_cat_to_onehot": 8,
            "max_bin": 63,
            "bin_construct_sample_cnt": 20_000,
            "deterministic": True,
            "force_col_wise": True,
            "num_threads": 0 if len(rows) > THREADED_ROWS else 1,
            "verbosity": -1,
        } | settings
        data = lightgbm.Dataset(rows, params=settings, categorical_feature=list(categorical))
        data.construct()
        if any(data.feature_num_bin(column) > 1 for column in range(rows.shape[1])):
            self.booster = lightgbm.Booster(settings, data)

    @property
    def rounds(self) -> int:
        return self.booster.current_iteration() if self.booster else 0

    def grow(self, gradient: Floats, curvature: Floats) -> bool:
        """Add a round and bring `fitted` up to date. False if no split was worth making."""
        if self.booster is None or self.booster.update(fobj=lambda *_: (gradient, curvature)):
            return False
        self.booster.eval_train(self._keep)
        return True

    def _keep(self, fitted: Any, _: Any) -> tuple[str, float, bool]:
        """A metric is the one public way to read the scores that LightGBM holds for its rows."""
        self.fitted = fitted
        return "", 0.0, False

    def finish(self) -> "Trees":
        """Let go of the training rows."""
        self.fitted = np.empty(0)
        if self.booster:
            self.booster.free_dataset()
        return self

    def __call__(self, rows: Matrix, since: int = 0) -> Floats:
        """The sum of the rounds from `since` on."""
        if self.booster is None or since >= self.rounds or not len(rows):
            return np.zeros((len(rows), self.outputs) if self.outputs > 1 else len(rows))
        threads = 0 if len(rows) > THREADED_ROWS else 1
        scores = self.booster.predict(rows, since, raw_score=True, num_threads=threads)
        return np.asarray(scores)
