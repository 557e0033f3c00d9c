"""Who may use the service: programs on this machine, or whoever has the token."""

import os
from contextlib import suppress
from functools import lru_cache
from hmac import compare_digest
from ipaddress import ip_address
from urllib.parse import urlsplit

from starlette.types import Scope

from nextbest.errors import InputError
from nextbest.serving.messages import RefusalError

TOKEN_VARIABLE = "NEXTBEST_TOKEN"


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
