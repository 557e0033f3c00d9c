"""From encoded samples to a policy: choose a basis, iterate, and export."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from nextbest.actions.choices import Choices
from nextbest.arrays import Floats, Indices
from nextbest.features.graph import ROWS, Graph, Outputs
from nextbest.learners.lspi.basis import Joined
from nextbest.learners.lspi.batch import Model, as_ridge, as_weights, iterate, split
from nextbest.learners.lspi.columns import BasisKind, Cells, StateColumns
from nextbest.learners.lspi.readout import by_column
from nextbest.learners.lspi.rmax import RMax, Tracker, visits_of
from nextbest.learners.lspi.samples import Samples
from nextbest.learners.lspi.settings import LSPISettings
from nextbest.learners.lspi.system import Chunk
from nextbest.learners.lspi.terms import select
from nextbest.learners.lspi.workers import Workers
from nextbest.logs.privacy import rounded
from nextbest.training.learner import Fitted
from nextbest.training.problem import UNTRIED, Problem

EXACT_DAMPING, USUAL_DAMPING = 1e-9, 0.1
# A reward may travel only one state an iteration, and on an exact basis each is an improvement.
EXACT_ITERATIONS, USUAL_ITERATIONS = 1000, 20
MOST_PASSES = 5  # further iterations over a log that is larger than its sample
ROUND_ITERATIONS = 5  # while terms are chosen; each round goes on from the last
TERM_ROWS = 50_000  # that terms are chosen on
VISITS = 10


@dataclass(frozen=True)
class Source:
    """A sample in memory and, if that is not the whole log, a way to read all of it."""

    sample: Samples
    blocks: Callable[[], Iterable[Samples]] | None = None

    def __iter__(self) -> Iterator[Samples]:
        return iter(self.blocks() if self.blocks else [self.sample])

    def map(self, change: Callable[[Samples], Samples]) -> "Source":
        return Source(change(self.sample), (lambda: map(change, self)) if self.blocks else None)


class BasisPlan(NamedTuple):
    name: str
    basis: Joined
    damping: Floats | float = USUAL_DAMPING
    start: Floats | None = None
    iterations: int = USUAL_ITERATIONS


def fitted(settings: LSPISettings, problem: Problem, source: Source, pool: Workers) -> Fitted:
    actions, columns = problem.action_count, StateColumns(source.sample.state, problem.encoder)
    plan = _plan(settings, problem, columns, source.sample, pool)
    exact, tracker, visits = plan.name == "one-hot", None, None
    if settings.rmax is not None:
        rmax = RMax(settings.rmax, problem.gamma, settings.visits or VISITS)
        tracker = Tracker(rmax, plan.basis if exact else Cells(columns), actions)
        for samples in source:
            tracker.observe(samples)
    elif exact:
        visits = np.sum([visits_of(samples, plan.basis, actions) for samples in source], axis=0)
        source = source.map(lambda samples: _informed(samples, plan.basis, visits))
    if settings.damping is not None:
        plan = plan._replace(damping=settings.damping)
    model = _iterated(settings, plan, source, actions, tracker, pool)
    return _exported(settings, problem, plan, model, visits)


def named_plan(settings: LSPISettings, columns: StateColumns, kind: BasisKind) -> BasisPlan:
    if kind == "one-hot":
        basis = Joined([(columns.lookup(), columns.plain)])
        return BasisPlan(kind, basis, EXACT_DAMPING, iterations=EXACT_ITERATIONS)
    return BasisPlan(
        kind, columns.named(kind, settings.degree, settings.resolution, settings.tilings)
    )


def _plan(
    settings: LSPISettings, problem: Problem, columns: StateColumns, sample: Samples, pool: Workers
) -> BasisPlan:
    if settings.basis != "auto":
        return named_plan(settings, columns, settings.basis)
    if columns.are_labels():
        return named_plan(settings, columns, "one-hot")
    if len(columns.numbers) == len(columns.plain) <= 2 and not problem.one_step:
        return named_plan(settings, columns, "radial")
    some = sample[np.sort(np.random.default_rng(0).permutation(len(sample))[:TERM_ROWS])]

    def fit(basis: Joined, damping: Floats, start: Floats | None) -> Model:
        plan = BasisPlan("terms", basis, damping, start, ROUND_ITERATIONS)
        return _iterated(settings, plan, Source(some), problem.action_count, None, pool)

    return BasisPlan(
        "terms", *select(some, problem.action_count, columns.dense, columns.codes, fit)
    )


def _informed(samples: Samples, basis: Joined, visits: Indices) -> Samples:
    """Targets must not lean on an action that was never tried in the next state."""
    assert samples.next_available is not None
    tried = visits[basis.cells(samples.next_state)] > 0
    return samples._changed(next_available=tried & samples.next_available)


def _iterated(
    settings: LSPISettings,
    plan: BasisPlan,
    source: Source,
    actions: int,
    tracker: Tracker | None,
    pool: Workers,
) -> Model:
    basis, solver = plan.basis, settings.solver
    chunks = split(source.sample, basis, actions, tracker, keep=True)
    start, ridge = as_weights(plan.start, basis, actions), as_ridge(plan.damping, basis, actions)
    model = iterate(
        chunks, pool, basis, start, ridge, settings.iterations or plan.iterations, solver
    )
    if source.blocks is None:
        return model

    def streamed() -> Iterator[Chunk]:
        return (chunk for block in source for chunk in split(block, basis, actions, tracker)())

    passes = settings.iterations or MOST_PASSES
    return iterate(streamed, pool, basis, model.weights, ridge, passes, solver)


def _exported(
    settings: LSPISettings, problem: Problem, plan: BasisPlan, model: Model, visits: Indices | None
) -> Fitted:
    served = model.weights + (problem.offset - problem.base) * plan.basis.one()
    if visits is not None and problem.one_step:  # a single visit's value is one customer's reward
        rewards = rounded(served + problem.base, 10 * problem.scale)
        served = np.where(visits.T == 1, rewards - problem.base, served)
    shown = served.copy()
    if visits is not None:
        # An unknown state gets each action's mean value, and an untried action is a last resort.
        means = (served * visits.T).sum(axis=1) / visits.sum(axis=0).clip(1)
        drop = (np.ptp(served) + UNTRIED * problem.scale) * visits.any(axis=1)
        served = np.where(visits.T, served, means[:, None] - drop)
        shown[visits.T == 0] = np.nan
    if problem.tried is not None:
        shown[~problem.tried] = np.nan

    def to_onnx(graph: Graph, state: str) -> Outputs:
        values = graph.cast(plan.basis.to_onnx(graph, graph.cast(state, float), served), np.float32)
        return {"scores": (problem.untried_last_to_onnx(graph, values), (ROWS, "actions"))}

    assert isinstance(problem.actions, Choices)
    details = {
        "basis": plan.name,
        "features": plan.basis.size,
        "status": model.status,
        "iterations": model.iterations,
        "cycle": model.cycle,
        "curves": {"Largest change in a weight": model.changes},
        "weights": by_column(plan.basis, shown, problem.encoder, problem.actions.labels),
    }
    return Fitted(settings, to_onnx, str(model), details=details)
