"""Results go to standard output; progress, notes and warnings to standard error."""

import logging
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Table

from nextbest.files import strict_json
from nextbest.progress import listening

# Without markup, so that users' text stays text.
out = Console(markup=False, emoji=False, highlight=False, soft_wrap=True)
err = Console(markup=False, emoji=False, highlight=False, soft_wrap=True, stderr=True)
LINE_SECONDS = 10  # between lines of progress, where there is no terminal to redraw


class _Notes(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        err.print(record.getMessage())


@contextmanager
def working(resumable: bool = False) -> Iterator[None]:
    """Show the library's notes and progress."""
    logger, handler = logging.getLogger("nextbest"), _Notes()
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    try:
        with _bar() if err.is_terminal else _lines():
            yield
    except KeyboardInterrupt:
        if resumable:
            err.print("Stopped. Add --resume to go on.")
        raise
    finally:
        logger.removeHandler(handler)


@contextmanager
def _bar() -> Iterator[None]:
    columns = TextColumn("{task.description}", markup=False), BarColumn(), TimeElapsedColumn()
    with Progress(*columns, console=err, transient=True, redirect_stdout=False) as bar:
        task = bar.add_task("Starting", total=None)

        def show(phase: str, done: float, total: float | None) -> None:
            bar.tasks[0].total = total  # `update` cannot go back to an unknown total
            bar.update(task, description=_status(phase, done, total), completed=done)

        with listening(show):
            yield


@contextmanager
def _lines() -> Iterator[None]:
    shown: set[str] = set()
    last = time.monotonic()

    def show(phase: str, done: float, total: float | None) -> None:
        nonlocal last
        waited = time.monotonic() - last
        if waited > LINE_SECONDS or (phase not in shown and waited > 0.5):
            err.print(_status(phase, done, total))
            shown.add(phase)
            last = time.monotonic()

    with listening(show):
        yield


def _status(phase: str, done: float, total: float | None) -> str:
    if not done:
        return phase
    return f"{phase}: {done:,.0f}" + (f" of {total:,.0f}" if total else "")


def print_json(value: Any) -> None:
    print(strict_json(value, indent=1))


def print_result(text: str, fields: Any, json: bool) -> None:
    print_json(fields) if json else out.print(text)


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]], align: str = "") -> None:
    """`align` has an r for each column that is set to the right."""
    table = Table(box=None, show_header=any(header), pad_edge=False)
    for name, side in zip(header, align.ljust(len(header)), strict=True):
        table.add_column(name, justify="right" if side == "r" else "left", overflow="fold")
    for row in rows:
        table.add_row(*map(str, row))
    out.print(table, soft_wrap=False)


def warn(warnings: Iterable[str], label: str = "warning") -> None:
    for warning in warnings:
        err.print(f"{label}: {warning}")
