"""Judging actions that are items with features. Slates share the targets and much of the model.

A target's `act(rows)` yields what `ItemPolicy.scored` does: the places of some rows, the items that
are open to the target in each, and their "scores". The target's `sampler` selects among those.
"""

from abc import ABC
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Executor
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import polars as pl
from scipy.special import expit, gammaln

from nextbest import memory
from nextbest.arrays import Flags, Floats, Indices, Matrix
from nextbest.data import spellings
from nextbest.data.actions.catalogue import Listed, Places
from nextbest.data.actions.items import Described
from nextbest.data.kinds import Kind
from nextbest.data.layout import ACTION, AVAILABLE, LOGGED, PROPENSITY, ROW
from nextbest.data.log import Log, episode_uniform
from nextbest.errors import InputError
from nextbest.evaluation.kinds.choices import FLOOR, RARE
from nextbest.evaluation.kinds.kind import (
    AT_RANDOM,
    BEST_SINGLE,
    MOST_OPTIONS,
    NEAREST_TREE,
    NONE_AVAILABLE,
    ActionKind,
    Imitator,
    NamedActions,
    RatioModel,
    Shape,
    StatedProbabilities,
    decisions_of,
    mean_advantages,
)
from nextbest.evaluation.target import Target, TargetActions, describe
from nextbest.models.behaviour import CLOSE_ROUNDS, ROUGH_ROUNDS
from nextbest.models.decisions import Decisions, Describer
from nextbest.models.pairs import Descriptions, Offers, PairTrees, fit_item_behaviour
from nextbest.models.rankings import MOST_OPTIONS as MOST_IN_TREE
from nextbest.policy.features.graph import Feed
from nextbest.policy.items import ItemPolicy
from nextbest.policy.reasons.tree import Rule, Tree
from nextbest.policy.samplers import Sampler, top
from nextbest.significance import ROUNDED_PROPENSITY

MOST_PAIRS = 200_000_000  # of a row and a candidate, that a verdict scores
MOST_IMITATED = 200_000  # the same, for the report's small tree
MOST_NAMED = 200  # items that the models and the report know one by one
MOST_FITTED = 50_000  # items that their descriptions are fitted on
MOST_MARKED = 8  # columns of an item's description that a history keeps
_THINNING = 14  # a purpose of episode_uniform

Batches = Iterator[tuple[Indices, Places, Feed]]
Candidates = Iterator[tuple[Indices, Places]]


def scored(target: Target, rows: pl.DataFrame) -> Batches:
    """Yield the target's scores of its open items, for some of the rows at a time."""
    for dealt, part, stage in target.deal(rows):
        for some, places, outputs in stage.act(part):
            yield dealt[some], places, outputs


def served(policy: ItemPolicy, log: Log) -> Target:
    catalogue = policy.catalogue_of(_items(log).drop(LOGGED), _space(log).features)
    act, sampler = partial(policy.scored, catalogue=catalogue), policy.manifest.sampler
    return Target(describe(policy), act, policy, sampler=sampler, size=policy.size)


def uniform(log: Log) -> Target:
    target = _rule(AT_RANDOM, _by_rank, log, np.zeros(len(_items(log))))
    return replace(target, sampler=Sampler(name="epsilon", epsilon=1), is_uniform=True)


def _by_rank(scores: Floats, rows: pl.DataFrame, candidates: Candidates) -> Batches:
    for some, places in candidates:
        yield some, places, {"scores": scores[places]}


def stated(rule: StatedProbabilities, log: Log) -> Target:
    columns = rule.places(_items(log).to_series().to_list(), log)
    target = _rule(rule.description, _as_stated, log, rule, columns)
    for rows in decisions_of(log):
        log.table.forbid(rows.filter(_count_open(target, rows) == 0), pl.lit(True), NONE_AVAILABLE)
    return replace(target, sampler=Sampler(name="softmax"))


def _as_stated(
    rule: StatedProbabilities, columns: Indices, rows: pl.DataFrame, candidates: Candidates
) -> Batches:
    """The scores are log-probabilities, for a softmax."""
    for some, places in candidates:
        chances = rule.of(rows[some], columns[places])
        scores = np.log(np.where(chances > 0, chances, 1))
        yield some, np.where(chances > 0, places, -1), {"scores": scores}


def named(rule: NamedActions, log: Log) -> Target:
    if _space(log).key is None:
        raise InputError("These items have no key for --always or --choice to name. Use --run.")
    wanted_in = partial(_wanted, rule, _space(log))
    target, size = _rule(rule.description, _as_named, log, wanted_in, _items(log).to_series()), 1
    for rows in decisions_of(log):
        wanted, count = wanted_in(rows), _count_open(target, rows)
        size = max(size, int(count.max()))
        wrong = (count == 0) | (count != wanted.list.len().to_numpy())
        log.table.forbid(
            rows.select(ROW, wanted=wanted).filter(wrong),
            pl.lit(True),
            f'{rule.subject} is "<cell>", but it must name items that are available here, '
            f"each once. {rule.way_out}",
            cell=pl.col("wanted").list.join("|"),
        )
    return replace(target, size=size)


