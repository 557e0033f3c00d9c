"""The nuisance models of one set of episodes, from which any policy's scores follow.

They are cross-fitted on a sample of the log: the behaviour policy mu(a | s) once, and for each
target policy its action values Q(s, a) and its state ratios w(s).
"""

from collections.abc import Collection
from concurrent.futures import Executor
from dataclasses import replace
from functools import cached_property, partial
from typing import TypeVar

import numpy as np

from nextbest import memory
from nextbest.arrays import Flags, Floats
from nextbest.errors import InputError
from nextbest.evaluation.contrast import Contrast, contrast
from nextbest.evaluation.estimators.estimator import MeanEstimator
from nextbest.evaluation.estimators.table import DecisionTable
from nextbest.evaluation.facts import Facts, facts_of
from nextbest.evaluation.markov import is_markov
from nextbest.evaluation.ratios.kinds import RATIO_MODELS
from nextbest.evaluation.ratios.model import TargetActions
from nextbest.evaluation.result import Evaluation
from nextbest.evaluation.scores import Scores
from nextbest.evaluation.scoring import FittedTarget, Scored, Scorer
from nextbest.evaluation.targets.staged import Staged
from nextbest.evaluation.targets.target import Target
from nextbest.evaluation.totals import logged_term
from nextbest.evaluation.value_models import fit_nuisances, ratio_memory
from nextbest.evaluation.wording import OTHER_RUN
from nextbest.logs.log import Log
from nextbest.models.crossfit import CrossFit, cross_fit
from nextbest.models.decisions import Decisions, Describer, clock_of
from nextbest.parallel import INLINE
from nextbest.progress import advance
from nextbest.tables.layout import ACTION

T = TypeVar("T")

SAMPLE_ROWS = 200_000  # with more, the models' errors are already small beside the noise
REMEMBERED = 4  # targets: a policy, its rival, the run that it stands for and a single action


class Nuisances:
    """Fits the behaviour model at once, and a target's own models when it is first scored.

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
        model = RATIO_MODELS[log.actions.kind]
        log = model.affordable(log)
        self.log, self.gamma, self.executor = log, gamma, executor
        kinds = {n: k for n, k in (log.features | log.confounders).items() if n not in hidden}
        self.kinds, sequential = kinds, log.size.longest > 1
        self._actions: dict[Target, TargetActions] = {}
        self._known: dict[Target, tuple[object, Scored]] = {}  # with the models that gave it
        self._fitted: dict[Target, FittedTarget] = {}
        width = len(kinds) + 10 + 20 * sequential  # with the log's own columns, and a history
        sample = log.sample(min(rows, memory.SAMPLE // width), seed)
        self.whole, sample = len(sample) == log.size.rows, sample.drop_nulls(ACTION)
        if sample.is_empty():
            raise InputError(f"{log.table.name} holds no decision to judge. Check --action.")
        self.ratios, describer = model(log, sample), Describer(sample, kinds, sequential)
        clock = clock_of(log)
        self._scorer = Scorer(self.ratios, describer, seed, gamma, log.size.longest, clock)
        self.sample = self._scorer.decisions(sample)
        self._memory = 1.0
        if sequential:
            columns = describer.encoder.plain + self.ratios.context(sample[:1]).shape[1]
            if is_markov(self.sample, columns, gamma):
                self._scorer, self._memory = replace(self._scorer, markov=columns), 0.0
                self.sample = self.sample.forgetting(columns)
            else:
                self._memory = ratio_memory(self.sample, self.ratios.marks(sample), columns)
        self.ratios.fit(self.sample, executor)

    def scores(self, target: Target, against: Target | None = None) -> Scores:
        """The scores of `target`, beside those of `against` or else the logged returns."""
        sides = {"policy": self._fit(target)} | ({"against": self._fit(against)} if against else {})
        if isinstance(target, Staged):
            # The served policy is near its stages, so their models are as good for it.
            sides["served"] = replace(sides["policy"], target=target.served)
        sample = {name: self._scored(side) for name, side in sides.items()}
        facts = self._facts
        if against:
            facts = replace(facts, other=OTHER_RUN if against.policies else against.description)
        return Scores(self.log, facts, self._scorer, self.executor, sides, sample)

    def evaluate(self, target: Target, against: Target | None = None) -> Evaluation:
        return self.scores(target, against).evaluation

    def lend(self, models_of: Target, target: Target) -> None:
        """With one step no model depends on the target, so those of another will do."""
        if self.log.size.longest == 1:
            _kept(self._fitted, target, replace(self._fit(models_of), target=target))

    def table(self, target: Target) -> DecisionTable:
        """Of the sample."""
        return self._scored(self._fit(target)).table

    def lifts(self, target: Target, estimator: MeanEstimator) -> Floats:
        """The lift over the log in each episode of the sample, times its relative weight."""
        table, weight = self.table(target), self.sample.weight[self.sample.first]
        with np.errstate(all="ignore"):
            lifts = (estimator.term(table) - logged_term(table)).values
        return np.asarray(lifts * weight / weight.mean())

    def contrast(self, target: Target, against: Target | None = None) -> Contrast:
        """Where the target departs from the log or from the other target, in the sample."""
        other = None if against is None else self.actions(against)
        return contrast(self.ratios.bars, self.actions(target), other, self.sample.weight)

    def actions(self, target: Target) -> TargetActions:
        """What the target would do in the sample. That of the last few targets is kept."""
        if target not in self._actions:
            _kept(self._actions, target, self._scorer.actions(self.sample, target))
        return self._actions[target]

    @cached_property
    def _facts(self) -> Facts:
        return facts_of(self.log, self.ratios, self.sample, self.gamma)

    def _scored(self, side: FittedTarget) -> Scored:
        known = self._known.get(side.target)
        if known is None or known[0] is not side.values:
            scored = self._scorer.scored(self.sample, side, self.actions(side.target))
            known = _kept(self._known, side.target, (side.values, scored))
        return known[1]

    def _fit(self, target: Target) -> FittedTarget:
        if target in self._fitted:
            return self._fitted[target]
        actions = self.actions(target)
        advance("Modelling the policy's values")

        def subset(kept: Flags) -> tuple[Decisions, TargetActions]:
            return self.sample.where(kept), actions.where(kept)

        fit = partial(fit_nuisances, gamma=self.gamma, categorical=self.ratios.categorical)
        both = cross_fit(fit, subset, self.sample.fold, self.executor).models
        values, state_ratios = map(CrossFit, zip(*both, strict=True))
        return _kept(self._fitted, target, FittedTarget(target, values, state_ratios, self._memory))


def _kept(recent: dict[Target, T], target: Target, found: T) -> T:
    """Only the last few are kept, as each is about as large as the sample."""
    recent[target] = found
    if len(recent) > REMEMBERED:
        del recent[next(iter(recent))]
    return found
