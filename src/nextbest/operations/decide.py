"""`decide`: a campaign's list, with every decision journalled as the service would."""

import sqlite3
import zlib
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property, partial
from hashlib import blake2b
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from nextbest import memory
from nextbest.arrays import Indices
from nextbest.data import spellings
from nextbest.data.events import KEY
from nextbest.data.features import ZONE
from nextbest.data.layout import ROW, TIME
from nextbest.data.recipe import split_names
from nextbest.data.survey import survey
from nextbest.data.table import Table
from nextbest.display import Output, as_output, check_output
from nextbest.errors import InputError, counted
from nextbest.files import PathLike
from nextbest.journal.campaigns import add_campaign, campaigns, stored_list, time_for, writing
from nextbest.journal.caps import Caps
from nextbest.journal.format import CALLER, is_journal, opened_to_read
from nextbest.operations.deployment import NEVER_EXPLORES, Deployment, journal_path
from nextbest.operations.list_rows import PLACE, as_requests, check_rows, past_in
from nextbest.operations.live_folder import LiveFolder
from nextbest.outputs import CONFIG
from nextbest.policy.choices import ChoicePolicy
from nextbest.policy.limits import Limit, Terms
from nextbest.policy.lists import HELD, LIVE, TRIED, Drawn, ListDraw, Room, Rows
from nextbest.policy.mixture import Component, Mixture
from nextbest.policy.policy import Policy, Row, completed, with_available
from nextbest.policy.samplers import Sampler
from nextbest.progress import note
from nextbest.sources import keyed
from nextbest.sources.company import time_column
from nextbest.sources.databases import is_sql_source
from nextbest.sources.list_tables import ListTable
from nextbest.sources.registry import open_table
from nextbest.sources.write import check_table, is_earlier_list, write_table
from nextbest.spec import read_toml

MOST_NAME = 200  # characters
ANSWERS = ("action", "probability", "arm", "explanation")


@dataclass(frozen=True)
class Summary:
    """What a list came to, as `decide --json` prints it."""

    campaign: str
    decisions: int
    repeated: bool  # whether the list is one that was stored already
    actions: dict[str, int] = field(default_factory=dict)  # for labels, how many rows got each
    used: dict[str, float] = field(default_factory=dict)  # of each limit and cap, in all
    exploring_cost: float | None = None  # the reward that it gives up in all, by the scores

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    def __str__(self) -> str:
        if self.repeated:
            return f'The campaign "{self.campaign}" was decided already. This is its stored list.'
        said = f'Decided and journalled {counted(self.decisions, "row")} as "{self.campaign}"'
        said += "".join(
            f"{':,'[bool(at)]} {n:,} {a}" for at, (a, n) in enumerate(self.actions.items())
        )
        said += "." + "".join(
            f' Under "{name}", it uses {use:,.6g} in all.' for name, use in self.used.items()
        )
        if self.exploring_cost:
            said += f" By the policy's own scores, exploring gives up {self.exploring_cost:,.3g}"
            said += " of the reward in all."
        return said


def decide(
    live: PathLike,
    rows: Any,
    *,
    id: str,
    campaign: str,
    out: PathLike | None = None,
    table: str | None = None,
    at: Any = None,
    budget: float | str | None = None,
    limit: str | Sequence[str] | None = None,
    explore: float = 0.0,
    evenly: bool = False,
    control: PathLike | None = None,
    control_column: str | None = None,
    share: float | None = None,
    trial: float | None = None,
    cap: str | Sequence[str] | None = None,
    explain: bool = False,
    keep: str | Sequence[str] = (),
    available: str | None = None,
    drifting: str | Sequence[str] = (),
    tables: Sequence[Row] | None = None,
    journal: PathLike | None = None,
    seed: int | None = None,
    output: Output = "polars",
    **reading: Any,
) -> Any:
    """Decide for every row of a table, and journal all of those decisions or none.

    Args:
        live: The folder of the policy in use.
        rows: A source, as `read_log` takes it. If the run has other tables, it needs only keys.
        id: The column that names each row once, such as a customer's id.
        campaign: A name for this list. The same name and rows again give the stored list.
        out: A file to write the list to, or an SQLite or PostgreSQL database.
        table: The table in that database, which gets a column "campaign" too.
        at: The time as of which rows are decided. By default each row's own, or else now.
        budget: The most that a row may cost, on average. The list never passes its total.
        limit: The same for how often actions are taken, as "call=0.3" or a list of such texts.
        explore: The share of decisions to explore on, most of all where the policy is in doubt.
        evenly: Whether to explore in every row alike.
        control: A run folder that decides for a share of the ids.
        control_column: Or the column that holds your own rule's action.
        share: The control's share; 0.1 by default.
        trial: The share of a candidate that `retrain` has put on trial.
        cap: The most of some actions in a period, as "call=500/1w", with the service's counted.
        explain: Whether to add each decision's main reasons.
        keep: Columns to copy into the list and the journal.
        available: The column of open actions, if it is not the log's.
        drifting: Columns that may be unlike the log's.
        tables: The run's other tables, as `[[tables]]` states them, if they have moved.
        journal: The journal, if it is not in the live folder.
        seed: With the campaign's name, makes the random choices repeatable.
        output: "polars" or "pandas".
        **reading: `query`, `encoding` and `date_format`, as `read_log` takes them.

    Returns:
        The list: a frame with the id, `action` and `probability` of each row.

    Example:
        >>> customers = pl.DataFrame({"customer": [7, 8], "member": [True, False]})
        >>> nextbest.decide("run", customers, id="customer", campaign="May")["action"].to_list()
        ['email', 'call']
    """
    given = {name: value for name, value in locals().items() if name not in ("output", "reading")}
    check_output(output)
    return as_output(Order(**given, reading=reading).listed()[0], output)


