"""The errors and findings that users see, and helpers for wording them."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from difflib import get_close_matches
from typing import Literal

QUOTED = re.compile(r'("[^"]*")')


class InputError(ValueError):
    """Bad input or usage. The message gives the place, the cause and the way out.

    Example:
        >>> try:
        ...     nextbest.load("nowhere")
        ... except nextbest.InputError as error:
        ...     print(error)
        nowhere is not a folder. Name the folder that was given as --out.
    """


class TrainingError(InputError):
    """Learning could not go on with these settings, as when the loss diverges."""


class NotYetError(InputError):
    """A journal holds nothing to learn from, which time may mend."""


def listing(names: Iterable[object], most: int = 12) -> str:
    """Names for a message, cut short where there are many."""
    shown = [f'"{name}"' for name in names]
    rest = f" and {len(shown) - most:,} more" if len(shown) > most else ""
    return ", ".join(shown[:most]) + rest


def suggestion(name: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest known name, or else lists them."""
    folded = {other.casefold(): other for other in known}
    if near := get_close_matches(name.casefold(), folded, n=1):
        return f'Did you mean "{folded[near[0]]}"?'
    return f"Choose from {listing(folded.values())}." if folded else ""


def outside_quotes(text: str, changes: Mapping[str, str]) -> str:
    """Replace each pattern in turn. Quoted text is the user's own, and stays as it is."""
    pieces = QUOTED.split(text)
    for pattern, plain in changes.items():
        pieces[::2] = [re.sub(pattern, plain, piece) for piece in pieces[::2]]
    return "".join(pieces)


def in_rows(text: str) -> str:
    """Reword for a log of single decisions, whose users know rows."""
    return outside_quotes(text, {r"\b([Aa])n episode": r"\1 row", r"(?<![\w-])episode": "row"})


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" + ("" if count == 1 else "s")


@dataclass(frozen=True)
class Finding:
    """Something found in a log. Code goes by its `kind`, and the `message` is for people alone.

    Its `effect` is one of three. A "remark" cannot change the verdict. What is "decided" has been
    acted on, and its message names the flag that overrules it. A "doubt" makes the verdict
    `unclear`, with its message as the reason.
    """

    kind: str
    message: str
    column: str | None = None
    effect: Literal["remark", "decided", "doubt"] = "remark"


@dataclass(frozen=True)
class Decided:
    """What nextbest decided about a log by itself, as users see it."""

    kind: str
    column: str | None
    message: str
