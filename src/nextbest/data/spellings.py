"""The ways that people write numbers, dates, labels and lists in cells.

Each spelling is read twice, by the same patterns: as a Polars expression for a column, and in plain
Python for one cell. Polars is far slower for one cell, and does not work in a forked process.
Property tests hold the two readings equal.
"""

import ast
import json
import math
import re
import unicodedata
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, date, datetime, time, timedelta
from functools import partial
from typing import Any, Literal

import numpy as np
import polars as pl

from nextbest.errors import InputError

SpelledKind = Literal["number", "boolean", "date"]  # the kinds of column that have spellings

# Blank in any column. The others are blank among numbers but can be real labels, as "None" is.
BLANK = ["", "N/A", "n/a", "#N/A", "NULL", "null", "NaN", "\\N", "<NA>"]
NO_VALUE = [*BLANK, "NA", "na", "N/a", "nan", "None", "none", "NaT", "-", "--", "\u2014", "?", "."]
TRUTHS = {"true": 1.0, "t": 1.0, "yes": 1.0, "y": 1.0, "1": 1.0, "1.0": 1.0}
TRUTHS |= {"false": 0.0, "f": 0.0, "no": 0.0, "n": 0.0, "0": 0.0, "0.0": 0.0}
MICROSECONDS_A_DAY = 86_400e6
CURRENCY = (
    "(US|R|A|C)?[$\u00a2-\u00a5\u058f\u060b\u09f2\u09f3\u0af1\u0bf9\u0e3f\u17db\u20a0-\u20c1]"
    r"|\b(USD|EUR|GBP|CHF|CAD|AUD|BRL|INR|JPY|SEK|NOK|DKK|PLN|ZAR|kr|z\u0142)\b"
)
ORNAMENT = rf"\s*({CURRENCY}|%)\s*"
IN_ACCOUNTS = r"^\((.*)\)$|^(.*\d)-$"  # how accountants write a minus
POINT, COMMA = "1,234.5", "1.234,5"
MARKS = {POINT: (".", ","), COMMA: (",", ".")}  # for decimals, and for thousands
# As ISO 8601, pandas and Python write a duration: a sign, days, hours, minutes and seconds.
DURATIONS = [
    r"^(-?)P(?:(\d+)D)?(?:T(?:(\d+)H)?(?:(\d+)M)?(?:(\d+\.?\d*)S)?)?$",
    r"^()(-?\d+) days?(?:,? \+?(\d+):(\d\d):(\d\d\.?\d*))?$",
]
SECONDS_IN = (86_400, 3600, 60, 1)
# Each leaves a date as its format and a clock describe it.
DATE_TIDYING = [
    (r"(\d)T(\d)", "${1} ${2}"),
    (r" ?(UTC|GMT|Z)$", ""),
    (r"^(Mon|Tue|Wed|Thu|Fri|Sat|Sun)[a-z]*,? ", ""),
    (r"(\d)(st|nd|rd|th)\b", "${1}"),
    (r"^(\d{4}-\d\d)$", "${1}-01"),
]
ZONE = r":\d\d(\.\d+)? ?(Z|UTC|GMT|[+-]\d\d(:?\d\d)?)\s*$"
ISO, ZONED = "%Y-%m-%d", " with a zone"  # the second ends the spelling of times that had one
SPREADSHEET_DAYS, SPREADSHEET_1970 = (10_000, 100_000), 25_569  # they count from the end of 1899

# These would be numbers, were they not in a column that is known to hold dates.
BARE_DAYS = ["%Y%m%d", "spreadsheet days"]
DAYS = ["%Y-%m-%d", "%Y/%m/%d", "%Y.%m.%d", "%d %b %Y", "%d %B %Y", "%d-%b-%Y", "%d-%b-%y"]
DAYS += ["%b %d, %Y", "%B %d, %Y", "%b %d %Y", "%d.%m.%Y", "%d.%m.%y"]
DAYS += [
    day.replace("/", mark)
    for day in ("%d/%m/%Y", "%m/%d/%Y", "%d/%m/%y", "%m/%d/%y")
    for mark in "/-"
]
CLOCKS = ["", " %H:%M:%S%.f", " %H:%M:%S%.f%#z", " %H:%M", " %H:%M%#z"]
CLOCKS += [" %I:%M %p", " %I:%M:%S %p"]

# A whole number with a point, or the apostrophe that keeps a spreadsheet from running text.
_PADDED = r"^(-?\d+)\.0+$|^'([=+\-@])"

_QUOTED = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""


def tidy(cell: pl.Expr, blanks: list[str]) -> pl.Expr:
    """Strip the spaces around text, and make it null if it is one of the `blanks`."""
    text = cell.str.strip_chars()
    return pl.when(~text.is_in(blanks)).then(text)


