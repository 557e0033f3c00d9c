"""Each episode's doubly robust scores, for a policy and its baseline.

A score is an unbiased, noisy estimate of what the episode would have returned under a policy. The
verdict, other outcomes, segments and limits are all means of scores. A log may not fit in memory,
so `Scores.summed` works them out a part at a time, and keeps only what a function adds up.

Scores have up to three sides: "policy"; "against", if the baseline is not the log itself; and
"served", the saved policy, if its stages are judged in its place. Higher is better in all of them.
"""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, field, replace
from functools import cached_property, partial, reduce
from itertools import pairwise
from typing import Self, TypeVar

import numpy as np
import polars as pl

from nextbest import memory
from nextbest.arrays import Flags, Floats
from nextbest.data.layout import EPISODE, ROW, UNIT
from nextbest.data.log import Log
from nextbest.evaluation.estimators import (
    DR,
    ESTIMATORS,
    FQE,
    LADDER,
    MARGINAL_DR,
    TWO_STEP_DR,
    DecisionTable,
    Estimator,
    NormalisedMean,
    arriving,
    effective_size,
)
from nextbest.evaluation.intervals import FEWEST_SHOWN, LIKELY, ONE_ERROR, SURE, Mean, Term, added
from nextbest.evaluation.nuisances import ROUGH_ROWS, Nuisances, Scorer, TargetModels, predicted
from nextbest.evaluation.stages import Lead
from nextbest.evaluation.target import Target, meets
from nextbest.evaluation.value_models import ValueModel
from nextbest.models.crossfit import CrossFit
from nextbest.models.decisions import Decisions
from nextbest.parallel import INLINE, stream
from nextbest.progress import advance, tracked
from nextbest.significance import FEWEST_EFFECTIVE

S = TypeVar("S")
K = TypeVar("K", bound=Hashable)
Tables = Mapping[str, DecisionTable]  # by side, of the same episodes

COMPARED = ("policy", "against")

# One more exact ratio removes only part of marginal DR's bias, so a gap that it opens counts this
# many times, as if each further ratio removed a quarter of what is left. The first standard error
# of the gap is put down to chance. `traps/forgotten` needs this where the gap is not yet clear.
SHOWN_BIAS = 4
# The lift's standard errors that such a gap may add. A bias much larger would have made it clear,
# and the gap's own noise would widen one sound interval in ten severalfold (`fixed/few-states-*`).
MOST_UNCLEAR_BIAS = 3
# Over several steps a few large weights can pull the estimate further than its standard error says.
# So its interval reaches this share of the way to the model's own figure, or one more standard
# error. The scoreboard's `fixed/*` need it (`interval/no-bias-room`).
TOWARDS_MODEL = 0.25


