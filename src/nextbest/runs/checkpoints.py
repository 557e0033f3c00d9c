"""A checkpoint is one .npz file: a pytree's arrays by their paths, and a note in JSON."""

import json
import zipfile
from pathlib import Path
from typing import Any

import jax
import numpy as np

from nextbest.errors import InputError
from nextbest.files import replacing
from nextbest.policies.manifest import check_version

FORMAT_VERSION = 1
NOTE = "note.json"


def save_checkpoint(path: Path, state: Any, note: dict[str, Any]) -> None:
    arrays: dict[str, Any] = {
        jax.tree_util.keystr(at): np.asarray(leaf) for at, leaf in jax.tree.leaves_with_path(state)
    }
    arrays[NOTE] = np.array(json.dumps({"format_version": FORMAT_VERSION, **note}))
    with replacing(path) as draft, draft.open("wb") as file:
        np.savez(file, **arrays)


def load_checkpoint(path: Path, like: Any) -> tuple[Any, dict[str, Any]]:
    """`like` is a fresh state, which gives the structure."""

    def restored(at: Any, leaf: Any) -> Any:
        array = stored[jax.tree_util.keystr(at)]
        if array.shape != np.shape(leaf):
            raise ValueError(f"{jax.tree_util.keystr(at)} has another shape")
        return array

    try:
        with path.open("rb") as file, np.load(file, allow_pickle=False) as stored:
            note = json.loads(stored[NOTE].item())
            check_version(path, note.pop("format_version", None), FORMAT_VERSION)
            return jax.tree.map_with_path(restored, like), note
    except InputError:
        raise
    except (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile) as error:
        raise InputError(
            f"{path} is damaged, or belongs to another run ({error}). Start again with --overwrite."
        ) from None
