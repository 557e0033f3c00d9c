"""Judge policies on a log: fit models on a sample, then sum over every row."""

from collections.abc import Collection, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass
from functools import partial, reduce

import numpy as np
import polars as pl

from nextbest.arrays import Floats
from nextbest.errors import InputError
from nextbest.evaluation import estimators
from nextbest.evaluation.contrast import Contrast, contrast
from nextbest.evaluation.estimators import Nuisances
from nextbest.evaluation.nuisances import (
    MOST_OPTIONS,
    StateRatioModel,
    ValueModel,
    fit_nuisances,
    memory,
    outlook,
)
from nextbest.evaluation.ratios.kinds import RATIO_MODELS
from nextbest.evaluation.ratios.model import RatioModel, Subject, TargetActions
from nextbest.evaluation.result import Evaluation
from nextbest.evaluation.totals import Totals, add_up
from nextbest.evaluation.verdict import conclude, facts_of
from nextbest.logs.log import Log
from nextbest.models.decisions import FOLDS, Decisions, Describer
from nextbest.parallel import INLINE, stream
from nextbest.policies.policy import Policy
from nextbest.progress import advance
from nextbest.tables.layout import ACTION

SAMPLE_ROWS, SAMPLE_CELLS = 200_000, 6_000_000  # the models are fitted on no more than this
CHUNK_CELLS = 4_000_000


@dataclass(frozen=True)
class Side:
    """A policy, with the models that judge each fold."""

    subject: Subject
    models: tuple[tuple[ValueModel, StateRatioModel], ...]
    memory: float

    def nuisances(self, seen: Decisions, policy: TargetActions) -> Nuisances:
        value, taken, state_ratio = np.empty((3, len(seen)))
        for fold, (values, weights) in enumerate(self.models):
            own = seen.fold == fold
            part, options = seen.where(own), policy.where(own)
            each = values(part, options.row, options.options)
            value[own] = options.corrected(each)
            taken[own] = values(part, np.arange(len(part)), options.taken)
            state_ratio[own] = weights(part, outlook(options, options.expected(each)))
        state_ratio += self.memory * (
            estimators.arriving(seen, state_ratio * policy.ratio) - state_ratio
        )
        tilt = policy.tilt
        if (tilt != 1).any():
            # Signed weights have no model, and a model of the plain ones would keep their bias.
            with np.errstate(all="ignore"):
                state_ratio = estimators.arriving(seen, estimators.products(seen, policy.ratio))
                tilt = estimators.products(seen, tilt)
        return Nuisances(policy.ratio, value, taken, state_ratio, policy.unsupported, tilt)


@dataclass(frozen=True)
class Reader:
    """All that a worker needs to turn rows into sums."""

    ratios: RatioModel
    describer: Describer
    seed: int

    def decisions(self, rows: pl.DataFrame) -> Decisions:
        rows = _acted(rows)
        marks = self.ratios.marks(rows) if self.describer.sequential else np.empty(0, np.float32)
        return self.describer(rows, self.ratios.context(rows), marks, self.seed)

    def actions(self, seen: Decisions, subject: Subject) -> TargetActions:
        return self.ratios.target_actions(seen, subject).thinned(MOST_OPTIONS, seen.dice)


