"""The ways that people write values in cells, each as a Polars expression over text."""

import re
from collections.abc import Callable
from functools import partial
from typing import Any

import polars as pl

from nextbest.tables.layout import Kind

# Blank in any column. The others are blank among numbers but can be real labels, as "None" is.
BLANK = ["", "N/A", "n/a", "#N/A", "NULL", "null", "NaN", "\\N", "<NA>"]
NO_VALUE = [*BLANK, "NA", "na", "N/a", "nan", "None", "none", "NaT", "-", "--", "\u2014", "?", "."]
TRUTHS = {"true": 1.0, "t": 1.0, "yes": 1.0, "y": 1.0, "1": 1.0, "1.0": 1.0}
TRUTHS |= {"false": 0.0, "f": 0.0, "no": 0.0, "n": 0.0, "0": 0.0, "0.0": 0.0}
MICROSECONDS_A_DAY = 86_400e6
CURRENCY = (
    r"(US|R|A|C)?\p{Sc}|\b(USD|EUR|GBP|CHF|CAD|AUD|BRL|INR|JPY|SEK|NOK|DKK|PLN|ZAR|kr|z\u0142)\b"
)

# These would be numbers, were they not in a column that is known to hold dates.
BARE_DAYS = ["%Y%m%d", "spreadsheet days"]
DAYS = ["%Y-%m-%d", "%Y/%m/%d", "%Y.%m.%d", "%d %b %Y", "%d %B %Y", "%d-%b-%Y", "%d-%b-%y"]
DAYS += ["%b %d, %Y", "%B %d, %Y", "%b %d %Y", "%d.%m.%Y", "%d.%m.%y"]
DAYS += [
    day.replace("/", mark)
    for day in ("%d/%m/%Y", "%m/%d/%Y", "%d/%m/%y", "%m/%d/%y")
    for mark in "/-"
]
CLOCKS = ["", " %H:%M:%S%.f", " %H:%M:%S%.f%#z", " %H:%M", " %I:%M %p", " %I:%M:%S %p"]

# A whole number with a point, or the apostrophe that keeps a spreadsheet from running text.
_PADDED = r"^(-?\d+)\.0+$|^'([=+\-@])"


def tidy(cell: pl.Expr, blanks: list[str]) -> pl.Expr:
    text = cell.str.strip_chars()
    return pl.when(~text.is_in(blanks)).then(text)


def label(cell: pl.Expr) -> pl.Expr:
    """A label as text, the same whether the file held 1, 1.0 or "1"."""
    return tidy(cell.cast(pl.String), BLANK).str.replace(_PADDED, "${1}${2}")


def label_of(value: Any) -> str:
    """`label`, for one Python value; blank is the empty text."""
    text = str(value).strip()
    if value is None or value != value or text in BLANK:
        return ""
    if text in ("True", "False") and not isinstance(value, str):
        return text.lower()
    return re.sub(_PADDED, r"\1\2", text) if text.endswith("0") or text[0] == "'" else text


def items(cell: pl.Expr, dtype: pl.DataType) -> pl.Expr:
    """A list of labels, from a list or from text such as a|b or ["a", "b"]."""
    if not dtype.is_nested():
        text = tidy(cell.cast(pl.String), BLANK)
        printed = text.str.strip_chars("[]").str.replace_all("[\"']", "").str.split(",")
        cell = pl.when(text.str.contains(r"^\[.*\]$")).then(printed).otherwise(text.str.split("|"))
    return cell.cast(pl.List(pl.String)).list.eval(label(pl.element())).list.drop_nulls()


def items_of(value: Any) -> list[str]:
    """`items`, for one Python value."""
    if isinstance(value, str) and value.strip().startswith("[") and value.strip().endswith("]"):
        value = re.sub("[\"']", "", value.strip().strip("[]")).split(",")
    elif isinstance(value, str) or not hasattr(value, "__iter__"):
        value = label_of(value).split("|")
    return [text for item in value if (text := label_of(item))]


def days(moment: pl.Expr) -> pl.Expr:
    return moment.dt.epoch("us") / MICROSECONDS_A_DAY


def _plain(text: pl.Expr) -> pl.Expr:
    return text.cast(pl.Float64, strict=False)


def _dressed(text: pl.Expr, decimal: str, thousands: str) -> pl.Expr:
    """A number as a spreadsheet shows it: grouped, with a currency or %, or in accounts' style."""
    bare = (
        text.str.normalize("NFKC")
        .str.replace_all(rf"\s*({CURRENCY}|%)\s*", "")
        .str.replace("\u2212", "-")
    )
    bare = bare.str.replace(r"^\((.*)\)$|^(.*\d)-$", "-${1}${2}")
    group = rf"[{thousands}\s'\u2019]"
    whole = rf"([1-9]\d{{0,2}}({group}\d{{3}})+|[1-9]\d?({group}\d\d)+{group}\d{{3}}|\d*)"
    fits = bare.str.contains(rf"^[+-]?{whole}([{decimal}]\d*)?([eE][+-]?\d+)?$")
    number = _plain(bare.str.replace_all(group, "").str.replace(decimal, ".", literal=True))
    return pl.when(fits).then(number / pl.when(text.str.ends_with("%")).then(100).otherwise(1))


def _truth(text: pl.Expr) -> pl.Expr:
    return text.str.to_lowercase().replace_strict(TRUTHS, default=None, return_dtype=pl.Float64)


def _date(text: pl.Expr, day: str) -> pl.Expr:
    text = text.str.replace(r"(\d)T(\d)", "${1} ${2}").str.replace(r" ?(UTC|GMT|Z)$", "")
    text = text.str.replace(r"^(Mon|Tue|Wed|Thu|Fri|Sat|Sun)[a-z]*,? ", "")
    text = text.str.replace(r"(\d)(st|nd|rd|th)\b", "${1}").str.replace(r"^\d{4}-\d\d$", "${0}-01")
    moment = pl.coalesce(
        days(text.str.to_datetime(day + clock, time_unit="us", strict=False, cache=False))
        for clock in CLOCKS
    )
    # %Y also takes a two-digit year, and puts it in the first century.
    return pl.when(moment > -300_000).then(moment)


def _clock(text: pl.Expr) -> pl.Expr:
    """Seconds since midnight."""
    moment = pl.coalesce(text.str.to_time(clock.strip(), strict=False) for clock in CLOCKS[1:])
    return moment.cast(pl.Int64) / 1e9


def _spreadsheet_days(text: pl.Expr) -> pl.Expr:
    """Spreadsheets count days from the end of 1899."""
    count = _plain(text)
    return pl.when(count.is_between(10_000, 100_000)).then(count - 25_569)


# In order of preference. Each gives Float64, and null for a cell that is not spelled its way.
SPELLINGS: dict[str, tuple[Kind, Callable[[pl.Expr], pl.Expr]]] = {
    "plain": ("number", _plain),
    "1,234.5": ("number", partial(_dressed, decimal=".", thousands=",")),
    "1.234,5": ("number", partial(_dressed, decimal=",", thousands=".")),
    "12:30": ("number", _clock),
    "yes/no": ("boolean", _truth),
    **{day: ("date", partial(_date, day=day)) for day in [*DAYS, "%Y%m%d"]},
    "spreadsheet days": ("date", _spreadsheet_days),
}


def spelled(cell: pl.Expr, spelling: str) -> pl.Expr:
    return SPELLINGS[spelling][1](tidy(cell, NO_VALUE))
