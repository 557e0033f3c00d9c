"""A decision's reasons, as a plain dict and as a line of text."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import polars as pl

from nextbest.arrays import Floats
from nextbest.features.block import Cells
from nextbest.tables.kinds import KINDS, Kind

EXPLANATION = "explanation"  # a table's column
LEADING = 3  # reasons in a table's text
LONGEST_VALUE = 60  # characters, in that text

Kinds = Mapping[str, Kind]


@dataclass(frozen=True)
class Explanation:
    """Of one figure: the gap to the action `over`, or an amount."""

    figure: float
    effects: Floats  # of each column; empty where there was no choice
    over: Any = None
    cause: str = ""
    note: str = ""

    @property
    def usual(self) -> float:
        return self.figure - math.fsum(self.effects)

    def to_dict(self, cells: Cells, kinds: Kinds) -> dict[str, Any]:
        reasons = [
            {"feature": name, "value": value, "effect": effect}
            for name, value, effect in self._ranked(cells, kinds)
        ]
        made = {"cause": self.cause, "note": self.note} if self.cause else {}
        return {"over": self.over, "usual": self.usual, "reasons": reasons, **made}

    def to_text(self, cells: Cells, kinds: Kinds, subject: str = "") -> str:
        """It starts with nextbest's own words, so that no spreadsheet takes it for a formula."""
        note = f"By {self.cause}: {self.note}" if self.cause else ""
        if not subject and self.over is None:
            return note
        reasons = "; ".join(
            f"{name} = {_text(value)} ({effect:+.3g})"
            for name, value, effect in self._ranked(cells, kinds, LEADING)
            if effect
        )
        start = f"From a usual {subject} of {self.usual:.4g}" if subject else f"Over {self.over}"
        return f"{start}: {reasons or 'no column makes a difference'}. {note}".strip()

    def _ranked(
        self, cells: Cells, kinds: Kinds, most: int | None = None
    ) -> Iterator[tuple[str, Any, float]]:
        names = list(kinds)
        for place in np.argsort(-np.abs(self.effects), kind="stable")[:most].tolist():
            name = names[place]
            yield name, as_written(cells[name], kinds[name]), float(self.effects[place])


def as_texts(found: Sequence[Explanation], rows: pl.DataFrame, kinds: Kinds) -> pl.Series:
    each = zip(found, cells_of(rows, kinds), strict=True)
    return pl.Series(EXPLANATION, [one.to_text(cells, kinds) for one, cells in each], pl.String)


def cells_of(rows: pl.DataFrame, kinds: Kinds) -> Iterator[Cells]:
    """Rows in the form of layout.py, one by one."""
    return rows.select(*kinds, pl.first().alias("@row")).iter_rows(named=True)


def as_written(cell: Any, kind: Kind) -> Any:
    """Return a cell of one row or of a table as JSON holds it. A blank is None."""
    return None if cell is None or cell == "" else KINDS[kind].to_json(cell)


def _text(value: Any) -> str:
    if isinstance(value, list | dict):
        value = "|".join(value) or None
    text = f"{value:.6g}" if isinstance(value, float) else "blank" if value is None else str(value)
    return text if len(text) <= LONGEST_VALUE else text[: LONGEST_VALUE - 1] + "…"
