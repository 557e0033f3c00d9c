"""Judge policies on a log: fit models on a sample, then sum over every row."""

from collections.abc import Collection, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass
from functools import partial, reduce

import numpy as np
import polars as pl

from nextbest.errors import InputError
from nextbest.evaluation import estimators
from nextbest.evaluation.contrast import Contrast, contrast
from nextbest.evaluation.decisions import FOLDS, Decisions, Describer, Floats
from nextbest.evaluation.estimators import Guesses
from nextbest.evaluation.lens import Lens, Plan, Subject
from nextbest.evaluation.lenses import LENSES
from nextbest.evaluation.models import MOST_OPTIONS, Values, Weights, fit_models, memory, outlook
from nextbest.evaluation.result import Evaluation
from nextbest.evaluation.tally import Tally, tally
from nextbest.evaluation.verdict import conclude, facts_of
from nextbest.logs.layout import ACTION
from nextbest.logs.log import Log
from nextbest.parallel import INLINE, stream
from nextbest.policies.policy import Policy
from nextbest.progress import advance

SAMPLE_ROWS, SAMPLE_CELLS = 200_000, 6_000_000  # the models are fitted on no more than this
CHUNK_CELLS = 4_000_000


@dataclass(frozen=True)
class Side:
    """A policy, with the models that judge each fold."""

    subject: Subject
    models: tuple[tuple[Values, Weights], ...]
    memory: float

    def guesses(self, seen: Decisions, plan: Plan) -> Guesses:
        worth, taken, reach = np.empty((3, len(seen)))
        for fold, (values, weights) in enumerate(self.models):
            own = seen.fold == fold
            part, options = seen.where(own), plan.where(own)
            each = values(part, options.row, options.options)
            worth[own] = options.corrected(each)
            taken[own] = values(part, np.arange(len(part)), options.taken)
            reach[own] = weights(part, outlook(options, options.expected(each)))
        reach += self.memory * (estimators.arriving(seen, reach * plan.ratio) - reach)
        tilt = plan.tilt
        if (tilt != 1).any():
            # Signed weights have no model, and a model of the plain ones would keep their bias.
            with np.errstate(all="ignore"):
                reach = estimators.arriving(seen, estimators.products(seen, plan.ratio))
                tilt = estimators.products(seen, tilt)
        return Guesses(plan.ratio, worth, taken, reach, plan.unsupported, tilt)


