"""What each level of the first limit would gain, beside the same actions given out at random.

With one step this is the multi-armed Qini curve (Sverdrup and others, 2025). The scores stay as
they are and only the prices move, so nothing is learned again.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import polars as pl

from nextbest import memory
from nextbest.arrays import Flags, Floats
from nextbest.data.actions.amounts import Amounts
from nextbest.data.actions.choices import availability
from nextbest.data.layout import ACTION, AVAILABLE
from nextbest.evaluation.estimators import DR
from nextbest.evaluation.intervals import Term
from nextbest.evaluation.kinds.choices import as_options, in_proportion, probabilities, served
from nextbest.evaluation.kinds.kind import MOST_EXCESS
from nextbest.evaluation.result import CurvePoint, Estimate, LimitUse
from nextbest.evaluation.scores import Scores, terms
from nextbest.evaluation.target import Target, meets
from nextbest.evaluation.verdict import Assessment
from nextbest.learners.limited.accounts import Accounts
from nextbest.learners.limited.uses import limit_use, untargeted
from nextbest.models.decisions import Decisions
from nextbest.policy.amounts import AmountPolicy
from nextbest.policy.choices import ChoicePolicy
from nextbest.policy.market import Market
from nextbest.progress import tracked
from nextbest.significance import FEWEST_EFFECTIVE, critical_z

LEVELS = 11  # where a level costs only a sum
JUDGED_LEVELS = 4  # beside the run's own, where each needs the verdict's models fitted again
STRETCHES = (-0.8, -0.4, 0.4, 0.8)  # the same, for amounts; the log is thin at the very ends


@dataclass(frozen=True)
class PricedPolicy:
    """One policy at every level of its first limit, priced on the rows that it answers."""

    policy: ChoicePolicy
    answered: Flags  # those rows, among the sample's
    market: Market  # whose rooms are what the run's own level allows

    @classmethod
    def of(
        cls,
        policy: ChoicePolicy,
        rows: pl.Expr,
        decisions: Decisions,
        visits: Floats,
        slack: Floats,
    ) -> "PricedPolicy":
        prices = policy.manifest.prices
        assert prices is not None
        answered = meets(decisions.rows, rows)
        part, each = decisions.rows.filter(answered), np.array(prices.each)
        outputs, available = policy.scored(part), availability(part[AVAILABLE], len(policy.labels))
        uses, rooms = policy.ledger.uses(outputs), policy.ledger.rooms - prices.missed
        market = Market(outputs["scores"], available, uses, rooms, visits[answered])
        rooms = rooms * visits[answered & decisions.first].sum()
        used = market.used(market.probabilities(each, policy.manifest.sampler, prices.tie))
        if not decisions.first.all():  # then uses are totals to come, and only their changes add up
            rooms = used + slack * visits[answered & decisions.first].sum()
        else:  # on these rows, a modelled limit may be out of reach at any price
            rooms = np.where(
                [bool(x.columns) for x in policy.ledger.limits], np.maximum(rooms, used), rooms
            )
        return cls(policy, answered, replace(market, rooms=rooms))

    def ends(self) -> tuple[float, float]:
        """Return the least that the first limit's room can be, and the most that would be used."""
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


def curve(assessment: Assessment, accounts: Accounts, uses: Sequence[LimitUse]) -> list[CurvePoint]:
    """Return the points in order of spend, if the policy is a run with prices on these limits.

    `uses` are those at the run's own level, whose point wins any tie.
    """
    scores, limits = assessment.scores, tuple(accounts.limits)
    run, actions = scores.target.policy, scores.log.actions
    if not (limits and run and run.manifest.prices and run.manifest.limits == limits):
        return []
    cells = len(scores.sample) * actions.count * len(limits)
    if any(map(accounts.lacks, limits)) or cells > memory.BLOCK:
        return []
    if isinstance(actions, Amounts):
        points = _judged(assessment, accounts, _stretched(scores, accounts, actions), uses[0])
    elif not (stages := _priced(scores, accounts, uses)):
        return []
    elif accounts.is_certain(limits[0]) and not limits[0].per:
        points = _swept(assessment, limits[0].sign, list(stages.values()))
    else:
        points = _judged(assessment, accounts, _repriced(scores, stages), uses[0])
    return sorted({point.spend: point for point in points}.values(), key=lambda each: each.spend)


def _priced(
    scores: Scores, accounts: Accounts, uses: Sequence[LimitUse]
) -> dict[Target, PricedPolicy]:
    """Price each part of the target that acts in some of the sample's rows."""
    sample, visits = scores.sample, scores.tables["policy"].visits
    slack, priced = accounts.sizes * list(map(_unused, uses)), {}
    for rows, stage in scores.target.parts:
        policy = stage.policy
        if not isinstance(policy, ChoicePolicy) or policy.manifest.actions != scores.log.actions:
            return {}  # another log's actions are numbered otherwise
        if meets(sample.rows, rows).any():
            priced[stage] = PricedPolicy.of(policy, rows, sample, visits, slack)
    return priced


def _unused(use: LimitUse) -> float:
    """Return the share of a limit that is left, where it does not bind."""
    bound = use.at_most or use.at_least
    if use.price or not bound or use.policy.value is None:
        return 0.0
    return abs(use.policy.value / bound - 1)


