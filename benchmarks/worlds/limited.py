"""Worlds under limits, where any policy's totals and the limited optimum are worked out exactly.

Each is a panel of people, unrolled into layers of states. Outcomes are the reward, net of costs,
and then the numerator and the denominator of each limit.

A panel is too small to say what a policy uses of a limit to within 5%, so that is found by
playing it on many new people.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import combinations, product
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
import polars as pl
from scipy.optimize import minimize
from scipy.special import expit

from benchmarks.worlds import World, chances, share
from benchmarks.worlds.generated import LEVELS, MEMORIES, Generated
from nextbest.worlds import lending

PLAYED = 40_000  # decisions or so; a count that a fifth of episodes use is then known to about 1%


class Layer(NamedTuple):
    rows: pl.DataFrame
    available: np.ndarray  # [row, action]
    outcomes: np.ndarray  # [row, action, outcome]
    later: Callable  # from the values of the layers after it, as [row, action, outcome]


@dataclass(eq=False)
class LimitedWorld(World):
    """Gains start from the best rule that ignores the features, as the old one keeps no limit."""

    labels: list
    layers: dict  # the last decisions come first
    start: Callable  # from the values of all the layers, an episode's mean outcomes
    simulate: Callable
    play: Callable  # from a policy, the mean of each outcome but the reward, on new people
    columns: dict
    costs: dict | None
    limits: list
    limited: bool  # whether the policy is told the limits, and is measured against them
    gamma = 1

    @property
    def settings(self):
        return {"costs": self.costs, "limits": self.limits if self.limited else None}

    def log(self, seed, size):
        return self.simulate(size, seed)

    def totals(self, choose):
        """`choose` gives probabilities from a layer and its Q."""
        values = {}
        for key, layer in self.layers.items():
            q = layer.outcomes + layer.later(values)
            values[key] = np.einsum("ra,rao->ro", choose(layer, q), q)
        return self.start(values)

    def value(self, policy):
        """Each row is decided alone, as in the service, since a layer is no likely table."""
        alone = SimpleNamespace(predict=partial(policy.predict, allocate=False))
        return float(self.totals(lambda layer, _: chances(alone, layer.rows, self.labels))[0])

    @cached_property
    def old(self):
        return self._best_odds(self.limited)

    @cached_property
    def best(self):
        return self.optimum[0] if self.limited else self.free[0]

    def figures(self, policy, value):
        found = {"gain": share(value, self.old, self.best)}
        if self.limited:
            used, binding = self.shares_used(policy), self.optimum[1] > 1e-6
            found["every limit is at most 5% over"] = used.max() <= 1.05
            found["every limit that binds is 90% used"] = used[binding].min(initial=1) >= 0.9
            found |= {f"use of limit {n}": each for n, each in enumerate(used, start=1)}
            found["gain of the optimum within the margins"] = self.attainable(policy)
        return found

    def attainable(self, policy):
        """The most that any policy could gain, if it aimed as far inside the limits as this one."""
        errors = np.array(policy.manifest.prices.errors or [0.0] * len(self.limits))
        inside = (1.28 * errors - 0.04).clip(0, 0.25)  # as docs/methods/limits.md states it
        pairs = zip(self.limits, self.bounds * (1 - inside), strict=True)
        tighter = replace(self, limits=[limit | {"at_most": aim} for limit, aim in pairs])
        return share(tighter.optimum[0], self.old, self.best)

    def shares_used(self, policy):
        """Of each limit."""
        return self.uses(np.append(0, self.play(policy))) / self.bounds

    def uses(self, totals):
        """Each limit's, as the limit states it."""
        above, below = totals[1::2], totals[2::2]
        ratios = [bool(limit.get("per")) for limit in self.limits]
        return above / np.where(ratios, np.maximum(below, 1e-12), 1)

    @property
    def bounds(self):
        return np.array([limit["at_most"] for limit in self.limits])

    def _charges(self):
        """[limit, outcome] and the rooms: A / B <= c is A - c B <= 0."""
        ratios = np.array([bool(limit.get("per")) for limit in self.limits])
        charges = np.zeros((len(ratios), 1 + 2 * len(ratios)))
        for k, bound in enumerate(self.bounds):
            charges[k, 1 + 2 * k : 3 + 2 * k] = 1, -bound * ratios[k]
        return charges, self.bounds * ~ratios

    def greedy(self, weights):
        def choose(layer, q):
            best = np.where(layer.available, q @ weights, -np.inf).argmax(axis=1)
            return np.eye(len(self.labels))[best]

        return self.totals(choose)

    @cached_property
    def free(self):
        """The outcomes of the best policy that ignores the limits."""
        return self.greedy(np.eye(1 + 2 * len(self.limits))[0])

    @cached_property
    def optimum(self):
        """The limited optimum's reward, which is the dual's minimum, and the prices there."""
        charges, rooms = self._charges()
        scale = np.abs(self.free[0]) + 1

        def dual(prices):
            weights = np.eye(charges.shape[1])[0] - scale * prices @ charges
            totals = self.greedy(weights)
            return weights @ totals / scale + prices @ rooms, rooms - charges @ totals

        bounds = [(0, None)] * len(rooms)
        found = minimize(
            dual, np.zeros(len(rooms)), jac=True, bounds=bounds, options={"maxfun": 80}
        )
        return found.fun * scale, found.x * scale

    def _best_odds(self, limited):
        """The reward of the best rule that gives each available action fixed odds."""
        charges, rooms = self._charges()
        seen = {}

        def totals(odds):
            def choose(layer, _):
                each = layer.available * (odds.clip(0) + 1e-9)
                return each / each.sum(axis=1, keepdims=True)

            return (
                seen[key]
                if (key := odds.tobytes()) in seen
                else seen.setdefault(key, self.totals(choose))
            )

        count, scale = len(self.labels), np.abs(self.free[0]) + 1
        kept = [{"type": "ineq", "fun": lambda odds: rooms - charges @ totals(odds)}] * limited
        kept.append({"type": "eq", "fun": lambda odds: odds.sum() - 1})
        found = minimize(
            lambda odds: -totals(odds)[0] / scale,
            np.full(count, 1 / count),
            bounds=[(0, 1)] * count,
            constraints=kept,
            options={"maxiter": 25, "ftol": 1e-5},
        )
        return -found.fun * scale


