"""How long work reports on itself. The library is silent; the command listens."""

import logging
from collections.abc import Callable, Iterator, Sized
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Protocol, TypeVar

T = TypeVar("T", covariant=True)
Listener = Callable[[str, float, float | None], None]

_listener: ContextVar[Listener | None] = ContextVar("listener", default=None)
_quiet = ContextVar("quiet", default=False)
_check: ContextVar[Callable[[], None] | None] = ContextVar("check", default=None)
_worded: ContextVar[Callable[[str], str]] = ContextVar("worded", default=str)
_logger = logging.getLogger("nextbest")


class Counted(Sized, Protocol[T]):
    def __iter__(self) -> Iterator[T]: ...


def note(message: str) -> None:
    """Say something that a user should be able to read afterwards."""
    if not _quiet.get():
        _logger.info(_worded.get()(message))


def advance(phase: str, done: float = 0, total: float | None = None) -> None:
    """Say how far the current phase has come."""
    if check := _check.get():
        check()
    if (listener := _listener.get()) and not _quiet.get():
        listener(_worded.get()(phase), done, total)


def tracked(phase: str, items: Counted[T]) -> Iterator[T]:
    for done, item in enumerate(items):
        advance(phase, done, len(items))
        yield item


@contextmanager
def listening(listener: Listener) -> Iterator[None]:
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)


@contextmanager
def quietly() -> Iterator[None]:
    """For work that only repeats what has been reported."""
    token = _quiet.set(True)
    try:
        yield
    finally:
        _quiet.reset(token)


@contextmanager
def reworded(change: Callable[[str], str]) -> Iterator[None]:
    token = _worded.set(change)
    try:
        yield
    finally:
        _worded.reset(token)


def in_background(check: Callable[[], None]) -> None:
    """From now on this thread shows no progress, and calls `check` instead, which may stop it."""
    _listener.set(None)
    _check.set(check)
