"""The first visible sheet of a workbook, as text.py gives a text file."""

from pathlib import Path

import polars as pl

from nextbest.errors import InputError
from nextbest.sources.text import PREVIEW_ROWS, Sheet, header_row, refuse_total


def scan_workbook(path: Path, name: str) -> Sheet:
    import fastexcel

    try:
        book = fastexcel.read_excel(path)
        sheets = (book.load_sheet(n, header_row=None, skip_rows=0) for n in book.sheet_names)
        if (sheet := next((each for each in sheets if each.visible == "visible"), None)) is None:
            raise InputError(f"{name} has no visible sheet. Unhide the one that holds the table.")
        top = pl.DataFrame(sheet).head(PREVIEW_ROWS).cast(pl.String).fill_null("").rows()
        above = header_row(top, name) + 1
        typed, texts = (
            pl.DataFrame(
                book.load_sheet(
                    sheet.name, header_row=None, skip_rows=above, schema_sample_rows=None, dtypes=to
                )
            )
            for to in (None, "string")
        )
    except fastexcel.FastExcelError as error:
        cause = str(error).splitlines()[0]
        raise InputError(f"{name} is not a readable workbook ({cause}). Save it again.") from None
    rows = pl.DataFrame([_with_words(*pair) for pair in zip(typed, texts, strict=True)])
    for last in rows.tail(1).cast(pl.String).fill_null("").rows():
        refuse_total(name, top[above:], last)
    return Sheet(rows.lazy(), list(top[above - 1]), above)


def _with_words(typed: pl.Series, texts: pl.Series) -> pl.Series:
    """Among numbers, fastexcel drops words such as None, which may be labels. Its text rounds."""
    if typed.null_count() <= texts.null_count():
        return typed
    return pl.select(pl.coalesce(typed.cast(pl.String), texts)).to_series()
