"""A service's journal as a table. A run folder stands for the journal that it holds."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from nextbest.errors import InputError
from nextbest.journal.format import FILE_NAME, is_journal
from nextbest.journal.log import read_journal
from nextbest.journal.sqlite import SIDE_FILES
from nextbest.journal.table import JournalTable, open_journals
from nextbest.logs.log import Log
from nextbest.sources.files import paths_of
from nextbest.sources.folders import DELTA_LOG
from nextbest.sources.opening import is_path, scheme_of
from nextbest.tables.columns import Columns
from nextbest.tables.layout import Kind


@dataclass(frozen=True)
class JournalOrigin:
    journal: JournalTable
    knows_all = True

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


def journal_paths(source: Any) -> list[Path]:
    """The journals that a source names, or none if it is any other table."""
    if not is_path(source) or scheme_of(source):
        return []
    folder = Path(source).expanduser()
    if (folder / DELTA_LOG).is_dir() or (folder.is_dir() and not (folder / FILE_NAME).is_file()):
        return []
    paths = paths_of(folder / FILE_NAME if folder.is_dir() else source)
    journals = [path for path in paths if is_journal(path)]
    beside = {f"{path}{suffix}" for path in journals for suffix in ("", *SIDE_FILES)}
    if journals and (others := [path for path in paths if str(path) not in beside]):
        raise InputError(
            f"{journals[0]} is a journal, but {others[0]} is not. Name them as two sources."
        )
    return journals


def open_journal(name: str, paths: Sequence[Path], date_format: str | None) -> JournalOrigin:
    journal = open_journals(name, paths)
    pieces = tuple(replace(piece, settled=True) for piece in journal.table.pieces)
    table = replace(journal.table, pieces=pieces, date_format=date_format)
    return JournalOrigin(replace(journal, table=table))
