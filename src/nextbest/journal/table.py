"""One or several journals as a table of every decision, converted a batch at a time.

Actions are stored as JSON. Each kind of action has an `ActionCells` that makes typed columns of
them, and `open_journals` at the end puts the table together.
"""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from nextbest import memory
from nextbest.data.actions.amounts import Amounts
from nextbest.data.actions.catalogue import unpacked
from nextbest.data.actions.choices import Choices, Levers
from nextbest.data.actions.items import Items, Slates
from nextbest.data.features import as_given
from nextbest.data.kinds import KINDS, Kind
from nextbest.data.labels import KnownLabels
from nextbest.data.layout import ROW
from nextbest.data.spellings import label_of
from nextbest.data.table import Piece, Table, fold
from nextbest.errors import NotYetError
from nextbest.files import Scratch
from nextbest.journal.campaigns import in_campaigns
from nextbest.journal.features import TEXTS, FeatureTypes, Form, MetricCells
from nextbest.journal.format import CONTROL, Description, decided_by, opened_to_read, parsed
from nextbest.journal.rows import PROPENSITY_COLUMNS, mixture_propensities, stored_batches
from nextbest.progress import advance

OWN = (
    *("id", "time", "policy", "episode", "action", "probability", "available", "reward"),
    *("delay", "revised", "terminal", "clicked", "arm"),
)

DTYPES = {
    frozenset({bool}): pl.Boolean,
    frozenset({int}): pl.Int64,
    frozenset({float}): pl.Float64,
    frozenset({int, float}): pl.Float64,
}


class ActionCells(ABC):
    """Sees every batch of stored rows with `count`, and then converts each with `columns`."""

    @property
    def width(self) -> int:
        """How many actions a row may come to list."""
        return 1

    def count(self, batch: pl.DataFrame) -> None:  # noqa: B027 (amounts need none)
        """Note what decides the columns' types."""

    @abstractmethod
    def columns(self, batch: pl.DataFrame) -> list[pl.Series]:
        """`action`, null where a policy of another kind decided, and `available` if need be."""

    @abstractmethod
    def flags(self, names: Mapping[str, str]) -> dict[str, Any]:
        """The column flags that read them, given what the table calls its columns."""

    def items(self) -> pl.DataFrame | None:
        """The table for --action-features."""
        return None


def taken(batch: pl.DataFrame, policies: Mapping[str, Any]) -> pl.Series:
    """The JSON of the actions that these policies took, and null for the others' rows."""
    return batch.select(pl.when(pl.col("policy").is_in(list(policies))).then("action")).to_series()


def label_series(labels: list[Any], types: Iterable[type]) -> pl.Series:
    """The labels as a series of the one type that they all have, or else as text."""
    if dtype := DTYPES.get(frozenset(types)):
        return pl.Series(values=labels, dtype=dtype)
    return pl.Series(values=[None if x is None else label_of(x) for x in labels], dtype=pl.String)


class ChoiceCells(ActionCells):
    def __init__(self, actions: Mapping[str, Choices], catalogues: Mapping[str, str]) -> None:
        self.labels = {policy: choices.labels for policy, choices in actions.items()}
        self.narrowed = False  # whether any request ruled something out
        self.seen: set[str] = set()

    @property
    def width(self) -> int:
        return max(map(len, self.labels.values())) if self._listed else 1

    def count(self, batch: pl.DataFrame) -> None:
        self.narrowed |= batch["available"].count() > 0
        self.seen.update(map(self._text, parsed(batch["action"].unique())))

    def columns(self, batch: pl.DataFrame) -> list[pl.Series]:
        # There are few distinct actions, so each is converted once.
        texts = taken(batch, self.labels)
        distinct = texts.unique().sort()
        action = self._series(parsed(distinct))[distinct.search_sorted(texts)].alias("action")
        if not self._listed:
            return [action]
        every = batch["policy"].replace_strict(self._texts, default=None, return_dtype=TEXTS)
        known = KnownLabels(text for texts in self._texts.values() for text in texts)
        listed = batch["available"].str.json_decode(TEXTS).list.eval(known.read(pl.element()))
        return [action, listed.fill_null(every)]

    def flags(self, names: Mapping[str, str]) -> dict[str, Any]:
        return {"available": names["available"] if self._listed else None}

    def _series(self, actions: list[Any]) -> pl.Series:
        return label_series(actions, {type(one) for each in self.labels.values() for one in each})

    def _text(self, action: Any) -> str:
        return label_of(action)

    @cached_property
    def _texts(self) -> dict[str, list[str]]:
        return {policy: list(map(label_of, labels)) for policy, labels in self.labels.items()}

    @cached_property
    def _listed(self) -> bool:
        """Whether rows must list their actions: one was ruled out somewhere, or never taken."""
        return self.narrowed or any(set(texts) != self.seen for texts in self._texts.values())


