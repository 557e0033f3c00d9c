"""Costs and limits as users state them, and the prices that keep them.

A limit on an expected total is a constraint of a constrained MDP. Its Lagrange multiplier is a
price on each unit used (Altman, 1999), and the policy maximises its scores less those charges.
"""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from numbers import Real
from operator import not_
from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import BeforeValidator, Field, model_serializer, model_validator

from nextbest.arrays import Flags, Floats
from nextbest.data.actions.choices import Choices
from nextbest.data.actions.space import ActionSpace
from nextbest.data.kinds import KINDS, Kind
from nextbest.data.spellings import items_of, label_of
from nextbest.data.table import find_name
from nextbest.errors import InputError, counted, suggestion
from nextbest.policy.features.graph import Feed
from nextbest.settings import Settings

COST, LOGGED = "cost", "logged"
MOST_LIMITS = 20  # each has a price to be searched for, and one on an outcome also has a model
MOST_SIZE = 1e30  # as for rewards

Costs = Mapping[str, float | str]  # by action: a number, a column, or as in 0.05*basket

# A model's output, [row, limit, action]: the use that is not known beforehand, which is that of
# outcomes and of later decisions. It is in the form of Limit.charged, and may omit the last limits.
USES = "uses"
ROW_COSTS = "row costs"  # beside a model's outputs, [row, action]: the costs that columns give

# A limit may be passed by 5% on one log in ten, and a fifth of that is left for the prices' errors.
ALLOWED, ONE_IN_TEN = 0.04, 1.28
MOST_MARGIN = 0.25  # further inside a limit, the aim is often out of any policy's reach


def _bound(value: Any) -> Any:
    """A total over so many episodes may be written as a fraction."""
    if value is None or str(value) == LOGGED:
        return value
    total, over, episodes = str(value).partition("/")
    with suppress(ValueError, ZeroDivisionError):
        if abs(bound := float(total) / float(episodes if over else 1)) < MOST_SIZE:
            return bound
    raise ValueError(
        f'write a number such as 0.3 or 500/2000, or "{LOGGED}" for what the old rule had'
    )


def _actions(value: Any) -> Any:
    if value is not None and not (value := items_of(value)):
        raise ValueError("name at least one action, or leave this out for all of them")
    return value


Bound = Annotated[float | Literal["logged"] | None, BeforeValidator(_bound)]


