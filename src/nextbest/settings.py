"""The base of every group of settings: frozen, typed, and strict about unknown keys."""

from collections.abc import Mapping
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, ValidationError

from nextbest.errors import InputError, suggestion


class Settings(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    @classmethod
    def parse(cls, values: Mapping[str, Any], section: str = "") -> Self:
        """Validate what a user gave, and word the first fault for them."""
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            fault = error.errors()[0]
        key = str(fault["loc"][0]) if fault["loc"] else ""
        place = f"[{section}] " if section else ""
        if fault["type"] == "extra_forbidden":
            hint = suggestion(key, cls.model_fields)
            raise InputError(f'{place}"{fault["loc"][-1]}" is not a setting. {hint}')
        cause = fault["msg"].removeprefix("Value error, ").rstrip(".")
        given = f"{key} = {fault['input']!r}: " if key and fault["type"] != "missing" else key + " "
        raise InputError(f"{place}{given.lstrip()}{cause}.")

    def __getstate__(self) -> dict[Any, Any]:
        """A pickle leaves out cached properties, such as open sessions and looked-up labels."""
        fields = {name: getattr(self, name) for name in type(self).model_fields}
        return super().__getstate__() | {"__dict__": fields}
