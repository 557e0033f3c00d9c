"""The nuisance models of one set of episodes, which turn rows into a `DecisionTable`.

They are cross-fitted on a sample of the log: the behaviour policy mu(a | s) once, and for each
target policy its action values Q(s, a) and its state ratios w(s).
"""

from collections.abc import Callable, Collection
from concurrent.futures import Executor
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import NamedTuple, TypeVar
from weakref import WeakKeyDictionary

import numpy as np
import polars as pl

from nextbest import memory
from nextbest.arrays import Flags, Floats
from nextbest.data.layout import ACTION, REWARD
from nextbest.data.log import Log
from nextbest.errors import InputError
from nextbest.evaluation.estimators import (
    MARGINAL_DR,
    DecisionTable,
    Estimator,
    arriving,
    effective_size,
    products,
)
from nextbest.evaluation.kinds.kind import MOST_OPTIONS, RatioModel
from nextbest.evaluation.kinds.registry import kind_of
from nextbest.evaluation.target import Target, TargetActions
from nextbest.evaluation.value_models import (
    StateRatioModel,
    ValueModel,
    fit_nuisances,
    fit_outcome,
    is_markov,
    policy_summary,
    ratio_memory,
)
from nextbest.models.crossfit import CrossFit, cross_fit
from nextbest.models.decisions import Decisions, Describer, clock_of
from nextbest.parallel import INLINE
from nextbest.progress import advance
from nextbest.significance import FEWEST_EFFECTIVE

M = TypeVar("M")

SAMPLE_ROWS = 200_000  # with more, the models' errors are already small beside the noise
ROUGH_ROWS = 30_000  # for models of other outcomes and baselines, which only take noise off


class TargetModels(NamedTuple):
    values: CrossFit[ValueModel]
    state_ratios: CrossFit[StateRatioModel]
    ratio_memory: float  # as the function of that name gives it, or 0 if the log cannot afford that


@dataclass(frozen=True)
class Scorer:
    """The part of the nuisances that a worker needs, beside a target's models. It keeps no rows."""

    ratios: RatioModel
    describer: Describer
    seed: int
    gamma: float
    longest: int
    clock: tuple[pl.Expr, ...]  # when a row was logged, which the models see
    markov: int | None = None  # how many columns of the state they see, if they need no history

    def decisions(self, rows: pl.DataFrame) -> Decisions:
        """Return the rows of whole episodes as the models see them."""
        rows = rows.drop_nulls(ACTION)
        marks = self.ratios.marks(rows) if self.describer.sequential else np.empty(0, np.float32)
        context = self.ratios.context(rows)
        if self.clock:
            context = np.hstack([context, rows.select(self.clock).to_numpy()], dtype=np.float32)
        decisions = self.describer(rows, context, marks, self.seed)
        return decisions if self.markov is None else decisions.forgetting(self.markov)

    def actions(self, decisions: Decisions, target: Target) -> TargetActions:
        actions = self.ratios.target_actions(decisions, target)
        return actions.thinned(MOST_OPTIONS, decisions.uniforms)

    def table(
        self, decisions: Decisions, actions: TargetActions, models: TargetModels
    ) -> DecisionTable:
        """Predict each decision with the models that did not see its episode."""
        value, action_value, modelled = predicted(models.values, decisions, actions)
        state_ratio, tilt = np.ones(len(decisions)), actions.tilt
        if (tilt != 1).any():
            # Signed weights have no model, and a model of the plain ones would keep their bias.
            with np.errstate(all="ignore"):
                state_ratio = arriving(decisions, products(decisions, actions.ratio))
                tilt = products(decisions, tilt)
        elif not decisions.first.all():
            summary = policy_summary(actions, modelled)
            for model, held in models.state_ratios.out_of_fold(decisions.fold):
                state_ratio[held] = model(decisions.where(held), summary[held])
            exact = arriving(decisions, state_ratio * actions.ratio)
            state_ratio += models.ratio_memory * (exact - state_ratio)
        return DecisionTable(
            decisions, actions, value, action_value, state_ratio, self.gamma, self.longest, tilt
        )


def predicted(
    models: CrossFit[ValueModel], decisions: Decisions, actions: TargetActions
) -> tuple[Floats, Floats, Floats]:
    """Return V(s), Q(s, a) of the logged action, and V(s) by the model alone, all out of fold."""
    value, action_value, modelled = np.empty((3, len(decisions)))

    def fill(model: ValueModel, held: Flags) -> None:
        part, options = decisions.where(held), actions.where(held)
        values = model(part, options.row, options.options)
        value[held], modelled[held] = options.corrected(values), options.expected(values)
        action_value[held] = model(part, np.arange(len(part)), options.taken)

    models.each(fill, decisions.fold)
    return value, action_value, modelled


