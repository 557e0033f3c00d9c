"""What every kind of policy does: score rows with its model, and select by its sampler.

A subclass for each kind of action implements `select` for one row, and `choose` for a frame.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from functools import cached_property
from hashlib import sha256
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
import polars as pl

from nextbest.data.actions.choices import Choices
from nextbest.data.columns import Columns
from nextbest.data.features import CellReader, flattened, noting_blanks, typed_features
from nextbest.data.history import Past
from nextbest.data.layout import AVAILABLE, EVERY_ACTION, ROW
from nextbest.data.log import Log
from nextbest.data.past import recalled
from nextbest.data.spellings import items_of
from nextbest.data.table import Table, fold
from nextbest.display import Output, as_output, check_output
from nextbest.errors import InputError, listing, suggestion
from nextbest.files import PathLike
from nextbest.forks import Draws
from nextbest.policy.effects import AddedColumns
from nextbest.policy.features.blocks import Cells
from nextbest.policy.features.encoder import run_rows
from nextbest.policy.features.graph import Feed, Session
from nextbest.policy.likeness import NoticeLog, Notices, RowCheck, checked
from nextbest.policy.limits import Limit, Terms
from nextbest.policy.manifest import Manifest, save_policy
from nextbest.policy.reasons.explainer import Explainer
from nextbest.sources.company import dated, with_features
from nextbest.sources.registry import open_table

Row = Mapping[str, Any]
BatchChooser = Callable[[pl.DataFrame, bool], pl.DataFrame]  # as `Policy.choose`


@dataclass(frozen=True)
class Decision:
    """What `Policy.decide` gives.

    Attributes:
        action: What to do: a label, an amount, an item or a slate.
        probability: The chance that this was picked. It is None for an amount that is certain.
        scores: What each available action is expected to earn.
        distributions: From `c51` and `qr-dqn`, each available action's "returns", lowest first,
            and their "chances".
        explanation: The reasons, if they were asked for.
        warnings: What was probably not meant in the row or its available actions.

    Example:
        >>> decision = run.policy.decide({"member": False})
        >>> decision.action, decision.probability
        ('call', 1.0)
    """

    action: Any
    probability: float | None
    scores: dict[Any, float]
    distributions: dict[Any, dict[str, list[float]]] | None = None
    explanation: dict[str, Any] | None = None
    warnings: tuple[str, ...] = ()


class Policy(ABC):
    """A model that scores actions, and a sampler that picks one. `train` and `load` make one.

    `decide`, `predict`, `with_items`, `with_limits`, `save` and `id` are public.

    Example:
        >>> policy = nextbest.load("run")
        >>> policy.decide({"member": True}, available=["call"]).action
        'call'
        >>> policy.predict(offers.head(4))["action"].to_list()
        ['email', 'email', 'call', 'call']
        >>> thrifty = policy.with_limits(offers, limit="call=0.1")
        >>> thrifty.predict(offers)["action"].to_list().count("call")
        40
    """

    scores_rows_alone: ClassVar[bool] = True  # else its model also needs each row's candidates
    explained_output: ClassVar[str] = "scores"

    def __init__(self, manifest: Manifest, model: bytes, seed: int | None = None) -> None:
        self.manifest = manifest.model_copy(update={"model_sha256": sha256(model).hexdigest()})
        self.model = model
        self.folder: Path | None = None  # where it was loaded from
        self.learned = b""  # learned.json: fingerprints of the episodes that it learned from
        self.random = np.random.default_rng(seed)
        self._seeded = seed is not None
        self._notice_log = NoticeLog()
        self.session = Session(model)
        self.cells = CellReader(manifest.features, manifest.spellings)

    @property
    def random(self) -> np.random.Generator:
        return self._draws.generator

    @random.setter
    def random(self, generator: np.random.Generator) -> None:
        self._draws = Draws(generator)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of a seeded policy goes on with the same draws. Others draw their own."""
        state: dict[str, Any] = {n: vars(self)[n] for n in ("folder", "learned", "_seeded")}
        state |= {"random": self.random} if self._seeded else {}
        return type(self), (self.manifest, self.model), (None, state)

    def __repr__(self) -> str:
        return f"<Policy {self.id}, learned by {self.manifest.learner}>"

    @cached_property
    def id(self) -> str:
        """A short name that changes whenever the decisions could."""
        return self.manifest.id

    def decide(
        self,
        row: Row,
        available: Iterable[Any] | None = None,
        candidates: Any = None,
        *,
        explain: bool = False,
        history: Iterable[Row] | None = None,
    ) -> Decision:
        """Choose for one row.

        Args:
            row: The features by name, written as the log had them.
            available: The actions that are open. By default, those that the row lists, or all.
            candidates: For items, a row of features for each one to choose from.
            explain: Whether to give the reasons.
            history: The "action" and "reward" of the episode's earlier decisions, oldest first.

        Returns:
            A `Decision`.
        """
        if isinstance(available, Iterator):
            available = list(available)
        if isinstance(history, Iterator):
            history = list(history)
        cells, offer = self.read(row, history), self.offered(row, available, candidates)
        decision = self.decision(cells, *offer, explain)
        notices = self.notices(row, cells, *offer, history)
        return replace(decision, warnings=tuple(notices.values())) if notices else decision

    def notices(
        self, row: Row, cells: Cells, available: Any, candidates: Any, history: Any = None
    ) -> Notices:
        """Log and return warnings about a request, whose `cells` were read from `row`."""
        notices: Notices = {}
        if available is None and candidates is None and self.closes_actions:
            notices["no_available"] = (
                'The log said which actions were open, but this request has no "available", so '
                "all count as open."
            )
        if unknown := self.unknown_in(available):
            notices["unknown_action"] = (
                f'"available" lists {listing((text[:80] for text in unknown), 5)}, which this '
                "policy never saw, and so cannot choose."
            )
        if history is not None and (manifest := self.manifest).history:
            taken = [
                manifest.actions.text_of(each) for each in manifest.history.actions_in(history)
            ]
            if unknown := self.unknown_in(list(dict.fromkeys(filter(None, taken)))):
                notices["unknown_history"] = (
                    f'"history" has {listing((text[:80] for text in unknown), 5)}, which this '
                    "policy never saw, and so counts as none of its actions."
                )
        if self.cells.lacks_all(row):
            notices["no_features"] = (
                f"The row has none of the policy's features, such as "
                f"{listing(self.manifest.features, 3)}, so all of them count as missing."
            )
        elif lacking := self._row_check.lacking(row):
            notices["missing_feature"] = lacking
        if far := self._row_check.far(cells):
            notices["out_of_range"] = far
        # Runs from before profiles did not record whether their times had a zone.
        if self.manifest.profile and (zones := self.cells.zone_notes(row)):
            notices["time_zone"] = zones[0]
        self._notice_log.add(notices)
        return notices

    @cached_property
    def closes_actions(self) -> bool:
        """Whether its log had rows in which an action was not available."""
        manifest = self.manifest
        return bool(manifest.columns.available) and not (
            manifest.profile and manifest.profile.all_open
        )

    @cached_property
    def _row_check(self) -> RowCheck:
        return RowCheck(self.manifest)

    def unknown_in(self, available: Any) -> list[str]:
        """Return the listed actions that this policy does not know, and so cannot choose."""
        return []

    def read(self, row: Row, history: Iterable[Row] | None = None) -> Cells:
        """Read the model's inputs from one row. With no history, it is its episode's first."""
        cells, manifest = self.cells.read(row), self.manifest
        if manifest.history is None:
            return cells
        return {
            **cells,
            **manifest.history.cells(() if history is None else history, manifest.actions),
        }

    def decision(self, cells: Cells, available: Any, candidates: Any, explain: bool) -> Decision:
        """As `decide`, for a row that has been read."""
        self.refuse_candidates(candidates)
        feed = self.manifest.encoder.pack_row(cells)
        decision = self.select(outputs := self.beside(self.session.run(feed), cells), available)
        if explain:
            return replace(decision, explanation=self.explanation(cells, feed, outputs, decision))
        return decision

    def explanation(
        self, cells: Cells, feed: Feed, outputs: Feed, decision: Decision
    ) -> dict[str, Any]:
        """Explain a decision of `select`. `feed` is the row as the encoder packs it."""
        raise NotImplementedError

    @cached_property
    def explainer(self) -> Explainer:
        manifest, session = self.manifest, self.session.only(self.explained_output)
        return Explainer(
            session, manifest.encoder, manifest.inputs, manifest.profile, manifest.rules
        )

    @abstractmethod
    def select(self, outputs: Feed, available: Any) -> Decision:
        """Choose for one row, from the model's outputs and the actions that are available."""

    def probability(self, outputs: Feed, available: Any, action: Any) -> float | None:
        """Return the probability that `select` gives this action. Only labels have one."""
        return None

    def offers(self, action: Any, available: Any) -> bool:
        """Whether these available actions allow an action, or each item of a slate."""
        items = action if isinstance(action, list) else [action]
        if available is None or isinstance(items[0], dict):
            return True
        return set(items_of(items)) <= set(items_of(available))

    def open_labels(self, available: Any) -> set[str]:
        """Return the available labels that this policy knows. Other kinds of action have none."""
        return set()

    def refuse_candidates(self, candidates: Any) -> None:
        """Refuse candidates, for a policy whose actions have no features."""
        if candidates is not None:
            raise InputError(
                'This policy was trained without --action-features, so it cannot score "candidates"'
                '. Leave them out; "available" narrows its own actions.'
            )

    @abstractmethod
    def choose(self, rows: pl.DataFrame, explain: bool = False) -> pl.DataFrame:
        """Choose for a frame of typed features and AVAILABLE.

        Returns `action`, `probability` and, with `explain`, `explanation`.
        """

    def read_available(self, table: Table, column: str) -> pl.Expr:
        """Read a table's --available column as `choose` takes it."""
        return EVERY_ACTION

    def available_in(self, table: Table) -> str | None:
        """Name the column that lists each row's actions. A journal knows its own."""
        name = table.origin.roles["available"] if table.origin else self.manifest.columns.available
        return table.find(name or "")

    def chooser(self, table: Table) -> tuple[pl.Expr, BatchChooser]:
        """Return a table's AVAILABLE, and the function that chooses for its rows."""
        if column := self.available_in(table):
            return self.read_available(table, column), self.choose
        return EVERY_ACTION, self.choose

    @property
    def item_table(self) -> pl.DataFrame | None:
        """The policy's own items, as `read_log` takes them for `action_features`."""
        return None

    def with_items(self, table: Any, encoding: str = "utf-8") -> Self:
        """Change the items to choose from, without learning again.

        Args:
            table: A frame or file with a row for each item, under the key that the log had.
            encoding: That of a text file.

        Returns:
            A policy with the same model and these items.
        """
        raise InputError(
            "This policy was trained without --action-features, so it cannot take new items. "
            "Train it again with a table that describes them."
        )

    def with_items_of(self, other: "Policy") -> Self:
        """Return the policy with the other's items, where both have a table of them."""
        return self

    def items_beyond(self, other: "Policy") -> list[Any]:
        """The keys in this policy's table of items that the other's lacks."""
        return []

    def with_limits(
        self,
        table: Any,
        encoding: str = "utf-8",
        *,
        budget: float | str | None = None,
        limit: str | Sequence[str] | None = None,
        limits: Sequence[Row] | None = None,
    ) -> Self:
        """Set new limits, without learning again.

        Each replaces the policy's limit on the same thing, and its others stay.

        Args:
            table: Rows like those that the limits are to hold over.
            encoding: That of a text file.
            budget: The most that a row may cost, on average.
            limit: The most times that actions may be taken in a row, on average, as "call=0.3".
            limits: Limits in their general form, as `train` takes them.

        Returns:
            A policy with the same scores, and with prices that keep the limits.
        """
        asked = Terms.parse({"budget": budget, "limit": limit, "limits": limits}).all_limits
        if not asked:
            return self
        source = completed(self, open_table(table, encoding, blank_rows=True))
        source, query, _ = typed_query(self, source)
        return self.repriced(source.batches(query, "Pricing"), asked)

    def repriced(self, batches: Iterable[pl.DataFrame], limits: Sequence[Limit]) -> Self:
        """Return the policy with prices that keep these limits over the batches' rows."""
        raise self.only_for_labels("Setting a limit without training")

    def list_chooser(
        self, batches: Iterable[pl.DataFrame], scores: bool, allocate: bool | None
    ) -> BatchChooser | None:
        """Return a function for these batches in turn, or None if `choose` will do."""
        if scores or allocate:
            raise self.only_for_labels("--allocate" if allocate else "--scores")
        return None

    @property
    def takes_one_step(self) -> bool:
        """Whether each episode of its log had a single decision."""
        manifest = self.manifest
        if manifest.profile:
            return manifest.profile.first is None
        return bool(manifest.features) and not manifest.columns.episode

    @property
    def lists_whole_episodes(self) -> bool:
        """Whether each row of a list is an episode, as it is taken to be for a first policy."""
        return self.takes_one_step or not self.manifest.columns.episode

    def only_for_labels(self, asked: str) -> InputError:
        noun = self.manifest.actions.noun
        return InputError(
            f"{asked} is for a few named actions, but this policy chooses {noun}. Leave it out."
        )

    def predict(
        self,
        table: Any,
        keep: Sequence[str] = (),
        encoding: str = "utf-8",
        action_features: Any = None,
        *,
        explain: bool = False,
        scores: bool = False,
        effects: bool = False,
        over: Any = None,
        amounts: str | Sequence[float] | None = None,
        allocate: bool | None = None,
        available: str | None = None,
        drifting: str | Sequence[str] = (),
        output: Output = "polars",
        query: str | None = None,
        date_format: str | None = None,
        at: Any = None,
        tables: Sequence[Row] | None = None,
        **limits: Any,
    ) -> Any:
        """Choose for each row of a table.

        Args:
            table: A source, as `read_log` takes it.
            keep: Columns to copy beside the answers.
            encoding: That of a text file.
            action_features: The items to choose from, in place of the policy's own.
            explain: Whether to add each decision's main reasons.
            scores: Whether to add each action's score.
            effects: Whether to add what each action changes for the row, with its interval.
            over: The action that those are taken over; the log's commonest by default.
            amounts: Adds the expected reward at each of these, for a policy that sets an amount.
            allocate: By default, a one-step list is adjusted where it could pass a limit. True
                always gives the best list within the limits, and False decides each row alone.
            available: The column of open actions, if it is not the log's. "" opens them all.
            drifting: Columns that may be unlike the log's.
            output: "polars", or "pandas", which keeps the index of a pandas table.
            query: Selects the rows of a database.
            date_format: Settles dates such as 03/04/2025.
            at: The time as of which features are worked out from the run's other tables, and
                the date of rows that lack theirs. By default each row's own time, or else now.
            tables: Those tables, as `[[tables]]` states them, if they have moved.
            **limits: As `with_limits` takes them.

        Returns:
            A frame with `action` and `probability` for each row, in order.
        """
        check_output(output)
        policy = self if action_features is None else self.with_items(action_features, encoding)
        source = open_table(table, encoding, query=query, date_format=date_format, blank_rows=True)
        batches = predictions(
            policy,
            completed(policy, source, at, tables),
            keep,
            explain=explain,
            scores=scores,
            effects=effects,
            over=over,
            amounts=amounts,
            allocate=allocate,
            available=available,
            drifting=drifting,
            **limits,
        )
        return as_output(pl.concat(batches), output, table)

    def typed(self, table: Any) -> pl.DataFrame:
        """Read a small table's features as this policy's log was read."""
        source, features = typed_features(
            open_table(table), self.manifest.features, self.manifest.spellings
        )
        return source.collect(source.frame.select(ROW, *features))

    def outputs(self, rows: pl.DataFrame) -> Feed:
        """Run the model on a frame of typed features."""
        return run_rows(self.session, self.manifest.encoder.pack, rows)

    def listed_in(self, row: Mapping[str, Any]) -> Any:
        """What a row's --available column lists, or None if the row has no such column."""
        if (name := self.manifest.columns.available) is None:
            return None
        if name not in row:
            row, name = flattened(row), fold(name)
        if name not in row:
            return None
        return [] if row[name] is None else row[name]

    def offered(self, row: Row, available: Any, candidates: Any) -> tuple[Any, Any]:
        """Return a request's available actions and candidates, wherever the caller put them."""
        if available is None and candidates is None:
            return self.listed_in(row), None
        return available, candidates

    def any_candidates(self) -> list[Row] | None:
        """Return the candidates that a decision on a blank row needs, if any."""
        return None

    def exploring(self, share: float, evenly: bool = False) -> Self:
        """Return the same policy, acting at random on a further share of decisions.

        Unless that is `evenly`, a policy that can tell does so most where it is in doubt.
        """
        if not 0 <= share <= 1:
            raise InputError(f"--explore is {share:g}, but it is a share between 0 and 1.")
        return self.revised(sampler=self.manifest.sampler.exploring(share))

    def with_gaps(self, log: Log) -> Self:
        """Return the policy with what `exploring` needs to know of the log that it learned from."""
        return self

    @property
    def exploring_cost(self) -> float | None:
        """What its random decisions give up by its own scores, on average, if that is known."""
        return None

    def beside(self, outputs: Feed, cells: Cells) -> Feed:
        """Return the model's outputs for one row, with all else that `select` needs."""
        return outputs

    def revised(self, **fields: Any) -> Self:
        """Return the same model, with these fields of its manifest changed."""
        other = type(self)(self.manifest.model_copy(update=fields), self.model)
        other.folder, other.random, other._seeded = self.folder, self.random, self._seeded
        other.learned = self.learned
        return other

    def save(self, folder: PathLike) -> None:
        """Write policy.onnx and policy.json, which are enough to serve, and any rules.

        Args:
            folder: Where to write. A verdict there is removed if it was about another policy.
        """
        folder = Path(folder).expanduser()
        save_policy(folder, self.manifest, self.model, self.learned)
        self.folder = folder