def label(cell: pl.Expr) -> pl.Expr:
    """A label as text, the same whether the file held 1, 1.0 or "1"."""
    return tidy(cell.cast(pl.String), BLANK).str.replace(_PADDED, "${1}${2}")


def label_of(value: Any) -> str:
    """`label`, for one Python value; blank is the empty text."""
    text = str(value).strip()
    if value is None or text in BLANK or value != value:
        return ""
    if text in ("True", "False") and not isinstance(value, str):
        return text.lower()
    return re.sub(_PADDED, r"\1\2", text) if text.endswith("0") or text[0] == "'" else text


def items(cell: pl.Expr, dtype: pl.DataType) -> pl.Expr:
    """A list of labels, from a list or from text such as a|b or ["a", "b"]."""
    if not dtype.is_nested():
        text = tidy(cell.cast(pl.String), BLANK)
        cell = text.map_batches(_split, pl.List(pl.String), is_elementwise=True)
    return cell.cast(pl.List(pl.String)).list.eval(label(pl.element())).list.drop_nulls()


def _split(texts: pl.Series) -> pl.Series:
    mark, printed = "\0", texts.filter(texts.str.starts_with("[")).unique()  # no label holds it
    marked = texts.str.replace_all("|", mark, literal=True)
    lists = {text.replace("|", mark): mark.join(items_of(text)) for text in printed}
    return (marked.replace(lists) if lists else marked).str.split(mark)


def items_of(value: Any) -> list[str]:
    """`items`, for one Python value."""
    if isinstance(value, str) and value.strip().startswith("[") and value.strip().endswith("]"):
        value = _printed(value.strip())
    elif isinstance(value, str) or not hasattr(value, "__iter__"):
        value = label_of(value).split("|")
    return [text for item in value if (text := label_of(item))]


def _printed(text: str) -> list[Any]:
    """A list as JSON, Python or NumPy prints it, or else as it is typed by hand."""
    with suppress(ValueError, RecursionError):
        return list(json.loads(text, parse_float=str))
    if re.fullmatch(rf"\[\s*(({_QUOTED})[\s,]*)+\]", text):
        with suppress(ValueError, SyntaxError):
            return [ast.literal_eval(each) for each in re.findall(_QUOTED, text)]
    return [item.strip().strip("\"'") for item in text.strip("[]").split(",")]


def days(moment: pl.Expr) -> pl.Expr:
    return moment.dt.epoch("us") / MICROSECONDS_A_DAY


def _plain(text: pl.Expr) -> pl.Expr:
    return text.cast(pl.Float64, strict=False)


def grouping(spelling: str) -> tuple[str, str]:
    """Patterns for the mark between thousands, and for a whole number that is spelled this way."""
    decimal, thousands = MARKS[spelling]
    group = rf"[{thousands}\s'\u2019]"
    whole = rf"([1-9]\d{{0,2}}({group}\d{{3}})+|[1-9]\d?({group}\d\d)+{group}\d{{3}}|\d*)"
    return group, rf"^[+-]?{whole}([{decimal}]\d*)?([eE][+-]?\d+)?$"


def _formatted(text: pl.Expr, spelling: str) -> pl.Expr:
    """A number as a spreadsheet shows it: grouped, with a currency or %, or in accounts' style."""
    group, whole = grouping(spelling)
    bare = text.str.normalize("NFKC").str.replace_all(ORNAMENT, "").str.replace("\u2212", "-")
    bare = bare.str.replace(IN_ACCOUNTS, "-${1}${2}")
    number = _plain(bare.str.replace_all(group, "").str.replace(",", "."))
    share = pl.when(text.str.ends_with("%")).then(100).otherwise(1)
    return pl.when(bare.str.contains(whole)).then(number / share)


def _duration(text: pl.Expr) -> pl.Expr:
    """Read a duration as seconds."""

    def read(pattern: str) -> pl.Expr:
        sign, *parts = (text.str.extract(pattern, at) for at in range(1, 6))
        seconds = pl.sum_horizontal(_plain(p) * n for p, n in zip(parts, SECONDS_IN, strict=True))
        return pl.when(sign == "-").then(-seconds).when(sign == "").then(seconds)

    return pl.when(text.str.contains(r"\d")).then(pl.coalesce(map(read, DURATIONS)))


def _truth(text: pl.Expr) -> pl.Expr:
    return text.str.to_lowercase().replace_strict(TRUTHS, default=None, return_dtype=pl.Float64)


def _date(text: pl.Expr, day: str) -> pl.Expr:
    return text.map_batches(partial(_dates, day=day), pl.Float64, is_elementwise=True)


