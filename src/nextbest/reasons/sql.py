"""A tree as one expression of standard SQL, which reads cells as nextbest does."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from nextbest.actions.space import Label
from nextbest.reasons.tree import Condition, Tree
from nextbest.tables.layout import Kind
from nextbest.tables.spellings import BLANK, TRUTHS, label_of

FINITE = "1e308"  # PostgreSQL orders NaN above every number, and nextbest takes it for a blank
SEPARATORS = ("[", "]", "{", "}", '"', "'", ",")  # of a list that is written as JSON or an array
OPEN = "offer.open_actions"


@dataclass(frozen=True)
class SqlWriter:
    kinds: Mapping[str, Kind]
    actions: Sequence[Label]
    available: str | None = None  # the column that lists each row's actions

    def expression(self, tree: Tree) -> str:
        case = self._case(tree)
        if self.available is None:
            return case + "\n"
        listed = f"(SELECT {self._listed()} AS open_actions) AS offer"
        return f"(SELECT {case}\nFROM {listed})\n"

    def _case(self, tree: Tree, depth: int = 0) -> str:
        pad = "\n" + "  " * depth
        if tree.split is not None:
            condition, *branches = tree.split
            yes, no = (self._case(branch, depth + 1) for branch in branches)
            return (
                f"CASE{pad}  WHEN {self._condition(condition)} THEN {yes}{pad}  ELSE {no}{pad}END"
            )
        ranked = [self.actions[index] for index in tree.ranking]
        if self.available is None:
            return literal(ranked[0])
        # LIKE ignores case in SQLite, and the functions that find text differ between databases.
        whens = (
            f"{pad}  WHEN "
            + " OR ".join(
                f"REPLACE({OPEN}, {literal(f'|{text}|')}, '') <> {OPEN}" for text in _texts(action)
            )
            + f" THEN {literal(action)}"
            for action in ranked
        )
        return f"CASE{''.join(whens)}{pad}END"

    def _condition(self, condition: Condition) -> str:
        name, kind = quoted(condition.column), self.kinds[condition.column]
        text = f"TRIM(CAST({name} AS TEXT))"
        if kind == "label":
            texts = [each for label in condition.labels for each in _texts(label)]
            either = f"COALESCE({text}, '')" if "" in texts else text
            return f"{either} IN ({', '.join(map(literal, texts))})"
        low, high = condition.ends
        if kind == "boolean":
            texts = [text for text, truth in TRUTHS.items() if low <= truth < high]
            return f"LOWER({text}) IN ({', '.join(map(literal, texts))})"
        start = f"-{FINITE}" if condition.low is None else literal(low)
        return (
            f"{name} >= {start} AND {name} < {FINITE if condition.high is None else literal(high)}"
        )

    def _listed(self) -> str:
        """The available actions as |a|b|, however the cell lists them."""
        text = f"CAST({quoted(str(self.available))} AS TEXT)"
        for mark in SEPARATORS:
            if not any(mark in label_of(action) for action in self.actions):
                text = f"REPLACE({text}, {literal(mark)}, '|')"
        return f"REPLACE(REPLACE('|' || {text} || '|', '| ', '|'), ' |', '|')"


def quoted(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


def literal(value: Label) -> str:
    if isinstance(value, str):
        return "'" + value.replace("'", "''") + "'"
    return str(value).upper() if isinstance(value, bool) else repr(value).removesuffix(".0")


def _texts(label: Label) -> list[str]:
    """The ways that a database writes a value which nextbest reads as this label."""
    text = label_of(label)
    if text in ("true", "false"):
        return [text, str(int(text == "true"))]
    if re.fullmatch(r"-?\d+", text):
        return [text, f"{text}.0"]
    return [text] if text else BLANK