@dataclass(frozen=True)
class Order:
    """The steps that carry out `decide`. Its fields are that function's arguments."""

    live: PathLike
    rows: Any
    id: str
    campaign: str
    out: PathLike | None
    table: str | None
    at: Any
    budget: float | str | None
    limit: str | Sequence[str] | None
    explore: float
    evenly: bool
    control: PathLike | None
    control_column: str | None
    share: float | None
    trial: float | None
    cap: str | Sequence[str] | None
    explain: bool
    keep: str | Sequence[str]
    available: str | None
    drifting: str | Sequence[str]
    tables: Sequence[Row] | None
    journal: PathLike | None
    seed: int | None
    reading: dict[str, Any]

    def listed(self) -> tuple[pl.DataFrame, Summary]:
        """The journal comes first, so no list exists that it lacks."""
        if not 0 < len(str(self.campaign).strip()) <= MOST_NAME:
            raise InputError(f"--campaign needs a name of 1 to {MOST_NAME} characters.")
        listed = None
        if is_journal(self._path):
            with opened_to_read(self._path) as sql:
                listed = stored_list(sql, self._name, self._digest)
        write = self._writer(self._columns if listed is None else listed.columns)
        listed, summary = self._decided() if listed is None else self._repeated(listed)
        try:
            write(listed)
        except (InputError, OSError) as error:
            raise InputError(
                f"{str(error).rstrip('.')}. The campaign is in the journal, so the same command "
                "will write its list."
            ) from None
        note(str(summary))
        return listed, summary

    @property
    def _name(self) -> str:
        return str(self.campaign).strip()

    @cached_property
    def _mixture(self) -> Mixture:
        if self.control_column and self.control not in (None, CALLER):
            raise InputError("--control RUN and --control-column are two controls. Pass one.")
        if self.control == CALLER and not self.control_column:
            raise InputError("Your own rule's actions are needed. Name their --control-column.")
        control = CALLER if self.control_column else Path(self.control) if self.control else None
        # Each campaign draws anew, or the same rows would be explored every time.
        seed = None if self.seed is None else self.seed * 2**35 + zlib.crc32(self._name.encode())
        shares = self.explore, control, self.share, self.trial
        return Deployment(Path(self.live), *shares, seed, evenly=True).mixture

    @property
    def _policy(self) -> Policy:
        return self._mixture.live.policy

    @cached_property
    def _path(self) -> Path:
        return journal_path(Path(self.live).expanduser(), self.journal)

    @cached_property
    def _given(self) -> Table:
        source = open_table(self.rows, **keyed.reading("decide", self.reading))
        if not source.rows:
            raise InputError(f"{source.name} has no rows, so there is nothing to decide.")
        return source

    @cached_property
    def _members(self) -> pl.DataFrame:
        """Each row's KEY, and the TIME as of which it is decided."""
        source, time = self._given, self._times.cells
        rows = source.collect(source.frame.select(ROW, keyed.keys(source, self.id, "--id"), time))
        source.forbid(rows, pl.col(KEY).is_null(), f'"{self.id}" is blank, but every row needs it.')
        message = (
            f'"{self.id}" is "<cell>" again, but a list holds each id once. Remove the repeats.'
        )
        source.forbid(rows, ~pl.col(KEY).is_first_distinct(), message, cell=pl.col(KEY))
        return rows

    @cached_property
    def _times(self) -> keyed.Times:
        column = self.at is None and time_column(self._given, self._policy.manifest.columns)
        # A --time that counts steps says nothing of when a row is decided.
        if column and survey(self._given, {column: "order"})[column].kind == "date":
            return keyed.times(self._given, column, "--time")
        zoned = self.at is None or bool(ZONE.search(str(self.at)))
        return keyed.Times(pl.lit(self._moment, pl.Int64).alias(TIME), zoned)

    @property
    def _moment(self) -> int:
        return keyed.now() if self.at is None else keyed.moment(self.at, "--at")

    @cached_property
    def _digest(self) -> str:
        """Of the table's cells and of --at, whatever the order of rows and columns."""
        source, total = self._given, 0 if self.at is None else self._moment
        cells = [
            pl.col(name) if source.schema[name].is_nested() else spellings.label(pl.col(name))
            for name in sorted(source.schema)
            if source.schema[name] != pl.Binary
        ]
        for batch in source.batches(source.frame.select(cells), "Reading"):
            lines = batch.write_ndjson().encode().splitlines()
            total += sum(int.from_bytes(blake2b(line, digest_size=8).digest()) for line in lines)
        return f"{total % 2**64:016x}"

    @cached_property
    def _source(self) -> Table:
        """With every feature that any of the mixture's policies reads."""
        source = self._given
        tables = self.tables or self._edited.get("columns", {}).get("tables")
        for component in self._components.values():
            source = completed(component.policy, source, self.at, tables)
        return source

    @cached_property
    def _edited(self) -> dict[str, Any]:
        """The live folder's config.toml, if its user has edited it."""
        folder = LiveFolder(Path(self.live).expanduser())
        return read_toml(folder.path / CONFIG) if folder.is_edited else {}

    @property
    def _limits(self) -> list[Limit]:
        """Those that take the place of the policy's own: an edit's, and then the flags'."""
        edited = Terms.parse({key: self._edited.get(key) for key in ("budget", "limit", "limits")})
        asked = Terms.parse({"budget": self.budget, "limit": self.limit})
        counted = (x for x in edited.all_limits if not x.columns and x.bound is not None)
        return [*(counted if self._policy.lists_whole_episodes else ()), *asked.all_limits]

    @cached_property
    def _components(self) -> dict[int, Component]:
        mixture = self._mixture
        each = {LIVE: mixture.live, HELD: mixture.control, TRIED: mixture.candidate}
        return {who: component for who, component in each.items() if component}

    @cached_property
    def _kept(self) -> list[str]:
        """The columns that the list shows before its answers."""
        own = self._given.need(self.id, "--id")
        asked = split_names(self.keep)
        names = list(
            dict.fromkeys([own, *(self._source.matching(asked, "--keep") if asked else ())])
        )
        for name in set(names) & set(ANSWERS):
            raise InputError(
                f'A list has its own "{name}". Rename that column of {self._given.name}.'
            )
        return names

    @property
    def _columns(self) -> list[str]:
        arm = ["arm"] * bool(self._mixture.control_share)
        return [*self._kept, *ANSWERS[:2], *arm, *["explanation"] * self.explain]

    def _writer(self, columns: list[str]) -> Callable[[pl.DataFrame], None]:
        """What writes the list, once it is known that nothing would be lost by that."""
        if self.table:
            if self.out is None:
                raise InputError("--table is in a database. Name that with --out.")
            (table := ListTable(str(self.out), self.table)).check(columns)
            return partial(table.write, self._name)
        if self.out is None:
            return lambda _: None
        if is_sql_source(self.out) or Path(self.out).suffix in (".db", ".sqlite"):
            raise InputError("--out is a database, so name the list's --table.")
        path = check_table(self.out, partial(is_earlier_list, columns), [self.rows])
        return lambda listed: write_table(listed.iter_slices(memory.SMALL_BATCH // 10), path)

    def _repeated(self, listed: pl.DataFrame) -> tuple[pl.DataFrame, Summary]:
        return listed, Summary(self._name, len(listed), True, self._counts(listed))

    def _counts(self, listed: pl.DataFrame) -> dict[str, int]:
        if not (actions := self._mixture.actions).is_labelled:
            return {}
        counts = listed["action"].value_counts().rows()
        return dict(sorted((actions.text_of(action), count) for action, count in counts))

    def _decided(self) -> tuple[pl.DataFrame, Summary]:
        """Everything is ready before the journal is locked, unless a cap needs its counts."""
        caps = Caps([self.cap] if isinstance(self.cap, str) else self.cap or ())
        caps.check(self._mixture.actions)
        check_rows(self._rows[LIVE], self.drifting)
        draw, single = self._draw(), self._policy.lists_whole_episodes
        drawn = None if caps.each else self._drawn(draw, [])
        # In a random order, so that the latest decisions are a fair sample for `monitor`.
        ids, order = self._members[KEY], self._policy.random.permutation(len(self._members))
        episodes = ids if self._mixture.control_share or not single else ids.clear(len(ids))
        requests = as_requests([*self._rows.values()], self._journalled, episodes, order)
        kept = self._source.collect(self._source.frame.select(self._kept))
        with writing(self._path) as journal:
            if (listed := stored_list(journal.sql, self._name, self._digest)) is not None:
                return self._repeated(listed)  # another process was first
            self._check_order(journal.sql)
            rooms = self._rooms(caps, journal.sql) if caps.each else []
            drawn = drawn or self._drawn(draw, rooms)
            is_full = any(drawn.used[room.title] >= room.most for room in rooms)
            stored, listed = drawn.stored.with_columns(capped=is_full), kept.hstack(drawn.answers)
            add_campaign(
                journal,
                self._name,
                self._digest,
                listed,
                self._members[order],
                (each.hstack(stored[each[PLACE]]) for each in requests),
                [component.record for component in self._components.values()],
                single,
                self._times.zoned,
            )
        figures = self._counts(listed), drawn.used, drawn.exploring_cost
        return listed, Summary(self._name, len(listed), False, *figures)

    def _check_order(self, sql: sqlite3.Connection) -> None:
        """An episode's steps are in the order in which they were stored."""
        if self.at is None or self._policy.lists_whole_episodes:
            return
        for later in (each for each in campaigns(sql) if each.start > self._moment):
            raise InputError(
                f'--at is before the campaign "{later.name}", but the steps of an episode must be '
                "decided in order. Give a later time, or leave it out."
            )

    @property
    def _journalled(self) -> list[str]:
        """The columns beside the features that a later policy may need. A first one keeps all."""
        source, policy = self._source, self._rows[LIVE].policy
        if not policy.manifest.features:
            used = (policy.available_in(source), source.find(self.control_column or ""))
            return [name for name in source.schema if name not in used]
        own = policy.manifest.columns
        named = (*own.confounders, *own.protected, *own.segments, own.unit, own.weight)
        return list(dict.fromkeys([*self._kept, *source.matches(filter(None, named))]))

    def _rooms(self, caps: Caps, sql: sqlite3.Connection) -> list[Room]:
        actions, now = self._mixture.actions, time_for(sql, self._members[TIME].to_numpy().max())
        labels = [spellings.label_of(label) for label in actions.by_index(None)]
        rooms = []
        for cap, covered, left in caps.rooms(sql, actions, now):
            uses = np.isin([labels], [*covered]).astype(float)
            rooms.append(Room(f"the cap on {'|'.join(cap.actions)}", uses, left))
        return rooms

    @cached_property
    def _rows(self) -> dict[int, Rows]:
        return {
            who: Rows(
                replace(each, policy=with_available(each.policy, self._source, self.available)),
                self._source,
                past_in(self._path, each.policy, self._members[KEY]),
            )
            for who, each in self._components.items()
        }

    def _draw(self) -> ListDraw:
        mixture, ids = self._mixture, self._members[KEY]
        who: Indices = np.full(len(ids), LIVE)
        if mixture.candidate:
            who[np.fromiter(map(mixture.tries, ids), bool)] = TRIED
        if mixture.control_share:
            who[np.fromiter(map(mixture.holds_out, ids), bool)] = HELD
        callers = None
        if self.control_column:
            name = self._source.need(self.control_column, "--control-column")
            is_amount = mixture.actions.is_continuous and not self._source.schema[name].is_nested()
            cells = keyed.values(self._source, [name]) if is_amount else [name]
            callers = self._source.collect(self._source.frame.select(cells)).to_series()
        return ListDraw(mixture, self._rows, who, callers, self.explain)

    def _drawn(self, draw: ListDraw, rooms: list[Room]) -> Drawn:
        policy, asked = self._policy, self._limits
        if not policy.manifest.sampler.explores:
            note(f"warning: {NEVER_EXPLORES}.")
        if not isinstance(policy, ChoicePolicy):
            if asked:
                raise policy.only_for_labels("Setting a limit without training")
            return draw.of_others()
        # As `can_focus`, for a policy whose sampler has had --explore added.
        is_plain = vars(policy.manifest.sampler) == vars(Sampler().exploring(self.explore))
        can_focus = policy.takes_one_step and is_plain
        return draw.of_labels(asked, rooms, self.explore if can_focus and not self.evenly else None)