class LeverCells(ChoiceCells):
    """An action is a struct, with a field for each lever."""

    def __init__(self, actions: Mapping[str, Levers], catalogues: Mapping[str, str]) -> None:
        super().__init__(actions, catalogues)
        self.levers = list(actions.values())

    def _series(self, actions: list[Any]) -> pl.Series:
        levels = zip(*(each for own in self.levers for each in own.levels), strict=True)
        fields = {
            name: label_series([action and action[name] for action in actions], map(type, known))
            for name, known in zip(self.levers[-1].levers, levels, strict=True)
        }
        return pl.DataFrame(fields).to_struct()

    def _text(self, action: Any) -> str:
        return self.levers[-1].text_of(action)


class AmountCells(ActionCells):
    def __init__(self, actions: Mapping[str, Amounts], catalogues: Mapping[str, str]) -> None:
        self.amounts, self._last = actions, list(actions.values())[-1]

    def columns(self, batch: pl.DataFrame) -> list[pl.Series]:
        names, actions = self._last.names, parsed(taken(batch, self.amounts))
        if len(names) == 1:  # one policy may have given it bare, and another by name
            actions = [next(iter(a.values())) if isinstance(a, dict) else a for a in actions]
            action = pl.Series(names[0], actions, pl.Float64)
            action = action.to_frame().to_struct() if self._last.struct else action
        else:
            action = pl.Series(values=actions, dtype=pl.Struct(dict.fromkeys(names, pl.Float64)))
        return [action.alias("action")]

    def flags(self, names: Mapping[str, str]) -> dict[str, Any]:
        """The bounds span those of every policy."""
        ends = [
            [(a.low[at], a.high[at]) for at in _places(self._last.names, a.names)]
            for a in self.amounts.values()
        ]
        low, high = np.min(ends, axis=(0, 2)), np.max(ends, axis=(0, 2))
        bounds = tuple(np.column_stack([low, high]).ravel().tolist())
        return {"continuous": True, "bounds": bounds if (low < high).all() else None}


def _places(names: tuple[str, ...], among: tuple[str, ...]) -> list[int]:
    return [among.index(name) for name in names] if len(names) > 1 else [0]


