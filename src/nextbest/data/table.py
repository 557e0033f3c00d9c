"""Any source of rows as one lazy frame that can say where each row came from."""

from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from functools import cached_property
from itertools import accumulate
from typing import NoReturn, Protocol, Self

import numpy as np
import polars as pl

from nextbest import memory
from nextbest.data.layout import MOST_COLUMNS, MOST_NESTING, ROW
from nextbest.errors import InputError, suggestion
from nextbest.files import Scratch
from nextbest.progress import advance

PREVIEW_ROWS = 2_000
WIDE, GROUP = 500, 100  # columns; see `in_groups`

Fault = Callable[[], str | None]  # looks for the row that keeps a file from being parsed


@dataclass(frozen=True, eq=False)
class Piece:
    """One file of a table, or the rows of one frame or query."""

    name: str
    frame: pl.LazyFrame
    rows: int
    above: int = 0  # the header and any title, so that row numbers are a spreadsheet's
    typed: bool = True  # whether the format tells numbers from text
    separator: str = ""
    fault: Fault | None = None
    sparse: bool = False  # whether a column that it lacks is only blank, as in JSON Lines
    settled: bool = False  # whether its rewards have had their wait, as a journal sees to itself
    gaps: tuple[int, ...] = ()  # rows that are only empty lines
    empty: bool = False  # whether it lacks even a header, as the output of an idle task does
    copies: np.ndarray | None = None  # under --count, how many rows it has up to each of its own
    # For a column whose file stored codes for its labels: each label's code.
    codes: Mapping[str, Mapping[str, float]] = field(default_factory=dict)


class Origin(Protocol):
    """A source that knows what its columns mean, as a journal does."""

    @property
    def roles(self) -> Mapping[str, str]:
        """The column that has each role."""


