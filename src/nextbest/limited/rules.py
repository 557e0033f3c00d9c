"""Limits for the learner `rules`. The tree keeps them by itself, so its SQL does too."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from nextbest.arrays import Floats
from nextbest.features.graph import Graph, Outputs
from nextbest.learners.rules import Rules
from nextbest.limited.accounts import Accounts
from nextbest.limited.audit import Audit, Auditor, Strides
from nextbest.limited.plan import Plan
from nextbest.models.limited_tree import LimitedSearch
from nextbest.models.rankings import ScoredRows
from nextbest.policies.limits import Prices
from nextbest.policies.policy import Policy
from nextbest.reasons.tree import Tree
from nextbest.training.learner import Fitted
from nextbest.training.task import Task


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
