"""From a Log to a Policy. Both the served policy and those that are judged for it come this way."""

from concurrent.futures import Executor
from dataclasses import dataclass
from typing import NamedTuple

import polars as pl

from nextbest.auto.cautious import cautious
from nextbest.limited.accounts import Accounts
from nextbest.limited.learn import learn_within
from nextbest.logs.log import Log
from nextbest.parallel import INLINE
from nextbest.policies.policy import Policy
from nextbest.runs.config import Config
from nextbest.runs.folder import Workspace
from nextbest.training.dataset import Dataset, prepare
from nextbest.training.fit import fit, to_policy
from nextbest.training.learner import Fitted, Learner
from nextbest.training.task import Task


class Trained(NamedTuple):
    policy: Policy
    fitted: Fitted


@dataclass(frozen=True)
class Recipe:
    """All that a run was asked for, apart from its log."""

    config: Config
    learner: Learner
    accounts: Accounts  # of the whole log
    executor: Executor = INLINE
    judged: int = 0  # how many episodes will judge the run
    fresh: pl.Expr | None = None  # the episodes that those are drawn from, if not all
    rival: Policy | None = None  # the run to beat, if it is not the old rule
    items_of: Policy | None = None  # the policy whose items it is to choose from, if not the log's

    def prepare(self, log: Log) -> Dataset:
        config = self.config
        return prepare(self.accounts.net(log), config.gamma, self.executor, config.sampler)

    def learn(self, data: Dataset, workspace: Workspace | None = None) -> Trained:
        """Uses nothing but these episodes, so any others can judge the result."""
        config, log = self.config, data.log
        task = Task(data, config.seed, workspace or Workspace())
        if self.accounts.limits:
            return Trained(*learn_within(self.accounts, self.learner, task, config.sampler))
        fitted = fit(self.learner, task)
        if config.cautious:
            like = log if self.fresh is None else log.where(self.fresh)
            fitted = cautious(fitted, task, like, self.judged, self.rival)
        policy = to_policy(fitted, data, config.sampler)
        if self.items_of:
            policy = policy.with_items_of(self.items_of)
        return Trained(policy.revised(costs=config.costs) if config.costs else policy, fitted)
