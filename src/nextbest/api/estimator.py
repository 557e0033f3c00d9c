"""`PolicyLearner`: `train` as a scikit-learn estimator."""

# ruff: noqa: N803 (scikit-learn calls it X)

from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np
import polars as pl

from nextbest.api.evaluate import evaluate
from nextbest.api.train import train
from nextbest.data.actions.choices import availability
from nextbest.data.layout import AVAILABLE
from nextbest.data.spellings import is_blank, label_of
from nextbest.errors import InputError
from nextbest.plugins import missing_extra
from nextbest.policy.choices import ChoicePolicy
from nextbest.policy.policy import typed_query
from nextbest.sources.pieces import from_pandas
from nextbest.sources.registry import open_table

try:
    from sklearn.base import BaseEstimator
    from sklearn.utils.validation import (
        check_array,
        check_consistent_length,
        check_is_fitted,
        validate_data,
    )
except ModuleNotFoundError:
    raise missing_extra("sklearn", "PolicyLearner") from None

ROLES = ("reward", "action", "propensity", "weight")


@dataclass(eq=False, repr=False, kw_only=True)
class PolicyLearner(BaseEstimator):  # type: ignore[misc]
    """Learns which action to take in each row of X, from the action taken there and its reward y.

    Its settings are the keywords of `train` and of `read_log` that have those names. The columns
    of an array are called x0, x1 and so on.

    Attributes:
        run_: The `Run`, with the policy and the verdict on it.
        classes_: The actions, in the order of the columns of `predict_proba` and `effect`.

    Example:
        >>> model = nextbest.PolicyLearner(learner="table")
        >>> rows = offers.select("member")
        >>> _ = model.fit(rows, offers["paid"], action=offers["offer"], propensity=0.5)
        >>> model.predict(rows.head(4)).tolist()
        ['email', 'email', 'call', 'call']
    """

    learner: Any = None
    sampler: Any = None
    holdout: float | None = None
    holdout_by: str | None = None
    cautious: bool | None = None
    costs: Any = None
    budget: float | None = None
    limit: Any = None
    limits: Any = None
    against_always: Any = None
    hidden_bias: float | None = None
    seed: int | None = None
    config: Any = None
    minimize: bool | None = None
    continuous: bool | None = None
    bounds: Any = None
    step: float | None = None
    features: Any = None
    ignore: Any = None
    confounders: Any = None
    protected: Any = None
    segments: Any = None
    categorical: Any = None
    lists: Any = None
    text: Any = None
    available: str | None = None
    unit: str | None = None
    time: str | None = None
    weight: str | None = None

    # With metadata routing, these come without being asked for.
    __metadata_request__fit: ClassVar = {"action": True, "propensity": True}
    __metadata_request__score: ClassVar = {
        "action": True,
        "propensity": True,
        "sample_weight": True,
    }

    def fit(self, X: Any, y: Any, action: Any = None, propensity: Any = None) -> Self:
        """Learn a policy. The other methods take these arguments in the same way.

        Args:
            X: A frame with any kinds of column, or an array of numbers.
            y: Each row's reward.
            action: Each row's logged action.
            propensity: The chance that it had, as one number or one for each row.
        """
        log, roles = self._log(self._rows(X, reset=True), y, action, propensity)
        given = {k: v for k, v in self.get_params(deep=False).items() if v is not None}
        self.run_ = train(log, **given, **roles)
        if isinstance(policy := self.run_.policy, ChoicePolicy):
            self.classes_ = np.array(policy.labels)
        return self

    def predict(self, X: Any) -> Any:
        """Give each row's action. As a list from `predict`, they keep the policy's limits."""
        return self._answers(X)["action"].to_numpy()

    def predict_proba(self, X: Any) -> Any:
        """Give [row, action]: the chance that the policy takes each."""
        rows, policy = self._rows(X), self.run_.policy
        if not isinstance(policy, ChoicePolicy):
            raise policy.only_for_labels("predict_proba")
        table, query, _ = typed_query(policy, open_table(rows, blank_rows=True))
        typed = table.collect(query)
        return policy.probabilities(typed, availability(typed[AVAILABLE], len(policy.labels)))

    def effect(self, X: Any, over: Any = None) -> Any:
        """Give [row, action]: what each changes, `over` one action or else the log's commonest."""
        answers = self._answers(X, effects=True, over=over)
        names = (
            f"effect.{label_of(label)}"
            for label in self.run_.policy.manifest.actions.by_index(None)
        )
        return np.column_stack([answers[name] for name in names]).astype(float)

    def score(
        self, X: Any, y: Any, action: Any = None, propensity: Any = None, sample_weight: Any = None
    ) -> float:
        """Estimate the policy's mean reward in these rows. Under `minimize`, it is negated."""
        log, roles = self._log(self._rows(X), y, action, propensity, sample_weight)
        policy = self.run_.policy.revised()
        policy.learned = b""  # which rows are new to it is for the caller to say
        roles.setdefault("propensity", "")  # and not the column that it learned from
        found = evaluate(log, policy, **roles)
        value = found.policy.value
        return float("nan") if value is None else -value if found.minimize else value

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.required = tags.input_tags.allow_nan = tags.input_tags.sparse = True
        return tags

    def _answers(self, X: Any, **asked: Any) -> pl.DataFrame:
        rows, policy = self._rows(X), self.run_.policy.revised()
        policy.random = np.random.default_rng(self.seed or 0)
        return pl.DataFrame(policy.predict(rows, drifting="*", **asked))

    def _rows(self, X: Any, reset: bool = False) -> pl.DataFrame:
        """A frame keeps its columns' types. Anything else must be numbers, as usual."""
        if not reset:
            check_is_fitted(self)
        if isinstance(X, pl.DataFrame) or hasattr(X, "iloc"):
            validate_data(self, X, reset=reset, skip_check_array=True)
            rows = X if isinstance(X, pl.DataFrame) else from_pandas(X.reset_index(drop=True))
        else:
            numbers = validate_data(
                self, X, reset=reset, accept_sparse="csr", ensure_all_finite="allow-nan"
            )
            dense = numbers.toarray() if hasattr(numbers, "toarray") else numbers
            rows = pl.DataFrame(dense.astype(float), orient="row")
        names = getattr(self, "feature_names_in_", [f"x{at}" for at in range(rows.width)])
        return rows.rename(dict(zip(rows.columns, names, strict=True)))

    def _log(
        self, rows: pl.DataFrame, y: Any, action: Any, propensity: Any, weight: Any = None
    ) -> tuple[pl.DataFrame, dict[str, Any]]:
        if y is None:
            raise InputError("PolicyLearner requires y to be passed, but the target y is None.")
        if action is None:
            raise InputError(
                "Pass action=, the action that each row got. In a Pipeline or a search, first call "
                "sklearn.set_config(enable_metadata_routing=True), so that it gets here."
            )
        y = check_array(y, ensure_2d=False, input_name="y").ravel()
        check_consistent_length(rows, y, action)
        if any(np.shape(x) not in ((), y.shape) for x in (propensity, weight)):
            raise InputError("propensity is one number, or that of its own action for each row.")
        if any(not isinstance(each, str) and is_blank(each) for each in np.ravel(action).tolist()):
            raise InputError("action is blank in some rows. Fill it in, or leave those rows out.")
        more = (x if x is None else np.broadcast_to(x, len(y)) for x in (propensity, weight))
        given = dict(zip(ROLES, (y, np.ravel(action).tolist(), *more), strict=True))
        spare = "_" * any(name.casefold() in ROLES for name in rows.columns)
        roles = {role: spare + role for role, cells in given.items() if cells is not None}
        return rows.hstack([pl.Series(name, given[role]) for role, name in roles.items()]), roles
