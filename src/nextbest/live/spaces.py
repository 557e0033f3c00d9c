"""Gymnasium's spaces, as the columns and the actions of a log."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from nextbest.actions.amounts import Amounts
from nextbest.actions.choices import Choices
from nextbest.errors import InputError
from nextbest.features.labels import MOST_EMBEDDED
from nextbest.tables.limits import MOST_ACTIONS

MOST_COLUMNS = 4096
UNBOUNDED = 1e30  # environments often write the largest float32 for infinity
OBSERVATIONS = "Box, Discrete, MultiDiscrete and MultiBinary, or a Tuple or Dict of them"


class Column(NamedTuple):
    """One number of an observation. A label takes each whole value from `low` to `high`."""

    name: str
    low: float
    high: float
    label: bool = False


Reader = Callable[[Any], list[Any]]


def columns_of(space: spaces.Space[Any], name: str = "") -> tuple[list[Column], Reader]:
    """The columns, and a function that gives an observation's value in each."""
    if isinstance(space, spaces.Discrete):
        return [_label(name or "state", space.start, space.start + space.n - 1)], lambda seen: [
            int(seen)
        ]
    if isinstance(space, spaces.Tuple | spaces.Dict):
        keys: list[Any] = [*(space if isinstance(space, spaces.Dict) else range(len(space)))]
        parts = {key: columns_of(space[key], _part_name(name, key)) for key in keys}
        return (
            [column for columns, _ in parts.values() for column in columns],
            lambda seen: [value for key, (_, read) in parts.items() for value in read(seen[key])],
        )
    kind: np.dtype[Any]
    if isinstance(space, spaces.Box):
        low, high, kind = space.low, space.high, np.dtype(np.float64)
    elif isinstance(space, spaces.MultiBinary):
        low, high, kind = np.zeros(space.shape), np.ones(space.shape), np.dtype(np.float64)
    elif isinstance(space, spaces.MultiDiscrete):
        low, high, kind = space.start, space.start + space.nvec - 1, np.dtype(np.int64)
    else:
        raise InputError(f"its observations are {space!r:.80}. These work: {OBSERVATIONS}.")
    if low.size > MOST_COLUMNS:
        raise InputError(
            f"an observation has {low.size:,} numbers, and the limit is {MOST_COLUMNS:,}. "
            "Wrap it to give a vector of features; images are not supported."
        )
    names = [name] if name and low.size == 1 else [_part_name(name, at) for at in range(low.size)]
    bounds = zip(names, map(_bound, low.flat), map(_bound, high.flat), strict=True)
    columns = [_label(*each) if kind == np.int64 else Column(*each) for each in bounds]
    return columns, lambda seen: np.asarray(seen, kind).ravel().tolist()


def _label(name: str, low: Any, high: Any) -> Column:
    if (count := int(high) - int(low) + 1) > MOST_EMBEDDED:
        raise InputError(
            f'"{name}" takes {count:,} values, and the limit is {MOST_EMBEDDED:,}. Make it a Box.'
        )
    return Column(name, int(low), int(high), label=True)


def _part_name(whole: str, key: object) -> str:
    if whole:
        return f"{whole}_{key}"
    return f"x{key}" if isinstance(key, int) else str(key)


def _bound(value: Any) -> float:
    return float(value) if abs(float(value)) < UNBOUNDED else math.copysign(math.inf, value)


def actions_of(space: spaces.Space[Any], name: str = "action") -> Choices | Amounts:
    if isinstance(space, spaces.Discrete):
        if space.n > MOST_ACTIONS:
            raise InputError(
                f"it has {space.n:,} actions, and the limit is {MOST_ACTIONS:,}. "
                "Make amounts a Box."
            )
        return Choices(labels=tuple(range(space.start, space.start + space.n)))
    if not isinstance(space, spaces.Box) or not np.issubdtype(space.low.dtype, np.floating):
        raise InputError(
            f"its actions are {space!r:.80}. These work: Discrete, and a Box of floats with "
            "bounds. Wrap it with gymnasium.wrappers.TransformAction."
        )
    low, high = tuple(map(_bound, space.low.flat)), tuple(map(_bound, space.high.flat))
    if not np.isfinite(low + high).all():
        raise InputError(f"its actions are {space!r:.80}. Give the Box finite bounds.")
    names = [name] if len(low) == 1 else [f"{name}_{at}" for at in range(len(low))]
    return Amounts(names=tuple(names), low=low, high=high)
