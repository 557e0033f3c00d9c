"""Admitting and parsing a request, and the HTTP status of each refusal.

The service is open to programs on this machine, or else to whoever has the token.
"""

import os
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from hmac import compare_digest
from ipaddress import ip_address
from typing import Any, TypeVar
from urllib.parse import urlsplit

from pydantic import ValidationError
from starlette.types import Scope

from nextbest.data.layout import MOST_COLUMNS, MOST_NESTING
from nextbest.errors import InputError, suggestion
from nextbest.journal.records import CapError, ConflictError, Message, Question, UnknownIdError

MOST_BODY_BYTES = 4_000_000
STATUSES: dict[type, int] = {UnknownIdError: 404, ConflictError: 409, CapError: 429}

M = TypeVar("M", bound=Message)

TOKEN_VARIABLE = "NEXTBEST_TOKEN"


class RefusalError(Exception):
    """Becomes an answer with this status, whose `detail` is the message."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


def status_of(error: Exception) -> int:
    """Return the status that answers a `RefusalError` or an `InputError`."""
    return error.status if isinstance(error, RefusalError) else STATUSES.get(type(error), 422)


def parse(kind: type[M], body: bytes) -> M:
    """Validate a JSON body as a message of this kind, within the limits on depth and width."""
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


def is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return ip_address(host).is_loopback
    return host.lower() == "localhost"


def token_for(host: str) -> bytes | None:
    """The token that requests need. It is in the environment, since command lines are public."""
    token = os.environ.get(TOKEN_VARIABLE, "").strip()
    if not token and not is_loopback(host):
        raise InputError(
            f'--host "{host}" can be reached from other machines, so it needs a token. '
            f"Set {TOKEN_VARIABLE} to a long random text; clients send it as a bearer token."
        )
    return os.fsencode(token) or None


def admit(scope: Scope, token: bytes | None) -> None:
    """Refuse a request without the token, or one from a web page elsewhere if there is none."""
    headers = dict(scope["headers"])
    if token:
        scheme, _, sent = headers.get(b"authorization", b"").partition(b" ")
        if scheme.lower() != b"bearer" or not compare_digest(sent.strip(), token):
            raise RefusalError(
                401, f'"Authorization" must be "Bearer", a space and the token ({TOKEN_VARIABLE}).'
            )
    elif b"host" in headers and not _is_local(b"//" + headers[b"host"]):
        # A site can point its own name at this machine, and a browser then lets it read answers.
        raise RefusalError(
            403,
            f'"Host" is not this machine. Call localhost or 127.0.0.1, or set {TOKEN_VARIABLE} to '
            "serve under other names.",
        )
    elif b"origin" in headers and not _is_local(headers[b"origin"]):
        # A browser on this machine would let any site write to the journal.
        raise RefusalError(
            403, f'"Origin" is a web page elsewhere. Set {TOKEN_VARIABLE} to serve such requests.'
        )


@lru_cache(maxsize=64)
def _is_local(url: bytes) -> bool:
    with suppress(ValueError):
        parts = urlsplit(url.decode("latin-1"))
        return parts.username is None and is_loopback(parts.hostname or "")
    return False
