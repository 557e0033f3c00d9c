"""LSPI in an environment: keep the steps, plan on them often, and explore by R-max or at random."""

import json
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from nextbest.errors import InputError
from nextbest.learners.agent import Arrays, Mask, Step
from nextbest.learners.learner import Fitted
from nextbest.learners.lspi.basis import Basis
from nextbest.learners.lspi.batch import fit
from nextbest.learners.lspi.columns import Cells, Columns, Kind
from nextbest.learners.lspi.fitting import VISITS, Source, fitted, named_plan
from nextbest.learners.lspi.rmax import RMax, check_rewards, visits_of
from nextbest.learners.lspi.samples import Samples
from nextbest.learners.lspi.system import TIE
from nextbest.learners.lspi.workers import hired
from nextbest.learners.problem import Problem
from nextbest.progress import listening

if TYPE_CHECKING:
    from nextbest.learners.lspi.learner import LSPI

KEPT_STEPS = 100_000  # shared out evenly among cells and actions, so that none crowds out the rest
MOST_RADIAL = 4  # numbers; more get a polynomial
PATIENCE = 1000  # steps without news, at least, before R-max asks for twice the visits


class Explorer:
    """Plans grow rarer as the run grows longer, so that planning takes a steady share of it."""

    def __init__(self, settings: "LSPI", problem: Problem, seed: int) -> None:
        self._settings, self._problem = settings, problem
        self._optimistic = settings.explore == "rmax"
        if self._optimistic and problem.gamma == 1:
            raise InputError(
                "--gamma is 1, but R-max values the unknown at rmax / (1 - gamma). Use a gamma "
                'below 1, such as 0.99, or set explore = "epsilon" under [learner].'
            )
        state, mask = (np.float32, problem.encoder.width), (bool, problem.action_count)
        fields = {"state": state, "action": (np.int32,), "reward": (float,), "discount": (float,)}
        fields |= {"next_state": state, "available": mask, "next_available": mask}
        self._store = np.zeros(
            64, [(name, kind, (*size,)) for name, (kind, *size) in fields.items()]
        )
        self._random = np.random.default_rng(seed)
        self._visits = settings.visits or VISITS
        self._steps = self._kept = 0
        self._surveyed_at = self._planned_at = self._news_at = 0  # steps
        self._surveyed = self._planned = 0  # how many steps were kept by then

    def act(self, state: NDArray[np.float32], available: Mask, noise: float) -> int:
        assert available is not None
        best = available
        if self._steps and (self._optimistic or self._random.random() >= noise):
            self._plan_if_due()
            unknown = available & (self._counts[self._cells.cells(state[None])[0]] < self._visits)
            if self._optimistic and unknown.any():
                best = unknown
            else:
                values = np.where(
                    available, (self._basis(state[None]) @ self._weights.T)[0], -np.inf
                )
                best = values >= values.max() - TIE * abs(values.max())
        options = np.flatnonzero(best)
        return int(options[self._random.integers(len(options))])

    def observe(self, step: Step) -> None:
        if self._kept == len(self._store):
            self._store = np.concatenate([self._store, np.zeros_like(self._store)])
        discount = 0.0 if step.terminal else self._problem.gamma
        done = step.state, step.action, step.reward, discount, step.next_state
        self._store[self._kept] = *done, step.available, step.next_available
        self._steps += 1
        if self._optimistic and step.reward > (self._settings.rmax or 0):
            self._check_reward()
        if self._steps >= 2 * self._surveyed_at:
            self._kept += 1
            self._surveyed_at, self._surveyed, self._planned = self._steps, self._kept, 0
            self._survey()
            return
        pair = self._cells.cells(step.state[None])[0], step.action
        if self._counts[pair] < max(self._visits, KEPT_STEPS // self._counts.size):
            self._kept += 1
            self._counts[pair] += 1
            if self._counts[pair] == self._visits:
                self._news_at = self._steps

    def _check_reward(self) -> None:
        if self._settings.rmax is not None:
            newest = self._samples(slice(self._kept, self._kept + 1))
            check_rewards(newest, RMax(self._settings.rmax, self._problem.gamma))

    def _samples(self, rows: slice | None = None) -> Samples:
        kept: Any = self._store[rows or slice(self._kept)]
        return Samples(**{name: kept[name] for name in kept.dtype.names})

    def _survey(self) -> None:
        """Lay the basis and the cells over the states seen, whenever the run has doubled."""
        columns = Columns(self._store["state"][: self._surveyed], self._problem.encoder)
        self._cells = Cells(columns)
        self._kind: Kind = self._settings.basis
        if self._kind == "auto":
            smooth: Kind = "radial" if len(columns.numbers) <= MOST_RADIAL else "polynomial"
            self._kind = "one-hot" if self._cells.exact else smooth
        self._plan = named_plan(self._settings, columns, self._kind)
        # Unlike the plan's own one-hot basis, the cells have room for states not yet seen.
        self._basis: Basis = self._cells if self._kind == "one-hot" else self._plan.basis
        self._counts = visits_of(self._samples(), self._cells, self._problem.action_count)
        self._weights = np.zeros((self._problem.action_count, self._basis.size))

    def _plan_if_due(self) -> None:
        settings, waited = self._settings, self._steps - self._planned_at
        quiet = self._steps - self._news_at > max(PATIENCE, self._news_at)
        if self._optimistic and quiet and settings.visits is None and self._kept < KEPT_STEPS:
            self._visits, self._news_at, self._planned = 2 * self._visits, self._steps, 0
        urgent = self._optimistic and self._news_at > self._planned_at
        due = waited >= 5 + self._steps // (50 if urgent else 10) and self._kept > self._planned
        if self._planned and not due:
            return
        samples, rmax = self._samples(), None
        if self._optimistic:
            highest = (
                max(float(samples.reward.max()), 1) if settings.rmax is None else settings.rmax
            )
            rmax = RMax(highest, self._problem.gamma, self._visits, self._cells)
        with listening(lambda *_: None):  # the live loop shows its own progress
            self._weights = fit(
                samples,
                self._basis,
                self._problem.action_count,
                self._weights,
                iterations=settings.iterations or self._plan.iterations,
                damping=self._plan.damping if settings.damping is None else settings.damping,
                rmax=rmax,
                solver=settings.solver,
                workers=settings.workers,
            ).weights
        self._planned_at, self._planned = self._steps, self._kept

    def export(self) -> Fitted:
        """The best policy for what is known, without the optimism that served to explore."""
        plain = self._settings.model_copy(update={"basis": self._kind, "rmax": None})
        with hired(None, plain.workers) as pool, listening(lambda *_: None):
            problem = replace(self._problem, offset=0.0)
            result = fitted(plain, problem, Source(self._samples()), pool)
        return replace(result, learner=self._settings)

    def figures(self) -> dict[str, float]:
        known = int(np.count_nonzero(self._counts >= self._visits))
        return {"kept_steps": self._kept, "known_pairs": known, "visits": self._visits}

    _COUNTS = "visits", "steps", "surveyed_at", "planned_at", "news_at", "surveyed", "planned"

    def snapshot(self) -> Arrays:
        note = {name: getattr(self, f"_{name}") for name in self._COUNTS}
        return {
            "note": np.array(json.dumps(note | {"random": self._random.bit_generator.state})),
            "steps": self._store[: self._kept],
            "weights": self._weights if self._steps else np.zeros(0),
        }

    def restore(self, arrays: Arrays) -> None:
        note = json.loads(arrays["note"].item())
        self._random.bit_generator.state = note["random"]
        for name in self._COUNTS:
            setattr(self, f"_{name}", note[name])
        self._kept = len(arrays["steps"])
        self._store = np.concatenate([arrays["steps"], self._store])
        if self._steps:
            self._survey()
            self._weights = arrays["weights"]
