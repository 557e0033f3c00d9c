"""The learner `lspi`, on a log and in an environment.

Live, it keeps every step, plans on them often, and explores by R-max or at random.
"""

import json
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nextbest.arrays import Flags, Floats
from nextbest.errors import InputError
from nextbest.learners.dataset import Dataset
from nextbest.learners.examples import has_long_episodes
from nextbest.learners.learner import Fitted, Task
from nextbest.learners.problem import Problem, Transitions
from nextbest.parallel import INLINE
from nextbest.policy.run_folder import Arrays
from nextbest.progress import listening
from nextbest.rl.agent import Agent, LiveLearner, Step
from nextbest.rl.lspi.basis import Basis
from nextbest.rl.lspi.batch import fit
from nextbest.rl.lspi.columns import BasisKind, Cells, StateColumns
from nextbest.rl.lspi.fitting import VISITS, LSPISettings, Source, fitted, named_plan
from nextbest.rl.lspi.rmax import RMax, check_rewards, visits_of
from nextbest.rl.lspi.samples import Samples, worker_pool
from nextbest.rl.lspi.system import TIE

KEPT_STEPS = 100_000  # shared out evenly among cells and actions, so that none crowds out the rest
MOST_RADIAL = 4  # numbers; more get a polynomial
PATIENCE = 1000  # steps without news, at least, before R-max asks for twice the visits


@dataclass
class Standing:
    """Where a run stands. Each `_at` is a step."""

    visits: int  # after which a state and action are known
    steps: int = 0
    kept: int = 0
    news_at: int = 0  # when a state and action last became known
    surveyed: int = 0  # how many steps were kept at the last survey
    surveyed_at: int = 0
    planned: int = 0  # and at the last plan; 0 if that plan no longer holds
    planned_at: int = 0