def predictions(
    policy: Policy,
    source: Table,
    keep: Sequence[str] = (),
    *,
    explain: bool = False,
    scores: bool = False,
    effects: bool = False,
    over: Any = None,
    amounts: str | Sequence[float] | None = None,
    allocate: bool | None = None,
    available: str | None = None,
    drifting: str | Sequence[str] = (),
    **limits: Any,
) -> Iterator[pl.DataFrame]:
    """Yield `Policy.predict` a batch at a time. There is always a first, if only empty."""
    policy, manifest = with_available(policy, source, available), policy.manifest
    policy = policy.with_limits(source, **limits)
    moving, more = drifting_features(manifest, drifting), _what_if(manifest, effects, over, amounts)
    kept = source.matching([keep] if isinstance(keep, str) else keep, "--keep")
    # The table's own "action" is the logged one.
    answered = ["action", "probability", *["explanation"] * explain]
    shown = {name: name for name in kept}
    added = ("score.",) * (scores or amounts is not None) + ("effect.",) * effects
    for name in (n for n in kept if n in answered or n.startswith(added)):
        while shown[name] in kept:
            shown[name] = f"logged_{shown[name]}"
    source = source.with_columns(pl.col(name).alias(f"@keep {name}") for name in kept)
    table, query, choose = typed_query(policy, source)
    batches = checked(table.batches(query, "Predicting"), table.name, manifest, moving)
    choose = policy.list_chooser(table.batches(query, "Scoring"), scores, allocate) or choose
    for batch in noting_blanks(batches, table, manifest.features):
        beside = (batch[f"@keep {name}"].alias(alias) for name, alias in shown.items())
        yield pl.DataFrame([*beside, *choose(batch, explain), *(more(batch) if more else ())])


