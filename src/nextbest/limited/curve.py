"""What each level of the first limit would gain, beside the same actions given out at random.

With one step this is the multi-armed Qini curve (Sverdrup and others, 2025). The scores stay as
they are and only the prices move, so nothing is learned again.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import polars as pl

from nextbest import memory
from nextbest.actions.amounts import Amounts
from nextbest.actions.choices import availability
from nextbest.arrays import Flags, Floats
from nextbest.evaluation.estimators.doubly_robust import DR
from nextbest.evaluation.estimators.sums import Term
from nextbest.evaluation.ladder import FEWEST_EFFECTIVE
from nextbest.evaluation.nuisances import Nuisances
from nextbest.evaluation.ratios.choices import as_options
from nextbest.evaluation.result import CurvePoint, Estimate, LimitUse
from nextbest.evaluation.scores import Scores
from nextbest.evaluation.support import MOST_EXCESS
from nextbest.evaluation.targets.choices import ServedChoices
from nextbest.evaluation.targets.target import ChoiceTarget, Target
from nextbest.evaluation.totals import logged_term
from nextbest.limited.accounts import Accounts
from nextbest.limited.targets import Repriced, Stretched, Untargeted, meeting, untargeted, visits
from nextbest.limited.uses import limit_use
from nextbest.logs.log import Log
from nextbest.models.decisions import Decisions
from nextbest.policies.amounts import AmountPolicy
from nextbest.policies.choices import ChoicePolicy
from nextbest.policies.market import Market
from nextbest.progress import tracked
from nextbest.tables.layout import ACTION, AVAILABLE

LEVELS = 11  # where a level costs only a sum
JUDGED_LEVELS = 4  # beside the run's own, where each needs the verdict's models fitted again
STRETCHES = (-0.8, -0.4, 0.4, 0.8)  # the same, for amounts; the log is thin at the very ends


@dataclass(frozen=True)
class Family:
    """One policy at every level of its first limit, priced on the rows that it answers."""

    policy: ChoicePolicy
    rows: pl.Expr
    own: Flags  # those rows, among the sample's
    market: Market  # whose rooms are what the run's own level allows

    @classmethod
    def of(
        cls, policy: ChoicePolicy, rows: pl.Expr, seen: Decisions, visits: Floats, slack: Floats
    ) -> "Family":
        prices = policy.manifest.prices
        assert prices is not None
        own = meeting(seen.rows, rows)
        part, each = seen.rows.filter(own), np.array(prices.each)
        outputs, available = policy.scored(part), availability(part[AVAILABLE], len(policy.labels))
        uses, rooms = policy.ledger.uses(outputs), policy.ledger.rooms - prices.missed
        market = Market(outputs["scores"], available, uses, rooms, visits[own])
        rooms = rooms * visits[own & seen.first].sum()
        used = market.used(market.probabilities(each, policy.manifest.sampler, prices.tie))
        if not seen.first.all():  # then uses are totals to come, and only their changes add up
            rooms = used + slack * visits[own & seen.first].sum()
        else:  # on these rows, a modelled limit may be out of reach at any price
            rooms = np.where(
                [bool(x.columns) for x in policy.ledger.limits], np.maximum(rooms, used), rooms
            )
        return cls(policy, rows, own, replace(market, rooms=rooms))

    def ends(self) -> tuple[float, float]:
        """The least that the first limit's room can be, and the most that would be used."""
        market, sampler = self.market.sample(), self.policy.manifest.sampler
        others = market.only(rest := range(1, len(market.rooms)))
        free = others.probabilities(others.solve(sampler), sampler)
        return market.used(market.sparing(0, rest, sampler))[0], market.used(free)[0]

    def prices(self, room: float) -> Floats:
        market = replace(self.market, rooms=np.append(room, self.market.rooms[1:]))
        return market.sample().solve(self.policy.manifest.sampler, self.market.tie)

    def probabilities(self, room: float) -> Floats:
        return self.market.probabilities(self.prices(room), self.policy.manifest.sampler)

    def repriced(self, room: float) -> ChoicePolicy:
        prices = self.policy.manifest.prices
        assert prices is not None
        moved = {"each": tuple(self.prices(room).tolist()), "tie": self.market.tie}
        return self.policy.revised(prices=prices.model_copy(update=moved))


def curve(
    nuisances: Nuisances, scores: Scores, accounts: Accounts, uses: Sequence[LimitUse]
) -> list[CurvePoint]:
    """In order of spend. `uses` are those at the run's own level, whose point wins any tie."""
    actions, limit = nuisances.log.actions, accounts.limits[0]
    if len(scores.seen) * actions.count * len(accounts.limits) > memory.BLOCK:
        return []
    if isinstance(actions, Amounts):
        points = _judged(nuisances, scores, accounts, _stretched(scores, accounts), uses[0])
    elif not (families := _families(scores, accounts, uses)):
        return []
    elif accounts.is_certain(limit) and not limit.per:
        points = _swept(nuisances, scores, limit.sign, families)
    else:
        points = _judged(nuisances, scores, accounts, _repriced(families, nuisances.log), uses[0])
    return sorted({point.spend: point for point in points}.values(), key=lambda each: each.spend)


def _families(scores: Scores, accounts: Accounts, uses: Sequence[LimitUse]) -> list[Family]:
    seen, stages = scores.seen, scores.sides["policy"].target.policies
    if any(policy.manifest.actions != scores.log.actions for _, policy in stages):
        return []  # another log's actions are numbered otherwise
    slack = accounts.sizes * list(map(_unused, uses))
    return [
        Family.of(policy, rows, seen, visits(scores), slack)
        for rows, policy in stages
        if isinstance(policy, ChoicePolicy) and len(seen.rows.filter(rows))
    ]