class Explorer:
    """Plans grow rarer as the run grows longer, so that planning takes a steady share of it."""

    def __init__(self, settings: LSPISettings, problem: Problem, seed: int) -> None:
        self._settings, self._problem = settings, problem
        self._optimistic = settings.explore == "rmax"
        if self._optimistic and problem.gamma == 1:
            raise InputError(
                "--gamma is 1, but R-max values the unknown at rmax / (1 - gamma). Use a gamma "
                'below 1, such as 0.99, or set explore = "epsilon" under [learner].'
            )
        state = np.dtype((np.float32, (problem.encoder.width,)))
        mask = np.dtype((bool, (problem.action_count,)))
        fields: dict[str, Any] = {"state": state, "action": "i4", "reward": "f8", "discount": "f8"}
        fields |= {"next_state": state, "available": mask, "next_available": mask}
        self._store = np.zeros(64, list(fields.items()))
        self._random = np.random.default_rng(seed)
        self._standing = Standing(settings.visits or VISITS)

    def act(self, state: NDArray[np.float32], available: Flags | None, noise: float) -> int:
        """R-max ignores `noise`. Ties are broken at random."""
        assert available is not None
        best = available
        if self._standing.steps and (self._optimistic or self._random.random() >= noise):
            self._plan_if_due()
            cell = self._cells.cells(state[None])[0]
            best = available & (self._counts[cell] < self._standing.visits) & self._optimistic
            if not best.any():
                exact = self._basis is self._cells
                values = (
                    self._weights[:, cell] if exact else self._basis(state[None]) @ self._weights.T
                )
                values = np.where(available, values.ravel(), -np.inf)
                best = values >= values.max() - TIE * abs(values.max())
        options = np.flatnonzero(best)
        return int(options[self._random.integers(len(options))])

    def observe(self, step: Step) -> None:
        standing, rmax = self._standing, self._settings.rmax
        if standing.kept == len(self._store):
            self._store = np.concatenate([self._store, np.zeros_like(self._store)])
        discount = 0.0 if step.terminal else self._problem.gamma
        done = step.state, step.action, step.reward, discount, step.next_state
        self._store[standing.kept] = *done, step.available, step.next_available
        if self._optimistic and rmax is not None and step.reward > rmax:
            check_rewards(self._samples(standing.kept + 1), RMax(rmax, self._problem.gamma))
        standing.steps += 1
        if standing.steps >= 2 * standing.surveyed_at:
            standing.kept += 1
            standing.surveyed, standing.surveyed_at = standing.kept, standing.steps
            standing.planned = 0
            self._survey()
            return
        pair = self._cells.cells(step.state[None])[0], step.action
        if self._counts[pair] < max(standing.visits, KEPT_STEPS // self._counts.size):
            standing.kept += 1
            self._counts[pair] += 1
            if self._counts[pair] == standing.visits:
                standing.news_at = standing.steps

    def _samples(self, count: int | None = None) -> Samples:
        kept: Any = self._store[: count or self._standing.kept]
        return Samples(**{name: kept[name] for name in kept.dtype.names})

    def _survey(self) -> None:
        """Lay the basis and the cells over the states seen, whenever the run has doubled."""
        columns = StateColumns(
            self._store["state"][: self._standing.surveyed], self._problem.encoder
        )
        self._cells = Cells(columns)
        self._kind: BasisKind = self._settings.basis
        if self._kind == "auto":
            smooth: BasisKind = "radial" if len(columns.numbers) <= MOST_RADIAL else "polynomial"
            self._kind = "one-hot" if self._cells.exact else smooth
        self._plan = named_plan(self._settings, columns, self._kind)
        # Unlike the plan's own one-hot basis, the cells have room for states not yet seen.
        self._basis: Basis = self._cells if self._kind == "one-hot" else self._plan.basis
        self._counts = visits_of(self._samples(), self._cells, self._problem.action_count)
        self._weights = np.zeros((self._problem.action_count, self._basis.size))

    def _plan_if_due(self) -> None:
        standing, rising = self._standing, self._optimistic and self._settings.visits is None
        quiet = standing.steps - standing.news_at > max(PATIENCE, standing.news_at)
        if rising and quiet and standing.kept < KEPT_STEPS:
            standing.visits *= 2
            standing.news_at, standing.planned = standing.steps, 0
        urgent = self._optimistic and standing.news_at > standing.planned_at
        due = standing.steps - standing.planned_at >= 5 + standing.steps // (50 if urgent else 10)
        if not standing.planned or (due and standing.kept > standing.planned):
            self._weights = self._planned()
            standing.planned, standing.planned_at = standing.kept, standing.steps

    def _planned(self) -> Floats:
        settings, samples, rmax = self._settings, self._samples(), None
        if self._optimistic:
            highest = max(samples.reward.max(), 1) if settings.rmax is None else settings.rmax
            rmax = RMax(highest, self._problem.gamma, self._standing.visits, self._cells)
        with listening(_ignore):
            return fit(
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

    def export(self) -> Fitted:
        """The best policy for what is known, without the optimism that served to explore."""
        plain = self._settings.model_copy(update={"basis": self._kind, "rmax": None})
        problem = replace(self._problem, offset=0.0)
        with worker_pool(None, plain.workers) as pool, listening(_ignore):
            result = fitted(plain, problem, Source(self._samples()), pool)
        return replace(result, learner=self._settings)

    def figures(self) -> dict[str, float]:
        known = int(np.count_nonzero(self._counts >= self._standing.visits))
        return {
            "kept_steps": self._standing.kept,
            "known_pairs": known,
            "visits": self._standing.visits,
        }

    def snapshot(self) -> Arrays:
        note = {"tally": asdict(self._standing), "random": self._random.bit_generator.state}
        return {
            "note": np.array(json.dumps(note)),
            "steps": self._store[: self._standing.kept],
            "weights": self._weights if self._standing.steps else np.zeros(0),
        }

    def restore(self, arrays: Arrays) -> None:
        note = json.loads(arrays["note"].item())
        self._standing, self._random.bit_generator.state = Standing(**note["tally"]), note["random"]
        self._store = np.concatenate([arrays["steps"], self._store])
        if self._standing.steps:
            self._survey()
            self._weights = arrays["weights"]


def _ignore(*progress: object) -> None:
    """The live loop shows its own progress."""


UNSETTLED = "LSPI did not settle, so the policy takes one step of improvement on the old rule."


class LSPI(LSPISettings, LiveLearner):
    """Least-squares policy iteration (Lagoudakis and Parr, 2003)."""

    def likely_stage_learner(self, data: Dataset) -> None:
        """One fit already uses every core."""

    def fit(self, task: Task) -> Fitted:
        """The seed is not used: the same log always gives the same weights."""
        data = task.data
        if self.rmax is not None:  # what was never tried is then the best, and rewards stay put
            data = replace(data, problem=replace(data.problem, tried=None, offset=0.0))
        sample = _centred(data.transitions(), data.problem)

        def blocks() -> Iterator[Samples]:
            return (_centred(block.take(), data.problem) for block in data.blocks())

        source = Source(sample, blocks if len(sample) < data.log.size.transitions else None)
        with worker_pool(None if data.executor is INLINE else data.executor, self.workers) as pool:
            found = fitted(self, data.problem, source, pool)
            as_asked = self.iterations or self.rmax is not None or found.details["basis"] != "terms"
            if as_asked or found.details["status"] == "converged" or not has_long_episodes(data):
                return found
            # Errors in the values of actions that the log seldom took feed on themselves. The old
            # rule's own values need none of those, and acting on them still improves on it.
            found = fitted(self, data.problem, Source(_as_logged(data)), pool)
            return replace(found, stopped=UNSETTLED)

    def agent(self, problem: Problem, seed: int) -> Agent:
        return Explorer(self, problem, seed)


def _as_logged(data: Dataset) -> Samples:
    """With only the logged action open in each next state, so that LSTDQ values the old rule."""
    block = data.sample()
    batch, taken = block.take(), block.states["available"].copy()
    taken[block.here] = batch.action[:, None] == np.arange(data.problem.action_count)
    return _centred(batch._replace(next_available=taken[block.there]), data.problem)


def _centred(batch: Transitions, problem: Problem) -> Samples:
    """Damping then draws values towards the usual value, and not towards 0."""
    return Samples(
        batch.state,
        batch.action,
        batch.reward - (1 - batch.discount) * problem.offset,
        batch.discount,
        batch.next_state,
        weight=batch.weight,
        available=batch.available,
        next_available=batch.next_available,
    )