def _what_if(manifest: Manifest, effects: bool, over: Any, amounts: Any) -> AddedColumns | None:
    """What adds each action's effect to the answers, or else the reward at each amount."""
    actions, flag = manifest.actions, "--effects" if effects else "--amounts"
    if over is not None and not effects:
        raise InputError("--over names the action that --effects are taken over. Add --effects.")
    if not effects and amounts is None:
        return None
    is_one = actions.is_continuous and actions.count == 1
    if (effects and not actions.is_labelled) or (amounts is not None and not is_one):
        raise InputError(
            "--effects is for a few named actions, and --amounts for one amount, but this policy "
            f"chooses {actions.noun}. Leave it out."
        )
    if manifest.effects is None:
        raise InputError(
            f"This run has no model for {flag}. Retrain it, if an earlier release made it. That "
            "takes 150 rows or more, and --learner blend over several steps or with more than 16 "
            "actions."
        )
    if isinstance(actions, Choices):
        return manifest.effects.effects(manifest.encoder, actions, over)
    return manifest.effects.rewards(manifest.encoder, amounts)


def drifting_features(manifest: Manifest, patterns: str | Sequence[str]) -> list[str]:
    named = Columns.parse({"ignore": patterns}, "--drifting").ignore
    return [n for n in manifest.features if any(fnmatchcase(fold(n), fold(p)) for p in named)]


