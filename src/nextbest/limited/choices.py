"""Prices for a policy that picks labels: its scores stay, and the prices make its limits hold."""

from dataclasses import replace

import numpy as np
import polars as pl

from nextbest import memory
from nextbest.actions.choices import availability
from nextbest.arrays import Flags, Floats
from nextbest.features.graph import ROWS, Graph, Outputs
from nextbest.limited.accounts import Accounts
from nextbest.limited.audit import Audit, Auditor, Strides
from nextbest.limited.plan import SAMPLE_CELLS, Plan
from nextbest.logs.log import Log
from nextbest.policies.allocation import ScoredTable
from nextbest.policies.choices import ChoicePolicy
from nextbest.policies.limits import USES, Prices
from nextbest.policies.market import Market
from nextbest.policies.policy import Policy
from nextbest.tables.layout import ACTION, AVAILABLE, WEIGHT
from nextbest.training.learner import Fitted

DEARER = 3  # than the learner's dearest price; at more, only the use model's errors would count
RAISES = 3  # of the prices for their own optimism; each is about a third of the last
LAST_BIT = 0.25  # standard errors above the least use; a price that seeks less only chases noise


def options(rows: pl.DataFrame, log: Log) -> tuple[Floats, Flags]:
    """What was taken and what could have been, leaving out what nobody tried."""
    taken = rows[ACTION].to_numpy()[:, None] == np.arange(log.actions.count)
    return 1.0 * taken, availability(rows[AVAILABLE], log.actions.count) & taken.any(axis=0)


def population(accounts: Accounts, policy: ChoicePolicy | None = None) -> ScoredTable:
    """Of one-step episodes. It holds no outcome, so any policy may be priced on all of them."""
    log = accounts.log
    rows = log.sample(memory.SMALL_SAMPLE // max(log.actions.count, len(log.features)))
    rows = rows.drop_nulls(ACTION)
    available = availability(rows[AVAILABLE], log.actions.count)
    scores = policy.scores(rows) if policy else np.zeros(available.shape)
    return ScoredTable({"scores": scores}, available, rows[WEIGHT].to_numpy())


def with_uses(fitted: Fitted, policy: Policy, plan: Plan) -> Fitted:
    """The model also says what each action would use, and its scores come before those prices."""
    assert isinstance(policy, ChoicePolicy)
    flow, known = plan.flow, plan.accounts.ledger.known[0]
    uses = flow.forecast(policy.probabilities(flow.rows, flow.available)).weights[:, flow.uses]
    uses[0] += known * ~flow.taken.any(axis=0)
    paid = plan.prices @ uses
    uses[0] -= known

    def to_onnx(graph: Graph, state: str) -> Outputs:
        scores, shape = fitted.to_onnx(graph, state)["scores"]
        hinges = flow.basis.to_onnx(graph, state, flow.encoder.width)
        flat = graph.op("MatMul", hinges, uses.reshape(len(uses), -1))
        modelled = graph.op("Reshape", flat, graph.integers([-1, *known.shape]))
        before = graph.op("Gemm", hinges, paid, scores)
        return {"scores": (before, shape), USES: (modelled, (ROWS, *known.shape))}

    return replace(fitted, to_onnx=to_onnx)


def settle(policy: Policy, plan: Plan, auditor: Auditor) -> Policy:
    """Newton's method on the prices: the audit gives each use, and the model gives its slopes."""
    seen, ledger, sampler = auditor.nuisances.sample, plan.accounts.ledger, policy.manifest.sampler
    outputs, episodes = policy.outputs(seen.rows), seen.weight[seen.first].sum()
    available = availability(seen.rows[AVAILABLE], ledger.actions.count)
    whole = Market(outputs["scores"], available, ledger.uses(outputs), ledger.rooms, seen.weight)
    prices, dearest, strides = plan.prices, DEARER * plan.dearest, Strides(plan.accounts.sizes)
    luck, noisy = auditor.noise.luck(seen.rows), np.flatnonzero(auditor.noise.hidden)
    starts = whole.where(seen.first)
    estimated = ~np.array(list(map(plan.accounts.is_certain, ledger.limits)))

    def priced(missed: Floats, lottery: tuple[float, ...] = ()) -> Policy:
        found = {"each": prices.tolist(), "bounds": ledger.bounds, "missed": missed.tolist()}
        return policy.revised(prices=Prices(**found, tie=whole.tie, lottery=lottery))

    def modelled(market: Market, prices: Floats) -> Floats:
        return np.asarray(market.used(market.probabilities(prices, sampler, whole.tie)) / episodes)

    def step(audit: Audit) -> tuple[Policy, Floats]:
        nonlocal prices
        market, response = replace(whole, weight=audit.visits), strides.response(audit.used)
        before, aim = modelled(market, prices), audit.aim.copy()

        def unflattered(prices: Floats) -> Floats:
            moved = response * (modelled(market, prices) - before)
            optimism = luck.optimism(market, prices, sampler) / episodes
            return np.asarray(audit.used + moved + optimism)

        for place in noisy:
            least = unflattered(np.where(np.arange(len(aim)) == place, dearest, prices))[place]
            aim[place] = max(aim[place], least + LAST_BIT * audit.error[place])
        for _ in range(RAISES if len(noisy) else 1):
            rooms = modelled(market, prices) + (aim - unflattered(prices)) / response
            found = replace(market, rooms=episodes * rooms).solve(sampler, whole.tie, prices)
            prices = np.where(ledger.ruled_out, dearest, np.minimum(found, dearest))
        moved = modelled(market, prices) - before
        # So that pricing another table gives these prices again, where its rows are like these.
        left = np.maximum(rooms - before - moved, 0)
        missed = estimated * (ledger.rooms - modelled(starts, prices) - left)
        lottery = replace(market, rooms=episodes * rooms).sample(SAMPLE_CELLS).lottery(sampler)
        return priced(missed, lottery), strides.taken(moved)

    return auditor.converge(priced(0 * prices), step)