class Judge:
    """Holds what does not depend on the policy, so that several can be judged at less cost.

    The log must have each policy's features. The models do not see the `hidden` columns.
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
        log = RATIO_MODELS[log.actions.kind].affordable(log)
        self.log, self.gamma, self.executor = log, gamma, executor
        kinds = {n: k for n, k in (log.features | log.confounders).items() if n not in hidden}
        self.kinds, sequential = kinds, log.size.longest > 1
        self._recent: list[tuple[Subject, TargetActions]] = []
        sample = log.sample(min(rows, SAMPLE_CELLS // (len(kinds) + 10 + 20 * sequential)), seed)
        self.whole, sample = len(sample) == log.size.rows, _acted(sample)
        if sample.is_empty():
            raise InputError(f"{log.table.name} holds no decision to judge. Check --action.")
        self.ratios = RATIO_MODELS[log.actions.kind](log, sample)
        self.reader = Reader(self.ratios, Describer(sample, kinds, sequential), seed)
        self.sample = self.reader.decisions(sample)
        self.ratios.fit(self.sample, executor)
        self.memory = 1.0
        if sequential:
            columns = self.reader.describer.encoder.plain + self.ratios.context(sample[:1]).shape[1]
            self.memory = memory(self.sample, self.ratios.marks(sample), columns)

    def evaluate(self, subject: Subject, against: Subject | None = None) -> Evaluation:
        subjects = [subject] if against is None else [subject, against]
        policies = [self.actions(each) for each in subjects]
        sides = [self._fit(each, policy) for each, policy in zip(subjects, policies, strict=True)]
        count = partial(
            _count,
            sides=sides,
            gamma=self.gamma,
            usual_reward=float(self.sample.reward.mean()),
            steps=self.log.size.longest,
        )
        if self.whole:
            sums = count(self.sample, policies)
        else:
            chunks = self.log.chunks(CHUNK_CELLS // (self.sample.state.shape[1] + 30))
            task = partial(_count_rows, reader=self.reader, subjects=subjects, count=count)
            sums = reduce(_add, stream(self.executor, task, chunks))
        with np.errstate(all="ignore"):
            return conclude(sums, facts_of(self.log, self.ratios, self.sample, self.gamma))

    def lifts(self, subject: Subject) -> dict[str, Floats]:
        """By estimator, the lift over the log in each episode of the sample."""
        policy = self.actions(subject)
        nuisances = self._fit(subject, policy).nuisances(self.sample, policy)
        logged = estimators.logged_term(self.sample, self.gamma, 0).values
        with np.errstate(all="ignore"):
            terms = estimators.terms(self.sample, nuisances, self.gamma)
        return {name: term.values - logged for name, term in terms.items()}

    def contrast(self, subject: Subject, against: Subject | None = None) -> Contrast:
        """Where the subject departs from the log or the other run, in the sample."""
        other = None if against is None else self.actions(against)
        return contrast(
            self.sample.rows, self.kinds, self.ratios.bars, self.actions(subject), other
        )

    def actions(self, subject: Subject) -> TargetActions:
        """What the subject would do in the sample. The last two plans are kept."""
        self._recent = self._recent[-2:]
        for known, policy in self._recent:
            if known == subject:
                return policy
        kind = self.log.actions.kind
        if isinstance(subject, Policy) and subject.manifest.actions.kind != kind:
            raise InputError(
                f"{self.log.table.name} was read with {kind} as its actions, but the run has "
                f"{subject.manifest.actions.kind}. Read the log with the run's columns."
            )
        self.ratios.check(self.log, subject)
        self._recent.append((subject, self.reader.actions(self.sample, subject)))
        return self._recent[-1][1]

    def _fit(self, subject: Subject, policy: TargetActions) -> Side:
        advance("Modelling the policy's values")
        others = (self.sample.others(fold) for fold in range(FOLDS))
        tasks = ((self.sample.where(kept), policy.where(kept)) for kept in others)
        fit = partial(fit_nuisances, gamma=self.gamma, categorical=self.ratios.categorical)
        return Side(subject, tuple(stream(self.executor, fit, tasks)), self.memory)


def _acted(rows: pl.DataFrame) -> pl.DataFrame:
    return rows.filter(pl.col(ACTION).is_not_null())


def _count(
    seen: Decisions,
    policies: Sequence[TargetActions],
    sides: Sequence[Side],
    gamma: float,
    usual_reward: float,
    steps: int,
) -> Totals:
    nuisances = [side.nuisances(seen, policy) for side, policy in zip(sides, policies, strict=True)]
    with np.errstate(all="ignore"):  # a product of ratios may overflow; its figures become None
        return add_up(seen, nuisances, gamma, usual_reward, steps)


def _count_rows(
    rows: pl.DataFrame, reader: Reader, subjects: Sequence[Subject], count: "partial[Totals]"
) -> Totals:
    seen = reader.decisions(rows)
    return count(seen, [reader.actions(seen, subject) for subject in subjects])


def _add(sums: Totals, more: Totals) -> Totals:
    total = sums + more
    advance("Judging episodes", total.episodes)
    return total
