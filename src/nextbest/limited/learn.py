"""Learning under limits: plan prices, learn once for reward less price times use, then settle."""

from dataclasses import replace
from functools import partial

import polars as pl

from nextbest import memory
from nextbest.actions.amounts import Amounts
from nextbest.actions.choices import Choices
from nextbest.errors import InputError
from nextbest.features.encoder import Encoder, fit_encoder
from nextbest.learners.registry import LEARNERS, OWN, learner_names
from nextbest.learners.rules import Rules
from nextbest.limited import amounts, choices
from nextbest.limited.accounts import Accounts, charged
from nextbest.limited.audit import Auditor
from nextbest.limited.flow import Flow
from nextbest.limited.noise import Noise
from nextbest.limited.plan import Plan
from nextbest.limited.rules import LimitedRules
from nextbest.logs.log import Log
from nextbest.policies.choices import ChoicePolicy
from nextbest.policies.policy import Policy
from nextbest.policies.samplers import Sampler
from nextbest.progress import advance
from nextbest.tables.layout import ACTION
from nextbest.training.dataset import prepare
from nextbest.training.fit import fit, to_policy
from nextbest.training.learner import Fitted, Learner
from nextbest.training.task import Task

FLOW_ROWS = 25_000  # with more, the linear model is slower and no less rough


def check_limits(
    accounts: Accounts, learner: Learner, gamma: float, sampler: Sampler | None
) -> None:
    """Refuse a learner that cannot keep limits, and limits that cannot all hold."""
    log = accounts.log
    if not isinstance(log.actions, Choices | Amounts):
        raise InputError(
            f"Limits are kept by a price on each action, which cannot be set for {log.actions.noun}"
            ". Train without limits, and check them with nextbest evaluate."
        )
    if not LEARNERS.get(learner.name, OWN).priced:
        raise InputError(
            f"The learner {learner.name} cannot keep limits, which need scores that can be set "
            f"against a price. Use {learner_names(log.actions.kind, priced=True)}."
        )
    if isinstance(learner, Rules) and sampler and sampler.name == "softmax":
        raise InputError('Rules cannot keep limits under a softmax. Use the sampler "epsilon".')
    advance("Checking the limits")
    if all(map(accounts.is_certain, accounts.limits)):
        choices.population(accounts).check(accounts.ledger, sampler or Sampler())
    else:
        encoder = fit_encoder(log.sample(FLOW_ROWS), log.features)
        _plan(accounts, log, encoder, gamma, sampler).check()


def learn_within(
    accounts: Accounts, learner: Learner, task: Task, sampler: Sampler | None
) -> tuple[Policy, Fitted]:
    """Where some episodes cannot keep limits that the whole log can, it comes as near as it may."""
    data, task = task.data, replace(task, ranks_rows=True)

    def exported(fitted: Fitted) -> Policy:
        terms = {"costs": dict(accounts.costs), "limits": tuple(accounts.limits)}
        return to_policy(fitted, data, sampler).revised(**terms)

    share = sampler.random_share if sampler else 0.0
    rules = isinstance(learner, Rules) and LimitedRules(learner, task, accounts, exported, share)
    if all(map(accounts.is_certain, accounts.limits)):
        if rules:
            return rules.counted()
        policy = exported(fitted := fit(learner, task))
        assert isinstance(policy, ChoicePolicy)
        table = choices.population(accounts, policy)
        prices = table.prices(accounts.ledger, policy.manifest.sampler)
        return policy.revised(prices=prices), fitted

    advance("Pricing the limits")
    plan = _plan(accounts, data.log, data.problem.encoder, data.problem.gamma, sampler)
    auditor = Auditor(accounts, task, noise := Noise(plan, data.log))
    pairs = zip(plan.prices.tolist(), noise.learned, strict=True)
    paid = pl.sum_horizontal(price * use for price, use in pairs)
    priced = prepare(charged(data.log, paid), data.problem.gamma, data.executor, sampler)
    if rules:
        return rules.modelled(plan, replace(task, data=priced), auditor)
    fitted = fit(learner, replace(task, data=priced))
    advance("Pricing the limits")
    if isinstance(data.log.actions, Amounts):
        moved = partial(amounts.shifted, fitted, data.problem)
        return amounts.settle(lambda shift: exported(moved(shift)), plan, auditor), fitted
    modelled = choices.with_uses(fitted, to_policy(fitted, data, sampler), plan)
    return choices.settle(exported(modelled), plan, auditor), fitted


def _plan(
    accounts: Accounts, log: Log, encoder: Encoder, gamma: float, sampler: Sampler | None
) -> Plan:
    width = max(encoder.width, log.actions.count * (1 + 2 * len(accounts.limits)))
    rows = log.sample(min(FLOW_ROWS, memory.SAMPLE // width)).drop_nulls(ACTION)
    is_amounts = isinstance(log.actions, Amounts)
    options = amounts.options(rows) if is_amounts else choices.options(rows, log)
    return Plan.of(accounts, Flow(accounts, rows, encoder, gamma, *options), sampler)
