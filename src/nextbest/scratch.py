"""A temporary folder that is made on first use, and removed with the last thing that needs it."""

from functools import cached_property
from itertools import count
from pathlib import Path
from shutil import rmtree
from tempfile import mkdtemp
from weakref import finalize


class Scratch:
    def __init__(self) -> None:
        self._numbers = count()

    @cached_property
    def folder(self) -> Path:
        folder = Path(mkdtemp(prefix="nextbest-"))
        finalize(self, rmtree, folder, ignore_errors=True)
        return folder

    def file(self, suffix: str = "") -> Path:
        return self.folder / f"{next(self._numbers)}{suffix}"
