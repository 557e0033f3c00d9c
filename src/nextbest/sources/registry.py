"""Open any source as a Table."""

from collections.abc import Callable
from typing import Any

from nextbest.errors import InputError
from nextbest.sources.files import open_files
from nextbest.sources.frames import open_frame
from nextbest.sources.journals import open_journal
from nextbest.tables.table import Table

# Each gives None for what is not its own. They are asked in this order.
SOURCES: tuple[Callable[[Any, str], Table | None], ...] = (open_journal, open_files, open_frame)


def open_table(source: Any, encoding: str = "utf-8") -> Table:
    for open_source in SOURCES:
        if (table := open_source(source, encoding)) is not None:
            return table
    raise InputError(
        f"A table is a path, or a Polars or pandas frame, not a {type(source).__name__}."
    )
