"""Write a campaign's list to a table in SQLite or PostgreSQL, beside those of other campaigns.

Only the rows of that same campaign are ever replaced, and in the one transaction.
"""

import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import polars as pl

from nextbest import memory
from nextbest.errors import InputError, listing
from nextbest.journal.format import is_journal, json_cells
from nextbest.journal.sqlite import is_database
from nextbest.outputs import check_file
from nextbest.sources.databases import LOCK_SECONDS, POSTGRES, postgres, quoted, sqlite_path
from nextbest.sources.pieces import scheme_of, shown

CAMPAIGN = "campaign"
TYPES = {pl.Boolean: "BOOLEAN", pl.Int64: "BIGINT", pl.Float64: "DOUBLE PRECISION"}


@dataclass(frozen=True)
class ListTable:
    database: str
    name: str  # in PostgreSQL, it may follow its schema's and a dot

    @property
    def _is_postgres(self) -> bool:
        return scheme_of(self.database) in POSTGRES

    @property
    def _sql_name(self) -> str:
        return ".".join(map(quoted, self.name.split(".", 1) if self._is_postgres else [self.name]))

    def check(self, columns: Sequence[str]) -> None:
        """Refuse a database that cannot be reached, or a table that holds something else."""
        if CAMPAIGN in map(str.casefold, columns):
            raise InputError(f'A list\'s table has its own "{CAMPAIGN}". Rename that column.')
        if self._is_postgres or self._file().exists():
            with self._opened() as cursor:
                self._is_there(cursor, columns)

    def write(self, campaign: str, rows: pl.DataFrame) -> None:
        rows = rows.select(pl.lit(campaign).alias(CAMPAIGN), *map(_plain, rows.schema.items()))
        table, names = self._sql_name, ", ".join(map(quoted, rows.columns))
        with self._opened() as cursor:
            if not self._is_there(cursor, rows.columns[1:]):
                typed = (
                    f"{quoted(n)} {TYPES.get(type(t), 'TEXT')}" for n, t in rows.schema.items()
                )
                cursor.execute(f"CREATE TABLE {table} ({', '.join(typed)})")
            mark = "$1" if self._is_postgres else "?"
            cursor.execute(f"DELETE FROM {table} WHERE {CAMPAIGN} = {mark}", self._bound(campaign))
            for batch in rows.iter_slices(memory.SMALL_BATCH // rows.width):
                if self._is_postgres:
                    listed = f"json_populate_recordset(NULL::{table}, $1::json)"
                    values = self._bound(batch.write_json())
                    cursor.execute(
                        f"INSERT INTO {table} ({names}) SELECT {names} FROM {listed}", values
                    )
                else:
                    marks = ", ".join("?" * rows.width)
                    cursor.executemany(
                        f"INSERT INTO {table} ({names}) VALUES ({marks})", batch.rows()
                    )

    def _bound(self, text: str) -> Any:
        return pl.DataFrame([[text]]) if self._is_postgres else (text,)

    def _is_there(self, cursor: Any, columns: Sequence[str]) -> bool:
        if self._is_postgres:
            listed = "SELECT attname::text FROM pg_attribute WHERE attrelid = to_regclass($1)"
            cursor.execute(
                f"{listed} AND attnum > 0 AND NOT attisdropped", self._bound(self._sql_name)
            )
            held = pl.DataFrame(cursor.fetch_arrow()).to_series().to_list()
        else:
            found = cursor.execute("SELECT name FROM pragma_table_info(?)", (self.name,))
            held = [name for (name,) in found]
        if held and (lacking := [name for name in (CAMPAIGN, *columns) if name not in held]):
            raise InputError(
                f'{shown(self.database)}: the table "{self.name}" has no {listing(lacking)}, so it '
                "does not hold such lists. Add what it lacks, or name another --table."
            )
        return bool(held)

    def _file(self) -> Path:
        path = sqlite_path(self.database)
        if is_journal(path):
            raise InputError(f"{path} is a journal, which takes no tables. Name another database.")
        return path if is_database(path) else check_file(path, lambda _: False)

    @contextmanager
    def _opened(self) -> Iterator[Any]:
        """A cursor, in a transaction that commits if the block ends well."""
        if self._is_postgres:
            with postgres(self.database, "Correct --table, or this user's rights on it") as cursor:
                cursor.execute("BEGIN")
                yield cursor
                cursor.execute("COMMIT")
            return
        (path := self._file()).parent.mkdir(parents=True, exist_ok=True)
        try:
            with closing(sqlite3.connect(path, LOCK_SECONDS, isolation_level=None)) as link, link:
                yield link.execute("BEGIN IMMEDIATE")
        except sqlite3.Error as error:
            raise InputError(
                f"{path}: {error}. Check the file, its table and the free space."
            ) from None


def _plain(column: tuple[str, pl.DataType]) -> pl.Expr:
    """As one of TYPES, or else as text."""
    name, dtype = column
    cell = pl.col(name)
    if dtype.is_nested():
        return json_cells(cell).alias(name)
    if dtype.is_integer() and dtype not in (pl.Int128, pl.UInt64):
        return cell.cast(pl.Int64)
    return cell if dtype == pl.Boolean else cell.cast(pl.Float64 if dtype.is_float() else pl.String)
