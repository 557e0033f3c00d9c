"""The roles that users give their columns."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    SerializerFunctionWrapHandler,
    model_serializer,
    model_validator,
)

from nextbest.data.recipe import Joined, Outcome, seconds_in, split_names
from nextbest.errors import InputError
from nextbest.settings import Settings


def _text(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return ",".join(map(str, value))
    return str(value) if isinstance(value, int | float | Path) else value


Names = Annotated[tuple[str, ...], BeforeValidator(split_names)]
Bound = Annotated[float | str, Field(union_mode="left_to_right")]  # a number, or else a column
Text = Annotated[str | None, BeforeValidator(_text)]


class Columns(Settings):
    """Each field is a flag, a keyword of `read_log` and a key under [columns]."""

    action: Text = None
    reward: str | None = None
    episode: str | None = None
    time: str | None = None
    propensity: str | float | None = None
    available: str | None = None
    weight: str | None = None
    terminal: str | None = None
    truncated: str | None = None
    max_steps: int | None = Field(None, ge=1)
    next_action: str | None = None
    end_marker: Text = None
    next_prefix: str | None = Field(None, min_length=1)
    features: Names | None = None
    ignore: Names = ()
    confounders: Names = ()
    categorical: Names = ()
    lists: Names = ()
    continuous: bool = False
    bounds: Annotated[tuple[Bound, ...], BeforeValidator(split_names)] | None = None
    action_features: Text = None
    clicked: str | None = None
    default_reward: float | None = Field(None, gt=-1e30, lt=1e30)
    reward_wait: Annotated[float | None, BeforeValidator(seconds_in)] = Field(None, ge=0)
    encoding: str = "utf-8"
    # Fields from here on are left out of the manifest at their defaults; see `_as_released`.
    unit: str | None = None
    metrics: Names = ()
    minimize: bool = False
    missing_reward: Literal["skip"] | None = None
    query: str | None = None
    date_format: str | None = None
    protected: Names = ()
    segments: Names = ()
    count: str | None = None
    censored: str | None = None
    horizon: float | None = Field(None, gt=0, lt=1e30)
    after: Names = ()
    overrule: Annotated[
        tuple[Literal["unit", "time", "period"], ...], BeforeValidator(split_names)
    ] = ()

    text: Names = ()
    step: float | None = Field(None, gt=0, lt=1e30)
    tables: tuple[Joined, ...] = ()
    outcome: Outcome | None = None

    @model_validator(mode="before")
    @classmethod
    def _with_recipe(cls, values: Any) -> Any:
        """Parse each table by itself, so that a message can name the one at fault."""
        if not isinstance(values, Mapping):
            return values
        values, own = dict(values), {"as_of": values.get("time")}
        if isinstance(tables := values.get("tables"), Mapping):
            raise ValueError("each table needs a section [[tables]], with double brackets")
        if isinstance(tables, list | tuple):
            values["tables"] = [
                Joined.parse({**own, **each}, f"table {at}") if isinstance(each, Mapping) else each
                for at, each in enumerate(tables, start=1)
            ]
        if isinstance(outcome := values.get("outcome"), Mapping):
            own["name"] = values["reward"] = values.get("reward") or outcome.get("name", "outcome")
            values["outcome"] = Outcome.parse({**own, **outcome}, "outcome")
        return values

    @model_validator(mode="after")
    def _agree(self) -> Self:
        if self.end_marker is not None and self.next_action is None:
            raise ValueError("--end-marker needs --next-action, the column that holds it")
        if self.bounds is not None and not self.continuous:
            raise ValueError("--bounds is for amounts. Add --continuous, or leave it out")
        if self.step is not None and not self.continuous:
            raise ValueError("--step is for amounts. Add --continuous, or leave it out")
        if self.censored is not None and self.horizon is None:
            raise ValueError(
                f'--censored "{self.censored}" needs --horizon, the time within which durations '
                "count, in the reward's own unit"
            )
        return self

    @model_serializer(mode="wrap")
    def _as_released(self, dump: SerializerFunctionWrapHandler) -> dict[str, Any]:
        """A policy's id hashes its columns, so newer fields must not show unless they are used."""
        fields = list(type(self).model_fields.items())
        newer = fields[[name for name, _ in fields].index("encoding") + 1 :]
        unused = {name for name, field in newer if getattr(self, name) == field.default}
        return {name: value for name, value in dump(self).items() if name not in unused}

    @property
    def may_wait(self) -> bool:
        """Whether some decisions may be left out for want of their reward."""
        late = self.missing_reward or self.censored or self.outcome
        return self.reward_wait is not None or self.default_reward is not None or bool(late)

    @property
    def bound_columns(self) -> list[str]:
        return [end for end in self.bounds or () if isinstance(end, str)]

    def check_wait(self) -> None:
        """In a journal, the latest rewards may always be on their way."""
        if self.default_reward is not None and self.reward_wait is None:
            raise InputError(
                "For a journal, --default-reward and --reward-wait go together: the reward that "
                "silence stands for, and the time after which it does, such as 2h."
            )

    def given(self) -> dict[str, Any]:
        return self.model_dump(mode="json", exclude_defaults=True)


def flag(role: str) -> str:
    return "--" + role.replace("_", "-")
