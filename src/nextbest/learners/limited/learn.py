"""Learning under limits: plan prices, learn once for reward less price times use, then settle.

The tree of the learner `rules` keeps the limits by itself, so that its SQL does too.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np
import polars as pl

from nextbest import memory
from nextbest.arrays import Floats
from nextbest.data.actions.amounts import Amounts
from nextbest.data.actions.choices import Choices
from nextbest.data.layout import ACTION
from nextbest.data.log import Log
from nextbest.errors import InputError
from nextbest.learners.dataset import prepare
from nextbest.learners.learner import Fitted, Learner, Task, fit, to_policy
from nextbest.learners.limited.accounts import Accounts, charged
from nextbest.learners.limited.audit import Audit, Auditor, Noise, Strides
from nextbest.learners.limited.plan import Flow, Plan
from nextbest.learners.limited.settle import (
    amount_options,
    choice_options,
    population,
    settle_amounts,
    settle_choices,
    shifted,
    with_uses,
)
from nextbest.learners.registry import LEARNERS, OWN, learner_names
from nextbest.learners.rules import Rules
from nextbest.models.limited_tree import LimitedSearch
from nextbest.models.rankings import ScoredRows
from nextbest.policy.choices import ChoicePolicy
from nextbest.policy.features.encoder import Encoder, fit_encoder
from nextbest.policy.features.graph import Graph, Outputs
from nextbest.policy.limits import Prices
from nextbest.policy.policy import Policy
from nextbest.policy.reasons.tree import Tree
from nextbest.policy.samplers import Sampler
from nextbest.progress import advance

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
    if isinstance(learner, Rules) and accounts.column_costs and accounts.ledger.per_cost.any():
        raise InputError("Rules cannot keep a budget whose costs vary by row. Use another learner.")
    advance("Checking the limits")
    if all(map(accounts.is_certain, accounts.limits)):
        population(accounts).check(accounts.ledger, sampler or Sampler())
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
        table = population(accounts, policy)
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
        moved = partial(shifted, fitted, data.problem)
        return settle_amounts(lambda shift: exported(moved(shift)), plan, auditor), fitted
    modelled = with_uses(fitted, to_policy(fitted, data, sampler), plan)
    return settle_choices(exported(modelled), plan, auditor), fitted


def _plan(
    accounts: Accounts, log: Log, encoder: Encoder, gamma: float, sampler: Sampler | None
) -> Plan:
    width = max(encoder.width, log.actions.count * (1 + 2 * len(accounts.limits)))
    rows = log.sample(min(FLOW_ROWS, memory.SAMPLE // width)).drop_nulls(ACTION)
    is_amounts = isinstance(log.actions, Amounts)
    options = amount_options(rows) if is_amounts else choice_options(rows, log)
    return Plan.of(accounts, Flow(accounts, rows, encoder, gamma, *options), sampler)


class LimitedRules:
    """`exported` makes a policy, which picks at random on this share of decisions."""

    def __init__(
        self,
        learner: Rules,
        task: Task,
        accounts: Accounts,
        exported: Callable[[Fitted], Policy],
        random_share: float,
    ) -> None:
        self._learner, self._task, self._accounts = learner, task, accounts
        self._exported, self._random_share = exported, random_share

    def counted(self) -> tuple[Policy, Fitted]:
        """Where each action's use is known beforehand."""
        scored, ledger = self._learner.scored(self._task), self._accounts.ledger
        search = self._search(scored, ledger.known, ledger.rooms * scored.weight.sum())
        tree, prices = search.tree(self._learner.depth, self._learner.evidence)
        return self._policy(scored, ledger.known, tree, prices)

    def modelled(self, plan: Plan, priced: Task, auditor: Auditor) -> tuple[Policy, Fitted]:
        """Uses come from the plan's model, and the audit corrects their rooms.

        The `priced` task has had the plan's prices taken off its rewards.
        """
        market, own = plan.market, self._learner
        scored = own.scored(priced, plan.flow.rows)
        scores = scored.scores + plan.prices @ market.uses
        scored = replace(scored, scores=scores, weight=market.weight)
        search = self._search(scored, market.uses, market.rooms)
        tree, prices = search.tree(own.depth, own.evidence)
        strides, episodes = Strides(self._accounts.sizes), plan.flow.episodes

        def step(audit: Audit) -> tuple[Policy, Floats]:
            nonlocal tree
            before, response = search.totals(tree)[1:], strides.response(audit.used)
            rooms = before + episodes * (audit.aim - audit.used) / response
            tree = replace(search, rooms=rooms).adjusted(tree, own.depth, own.evidence, prices)
            moved = strides.taken((search.totals(tree)[1:] - before) / episodes)
            return self._policy(scored, market.uses, tree, prices)[0], moved

        first, _ = self._policy(scored, market.uses, tree, prices)
        return auditor.converge(first, step), self._policy(scored, market.uses, tree, prices)[1]

    def _search(self, scored: ScoredRows, uses: Floats, rooms: Floats) -> LimitedSearch:
        data, share = self._task.data, self._random_share
        evenly = scored.available / scored.available.sum(axis=1, keepdims=True)
        each = (
            scored.gains((1 - share) * use + share * (evenly * use).sum(axis=1, keepdims=True))
            for use in np.moveaxis(uses, 1, 0)
        )
        search = scored.search(data.log.features, data.log.named_labels)
        return LimitedSearch(search, np.array(list(each)), rooms)

    def _policy(
        self, scored: ScoredRows, uses: Floats, tree: Tree, prices: Floats
    ) -> tuple[Policy, Fitted]:
        """The rules rank actions net of the prices, and the graph gives scores before them."""
        ledger = self._accounts.ledger
        charges = prices @ ledger.known[0]
        ranked = scored.ranked(tree, prices @ uses, float(np.abs(charges).max()))
        net = self._learner.fitted(ranked, self._task)

        def to_onnx(graph: Graph, state: str) -> Outputs:
            scores, shape = net.to_onnx(graph, state)["scores"]
            return {"scores": (graph.op("Add", scores, charges), shape)}

        kept = Prices(each=prices.tolist(), bounds=ledger.bounds, missed=[0] * len(prices))
        fitted = replace(net, to_onnx=to_onnx)
        return self._exported(fitted).revised(prices=kept), fitted