def _swept(
    assessment: Assessment, sign: int, stages: Sequence[PricedPolicy]
) -> Iterator[CurvePoint]:
    """Yield many points, where the spend is known and a lift is only a sum."""
    sample = assessment.scores.sample
    episodes = [stage.market.weight.sum() for stage in stages]
    least, most = np.transpose([stage.ends() for stage in stages]) / episodes
    levels = [float(f"{level:.3g}") for level in np.linspace(least.max(), most[-1], LEVELS)]
    of_run = float(f"{stages[-1].market.rooms[0] / episodes[-1]:.12g}")
    available = availability(sample.rows[AVAILABLE], assessment.scores.log.actions.count)
    lift_of = OneStepLifts.of(assessment, available)
    for level in tracked("Drawing the curve", [*levels, of_run]):
        chances = np.zeros(available.shape)
        for stage, count in zip(stages, episodes, strict=True):
            chances[stage.answered] = stage.probabilities(level * count)
        random = in_proportion(sample.weight @ chances, sample.rows, available)
        lift = assessment.lift if level == of_run else lift_of(chances)
        yield CurvePoint(sign * level + 0, lift, lift_of(random))


def _repriced(scores: Scores, priced: dict[Target, PricedPolicy]) -> list[Target]:
    rooms = {stage: np.linspace(*each.ends(), JUDGED_LEVELS) for stage, each in priced.items()}

    def at(level: int, stage: Target) -> Target:
        if stage not in priced:
            return stage
        return served(priced[stage].repriced(rooms[stage][level]), scores.log)

    return [
        scores.target.with_stages([at(level, stage) for _, stage in scores.target.parts])
        for level in range(JUDGED_LEVELS)
    ]


def _stretched(scores: Scores, accounts: Accounts, actions: Amounts) -> list[Target]:
    """Amounts have no scores to price. Each moves the way that the log ties it to the use."""
    rows, policies = scores.sample.rows, [stage.policy for _, stage in scores.target.parts]
    if not all(isinstance(x, AmountPolicy) and x.amounts.names == actions.names for x in policies):
        return []
    taken, used = rows[ACTION].to_numpy(), rows.select(accounts.uses[0]).to_series().to_numpy()
    ways = np.where(np.linalg.lstsq(taken - taken.mean(axis=0), used)[0] < 0, -1, 1)
    return [
        scores.target.with_stages(
            [
                Target("a stretched policy", partial(_stretch, each, share * ways))
                for each in policies
            ]
        )
        for share in STRETCHES
    ]


def _stretch(
    policy: Any, shares: Floats, rows: pl.DataFrame, random: np.random.Generator
) -> Floats:
    """Move each amount its share of the way to the top of its row's range, or else the bottom."""
    amounts, _ = policy.sample(outputs := policy.outputs(rows), random)
    end = np.where(shares > 0, outputs["high"], outputs["low"])
    return np.asarray(amounts + np.abs(shares) * (end - amounts))


def _judged(
    assessment: Assessment, accounts: Accounts, levels: Sequence[Target], used: LimitUse
) -> Iterator[CurvePoint]:
    """Yield a few points. No model's word is taken, so each spend is estimated, as its lift is."""
    scores = assessment.scores

    def point(level: Assessment, spend: float | None) -> Iterator[CurvePoint]:
        if spend is not None:
            random = Assessment(level.scores.of(untargeted(level.scores)))
            yield CurvePoint(spend, level.lift, random.lift)

    for target in tracked("Drawing the curve", levels):
        level = Assessment(Scores(scores.nuisances, target, scores.baseline))
        yield from point(level, limit_use(level, accounts, accounts.limits[0]).policy.value)
    yield from point(assessment, used.policy.value)


@dataclass(frozen=True)
class OneStepLifts:
    """Gives the doubly robust lift of any probabilities, from the verdict's own models."""

    assessment: Assessment
    values: Floats  # [row, action]
    inverse: Floats  # 1 / the propensity

    @classmethod
    def of(cls, assessment: Assessment, available: Flags) -> "OneStepLifts":
        scores, sample = assessment.scores, assessment.scores.sample
        models, _ = scores.nuisances.fitted(scores.target)
        chances = probabilities(scores.target, sample.rows, available)
        values = np.zeros(available.shape)
        for model, held in models.values.out_of_fold(sample.fold):
            row, action = np.nonzero(available[held])
            place = np.flatnonzero(held)[row], action
            values[place] = model(sample.where(held), row, as_options(action, chances[place]))
        propensities = scores.nuisances.ratios.propensities(sample)
        assert propensities is not None
        return cls(assessment, values, 1 / propensities)

    def __call__(self, chances: Floats) -> Estimate:
        scores, sample = self.assessment.scores, self.assessment.scores.sample
        taken = np.arange(len(sample)), sample.rows[ACTION].to_numpy()
        ratio, residual = chances[taken] * self.inverse, sample.reward - self.values[taken]
        policy = Term((chances * self.values).sum(axis=1) + ratio * residual, ratio, residual)
        lift = (policy - terms(scores.tables, DR)["baseline"]).summed(sample).estimate()
        # As for the verdict: the log must hold enough of what this policy would do.
        weight = sample.weight * ratio
        size = weight.sum() ** 2 / (weight @ weight or 1)
        covered = weight.sum() / sample.weight.sum()
        thin = size < FEWEST_EFFECTIVE or covered < 1 - MOST_EXCESS - critical_z() / np.sqrt(size)
        if thin or self.assessment.lift.low is None:
            lift = Estimate(lift.value)
        return lift.times(scores.log.sign)
