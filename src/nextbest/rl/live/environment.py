"""A Gymnasium environment in terms of a log's columns and actions. Every answer is checked."""

import math
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium
import numpy as np
from gymnasium import spaces
from numpy.typing import NDArray

from nextbest.data.actions.amounts import Amounts
from nextbest.data.actions.choices import Choices
from nextbest.data.layout import MOST_ACTIONS
from nextbest.errors import InputError, suggestion
from nextbest.plugins import import_own
from nextbest.policy.features.labels import MOST_EMBEDDED
from nextbest.progress import note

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
        column = _label(name or "state", space.start, space.start + space.n - 1)
        return [column], lambda seen: [int(seen)]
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


Env = gymnasium.Env[Any, Any]
Source = str | Env | Callable[[], Env]
LONGEST = 10_000  # steps, where nothing else limits an episode
BUILT_IN = "nextbest/"


class EnvironmentFaultError(InputError):
    """The environment raised, or gave something unusable."""


class Observation(NamedTuple):
    values: list[Any]  # one for each column
    mask: NDArray[np.bool_] | None  # None where the environment rules nothing out


class Reaction(NamedTuple):
    observation: Observation
    reward: float
    terminal: bool  # a true ending
    last: bool  # a true ending or a cut-off


class Environment:
    def __init__(self, env: Env, name: str, max_steps: int | None = None) -> None:
        self.name, self._env, self._steps = name, env, 0
        try:
            self.columns, self._read = columns_of(env.observation_space)
            self.actions = actions = actions_of(env.action_space)
        except (InputError, AttributeError) as error:
            raise InputError(f"{name}: {error}") from None
        if names := env.metadata.get("observation_names"):
            if not len(names) == len(set(names)) == len(self.columns):
                raise InputError(
                    f'{name}: metadata["observation_names"] must hold {len(self.columns)} '
                    "different names, one for each number of an observation."
                )
            self.columns = [c._replace(name=n) for c, n in zip(self.columns, names, strict=True)]
        self.names = [column.name for column in self.columns]
        self._labels = [(at, column) for at, column in enumerate(self.columns) if column.label]
        self._limit = max_steps or (env.spec and env.spec.max_episode_steps) or LONGEST
        self._limit_is_news = not max_steps and self._limit == LONGEST
        if max_steps and env.spec and max_steps > (own := env.spec.max_episode_steps or max_steps):
            note(
                f"warning: {name} was made with a limit of {own:,} steps, which comes before "
                "max_steps. Make it with max_episode_steps, or name it by its id."
            )
        self.action_count = actions.count
        self.masks = False  # whether it has ever given one
        self._ask_mask = None
        if env.has_wrapper_attr("action_masks"):
            self._ask_mask = env.get_wrapper_attr("action_masks")

    def outline(self) -> dict[str, Any]:
        """Enough to notice that a resumed run was given another environment."""
        return {"name": self.name, "columns": self.names, "actions": self.action_count}

    def cells(self, observation: Observation) -> dict[str, Any]:
        """An observation as the encoder takes it."""
        cells = dict(zip(self.names, observation.values, strict=True))
        for _, column in self._labels:
            cells[column.name] = str(cells[column.name])
        return cells

    def reset(self, seed: int) -> Observation:
        self._steps = 0
        try:
            raw, info = self._env.reset(seed=seed)
            return self._observation(raw, info, False)
        except Exception as error:
            raise self._fault("reset", error) from error

    def step(self, action: Any) -> Reaction:
        """`action` is a label, or amounts in the environment's units."""
        self._steps += 1
        if isinstance(self.actions, Amounts):
            box: Any = self._env.action_space
            action = np.asarray(action, box.dtype).reshape(box.shape).clip(box.low, box.high)
        try:
            raw, reward, terminal, cut, info = self._env.step(action)
            reward = reward if type(reward) is float else float(np.asarray(reward).item())
            if not math.isfinite(reward):
                raise EnvironmentFaultError(f"the reward {reward}")
            last = bool(terminal or cut) or self._overlong()
            return Reaction(self._observation(raw, info, last), reward, bool(terminal), last)
        except Exception as error:
            raise self._fault("step", error) from error

    def _overlong(self) -> bool:
        if self._steps < self._limit:
            return False
        if self._limit_is_news:
            note(
                f"{self.name} states no time limit, so episodes are cut off at {LONGEST:,} steps. "
                "Set max_steps for another."
            )
            self._limit_is_news = False
        return True

    def _observation(self, raw: Any, info: dict[str, Any], last: bool) -> Observation:
        values = self._read(raw)
        if len(values) != len(self.columns):
            raise EnvironmentFaultError(f"{len(values)} numbers for {len(self.columns)} columns")
        if not math.isfinite(sum(values)):
            for name, value in zip(self.names, values, strict=True):
                if not math.isfinite(value):
                    raise EnvironmentFaultError(f'{value} for the observation "{name}"')
        for at, column in self._labels:
            if not column.low <= values[at] <= column.high:
                raise EnvironmentFaultError(f'{values[at]} for "{column.name}", outside its space')
        mask = self._ask_mask() if self._ask_mask else info.get("action_mask")
        if mask is None or not isinstance(self.actions, Choices):
            return Observation(values, None)
        mask, count, self.masks = np.array(mask, bool), self.action_count, True
        if mask.shape != (count,):
            raise EnvironmentFaultError(f"an action mask of shape {mask.shape} for {count} actions")
        if mask.any():
            return Observation(values, mask)
        if last:
            return Observation(values, None)
        raise EnvironmentFaultError(
            "an action mask that allows nothing, though the episode goes on"
        )

    def _fault(self, method: str, error: Exception) -> EnvironmentFaultError:
        if isinstance(error, EnvironmentFaultError):
            return EnvironmentFaultError(f"{method}() gave {error}")
        frame = traceback.extract_tb(error.__traceback__)[-1]
        if frame.filename == __file__:
            return EnvironmentFaultError(
                f"{method}() is not as Gymnasium asks ({_described(error)})"
            )
        place = f"{Path(frame.filename).name}, line {frame.lineno}"
        return EnvironmentFaultError(f"{method}() raised {_described(error)} ({place})")


