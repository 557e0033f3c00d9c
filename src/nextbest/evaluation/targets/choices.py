"""Target policies that choose among labels."""

import numpy as np
import polars as pl

from nextbest.actions.choices import Choices, availability, index_of
from nextbest.arrays import Flags, Floats
from nextbest.errors import InputError, listing, suggestion
from nextbest.evaluation.targets.target import (
    AT_RANDOM,
    BEST_SINGLE,
    NONE_AVAILABLE,
    ChoiceTarget,
    Naming,
    Stating,
    decisions_of,
    describe,
)
from nextbest.logs.log import Log
from nextbest.policies.choices import ChoicePolicy
from nextbest.tables import spellings
from nextbest.tables.labels import KnownLabels
from nextbest.tables.layout import ACTION, AVAILABLE, ROW
from nextbest.tables.spellings import label_of


def _labels(log: Log) -> list[str]:
    assert isinstance(log.actions, Choices)
    return [label_of(label) for label in log.actions.labels]


class ServedChoices(ChoiceTarget):
    def __init__(self, policy: ChoicePolicy, log: Log) -> None:
        self.policy, self.description = policy, describe(policy)
        labels, known = _labels(log), [label_of(label) for label in policy.labels]
        known = list(map(KnownLabels(labels).spelling, known))
        if not set(known) & set(labels):
            raise InputError(
                f'{log.table.name}: "{log.columns.action}" holds {listing(labels, 5)}, '
                f"but the run chooses among {listing(known, 5)}. Check --action."
            )
        indices = {label: index for index, label in enumerate(labels)}
        self._places = np.array([indices.get(label, -1) for label in known])

    def probabilities(self, rows: pl.DataFrame, available: Flags) -> Floats:
        """An action that the log lacks is open wherever a row lists none."""
        places, unlisted = self._places, rows[AVAILABLE].is_null().to_numpy()
        served = self.policy.probabilities(rows, np.column_stack([available, unlisted])[:, places])
        found = np.zeros(available.shape)
        found[:, places[places >= 0]] = served[:, places >= 0]
        return found


class UniformChoices(ChoiceTarget):
    description = AT_RANDOM

    def __init__(self, log: Log) -> None:
        pass

    def probabilities(self, rows: pl.DataFrame, available: Flags) -> Floats:
        return np.asarray(available / available.sum(axis=1, keepdims=True))


class RankedChoices(ChoiceTarget):
    """The available action with the highest score, which is the same for everyone."""

    description = BEST_SINGLE

    def __init__(self, scores: Floats) -> None:
        self._scores = scores

    def probabilities(self, rows: pl.DataFrame, available: Flags) -> Floats:
        best = np.where(available, self._scores, -np.inf).argmax(axis=1)
        return np.asarray(best[:, None] == np.arange(available.shape[1]), np.float64)


class StatedChoices(ChoiceTarget):
    def __init__(self, rule: Stating, log: Log) -> None:
        self._rule, self.description = rule, rule.description
        self._places = rule.places(_labels(log), log)
        for rows in decisions_of(log):
            stated = rule.of(rows, self._places) * availability(rows[AVAILABLE], len(self._places))
            log.table.forbid(rows.filter(stated.sum(axis=1) == 0), pl.lit(True), NONE_AVAILABLE)

    def probabilities(self, rows: pl.DataFrame, available: Flags) -> Floats:
        """The share of an action that is closed goes to the open ones, in proportion."""
        stated = self._rule.of(rows, self._places) * available
        return np.asarray(stated / stated.sum(axis=1, keepdims=True))


class NamedChoices(ChoiceTarget):
    def __init__(self, rule: Naming, log: Log) -> None:
        self.description, self.is_logged = rule.description, rule.column == log.columns.action
        self._index = index_of(spellings.label(rule.cell), _labels(log))
        self._check(rule, log)

    def probabilities(self, rows: pl.DataFrame, available: Flags) -> Floats:
        found = np.zeros(available.shape)
        found[np.arange(len(rows)), rows.select(ROW, pick=self._index)["pick"].to_numpy()] = 1
        return found

    def _check(self, rule: Naming, log: Log) -> None:
        taken = log.parts.select(pl.col(ACTION).drop_nulls().unique()).to_series().unique().sort()
        labels = _labels(log)
        text = KnownLabels(labels).read(spellings.label(rule.cell))
        logged = [labels[index] for index in taken]
        closed = ~pl.col(AVAILABLE).list.contains(self._index).fill_null(True)
        wrong = pl.col(ACTION).is_not_null() & (~text.is_in(logged).fill_null(False) | closed)
        faults = log.parts.where(wrong).select(ROW, text.alias("text"))
        for row, found in faults.bottom_k(1, by=ROW).iter_rows():
            if found is None:
                fault = "is blank, but every decision needs a choice. Fill it."
            elif found in logged:
                fault = f'is "{found}", which is not available here. {rule.way_out}'
            else:
                fault = f'is "{found[:80]}", which the log never took, so it cannot be judged. '
                fault += suggestion(found[:80], logged)
                if rule.column is None:
                    raise InputError(f"{log.table.name}: {rule.subject} {fault}")
            log.table.refuse(row, f"{rule.subject} {fault}")
