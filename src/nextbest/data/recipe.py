"""The settings [[tables]] and [outcome], which say how a company's own tables complete a log."""

import re
from datetime import timedelta
from pathlib import Path
from typing import Annotated, Any, Self
from zoneinfo import available_timezones

from pydantic import AfterValidator, BeforeValidator, Field, PlainSerializer, model_validator

from nextbest.settings import Settings

SECONDS = {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86_400, "w": 604_800}
MOST_SECONDS = 100 * 365 * 86_400  # of a window
_PASSWORD = re.compile(r"(?<=://)([^:/]*):.*(?=@)|(?<=[?&])password=[^&]*&?", re.DOTALL)


def seconds_in(value: Any) -> Any:
    if not isinstance(value, str):
        return value.total_seconds() if isinstance(value, timedelta) else value
    if not (spelled := re.fullmatch(r"(\d*\.?\d+) ?([smhdw]?)", value.strip())):
        raise ValueError("write a time such as 90s, 15m, 2h or 7d")
    return float(spelled[1]) * SECONDS[spelled[2]]


def microseconds_in(window: str) -> int:
    return round(float(seconds_in(window)) * 1e6)


def split_names(value: Any) -> Any:
    if isinstance(value, str):
        return [name.strip() for name in value.split(",") if name.strip()]
    return value


def window(value: Any) -> str:
    text = f"{value.total_seconds():.0f}s" if isinstance(value, timedelta) else str(value).strip()
    if not (text[-1:].isalpha() and 0 < seconds_in(text) <= MOST_SECONDS):
        raise ValueError("write a time above 0 with its unit, such as 12h, 30d or 4w")
    return text.replace(" ", "")


def _sources(value: Any) -> tuple[str, ...]:
    """Paths become absolute, so that a run finds them from any folder."""
    each = value if isinstance(value, list | tuple) else [value]
    if not each or not all(isinstance(one, str | Path) for one in each):
        raise ValueError("a run keeps this, so name a file, a folder or a URL, and not a frame")
    return tuple(str(x) if "://" in str(x) else str(Path(x).expanduser().absolute()) for x in each)


def _without_passwords(sources: tuple[str, ...]) -> list[str]:
    return [_PASSWORD.sub(lambda found: found[1] or "", each) for each in sources]


def known_zone(name: str | None) -> str | None:
    if name is not None and name not in {"UTC", *available_timezones()}:
        raise ValueError('name a zone such as "UTC" or "Europe/Lisbon"')
    return name


Window = Annotated[str, BeforeValidator(window)]
Sources = Annotated[tuple[str, ...], BeforeValidator(_sources), PlainSerializer(_without_passwords)]


class Keyed(Settings):
    """A table whose rows belong to the log's by a key.

    Attributes:
        source: Any source of a table. A path starts at the config file.
        key: The column of ids.
        on: The log's name for that column, if it has another.
        where: Only rows with these values count, as in `{ status = "paid" }`.
        zone: That of times which state none. It is needed if only one side states zones.
        query: Selects the rows of a database. A URL's password is not kept, so use `PGPASSWORD`.
        encoding: That of a text file.
        date_format: Settles dates such as 03/04/2025.
        as_of: The log's column of decision times. It is filled in from `time` under `[columns]`.
    """

    source: Sources
    key: str
    on: str | None = None
    where: dict[str, bool | int | float | str] = Field(default_factory=dict)
    zone: Annotated[str | None, AfterValidator(known_zone)] = None
    query: str | None = None
    encoding: str | None = None
    date_format: str | None = None
    # The log's --time. It is kept here, since a run that is retrained on a journal has another.
    as_of: str | None = None


class Joined(Keyed):
    """Without `time` it has a row for each key. With it, its rows are events to be summarised.

    Attributes:
        time: The column of when each row happened.
        windows: Spans before a decision, such as "30d"; by default, all of the past.
        columns: Those to take. By default all are, or for events every quantity that is no id.
        name: How the names of its features begin.
    """

    time: str | None = None
    windows: Annotated[tuple[Window, ...], BeforeValidator(split_names)] = ()
    columns: Annotated[tuple[str, ...], BeforeValidator(split_names)] | None = None
    name: str | None = Field(None, min_length=1)

    @model_validator(mode="after")
    def _agree(self) -> Self:
        if self.windows and self.time is None:
            raise ValueError("windows need time, the column that says when each row happened")
        return self

    @property
    def title(self) -> str:
        queried = re.search(r"\bfrom\s+([\w.\"]+)", self.query or "", re.IGNORECASE)
        parts = (part.partition(".")[0] for part in reversed(Path(self.source[0]).parts))
        plain = next((part for part in parts if part and not set(part) & set("*?[")), "events")
        return self.name or (queried[1].split(".")[-1].strip('"') if queried else plain)


class Outcome(Keyed):
    """A decision's reward is the sum of `value` over the rows that follow it `within` a time.

    Attributes:
        time: The column of when each row happened.
        within: For how long after a decision a row counts, such as "14d".
        value: The column to sum. Without it, rows are counted.
        until: By when the table is complete; by default, its last time.
        name: That of the column it makes, if `[columns]` names no reward.
    """

    time: str
    within: Window
    value: str | None = None
    until: Annotated[str | None, BeforeValidator(lambda moment: moment and str(moment))] = (
        None  # by when the table is complete
    )
    name: str | None = None