class Nuisances:
    """Fits the behaviour model at once, and a target's own models when they are first needed.

    The log must have each target's features. The models do not see the `hidden` columns, and are
    fitted on at most `rows` rows.
    """

    def __init__(
        self,
        log: Log,
        gamma: float,
        seed: int = 0,
        executor: Executor = INLINE,
        hidden: Collection[str] = (),
        rows: int = SAMPLE_ROWS,
    ) -> None:
        advance("Modelling the logging rule")
        ratio_model = kind_of(log).ratios
        log = ratio_model.affordable(log)
        self.log, self.gamma, self.executor = log, gamma, executor
        self.columns = {
            n: k for n, k in (log.features | log.confounders).items() if n not in hidden
        }
        # A table is about as large as the sample, so it is kept only while its target is in use.
        self._fitted = WeakKeyDictionary[Target, tuple[TargetModels, DecisionTable]]()
        sequential = log.size.longest > 1
        width = len(self.columns) + 10 + 20 * sequential  # with the log's own, and a history
        self.most_rows = min(rows, memory.SAMPLE // width)
        sample = log.sample(self.most_rows, seed).drop_nulls(ACTION)
        if sample.is_empty():
            raise InputError(f"{log.table.name} holds no decision to judge. Check --action.")
        self.is_whole = len(sample) == log.size.decisions
        self.ratios = ratio_model(log, sample)
        describer = Describer(sample, self.columns, sequential)
        self.scorer = Scorer(self.ratios, describer, seed, gamma, log.size.longest, clock_of(log))
        self.sample, self._memory = self.scorer.decisions(sample), 0.0
        if sequential:
            state = describer.encoder.plain + self.ratios.context(sample[:1]).shape[1]
            if self.ratios.coded and is_markov(self.sample, state, gamma):
                self.scorer = replace(self.scorer, markov=state)
                self.sample = self.sample.forgetting(state)
            else:
                self._memory = ratio_memory(self.sample, self.ratios.marks(sample), state)
        self.ratios.fit(self.sample, executor)

    def fitted(
        self, target: Target, like: Target | None = None, rows: int = SAMPLE_ROWS
    ) -> tuple[TargetModels, DecisionTable]:
        """Return the target's models and its table of the sample.

        It borrows the models of `like`, or else has its own fitted on about this many `rows`.
        """
        if target not in self._fitted:
            actions = self.scorer.actions(self.sample, target)
            if like:
                models = self.fitted(like)[0]
                self._fitted[target] = models, self.scorer.table(self.sample, actions, models)
            else:
                self._fitted[target] = self._fit(actions, rows)
        return self._fitted[target]

    def _fit(self, actions: TargetActions, rows: int) -> tuple[TargetModels, DecisionTable]:
        """Weights keep the last action's exact ratio, unless that leaves too few to judge by.

        The choice reads no reward, and the verdict still checks its estimate against that ratio.
        """
        advance("Modelling the policy's values")
        folds = self._cross_fit(fit_nuisances, self.sample, actions, self.gamma, rows).models
        values, state_ratios = map(CrossFit, zip(*folds, strict=True))
        models = TargetModels(values, state_ratios, self._memory)
        table = self.scorer.table(self.sample, actions, models)
        episodes = int(self.sample.first.sum())
        if self._memory and effective_size(table.powers(MARGINAL_DR), episodes) < FEWEST_EFFECTIVE:
            models = models._replace(ratio_memory=0.0)
            table = self.scorer.table(self.sample, actions, models)
        return models, table

    def is_coarse(self, target: Target) -> bool:
        """Whether the target's weights had to give up the last action's exact ratio."""
        return self.fitted(target)[0].ratio_memory < self._memory

    def table(self, target: Target) -> DecisionTable:
        return self.fitted(target)[1]

    def outcome_values(
        self, target: Target, outcome: pl.Expr, gamma: float
    ) -> CrossFit[ValueModel]:
        """Fit the target's Q for another outcome than the reward."""
        decisions = self.sample.earning(outcome)
        return self._cross_fit(
            fit_outcome, decisions, self.table(target).actions, gamma, ROUGH_ROWS
        )

    @np.errstate(all="ignore")
    def lifts(self, target: Target, estimator: Estimator) -> Floats:
        """Return the lift over the log in each episode of the sample, times its relative weight."""
        table, weight = self.table(target), self.sample.weight[self.sample.first]
        return np.asarray((table.term(estimator) - table.returns()).values * weight / weight.mean())

    @cached_property
    def reward_range(self) -> tuple[float, float]:
        """The lowest and the highest reward of a decision in the whole log."""
        return self.log.parts.extremes(pl.col(REWARD).filter(pl.col(ACTION).is_not_null()))

    def _cross_fit(
        self,
        fit: Callable[..., M],
        decisions: Decisions,
        actions: TargetActions,
        gamma: float,
        rows: int,
    ) -> CrossFit[M]:
        drawn = decisions.groups(len(decisions)) < rows

        def subset(kept: Flags) -> tuple[Decisions, TargetActions]:
            kept = kept & drawn if 4 * (kept & drawn).sum() >= rows else kept  # units may be huge
            return decisions.where(kept), actions.where(kept)

        fit = partial(fit, gamma=gamma, categorical=self.ratios.categorical)
        return cross_fit(fit, subset, decisions.fold, self.executor)
