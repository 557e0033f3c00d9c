"""A service's journal as a table. A run folder stands for the journal that it holds."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from nextbest.errors import InputError
from nextbest.journal.format import FILE_NAME, is_journal
from nextbest.journal.sqlite import SIDE_FILES
from nextbest.journal.table import JournalTable, open_journals
from nextbest.sources.files import paths_of
from nextbest.sources.folders import DELTA_LOG
from nextbest.sources.layouts import below
from nextbest.sources.opening import is_path, scheme_of
from nextbest.tables.table import Table


@dataclass(frozen=True)
class JournalOrigin:
    """What a table that holds a journal's rows was made from."""

    journal: JournalTable
    beside: Table | None = None  # the other sources, whose rows come first

    @property
    def roles(self) -> Mapping[str, str]:
        return self.journal.names


def origin_of(table: Table) -> JournalOrigin | None:
    return table.origin if isinstance(table.origin, JournalOrigin) else None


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


def journal_table(
    name: str, paths: Sequence[Path], date_format: str | None, beside: Table | None
) -> Table:
    """Open journals as one table, below the rows of any other sources."""
    journal = open_journals(name, paths)
    journal = replace(journal, table=replace(journal.table, date_format=date_format))
    table = journal.table if beside is None else below(beside.flattened(), journal.table)
    return replace(table, origin=JournalOrigin(journal, beside))
