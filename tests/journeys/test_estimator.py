"""`PolicyLearner` among scikit-learn's tools."""

import pickle

import numpy as np
import pandas as pd
import pytest
import sklearn
from sklearn.base import clone
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

from harness.shop import simulate
from nextbest import PolicyLearner


class InTurn(PolicyLearner):
    """The checks pass no actions, so here each row's follows from its first cell."""

    def fit(self, X, y):  # noqa: N803
        return super().fit(X, y, self._actions(X), 0.5)

    def score(self, X, y):  # noqa: N803
        return super().score(X, y, self._actions(X), 0.5)

    def _actions(self, rows):
        rows = rows.toarray() if hasattr(rows, "toarray") else rows
        try:
            return np.nan_to_num(np.asarray(rows).real[:, 0].astype(float) * 1000).astype(int) % 2
        except (TypeError, ValueError, IndexError, AttributeError):
            return [0]


AS_A_CLASSIFIER = dict.fromkeys(
    ("check_estimator_sparse_array", "check_estimator_sparse_matrix"),
    "they take whatever has predict_proba for a classifier of y",
)


@parametrize_with_checks(
    [InTurn(learner="trees", holdout=0)], expected_failed_checks=lambda _: AS_A_CLASSIFIER
)
def test_scikit_learns_own_checks(estimator, check):
    check(estimator)


def test_a_search_over_a_pipeline_picks_the_better_learner():
    rows = simulate(600)
    x, actions = rows.select("member", "age").to_numpy(), rows["offer"].to_numpy()
    with sklearn.config_context(enable_metadata_routing=True):
        pipeline = make_pipeline(StandardScaler(), PolicyLearner(holdout=0))
        search = GridSearchCV(pipeline, {"policylearner__learner": ["single", "blend"]}, cv=2)
        search.fit(x, rows["paid"].to_numpy(), action=actions, propensity=1 / 3)
    assert search.cv_results_["mean_test_score"] == pytest.approx([1, 2], abs=0.3)
    assert (search.predict(x) == np.where(rows["member"], "email", "call")).mean() > 0.95


def test_a_frame_keeps_its_labels_through_a_clone_and_a_pickle():
    rows = pd.DataFrame(simulate(600).to_dict(as_series=False), np.arange(600)[::-1])
    x, model = rows[["member", "city"]], clone(PolicyLearner(limit={"call": 0.9}))
    model = pickle.loads(pickle.dumps(model.fit(x, rows["paid"], action=rows["offer"])))
    assert model.run_.evaluation.verdict == "better"
    assert (model.classes_[model.predict_proba(x).argmax(axis=1)] == model.predict(x)).all()
    truth = np.where(rows[["member"]], [-1, 1, 0], [1, -1, 0])
    assert np.abs(model.effect(x, over="none") - truth).mean() < 0.2
