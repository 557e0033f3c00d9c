"""A learner written outside nextbest: any object whose `fit` gives a model that can be served."""

import inspect
from collections.abc import Mapping
from dataclasses import dataclass, fields
from operator import attrgetter
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from pydantic import ConfigDict, PrivateAttr

from nextbest.arrays import Matrix
from nextbest.data.actions.amounts import Amounts
from nextbest.data.actions.choices import Choices
from nextbest.errors import InputError, counted, listing
from nextbest.learners.dataset import Dataset
from nextbest.learners.learner import Fitted, Learner, Task
from nextbest.models.boosting import trees_to_onnx
from nextbest.plugins import import_own, name_of
from nextbest.policy.amounts import plain_amounts_to_onnx
from nextbest.policy.features.graph import OPSETS, ROWS, Graph, Outputs, Session
from nextbest.spec import section

MODELS = "an ONNX model, a nextbest.Approximator, or a LightGBM model for each"
CHECKED_ROWS = 1000  # that the model must give finite numbers for
ROUNDING = 1e-4  # ONNX sums trees in float32, and LightGBM in float64
LINKS = {  # of LightGBM's objectives
    **dict.fromkeys(["poisson", "gamma", "tweedie"], "Exp"),
    **dict.fromkeys(["binary", "cross_entropy"], "Sigmoid"),
    "multiclass": "Softmax",
}


@dataclass(frozen=True)
class TrainingData:
    """What the method `fit` of your own learner is given: arrays with a row for each decision.

    Rewards and amounts keep their units. `fit` returns an ONNX model, an `Approximator`, or a list
    with a LightGBM model for each action.

    Attributes:
        state: The encoded features, whose columns `inputs` names. `next_state` is what followed.
        action: A place in `actions`. For amounts, a column for each amount.
        reward: What the decision earned.
        discount: Gamma, or 0 where the episode ended.
        available: A flag for each action, or None for amounts. So is `next_available`.
        weight: How much the row counts.
        propensity: The chance of the logged action, or NaN where the log has none.
        seed: The run's.

    Example:
        >>> class Regression:
        ...     def fit(self, data):
        ...         size = len(data.inputs), len(data.actions)
        ...         q = nextbest.Approximator(*size, hidden=[], learning_rate=0.1)
        ...         q.fit(data.state, data.reward, data.action, epochs=20)
        ...         return q
        >>> own = nextbest.train(offers, learner=Regression(), holdout=0, **columns)
        >>> own.policy.decide({"member": True}).action
        'email'
    """

    state: NDArray[Any]
    action: NDArray[Any]
    reward: NDArray[Any]
    discount: NDArray[Any]
    next_state: NDArray[Any]
    available: NDArray[Any] | None
    next_available: NDArray[Any] | None
    weight: NDArray[Any]
    propensity: NDArray[Any]
    actions: tuple[Any, ...]  # the labels, or the amounts' names
    inputs: tuple[str, ...]  # what each column of `state` holds
    seed: int


class OwnLearner(Learner):
    """Any further setting is a keyword of the user's class."""

    model_config = ConfigDict(extra="allow")
    allows_for_confounding = True  # it is given the log's own weights and propensities
    _own: Any = PrivateAttr()

    def likely_stage_learner(self, data: Dataset) -> None:
        """The user's object may keep what it fitted."""

    def fit(self, task: Task) -> Fitted:
        problem, batch = task.data.problem, task.data.transitions(seed=task.seed)
        space = problem.served
        assert isinstance(space, Choices | Amounts)
        names = space.labels if isinstance(space, Choices) else space.names
        arrays = {
            f.name: getattr(batch, f.name) for f in fields(TrainingData) if f.name in batch._fields
        }
        inputs = tuple(slot.name for slot in problem.encoder.slots)
        model = self._own.fit(TrainingData(**arrays, actions=names, inputs=inputs, seed=task.seed))
        self._check(model, batch.state[:CHECKED_ROWS], space.count)

        def to_onnx(graph: Graph, state: str) -> Outputs:
            found = _model_to_onnx(model, graph, state)
            if isinstance(space, Amounts):
                return plain_amounts_to_onnx(graph, space, found)
            return {"scores": (problem.untried_last_to_onnx(graph, found), (ROWS, "actions"))}

        return Fitted(
            self, to_onnx, f"{self.name} learned from {counted(len(batch.state), 'row')}."
        )

    def _check(self, model: Any, states: Matrix, outputs: int) -> None:
        graph, wanted = Graph(), (len(states), outputs)
        state = graph.input("state", np.float32, (ROWS, states.shape[1]))
        try:
            ends = {"found": (_model_to_onnx(model, graph, state), (ROWS, "outputs"))}
            found = Session(graph.model(ends)).run({"state": states})["found"]
        except Exception as error:  # ONNX and its runtime share no narrower base
            fault = f"it cannot be served ({str(error).strip()[:200]})"
        else:
            own = _own_answers(model, states)
            if found.shape != wanted:
                fault = f"its outputs have the shape {found.shape}, not {wanted}"
            elif not np.isfinite(found).all():
                fault = "its numbers are not finite"
            elif own is not None and np.abs(found - own).max() > ROUNDING * np.abs(own).max():
                fault = "served, it would not give what it predicts (try plain regression trees)"
            else:
                return
        raise InputError(
            f"The fit of {self.name} gave a {type(model).__name__}, but {fault}. Return {MODELS} "
            f"action, which turns {counted(states.shape[1], 'input')} into "
            f"{counted(outputs, 'output')}."
        )