def funders(_, limited=True, people=1500):
    """Capped lending, with its caps as limits on averages, and no rise in the default rate."""
    from nextbest.worlds import capped_lending  # which the first release lacks

    panel = lending.applicants(people, np.random.default_rng([0, 2]))
    accept, count = np.pad(lending.acceptance(panel), ((0, 0), (0, 1))), len(lending.FUNDERS)
    margin, risk = (
        np.pad(f(panel), ((0, 0), (0, 1))) for f in (lending.margins, capped_lending.defaulting)
    )
    atlas, birch = np.eye(count + 1)[:2, None] + 0 * accept
    outcomes = np.stack([accept * margin, atlas, atlas, birch, birch, accept * risk, accept], 2)
    going = (1 - accept[:, :count]) * (1 - lending.leaving(panel))
    layers = {}
    for gone in (
        frozenset(c) for n in reversed(range(count)) for c in combinations(range(count), n)
    ):
        refused = np.broadcast_to([each in gone for each in range(count)], going.shape)
        open_ = lending.eligible(panel) & ~refused

        def later(values, gone=gone):
            after = [values.get(gone | {f}, 0 * outcomes[:, 0]) for f in range(count)]
            return np.pad(np.stack(after, 1) * going[..., None], ((0, 0), (0, 1), (0, 0)))

        available = np.column_stack([open_, np.ones(people, bool)])
        listed = lending.listed(available, capped_lending.ACTIONS)
        rows = lending.at_round(panel, refused).with_columns(open_funders=listed)
        layers[gone] = Layer(rows, available, outcomes, later)

    def play(policy):
        episodes, rule = PLAYED * 2 // 3, capped_lending.rule_of(policy)
        rows = capped_lending.simulate(episodes, 10**6, rule, caps={})
        sent = rows["funder"].to_numpy()[:, None] == lending.FUNDERS
        accepted = sent * lending.acceptance(rows)
        defaulted = accepted * capped_lending.defaulting(rows)
        counts = sent[:, [0, 0, 1, 1]].sum(axis=0)
        return np.append(counts, [defaulted.sum(), accepted.sum()]) / episodes

    a_day = capped_lending.APPLICANTS_A_DAY
    limits = [{"actions": [n], "at_most": cap / a_day} for n, cap in capped_lending.CAPS.items()]
    return LimitedWorld(
        list(capped_lending.ACTIONS),
        layers,
        lambda values: values[frozenset()].mean(axis=0),
        lambda episodes, seed: capped_lending.simulate(episodes, seed, caps={}),
        play,
        capped_lending.COLUMNS,
        None,
        [*limits, {"of": "defaulted", "per": "accepted", "at_most": 0.077}],
        limited,
    )


