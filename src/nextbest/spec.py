"""The settings of a training run, from a TOML file and from flags."""

import tomllib
from collections.abc import Mapping
from operator import not_
from pathlib import Path
from typing import Annotated, Any, Literal

import tomli_w
from pydantic import BeforeValidator, Field

from nextbest.data.columns import Columns, Text
from nextbest.data.log import Log
from nextbest.errors import InputError
from nextbest.files import PathLike
from nextbest.policy.limits import Terms
from nextbest.policy.samplers import Sampler

Layer = Mapping[str, Any]

RECIPE = "tables", "outcome"
MOST_ODDS = 1e6  # of hidden bias; far less already allows for anything


def _action(value: Any) -> str | None:
    """Write an action as the text that --always takes."""
    if isinstance(value, Mapping):
        return ",".join(f"{name}={_action(level)}" for name, level in value.items())
    return None if value is None else str(value).lower() if isinstance(value, bool) else str(value)


class Spec(Terms):
    """The whole statement of a run. Flags, keywords and config.toml are views of it."""

    gamma: float = Field(0.99, ge=0, le=1)  # but see `gamma_for`
    holdout: float | None = Field(None, ge=0, lt=1)
    holdout_by: Literal["random", "time"] = "random"
    seed: int = Field(0, ge=0, lt=2**31)
    against: Text = None
    against_always: Annotated[str | None, BeforeValidator(_action)] = None
    against_choice: str | None = None
    hidden_bias: float | None = Field(None, ge=1, le=MOST_ODDS)
    history: bool = False
    cautious: bool = False
    # For the report. They are left out unless given, as an earlier run's request has none.
    title: str | None = Field(None, max_length=200, exclude_if=not_)
    units: str | None = Field(None, max_length=30, exclude_if=not_)
    columns: Columns = Columns()
    learner: dict[str, Any] = Field(default_factory=dict)  # checked by the learner that it names
    sampler: Sampler | None = None

    def gamma_for(self, log: Log) -> float:
        """Return the discount that was stated, or else the default for this log.

        Where most episodes end, a user means the plain total. Where they do not, only a discount
        keeps the values finite. Where all earn the same in the end, only a discount tells sooner
        from later. With one step it plays no part.
        """
        ends = log.size.longest > 1 and 2 * log.size.terminal >= log.size.episodes
        is_plain = ends and "gamma" not in self.model_fields_set and not log.ends_alike
        return 1.0 if is_plain else self.gamma


def parse_spec(values: Layer) -> Spec:
    """Validate settings. Sections go first, so that a message can name the one at fault."""
    sections = {"columns": Columns, "sampler": Sampler}
    parsed = {
        name: kind.parse(values[name], name)  # type: ignore[attr-defined]
        for name, kind in sections.items()
        if isinstance(values.get(name), Mapping)
    }
    return Spec.parse({**values, **parsed})


def read_toml(path: PathLike | None) -> dict[str, Any]:
    if path is None:
        return {}
    try:
        file = Path(path).expanduser()
        return _with_recipe(tomllib.loads(file.read_text(encoding="utf-8-sig")), file.parent)
    except OSError as error:
        raise InputError(f"--config {path}: {error.strerror}. Check the path.") from None
    except UnicodeError:
        raise InputError(f"--config {path} is not UTF-8 text. Save it as UTF-8.") from None
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise InputError(f"--config {path} is not valid TOML: {error}. Correct it.") from None


def _with_recipe(values: dict[str, Any], folder: Path) -> dict[str, Any]:
    """[[tables]] and [outcome] are among the columns' settings. Their paths start at the file."""

    def placed(value: Any, is_source: bool = False) -> Any:
        if isinstance(value, list):
            return [placed(each, is_source) for each in value]
        if isinstance(value, dict):
            return value | {"source": placed(value["source"], True)} if "source" in value else value
        is_path = is_source and isinstance(value, str) and "://" not in value
        return str(folder / Path(value).expanduser()) if is_path else value

    recipe = {name: placed(values.pop(name)) for name in RECIPE if name in values}
    return merged(values, {"columns": recipe}) if recipe else values


def merged(*layers: Layer) -> dict[str, Any]:
    """Merge layers of settings. Later ones win, key by key, and None means not given."""
    result: dict[str, Any] = {}
    for layer in layers:
        for key, value in layer.items():
            if isinstance(value, Mapping) and isinstance(result.get(key, {}), Mapping):
                result[key] = merged(result.get(key, {}), value)
            elif value is not None:
                result[key] = value
    return result


def section(given: str | Layer | None) -> Layer | None:
    """A name stands for a section that holds only that name."""
    return {"name": given} if isinstance(given, str) else given


def to_toml(values: Layer) -> str:
    values = merged(values)
    columns = values.get("columns", {})
    return tomli_w.dumps(values | {name: columns.pop(name) for name in RECIPE if name in columns})
