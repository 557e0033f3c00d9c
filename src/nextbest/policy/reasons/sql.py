"""A tree as one expression for SQLite and PostgreSQL, which reads cells as nextbest does."""

import json
import re
import unicodedata
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from datetime import date, time, timedelta
from decimal import Decimal
from functools import cached_property
from itertools import permutations

from nextbest.data.actions.space import Label
from nextbest.data.kinds import KINDS, Kind
from nextbest.data.labels import KnownLabels, caseless, meaning
from nextbest.data.spellings import BLANK, TRUTHS, label_of
from nextbest.policy.features.labels import Vocabulary
from nextbest.policy.reasons.tree import Condition, Tree

FINITE = "1e308"  # PostgreSQL orders NaN above every number, and nextbest takes it for a blank
MOST_DECIMALS = 18  # of a numeric type, to which a database pads a label with zeros
MOST_LISTED_DECIMALS = 4  # the same in a list of actions, where each way must be spelled out
DAY = re.compile(r"\d{4}-\d\d-\d\d")


@dataclass(frozen=True)
class SqlWriter:
    kinds: Mapping[str, Kind]
    vocabularies: Mapping[str, Vocabulary]
    spellings: Mapping[str, str]  # of the columns whose numbers the log held as text
    actions: Sequence[Label]
    available: str | None = None  # the column that lists each row's actions
    dotted: Collection[str] = ()  # names with a dot that are columns, and not fields of one

    def obstacle(self, tree: Tree) -> str | None:
        """Why no SQL could be trusted to give the policy's actions, and the way out."""
        again = "in the log, and train again"
        for name in filter(None, (*tree.columns, self.available)):
            if "." in name and name not in self.dotted:
                return (
                    f'"{name}" is a field inside another column, which each database reads in its '
                    f"own way. Give it a column of its own {again}."
                )
            if self.kinds.get(name) == "number" and name in self.spellings:
                return (
                    f'"{name}" held its numbers as text, such as 1,200 or 12:30, which SQL would '
                    f"compare wrongly. Write them as plain numbers {again}."
                )
        for condition in tree.conditions:
            if any(map(_is_time, condition.labels)):
                return (
                    f'the labels of "{condition.column}" are times, which each database writes in '
                    f"its own way. Make them numbers or names {again}."
                )
        for (one, own), (other, others) in permutations(self._patterns.items(), 2):
            if any(pattern in text for pattern in own for text in others):
                return (
                    f'SQL could not tell "{self.actions[one]}" from "{self.actions[other]}" in a '
                    f'list of "{self.available}". Rename one of them {again}.'
                )
        return None

    def expression(self, tree: Tree) -> str:
        if self.available is None:
            return self._case(tree) + "\n"
        # LIKE ignores case in SQLite, and the functions that find text differ between databases.
        flags = ",\n".join(
            "  "
            + " OR ".join(f"REPLACE(list, {literal(each)}, '') <> list" for each in patterns)
            + f" AS {self._open(index)}"
            for index, patterns in self._patterns.items()
        )
        offer = f"(SELECT\n{flags}\nFROM (SELECT {self._listed()} AS list) AS cell) AS offer"
        return f"(SELECT {self._case(tree)}\nFROM {offer})\n"

    def _case(self, tree: Tree, depth: int = 0) -> str:
        pad = "\n" + "  " * depth
        if tree.split is not None:
            condition, *branches = tree.split
            yes, no = (self._case(branch, depth + 1) for branch in branches)
            return (
                f"CASE{pad}  WHEN {self._condition(condition)} THEN {yes}{pad}  ELSE {no}{pad}END"
            )
        if self.available is None:
            return literal(self.actions[tree.ranking[0]])
        whens = (
            f"{pad}  WHEN offer.{self._open(index)} THEN {literal(self.actions[index])}"
            for index in tree.ranking
        )
        return f"CASE{''.join(whens)}{pad}END"

    def _condition(self, condition: Condition) -> str:
        name, kind = quoted(condition.column), self.kinds[condition.column]
        text = f"TRIM(CAST({name} AS TEXT))"
        if KINDS[kind].is_categorical:
            return _is_one_of(text, condition.labels, self.vocabularies[condition.column])
        low, high = condition.ends
        if kind == "boolean":
            return _among(f"LOWER({text})", (t for t, x in TRUTHS.items() if low <= x < high))
        start = f"-{FINITE}" if condition.low is None else literal(low)
        return (
            f"{name} >= {start} AND {name} < {FINITE if condition.high is None else literal(high)}"
        )

    def _open(self, index: int) -> str:
        """The name of the flag that says whether an action is available."""
        return f"nextbest_open_{index + 1}"

    def _listed(self) -> str:
        """The available actions without spaces: as |a|b|, or as ,a,b, if they had brackets."""
        text = f"REPLACE(CAST({quoted(str(self.available))} AS TEXT), ' ', '')"
        return (
            f"CASE\n  WHEN SUBSTR({text}, 1, 1) || SUBSTR({text}, LENGTH({text})) IN ('[]', '{{}}')"
            f"\n  THEN ',' || SUBSTR({text}, 2, LENGTH({text}) - 2) || ','"
            f"\n  ELSE '|' || {text} || '|' END"
        )

    @cached_property
    def _patterns(self) -> dict[int, list[str]]:
        """For each action, the ways that it may stand in what `_listed` gives."""
        labels = list(map(label_of, self.actions)) if self.available else []
        known, found = KnownLabels(labels), {}
        for index, label in enumerate(labels):
            spelled = _spelled(label, MOST_LISTED_DECIMALS)
            texts = [text for text in spelled if known.spelling(label_of(text)) == label]
            texts += [label.title(), label[0], *_digit(label)] * (label in ("true", "false"))
            bare = [f"{mark}{text}{mark}" for text in texts for mark in "|," if mark not in text]
            quotes = [each for text in _composed(label) for each in _in_quotes(text)]
            found[index] = list(dict.fromkeys(each.replace(" ", "") for each in bare + quotes))
        return found


