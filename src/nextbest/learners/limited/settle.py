"""Make a learned policy keep its limits, by the audit's estimate of what it uses.

A policy that picks labels keeps its scores, and gets a price for each limit. One that sets amounts
has learned at the planned prices, and its amounts are then shifted to fit.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import polars as pl
from scipy.optimize import least_squares

from nextbest import memory
from nextbest.arrays import Flags, Floats
from nextbest.data.actions.amounts import Amounts
from nextbest.data.actions.choices import availability
from nextbest.data.layout import ACTION, AVAILABLE, WEIGHT
from nextbest.data.log import Log
from nextbest.errors import InputError
from nextbest.learners.learner import Fitted
from nextbest.learners.limited.accounts import Accounts
from nextbest.learners.limited.audit import Audit, Auditor, Strides
from nextbest.learners.limited.plan import SAMPLE_CELLS, Plan
from nextbest.learners.problem import Problem
from nextbest.policy.allocation import ScoredTable
from nextbest.policy.amounts import amounts_to_onnx
from nextbest.policy.choices import ChoicePolicy
from nextbest.policy.features.graph import ROWS, Graph, Outputs
from nextbest.policy.limits import ROW_COSTS, USES, Prices, row_costs
from nextbest.policy.market import Market
from nextbest.policy.policy import Policy

DEARER = 3  # than the learner's dearest price; at more, only the use model's errors would count
RAISES = 3  # of the prices for their own optimism; each is about a third of the last
LAST_BIT = 0.25  # standard errors above the least use; a price that seeks less only chases noise


def choice_options(rows: pl.DataFrame, log: Log) -> tuple[Floats, Flags]:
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
    by_row = {ROW_COSTS: row_costs(accounts.column_costs, rows)} if accounts.column_costs else {}
    return ScoredTable({"scores": scores, **by_row}, available, rows[WEIGHT].to_numpy())


def with_uses(fitted: Fitted, policy: Policy, plan: Plan) -> Fitted:
    """The model also says what each action would use, and its scores come before those prices."""
    assert isinstance(policy, ChoicePolicy)
    flow, known = plan.flow, plan.accounts.ledger.known[0]
    uses = flow.forecast(policy.probabilities(flow.rows, flow.available)).weights[:, flow.uses]
    uses[0] += known * ~flow.taken.any(axis=0)
    paid = plan.prices @ uses
    uses[0] -= known
    if per_unit := plan.accounts.column_costs:  # which the policy works out exactly
        fitted_costs = np.linalg.lstsq(flow.hinges, row_costs(per_unit, flow.rows))[0]
        uses -= plan.accounts.ledger.per_cost * fitted_costs[:, None]

    def to_onnx(graph: Graph, state: str) -> Outputs:
        scores, shape = fitted.to_onnx(graph, state)["scores"]
        hinges = flow.basis.to_onnx(graph, state, flow.encoder.width)
        flat = graph.op("MatMul", hinges, uses.reshape(len(uses), -1))
        modelled = graph.op("Reshape", flat, graph.integers([-1, *known.shape]))
        before = graph.op("Gemm", hinges, paid, scores)
        return {"scores": (before, shape), USES: (modelled, (ROWS, *known.shape))}

    return replace(fitted, to_onnx=to_onnx)


def settle_choices(policy: Policy, plan: Plan, auditor: Auditor) -> Policy:
    """Newton's method on the prices: the audit gives each use, and the model gives its slopes."""
    assert isinstance(policy, ChoicePolicy)
    seen, ledger, sampler = auditor.nuisances.sample, plan.accounts.ledger, policy.manifest.sampler
    outputs, episodes = policy.scored(seen.rows), seen.weight[seen.first].sum()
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


KNOTS = {1: 7, 2: 4, 3: 3, 4: 2, 5: 2}  # for each amount, by how many amounts there are
GRAVER = 10  # how much worse it is to pass a limit than to leave as much of one unused
FARTHEST = 20.0  # a shift that takes any amount to the end of its range


@dataclass(frozen=True)
class Grid:
    """The linear model's actions: knots, between which it interpolates."""

    knots: list[Floats]  # for each amount

    @classmethod
    def of(cls, rows: pl.DataFrame) -> "Grid":
        amounts = rows[ACTION].to_numpy()
        if amounts.shape[1] not in KNOTS:
            raise InputError(f"Limits work for up to {max(KNOTS)} amounts at once. Set fewer.")
        levels = np.linspace(0, 1, KNOTS[amounts.shape[1]])
        return cls([np.unique(np.quantile(each, levels)) for each in amounts.T])

    def shares(self, amounts: Floats) -> Floats:
        """[row, knot of the grid], which sum to 1."""
        shares = np.ones((len(amounts), 1))
        for knots, each in zip(self.knots, amounts.T, strict=True):
            hats = np.column_stack([np.interp(each, knots, one) for one in np.eye(len(knots))])
            shares = (shares[:, :, None] * hats[:, None]).reshape(len(amounts), -1)
        return shares


def amount_options(rows: pl.DataFrame) -> tuple[Floats, Flags]:
    taken = Grid.of(rows).shares(rows[ACTION].to_numpy())
    return taken, np.broadcast_to(taken.any(axis=0), taken.shape)


def shifted(fitted: Fitted, problem: Problem, shift: Floats) -> Fitted:
    """Each amount moves within its row's range. One that the actor put at an end stays there."""
    actions, support = problem.served, problem.ranges
    assert isinstance(actions, Amounts)
    assert support is not None
    low, high = np.array([actions.low, actions.high])

    def to_onnx(graph: Graph, state: str) -> Outputs:
        own = {name: tensor for name, (tensor, _) in fitted.to_onnx(graph, state).items()}
        half = np.where(high > low, (high - low) / 2, 1)
        start, stop = (
            graph.op("Div", graph.op("Sub", own[end], (low + high) / 2), half)
            for end in ("low", "high")
        )
        mean = graph.op("Add", own["mean"], shift)
        return amounts_to_onnx(graph, actions, mean, own["deviation"], (start, stop), support.gaps)

    return replace(fitted, to_onnx=to_onnx)


def settle_amounts(exported: Callable[[Floats], Policy], plan: Plan, auditor: Auditor) -> Policy:
    """`exported` gives the policy with a shift."""
    flow, accounts, grid = plan.flow, plan.accounts, Grid.of(plan.flow.rows)
    ledger, shift, strides = accounts.ledger, np.zeros(len(grid.knots)), Strides(accounts.sizes)
    outputs = exported(shift).outputs(flow.rows)
    low, high, mean = (outputs[name].astype(float) for name in ("low", "high", "mean"))

    def uses(shift: Floats) -> Floats:
        amounts = low + (high - low) * (np.tanh(mean + shift) + 1) / 2
        return flow.forecast(grid.shares(amounts)).totals[flow.uses]

    def priced(missed: Floats) -> Policy:
        prices = Prices(each=plan.prices.tolist(), bounds=ledger.bounds, missed=missed.tolist())
        return exported(shift).revised(prices=prices)

    def step(audit: Audit) -> tuple[Policy, Floats]:
        nonlocal shift
        before, response = uses(shift), strides.response(audit.used)

        def faults(tried: Floats) -> Floats:
            excess = (audit.used + response * (uses(tried) - before) - audit.aim) / accounts.sizes
            return np.append(np.where(excess > 0, GRAVER, plan.prices > 0) * excess, tried / 100)

        shift = least_squares(faults, shift, bounds=(-FARTHEST, FARTHEST), max_nfev=20).x
        return priced(audit.used - before), strides.taken(uses(shift) - before)

    return auditor.converge(priced(0 * plan.prices), step)
