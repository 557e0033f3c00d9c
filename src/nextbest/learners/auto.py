"""The learner `auto`: the shape of a log names a favourite, which usually runs alone.

An estimate of lift is too noisy to pick between two good learners. So there is a race only where
a challenger can see something that the favourite cannot, or where the user lists `candidates`.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import polars as pl
from numpy.linalg import LinAlgError
from pydantic import Field

from nextbest.data.actions.amounts import Amounts
from nextbest.data.actions.choices import Choices
from nextbest.data.layout import LEARNED, REWARD
from nextbest.errors import InputError, TrainingError
from nextbest.learners.dataset import Dataset
from nextbest.learners.examples import (
    FEWEST_TO_HOLD,
    MOST_STATES,
    Examples,
    distinct,
    has_long_chains,
    has_long_episodes,
    repeated_share,
)
from nextbest.learners.learner import Fitted, Learner, Task, fit
from nextbest.learners.race import FEWEST_EPISODES, Entries, RaceOutcome, failure, race
from nextbest.learners.registry import LEARNERS, build_learner, check_fits
from nextbest.models.effects import MOST_TREE_OUTPUTS
from nextbest.models.linear import SCREENED_ROWS
from nextbest.models.outcome import MOST_CODES, Sample, fit_linear
from nextbest.progress import note
from nextbest.significance import FEWEST_EFFECTIVE
from nextbest.spec import section

# The visits to a typical row's state and action from which `table` is the favourite. With one step
# it takes more, since `blend` then gains by pooling like states.
WELL_COUNTED, WELL_COUNTED_ONCE = 15, 400
MOST_BLENDED_STEPS = 40  # of an episode; the rounds of `blend` look no further ahead
STRONG = 1.1  # the held-out error of one line for all labels, over that of a line for each
NETWORK_ROWS = 20_000  # on smaller logs a network costs most of the time, and seldom wins
NETWORK_UPDATES = 10_000  # fixed, so that a race takes a time that is known
RACED_AMOUNTS = 5_000  # rows; with fewer, no estimate could tell td3 from blend
RACE_UPDATES = 1_500  # enough to show a network that is clearly the better one
SAMPLE_ROWS = 100_000  # in which repeated states are counted
BLENDS = "it mixes lines and trees, each by how well it predicts unseen rows"


class Candidates(NamedTuple):
    entries: Entries  # the favourite comes first
    reason: str  # for the favourite, as a clause that follows "because"
    in_race: Mapping[str, Any] = {}  # settings that shorten the challengers, for the race alone

    @classmethod
    def alone(cls, name: str, reason: str) -> "Candidates":
        return cls({name: {"name": name}}, reason)


class Auto(Learner):
    """Picks a learner by the shape of the log.

    Attributes:
        time_budget: Seconds for the race between candidates.
        candidates: Learners to race, favourite first, as in `["blend", {name = "dqn"}]`.
    """

    name: str = "auto"
    records_start = True  # as the winner's
    allows_for_confounding = True  # as each candidate does
    time_budget: float = Field(300, ge=0)
    candidates: tuple[str | dict[str, Any], ...] = ()

    def fit(self, task: Task) -> Fitted:
        data, (entries, reason, in_race) = task.data, self._candidates(task.data)
        for name, entry in entries.items() if task.ranks_rows else ():
            # The tree of `rules` must keep them by itself, which is no matter of a price.
            if not LEARNERS[entry["name"]].priced or entry["name"] == "rules":
                raise InputError(
                    f"[learner] The candidate {name} cannot keep limits in a race. Leave it out."
                )
        favourite = next(iter(entries))
        if futile := _why_futile(data):
            if isinstance(data.log.actions, Choices) and not self.candidates:
                favourite, reason = "clone", "nothing could do better"
                entries = {favourite: {"name": favourite}}
            outcome = RaceOutcome(favourite, futile)
        elif favourite == "trees" and self._is_scant(task):
            favourite, reason = "single", "so few can seldom tell a pattern from luck"
            entries = {favourite: {"name": favourite}}
            outcome = RaceOutcome(favourite, f"There are only {data.log.size.transitions} rows.")
        elif len(entries) == 1:
            outcome = RaceOutcome(favourite)
        elif data.log.size.episodes < FEWEST_EPISODES:
            outcome = RaceOutcome(favourite, "There are too few episodes to compare candidates on.")
        else:
            raced = {n: e if n == favourite else {**e, **in_race} for n, e in entries.items()}
            outcome = race(task, raced, self.time_budget)

        said = outcome.said
        if outcome.winner == favourite:
            said = f"{said} The learner is {favourite}, because {reason}.".lstrip()
        taken, fitted, faults = _fit_first([outcome.winner, *entries], entries, task)
        if faults:
            failed = "; ".join(f"{name} {fault}" for name, fault in faults.items())
            said += f" But on all the episodes, {failed}. So {taken} was taken."
        if standings := outcome.standings(taken, faults):
            note(_as_table(standings))
        note(said)
        # A narrow win may owe something to the episodes that will judge the stages.
        for_stages = taken if faults or outcome.outright else favourite
        own = fitted.stage_learner if for_stages == taken else None
        return replace(
            fitted,
            details=fitted.details | {"race": standings, "rule": said},
            stage_learner=own or build_learner(entries[for_stages]),
        )

    def likely_stage_learner(self, data: Dataset) -> Learner | None:
        entries = self._candidates(data).entries.values()
        each = [build_learner(entry).likely_stage_learner(data) for entry in entries]
        return None if None in each else each[0]

    def _is_scant(self, task: Task) -> bool:
        is_free = not (self.candidates or task.ranks_rows)
        return is_free and task.data.log.size.transitions < FEWEST_EFFECTIVE

    def _candidates(self, data: Dataset) -> Candidates:
        if not self.candidates:
            return FAVOURITES[data.log.actions.kind](data)
        entries: dict[str, dict[str, Any]] = {}
        for number, given in enumerate(self.candidates, start=1):
            entry = dict(section(given) or {})
            if isinstance(learner := parse_learner(entry), Auto):
                raise InputError("[learner] Each of the candidates needs a name other than auto.")
            check_fits(name := learner.name, data.log.actions)
            entries[f"{name} ({number})" if name in entries else name] = entry
        return Candidates(entries, "it is the first of the candidates")


def parse_learner(settings: Mapping[str, Any]) -> Learner:
    """The learner that a [learner] section names, which is `auto` by default."""
    if settings.get("name", "auto") == "auto":
        return Auto.parse(settings, "learner")
    return build_learner(settings)


def for_choices(data: Dataset) -> Candidates:
    size, problem, visits = data.log.size, data.problem, _typical_visits(data)
    tiny = size.transitions < FEWEST_TO_HOLD
    enough = WELL_COUNTED_ONCE if problem.one_step else WELL_COUNTED
    # Along a long chain of decisions, a small error in each value adds up, and counts make none.
    chained = has_long_chains(data) and not problem.one_step
    ends_soon = size.longest <= MOST_BLENDED_STEPS and 2 * size.terminal >= size.episodes
    long = has_long_episodes(data)
    if visits and (visits >= enough or tiny or chained):
        reason = "the states repeat, and counting assumes least about them"
        candidates = Candidates.alone("table", reason)
    elif tiny or (long and not ends_soon) or not _suits_blend(data):
        reason = "it makes the most of few rows, and avoids actions that like rows rarely saw"
        candidates = Candidates.alone("trees", reason)
    else:
        candidates = Candidates.alone("blend", BLENDS)
    entries, encoder = candidates.entries, problem.encoder
    if "blend" in entries and not problem.one_step and encoder.dense < encoder.plain:
        entries["trees"] = {"name": "trees"}  # the targets of blend omit columns of many labels
    if "blend" not in entries and not (problem.one_step or long):
        # It learns from whole returns, so it holds even where a row omits some of what matters.
        entries["trees, one round"] = {"name": "trees", "rounds": 1}
    if encoder.plain < encoder.width and size.transitions >= NETWORK_ROWS:
        entries["dqn"] = {"name": "dqn", "updates": NETWORK_UPDATES}  # only it reads long lists
    return candidates


def for_amounts(data: Dataset) -> Candidates:
    problem, rows = data.problem, data.log.size.transitions
    if problem.one_step and problem.action_count == 1:
        # Only td3 sees a cliff that moves with the row: 0.98 against 0.87 on `prices/steep`.
        names = ("blend", "td3") if rows >= RACED_AMOUNTS else ("blend",)
        return Candidates({n: {"name": n} for n in names}, BLENDS, {"updates": RACE_UPDATES})
    entries: Entries = {"td3": {"name": "td3"}}
    if not problem.one_step and not has_long_episodes(data):
        entries["td3, near the log"] = {"name": "td3", "cloning": 2.0}
    return Candidates(entries, "it finds the best amount among those that like rows were given")


FAVOURITES: dict[str, Callable[[Dataset], Candidates]] = {
    "choices": for_choices,
    "amounts": for_amounts,
    "items": lambda _: Candidates.alone("dqn", "it is the default for such actions"),
    "slates": lambda _: Candidates.alone("slate-q", "it is the default for such actions"),
}


def _suits_blend(data: Dataset) -> bool:
    """Many labels do only if their effects are strong. Faint ones need pooling, as `trees` does."""
    problem = data.problem
    if problem.action_count <= MOST_TREE_OUTPUTS:
        return problem.action_count > 1
    if not problem.one_step or problem.action_count > MOST_CODES:
        return False
    examples = Examples.of(data, SCREENED_ROWS, 0)
    own, target, held = examples.sample, examples.returns, examples.sample.fold == 0

    def error(sample: Sample) -> float:
        model = fit_linear(sample.where(~held), target[~held])
        return float(np.mean((target - model(sample.state, sample.taken))[held] ** 2))

    return error(Sample(own.state, own.categorical, own.weight, own.fold)) > STRONG * error(own)


def _typical_visits(data: Dataset) -> float:
    """The visits to a typical row's state and action, or 0 if a table could not hold the log."""
    block = data.sample(min(SAMPLE_ROWS, data.block_rows))
    _, state, sizes = distinct(block.states["state"][:, : data.problem.encoder.plain])
    if block.size < FEWEST_TO_HOLD:
        return float(repeated_share(sizes) >= 0.5)
    pairs = state[block.here] * data.problem.action_count + block.steps["action"]
    _, pair, visits = np.unique(pairs, return_inverse=True, return_counts=True)
    typical = float(np.median(visits[pair])) * data.log.size.transitions / block.size
    fits = np.sort(sizes)[-MOST_STATES:].sum() >= 0.99 * sizes.sum()
    return typical if fits and repeated_share(sizes) > 0.9 and typical >= 3 else 0


