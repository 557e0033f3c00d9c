"""A checkpoint is one .npz file: arrays by name, and a note in JSON."""

import json
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nextbest.errors import InputError
from nextbest.files import check_version, replacing

FORMAT_VERSION = 2  # training/state.py migrates the learners' arrays of version 1
NOTE = "note.json"

Arrays = dict[str, NDArray[Any]]


def save_checkpoint(path: Path, arrays: Arrays, note: dict[str, Any]) -> None:
    text = json.dumps({"format_version": FORMAT_VERSION, **note})
    stored: dict[str, Any] = arrays | {NOTE: np.array(text)}
    with replacing(path) as draft, draft.open("wb") as file:
        np.savez(file, **stored)


@contextmanager
def opened_checkpoint(path: Path) -> Iterator[tuple[Arrays, dict[str, Any]]]:
    """A name or a shape that the block does not find counts as damage."""
    try:
        with path.open("rb") as file, np.load(file, allow_pickle=False) as stored:
            note = json.loads(stored[NOTE].item())
            check_version(path, note.pop("format_version", None), FORMAT_VERSION)
            arrays = {name: stored[name] for name in stored if name != NOTE}
        yield arrays, note
    except InputError:
        raise
    except (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile) as error:
        raise InputError(
            f"{path} is damaged, or belongs to another run ({error}). Start again with --overwrite."
        ) from None