class Scores:
    """The scores of `target` on the nuisances' log, beside those of `against` or the log's own."""

    def __init__(
        self,
        nuisances: Nuisances,
        target: Target,
        against: Target | None = None,
        lead: Lead | None = None,
        sampled: bool = False,
    ) -> None:
        """`lead` is that of the saved policy, where the target is its stages.

        If they are `sampled`, they leave out the rest of a large log, and take no pass over it.
        """
        self._is_sampled = sampled
        self.nuisances, self.target, self.baseline, self.lead = nuisances, target, against, lead
        self.targets = {"policy": target} | ({"against": against} if against else {})
        self.tables = {side: nuisances.table(each) for side, each in self.targets.items()}
        if saved := target.stands_for:
            # The saved policy is near its stages, so their models are as good for it.
            self.targets["served"], self.tables["served"] = (
                saved,
                nuisances.fitted(saved, target)[1],
            )

    @property
    def log(self) -> Log:
        return self.nuisances.log

    @property
    def sample(self) -> Decisions:
        """The decisions that `tables` cover. They are all of a log that is not large."""
        return self.nuisances.sample

    @property
    def served(self) -> DecisionTable:
        """The table of the policy that the verdict is about."""
        return self.nuisances.table(self.target.served)

    def against(self, baseline: Target) -> "Scores":
        """Return the scores of the same policy, over another baseline."""
        return Scores(self.nuisances, self.target, self._borrowing(baseline), self.lead)

    def of(self, target: Target) -> "Scores":
        """Return the scores of another policy, over the same baseline."""
        return Scores(self.nuisances, self._borrowing(target), self.baseline)

    def _borrowing(self, target: Target) -> Target:
        """With one step no model depends on the policy, so those of this one will do."""
        like = self.target if self.log.size.longest == 1 else None
        self.nuisances.fitted(target, like, ROUGH_ROWS)
        return target

    def summed(self, sums: Callable[[Tables], S], executor: Executor | None = None) -> S:
        """Apply `sums` to the tables of each part of the log, and add up what it returns.

        It must pickle, and return something that `added` can join.
        """
        nuisances = self.nuisances
        if nuisances.is_whole or self._is_sampled:
            with np.errstate(all="ignore"):
                return sums(self.tables)
        sides = {side: (each, nuisances.fitted(each)[0]) for side, each in self.targets.items()}
        chunks = self.log.chunks(memory.BATCH // (self.sample.state.shape[1] + 30))
        advance("Judging episodes")
        task = partial(_summed_part, nuisances.scorer, sides, sums)
        return reduce(added, stream(executor or nuisances.executor, task, chunks))

    @cached_property
    def totals(self) -> "Totals":
        return self.summed(partial(Totals.of, _mean_reward(self.sample)))

    @cached_property
    def choice(self) -> "Choice":
        """The estimator whose scores these are."""
        one_step = self.log.size.longest == 1
        return choose_estimator(self.totals, one_step, self.nuisances.ratios.estimated)

    def by_episode(self) -> pl.DataFrame:
        """Return each episode's scores, in the user's sign and with the user's ids."""
        parts = self.summed(partial(_by_episode, self.choice.estimator), INLINE)  # no cluster now
        scores, log = pl.concat(parts).sort(ROW), self.log

        def ids(name: str | None, otherwise: pl.Series) -> pl.Series:
            column = name and log.table.find(name)
            return log.cells([column], scores).to_series() if column else otherwise

        episode = ids(log.columns.episode, scores[EPISODE])
        unit = ids(log.unit, scores[UNIT] if log.has_units else episode)
        signed = pl.col("baseline", "policy") * log.sign
        return scores.select(episode.alias("episode"), unit.alias("unit"), "weight", signed)

    def outcomes(
        self, outcomes: Mapping[str, pl.Expr], gamma: float | None = None
    ) -> dict[str, "OutcomeSums"]:
        """Return the sums of other outcomes, each of which is a number for each of the log's rows.

        They share the reward's ratios and folds, and have value models of their own.
        """
        gamma, models = self.nuisances.gamma if gamma is None else gamma, {}
        for name, outcome in tracked("Modelling other outcomes", outcomes.items()):
            fit = partial(self.nuisances.outcome_values, outcome=outcome, gamma=gamma)
            values = {side: fit(self.targets[side]) for side in COMPARED if side in self.targets}
            mean = _mean_reward(self.sample.earning(outcome))
            models[name] = OtherOutcome(outcome, gamma, mean, values)
        return self.summed(partial(_of_outcomes, models, self.choice.estimator)) if models else {}

    def groups(self, groups: Mapping[K, pl.Expr]) -> dict[K, "OutcomeSums"]:
        """Return the reward's sums over the episodes whose first row meets each condition."""
        estimator = self.choice.estimator
        return self.summed(partial(_of_groups, groups, estimator, _mean_reward(self.sample)))


def _summed_part(
    scorer: Scorer,
    sides: Mapping[str, tuple[Target, TargetModels]],
    sums: Callable[[Tables], S],
    rows: pl.DataFrame,
) -> S:
    decisions = scorer.decisions(rows)
    tables = {
        side: scorer.table(decisions, scorer.actions(decisions, target), models)
        for side, (target, models) in sides.items()
    }
    with np.errstate(all="ignore"):  # a product of ratios may overflow; its figures become None
        return sums(tables)


def terms(tables: Tables, estimator: Estimator, mean_reward: float = 0.0) -> dict[str, Term]:
    """Return each episode's score for each side, for "logged", "baseline" and the "lift"."""
    scores = {side: table.term(estimator) for side, table in tables.items()}
    scores["logged"] = tables["policy"].returns(mean_reward)
    scores["baseline"] = scores.get("against", scores["logged"])
    return scores | {"lift": scores["policy"] - scores["baseline"]}


def _by_episode(estimator: Estimator, tables: Tables) -> list[pl.DataFrame]:
    """Return a list, so that adding those of two parts of a log puts one after the other."""
    decisions, scores = tables["policy"].decisions, terms(tables, estimator)
    rows = decisions.rows.select(ROW, EPISODE, pl.col(f"^{UNIT}$")).filter(decisions.first)
    columns = {name: scores[name].values for name in ("baseline", "policy")}
    return [rows.with_columns(weight=decisions.weight[decisions.first], **columns)]


def _mean_reward(decisions: Decisions) -> float:
    return float(decisions.weight @ decisions.reward / (decisions.weight.sum() or 1))


@dataclass(frozen=True)
class SideTotals:
    values: dict[Estimator, Mean | NormalisedMean]
    weights: dict[Estimator, Floats]  # as `DecisionTable.powers` gives them
    # These two are 0 on average, where the log covers the policy and its propensities are right.
    excess: Mean  # of the ratios, over 1
    unsupported: Mean
    unsupported_value: Mean  # the same, times what the model says of each state
    # Of the weight with which episodes end, over 1. Less shows paths that the log never took.
    ending: dict[Estimator, Mean]
    narrower: dict[int, Mean]  # what each halving of an amount's window adds, from none on

    @classmethod
    def of(cls, table: DecisionTable) -> Self:
        decisions, ones = table.decisions, np.ones(len(table.decisions))

        def total(values: Floats, weights: Floats) -> Mean:
            return Term(decisions.per_episode(values), weights, ones).summed(decisions)

        def ending(weights: Floats) -> Mean:
            return total(weights - decisions.last, weights)

        return cls(
            {estimator: estimator.sums(table) for estimator in ESTIMATORS},
            {estimator: table.powers(estimator) for estimator in ESTIMATORS},
            total(table.ratio - 1, table.ratio),
            total(table.actions.unsupported, table.actions.unsupported),
            total(table.actions.unsupported * table.value, table.actions.unsupported),
            {each: ending(each.weights(table) * decisions.last) for each in LADDER},
            dict(enumerate(term.summed(decisions) for term in _narrower(table))),
        )


def _narrower(table: DecisionTable) -> Iterator[Term]:
    """Each window's weights average 1, so the state's value only steadies the difference."""
    for change in table.actions.narrower.T:
        arrived = arriving(table.decisions, table.cumulative_ratio * table.tilt)
        weights, advantage = table.discount * arrived * change, table.advantage
        yield Term(table.decisions.per_episode(weights * advantage), weights, advantage)


@dataclass(frozen=True)
class Totals:
    """All the sums of the reward's scores that a verdict needs."""

    episodes: int
    decisions: int
    rewarded: int  # episodes that returned anything but 0
    squared_weights: float  # the sum of the squares of the episodes' sampling weights
    logged: Mean
    sides: dict[str, SideTotals]  # those that are COMPARED
    lifts: dict[Estimator, Mean]
    gaps: dict[Estimator, Mean]  # an estimator's lift, less that of the one that it checks

    @classmethod
    def of(cls, mean_reward: float, tables: Tables) -> Self:
        policy, compared = tables["policy"], {n: tables[n] for n in COMPARED if n in tables}
        decisions, returns = policy.decisions, policy.returns(mean_reward)
        logged = returns.summed(decisions)
        lifts = {each: terms(compared, each)["lift"] for each in (*LADDER, TWO_STEP_DR, FQE)}
        checks = (*pairwise(LADDER), (MARGINAL_DR, TWO_STEP_DR), (MARGINAL_DR, FQE))

        def mean(difference: Term) -> Mean:
            return difference.summed(decisions, logged.by_group)

        return cls(
            episodes=len(returns.values),
            decisions=len(decisions),
            rewarded=int(np.count_nonzero(returns.values)),
            squared_weights=float((decisions.weight[decisions.first] ** 2).sum()),
            logged=logged,
            sides={side: SideTotals.of(table) for side, table in compared.items()},
            lifts={each: mean(lifts[each]) for each in LADDER},
            gaps={safer: mean(lifts[safer] - lifts[bolder]) for bolder, safer in checks},
        )

    @property
    def weighed_size(self) -> float:
        """Kish's effective number of episodes, by their sampling weights alone."""
        return float(self.logged.episodes.sum() ** 2 / (self.squared_weights or 1))

    @property
    def length(self) -> float:
        """An episode's mean number of decisions."""
        return self.decisions / self.episodes

    @property
    def lacks_weight(self) -> bool:
        """Whether a side surely takes actions that the log does not show."""
        return any(
            side.unsupported.nearest_to_zero(LIKELY) > 0 or side.excess.nearest_to_zero(SURE) < 0
            for side in self.sides.values()
        )

    @property
    def differs(self) -> bool:
        """Whether the policy and its baseline ever weigh a decision differently."""
        return bool(self.lifts[DR].weights.max() > 1e-6)

    def effective_size(self, estimator: Estimator, sides: Sequence[str] = ()) -> float:
        """Return the effective number of episodes, for the poorest side."""
        powers = (self.sides[side].weights[estimator] for side in sides or self.sides)
        return min(effective_size(each, self.episodes) for each in powers)


@dataclass(frozen=True)
class Choice:
    """The estimator that decides, and what the others said of it."""

    estimator: Estimator
    overruled: tuple[Estimator, ...] = ()
    # How far off the estimate may be beside its noise, and which way, by the cause.
    biases: Mapping[str, float] = field(default_factory=dict)
    strained: bool = False  # its assumption fails, but no other estimator has enough to go on


def choose_estimator(totals: Totals, one_step: bool, estimated: bool) -> Choice:
    """Take the first of the ladder that the next does not contradict (after Hausman, 1978).

    The direction of an estimate plays no part. With one step, marginal DR is DR. IPS has no model
    to make up for `estimated` propensities or for untried actions, so it then overrules nothing.
    """
    ladder = LADDER[one_step : 2 if estimated or totals.lacks_weight else None]
    for rung, (bolder, safer) in enumerate(pairwise(ladder)):
        size = totals.effective_size(safer)
        if size >= FEWEST_SHOWN and totals.gaps[safer].nearest_to_zero(SURE):
            continue
        if bolder != MARGINAL_DR:
            return Choice(bolder, ladder[:rung])
        gap = totals.gaps[TWO_STEP_DR]
        strained = bool(gap.nearest_to_zero(LIKELY))
        if not strained or size < FEWEST_EFFECTIVE:
            error = totals.lifts[bolder].standard_error or 0
            most = np.inf if strained else MOST_UNCLEAR_BIAS * error
            biases = {
                "history": np.clip(SHOWN_BIAS * gap.nearest_to_zero(ONE_ERROR), -most, most),
                "large_weights": np.clip(TOWARDS_MODEL * totals.gaps[FQE].value, -error, error),
            }
            return Choice(bolder, biases=biases, strained=strained)
    return Choice(ladder[-1], ladder[:-1])


@dataclass(frozen=True)
class OutcomeSums:
    """The means of one outcome's scores, over all episodes or a group of them."""

    logged: Mean
    policy: Mean
    lift: Mean
    extremes: list[float]  # the lowest and the highest logged total in each part of the log
    lead: Mean | None = None  # of the saved policy over its stages, if they stand for it
    against: Mean | None = None  # of the baseline, if that is not the log itself

    @classmethod
    def of(cls, scores: Mapping[str, Term], decisions: Decisions, among: Flags | None) -> Self:
        logged, totals = scores["logged"].summed(decisions, among=among), scores["logged"].values
        lead = scores["served"] - scores["policy"] if "served" in scores else None
        return cls(
            logged,
            scores["policy"].summed(decisions, among=among),
            scores["lift"].summed(decisions, logged.by_group, among),
            [totals.min(), totals.max()],
            lead.summed(decisions, logged.by_group, among) if lead else None,
            scores["against"].summed(decisions, among=among) if "against" in scores else None,
        )


@dataclass(frozen=True)
class OtherOutcome:
    """An outcome other than the reward, with the compared sides' models of its values."""

    outcome: pl.Expr
    gamma: float
    mean: float  # over decisions
    values: Mapping[str, CrossFit[ValueModel]]

    def table(self, side: str, table: DecisionTable) -> DecisionTable:
        """Return the reward's table with this outcome in its place."""
        models = self.values.get(side, self.values["policy"])
        value, action_value, _ = predicted(models, table.decisions, table.actions)
        decisions = table.decisions.earning(self.outcome)
        return replace(
            table, decisions=decisions, value=value, action_value=action_value, gamma=self.gamma
        )


def _of_outcomes(
    models: Mapping[str, OtherOutcome], estimator: Estimator, tables: Tables
) -> dict[str, OutcomeSums]:
    sums, decisions = {}, tables["policy"].decisions
    for name, model in models.items():
        of_outcome = {side: model.table(side, table) for side, table in tables.items()}
        sums[name] = OutcomeSums.of(terms(of_outcome, estimator, model.mean), decisions, None)
    return sums


def _of_groups(
    groups: Mapping[K, pl.Expr], estimator: Estimator, mean_reward: float, tables: Tables
) -> dict[K, OutcomeSums]:
    decisions, scores = tables["policy"].decisions, terms(tables, estimator, mean_reward)
    return {
        key: OutcomeSums.of(scores, decisions, meets(decisions.rows, member)[decisions.first])
        for key, member in groups.items()
    }