class ItemCells(ActionCells):
    """Rows list their items by key, or as records once any request brought its own candidates."""

    def __init__(
        self, actions: Mapping[str, Items | Slates], catalogues: Mapping[str, str]
    ) -> None:
        self._last = list(actions.values())[-1]
        self._slates = self._last.cell_kind == "list"
        self._catalogues = {p: _as_logged(unpacked(catalogues[p]), a) for p, a in actions.items()}
        self._keys = {p: each.to_series().to_list() for p, each in self._catalogues.items()}
        known = {name: kind for each in actions.values() for name, kind in each.features.items()}
        self._traits = FeatureTypes(known | ({self._last.key: "label"} if self._last.key else {}))
        self._types: set[type] = set()
        self._named: set[str] = set()  # every key that a request listed
        self._records = self._narrowed = False
        if self._last.key is None:
            self._records = True
            self._traits.count([row for keys in self._keys.values() for row in _records(keys)])

    @property
    def width(self) -> int:
        listed = self._records or self._listed
        return max(map(len, self._keys.values())) if listed else 1

    def count(self, batch: pl.DataFrame) -> None:
        batch = batch.filter(pl.col("policy").is_in(list(self._keys)))
        self._records |= batch["candidates"].count() > 0
        self._narrowed |= batch["available"].count() > 0
        self._traits.count([row for rows in parsed(batch["candidates"]) for row in rows or ()])
        self._named.update(
            batch["available"].str.json_decode(TEXTS).explode().drop_nulls().unique()
        )
        for action in parsed(batch["action"].unique()):
            self._types.update(map(type, action if isinstance(action, list) else [action]))

    @cached_property
    def _listed(self) -> bool:
        return self._narrowed or len({frozenset(keys) for keys in self._keys.values()}) > 1

    @cached_property
    def _forms(self) -> dict[str, Form]:
        return {key: form for key, form in self._traits.forms().items() if form.dtype != pl.Null}

    def columns(self, batch: pl.DataFrame) -> list[pl.Series]:
        actions, slates = parsed(taken(batch, self._keys)), self._slates
        each = [action if slates or action is None else [action] for action in actions]
        flat = [item for items in each for item in items or ()]
        items = label_series(flat, self._types) if self._last.key else self._structs(flat)
        action = _lists(items, each)
        columns = [(action if slates else action.list.first()).alias("action")]
        if self._records or self._listed:
            columns.append(self._available(batch).alias("available"))
        return columns

    def _available(self, batch: pl.DataFrame) -> pl.Series:
        listed, key = parsed(batch["available"]), self._last.key
        keys = [own or self._keys.get(p) for own, p in zip(listed, batch["policy"], strict=True)]
        if not self._records:
            return pl.Series(values=keys, dtype=TEXTS)
        rows = []
        for own, texts, candidates in zip(listed, keys, parsed(batch["candidates"]), strict=True):
            if candidates is None:
                rows.append([{key: text} for text in texts or ()] if key else _records(texts or []))
            elif key and (allowed := set(own or ())):
                rows.append([row for row in candidates if _key_of(row, key) in allowed])
            else:
                rows.append(candidates)
        return _lists(self._structs([row for each in rows for row in each]), rows)

    def _structs(self, records: list[Any]) -> pl.Series:
        return pl.DataFrame(self._traits.columns(records, self._forms)).to_struct()

    def flags(self, names: Mapping[str, str]) -> dict[str, Any]:
        kinds = self._last.features
        stated = [name for name in kinds if self._records and KINDS[kinds[name]].is_categorical]
        return {
            "available": names["available"] if self._records or self._listed else None,
            "clicked": names["clicked"] if self._slates else None,
            "categorical": tuple(stated),
        }

    def items(self) -> pl.DataFrame | None:
        """The table of items, each described as in the latest policy that knew it."""
        if (key := self._last.key) is None:
            return None
        catalogues = [
            catalogue.rename({catalogue.columns[0]: key}) for catalogue in self._catalogues.values()
        ]
        if not self._last.features:  # a key is all that there is to know, so any may be listed
            catalogues.append(pl.DataFrame({key: sorted(self._named)}, {key: pl.String}))
        catalogue = pl.concat(catalogues, how="diagonal_relaxed")
        return catalogue.unique(key, keep="last", maintain_order=True)


def _as_logged(catalogue: pl.DataFrame, actions: Items | Slates) -> pl.DataFrame:
    """Cast a catalogue's columns so that a log's reader finds the same kinds as in training."""
    labels = [name for name, kind in actions.features.items() if KINDS[kind].is_categorical]
    typed = catalogue.with_columns(as_given(catalogue, actions.features).get_columns())
    return typed.cast(dict.fromkeys(labels, pl.Categorical))


def _records(texts: list[str]) -> list[Any]:
    """A catalogue whose items have no key holds each as JSON."""
    return parsed(pl.Series(texts, dtype=pl.String))


def _key_of(record: Mapping[str, Any], key: str) -> str:
    own = key if key in record else next((name for name in record if fold(name) == fold(key)), key)
    return label_of(record.get(own))