class Limit(Settings):
    """A bound on an episode's mean total, or on a ratio of two totals. Nothing is discounted.

    Attributes:
        name: What results call it; by default, a name made from the other keys.
        actions: Only decisions with these actions count; by default, all do.
        of: An outcome column, or "cost" for the costs. By default, decisions are counted.
        per: Another such total. The limit is then on the ratio of the two.
        at_most: A number, a fraction such as "45/200", or "logged" for what the old rule had.
        at_least: The same, for a lower bound.
    """

    name: str | None = Field(None, min_length=1)
    actions: Annotated[tuple[str, ...] | None, BeforeValidator(_actions)] = None
    of: str | None = None
    per: str | None = None
    at_most: Bound = None
    at_least: Bound = None

    @model_validator(mode="after")
    def _agree(self) -> Self:
        if (self.at_most is None) == (self.at_least is None):
            raise ValueError("give either at_most or at_least. For both, write two limits")
        if self.per is not None and self.per == self.of:
            raise ValueError(f'"{self.of}" per "{self.per}" is always 1. Name two outcomes')
        return self

    @model_serializer(mode="wrap")
    def _given(self, dump: Any) -> dict[str, Any]:
        return {key: value for key, value in dump(self).items() if value is not None}  # for TOML

    @property
    def title(self) -> str:
        if self.name:
            return self.name
        among, what = "|".join(self.actions or ()), self.of or ("" if self.actions else "decisions")
        what = f"{what} of {among}" if what and among else what or among
        return f"{what} per {self.per}" if self.per else what

    @property
    def sign(self) -> int:
        """Times this, every limit is an upper one."""
        return -1 if self.at_most is None else 1

    @property
    def bound(self) -> float | None:
        """The bound as a number, or None where it is what the old rule had."""
        given = self.at_least if self.at_most is None else self.at_most
        return given if isinstance(given, float) else None

    @property
    def columns(self) -> list[str]:
        """The outcomes that it names. Without any, each action's use is known beforehand."""
        return [name for name in (self.of, self.per) if name not in (None, COST)]

    def worded(self, bound: float) -> str:
        return f'"{self.title}" at {"most" if self.sign > 0 else "least"} {bound:.4g}'

    def counted(self, actions: ActionSpace) -> Floats:
        """1 for each action that the limit is about."""
        choices = labelled(actions, f'The limit "{self.title}" counts actions by name')
        if self.actions is None:
            return np.ones(choices.count)
        named = [choices.named(name, f'The limit "{self.title}"') for name in self.actions]
        return np.asarray(np.any(named, axis=0), float)

    def per_action(self, actions: ActionSpace, costs: Costs, side: str | None) -> Floats:
        """What each action adds to `of` or `per`, where that side is a count or the cost."""
        return self.counted(actions) * (cost_of(actions, costs) if side == COST else 1)

    def charged(self, actions: ActionSpace, costs: Costs, bound: float) -> Floats:
        """Return each action's coefficient in the limit, written as one upper bound.

        A ratio A / B <= c is A - c B <= 0, and a lower bound changes sign.
        """
        below = bound * self.per_action(actions, costs, self.per) if self.per else 0
        return self.sign * (self.per_action(actions, costs, self.of) - below)

    def per_cost(self, actions: ActionSpace, bound: float) -> Floats:
        """As `charged`, for each unit that an action costs."""
        if COST not in (self.of, self.per):
            return np.zeros(actions.count)
        return self.sign * self.counted(actions) * ((self.of == COST) - bound * (self.per == COST))

    def room(self, bound: float) -> float:
        """Return the right-hand side of the constraint that `charged` is the left of."""
        return 0.0 if self.per else self.sign * bound

    def beyond_reach(
        self, actions: ActionSpace, costs: Costs, longest: int, episodes: int
    ) -> str | None:
        """Words for a bound that no episode could reach, which was probably meant as a total."""
        by_row = self.of == COST and varies_by_row(costs)
        if self.columns or self.per or by_row or not isinstance(bound := self.at_most, float):
            return None
        most = longest * max(self.per_action(actions, costs, self.of).max(), 0)
        if bound <= most:
            return None
        return (
            f"The limit {self.worded(bound)} cannot bind: it is a mean for each episode, and "
            f"none here can use more than {most:.4g}. To allow {bound:.12g} in all over "
            f"{counted(episodes, 'episode')}, write {bound:.12g}/{episodes}."
        )


def labelled(actions: ActionSpace, need: str) -> Choices:
    if not isinstance(actions, Choices):
        raise InputError(
            f"{need}, but these decisions choose {actions.noun}. Put what each one cost or used "
            'in a column of the log, and name that in a limit, as of = "COLUMN".'
        )
    return actions


def cost_of(actions: ActionSpace, costs: Costs, column: str | None = None) -> Floats:
    """Return each action's fixed cost, or else what it costs for each unit of a column.

    With several levers, it is the sum of what each costs.
    """
    choices = labelled(actions, "--costs is for actions that have names")
    named = np.reshape([choices.named(name, "--costs") for name in costs], (-1, choices.count))
    each = [factor * (own == column) for factor, own in map(_factor_and_column, costs.values())]
    return np.asarray(each @ named)


def varies_by_row(costs: Costs) -> bool:
    return any(isinstance(cost, str) for cost in costs.values())


def column_costs(
    actions: ActionSpace, costs: Costs, features: Mapping[str, Kind]
) -> dict[str, Floats]:
    """For each feature that a cost names, what each action costs for a unit of it."""
    numbers = [name for name, kind in features.items() if KINDS[kind].is_quantity]
    found: dict[str, Floats] = {}
    for column in {column for _, column in map(_factor_and_column, costs.values()) if column}:
        if (name := find_name(column, numbers)) is None:
            raise InputError(
                f'--costs names "{column[:80]}", which is neither a number nor a feature that '
                f"holds numbers. A policy must see what its actions cost, so name such a column in "
                f"--features if it is left out. {suggestion(column, numbers)}".rstrip()
            )
        found[name] = found.get(name, 0) + cost_of(actions, costs, column)
    return found


