"""One or several journals as a table of every decision, converted a batch at a time."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import polars as pl

from nextbest import memory
from nextbest.actions.amounts import Amounts
from nextbest.actions.choices import Choices, Levers
from nextbest.actions.items import Items, Slates
from nextbest.errors import NotYetError
from nextbest.files import Scratch
from nextbest.journal.cells import ActionCells, AmountCells, ChoiceCells, ItemCells, LeverCells
from nextbest.journal.features import FeatureTypes, MetricCells
from nextbest.journal.format import CONTROL, Description, ServedId, opened_to_read, parsed
from nextbest.journal.rows import PROPENSITY_COLUMNS, mixture_propensities, stored_batches
from nextbest.progress import advance
from nextbest.tables.kinds import Kind
from nextbest.tables.layout import ROW
from nextbest.tables.table import Piece, Table, fold

OWN = (
    *("id", "time", "policy", "episode", "action", "probability", "available", "reward"),
    *("delay", "revised", "terminal", "clicked", "arm"),
)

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
    opened: float = field(default_factory=time.time)  # ages are counted up to this time

    @property
    def latest(self) -> Description:
        """The live policy that decided last."""
        return list(self.policies.values())[-1]

    @property
    def served_features(self) -> dict[str, Kind]:
        """Every feature that a served policy read, as the latest of them read it."""
        return {n: kind for each in self.policies.values() for n, kind in each.features.items()}

    def column(self, own: str) -> pl.Expr:
        """One of the journal's own columns, by its name in OWN."""
        return pl.col(self.names[own])

    @property
    def seconds(self) -> pl.Expr:
        """Each decision's time, as it is stored."""
        return self.column("time").dt.epoch("us") / 1e6

    def decided_by(self, run: str) -> pl.Expr:
        """Whether this run made a decision, exploring or not."""
        ids = {text: ServedId.parse(text) for text in self.policies}
        texts = [text for text, served in ids.items() if served.is_of(run)]
        return self.column("policy").is_in(texts)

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
    scratch, copies, pieces = Scratch(), [], []
    policies: dict[str, Description] = {}
    items: dict[str, str] = {}
    latest: dict[str, float] = {}
    experimented = tried = ended = False
    last_time = pl.col("time").filter(pl.col("arm").ne_missing(CONTROL)).max().fill_null(0)
    for path in paths:
        rows = 0
        with opened_to_read(path) as journal:
            for batch in stored_batches(journal, path):
                copies.append(scratch.file(".arrow"))
                batch.write_ipc(copies[-1], compression="lz4")
                for policy, when in batch.group_by("policy").agg(last_time).iter_rows():
                    latest[policy] = max(when, latest.get(policy, 0))
                experimented |= batch["arm"].count() > 0
                tried |= batch["tried"].count() > 0
                ended |= batch["terminal"].count() > 0
                advance("Reading the journal", rows := rows + len(batch))
            for policy, description, catalogue in journal.execute("SELECT * FROM policies"):
                policies[policy] = Description.model_validate_json(description)
                items[policy] = catalogue
        pieces.append(Piece(str(path), pl.LazyFrame(), rows, settled=True))
    if not copies:
        raise NotYetError(f"{name} holds no decisions yet. Send the service some, at /decide.")

    policies = {policy: policies[policy] for policy in sorted(latest, key=latest.__getitem__)}
    feature_types = FeatureTypes(
        {n: kind for each in policies.values() for n, kind in each.features.items()}
    )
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
        advance("Typing the journal's features", done, len(copies))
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
    return JournalTable(table, names, policies, feature_types, actions, metrics)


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
