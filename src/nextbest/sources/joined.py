from typing import Any

from nextbest.errors import InputError
from nextbest.tables.table import Table


def joined(table: Table, journal: Any) -> Table:
    raise InputError(
        f"{journal.table.name} is a journal, but {table.name} is not. Read them apart."
    )
