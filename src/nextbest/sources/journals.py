"""A service's journal as a table. A run folder stands for the journal that it holds."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from nextbest.errors import InputError
from nextbest.journal.format import FILE_NAME, is_database
from nextbest.journal.log import read_journal
from nextbest.journal.table import Journal, open_journals
from nextbest.logs.log import Log
from nextbest.sources.files import is_path, paths_of
from nextbest.tables.columns import Columns
from nextbest.tables.layout import Kind
from nextbest.tables.table import Table


@dataclass(frozen=True)
class JournalOrigin:
    journal: Journal

    @property
    def roles(self) -> Mapping[str, str]:
        return self.journal.names

    @property
    def has_items(self) -> bool:
        return self.journal.actions.items() is not None

    def read_log(
        self, given: Columns, kinds: Mapping[str, Kind], spellings: Mapping[str, str], items: Any
    ) -> Log:
        log = read_journal(self.journal, given, kinds, spellings, items)
        return replace(log, table=replace(log.table, origin=self))


def open_journal(source: Any, encoding: str) -> Table | None:
    if not is_path(source):
        return None
    inside = Path(source).expanduser() / FILE_NAME
    paths = paths_of(inside if inside.is_file() else source)
    if not (journals := [path for path in paths if is_database(path)]):
        return None
    beside = {f"{path}{suffix}" for path in journals for suffix in ("", "-wal", "-shm")}
    if others := [path for path in paths if str(path) not in beside]:
        raise InputError(f"{journals[0]} is a journal, but {others[0]} is not. Read them apart.")
    journal = open_journals(str(source), journals)
    return replace(journal.table, origin=JournalOrigin(journal))