def _dates(texts: pl.Series, day: str) -> pl.Series:
    """Read dates one format of clock at a time. One expression would try all on every cell."""
    clocks = CLOCKS if day in SPELLINGS or not re.search("%[HIT]", day) else [""]
    text, moment = pl.col("text"), pl.col("moment")
    tidied = text
    for pattern, better in DATE_TIDYING if len(clocks) > 1 else ():
        tidied = tidied.str.replace(pattern, better)
    cells = texts.to_frame("text").with_columns(tidied, moment=pl.lit(None, pl.Float64))
    day = day.replace(".%f", "%.f")  # Python's name for fractions of a second
    for clock in clocks:
        if cells["moment"].null_count() > texts.null_count():
            unread = pl.when(moment.is_null()).then(text)
            read = unread.str.to_datetime(day + clock, time_unit="us", strict=False, cache=False)
            cells = cells.with_columns(moment.fill_null(days(read)))
    # %Y also takes a two-digit year, and puts it in the first century.
    return cells.select(pl.when(moment > -300_000).then(moment)).to_series().alias(texts.name)


def _clock(text: pl.Expr) -> pl.Expr:
    """Seconds since midnight."""
    moment = pl.coalesce(text.str.to_time(clock.strip(), strict=False) for clock in CLOCKS[1:])
    return moment.cast(pl.Int64) / 1e9


def _spreadsheet_days(text: pl.Expr) -> pl.Expr:
    count = _plain(text)
    return pl.when(count.is_between(*SPREADSHEET_DAYS)).then(count - SPREADSHEET_1970)


# In order of preference. Each gives Float64, and null for a cell that is not spelled its way.
SPELLINGS: dict[str, tuple[SpelledKind, Callable[[pl.Expr], pl.Expr]]] = {
    "plain": ("number", _plain),
    **{marks: ("number", partial(_formatted, spelling=marks)) for marks in MARKS},
    "12:30": ("number", _clock),
    "duration": ("number", _duration),
    "yes/no": ("boolean", _truth),
    **{day: ("date", partial(_date, day=day)) for day in [*DAYS, "%Y%m%d"]},
    "spreadsheet days": ("date", _spreadsheet_days),
}


def spelled(cell: pl.Expr, spelling: str) -> pl.Expr:
    """Read text as numbers in this spelling. One that SPELLINGS lacks is the format of a date."""
    spelling, text = spelling.removesuffix(ZONED), tidy(cell, NO_VALUE)
    return SPELLINGS[spelling][1](text) if spelling in SPELLINGS else _date(text, spelling)


def kind_of(spelling: str) -> SpelledKind:
    return SPELLINGS[spelling][0] if spelling in SPELLINGS else "date"


def date_spelling(given: str) -> str:
    """--date-format, given as strptime takes it or as DD/MM/YYYY."""
    day = given.strip()
    if "%" not in day:
        codes = {"YYYY": "%Y", "YY": "%y", "MM": "%m", "M": "%m", "DD": "%d", "D": "%d"}
        day = re.sub("|".join(codes), lambda code: codes[code[0]], day.upper().partition(" H")[0])
    if not all(re.search(f"%[{part}]", day) for part in ("Yy", "mbB", "d")) or re.search(
        "%([^YymbBdHIMSfpzTaA]|$)", day
    ):
        raise InputError(
            f'--date-format "{given}" is not the format of a date. Write it as %d/%m/%Y or as '
            "DD/MM/YYYY; a time of day may follow the date without being named."
        )
    return next((known for known in DAYS if day.startswith(f"{known} %")), day)


def zone_note(name: str, zoned: bool) -> str:
    """Word the warning for a time with a zone where the log's had none, or the reverse."""
    found = "has a time zone" if zoned else "has no time zone"
    return (
        f'"{name}" {found}, but the policy expects times with{"out" * zoned} one. A time with a '
        "zone is moved to UTC, and one without is taken as it stands. Send times as the log had "
        "them."
    )


# The rest reads one cell by the same patterns, in plain Python.

_PLAIN = re.compile(r"-?\d+(\.\d+)?", re.ASCII)
_CLOCK = re.compile(
    r"(?:^| )(\d\d?):([0-5]?\d)(?::([0-5]\d(?:\.\d+)?))? ?([AP]M)? ?(?:([+-])(\d\d):?(\d\d)?)?$",
    re.ASCII | re.IGNORECASE,
)


def is_blank(value: Any) -> bool:
    if isinstance(value, str):
        return value.strip() in NO_VALUE
    return value is None or type(value).__name__ in ("NAType", "NaTType") or value != value


