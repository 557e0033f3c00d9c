"""What every source is given, and how its name is shown."""

import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from nextbest.scratch import Scratch

_SCHEME = re.compile(r"(?:jdbc:)?([a-z][a-z0-9]+)(?:\+\w+)?://", re.IGNORECASE)
# Up to the last @ before any settings, since people leave / and @ in a password unescaped.
_IN_ADDRESS = re.compile(
    r"(?<=:/)(?P<before>/?[^:/]*:)(?P<secret>((?!/[^/?@]*\?\w+=).)*)(?=@)", re.DOTALL
)
# A key is a secret only among a URL's settings: store_key=5/ is an ordinary folder.
_IN_SETTING = re.compile(
    r"(?P<before>(password|pwd|secret|[?&;][\w-]*(token|signature|sig|key))\s*=\s*)"
    r"(?P<secret>'[^']*'|[^&\s]*)",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class Opening:
    encoding: str = "utf-8"
    query: str | None = None
    blank_rows: bool = False  # whether a row of blank cells counts, as it must for `predict`
    several: bool = False  # whether there are other sources; a shell makes many of one glob
    root: Path | None = None  # the folder that they all are partitions of
    scratch: Scratch = field(default_factory=Scratch)


def is_path(source: Any) -> bool:
    return isinstance(source, str | os.PathLike)


def scheme_of(source: Any) -> str | None:
    """Of a URL, without the driver that SQLAlchemy's form names."""
    found = _SCHEME.match(source) if isinstance(source, str) else None
    return found[1].lower() if found else None


def shown(source: Any) -> str:
    """A source's name for messages and reports, which never holds a password."""
    return _IN_ADDRESS.sub(r"\g<before>***", _IN_SETTING.sub(r"\g<before>***", str(source)))


def passwords_in(url: str) -> list[str]:
    found = (match for each in (_IN_ADDRESS, _IN_SETTING) for match in each.finditer(url))
    return [match["secret"] for match in found if match["secret"]]