@dataclass(frozen=True)
class Table:
    """The raw cells of a source, as a lazy frame over its pieces. Nothing is typed yet."""

    name: str
    frame: pl.LazyFrame  # the named columns, and ROW
    pieces: tuple[Piece, ...]
    scratch: Scratch = field(default_factory=Scratch)
    origin: Origin | None = None
    date_format: str | None = None  # settles dates that could be read two ways

    @classmethod
    def of_frame(cls, name: str, rows: pl.DataFrame) -> Self:
        """Make a table of a frame that nextbest made, whose names need no checks."""
        frame = rows.lazy().with_row_index(ROW).cast({ROW: pl.Int64})
        return cls(name, frame, (Piece(name, rows.lazy(), len(rows)),))

    @cached_property
    def schema(self) -> dict[str, pl.DataType]:
        return {name: kind for name, kind in self.frame.collect_schema().items() if name != ROW}

    @property
    def rows(self) -> int:
        return sum(piece.rows for piece in self.pieces)

    @property
    def typed(self) -> bool:
        return all(piece.typed for piece in self.pieces)

    def place(self, row: int) -> str:
        """Return the file and row number of a ROW value, as a user would look it up."""
        index = bisect_right(self.starts, row) - 1
        piece = self.pieces[index]
        row -= self.starts[index]
        row = row if piece.copies is None else int(piece.copies.searchsorted(row, "right"))
        return f"{piece.name}, row {row + piece.above + 1:,}"

    @property
    def starts(self) -> list[int]:
        """The first ROW of each piece."""
        return list(accumulate((piece.rows for piece in self.pieces[:-1]), initial=0))

    @property
    def piece_number(self) -> pl.Expr:
        """The piece that each row came from."""
        later = np.array(self.starts[1:], np.int64)
        return pl.col(ROW).map_batches(
            lambda rows: pl.Series(later.searchsorted(rows.to_numpy(), "right"), dtype=pl.Int64),
            pl.Int64,
            is_elementwise=True,
        )

    def within(self, pieces: Iterable[Piece]) -> pl.Expr:
        """Return whether each row comes from one of these pieces."""
        return self.piece_number.is_in([self.pieces.index(piece) for piece in pieces])

    def refuse(self, row: int, message: str) -> NoReturn:
        raise InputError(f"{self.place(row)}: {message}")

    def forbid(
        self, frame: pl.DataFrame | pl.LazyFrame, wrong: pl.Expr, message: str, **cells: pl.Expr
    ) -> None:
        """Refuse the first row where `wrong` holds. `<name>` in the message shows a cell."""
        offending = self.collect(
            frame.lazy().filter(wrong).select(ROW, **cells).bottom_k(1, by=ROW)
        )
        for row in offending.iter_rows(named=True):
            for name in cells:
                shown = "blank" if row[name] is None else str(row[name])[:80]
                message = message.replace(f"<{name}>", shown)
            self.refuse(row[ROW], message)

    def collect(self, query: pl.LazyFrame) -> pl.DataFrame:
        with self._reading():
            return query.collect(engine="streaming")

    def batches(self, query: pl.LazyFrame, phase: str) -> Iterator[pl.DataFrame]:
        """Yield a query's rows in order. There is always a first batch, if only an empty one."""
        size, done = max(1, int(memory.BATCH / self.cells_a_row(query))), 0
        if self.rows <= size:
            yield self.collect(query)
            return
        # Polars queues dozens of its own chunks for each thread, so they must be small.
        queued = max(100, size // (4 * pl.thread_pool_size()))
        with self._reading(), pl.Config(streaming_chunk_size=queued):
            for batch in query.collect_batches(chunk_size=size):
                advance(phase, done := done + len(batch), self.rows)
                yield batch

    def in_groups(self, names: Sequence[str]) -> Iterator[tuple["Table", Sequence[str]]]:
        """Tables that between them hold these columns, for work that queries each column alone.

        Polars takes time in proportion to a table's width to plan any query. So the columns of a
        wide table are copied out, a group at a time.
        """
        if len(self.schema) <= WIDE or len(names) <= GROUP:
            yield self, names
            return
        for start in range(0, len(names), GROUP):
            group, copy = names[start : start + GROUP], self.scratch.file(".arrow")
            with self._reading():
                self.frame.select(ROW, *group).sink_ipc(copy)
            yield replace(self, frame=pl.scan_ipc(copy, glob=False)), group
            copy.unlink()

    def _reading(self) -> AbstractContextManager[None]:
        return reading(self.name, {piece.name: piece.fault for piece in self.pieces})

    def cells_a_row(self, query: pl.LazyFrame) -> float:
        """Estimate a row's size in 8-byte cells, of which a long list or text takes many."""
        schema = query.collect_schema()
        sized = [name for name, dtype in schema.items() if not dtype.is_numeric()]
        if self.rows <= PREVIEW_ROWS or not sized:
            return len(schema)
        # Only these columns, since a preview of Parquet decodes a whole row group.
        preview = self.collect(query.select(pl.selectors.by_name(sized)).head(PREVIEW_ROWS))
        return len(schema) + max(0, preview.estimated_size() / 8 / PREVIEW_ROWS - len(sized))

    def find(self, name: str) -> str | None:
        """Find a column by its name, ignoring case and spaces, or a struct's field by its own."""
        return find_name(name, self.schema)

    def need(self, name: str, purpose: str) -> str:
        """As `find`, but refuse a missing column. `purpose` says what asked for it."""
        if (found := self.find(name)) is None:
            hint = suggestion(name, self.schema)
            raise InputError(f'{self.name} has no column "{name}" ({purpose}). {hint}')
        return found

    def matching(self, patterns: Iterable[str], purpose: str) -> list[str]:
        """Return the columns that names, structs' names and patterns such as x* stand for."""
        names, columns = list(self.schema), []
        for pattern in patterns:
            key = fold(pattern)
            hits = [name for name in names if name == pattern] or [
                name
                for name in names
                if fnmatchcase(fold(name), key) or fold(name).startswith(key + ".")
            ]
            columns += hits or [self.need(pattern, purpose)]
        return list(dict.fromkeys(columns))

    def matches(self, patterns: Iterable[str]) -> list[str]:
        """As `matching`, but skip any pattern that names no column of this table."""
        names = []
        for pattern in patterns:
            with suppress(InputError):
                names += self.matching([pattern], "")
        return names

    def with_columns(self, columns: Iterable[pl.Expr]) -> "Table":
        return replace(self, frame=self.frame.with_columns(columns))

    def flattened(self, whole: Iterable[str | None] = ()) -> "Table":
        """Replace each struct by its fields, named struct.field, except those in `whole`."""
        frame, kept = self.frame, set(whole)
        for _ in range(MOST_NESTING + 1):
            schema = frame.collect_schema()
            structs = [n for n, t in schema.items() if t == pl.Struct and n not in kept]
            if not structs:
                check_width(self.name, len(schema) - 1)
                return replace(self, frame=frame)
            with reading(self.name):
                frame = frame.unnest(structs, separator=".")
                frame.collect_schema()
        raise InputError(
            f'{self.name}: "{structs[0][:80]}" is nested deeper than the limit of '
            f"{MOST_NESTING} levels. Flatten it."
        )


def fold(name: str) -> str:
    """Return the form in which names are compared: lower case, with _ for spaces."""
    return "_".join(name.casefold().split())


def find_name(name: str, names: Iterable[str]) -> str | None:
    names = list(names)
    if name in names:
        return name
    key = fold(name)
    alike = [other for other in names if fold(other) == key]
    alike = alike or [other for other in names if fold(other).endswith("." + key)]
    return alike[0] if len(alike) == 1 else None


@contextmanager
def reading(name: str, faults: dict[str, Fault | None] | None = None) -> Iterator[None]:
    """Turn a failure to parse into a message that names the file."""
    try:
        yield
    except (pl.exceptions.PolarsError, pl.exceptions.PanicException) as error:
        for file, fault in (faults or {}).items():
            if located := fault and fault():
                raise InputError(f"{file}, {located}") from None
        cause = str(error).strip().splitlines()[0][:200]
        raise InputError(
            f"{name} cannot be read: {cause}. It may be damaged or cut short; export it again."
        ) from None


def check_width(name: str, columns: int) -> None:
    if columns > MOST_COLUMNS:
        raise InputError(
            f"{name} has {columns:,} columns, past the limit of {MOST_COLUMNS:,}. "
            "Put sparse columns into one list or map."
        )
