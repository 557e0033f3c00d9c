"""A Delta table's current rows."""

from pathlib import Path
from typing import Any

import polars as pl

from nextbest.errors import InputError
from nextbest.extras import from_extra
from nextbest.sources.folders import DELTA_LOG
from nextbest.sources.opening import Opening, is_path
from nextbest.sources.pieces import piece_of
from nextbest.tables.table import Piece


def open_delta(source: Any, opening: Opening) -> list[Piece] | None:
    if not is_path(source) or not ((folder := Path(source).expanduser()) / DELTA_LOG).is_dir():
        return None
    return [delta_piece(str(folder), opening)]


def delta_piece(place: str, opening: Opening, storage: dict[str, str] | None = None) -> Piece:
    """Copied once, so that every pass sees one version, whatever is written meanwhile."""
    delta = from_extra("deltalake.exceptions", "delta", place)
    copy = opening.scratch.file(".parquet")
    try:
        pl.scan_delta(place, storage_options=storage, credential_provider=None).sink_parquet(copy)
    except (delta.DeltaError, pl.exceptions.PolarsError, OSError) as error:
        cause = str(error).strip().splitlines()[0][:200]
        raise InputError(
            f"{place} cannot be read as a Delta table: {cause}. Check that it was copied whole."
        ) from None
    return piece_of(place, pl.scan_parquet(copy))