@contextmanager
def opened(source: Source, max_steps: int | None = None) -> Iterator[Environment]:
    """An environment that the caller made stays open."""
    if isinstance(source, gymnasium.Env):
        yield Environment(source, _name_of(source), max_steps)
        return
    env = _make(source, max_steps)
    try:
        yield Environment(env, source if isinstance(source, str) else _name_of(env), max_steps)
    finally:
        env.close()


def _name_of(env: Env) -> str:
    return env.spec.id if env.spec else type(env.unwrapped).__name__


def _make(source: object, max_steps: int | None) -> Env:
    name = source if isinstance(source, str) else getattr(source, "__name__", "The environment")
    try:
        env = _by_name(source, max_steps) if isinstance(source, str) else source
        env = env() if callable(env) else env
    except InputError:
        raise
    except Exception as error:
        raise InputError(
            f"{name} could not be made: {_described(error)}. Correct that, or name another."
        ) from error
    if not isinstance(env, gymnasium.Env):
        raise InputError(
            f"{name} is a {type(env).__name__}, not one gymnasium.Env. Give an id such as "
            '"CartPole-v1", an environment, or a function that makes one.'
        )
    return env


def _by_name(name: str, max_steps: int | None) -> object:
    """A registered id, or `module:` and then an id that it registers, a class or a function."""
    home, _, label = name.rpartition(":")
    if label.startswith(BUILT_IN):
        import_module("nextbest.environments")
    if home:
        module = import_own(home)
        if hasattr(module, label):
            return getattr(module, label)
    try:
        # Environment makes the checks, and they name the step.
        return gymnasium.make(label, max_episode_steps=max_steps, disable_env_checker=True)
    except (gymnasium.error.UnregisteredEnv, gymnasium.error.DeprecatedEnv):
        raise InputError(
            f'"{name}" is not an environment. {suggestion(label, gymnasium.registry)} '
            "Name one of your own as module:Id-v0 or module:Class."
        ) from None


def _described(error: Exception) -> str:
    return f"{type(error).__name__}: {error}".rstrip(":. ")
