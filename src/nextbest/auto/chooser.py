"""The learner `auto`."""

from dataclasses import replace
from typing import Any

import polars as pl
from numpy.linalg import LinAlgError
from pydantic import Field

from nextbest.actions.choices import Choices
from nextbest.auto import rule
from nextbest.auto.field import FIELDS, Entrants
from nextbest.auto.race import JUDGED, OUT_OF_TIME, Race, failure, rows_for
from nextbest.auto.results import Result
from nextbest.errors import InputError, TrainingError
from nextbest.learners.examples import has_long_episodes
from nextbest.learners.registry import LEARNERS, check_fits, parse_learner
from nextbest.progress import note
from nextbest.runs.spec import section
from nextbest.tables.layout import LEARNED, REWARD
from nextbest.training.dataset import Dataset
from nextbest.training.fit import fit
from nextbest.training.learner import Fitted, Learner
from nextbest.training.task import Task

HEAT_ROWS, FINAL_ROWS = 25_000, 120_000  # a heat takes seconds, and a final under a minute
FEWEST_JUDGED = 10  # episodes


class Auto(Learner):
    name: str = "auto"
    records_start = True  # as the winner's
    allows_for_confounding = True  # as each candidate does
    time_budget: float = Field(300, ge=0)  # seconds for the race; the refit comes after
    candidates: tuple[str | dict[str, Any], ...] = ()  # in place of the usual; the favourite first

    def fit(self, task: Task) -> Fitted:
        field = self._field(task.data)
        if task.ranks_rows:
            field = _priced(field, bool(self.candidates))
        favourite = next(iter(field.entries))
        results: list[Result] = []
        if (reward := _only_reward(task.data)) is not None:
            if isinstance(task.data.log.actions, Choices) and not self.candidates:
                field = Entrants({"clone": {"name": "clone"}}, "nothing could do better")
            won = favourite = "clone" if "clone" in field.entries else favourite
            said = f"There was no race, since the reward is always {reward:g}."
        elif len(field.entries) == 1 and not self.candidates:
            won, said = favourite, ""
        elif obstacle := _obstacle(task.data, field):
            won, said = favourite, f"There was no race, since {obstacle}."
        else:
            race = Race(task, field.for_heats, self.time_budget)
            won, said = _run(race, task.data)
            results = race.results
        if won == favourite:
            said = f"{said} The learner is {won}, because {field.reason}.".lstrip()
        if any(result.fault == OUT_OF_TIME for result in results):
            said += " The time budget cut the race short, so another run may choose otherwise."

        taken, fitted, faults = _refit(field, won, task)
        if faults:
            failed = "; ".join(f"{name} {fault}" for name, fault in faults.items())
            said += f" But on all the episodes, {failed}. So {taken} was taken."
        results = [replace(each, fault=faults.get(each.name, each.fault)) for each in results]
        if standings := rule.standings(results, taken):
            note(rule.as_text(standings))
        note(said)
        details = fitted.details | {"race": standings, "rule": said}
        clear = taken == favourite or faults or rule.won_outright(results, taken)
        stage_learner = parse_learner(field.entries[taken if clear else favourite])
        return replace(fitted, details=details, stage_learner=stage_learner)

    def likely_stage_learner(self, data: Dataset) -> Learner | None:
        entries = self._field(data).entries.values()
        each = [parse_learner(entry).likely_stage_learner(data) for entry in entries]
        return None if None in each else each[0]

    def _field(self, data: Dataset) -> Entrants:
        if not self.candidates:
            return FIELDS[data.log.actions.kind](data)
        entries: dict[str, dict[str, Any]] = {}
        for number, given in enumerate(self.candidates, start=1):
            entry = dict(section(given) or {})
            learner = parse_learner(entry)
            if isinstance(learner, Auto):
                raise InputError("[learner] Each of the candidates needs a name other than auto.")
            check_fits(learner.name, data.log.actions)
            name = f"{learner.name} ({number})" if learner.name in entries else learner.name
            entries[name] = entry
        return Entrants(entries, "it is the first of the candidates")


def _priced(field: Entrants, asked: bool) -> Entrants:
    """Without those whose scores cannot say where a limit is best spent."""
    kept = {name: e for name, e in field.entries.items() if LEARNERS[e["name"]].priced}
    for name in (name for name in field.entries if asked and name not in kept):
        raise InputError(f"[learner] The candidate {name} cannot keep limits. Leave it out.")
    return replace(field, entries=kept)


def _only_reward(data: Dataset) -> float | None:
    """The reward, if it never changes, and making episodes longer or shorter is no help either."""
    low, high = data.log.parts.extremes(pl.col(REWARD).filter(LEARNED))
    fixed = low == 0 or data.problem.one_step or not data.log.size.terminal
    return float(low) if low == high and fixed else None


def _obstacle(data: Dataset, field: Entrants) -> str:
    """Why a race would tell nothing, if it would not."""
    if isinstance(data.log.actions, Choices) and data.log.actions.count == 1:
        return "the log has only one action"
    if len(field.entries) == 1:
        return "there is only one candidate"
    if JUDGED * data.log.size.episodes < FEWEST_JUDGED:
        return "there are too few episodes to compare candidates on"
    return ""


def _run(race: Race, data: Dataset) -> tuple[str, str]:
    """The winner, and how it won."""
    favourite, *_ = names = list(race.entries)
    long = has_long_episodes(data)
    margin = rule.LONG_MARGIN if long else rule.MARGIN
    heat = race.heat(1, names, rows_for(data, HEAT_ROWS))
    rows = min(rows_for(data, FINAL_ROWS), race.learned.size.rows)
    if rows >= 2 * heat[0].rows and (finalists := rule.finalists(heat, margin)):
        final = race.heat(2, finalists, rows)
        heat = final if final[0].lifts else heat
    won = rule.winner(heat, margin) or favourite
    if won != favourite:
        beaten = "had no result" if race.results[0].fault else "was clearly behind"
        return won, f"The race went to {won}: the favourite, {favourite}, {beaten}."
    said = f"No candidate clearly beat {won}"
    return won, said + ("; on long episodes, estimates seldom can." if long else ".")


def _refit(field: Entrants, won: str, task: Task) -> tuple[str, Fitted, dict[str, str]]:
    """Fit the winner on all episodes. If that fails, the next in line takes its place."""
    errors: dict[str, Exception] = {}
    for name in dict.fromkeys([won, *field.entries]):
        # Each has a checkpoint of its own, since their shapes differ.
        workspace = task.workspace.named(f"model-{len(errors)}") if errors else task.workspace
        try:
            fitted = fit(parse_learner(field.entries[name]), replace(task, workspace=workspace))
        except (TrainingError, ArithmeticError, RuntimeError, LinAlgError) as error:
            errors[name] = error
        else:
            return name, fitted, {each: failure(error) for each, error in errors.items()}
    raise errors[won]