def _why_futile(data: Dataset) -> str:
    """Why no policy could beat the old rule, if none could. Episodes' lengths might also count."""
    actions = data.log.actions
    if isinstance(actions, Amounts) and actions.low == actions.high:
        return "The log has only one amount."
    if isinstance(actions, Choices) and actions.count == 1:
        return "The log has only one action."
    low, high = data.log.parts.extremes(pl.col(REWARD).filter(LEARNED))
    fixed = low == 0 or data.problem.one_step or not data.log.size.terminal
    return f"The reward is always {low:g}." if low == high and fixed else ""


def _fit_first(
    names: list[str], entries: Entries, task: Task
) -> tuple[str, Fitted, dict[str, str]]:
    """The first of these that can be fitted on all episodes, its fit, and how the others failed."""
    errors: dict[str, Exception] = {}
    for name in dict.fromkeys(names):
        # Each has a checkpoint of its own, since their shapes differ.
        workspace = task.workspace.named(f"model-{len(errors)}") if errors else task.workspace
        try:
            fitted = fit(build_learner(entries[name]), replace(task, workspace=workspace))
        except (TrainingError, ArithmeticError, RuntimeError, LinAlgError) as error:
            errors[name] = error
        else:
            return name, fitted, {each: failure(error) for each, error in errors.items()}
    raise errors[names[0]]


def _as_table(standings: list[dict[str, Any]]) -> str:
    def lift(entry: dict[str, Any]) -> str:
        if entry["low"] is None:
            return ""
        return f"{entry['lift']:+.3g} ({entry['low']:+.3g} to {entry['high']:+.3g})"

    rows = [("candidate", "lift on an inner split", "seconds", "")]
    rows += [(e["name"], lift(e), f"{e['seconds']:.1f}", e["outcome"]) for e in standings]
    names, lifts = (max(len(row[at]) for row in rows) for at in (0, 1))
    return "\n".join(f"{a:{names}}  {b:{lifts}}  {c:>7}  {d}".rstrip() for a, b, c, d in rows)