def _model_to_onnx(model: Any, graph: Graph, state: str) -> str:
    if isinstance(model, list | tuple):
        return graph.join([_model_to_onnx(each, graph, state) for each in model])
    if isinstance(model, onnx.ModelProto):
        model = onnx.version_converter.convert_version(model, OPSETS[""])
        return graph.op("Flatten", graph.cast(graph.embed(model, state), np.float32))
    if hasattr(booster := getattr(model, "booster_", model), "dump_model"):
        return _lightgbm_to_onnx(booster, graph, state)
    if hasattr(model, "get_weights") and hasattr(model, "to_onnx"):  # saves importing JAX
        return str(model.to_onnx(graph, state))
    raise TypeError("nextbest cannot turn it into ONNX")


def _lightgbm_to_onnx(booster: Any, graph: Graph, state: str) -> str:
    """What `predict` gives: the sum of the trees, through the objective's link."""
    sums = trees_to_onnx(graph, [booster], state)
    link = LINKS.get(booster.dump_model(1).get("objective", "").partition(" ")[0])
    return graph.op(link, sums) if link else sums


def _own_answers(model: Any, states: Matrix) -> Matrix | None:
    """From LightGBM itself. Other models are served as they are, so there is nothing to compare."""
    each = model if isinstance(model, list | tuple) else [model]
    boosters: list[Any] = [getattr(one, "booster_", one) for one in each]
    if not all(hasattr(booster, "dump_model") for booster in boosters):
        return None
    return np.column_stack([booster.predict(states) for booster in boosters])


def learner_section(given: Any) -> tuple[Mapping[str, Any] | None, Any]:
    """From the `learner` that a caller gave: its [learner] section, and their own code if any."""
    if given is not None and not isinstance(given, str | Mapping):
        return {"name": name_of(given)}, given
    asked = section(given)
    if asked and not isinstance(own := asked.get("name", ""), str):
        return {**asked, "name": name_of(own)}, own
    module, colon, name = (asked or {}).get("name", "").rpartition(":")
    if not colon:
        return asked, None
    try:
        return asked, attrgetter(name)(import_own(module))
    except (ImportError, AttributeError, ValueError) as error:
        raise InputError(
            f"--learner {module}:{name} cannot be imported ({error}). Name a class as "
            "module:Class, in the working folder or on PYTHONPATH."
        ) from None


def own_learner(own: Any, settings: Mapping[str, Any]) -> OwnLearner:
    """`own` is a class to make with the settings, or an object that is ready."""
    learner = OwnLearner.parse(settings, "learner")
    if not callable(getattr(own, "fit", None)):
        raise InputError(
            f"The learner {learner.name} has no fit. Give it a method fit(self, data)."
        )
    keywords = learner.model_extra or {}
    if keywords and not isinstance(own, type):
        raise InputError(
            f"[learner] {listing(keywords)} cannot be set on an object that is made already. "
            "Pass its class, or leave the settings out."
        )
    try:
        learner._own = own(**keywords) if isinstance(own, type) else own
    except TypeError as error:
        raise InputError(
            f"The learner {learner.name} cannot be made: {error}. Its keywords are the settings "
            "under [learner]."
        ) from error
    try:
        takes_data = "X" not in inspect.signature(learner._own.fit).bind("data").arguments
    except TypeError:
        takes_data = False
    if not takes_data:
        raise InputError(
            f"The fit of {learner.name} must take one argument, a nextbest.TrainingData. To use a "
            "regressor, write a class whose fit(self, data) fits one for each action. To "
            "learn a policy at the end of a scikit-learn pipeline, use nextbest.PolicyLearner."
        )
    return learner
