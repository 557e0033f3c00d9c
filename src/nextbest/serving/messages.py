"""Reading a request's body, and the HTTP status of each refusal."""

from collections.abc import Iterator
from typing import Any, TypeVar

from pydantic import ValidationError

from nextbest.errors import suggestion
from nextbest.journal.records import CapError, ConflictError, Message, Question, UnknownIdError
from nextbest.tables.limits import MOST_COLUMNS, MOST_NESTING

MOST_BODY_BYTES = 4_000_000
STATUSES: dict[type, int] = {UnknownIdError: 404, ConflictError: 409, CapError: 429}


class RefusalError(Exception):
    """Becomes an answer with this status, whose `detail` is the message."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


def status_of(error: Exception) -> int:
    """The status that answers a `RefusalError` or an `InputError`."""
    return error.status if isinstance(error, RefusalError) else STATUSES.get(type(error), 422)


M = TypeVar("M", bound=Message)


def parse(kind: type[M], body: bytes) -> M:
    try:
        message = kind.model_validate_json(body.removeprefix(b"\xef\xbb\xbf"))
    except ValidationError as error:
        raise _refusal(kind, error) from None
    if body.count(b"{") + body.count(b"[") > MOST_NESTING:
        for name, value in message:
            if path := _too_deep(value, MOST_NESTING):
                raise RefusalError(422, _nested(f'"{".".join([name, *path[:-1]][:2])[:80]}"'))
    if isinstance(message, Question) and body.count(b":") > MOST_COLUMNS:
        _check_width(message)
    message.check()
    return message


def _check_width(question: Question) -> None:
    """Each key becomes a column when the journal is read, so a table's limit holds."""
    for field, rows in (("features", [question.features]), ("candidates", question.candidates)):
        if (count := len({name for row in rows or () for name in _columns(row)})) > MOST_COLUMNS:
            raise RefusalError(
                422,
                f'"{field}" has {count:,} keys, past the limit of {MOST_COLUMNS:,}. Send ids as '
                "one list, or as one object that maps each to a number.",
            )


def _columns(row: dict[str, Any]) -> Iterator[str]:
    """The keys at any depth. An object that holds only numbers can be read as one column."""
    for key, value in row.items():
        if isinstance(value, dict) and not all(isinstance(v, int | float) for v in value.values()):
            yield from (f"{key}.{name}" for name in _columns(value))
        else:
            yield key


def _refusal(kind: type[Message], error: ValidationError) -> RefusalError:
    faults = error.errors(include_url=False)
    fault = next((each for each in faults if each["type"] == "extra_forbidden"), faults[0])
    if fault["type"] == "json_invalid":
        cause = fault["ctx"]["error"]
        if "recursion limit" in cause:
            return RefusalError(422, _nested("The body"))
        return RefusalError(400, f"The body is not valid JSON: {cause}.")
    fields = kind.model_fields
    if not fault["loc"]:
        needed = " and ".join(f'"{name}"' for name in fields if fields[name].is_required())
        return RefusalError(422, f"The body must be a JSON object with {needed}.")
    name = str(fault["loc"][0])[:80]
    if name not in fields:
        hint = suggestion(name, fields)
        if "features" in fields and not hint.startswith("Did"):
            hint = 'Columns go inside "features".'
        return RefusalError(422, f'"{name}" is not a field of this request. {hint}')
    found = "is missing" if fault["type"] == "missing" else f"holds {fault['input']!r:.80}"
    return RefusalError(422, f'"{name}" {found}, but it must be {fields[name].description}.')


def _too_deep(value: Any, levels: int) -> list[str]:
    """The keys that lead to something nested deeper than this, or nothing."""
    if not isinstance(value, dict | list):
        return []
    if not levels:
        return [""]
    for key, inner in value.items() if isinstance(value, dict) else enumerate(value):
        if isinstance(inner, dict | list) and (path := _too_deep(inner, levels - 1)):
            return [str(key), *path]
    return []


def _nested(place: str) -> str:
    return f"{place} is nested deeper than the limit of {MOST_NESTING} levels. Flatten it."