def parse_number(spelling: str | None, value: Any) -> float:
    """Read one cell as a number, trying the given spelling first. A blank is NaN."""
    if isinstance(value, float | int):
        return float(value)
    if is_blank(value):
        return math.nan
    if isinstance(value, np.timedelta64):
        return float(value / np.timedelta64(1, "s"))
    if isinstance(value, timedelta):
        return value.total_seconds()
    if isinstance(value, time):
        return 3600 * value.hour + 60 * value.minute + value.second + value.microsecond / 1e6
    if isinstance(value, np.datetime64):
        raise TypeError(value)
    if not isinstance(value, str):
        return float(value)
    text = value.strip()
    if spelling in (None, "plain") and _PLAIN.fullmatch(text):
        return float(text)
    if (truth := TRUTHS.get(text.lower())) is not None:
        return truth
    for way in (spelling, *_NUMBER_PARSERS):
        if way in _NUMBER_PARSERS:
            with suppress(ValueError):
                return _NUMBER_PARSERS[way](text)
    raise ValueError(text)


def _parse_plain(text: str) -> float:
    if "_" in text or not text.isascii():  # Python alone takes these
        raise ValueError(text)
    return float(text)


def _parse_formatted(spelling: str, text: str) -> float:
    group, whole = grouping(spelling)
    bare = re.sub(ORNAMENT, "", unicodedata.normalize("NFKC", text))
    bare = re.sub(IN_ACCOUNTS, r"-\1\2", bare.replace("\u2212", "-"))
    if not re.match(whole, bare):
        raise ValueError(text)
    return _parse_plain(re.sub(group, "", bare).replace(",", ".")) / (
        100 if text.endswith("%") else 1
    )


def _parse_clock(text: str) -> float:
    """Seconds since midnight, as the clock stands."""
    if not (found := _CLOCK.fullmatch(text)) or int(found[1]) > (12 if found[4] else 23):
        raise ValueError(text)
    hour, minute, second, half = found.groups("0")[:4]
    hours_in = int(hour) % 12 + 12 * (half.upper() == "PM") if found[4] else int(hour)
    return 3600 * hours_in + 60 * int(minute) + float(second)


def _in_utc(clock: re.Match[str]) -> float:
    sign, hours, minutes = clock.groups("0")[4:]
    offset = (3600 * int(hours) + 60 * int(minutes)) * (-1 if sign == "-" else 1)
    return _parse_clock(clock[0].strip()) - offset


def parse_duration(text: str) -> float:
    for pattern in DURATIONS:
        if (found := re.match(pattern, text)) and any(found.groups()[1:]):
            parts = zip(found.groups("0")[1:], SECONDS_IN, strict=True)
            return sum(float(part) * unit for part, unit in parts) * (-1 if found[1] else 1)
    raise ValueError(text)


# By their names in SPELLINGS.
_NUMBER_PARSERS: dict[str | None, Callable[[str], float]] = {
    "plain": _parse_plain,
    **{marks: partial(_parse_formatted, marks) for marks in MARKS},
    "12:30": _parse_clock,
    "duration": parse_duration,
}


def parse_date(spelling: str | None, value: Any) -> float:
    """Read one cell as days since 1970, trying the given spelling first. A blank is NaN."""
    if is_blank(value):
        return math.nan
    if isinstance(value, date):
        return _days_of(value if isinstance(value, datetime) else datetime.combine(value, time()))
    text = str(value).strip()
    if spelling not in (None, ISO) and (own := _parse_day(text, str(spelling))) is not None:
        return own
    with suppress(ValueError):
        return _days_of(datetime.fromisoformat(text))
    # As in a table, any other spelling will do, unless it could be read two ways.
    (found,) = {_parse_day(text, way) for way in (*DAYS, *BARE_DAYS)} - {None}
    return float(found or 0)


def _parse_day(text: str, spelling: str) -> float | None:
    with suppress(ValueError):
        if spelling == "spreadsheet days":
            low, high = SPREADSHEET_DAYS
            return float(text) - SPREADSHEET_1970 if low <= float(text) <= high else None
        if re.search("%[HIT]", spelling):
            return _days_of(datetime.strptime(text, spelling.replace("%T", "%H:%M:%S")))
        for pattern, tidied in DATE_TIDYING:
            text = re.sub(pattern, re.sub(r"\$\{(\d)\}", r"\\g<\1>", tidied), text, count=1)
        clock = _CLOCK.search(text)
        day = datetime.strptime(text[: clock.start()] if clock else text, spelling)
        if spelling != "%Y%m%d" or len(text.split()[0]) == 8:
            return _days_of(day + timedelta(seconds=_in_utc(clock) if clock else 0))
    return None


def _days_of(moment: datetime) -> float:
    return float(moment.replace(tzinfo=moment.tzinfo or UTC).timestamp() / 86_400)