def offers(seed, one_step=False, limited=True):
    """A generated world where contacts cost, and bring complaints. Limits are shares of `free`."""
    fixed = {} if one_step else {"horizon": 3 + seed % 4}
    world = Generated.draw(seed, one_step, actions=3 + seed % 2, **fixed)
    random = np.random.default_rng([seed, 9])
    people = world.customers(6000 if one_step else 250, random)
    costs = np.append(0, random.uniform(0.5, 1.5, world.actions - 1))
    costs *= 0.005 if world.tails == "rare" else 0.05
    reward, rise = world.dynamics(people)

    def complaining(x1, action):
        return expit(x1 - 1.5 + 0.5 * action) * (action > 0)

    def simulate(episodes, seed):
        rows = world.simulate(episodes, seed)
        chance = complaining(rows["x1"].to_numpy(), rows["action"].to_numpy())
        return rows.with_columns(
            complaint=1.0 * (np.random.default_rng(seed).random(len(rows)) < chance)
        )

    def play(policy):
        episodes = PLAYED * 2 // (world.horizon + 1)
        rows = world.simulate(episodes, 10**6, policy)
        action = rows["action"].to_numpy()
        each = costs[action], action == 1, complaining(rows["x1"].to_numpy(), action)
        return np.repeat(np.sum(each, axis=1), 2)[: len(used)] / episodes

    actions, layers = np.arange(world.actions), {}
    complaints = complaining(people.traits[:, 1:2], actions)
    used = [costs + 0 * complaints] * 2 + [(actions == 1) + 0 * complaints] * 2 + [complaints] * 2
    used = used[:2] if one_step and seed % 3 else used
    for step, level, memory in product(range(world.horizon)[::-1], range(LEVELS), range(MEMORIES)):
        if memory >= 2**step or (one_step and level != 2):
            continue
        moves = [
            (min(level + 1, LEVELS - 1), rise[:, memory]),
            (max(level - 1, 0), 1 - rise[:, memory]),
        ]
        paid = sum(
            p * world.paid(reward[:, memory], to, 1 - world.staying(to, step)) for to, p in moves
        )

        def later(values, step=step, memory=memory, moves=moves):
            if step == world.horizon - 1:
                return 0
            kept = (2 * memory + (actions > 0)) % MEMORIES
            return sum(
                (p * world.staying(to, step))[..., None]
                * np.stack([values[step + 1, to, each] for each in kept], 1)
                for to, p in moves
            )

        rows = world.table(people, step, *np.full((len(paid), 2), (level, memory)).T, random)
        outcomes = np.stack([paid - costs, *used], 2)
        layers[step, level, memory] = Layer(rows, np.ones(paid.shape, bool), outcomes, later)
    starts = [2] if one_step else range(1, LEVELS - 1)
    limits = [{"of": "cost"}, {"actions": ["1"]}, {"of": "complaint"}][: len(used) // 2]
    found = LimitedWorld(
        actions.tolist(),
        layers,
        lambda values: np.mean([values[0, level, 0] for level in starts], axis=(0, 1)),
        simulate,
        play,
        world.columns | {"metrics": "complaint"},
        dict(enumerate(costs)),
        limits,
        limited,
    )
    for limit, use in zip(limits, found.uses(found.free), strict=True):
        limit["at_most"] = float(max(use, 0.02) * random.uniform(0.4, 0.75))
    return found