def _wanted(rule: NamedActions, space: Described, rows: pl.DataFrame) -> pl.Series:
    """Return the list of keys that the rule names in each row."""
    texts = pl.concat_list(spellings.label(rule.cell)).list.drop_nulls()
    if space.cell_kind == "list":
        texts = spellings.items(rule.cell, rows.schema.get(rule.column or "", pl.String()))
    return rows.select(ROW, wanted=texts.fill_null([]))["wanted"]


def _as_named(
    wanted_in: Callable[[pl.DataFrame], pl.Series],
    keys: pl.Series,
    rows: pl.DataFrame,
    candidates: Candidates,
) -> Batches:
    """Only the named items are open, and they score in the order that they are named."""
    known = pl.Enum(keys.unique())
    codes = keys.cast(known).to_physical().to_numpy()
    coded = pl.element().cast(known, strict=False).to_physical().cast(pl.Int32).fill_null(-1)
    listed = Listed(wanted_in(rows).list.eval(coded))
    wanted = listed.first(listed.lengths.max(initial=1))
    for some, places in candidates:
        hits = codes[places][..., None] == wanted[some, None]
        yield some, np.where(hits.any(axis=2), places, -1), {"scores": -hits.argmax(axis=2) * 1.0}


def _by_tree(tree: Tree, columns: Indices, rows: pl.DataFrame, candidates: Candidates) -> Batches:
    """`columns` has each item's place in a leaf's scores. The rest share one after the last."""
    scores = tree.scored(rows)
    scores = np.column_stack([scores, scores.min(axis=1) - 1])
    for some, places in candidates:
        yield some, places, {"scores": scores[some[:, None], columns[places]]}


def _rule(description: str, score: Callable[..., Batches], log: Log, *arguments: Any) -> Target:
    """Return a target without a model. `score` takes the arguments, the rows and the candidates."""
    act = partial(_among_candidates, partial(score, *arguments), len(_items(log)))
    return Target(description, act, size=_space(log).shown)


