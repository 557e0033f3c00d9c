"""The Log that users hold: one that can also say how it was understood."""

from dataclasses import asdict, fields
from functools import cached_property
from typing import Any, Self

from nextbest.data import log
from nextbest.display import Output, as_html, as_tables
from nextbest.errors import counted


class Log(log.Log):
    """A table of past decisions whose columns have their roles. `read_log` makes one.

    Example:
        >>> summary = nextbest.read_log(offers, **columns).summary()
        >>> summary["actions"], summary["features"]
        ({'call': 200, 'email': 200}, {'member': 'boolean'})
    """

    @classmethod
    def of(cls, read: log.Log) -> Self:
        return cls(**{each.name: getattr(read, each.name) for each in fields(read)})

    def summary(self) -> dict[str, Any]:
        """How the log was understood, as `nextbest inspect --json` prints it."""
        return {
            "rows": self.counts["rows"],
            "episodes": self.size.episodes,
            "transitions": self.size.transitions,
            "terminal": self.size.terminal,
            "cut_off": self.size.episodes - self.size.terminal,
            "broken_links": self.counts.get("broken_links", 0),
            **({"waiting": self.counts["waiting"]} if "waiting" in self.counts else {}),
            "actions": self.actions.summary(self.parts.times_taken, self.items),
            "features": dict(self._diagnosed.features),
            "notes": list(self.notes),
            "decided": list(map(asdict, self._diagnosis.decided)),
            "warnings": self._warnings,
        }

    def tables(self, output: Output = "polars") -> dict[str, Any]:
        """Describe the log in frames.

        Args:
            output: "polars" or "pandas".

        Returns:
            "columns", with the role of each, and "actions", with how often each was taken.
        """
        kinds, actions = (
            self.features | self.confounders,
            self.actions.summary(self.parts.times_taken, self.items),
        )
        columns = [
            {"column": n, "role": r, "kind": kinds.get(n)}
            for n, r in self._diagnosed.roles().items()
        ]
        taken = [
            {"action": name, **(own if isinstance(own, dict) else {"taken": own})}
            for name, own in actions.items()
        ]
        return as_tables({"columns": columns, "actions": taken}, output)

    def _repr_html_(self) -> str:
        sizes = counted(self.size.decisions, "decision"), counted(self.size.episodes, "episode")
        decided = (each.message for each in self._diagnosis.decided)
        size = f"{sizes[0]}." if self.size.longest == 1 else "{} in {}.".format(*sizes)
        said = list(map(self.worded, [size, *self.notes, *decided, *self._warnings]))
        return as_html(f"Log of {self.table.name}", said, self.tables())

    @property
    def _warnings(self) -> list[str]:
        return [*self.warnings, *self._diagnosis.warnings]

    @property
    def _diagnosis(self) -> log.Diagnosis:
        return self._diagnosed.diagnosis

    @cached_property
    def _diagnosed(self) -> log.Log:
        from nextbest.evaluation.diagnostics.diagnose import (
            diagnosed,  # reading alone needs no LightGBM
        )

        return diagnosed(self, learns=True)
