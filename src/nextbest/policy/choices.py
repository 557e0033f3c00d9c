"""A policy that picks one of a fixed set of labels."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import cached_property, lru_cache
from operator import sub
from typing import Any, Self

import numpy as np
import polars as pl
from numpy.typing import NDArray

from nextbest.arrays import Flags, Floats, Indices
from nextbest.data.actions.choices import Choices, availability, listed_indices, offered_labels
from nextbest.data.actions.space import Label
from nextbest.data.layout import ACTION, AVAILABLE
from nextbest.data.log import Log
from nextbest.data.spellings import items_of, label_of
from nextbest.data.table import Table
from nextbest.errors import InputError, listing
from nextbest.policy.allocation import Picks, ScoredTable
from nextbest.policy.balanced import ROUNDING
from nextbest.policy.features.blocks import Cells
from nextbest.policy.features.encoder import run_rows
from nextbest.policy.features.graph import Feed
from nextbest.policy.limits import ROW_COSTS, USES, Ledger, Limit, column_costs, row_costs
from nextbest.policy.policy import BatchChooser, Decision, Policy, Row
from nextbest.policy.reasons.explainer import Explanation, as_texts, compare
from nextbest.policy.samplers import ActionValues, Focused, Lottery, Sampler, typical_gaps
from nextbest.progress import note

GAPS_ROWS = 2_000  # tell how often the policy is in doubt to within a point or two
SHORT_TEXT = 1_000  # characters of a list of actions that is remembered once it has been read
ALONE = "--no-allocate decides each row alone, as the service does."


def distributions(
    outputs: Feed, labels: Iterable[Any], indices: Iterable[int]
) -> dict[Any, dict[str, list[float]]] | None:
    """Each action's "returns", lowest first, and their "chances", if the model gives them."""
    if "returns" not in outputs:
        return None
    return {
        label: {name: outputs[name][0, index].tolist() for name in ("returns", "chances")}
        for label, index in zip(labels, indices, strict=True)
    }