def _among_candidates(score: Callable[..., Batches], count: int, rows: pl.DataFrame) -> Batches:
    return score(rows, Listed(rows[AVAILABLE], count).groups(memory.SMALL_BATCH // 8))


def _count_open(target: Target, rows: pl.DataFrame) -> Indices:
    counts = np.zeros(len(rows), np.intp)
    for some, places, _ in scored(target, rows):
        counts[some] = (places >= 0).sum(axis=1)
    return counts


def _space(log: Log) -> Described:
    assert isinstance(log.actions, Described)
    return log.actions


def _items(log: Log) -> pl.DataFrame:
    assert log.items is not None
    return log.items


class CatalogueRatios(RatioModel, ABC):
    """What the ratio models of single items and of slates share."""

    @classmethod
    def affordable(cls, log: Log) -> Log:
        offered = pl.col(AVAILABLE).list.len().cast(pl.Int64).fill_null(len(_items(log)))
        pairs = log.parts.select(offered.sum()).sum().item()
        if pairs <= MOST_PAIRS:
            return log
        share = max(MOST_PAIRS / pairs, 30 / log.size.episodes)
        return replace(
            log.where(episode_uniform(0, _THINNING) < share), counts=log.counts | {"thinned": 1}
        )

    def __init__(self, log: Log, sample: pl.DataFrame) -> None:
        super().__init__(log, sample)
        self.actions, self.items = _space(log), _items(log).drop(LOGGED)
        self.keys = log.item_names
        self.times = (
            _items(log).select(pl.col(LOGGED).sum().over(self.keys.name)).to_series().to_numpy()
        )
        common = self.keys.gather(np.argsort(-self.times, kind="stable")[: (self.times > 0).sum()])
        named = common.unique(maintain_order=True).head(MOST_NAMED)
        self.bars = [*named, "(other items)", "(never logged)"]
        self.never_logged = len(self.bars) - 1
        places = self.keys.cast(pl.Enum(named), strict=False).to_physical().cast(pl.Int64)
        self.bar = places.fill_null(len(named)).to_numpy() + (self.times == 0)
        self.described = self._describe()
        self.categorical = self.described.categorical
        self.behaviour: PairTrees | None = None  # where the log's candidates were not all alike
        self.thinned_to = log.size.episodes if log.counts.get("thinned") else None

    def _describe(self) -> Descriptions:
        logged = self.items.filter(self.times > 0)
        fitted = logged.gather_every(-(-len(logged) // MOST_FITTED))
        nothing = np.empty((len(self.items), 0), np.float32)
        features = Describer(fitted, self.actions.features, False)(self.items, nothing, nothing, 0)
        matrix = np.column_stack([features.state, self.bar]).astype(np.float32)
        return Descriptions(matrix, (*features.categorical, matrix.shape[1] - 1))

    def context(self, rows: pl.DataFrame) -> Matrix:
        return Listed(rows[AVAILABLE], len(self.items)).lengths[:, None].astype(np.float32)

    def marks_of(self, items: Places) -> Matrix:
        """Return an item's first features, and flags for the commonest items. -1 is no item."""
        features = np.delete(self.described.matrix[items], self.categorical, axis=1)
        common = self.bar[items, None] == np.arange(MOST_MARKED)
        marks = np.column_stack([np.ones(len(items)), features[:, :MOST_MARKED], common])
        return np.where(items[:, None] >= 0, marks, 0).astype(np.float32)

    def fit_behaviour(self, sample: Decisions, rounds: int) -> None:
        if not _at_random(sample, Offers(sample, len(self.items))):
            self.behaviour = fit_item_behaviour(sample, self.described, rounds)

    def fit(self, sample: Decisions, executor: Executor) -> None:
        # Beside logged propensities, the model only has to find gaps.
        self.fit_behaviour(sample, CLOSE_ROUNDS if self.estimated else ROUGH_ROUNDS)

    def shown_probabilities(
        self, decisions: Decisions, offers: Offers, places: Places
    ) -> tuple[Floats, Flags]:
        """Return mu's probability of showing each of these items, and whether that is rare."""
        even = offers.even[:, None]
        probabilities = np.broadcast_to(even, places.shape)
        if self.behaviour:
            shifts = offers.shifts(self.behaviour(decisions, offers.places))
            probabilities = expit(self.behaviour(decisions, places) + shifts)
        # Without this row's own showing, an item that is unlogged by luck cancels out on average.
        elsewhere = self.times[places] - among(places, offers.shown)
        rare = (probabilities < RARE * even) | ((elsewhere == 0) & self.lasting)
        return np.maximum(probabilities, FLOOR * even), rare

    def ranked(self, log: Log, scores: Floats) -> tuple[str, Target] | None:
        """Return the best by a score for each bar, among items with a key and their own bar."""
        if self.actions.key is None:
            return None
        named = min(MOST_NAMED, self.keys.filter(self.times > 0).n_unique())
        scores = np.append(scores[:named], [scores.min() - 1, scores.min() - 2])
        best = np.argsort(-scores[:named], kind="stable")[: self.actions.shown]
        return "|".join(self.bars[at] for at in best), _rule(
            BEST_SINGLE, _by_rank, log, scores[self.bar]
        )

    @property
    def lasting(self) -> bool:
        """Whether an item is more than one row's record, so that it could be logged again."""
        return self.actions.key is not None or bool(self.times.max() > 1)

    def warnings(self, actions: TargetActions) -> list[str]:
        warnings, never = [], self.never_logged
        if self.thinned_to:
            warnings.append(
                f"Rows have so many candidates that only {self.thinned_to:,} episodes were "
                "judged. Name each row's own with --available to have them all judged."
            )
        chosen = actions.probability @ (actions.bar <= never)  # a slate's last bar is no item
        if self.lasting and (untried := actions.probability @ (actions.bar == never)) > 0:
            share = f"{untried / chosen:.0%}" if untried >= 0.01 * chosen else "Under 1%"
            warnings.append(
                f"{share} of the policy's choices are items that the log never took, so that much "
                "of the estimate rests on a model of their features. To try them, serve with "
                "--explore."
            )
        return warnings


class ItemRatios(CatalogueRatios):
    def marks(self, rows: pl.DataFrame) -> Matrix:
        return self.marks_of(rows[ACTION].to_numpy())

    def propensities(self, decisions: Decisions) -> Floats:
        if not self.estimated:
            return decisions.rows[PROPENSITY].to_numpy()
        offers = Offers(decisions, len(self.items))
        return self.shown_probabilities(decisions, offers, offers.shown)[0][:, 0]

    def best_single(
        self, log: Log, decisions: Decisions, advantage: Floats
    ) -> tuple[str, Target] | None:
        bar = self.bar[decisions.rows[ACTION].to_numpy()]
        return self.ranked(
            log,
            mean_advantages(
                decisions, bar, len(self.bars), advantage, self.propensities(decisions)
            ),
        )

    def target_actions(self, decisions: Decisions, target: Target) -> TargetActions:
        offers, sampler = Offers(decisions, len(self.items)), target.sampler
        draws = MOST_OPTIONS if sampler.explores else 1
        # The logged item first, then the policy's: each with its chance and its score.
        items = np.empty((len(decisions), 1 + draws), np.int32)
        probabilities, scores = np.empty((2, *items.shape))
        for some, places, outputs in scored(target, decisions.rows):
            chances = sampler.probabilities(outputs["scores"], places >= 0)
            marks = (np.arange(draws) + decisions.uniforms[some, None]) / draws * (1 - 1e-9)
            drawn = (chances.cumsum(axis=1)[:, None] > marks[..., None]).argmax(axis=2)
            logged = places == offers.shown[some]
            spots = np.column_stack([logged.argmax(axis=1), drawn])
            items[some], probabilities[some] = picked(places, spots), picked(chances, spots)
            probabilities[some, 0] *= logged.any(axis=1)
            scores[some] = picked(outputs["scores"], spots)
        items[:, :1] = offers.shown

        behaviour, rare = self.shown_probabilities(decisions, offers, items)
        logged = behaviour[:, 0] if self.estimated else decisions.rows[PROPENSITY].to_numpy()
        ratio = probabilities[:, 0] / logged
        described = np.dstack([self.described.matrix[items], probabilities, scores]).astype(
            np.float32
        )
        return TargetActions(
            row=np.repeat(np.arange(len(decisions)), draws),
            probability=np.full(len(decisions) * draws, 1 / draws),
            options=described[:, 1:].reshape(-1, described.shape[2]),
            bar=self.bar[items[:, 1:]].ravel(),
            taken=described[:, 0],
            taken_bar=self.bar[items[:, 0]],
            ratio=ratio,
            unsupported=rare[:, 1:].mean(axis=1) - ratio * rare[:, 0],
        )


def among(places: Places, shown: Places) -> Flags:
    """Whether each item is one of its row's shown ones."""
    return np.asarray((places[..., None] == shown[:, None]).any(axis=2) & (places >= 0))


def picked(values: Floats | Matrix | Places, spots: np.ndarray) -> np.ndarray:
    return np.take_along_axis(values, spots, axis=1)


def _at_random(decisions: Decisions, offers: Offers) -> bool:
    """Whether the logged propensities are those of a uniform draw, with or without its order."""
    logged = np.log(decisions.rows[PROPENSITY].to_numpy())
    ordered = gammaln(offers.choices - offers.sizes + 1) - gammaln(offers.choices + 1)
    ways = (ordered, ordered + gammaln(offers.sizes + 1))
    return any(np.abs(logged - way).max() < ROUNDED_PROPENSITY for way in ways)


class ItemImitator(Imitator):
    """Its trees name the items that the first target it sees picks most."""

    def __init__(self, log: Log, rows: pl.DataFrame, kinds: Mapping[str, Kind]) -> None:
        self._keys, self._named = log.item_names, np.empty(0, np.intp)
        pairs = Listed(rows[AVAILABLE], len(self._keys)).lengths.sum()
        super().__init__(log, rows.gather_every(1 + pairs // MOST_IMITATED), kinds)

    def choices(self, target: Target, rows: pl.DataFrame) -> Indices:
        """[row, place]: the items with the best scores, and -1 where there are too few."""
        chosen = np.full((len(rows), target.size), -1)
        for some, places, outputs in scored(target, rows):
            best = top(outputs["scores"], places >= 0, target.size)
            chosen[some] = np.where(best < 0, -1, np.take_along_axis(places, best, axis=1))
        return chosen

    def moved(self, before: Indices, after: Indices) -> float:
        return float(1 - (before[:, :, None] == after[:, None]).any(axis=2).mean())

    def tree(self, choices: Indices, shape: Shape) -> Tree:
        if not len(self._named):
            items, counts = np.unique(choices[choices >= 0], return_counts=True)
            most = max(MOST_IN_TREE, 4 * choices.shape[1])
            self._named = items[np.argsort(-counts, kind="stable")[:most]]
        # An earlier place in a slate counts for more.
        worth = 1 / np.arange(1, choices.shape[1] + 1)
        scores = (choices[:, None] == self._named[:, None]) @ worth
        listed = self.rows[AVAILABLE].list
        open_ = [listed.contains(int(item)).fill_null(True).to_numpy() for item in self._named]
        return self._ranked(scores, np.column_stack(open_), shape)

    def target(self, tree: Tree) -> Target:
        columns = np.full(len(self._keys), len(self._named))
        columns[self._named] = np.arange(len(self._named))
        return _rule(NEAREST_TREE, _by_tree, self.log, tree, columns)

    def rules(self, tree: Tree) -> list[Rule]:
        masked, shown = self.rows[AVAILABLE].null_count() < len(self.rows), _space(self.log).shown
        return self._worded(tree, self._keys[self._named].to_list(), masked, shown)


ITEMS = ActionKind(ItemRatios, ItemImitator, served, uniform, named, stated)
