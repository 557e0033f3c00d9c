"""Turn a table of past decisions into a better policy, a verdict on it, and a service.

Here members answer e-mail, and others a call. The old rule tossed a coin.

>>> import nextbest
>>> import polars as pl
>>> offers = pl.DataFrame({
...     "member": [True, True, False, False] * 100,
...     "offer": ["email", "call", "email", "call"] * 100,
...     "paid": [2, 0, 0, 2] * 100,
... })
>>> columns = {"action": "offer", "reward": "paid", "propensity": 0.5}
>>> run = nextbest.train(offers, "run", learner="table", **columns)
>>> run.evaluation.verdict
'better'
>>> run.policy.decide({"member": True}).action
'email'

The example on each public name goes on from this one.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from nextbest.errors import InputError

if TYPE_CHECKING:
    from nextbest.api.estimator import PolicyLearner as PolicyLearner
    from nextbest.api.evaluate import evaluate as evaluate
    from nextbest.api.log import Log as Log
    from nextbest.api.online import online as online
    from nextbest.api.plan import plan as plan
    from nextbest.api.read import read_log as read_log
    from nextbest.api.rollout import rollout as rollout
    from nextbest.api.run import Run as Run
    from nextbest.api.run import open_run as open_run
    from nextbest.api.train import train as train
    from nextbest.evaluation.result import Evaluation as Evaluation
    from nextbest.learners.own import TrainingData as TrainingData
    from nextbest.operations.archive import archive as archive
    from nextbest.operations.decide import decide as decide
    from nextbest.operations.monitor import monitor as monitor
    from nextbest.operations.promote import promote as promote
    from nextbest.operations.promote import rollback as rollback
    from nextbest.operations.retrain import retrain as retrain
    from nextbest.operations.reward import reward as reward
    from nextbest.policy.loading import load as load
    from nextbest.policy.policy import Decision as Decision
    from nextbest.policy.policy import Policy as Policy
    from nextbest.rl.approximator import Approximator as Approximator

# Imported on first use, so that serving never loads JAX and --help loads nothing.
_HOMES = {
    "Approximator": "rl.approximator",
    "Decision": "policy.policy",
    "Evaluation": "evaluation.result",
    "Log": "api.log",
    "Policy": "policy.policy",
    "PolicyLearner": "api.estimator",
    "Run": "api.run",
    "TrainingData": "learners.own",
    "archive": "operations.archive",
    "decide": "operations.decide",
    "evaluate": "api.evaluate",
    "load": "policy.loading",
    "monitor": "operations.monitor",
    "online": "api.online",
    "open_run": "api.run",
    "plan": "api.plan",
    "promote": "operations.promote",
    "read_log": "api.read",
    "retrain": "operations.retrain",
    "reward": "operations.reward",
    "rollback": "operations.promote",
    "rollout": "api.rollout",
    "train": "api.train",
}
__all__ = ["InputError", *(name for name in _HOMES if name != "PolicyLearner")]  # an extra


def __getattr__(name: str) -> Any:
    if name == "lspi":
        return import_module("nextbest.lspi")
    if name == "__version__":
        return import_module("importlib.metadata").version("nextbest")
    if name not in _HOMES:
        raise AttributeError(f"module 'nextbest' has no attribute {name!r}")
    return getattr(import_module(f"nextbest.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