def row_costs(per_unit: Mapping[str, Floats], cells: Any) -> Floats:
    """[row, action], from `column_costs` and those columns' cells."""
    return np.asarray(sum(np.outer(cells[name], each) for name, each in per_unit.items()))


def _factor_and_column(cost: float | str) -> tuple[float, str | None]:
    left, _, right = (part.strip() for part in str(cost).partition("*"))
    for factor, column in ((left, right), (right, left)):
        with suppress(ValueError):
            return float(factor), column or None
    return 1.0, str(cost).strip()


def _cost(given: Any) -> float | str:
    factor, column = _factor_and_column(given)
    if not isinstance(given, str | Real) or column == "" or not abs(factor) < MOST_SIZE:
        raise ValueError("a cost is a number, a column, or a number times one, as in 0.05*basket")
    return factor if column is None else f"{factor:.15g}*{column}".removeprefix("1*")


def _pair(text: Any, example: str) -> tuple[str, str]:
    name, _, value = str(text).rpartition("=")
    if not name.strip():
        raise ValueError(f"write an action, = and a number, as in {example}")
    return name.strip(), value.strip()


def _costs(value: Any) -> Any:
    if isinstance(value, str):
        pairs = [_pair(part, "email=0.25,call=4") for part in value.split(",") if part.strip()]
    elif isinstance(value, Mapping):
        pairs = list(value.items())
    else:
        return value
    costs = {label_of(name): _cost(cost) for name, cost in pairs}
    if len(costs) < len(pairs):
        raise ValueError("an action is named twice. Give each one cost")
    return costs


def _named_limits(value: Any) -> Any:
    """As texts such as "call=0.3", from one, several or a mapping."""
    if not isinstance(value, Mapping):
        return _listed(value)
    each = ((key if isinstance(key, tuple) else [key], bound) for key, bound in value.items())
    return [f"{'|'.join(map(label_of, actions))}={bound}" for actions, bound in each]


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str | Mapping) else value


class Terms(Settings):
    """Each field is a keyword and a config key. None is not given."""

    costs: Annotated[dict[str, float | str] | None, BeforeValidator(_costs)] = None
    budget: Bound = None
    limit: Annotated[tuple[str, ...] | None, BeforeValidator(_named_limits)] = None
    limits: Annotated[tuple[Limit, ...] | None, BeforeValidator(_listed)] = None

    @model_validator(mode="before")
    @classmethod
    def _each_alone(cls, values: Any) -> Any:
        """Parse each limit by itself, so that a message can name the one at fault."""
        if not isinstance(listed := _listed(values.get("limits")), list | tuple):
            return values
        parsed = [
            Limit.parse(each, f"limit {number}") if isinstance(each, Mapping) else each
            for number, each in enumerate(listed, start=1)
        ]
        return {**values, "limits": parsed}

    @model_validator(mode="after")
    def _few_enough(self) -> Self:
        if (count := len(self.all_limits)) > MOST_LIMITS:
            raise ValueError(
                f"{count:,} limits are more than the {MOST_LIMITS} that a run may have"
            )
        return self

    @property
    def all_limits(self) -> tuple[Limit, ...]:
        """The budget, then each --limit, then the general ones."""
        found = [] if self.budget is None else [Limit(name="budget", of=COST, at_most=self.budget)]
        for text in self.limit or ():
            actions, bound = _pair(text, "--limit 'email|call=0.3'")
            found.append(Limit.parse({"actions": actions, "at_most": bound}, f"--limit {text}"))
        return (*found, *(self.limits or ()))


def check_terms(actions: ActionSpace, costs: Costs, limits: Sequence[Limit]) -> None:
    """Refuse what names no action, and a limit on a cost that nobody gave."""
    if costs:
        cost_of(actions, costs)
    for limit in limits:
        if COST in (limit.of, limit.per) and not costs:
            raise InputError(
                f'The limit "{limit.title}" is on the cost, but no action has one. '
                "Train with --costs, as in --costs email=0.25,call=4. If a column holds the costs, "
                'give it another name than "cost", and name that in the limit.'
            )
        if limit.actions or not limit.columns or limit.of is None:
            limit.counted(actions)