@dataclass(frozen=True)
class Reader:
    """All that a worker needs to turn rows into sums."""

    lens: Lens
    describer: Describer
    seed: int

    def decisions(self, rows: pl.DataFrame) -> Decisions:
        rows = _acted(rows)
        marks = self.lens.marks(rows) if self.describer.sequential else np.empty(0, np.float32)
        return self.describer(rows, self.lens.context(rows), marks, self.seed)

    def plan(self, seen: Decisions, subject: Subject) -> Plan:
        return self.lens.plan(seen, subject).thinned(MOST_OPTIONS, seen.dice)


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
        log = LENSES[log.actions.kind].affordable(log)
        self.log, self.gamma, self.executor = log, gamma, executor
        kinds = {n: k for n, k in (log.features | log.confounders).items() if n not in hidden}
        self.kinds, sequential = kinds, log.size.longest > 1
        self._plans: list[tuple[Subject, Plan]] = []
        sample = log.sample(min(rows, SAMPLE_CELLS // (len(kinds) + 10 + 20 * sequential)), seed)
        self.whole, sample = len(sample) == log.size.rows, _acted(sample)
        if sample.is_empty():
            raise InputError(f"{log.table.name} holds no decision to judge. Check --action.")
        self.lens = LENSES[log.actions.kind](log, sample)
        self.reader = Reader(self.lens, Describer(sample, kinds, sequential), seed)
        self.sample = self.reader.decisions(sample)
        self.lens.fit(self.sample, executor)
        self.memory = 1.0
        if sequential:
            columns = self.reader.describer.encoder.plain + self.lens.context(sample[:1]).shape[1]
            self.memory = memory(self.sample, self.lens.marks(sample), columns)

    def evaluate(self, subject: Subject, against: Subject | None = None) -> Evaluation:
        subjects = [subject] if against is None else [subject, against]
        plans = [self.plan(each) for each in subjects]
        sides = [self._fit(each, plan) for each, plan in zip(subjects, plans, strict=True)]
        count = partial(
            _count,
            sides=sides,
            gamma=self.gamma,
            usual_reward=float(self.sample.reward.mean()),
            steps=self.log.size.longest,
        )
        if self.whole:
            sums = count(self.sample, plans)
        else:
            chunks = self.log.chunks(CHUNK_CELLS // (self.sample.state.shape[1] + 30))
            task = partial(_count_rows, reader=self.reader, subjects=subjects, count=count)
            sums = reduce(_add, stream(self.executor, task, chunks))
        with np.errstate(all="ignore"):
            return conclude(sums, facts_of(self.log, self.lens, self.sample, self.gamma))

    def lifts(self, subject: Subject) -> dict[str, Floats]:
        """By estimator, the lift over the log in each episode of the sample."""
        plan = self.plan(subject)
        guesses = self._fit(subject, plan).guesses(self.sample, plan)
        logged = estimators.logged_term(self.sample, self.gamma, 0).values
        with np.errstate(all="ignore"):
            terms = estimators.terms(self.sample, guesses, self.gamma)
        return {name: term.values - logged for name, term in terms.items()}

    def contrast(self, subject: Subject, against: Subject | None = None) -> Contrast:
        """Where the subject departs from the log or the other run, in the sample."""
        other = None if against is None else self.plan(against)
        return contrast(self.sample.rows, self.kinds, self.lens.bars, self.plan(subject), other)

    def plan(self, subject: Subject) -> Plan:
        """What the subject would do in the sample. The last two plans are kept."""
        self._plans = self._plans[-2:]
        for known, plan in self._plans:
            if known == subject:
                return plan
        kind = self.log.actions.kind
        if isinstance(subject, Policy) and subject.manifest.actions.kind != kind:
            raise InputError(
                f"{self.log.table.name} was read with {kind} as its actions, but the run has "
                f"{subject.manifest.actions.kind}. Read the log with the run's columns."
            )
        self.lens.check(self.log, subject)
        self._plans.append((subject, self.reader.plan(self.sample, subject)))
        return self._plans[-1][1]

    def _fit(self, subject: Subject, plan: Plan) -> Side:
        advance("Modelling the policy's values")
        others = (self.sample.others(fold) for fold in range(FOLDS))
        tasks = ((self.sample.where(kept), plan.where(kept)) for kept in others)
        fit = partial(fit_models, gamma=self.gamma, categorical=self.lens.categorical)
        return Side(subject, tuple(stream(self.executor, fit, tasks)), self.memory)


def _acted(rows: pl.DataFrame) -> pl.DataFrame:
    return rows.filter(pl.col(ACTION).is_not_null())


def _count(
    seen: Decisions,
    plans: Sequence[Plan],
    sides: Sequence[Side],
    gamma: float,
    usual_reward: float,
    steps: int,
) -> Tally:
    guesses = [side.guesses(seen, plan) for side, plan in zip(sides, plans, strict=True)]
    with np.errstate(all="ignore"):  # a product of ratios may overflow; its figures become None
        return tally(seen, guesses, gamma, usual_reward, steps)


def _count_rows(
    rows: pl.DataFrame, reader: Reader, subjects: Sequence[Subject], count: "partial[Tally]"
) -> Tally:
    seen = reader.decisions(rows)
    return count(seen, [reader.plan(seen, subject) for subject in subjects])


def _add(sums: Tally, more: Tally) -> Tally:
    total = sums + more
    advance("Judging episodes", total.episodes)
    return total