def _lists(flat: pl.Series, rows: list[Any]) -> pl.Series:
    """Split `flat` into lists with the lengths of `rows`. An empty list becomes null."""
    lengths = pl.Series([len(row or ()) for row in rows], dtype=pl.Int64)
    places = pl.DataFrame({"row": range(len(rows))})
    owners = places.select(pl.col("row").repeat_by(lengths).explode(empty_as_null=False))
    grouped = owners.with_columns(values=flat).group_by("row").agg("values")
    return places.join(grouped, on="row", how="left", maintain_order="left")["values"]


# How each kind of action is read back. Each takes the policies' action spaces and catalogues.
CELLS: dict[type, Callable[[dict[str, Any], Mapping[str, str]], ActionCells]] = {
    Choices: ChoiceCells,
    Levers: LeverCells,
    Amounts: AmountCells,
    Items: ItemCells,
    Slates: ItemCells,
}


@dataclass(frozen=True)
class JournalTable:
    """A row for every decision, with what was learned about the columns while reading."""

    table: Table
    names: dict[str, str]  # what the table calls each of the journal's own columns
    policies: dict[str, Description]  # by id; the live one that decided last is at the end
    feature_types: FeatureTypes
    actions: ActionCells
    metrics: MetricCells
    listed: pl.Series  # whether each decision is a campaign's
    opened: float = field(default_factory=time.time)  # ages are counted up to this time

    @property
    def latest(self) -> Description:
        """The live policy that decided last."""
        return list(self.policies.values())[-1]

    @property
    def served_features(self) -> dict[str, Kind]:
        """Every feature that a served policy read, as the latest of them read it."""
        return _served_features(self.policies)

    def column(self, own: str) -> pl.Expr:
        """One of the journal's own columns, by its name in OWN."""
        return pl.col(self.names[own])

    @property
    def seconds(self) -> pl.Expr:
        """Each decision's time, as it is stored."""
        return self.column("time").dt.epoch("us") / 1e6

    def decided_by(self, run: str) -> pl.Expr:
        """Whether this run made a decision, exploring or not."""
        return decided_by(run, self.policies, self.column("policy"))

    def with_action_named(self, name: str) -> "JournalTable":
        if name in self.table.schema:
            return self
        table = replace(self.table, frame=self.table.frame.rename({self.names["action"]: name}))
        return replace(self, table=table, names=self.names | {"action": name})