def _unused(use: LimitUse) -> float:
    """The share of a limit that is left, where it does not bind."""
    bound = use.at_most or use.at_least
    if use.price or not bound or use.policy.value is None:
        return 0.0
    return abs(use.policy.value / bound - 1)


def _swept(
    nuisances: Nuisances, scores: Scores, sign: int, families: Sequence[Family]
) -> Iterator[CurvePoint]:
    seen = scores.sample["policy"].table.seen
    episodes = [family.market.weight.sum() for family in families]
    least, most = np.transpose([family.ends() for family in families]) / episodes
    levels = [float(f"{level:.3g}") for level in np.linspace(least.max(), most[-1], LEVELS)]
    own = float(f"{families[-1].market.rooms[0] / episodes[-1]:.12g}")
    available = availability(seen.rows[AVAILABLE], nuisances.log.actions.count)
    lift = OneStepLifts.of(nuisances, scores, available)
    for level in tracked("Drawing the curve", [*levels, own]):
        chances = np.zeros(available.shape)
        for family, count in zip(families, episodes, strict=True):
            chances[family.own] = family.probabilities(level * count)
        random = Untargeted(seen.weight @ chances).probabilities(seen.rows, available)
        found = scores.evaluation.lift if level == own else lift(chances)
        yield CurvePoint(sign * level + 0, found, lift(random))


def _repriced(families: Sequence[Family], log: Log) -> list[Target]:
    levels = [np.linspace(*family.ends(), JUDGED_LEVELS) for family in families]
    return [
        Repriced(
            [
                (family.rows, ServedChoices(family.repriced(room), log))
                for family, room in zip(families, rooms, strict=True)
            ]
        )
        for rooms in zip(*levels, strict=True)
    ]


def _stretched(scores: Scores, accounts: Accounts) -> list[Target]:
    """Amounts have no scores to price. Each moves the way that the log ties it to the use."""
    rows, actions = scores.seen.rows, scores.log.actions
    assert isinstance(actions, Amounts)
    policies = [
        (answered, policy)
        for answered, policy in scores.sides["policy"].target.policies
        if isinstance(policy, AmountPolicy) and policy.amounts.names == actions.names
    ]
    taken, used = rows[ACTION].to_numpy(), rows.select(accounts.uses[0]).to_series().to_numpy()
    ways = np.where(np.linalg.lstsq(taken - taken.mean(axis=0), used)[0] < 0, -1, 1)
    return [Stretched(policies, share * ways) for share in STRETCHES if policies]


def _judged(
    nuisances: Nuisances,
    scores: Scores,
    accounts: Accounts,
    levels: Sequence[Target],
    used: LimitUse,
) -> Iterator[CurvePoint]:
    """No model's word is taken, so each point's spend is estimated, as its lift is."""
    rival = scores.sides.get("against")
    against = rival.target if rival else None

    def point(judged: Scores, spend: float | None) -> Iterator[CurvePoint]:
        if spend is not None:
            nuisances.lend(judged.sides["policy"].target, lottery := untargeted(judged))
            random = nuisances.scores(lottery, against)
            yield CurvePoint(spend, judged.evaluation.lift, random.evaluation.lift)

    own = list(point(scores, used.policy.value))  # while the judge still has its models
    for target in tracked("Drawing the curve", levels):
        judged = nuisances.scores(target, against)
        yield from point(judged, limit_use(judged, accounts, accounts.limits[0]).policy.value)
    yield from own


@dataclass(frozen=True)
class OneStepLifts:
    """The doubly robust lift of any policy, from the verdict's own models."""

    scores: Scores
    values: Floats  # [row, action]
    inverse: Floats  # 1 / the propensity

    @classmethod
    def of(cls, nuisances: Nuisances, scores: Scores, available: Flags) -> "OneStepLifts":
        side, seen = scores.sides["policy"], scores.sample["policy"].table.seen
        assert isinstance(side.target, ChoiceTarget)
        chances, values = side.target.probabilities(seen.rows, available), np.zeros(available.shape)
        for model, own in side.values.out_of_fold(seen.fold):
            row, action = np.nonzero(available[own])
            place = np.flatnonzero(own)[row], action
            values[place] = model(seen.where(own), row, as_options(action, chances[place]))
        propensities = nuisances.ratios.propensities(seen)
        assert propensities is not None
        return cls(scores, values, 1 / propensities)

    def __call__(self, chances: Floats) -> Estimate:
        sides = self.scores.sample
        seen = sides["policy"].table.seen
        taken = np.arange(len(seen)), seen.rows[ACTION].to_numpy()
        ratio, surprise = chances[taken] * self.inverse, seen.reward - self.values[taken]
        own = Term((chances * self.values).sum(axis=1) + ratio * surprise, ratio, surprise)
        other = (
            DR().term(sides["against"].table)
            if "against" in sides
            else logged_term(sides["policy"].table)
        )
        found, weight = (own - other).summed(seen).estimate(), seen.weight * ratio
        # As for the verdict: the log must hold enough of what this policy would do.
        size, covered = weight.sum() ** 2 / (weight @ weight or 1), weight.sum() / seen.weight.sum()
        thin = size < FEWEST_EFFECTIVE or covered < 1 - MOST_EXCESS - 3 / np.sqrt(size)
        if thin or self.scores.evaluation.lift.low is None:
            found = Estimate(found.value)
        return found.times(self.scores.log.sign)