def margin(error: Floats) -> Floats:
    """How far inside a limit to aim, given the standard error of its use, as shares of it."""
    return np.clip(ONE_IN_TEN * error - ALLOWED, 0, MOST_MARGIN)


class Prices(Settings):
    each: tuple[float, ...]  # the reward that a unit of each limit is worth; 0 if it does not bind
    bounds: tuple[float, ...]  # each limit as a number, with "logged" worked out
    missed: tuple[float, ...]  # what the log shows an episode to use, beyond the model's word
    tie: float = Field(0, ge=0)  # priced scores within a few of this are tied, and split at random
    lottery: tuple[float, ...] = ()  # log odds for exploring that the prices did not allow for
    errors: tuple[float, ...] = Field((), exclude_if=not_)  # of each use, as a share of its limit


@dataclass(frozen=True)
class Ledger:
    """A run's limits as linear constraints: sum(use) <= room, with every bound as a number."""

    actions: ActionSpace
    costs: Costs
    limits: Sequence[Limit]
    bounds: Sequence[float]

    @cached_property
    def known(self) -> Floats:
        """[1, limit, action]: what a decision is sure to use, in any row."""
        known = np.zeros((1, len(self.limits), self.actions.count))
        for place, (limit, bound) in enumerate(zip(self.limits, self.bounds, strict=True)):
            if not limit.columns:
                known[0, place] = limit.charged(self.actions, self.costs, bound)
        return known

    @property
    def rooms(self) -> Floats:
        return np.array(list(map(Limit.room, self.limits, self.bounds)))

    @property
    def ruled_out(self) -> Flags:
        """Whether a limit allows none of some actions."""
        known = self.known[0]
        return np.asarray((self.rooms == 0) & (known.min(axis=1) == 0) & known.any(axis=1))

    @property
    def worded(self) -> list[str]:
        return list(map(Limit.worded, self.limits, self.bounds))

    @cached_property
    def per_cost(self) -> Floats:
        """[limit, action]: what a decision uses for each unit of its cost by row."""
        each = [x.per_cost(self.actions, b) for x, b in zip(self.limits, self.bounds, strict=True)]
        return np.reshape(each, (-1, self.actions.count))

    def uses(self, outputs: Feed) -> Floats:
        """[row, limit, action], with a single row where all rows are alike."""
        uses = self.known
        if ROW_COSTS in outputs and self.per_cost.any():
            uses = uses + self.per_cost * outputs[ROW_COSTS][:, None]
        if USES in outputs:
            omitted = len(self.limits) - outputs[USES].shape[1]
            uses = uses + np.pad(outputs[USES], ((0, 0), (0, omitted), (0, 0)))
        return uses

    @property
    def counted(self) -> list[int]:
        """The places of the limits on counts and costs, which a list can keep exactly."""
        return [place for place, limit in enumerate(self.limits) if not limit.columns]

    def only(self, places: Sequence[int]) -> "Ledger":
        limits, bounds = [self.limits[k] for k in places], [self.bounds[k] for k in places]
        return replace(self, limits=limits, bounds=bounds)

    def revised(self, asked: Sequence[Limit]) -> "Ledger":
        """Each of these moves the bound of the limit on the same thing, or else is added."""
        check_terms(self.actions, self.costs, tuple(asked))
        limits, bounds = list(self.limits), list(self.bounds)
        for new in asked:
            place = next((k for k, old in enumerate(limits) if self._alike(old, new)), len(limits))
            if new.bound is None:
                raise InputError(f'There is no log here, so "{LOGGED}" is unknown. Give a number.')
            if new.columns and (new.per or place == len(limits)):
                raise InputError(
                    f'The run has no model of "{new.title}" at that level. Give the limit to train.'
                )
            limits[place : place + 1], bounds[place : place + 1] = [new], [new.bound]
        return replace(self, limits=limits, bounds=bounds)

    def _alike(self, old: Limit, new: Limit) -> bool:
        same = (old.of, old.per, old.sign) == (new.of, new.per, new.sign)
        return same and bool((old.counted(self.actions) == new.counted(self.actions)).all())