class ChoicePolicy(Policy):
    """Scores every label. Under limits, it selects by the scores less the prices of use."""

    @cached_property
    def choices(self) -> Choices:
        assert isinstance(self.manifest.actions, Choices)
        return self.manifest.actions

    @cached_property
    def labels(self) -> tuple[Label, ...]:
        return self.choices.labels

    @cached_property
    def tie(self) -> float:
        return self.manifest.prices.tie if self.manifest.prices else 0.0

    @cached_property
    def sampler(self) -> Sampler:
        sampler, prices = self.manifest.sampler, self.manifest.prices
        if prices and prices.lottery and sampler.random_share and sampler.draws_evenly:
            return Lottery(**dict(sampler), log_odds=prices.lottery)
        return sampler

    @cached_property
    def ledger(self) -> Ledger:
        manifest = self.manifest
        return Ledger(
            manifest.actions,
            manifest.costs,
            manifest.limits,
            manifest.prices.bounds if manifest.prices else (),
        )

    @cached_property
    def _charges(self) -> tuple[Floats, NDArray[np.float32]]:
        """The price of what each action is sure to use, and that of each limit."""
        each = np.array(self.manifest.prices.each if self.manifest.prices else ())
        return each @ self.ledger.known, each.astype(np.float32)

    @cached_property
    def _indices(self) -> dict[str, int]:
        return {label_of(label): index for index, label in enumerate(self.labels)}

    def _listed(self, available: Any) -> list[str]:
        if isinstance(available, list | tuple):
            available = [self.choices.text_of(a) if isinstance(a, dict) else a for a in available]
        if isinstance(available, str) and len(available) < SHORT_TEXT:
            return self._listed_in_text(available)
        return self._spelled(available)

    def _spelled(self, available: Any) -> list[str]:
        return list(map(self.choices.known.spelling, items_of(available)))

    @cached_property
    def _listed_in_text(self) -> Callable[[str], list[str]]:
        """A few such texts come again and again."""
        return lru_cache(maxsize=1024)(self._spelled)

    def offered(self, row: Row, available: Any, candidates: Any) -> tuple[Any, Any]:
        """Combinations of levers come as mappings, and go on as labels."""
        available, candidates = super().offered(row, available, candidates)
        if isinstance(available, list | tuple) and any(isinstance(a, dict) for a in available):
            available = self._listed(available)
        return available, candidates

    def unknown_in(self, available: Any) -> list[str]:
        if available is None:
            return []
        with suppress(TypeError):  # at once, where they come as the log had them
            if isinstance(available, list | tuple) and self._own.issuperset(available):
                return []
        return [text for text in self._listed(available) if text not in self._indices]

    @cached_property
    def _own(self) -> frozenset[Label]:
        return frozenset(self.labels)

    def open_indices(self, available: Any) -> list[int]:
        """Return the indices of the listed actions that this policy knows."""
        if available is None:
            return list(range(len(self.labels)))
        if isinstance(available, list) and available:  # at once, if they are spelled as known
            with suppress(KeyError, TypeError):
                return sorted({self._indices[text] for text in available})
        listed = self._listed(available)
        if indices := sorted({self._indices[text] for text in listed if text in self._indices}):
            return indices
        found = f"lists {listing(listed, 5)}, which this policy never saw" if listed else "is empty"
        raise InputError(f'"available" {found}. List at least one of {listing(self.labels)}.')

    def select(self, outputs: Feed, available: Any) -> Decision:
        scores, indices = outputs["scores"][0].tolist(), self.open_indices(available)
        scored = {self.labels[index]: scores[index] for index in indices}
        if self.manifest.prices:
            net = self._row_less_charges(scores, outputs)
            priced = net if len(indices) == len(net) else [net[index] for index in indices]
        else:
            priced = list(scored.values())
        place, probability = self._among(indices).select_one(priced, self.random, self.tie)
        spreads = distributions(outputs, scored, indices)
        return Decision(self.choices.served(indices[place]), probability, scored, spreads)

    def probability(self, outputs: Feed, available: Any, action: Any) -> float:
        indices, index = (
            self.open_indices(available),
            self._indices.get(self.choices.text_of(action)),
        )
        if index not in indices:
            return 0.0
        scores = self.less_charges(outputs)[:, indices]
        chances = self._among(indices).probabilities(scores, np.ones(scores.shape, bool), self.tie)
        return float(chances[0, indices.index(index)])

    def random_probability(self, available: Any, action: Any) -> float:
        """Return the probability that --explore's random draw is this action."""
        indices, prices = self.open_indices(available), self.manifest.prices
        if (index := self._indices.get(self.choices.text_of(action))) not in indices:
            return 0.0
        logs = np.array(prices.lottery if prices and prices.lottery else [0] * len(self.labels))
        return float(np.exp(logs[index] - np.logaddexp.reduce(logs[indices])))

    def offers(self, action: Any, available: Any) -> bool:
        return self._indices.get(self.choices.text_of(action)) in self.open_indices(available)

    def open_labels(self, available: Any) -> set[str]:
        return {label_of(self.labels[index]) for index in self.open_indices(available)}

    def _among(self, indices: list[int]) -> Sampler:
        """Return the sampler for the scores of these actions alone."""
        if not isinstance(sampler := self.sampler, Lottery) or len(indices) == len(self.labels):
            return sampler
        return sampler.model_copy(update={"log_odds": [sampler.log_odds[n] for n in indices]})

    def scores(self, rows: pl.DataFrame) -> NDArray[np.float32]:
        """Return the scores alone, without any distributions, which are far larger."""
        return run_rows(self.session.only("scores"), self.manifest.encoder.pack, rows)["scores"]

    def scored(self, rows: pl.DataFrame) -> Feed:
        """Return the scores, and any modelled use of limits by each action."""
        modelled = USES in self.session.outputs
        return self.beside(self.outputs(rows) if modelled else {"scores": self.scores(rows)}, rows)

    @cached_property
    def column_costs(self) -> dict[str, Floats]:
        return column_costs(self.choices, self.manifest.costs, self.manifest.features)

    def beside(self, outputs: Feed, cells: Any) -> Feed:
        """For a row or a frame. A blank in a column of costs counts as the log's median."""
        if not self.column_costs:
            return outputs
        filled, profile = {}, self.manifest.profile
        for name in self.column_costs:
            own = np.asarray(cells[name], float)
            usual = np.median((profile and profile.columns[name].quantiles) or [0])
            filled[name] = np.where(np.isfinite(own), own, usual)
        return outputs | {ROW_COSTS: row_costs(self.column_costs, filled)}

    @property
    def can_focus(self) -> bool:
        """Whether it may explore by its gaps. Over several steps, those are far less sure."""
        return self.takes_one_step and not self.manifest.sampler.explores

    def with_gaps(self, log: Log) -> Self:
        if not (self.can_focus and self.manifest.profile):
            return self
        rows = log.sample(GAPS_ROWS).drop_nulls(ACTION)
        gaps = typical_gaps(self.priced(rows), availability(rows[AVAILABLE], len(self.labels)))
        return self.revised(profile=self.manifest.profile.model_copy(update={"gaps": gaps}))

    def exploring(self, share: float, evenly: bool = False) -> Self:
        even, prices = super().exploring(share), self.manifest.prices
        # Where a limit binds the policy or an even draw, only the lottery is known to keep it.
        is_bound = prices and any((*prices.each, *prices.lottery))
        if evenly or is_bound or not (self.can_focus and len(self._gaps)):
            return even
        return self.revised(sampler=Focused.among(share, self._gaps, len(self.labels)))

    @property
    def exploring_cost(self) -> float | None:
        sampler, gaps, count = self.sampler, self._gaps, len(self.labels)
        if not len(gaps) or isinstance(sampler, Lottery):
            return None
        even = sampler.random_share / count
        chance = sampler.chance(gaps, count) if isinstance(sampler, Focused) else even
        return float((count - 1) * np.mean(chance * gaps))

    @property
    def _gaps(self) -> Floats:
        return np.array(self.manifest.profile.gaps if self.manifest.profile else ())

    def priced(self, rows: pl.DataFrame) -> ActionValues:
        """Return what the policy maximises: the scores, less the price of each use."""
        return self.less_charges(self.scored(rows))

    def _row_less_charges(self, scores: list[float], outputs: Feed) -> list[float]:
        """As `less_charges` for one row, in lists, which are quicker there."""
        if ROW_COSTS in outputs:
            return list(self.less_charges(outputs)[0].tolist())
        net = map(sub, scores, self._sure_charges)
        if (modelled := outputs.get(USES)) is not None:
            net = map(sub, net, self._charges[1][: modelled.shape[1]].dot(modelled[0]).tolist())
        return list(net)

    @cached_property
    def _sure_charges(self) -> list[float]:
        return list(self._charges[0][0].tolist())

    def less_charges(self, outputs: Feed) -> ActionValues:
        """As `priced`, from what `scored` gave."""
        if not self.manifest.prices:
            return outputs["scores"]
        sure, each = self._charges
        priced: ActionValues = outputs["scores"] - sure
        if (modelled := outputs.get(USES)) is not None:
            priced -= each[: modelled.shape[1]] @ modelled
        if ROW_COSTS in outputs:
            priced -= each @ self.ledger.per_cost * outputs[ROW_COSTS]
        return priced

    def probabilities(
        self, rows: pl.DataFrame, available: NDArray[np.bool_]
    ) -> NDArray[np.float64]:
        """Return the probability of each action in each row, exactly as served."""
        return self.sampler.probabilities(self.priced(rows), available, self.tie)

    def read_available(self, table: Table, column: str) -> pl.Expr:
        offered = offered_labels(table, column, self.choices.known)
        if unknown := sorted(text for text in offered if text not in self._indices):
            note(
                f'warning: "{column}" lists {listing(unknown, 5)}, which this policy never saw, '
                "and so cannot choose."
            )
        return listed_indices(column, table.schema[column], self.labels)

    def choose(self, rows: pl.DataFrame, explain: bool = False) -> pl.DataFrame:
        return self._answers(rows, self.scored(rows), explain)

    def list_chooser(
        self, batches: Iterable[pl.DataFrame], scores: bool, allocate: bool | None
    ) -> BatchChooser:
        limited = self.manifest.prices and self.takes_one_step
        if not (allocate or (allocate is None and limited)):
            return lambda rows, explain: self._answers(rows, self.scored(rows), explain, scores)
        table, prices, done = self.scored_table(batches), self.manifest.prices, 0
        if allocate:
            each = prices.each if prices else ()
            policy, picks = self, table.allocated(self.ledger, each, Sampler(), self.random)
        else:
            policy, picks = self._within_limits(table)

        def choose(rows: pl.DataFrame, explain: bool) -> pl.DataFrame:
            nonlocal done
            batch = slice(done, done := done + len(rows))
            outputs = {name: values[batch] for name, values in table.outputs.items()}
            return policy._answers(
                rows, outputs, explain, scores, (picks[0][batch], picks[1][batch])
            )

        return choose

    def _within_limits(self, table: ScoredTable) -> tuple[Self, Picks]:
        """The policy's own choices if they keep its limits here, and else the best that do."""
        manifest, ledger, policy = self.manifest, self.ledger, self
        assert manifest.prices is not None
        prices = manifest.prices
        if broken := table.broken(ledger, manifest.sampler, prices):
            try:
                prices = table.prices(ledger, manifest.sampler, prices)
            except InputError as error:
                raise InputError(
                    f"No list of these rows keeps the limits. {error} {ALONE}"
                ) from None
            policy = self.revised(prices=prices)
        net = policy.less_charges(table.outputs)
        picks = policy.sampler.select(net, table.available, self.random, policy.tie)
        # By what any draw could come to. Going by this one would make its probabilities untrue.
        possible = policy.sampler.probabilities(net, table.available, policy.tie) > ROUNDING
        if passed := table.passed(ledger, possible):
            with suppress(InputError):  # too few rows to keep them exactly, so on average
                picks = table.allocated(ledger, prices.each, policy.sampler, self.random)
                broken = broken or passed
        if broken:
            note(
                f"note: Row by row, this list could pass {' and '.join(broken)}, so it was "
                f"adjusted to keep that. {ALONE}"
            )
        return policy, picks

    def repriced(self, batches: Iterable[pl.DataFrame], limits: Sequence[Limit]) -> Self:
        manifest, ledger = self.manifest, self.ledger.revised(limits)
        if manifest.rules:
            raise InputError(
                "This policy is a set of rules, which no price can move. Give the limit to train."
            )
        table = self.scored_table(batches)
        prices = table.prices(ledger, manifest.sampler, manifest.prices)
        if manifest.columns.episode:
            note(
                "warning: the new prices take each row for the start of an episode, and leave what "
                "later steps are worth as it was. If episodes have several steps, train again."
            )
        for limit, price in zip(ledger.limits, prices.each, strict=True):
            if limit in limits and not price:
                vain = limit.beyond_reach(manifest.actions, manifest.costs, 1, len(table.available))
                idle = f'The limit "{limit.title}" does not bind on this table.'
                note(vain if vain and not manifest.columns.episode else idle)
        return self.revised(limits=tuple(ledger.limits), prices=prices)

    def scored_table(self, batches: Iterable[pl.DataFrame]) -> ScoredTable:
        each = [(self.scored(b), availability(b[AVAILABLE], len(self.labels))) for b in batches]
        names = {"scores", USES, ROW_COSTS} & set(each[0][0])
        outputs = {name: np.concatenate([own[name] for own, _ in each]) for name in names}
        return ScoredTable(outputs, np.concatenate([available for _, available in each]))

    def _answers(
        self,
        rows: pl.DataFrame,
        outputs: Feed,
        explain: bool,
        scores: bool = False,
        picks: Picks | None = None,
    ) -> pl.DataFrame:
        available = availability(rows[AVAILABLE], len(self.labels))
        chosen, probability = picks or self.sampler.select(
            self.less_charges(outputs), available, self.random, self.tie
        )
        answers = pl.DataFrame(
            {"action": self.choices.served_series()[chosen], "probability": probability}
        )
        if explain:
            answers = answers.with_columns(self.reasons(rows, outputs, chosen))
        if scores:
            shown = np.where(available, outputs["scores"], np.nan).T
            names = (f"score.{label_of(label)}" for label in self.labels)
            answers = answers.hstack(
                pl.DataFrame(dict(zip(names, shown, strict=True)), nan_to_null=True)
            )
        return answers.select(pl.when(pl.col("probability") > 0).then(pl.all()))

    def reasons(self, rows: pl.DataFrame, outputs: Feed, chosen: Indices) -> pl.Series:
        """Why each row got the action at that index, in words."""
        available = availability(rows[AVAILABLE], len(self.labels))
        found = self._explained(self.manifest.encoder.pack(rows), outputs, available, chosen)
        return as_texts(found, rows, self.manifest.inputs)

    def explanation(
        self, cells: Cells, feed: Feed, outputs: Feed, decision: Decision
    ) -> dict[str, Any]:
        available = np.array([[label in decision.scores for label in self.labels]])
        chosen = np.array(self.open_indices([decision.action]))
        [reasons] = self._explained(feed, outputs, available, chosen)
        return reasons.to_dict(cells, self.manifest.inputs)

    def _explained(
        self, feed: Feed, outputs: Feed, available: Flags, chosen: Indices
    ) -> list[Explanation]:
        explores, priced = self.manifest.sampler.explores, self.less_charges(outputs)
        comparison = compare(outputs["scores"], available, chosen, explores, priced)
        return self.explainer.of_labels(feed, comparison, self.labels)