def open_journals(name: str, paths: Sequence[Path]) -> JournalTable:
    """Read journals as one table, with a row for every decision, archived or not.

    It takes three passes, through scratch files: copy the stored rows, find the type of each
    feature, action and metric, and convert the rows to those types.
    """
    scratch, copies, pieces, listed = Scratch(), [], [], []
    policies: dict[str, Description] = {}
    items: dict[str, str] = {}
    latest: dict[str, float] = {}
    experimented = tried = ended = False
    last_time = pl.col("time").filter(pl.col("arm").ne_missing(CONTROL)).max().fill_null(0)
    for path in paths:
        rows = 0
        with opened_to_read(path) as journal:
            is_listed, is_single = in_campaigns(journal), in_campaigns(journal, single=True)
            for batch in stored_batches(journal, path):
                ended |= batch["terminal"].count() > 0
                listed.append(batch.select(is_listed).to_series())
                batch = batch.with_columns(
                    terminal=pl.when(is_single).then(1).otherwise("terminal").cast(pl.Int8)
                )
                copies.append(scratch.file(".arrow"))
                batch.write_ipc(copies[-1], compression="lz4")
                for policy, when in batch.group_by("policy").agg(last_time).iter_rows():
                    latest[policy] = max(when, latest.get(policy, 0))
                experimented |= batch["arm"].count() > 0
                tried |= batch["tried"].count() > 0
                advance("Reading the journal", rows := rows + len(batch))
            for policy, description, catalogue in journal.execute("SELECT * FROM policies"):
                policies[policy] = Description.model_validate_json(description)
                items[policy] = catalogue
        pieces.append(Piece(str(path), pl.LazyFrame(), rows, settled=True))
    if not copies:
        raise NotYetError(
            f"{name} holds no decisions yet. Make some with nextbest decide, or at /decide."
        )

    policies = {policy: policies[policy] for policy in sorted(latest, key=latest.__getitem__)}
    feature_types = FeatureTypes(_served_features(policies))
    actions, metrics = _action_cells(policies, items), MetricCells()
    for copy in copies:
        batch = pl.read_ipc(copy.read_bytes())
        feature_types.count(parsed(batch["features"]))
        actions.count(batch)
        metrics.count(batch)
    names = _own_names(list(policies.values()), feature_types.features)
    for role in names.values():
        feature_types.features.pop(fold(role), None)
    forms = feature_types.forms()
    metrics.settle_names(feature_types, names.values())

    propensities = None
    if experimented or tried:
        stored = pl.scan_ipc(copies, glob=False).select(PROPENSITY_COLUMNS).collect()
        propensities = mixture_propensities(stored)
    # Beside a policy of single decisions, an episode's id may only keep a customer in one arm.
    single = any(each.features and not each.columns.episode for each in policies.values())
    one_step = experimented and single and not ended

    typed, size = [], max(1, memory.SMALL_BATCH // (len(forms) + actions.width))
    for done, copy in enumerate(copies):
        advance("Reading the journal's features", done, len(copies))
        for batch in pl.read_ipc(copy.read_bytes()).iter_slices(size):
            if propensities is not None:
                batch = batch.with_columns(propensities[: len(batch)])
                propensities = propensities[len(batch) :]
            own = _own_columns(batch, actions, one_step).rename(names, strict=False)
            typed.append(scratch.file(".arrow"))
            features = feature_types.columns(parsed(batch["features"]), forms)
            own.hstack([*features, *metrics.columns(batch)]).write_ipc(typed[-1], compression="lz4")
        copy.unlink()
    frame = pl.scan_ipc(typed, glob=False).with_row_index(ROW).cast({ROW: pl.Int64})
    table = Table(name, frame, tuple(pieces), scratch)
    return JournalTable(table, names, policies, feature_types, actions, metrics, pl.concat(listed))


def _served_features(policies: Mapping[str, Description]) -> dict[str, Kind]:
    return {name: kind for each in policies.values() for name, kind in each.features.items()}


def _own_columns(batch: pl.DataFrame, actions: ActionCells, one_step: bool) -> pl.DataFrame:
    rows = batch.drop("available").with_columns(
        *actions.columns(batch),
        time=(pl.col("time") * 1e6).cast(pl.Int64).cast(pl.Datetime("us")),
        terminal=pl.col("episode").is_null() | pl.col("terminal").eq_missing(1) | one_step,
    )
    return rows.select(name for name in OWN if name in rows.columns)


def _action_cells(policies: Mapping[str, Description], items: Mapping[str, str]) -> ActionCells:
    """The policy that decided last says what kind of action the journal is about."""
    last = list(policies.values())[-1].actions
    alike: dict[str, Any] = {p: d.actions for p, d in policies.items() if d.actions.is_like(last)}
    return CELLS[type(last)](alike, items)


def _own_names(policies: list[Description], features: Mapping[str, Any]) -> dict[str, str]:
    """Name the journal's own columns. One gets a prefix if a feature has its name.

    The columns of the action and of the available actions keep the names that the policies knew,
    since requests may use those names, and the next policy must take the same requests.
    """
    taken = {part for key in features for part in key.split(".")}
    names = {}
    for own in OWN:
        names[own] = own
        while names[own] in taken:
            names[own] = "journal_" + names[own]
    seen = {fold(name) for policy in policies for name in policy.features}
    for policy in policies:
        for own, name in (
            ("action", policy.action_column),
            ("available", policy.columns.available),
        ):
            if name and name != own and fold(name) not in {*seen, *names.values()}:
                names[own] = name
    if key := policies[-1].actions.item_key:
        names["action"] = key
    return names