def quoted(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


def literal(value: Label) -> str:
    if isinstance(value, str):
        return "'" + value.replace("'", "''") + "'"
    return str(value).upper() if isinstance(value, bool) else repr(value).removesuffix(".0")


def _is_one_of(text: str, labels: Sequence[str], vocabulary: Vocabulary) -> str:
    """A label matches loosely, whatever its case or its zeros, where the vocabulary does so."""
    exact, numbers, words = [], [], []
    for label in labels:
        code, spelled = vocabulary.code_one(label), _spelled(label, MOST_DECIMALS)
        cased = {label.upper(), label.lower(), label.swapcase()}
        own = [each for each in spelled if vocabulary.code_one(label_of(each)) == code]
        exact += _digit(label) if label else BLANK
        if isinstance(number := meaning(label), Decimal) and own == spelled:
            numbers.append(_trimmed(number))
            exact += [each for each in own if "e" in each.lower()]
        elif len(cased) > 1 and all(vocabulary.code_one(each) == code for each in cased):
            words.append(label)
        else:
            exact += own
    tests = [_among(f"COALESCE({text}, '')" if "" in exact else text, exact)] if exact else []
    if numbers:
        bare = f"RTRIM(RTRIM({text}, '0'), '.')"
        whole = f"REPLACE({text}, '.', '') = {text}"
        tests.append(_among(f"CASE WHEN {whole} THEN {text} ELSE {bare} END", numbers))
    if words:
        tests.append(_among(_caseless(text, words), map(caseless, words)))
    return tests[0] if len(tests) == 1 else f"({' OR '.join(tests)})"


def _among(text: str, values: Iterable[str]) -> str:
    return f"{text} IN ({', '.join(map(literal, dict.fromkeys(values)))})"


def _caseless(text: str, words: Sequence[str]) -> str:
    """SQLite's LOWER knows only ASCII, so the other letters of these words are replaced first."""
    letters = unicodedata.normalize("NFC", "".join(w + w.upper() + w.lower() for w in words))
    for letter in sorted(each for each in set(letters) if not (each.isascii() or each.isspace())):
        for form in (each for each in _composed(letter) if each != caseless(letter)):
            text = f"REPLACE({text}, {literal(form)}, {literal(caseless(letter))})"
    if any(" " in caseless(word) for word in words):
        for space in ("\N{NO-BREAK SPACE}", "  ", "  "):
            text = f"REPLACE({text}, '{space}', ' ')"
    return f"LOWER({text})"


def _spelled(label: str, decimals: int) -> list[str]:
    """The ways that a database may write this label, with up to so many decimals."""
    if not isinstance(number := meaning(label), Decimal):
        return _composed(label) + [f"{label}.0"] * label.isdigit()
    plain, short = _trimmed(number), repr(float(number))
    whole, _, part = plain.partition(".")
    padded = [f"{whole}.{part.ljust(n, '0')}" for n in range(len(part) + 1, decimals + 1)]
    # Both write a very small or large float with an exponent, and SQLite adds a point.
    powers = [short, re.sub(r"^(-?\d)e", r"\1.0e", short)] if "e" in short else []
    return list(dict.fromkeys([label, plain, *padded, *powers]))


def _trimmed(number: Decimal) -> str:
    text = f"{number:f}"
    return text.rstrip("0").rstrip(".") if "." in text else text


def _digit(label: str) -> list[str]:
    """SQLite holds a boolean as 0 or 1."""
    return {"true": ["1"], "false": ["0"]}.get(label, [])


def _composed(text: str) -> list[str]:
    """Return a text as it is, and with its accents joined to their letters and apart."""
    forms = unicodedata.normalize("NFC", text), unicodedata.normalize("NFD", text)
    return list(dict.fromkeys([text, *forms]))


def _in_quotes(text: str) -> list[str]:
    """As Python and PostgreSQL quote it, and with the escapes of common writers of JSON."""
    plain, narrow = json.dumps(text, ensure_ascii=False), json.dumps(text)

    def escaped(written: str, marks: str) -> str:
        return re.sub(f"[{marks}]", lambda mark: f"\\u{ord(mark[0]):04x}", written)

    def capitals(written: str) -> str:
        return re.sub(r"(?<=\\u)[0-9a-f]{4}", lambda digits: digits[0].upper(), written)

    php, go = narrow.replace("/", "\\/"), escaped(plain, "<>&")
    dotnet = capitals(escaped(narrow.replace('\\"', "\\u0022"), "<>&'+"))
    return [repr(text), plain, narrow, capitals(narrow), php, go, dotnet]


def _is_time(label: str) -> bool:
    return isinstance(meaning(label), date | time | timedelta) and not DAY.fullmatch(label)
