"""Twelve weeks of contacts with a lead, under a calendar, and one sale or none at the end.

Contacts raise a lead's interest, unless they follow each other, and each offer lowers the price.
Effects multiply, and fade as interest reaches its ceiling. Values come from backward induction.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar, NamedTuple

import numpy as np
import polars as pl
from scipy.special import expit

from benchmarks.worlds import ROLES, World
from benchmarks.worlds.generated import chooser

WAIT, EMAIL, CALL, OFFER = range(ACTIONS := 4)
CALENDAR = EMAIL, WAIT, EMAIL, CALL, WAIT, EMAIL, WAIT, EMAIL, CALL, OFFER, WAIT, EMAIL
APPEAL = np.array([[0.1, 0.45, 0.2, 0.5], [0.1, 0.15, 0.55, 0.35], [0.15, 0.2, 0.2, 0.6]])
STRAYING = 0.25
PANEL, PANEL_SEED = 2000, 10**9


class Leads(NamedTuple):
    segment: np.ndarray
    size: np.ndarray
    interest: np.ndarray
    silence: np.ndarray  # weeks since the last contact
    offers: np.ndarray

    def chances(self, week, action):
        """That interest rises, and that it falls."""
        pestered = (action != WAIT) & (self.silence == 0)
        misplaced = ((action == CALL) & (self.size < 3)) | ((action == OFFER) & (week < 7))
        repeated = (action == OFFER) & (self.offers > 0)
        rise = APPEAL[self.segment, action] * 0.35**pestered * 0.4**misplaced * 0.4**repeated
        return rise, np.where(action == WAIT, 0.12 + 0.06 * self.silence, 0.06 + 0.29 * pestered)

    def after(self, action, move):
        return self._replace(
            interest=(self.interest + move).clip(0, SHAPE.interest - 1),
            silence=(action == WAIT) * (self.silence + 1).clip(max=SHAPE.silence - 1),
            offers=(self.offers + (action == OFFER)).clip(max=SHAPE.offers - 1),
        )

    def sale(self):
        """Its chance and its price."""
        return expit(0.9 * (self.interest - 4)), (60 + 20 * self.size) * (1 - 0.15 * self.offers)


SHAPE = Leads(3, 8, 7, 4, 3)


@dataclass(frozen=True)
class Nurture(World):
    hidden: bool = False  # whether the log lacks the columns that sum up earlier contacts
    gamma, best = 1.0, 0.0  # a value is minus the regret
    columns: ClassVar = ROLES | {"episode": "id", "propensity": "chance"}

    @cached_property
    def optimal_values(self):
        """Q of each week, as [*lead, action]."""
        *states, action = np.indices((*SHAPE, ACTIONS))
        leads, weeks = Leads(*states), []
        value = np.prod(leads.sale(), axis=0)[..., 0]
        for week in reversed(range(len(CALENDAR))):
            rise, fall = leads.chances(week, action)
            moves = (1, rise), (-1, fall), (0, 1 - rise - fall)
            weeks.append(sum(chance * value[leads.after(action, move)] for move, chance in moves))
            value = weeks[-1].max(axis=-1)
        return weeks[::-1]

    def play(self, count, seed, choose=None):
        """The log, and the mean regret of an episode."""
        random, ids = np.random.default_rng(seed), np.arange(count)
        size, useless = random.uniform(0, SHAPE.size, count), random.normal(size=(3, count))
        segment, interest = random.integers(3, size=count), random.integers(1, 4, count)
        leads, past = Leads(segment, size.astype(int), interest, 3 + 0 * ids, 0 * ids), []
        regret = 0.0
        for week, usual in enumerate(CALENDAR):
            seen = {"id": ids, "week": week + 0 * ids, "segment": np.array([*"abc"])[segment]}
            seen |= {"staff": np.exp(size / 2), "score": random.normal(leads.interest, 0.15)}
            seen |= {f"x{at}": each for at, each in enumerate(useless)}
            seen |= {} if self.hidden else {"silence": leads.silence, "offers": leads.offers}
            rows, (stray, moved, sold) = pl.DataFrame(seen), random.random((3, count))
            action = np.where(stray < STRAYING, random.integers(ACTIONS, size=count), usual)
            chance = STRAYING / ACTIONS + (1 - STRAYING) * (action == usual)
            if choose:
                action, chance = choose(past, rows)
            q = self.optimal_values[week][leads]
            regret += float((q.max(axis=1) - q[ids, action]).mean())
            rise, fall = leads.chances(week, action)
            leads = leads.after(action, 1 * (moved < rise) - (moved > 1 - fall))
            likely, price = leads.sale()
            reward = price * (sold < likely) * (week == len(CALENDAR) - 1)
            past.append(rows.with_columns(action=action, chance=chance, reward=reward))
        return pl.concat(past).sort("id", maintain_order=True), regret

    def log(self, seed, size):
        return self.play(size, seed)[0]

    def value(self, policy):
        return -self.play(PANEL, PANEL_SEED, chooser(policy))[1]

    @cached_property
    def old(self):
        return -self.play(PANEL, PANEL_SEED)[1]
