"""The metrics that came with rewards, as columns."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

import polars as pl

from nextbest.errors import listing
from nextbest.journal.features import Census
from nextbest.journal.format import parsed
from nextbest.tables.layout import RESERVED
from nextbest.tables.table import fold

MOST_METRICS = 50  # of a decision, and of a log; each is a column that the verdict judges


@dataclass
class MetricCells:
    """Sees every batch of stored rows with `count`, and then converts each with `columns`."""

    seen: Counter[str] = field(default_factory=Counter)
    names: dict[str, str] = field(default_factory=dict)  # what the table calls each

    def count(self, batch: pl.DataFrame) -> None:
        self.seen.update(name for each in parsed(batch["metrics"].drop_nulls()) for name in each)

    def settle_names(self, census: Census, own: Iterable[str]) -> None:
        """Name each metric's column, with a prefix if another column has its name."""
        taken = {*map(fold, own), *(fold(each.name) for each in census.features.values())}
        for name, _ in self.seen.most_common(MOST_METRICS):
            column = name.replace("\0", "").strip()
            while not column or fold(column) in taken or RESERVED.fullmatch(column):
                column = "metric_" + column
            taken.add(fold(column))
            self.names[name] = column

    def columns(self, batch: pl.DataFrame) -> list[pl.Series]:
        rows = [each or {} for each in parsed(batch["metrics"])] if self.names else []
        return [
            pl.Series(column, [row.get(name) for row in rows], pl.Float64)
            for name, column in self.names.items()
        ]

    def warnings(self) -> list[str]:
        found = [
            f'The metric "{name}" is read as "{column}", since another column has its name.'
            for name, column in self.names.items()
            if name != column
        ]
        if rare := [name for name in self.seen if name not in self.names]:
            found.append(
                f"Only the {MOST_METRICS} commonest metrics are read, not {listing(rare)}."
            )
        return found