def completed(
    policy: Policy, source: Table, at: Any = None, tables: Sequence[Row] | None = None
) -> Table:
    """Return the table with the features that its time and other tables give. See `predict`."""
    manifest, columns = policy.manifest, policy.manifest.columns
    if tables is not None:
        stated = Columns.parse({"tables": tables, "time": columns.time}).tables
        columns = columns.model_copy(update={"tables": stated})
    source = with_features(source, columns, manifest.features, at)
    return dated(source, columns, manifest.features, manifest.spellings, at)


def with_available(policy: Policy, table: Table, column: str | None) -> Policy:
    if column is None:
        return policy
    named = table.need(column, "--available") if column else None
    return policy.revised(columns=policy.manifest.columns.model_copy(update={"available": named}))


def typed_query(
    policy: Policy, source: Table, past: Past | None = None
) -> tuple[Table, pl.LazyFrame, BatchChooser]:
    """Return a table's flattened form, a query for its typed rows, and what chooses for them.

    A policy with history reads it from the table's own rows, unless their `past` is given.
    """
    table, features = typed_features(
        source, policy.manifest.features, policy.manifest.spellings, policy.available_in(source)
    )
    available, choose = policy.chooser(table)
    if policy.closes_actions and not table.origin and not policy.available_in(table):
        listed = str(policy.manifest.columns.available)
        spare = [n for n in table.schema if n not in policy.manifest.features and n[0] != "@"]
        hint = suggestion(listed, spare)
        raise InputError(
            f'{table.name} lacks "{listed}", which lists the open actions in each row. '
            + f"{hint} " * hint.startswith("Did")
            + 'Name that column with --available, or pass --available "" if all are open.'
        )
    kept = pl.col("^@(keep (?s:.*)|row)$")
    query = table.frame.select(kept, *features, available.alias(AVAILABLE))
    if (manifest := policy.manifest).history:
        columns = (
            manifest.history.columns(past)
            if past
            else recalled(manifest.history, source, manifest.columns, manifest.actions)
        )
        query = pl.concat([query, *(each.to_frame().lazy() for each in columns)], how="horizontal")
    return table, query, choose
