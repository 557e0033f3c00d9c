"""The mixture in service, for a whole list at once: who decides each row, and what is drawn.

For labels, each policy gets its rows' share of every limit, and one balanced draw then keeps the
whole list within them. The result has the columns that the journal stores for a request.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from nextbest.arrays import Flags, Floats, Indices
from nextbest.data import spellings
from nextbest.data.actions.choices import Choices
from nextbest.data.features import unprinted
from nextbest.data.history import Past
from nextbest.data.layout import ROW
from nextbest.data.table import Table
from nextbest.errors import InputError, counted
from nextbest.journal.format import CALLER, CONTROL, POLICY, as_json, json_cells
from nextbest.policy.allocation import ScoredTable, allocate
from nextbest.policy.balanced import balanced_draw, safe_rooms, stated_probabilities
from nextbest.policy.choices import ChoicePolicy
from nextbest.policy.limits import USES, Limit
from nextbest.policy.market import Market
from nextbest.policy.mixture import Component, Mixture
from nextbest.policy.policy import BatchChooser, Policy, typed_query
from nextbest.policy.samplers import Focused, Sampler, gaps_of, typical_gaps

LIVE, HELD, TRIED = range(3)  # who decides a row: the live policy, the control, or the candidate
NO_ACTION = "no action that the policy knows is available here. List one, or leave the row out."


@dataclass(frozen=True)
class Rows:
    """A table as one component reads it."""

    component: Component
    source: Table
    past: Past | None = None

    @property
    def policy(self) -> Policy:
        return self.component.policy

    @cached_property
    def typed(self) -> tuple[Table, pl.LazyFrame, BatchChooser]:
        return typed_query(self.policy, self.source, self.past)

    def batches(self, phase: str) -> Iterator[pl.DataFrame]:
        table, query, _ = self.typed
        return table.batches(query, phase)

    @property
    def chooser(self) -> ChoicePolicy:
        """The policy, where its actions are labels."""
        assert isinstance(self.policy, ChoicePolicy)
        return self.policy

    @cached_property
    def scored(self) -> ScoredTable:
        scored = self.chooser.scored_table(self.batches("Scoring"))
        self.forbid(~scored.choosing, NO_ACTION)
        return scored

    def forbid(self, wrong: Flags | pl.Series, message: str) -> None:
        """Refuse the first of these rows."""
        if wrong.any():
            self.source.forbid(
                self.source.collect(self.source.frame.select(ROW)),
                pl.lit(pl.Series(wrong)),
                message,
            )


class Room(NamedTuple):
    """What a limit or a cap allows the whole list."""

    title: str
    uses: Floats  # [row, action], with a single row where all are alike
    most: float
    sign: int = 1  # -1 for a lower bound, which `uses` and `most` hold turned over

    def __str__(self) -> str:
        side = "most" if self.sign > 0 else "least"
        return f'"{self.title}" at {side} {self.sign * self.most + 0:,.6g}'


class Drawn(NamedTuple):
    answers: pl.DataFrame  # as the list shows them
    stored: pl.DataFrame  # as the journal does
    used: dict[str, float]  # of each limit and cap
    exploring_cost: float | None = None  # in all, by the live policy's scores


@dataclass(frozen=True)
class ListDraw:
    mixture: Mixture
    rows: Mapping[int, Rows]  # by who decides; a control that is the caller's own rule has none
    who: Indices
    callers: pl.Series | None = None  # that rule's action in each row
    explain: bool = False

    @property
    def random(self) -> np.random.Generator:
        return self.mixture.live.policy.random

    def of_others(self) -> Drawn:
        """For amounts, items and slates, where no policy knows another's probability."""
        each = {who: self._chosen(rows) for who, rows in self.rows.items()}
        if self.callers is not None:
            live, is_continuous = each[LIVE], self.mixture.actions.is_continuous
            each[HELD] = live.clear(len(live)).with_columns(
                action=self._callers_as(live["action"].dtype),
                probability=pl.lit(None if is_continuous else 1, pl.Float64),
            )
        theirs = (x.with_row_index(ROW).filter(self.who == who) for who, x in each.items())
        answers = pl.concat(theirs, how="vertical_relaxed").sort(ROW).drop(ROW)
        self.rows[LIVE].forbid(answers["action"].is_null(), NO_ACTION)
        stored = answers.select(json_cells(pl.col("action")).alias("action"), "probability")
        return Drawn(self._with_arm(answers), self._with_roles(stored, {}), {})

    def _chosen(self, rows: Rows) -> pl.DataFrame:
        choose: BatchChooser = rows.typed[2]
        return pl.concat(choose(batch, self.explain) for batch in rows.batches("Deciding"))

    def _callers_as(self, dtype: pl.DataType) -> pl.Series:
        assert self.callers is not None
        cell, source = pl.col(self.callers.name), self.rows[LIVE].source
        if not self.callers.dtype.is_nested():
            read = spellings.items(cell, self.callers.dtype) if dtype == pl.List else cell
            cell = spellings.label(cell) if dtype == pl.String else read
        actions = self.callers.to_frame().select(cell.cast(dtype, strict=False)).to_series()
        for action in actions.unique().to_list():
            self.mixture.actions.as_served(action, f'{source.name}: "{self.callers.name}"')
        message = f'"{self.callers.name}" holds no action. Correct the row.'
        self.rows[LIVE].forbid(actions.is_null(), message)
        return actions

    def of_labels(self, asked: Sequence[Limit], caps: Sequence[Room], focus: float | None) -> Drawn:
        """`focus` is the share of --explore, if that is to go where the live policy is in doubt."""
        choices, count = self._choices, len(self.who)
        scores, rooms = self._limits(asked)
        rooms += caps
        uses = (
            np.stack(np.broadcast_arrays(*(room.uses for room in rooms)), 1)
            if rooms
            else np.zeros((1, 0, choices.count))
        )
        available = self._spread(LIVE, self.rows[LIVE].scored.available)
        whole = Market(scores, available, uses, np.array([x.most for x in rooms]), np.ones(count))
        chances, cost = self._probabilities(whole, scores, focus)
        acting = np.select([self.who[:, None] == who for who in chances], [*chances.values()])
        is_plain = len(chances) == 1 and not self.mixture.live.policy.manifest.sampler.explores
        if is_plain and rooms and len(whole.uses) == 1:
            chosen = allocate(whole)
            chances[LIVE] = acting = np.eye(choices.count)[[] if chosen is None else chosen]
        else:
            chosen = balanced_draw(acting, whole, self.random)
        if chosen is None:
            raise InputError(self._refusal(whole, rooms))
        taken = np.arange(count), chosen
        answers = pl.DataFrame(
            {"action": choices.served_series()[chosen], "probability": acting[taken]}
        )
        texts = pl.Series([as_json(choices.served(at)) for at in range(choices.count)])
        stored = answers.with_columns(action=texts[chosen])
        if self.explain:
            answers = answers.with_columns(self._reasons(chosen))
        used = {
            room.title: room.sign * float(np.broadcast_to(room.uses, acting.shape)[taken].sum())
            for room in rooms
        }
        stored = self._with_roles(stored, {who: each[taken] for who, each in chances.items()})
        return Drawn(self._with_arm(answers), stored, used, cost)

    @property
    def _choices(self) -> Choices:
        assert isinstance(self.mixture.actions, Choices)
        return self.mixture.actions

    def _places(self, who: int) -> Indices:
        """Where a component's labels stand among the mixture's."""
        own = self.rows[who].policy.manifest.actions.by_index(None)
        return np.array([self._choices.named(label, "A policy").argmax() for label in own])

    def _spread(self, who: int, values: Any) -> Any:
        """From [..., a component's action] to [..., the mixture's], with 0 for those it lacks."""
        spread = np.zeros((*values.shape[:-1], self._choices.count), values.dtype)
        spread[..., self._places(who)] = values
        return spread

    def _limits(self, asked: Sequence[Limit]) -> tuple[Floats, list[Room]]:
        """The live policy's scores, less the prices of the limits that the list cannot count.

        Over several steps, its own limits are on whole episodes, and so stay as prices.
        """
        policy, table = self.rows[LIVE].chooser, self.rows[LIVE].scored
        own, prices, scores = (
            policy.ledger,
            policy.manifest.prices,
            policy.less_charges(table.outputs),
        )
        countable = {name: each for name, each in table.outputs.items() if name != USES}
        if not policy.lists_whole_episodes:
            own = own.only([])
        elif prices and not policy.manifest.rules:  # they are found anew for these rows
            charged = np.array(prices.each) * np.isin(range(len(own.limits)), own.counted)
            scores = scores + charged @ own.uses(countable)
        ledger = own.revised(asked)
        ledger = ledger.only(ledger.counted)
        uses = self._spread(LIVE, ledger.uses(countable))
        rooms = [
            Room(limit.title, uses[:, at], len(self.who) * ledger.rooms[at], limit.sign)
            for at, limit in enumerate(ledger.limits)
        ]
        return self._spread(LIVE, scores), rooms

    def _probabilities(
        self, whole: Market, scores: Floats, focus: float | None
    ) -> tuple[dict[int, Floats], float | None]:
        """What each component would do in every row, and what the live one's exploring costs."""
        rooms = safe_rooms(whole) if len(whole.rooms) else whole.rooms
        chances, usual, cost = {}, rooms / len(self.who), None
        if self.callers is not None:
            chances[HELD] = np.eye(self._choices.count)[self._callers_labels(whole.available)]
            held = self.who == HELD
            left = rooms - replace(whole, weight=1.0 * held).used(chances[HELD])
            usual = np.minimum(usual, left / max((~held).sum(), 1))
        for who, rows in self.rows.items():
            policy = rows.chooser
            places, weight = self._places(who), 1.0 * (self.who == who)
            weight = weight if weight.any() else whole.weight
            own = scores[:, places] if who == LIVE else policy.less_charges(rows.scored.outputs)
            uses, available = whole.uses[:, :, places], rows.scored.available
            market, sampler = (
                Market(own, available, uses, usual * weight.sum(), weight),
                policy.sampler,
            )
            if who == LIVE and sampler.name == "epsilon":
                sampler, cost = _exploring(market, sampler, focus)
            chances[who] = self._spread(who, stated_probabilities(market, sampler))
        return chances, cost

    def _callers_labels(self, available: Flags) -> Indices:
        assert self.callers is not None
        choices, rows, cells = self._choices, self.rows[LIVE], self.callers
        name = cells.name
        if not cells.dtype.is_nested():
            cells = cells.to_frame().select(spellings.label(pl.col(name))).to_series()
        rows.forbid(cells.is_null(), f'"{name}" is blank, but every row needs your own action.')
        distinct, subject = cells.unique(), f'{rows.source.name}: "{name}"'
        given = (unprinted(x) if isinstance(x, str) and x[0] == "{" else x for x in distinct)
        served = (choices.as_served(each, subject) for each in given)
        places = [choices.named(choices.text_of(each), subject).argmax() for each in served]
        known = pl.DataFrame({name: distinct, "@place": np.array(places, np.intp)})
        found = cells.to_frame().join(known, name, maintain_order="left")["@place"].to_numpy()
        is_closed = ~available[np.arange(len(found)), found]
        rows.forbid(is_closed, f'"{name}" holds an action that is not available here.')
        return found

    def _reasons(self, chosen: Indices) -> pl.Series:
        """Each row's, by the policy that decided it. The caller's own rule gives none."""
        texts = pl.repeat(None, len(chosen), dtype=pl.String, eager=True).alias("explanation")
        for who, rows in self.rows.items():
            policy, own, done = rows.chooser, (chosen[:, None] == self._places(who)).argmax(1), 0
            for batch in rows.batches("Explaining"):
                theirs = np.flatnonzero(self.who[done : done + len(batch)] == who)
                if len(some := batch[theirs]):
                    reasons = policy.reasons(some, policy.scored(some), own[done + theirs])
                    texts.scatter(done + theirs, reasons)
                done += len(batch)
        return texts

    def _refusal(self, whole: Market, rooms: Sequence[Room]) -> str:
        clash = whole.clash(Sampler()) if not whole.holds(Sampler()) else range(len(rooms))
        named = " and ".join(str(rooms[at]) for at in clash)
        control = " The control's own actions count too." * (self.callers is not None)
        return (
            f"No list of these {counted(len(self.who), 'row')} was found that keeps {named} in "
            f"all, so nothing was decided.{control} Loosen a limit, or open a free action in "
            "every row."
        )

    def _with_arm(self, answers: pl.DataFrame) -> pl.DataFrame:
        arm = pl.Series("arm", [POLICY, CONTROL])[1 * (self.who == HELD)]
        return answers.insert_column(2, arm) if self.mixture.control_share else answers

    def _with_roles(self, stored: pl.DataFrame, taken: Mapping[int, Floats]) -> pl.DataFrame:
        """Add who decided, and what the others' probabilities of each action were, if known."""
        mixture, is_held = self.mixture, self.who == HELD
        ids = [self.rows.get(who, self.rows[LIVE]).component.record.id for who in range(3)]
        stored = stored.with_columns(policy=pl.Series(ids)[self.who])
        if mixture.control_share:
            other = pl.Series(np.where(is_held, taken[LIVE], taken[HELD])) if taken else None
            stored = stored.with_columns(
                arm=pl.Series([POLICY, CONTROL])[1 * is_held],
                control=pl.lit(mixture.control.record.id if mixture.control else CALLER),
                share=mixture.control_share,
                other=pl.lit(other, pl.Float64),
            )
        if TRIED in taken:
            both = {"live": pl.Series(taken[LIVE]), "tried": pl.Series(taken[TRIED])}
            stored = stored.with_columns(trial_share=mixture.trial_share, **both)
        return stored


def _exploring(market: Market, sampler: Sampler, focus: float | None) -> tuple[Sampler, float]:
    """The sampler for these rows, and the gaps that it gives up in all, at the list's prices."""
    some = market.sample()
    scores = some.priced(some.solve())
    if focus and (gaps := typical_gaps(scores, some.available)):
        sampler = Focused.among(focus, np.array(gaps), some.available.sum(axis=1).mean())
    lost = sampler.explored(scores, some.available) * np.nan_to_num(
        gaps_of(scores, some.available), posinf=0
    )
    return sampler, float(some.weight @ lost.sum(axis=1))
