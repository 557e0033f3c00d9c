"""Files that appear whole or not at all, locks, and temporary folders."""

import json
import math
import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property, lru_cache
from itertools import count
from pathlib import Path
from shutil import rmtree
from tempfile import mkdtemp
from typing import Any
from weakref import finalize

from nextbest.errors import InputError

PathLike = str | os.PathLike[str]
_DRAFT = re.compile(r"\..+\.nextbest-(\d{1,9})\.part")

PREFIX, OWNED = "nextbest-", "owned"  # the second marks a folder whose maker has taken its lock


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a draft to write to; it takes the place of `path` only if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    _sweep_once(path.parent.absolute())
    draft = path.with_name(f".{path.name}.nextbest-{os.getpid()}.part")
    try:
        yield draft
        with draft.open("rb+") as file:
            os.fsync(file.fileno())
        draft.replace(path)
    except InputError:
        raise
    except Exception as error:  # Polars reports a full disk in errors of its own
        if coded := re.search(r"\(os error (\d+)\)", str(error)):
            raise OSError(code := int(coded[1]), os.strerror(code), str(path)) from None
        if isinstance(error, OSError) and error.errno and error.filename in (None, str(draft)):
            error.filename = str(path)
        raise
    finally:
        draft.unlink(missing_ok=True)


def sweep_drafts(folder: Path) -> None:
    """Remove the drafts that killed processes left in a folder."""
    if sys.platform == "win32":  # there, any signal ends the process that it asks after
        return
    for draft in folder.glob(".*.part"):
        if named := _DRAFT.fullmatch(draft.name):
            with suppress(OSError):  # another user's
                try:
                    os.kill(int(named[1]), 0)
                except ProcessLookupError:
                    draft.unlink()


_sweep_once = lru_cache(maxsize=256)(sweep_drafts)  # a listing for each write would be slow


def write_whole(path: Path, content: bytes | str) -> None:
    with replacing(path) as draft:
        draft.write_bytes(content.encode() if isinstance(content, str) else content)


def copy_whole(source: Path, target: Path) -> None:
    """The copy keeps the time of the source, which says when a run was trained."""
    times = source.stat()
    with replacing(target) as draft:
        draft.write_bytes(source.read_bytes())
        os.utime(draft, ns=(times.st_atime_ns, times.st_mtime_ns))


def take_lock(path: Path, wait: bool) -> int | None:
    """Return a handle that holds the lock on a file or folder until it is closed, or killed.

    Without `wait`, return None if another handle has the lock. Windows has no such lock.
    """
    import fcntl

    handle = os.open(path, os.O_RDONLY)
    try:
        fcntl.flock(handle, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
    except BaseException as error:
        os.close(handle)
        if isinstance(error, BlockingIOError):
            return None
        raise
    return handle


@contextmanager
def locked(folder: Path, wait: bool = True) -> Iterator[bool]:
    """Hold a folder's lock during the block. Without `wait`, yield whether it could be taken."""
    if sys.platform == "win32":
        yield True
        return
    handle = take_lock(folder, wait)
    try:
        yield handle is not None
    finally:
        if handle is not None:
            os.close(handle)


def strict_json(value: Any, indent: int | None = None) -> str:
    """JSON in which a number that is not finite is null."""
    return json.dumps(_finite(value), indent=indent, allow_nan=False, ensure_ascii=False)


def _finite(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def check_version(place: object, found: object, newest: int) -> None:
    """Refuse what a later release stored."""
    if not isinstance(found, int) or found < 1:
        raise InputError(
            f"{place} is damaged: it states no format version. Restore it from a copy."
        )
    if found > newest:
        raise InputError(
            f"{place} has format version {found}, but this nextbest reads up to version "
            f"{newest}. Upgrade nextbest."
        )


class Scratch:
    """A temporary folder that is made on first use, and removed with the last thing that needs it.

    Its maker holds a lock on it. One that a killed process left has none, and is swept by the next.
    """

    def __init__(self) -> None:
        self._numbers = count()

    @cached_property
    def folder(self) -> Path:
        folder = Path(mkdtemp(prefix=PREFIX))
        _sweep(folder.parent)
        if (lock := _try_lock(folder)) is not None:
            (folder / OWNED).touch()
        finalize(self, _remove, folder, lock, os.getpid())
        return folder

    def file(self, suffix: str = "") -> Path:
        return self.folder / f"{next(self._numbers)}{suffix}"


def _try_lock(folder: Path) -> int | None:
    with suppress(ImportError, OSError):  # Windows and some file systems have no flock
        return take_lock(folder, wait=False)
    return None


def _sweep(parent: Path) -> None:
    for folder in parent.glob(f"{PREFIX}*"):
        with suppress(OSError):  # another user's, or swept just now
            if (folder / OWNED).exists() and (lock := _try_lock(folder)) is not None:
                _remove(folder, lock, os.getpid())


def _remove(folder: Path, lock: int | None, maker: int) -> None:
    if os.getpid() == maker:  # a forked child leaves it to its parent
        rmtree(folder, ignore_errors=True)
    if lock is not None:
        os.close(lock)
