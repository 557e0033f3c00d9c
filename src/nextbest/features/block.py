"""What every part of the encoder does."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import polars as pl
from numpy.typing import NDArray

from nextbest.features.graph import Graph

Cells = Mapping[str, Any]  # one row, as cells.py reads it
Packed = list[NDArray[Any]]


class Slot(NamedTuple):
    """One number of the encoded state."""

    column: str
    name: str
    ids: int = 0  # above 0, the slot holds a code below this, to be embedded
    pooled: bool = False  # one of a list's codes, or of the weights that follow them
    rows: int = 0  # of the log that an embedding is learned from; 0 if live


class EncoderBlock(Protocol):
    """Encodes the columns of one kind. Its packed tensors are named `packed` + "/0", "/1"..."""

    def slots(self) -> list[Slot]: ...

    def to_onnx(self, graph: Graph, prefix: str, packed: str) -> str:
        """Add an input named `prefix` + column for each column; give the encoded matrix."""

    def pack(self, frame: pl.DataFrame) -> Packed:
        """The packed tensors of many rows."""

    def pack_rows(self, rows: Sequence[Cells]) -> Packed:
        """The same for a few rows, each as it was read alone."""
