"""A Spec, checked against a log and ready to fit. What can be refused is refused here."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import polars as pl

from nextbest.api.split import Split, hold_out
from nextbest.api.verdict import Baseline
from nextbest.auto.cautious import cautious_obstacle
from nextbest.diagnostics.diagnose import diagnosed
from nextbest.errors import InputError
from nextbest.evaluation.target import Stage
from nextbest.learners.registry import check_fits
from nextbest.limited.accounts import Accounts
from nextbest.limited.learn import check_limits
from nextbest.logs.log import Log
from nextbest.logs.past import succeeding, with_history
from nextbest.policies.policy import Policy
from nextbest.progress import note
from nextbest.runs.learned import content_digest
from nextbest.runs.spec import Spec
from nextbest.tables.layout import REWARD
from nextbest.training.dataset import check_learnable
from nextbest.training.history import choose_history
from nextbest.training.learner import Learner


@dataclass(frozen=True)
class Succession:
    """What `retrain` knows of the live policy that a run is to follow. `train` knows none of it."""

    fresh: pl.Expr | None = None  # the episodes that it did not learn from; only those may judge
    trials: tuple[Stage, ...] = ()  # earlier candidates, which take the place of the usual stages
    items_of: Policy | None = None  # the policy whose items to choose from, in place of the log's


@dataclass(frozen=True)
class Recipe:
    """The learner and the baseline are objects, since a user's own cannot be stated in a Spec."""

    spec: Spec
    learner: Learner
    baseline: Baseline
    succession: Succession
    log: Log  # as it was read, with the columns that the limits and the baseline need
    split: Split
    accounts: Accounts  # of the whole log

    @classmethod
    def of(
        cls,
        spec: Spec,
        log: Log,
        learner: Learner,
        baseline: Baseline,
        succession: Succession | None = None,
    ) -> "Recipe":
        succession = succession or Succession()
        log = baseline.read(log)
        baseline.target(log)  # so that a baseline that cannot be judged is refused before learning
        check_fits(learner.name, log.actions)
        if spec.cautious and (obstacle := cautious_obstacle(spec, learner, log.actions)):
            raise InputError(f"--cautious {obstacle}.")
        split = hold_out(diagnosed(log), spec, succession.fresh, succession.trials)
        check_learnable(split.learned, spec.gamma, spec.sampler)
        if spec.history:
            split = _with_history(split, spec.gamma, baseline.run)
        accounts = Accounts.of(split.whole, spec.costs or {}, spec.all_limits)
        if accounts.limits:
            check_limits(accounts, learner, spec.gamma, spec.sampler)
        return cls(spec, learner, baseline, succession, log, split, accounts)

    @property
    def settings(self) -> dict[str, Any]:
        """The Spec as it is stored, with the log's columns and every setting of the learner."""
        whole = {
            "columns": self.log.columns.given(),
            "learner": self.learner.model_dump(mode="json"),
        }
        return self.spec.model_dump(mode="json", exclude={"learner"}) | whole

    @cached_property
    def request(self) -> dict[str, Any]:
        """Enough to notice that a resumed run was given other settings, or another log."""
        log = self.log
        reward = log.parts.select(pl.col(REWARD).sum()).sum().item()
        outline = {"rows": log.size.rows, "features": list(log.features)}
        outline |= {"total reward": f"{reward:.9g}", "contents": content_digest(log)}
        return {"settings": self.settings, "log": outline}


def _with_history(split: Split, gamma: float, rival: Policy | None) -> Split:
    """Chosen once, as the verdict needs the same columns on the episodes that judge."""
    history = choose_history(split.learned, gamma)
    if rival and (its := rival.manifest).history and split.whole.table.origin:
        history = succeeding(history, its.history, its.columns, split.whole.columns)
    recalled = "; ".join(recall.words for recall in history.recalls)
    note(f"From each episode's past, the policy recalls: {recalled or 'nothing that rows lack'}.")
    whole = with_history(split.whole, history)
    learned = whole if split.learned is split.whole else with_history(split.learned, history)
    held = split.held and with_history(split.held, history)
    return replace(split, whole=whole, learned=learned, held=held)
