"""Limits for a policy that sets amounts: it learns at the prices, and is then shifted to fit."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import polars as pl
from scipy.optimize import least_squares

from nextbest.actions.amounts import Amounts
from nextbest.arrays import Flags, Floats
from nextbest.errors import InputError
from nextbest.features.graph import Graph, Outputs
from nextbest.limited.audit import Audit, Auditor, Strides
from nextbest.limited.plan import Plan
from nextbest.policies.amounts import amounts_to_onnx
from nextbest.policies.limits import Prices
from nextbest.policies.policy import Policy
from nextbest.tables.layout import ACTION
from nextbest.training.learner import Fitted
from nextbest.training.problem import Problem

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


def options(rows: pl.DataFrame) -> tuple[Floats, Flags]:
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


def settle(exported: Callable[[Floats], Policy], plan: Plan, auditor: Auditor) -> Policy:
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
