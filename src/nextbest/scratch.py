"""A temporary folder that is made on first use, and removed with the last thing that needs it.

Its maker holds a lock on it. One that a killed process left has none, and is swept by the next.
"""

import os
from contextlib import suppress
from functools import cached_property
from itertools import count
from pathlib import Path
from shutil import rmtree
from tempfile import mkdtemp
from weakref import finalize

from nextbest.files import take_lock

PREFIX, OWNED = "nextbest-", "owned"  # the second marks a folder whose maker has taken its lock


class Scratch:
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
