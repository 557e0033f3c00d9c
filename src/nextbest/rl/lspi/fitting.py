"""From settings and encoded samples to a policy: choose a basis, iterate, and export."""

import math
from abc import ABC
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np
from pydantic import Field

from nextbest.arrays import Floats, Indices
from nextbest.data.actions.choices import Choices
from nextbest.data.privacy import rounded
from nextbest.learners.learner import Fitted, Learner
from nextbest.learners.problem import UNTRIED, Problem
from nextbest.policy.features.blocks import Numbers
from nextbest.policy.features.encoder import Encoder
from nextbest.policy.features.graph import ROWS, Graph, Outputs
from nextbest.policy.features.labels import Labels
from nextbest.rl.lspi.basis import Basis, Joined, Lookup
from nextbest.rl.lspi.batch import Model, as_ridge, as_weights, iterate, split
from nextbest.rl.lspi.columns import BasisKind, Cells, StateColumns
from nextbest.rl.lspi.numbers import Products, Radial, Ramp, Tiles
from nextbest.rl.lspi.rmax import RMax, Tracker, visits_of
from nextbest.rl.lspi.samples import Samples, Workers
from nextbest.rl.lspi.system import Chunk, Solver
from nextbest.rl.lspi.terms import select


class LSPISettings(Learner, ABC):
    """Settings of least-squares policy iteration.

    Attributes:
        basis: "auto", "one-hot", "polynomial", "radial" or "tiles".
        degree: That of a polynomial.
        resolution: Centres or tiles along each number; by default it suits the columns.
        tilings: How many shifted grids of tiles there are.
        damping: What is added to the system's diagonal. Raise it if the system is singular.
        iterations: The most that are made; by default it suits the basis.
        solver: "auto", "dense", "direct" or "iterative".
        workers: Threads that build the system; by default, one for each core.
        rmax: The highest reward. On a log, giving it turns on the optimism of R-max.
        visits: After how many R-max knows a state and action; 10 at first by default.
        explore: How a live run explores: "rmax" or "epsilon".
    """

    name: str = "lspi"
    basis: BasisKind = "auto"
    degree: int = Field(2, ge=0, le=20)
    resolution: int | None = Field(None, ge=1)
    tilings: int = Field(8, ge=1)
    damping: float | None = Field(None, ge=0)
    iterations: int | None = Field(None, ge=1)
    solver: Solver = "auto"
    workers: int | None = Field(None, ge=1, le=1024)
    rmax: float | None = None
    visits: int | None = Field(None, ge=1)
    explore: Literal["rmax", "epsilon"] = "rmax"


MOST_FEATURES, MOST_ACTIONS = 100, 20
TINY = 1e-6  # float32 holds a standardised number no closer than this


def by_column(
    basis: Joined, weights: Floats, encoder: Encoder, actions: Sequence[Any]
) -> dict[str, dict[str, float]]:
    """The features with the largest weights, in the basis's order. A NaN weight is left out."""
    shown, words = weights[:MOST_ACTIONS], _Words(encoder)
    sizes = np.nan_to_num(np.abs(shown), nan=-1).max(axis=0)
    shown = np.where(np.abs(shown) < 1e-7 * sizes.max(), 0, shown)  # rounding, and damping
    largest = np.sort(np.argsort(-sizes, kind="stable")[:MOST_FEATURES])
    starts = np.cumsum([0, *(part.size for part, _ in basis.parts)])
    table: dict[str, dict[str, float]] = {}
    for feature in largest[sizes[largest] >= 0].tolist():
        owner = np.searchsorted(starts, feature, side="right") - 1
        part, slots = basis.parts[owner]
        name = words.feature(part, slots, feature - starts[owner])
        pairs = zip(actions, shown[:, feature].tolist(), strict=False)
        row = {str(action): float(f"{w:.6g}") for action, w in pairs if not math.isnan(w)}
        table[f"{name} ({feature})" if name in table else name] = row
    return table


class _Words:
    def __init__(self, encoder: Encoder) -> None:
        self.slots, blocks = encoder.slots, encoder.blocks
        self.scalings = {s.column: s for b in blocks if isinstance(b, Numbers) for s in b.scalings}
        self.labels = {
            each.column: each.names
            for block in blocks
            if isinstance(block, Labels)
            for each in block.vocabularies
        }

    def feature(self, basis: Basis, slots: Sequence[int], index: int) -> str:
        if isinstance(basis, Products):
            ramps = [basis.ramps[at] for at in basis.terms[index]]
            return " * ".join(self.ramp(slots[r.column], r) for r in ramps) or "constant"
        if isinstance(basis, Radial):
            return f"near {self.state(slots, basis.centres[index - 1])}" if index else "constant"
        if isinstance(basis, Tiles):
            return f"tile at {self.state(slots, basis.centre(index))}"
        assert isinstance(basis, Lookup)
        return (self.state(slots, basis.states[index - 1]) or "constant") if index else "other"

    def ramp(self, at: int, ramp: Ramp) -> str:
        name = self.slots[at].name
        if ramp.bends:
            side = "above" if ramp.centre == ramp.low else "below"
            return f"{name} {side} {self.number(at, ramp.centre)}"
        return name

    def state(self, slots: Sequence[int], values: Floats) -> str:
        phrases = (self.phrase(at, value) for at, value in zip(slots, values, strict=True))
        return ", ".join(filter(None, phrases))

    def phrase(self, at: int, value: float) -> str:
        slot = self.slots[at]
        if slot.ids:
            return f"{slot.name} = {('other', *self.labels[slot.column])[int(value)] or 'missing'}"
        if slot.name in self.scalings:
            return f"{slot.name} = {self.number(at, value)}" * bool(self.scalings[slot.name].factor)
        return "" if value == 0 else slot.name if value == 1 else f"{slot.name} = {value:.3g}"

    def number(self, at: int, value: float) -> str:
        """In the column's own units."""
        if (scaling := self.scalings.get(self.slots[at].name)) and scaling.factor:
            z = math.sinh(value / scaling.stretch + scaling.shift) if scaling.skewed else value
            digits = -math.ceil(math.log10(TINY * (1 + abs(z)) / scaling.factor))
            value = round(scaling.centre + z / scaling.factor, digits) + 0.0
            value = float(rounded(value, max(1, abs(z)) / scaling.factor))
        return f"{value:.0f}" if 1e4 <= abs(value) < 1e15 else f"{value:.4g}"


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
