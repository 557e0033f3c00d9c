from nextbest.errors import InputError
from nextbest.tables.table import Table


def joined(table: Table, journal: Table) -> Table:
    raise InputError(f"{journal.name} is a journal, but {table.name} is not. Read them apart.")
