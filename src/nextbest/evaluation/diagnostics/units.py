"""Which rows are no separate evidence: those of one store or customer, and copies of one row.

Rows that share a key form a cluster. With m rows in each, an estimate's variance grows by the
design effect 1 + (m - 1) rho_a rho_r (Moulton, 1990), where the rhos are the intraclass
correlations of the action and of the reward. So the search is for the key whose clusters most
clearly share their action, beyond what the old rule's columns explain.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import polars as pl

from nextbest.arrays import Flags, Indices
from nextbest.data.layout import ACTION, EPISODE, REWARD, ROW, STEP, TIME, UNIT
from nextbest.data.log import EPISODE_NUMBER, Log
from nextbest.errors import Finding, listing
from nextbest.evaluation.diagnostics.evidence import NEARLY_ALL, Evidence, Feature, codes_of, ranked
from nextbest.evaluation.diagnostics.fixed_rule import MOST_CLASSES, fitted_rule, rule_inputs
from nextbest.evaluation.diagnostics.leaks import copies_amount
from nextbest.significance import FEWEST_EFFECTIVE, critical_z, is_positive

# A column is a unit if the action never varies within it. tests/evaluation/test_traps.py and
# tests/data/test_suspects.py hold the logs on either side of these.
FEWEST_GROUPS = 6
FEWEST_PAIRS = 25  # that chance would have parted; all agree by luck about exp(-25) of the time
LEAST_SHARED = 0.05  # of the rows must share their key with an earlier one
FEW_RUNS = 0.15  # of its values; an action that changes so seldom along a number follows a rule
# The least rho_a of features that the old rule may simply have gone by, whose own effects are lost
# to a learner once folds keep their clusters whole; and that of any other key.
LEAST_OF_FEATURES, LEAST_OF_OTHERS = 0.2, 0.05
MANY_UNITS = 100  # with so many, an interval that clusters needlessly is about 1% wider
MOST_STARTS, MOST_COMBINED, MOST_FITS = 4, 30, 3  # these bound the time that the search takes
FITTED_ROWS, FITTED_OF_EACH = 6_000, 20
USUAL = 0.05  # the share of the rows from which a reward is too common to tell copies by
OVERRULE = "Name another unit with --unit, or pass --overrule unit if there is none."


@dataclass(frozen=True, eq=False)
class Key:
    """Columns whose values name a cluster, and each sampled episode's cluster."""

    columns: tuple[Feature, ...]
    codes: Indices  # 0 for an episode that belongs to none
    usual: tuple[float, ...] | None = None  # for copies: the rewards that mark no row as one

    @cached_property
    def pairs(self) -> tuple[Indices, Indices]:
        """Each episode that has an earlier one in its cluster, and that one."""
        order = np.argsort(self.codes, kind="stable")[np.count_nonzero(self.codes == 0) :]
        same = np.diff(self.codes[order]) == 0
        return order[1:][same], order[:-1][same]

    @cached_property
    def size(self) -> float:
        """The mean size of an episode's cluster."""
        counts = np.bincount(self.codes)
        return float((counts[1:] @ counts[1:] + counts[0]) / len(self.codes))

    @property
    def clusters(self) -> float:
        """Kish's effective number of them."""
        return len(self.codes) / self.size

    @property
    def column(self) -> Feature | None:
        """The one column that names each cluster, where there is one."""
        named = len(self.columns) == 1 and self.usual is None and not self.columns[0].is_measured
        return self.columns[0] if named else None

    def agreeing(self, codes: Indices) -> float:
        later, earlier = self.pairs
        return float((codes[later] == codes[earlier]).mean()) if len(later) else 0.0

    def correlation(self, codes: Indices) -> float:
        """Return the intraclass correlation of some labels, which is Scott's pi of the pairs."""
        chance = _chance_of_agreeing(codes)
        return (self.agreeing(codes) - chance) / (1 - chance or 1)

    def shares(self, codes: Indices, tests: int) -> bool:
        """Whether its pairs agree in these labels more often than chance allows."""
        chance, count = _chance_of_agreeing(codes), len(self.pairs[0])
        beyond = count * (self.agreeing(codes) - chance)
        return beyond > max(critical_z(tests) * (count * chance * (1 - chance)) ** 0.5, 5)


@dataclass(frozen=True)
class Clusters:
    key: Key
    finding: Finding
    is_whole: bool  # whether the action never varies within a cluster
    steady: set[str]  # the columns within which the action hardly varies

    def of_rows(self, evidence: Evidence) -> Indices:
        """Number the unit of each of the evidence's rows."""
        codes = self.key.codes
        own = np.where(codes > 0, codes, codes.max() + 1 + np.arange(len(codes)))
        return np.unique(own, return_inverse=True)[1][evidence.unit]


def find_clusters(evidence: Evidence) -> Clusters | None:
    """Return the likeliest unit, if any. Each of the log's own units, or episodes, counts once."""
    search = _Search(evidence)
    singles = [key for key in map(search.key_of, search.columns) if search.repeats(key)]
    whole = [key for key in singles if search.is_assigned_whole(key)]
    keys = whole
    if evidence.counted:  # a row's copies are separate cases, so only a wider id can be a unit
        ids = (
            key
            for key in whole
            if key.column and (key.column.is_named_id or not key.column.ordered)
        )
        keys = [key for key in ids if 2 * key.columns[0].distinct < evidence.counted]
    elif not evidence.named_unit:
        keys = [*whole, *search.sharing_actions([*singles, *search.combinations(singles)], whole)]
        keys = keys or search.copies() or [key for key in singles if search.is_an_id(key)]
    elif _is_nearly_fixed(evidence):  # which is why the action does not vary
        keys = []
    if not keys:
        return None
    best = max(keys, key=search.strength)
    mostly = [key for key in keys if key.correlation(search.action) > 0.5]
    steady = {key.columns[0].name for key in mostly if len(key.columns) == 1}
    return Clusters(best, _finding(best, best in whole, evidence), best in whole, steady)


def with_units(log: Log, key: Key) -> Log:
    """Return the log with a unit for each value that the key has in an episode's first row."""
    names, held = [column.name for column in key.columns], log.parts.queries[0].collect_schema()
    cells = [*(name for name in names if name in held), *[ACTION, REWARD] * (key.usual is not None)]
    firsts = log.parts.where(pl.col(STEP) == 0).select(
        ROW, EPISODE, EPISODE_NUMBER.alias(UNIT), *cells
    )
    if unread := [name for name in names if name not in held]:
        firsts = firsts.hstack(log.cells(unread, firsts))
    alone = pl.col(names[0]).is_null() if len(names) == 1 else pl.lit(False)
    if key.usual is not None:
        alone = pl.col(REWARD).is_in(list(key.usual))
    unit = pl.when(alone).then(UNIT).otherwise(pl.col(UNIT).min().over(*cells, *unread))
    units = firsts.select(EPISODE, unit.alias(UNIT))
    return log.with_parts(lambda part: part.join(units, EPISODE, "left", maintain_order="left"))


def repeated_steps(evidence: Evidence, log: Log) -> list[Finding]:
    """Doubt episodes in which a step stands several times, as after a join.

    The sign is that a row with the time and features of the one before it always has its action
    and reward too, although the action varies from one real step to the next.
    """
    rows = evidence.rows
    if not evidence.sequential or "unit" in log.columns.overrule:
        return []
    if not log.columns.time and (evidence.propensity is None or _is_nearly_fixed(evidence)):
        return []  # a fixed rule does the same in a state that stays as it was

    def same(*names: str) -> Flags:
        equal = (pl.col(name).eq_missing(pl.col(name).shift()) for name in names)
        return rows.select(pl.all_horizontal(equal)).to_series().to_numpy()

    known = (each.name for each in evidence.features)
    again = same(EPISODE, *[TIME] * bool(log.columns.time), *known)
    others = same(EPISODE) & ~again
    if again.mean() < LEAST_SHARED or not others.any():
        return []
    expected = again.sum() * (~same(ACTION))[others].mean()  # changes of the action
    if expected < FEWEST_PAIRS or same(ACTION, REWARD)[again].mean() < NEARLY_ALL:
        return []
    said = (
        f"{again.mean():.0%} of the rows repeat the step before them exactly, as after a join, "
        "which would count its reward twice. Remove the copies. If they are real steps, pass "
        "--overrule unit."
    )
    return [Finding("repeated_steps", said, effect="doubt")]


def _is_nearly_fixed(evidence: Evidence) -> bool:
    """Whether the logged propensities say that the old rule seldom left its usual action."""
    return evidence.propensity is not None and bool(evidence.propensity.mean() > 0.9)


def _finding(key: Key, whole: bool, evidence: Evidence) -> Finding:
    names = [column.name for column in key.columns]
    if evidence.named_unit:
        said = (
            f"The action never varies within {listing(names)}, which holds several of the units "
            "that --unit names, so those may be no separate evidence. Name it in --unit instead. "
            "If they were assigned one by one, add --overrule unit."
        )
        return Finding("wider_unit", said, names[0], "doubt")
    if key.usual is not None:
        said = "Many rows are copies of another, as after a join, so equal rows count as one unit."
    elif key.column is None:
        said = (
            f"Rows that agree in {listing(names, 4)} mostly got the same action, as when a join "
            "repeats rows or a customer comes back, so they count as one unit."
        )
    else:
        how = "The action never varies within" if whole else "Rows share their"
        said = f'{how} "{names[0]}", so each of its values counts as one unit of evidence.'
    return Finding("unit", f"{said} {OVERRULE}", names[0] if key.column else None, "decided")


def _chance_of_agreeing(codes: Indices) -> float:
    return float(((np.bincount(codes) / len(codes)) ** 2).sum())


def _joined(first: Indices, second: Indices) -> Indices:
    return 1 + np.unique(first * (second.max() + 1) + second, return_inverse=True)[1]


class _Search:
    """The first decision of each sampled episode, and the tests of keys on those."""

    def __init__(self, evidence: Evidence) -> None:
        self.evidence = evidence
        self.firsts = evidence.firsts
        self.columns = [*evidence.features, *evidence.context, *evidence.left_out]
        taken = evidence.rows[ACTION].gather(self.firsts)
        self.exact = codes_of(taken if evidence.labelled else taken.to_frame().hash_rows())
        self.action = evidence.action[self.firsts]

    def key_of(self, *columns: Feature) -> Key:
        codes = columns[0].codes[self.firsts] if columns else np.ones(len(self.firsts), np.intp)
        for column in columns[1:]:
            codes = _joined(codes, column.codes[self.firsts])
        return Key(columns, codes)

    def repeats(self, key: Key) -> bool:
        least = LEAST_SHARED * len(key.codes) * self.evidence.share
        repeated = np.maximum(np.bincount(key.codes)[1:] - 1, 0).sum()  # its pairs, without a sort
        return bool(repeated >= max(FEWEST_PAIRS, least))

    def strength(self, key: Key) -> float:
        """Return rho_a sqrt(m - 1), which is largest for the true unit, and not a part or a mix.

        Of two keys that agree, an id says more than the measures that go with it.
        """
        shared = max(key.correlation(self.action), LEAST_OF_OTHERS)
        return float(shared * (key.size - 1) ** 0.5 * (1.1 if key.column else 1))

    def is_assigned_whole(self, key: Key) -> bool:
        """Whether the action never varies within a column, and is no threshold on it."""
        [column], evidence, pairs = key.columns, self.evidence, len(key.pairs[0])
        groups = np.count_nonzero(key.codes) - pairs
        if pairs * (1 - _chance_of_agreeing(self.exact)) < FEWEST_PAIRS:
            return False
        if groups < FEWEST_GROUPS or key.clusters < FEWEST_GROUPS / 1.5:
            return False
        if key.agreeing(self.exact) < NEARLY_ALL or copies_amount(column, evidence):
            return False
        if evidence.labelled and groups <= len(np.unique(self.action)):  # it is the action itself
            return False
        changes = np.count_nonzero(np.diff(self.exact[np.argsort(key.codes, kind="stable")]))
        ruled = column.ordered and evidence.propensity is None
        return not (ruled and changes <= FEW_RUNS * groups)

    def is_an_id(self, key: Key) -> bool:
        """Whether a column that no model sees names many customers, whatever they were given."""
        [column] = key.columns
        named = column.is_named_id or (not column.ordered and key.size < FEWEST_EFFECTIVE)
        is_id = (
            column in self.evidence.left_out
            and column.kind != "date"
            and not column.is_measured
            and named
        )
        return is_id and key.clusters >= MANY_UNITS

    def combinations(self, singles: Sequence[Key]) -> Iterator[Key]:
        """Yield sets of features that repeat together, as a customer's traits do with no id.

        A set grows by the column that its pairs share most. That share is how often a pair is one
        customer's, so it rises with each trait, and falls at the first column that is none.
        """
        known = [key for key in singles if key.columns[0] not in self.evidence.left_out]
        known = sorted(known, key=lambda key: key.size)[:MOST_COMBINED]
        for start in known[:MOST_STARTS]:
            key, last = start, 0.0
            while others := [
                (shared, other.columns[0])
                for other in known
                if last <= (shared := key.correlation(other.codes)) < NEARLY_ALL
                and key.shares(other.codes, len(known))
            ]:
                last, column = max(others, key=lambda each: each[0])
                key = self.key_of(*key.columns, column)
            if key is not start and self.repeats(key):
                yield key
        if 1 < len(known) == len(self.evidence.features) + len(self.evidence.context):
            yield from filter(self.repeats, [self.key_of(*(key.columns[0] for key in known))])

    def sharing_actions(self, keys: Sequence[Key], whole: Sequence[Key]) -> list[Key]:
        """Return keys whose clusters share their action more than the old rule explains."""
        evidence, known = self.evidence, max(map(self.strength, whole), default=0)

        def least(key: Key) -> float:
            first, *others = key.columns
            # The propensities, or the neighbours of a number, show what the old rule did there.
            checked = evidence.propensity is not None or (first.ordered and not others)
            return LEAST_OF_OTHERS if checked or first in evidence.left_out else LEAST_OF_FEATURES

        def may_be_a_state(key: Key) -> bool:
            first = key.columns[0]
            return evidence.sequential and first in evidence.features and not first.is_named_id

        likely = [
            key
            for key in keys
            if key.clusters >= FEWEST_EFFECTIVE
            and key.correlation(self.action) >= least(key)
            and self.strength(key) > known
            and key.shares(self.action, len(keys))
            and not (may_be_a_state(key) or self._tracks_action(key))
            and self._beyond_propensities(key, least(key))
        ]
        likely.sort(key=self.strength, reverse=True)
        passing = (key for key in likely[:MOST_FITS] if self._beyond_columns(key, least(key)))
        return [key] if (key := next(passing, None)) else []

    def _tracks_action(self, key: Key) -> bool:
        """Whether a key follows from the action, or rises with it, as its price or its cost do."""
        ordered = len(key.columns) == 1 and key.columns[0].ordered
        rises = ordered and abs(ranked(key.codes) @ ranked(self.action)) > len(key.codes) / 2
        return bool(rises) or Key((), self.exact).correlation(key.codes) > 1 / 2

    def _beyond_propensities(self, key: Key, least: float) -> bool:
        """If each row had its own draw, 1[a = a'] / mu(a) averages at most 1 over the pairs."""
        if (propensity := self.evidence.propensity) is None:
            return True
        later, earlier = key.pairs
        terms = (self.action[later] == self.action[earlier]) / propensity[self.firsts][later] - 1
        return bool(terms.mean() >= least) and is_positive(terms)

    def _beyond_columns(self, key: Key, least: float) -> bool:
        """Whether pairs share the errors of a model of the old rule that never saw them."""
        frame = pl.DataFrame({"at": np.arange(len(key.codes)), "code": key.codes})
        at = (
            frame.filter(pl.col("code") > 0, pl.len().over("code") > 1)
            .group_by("code", maintain_order=True)
            .head(FITTED_OF_EACH)["at"]
            .to_numpy()[:FITTED_ROWS]
        )
        kept, evidence = Key(key.columns, key.codes[at]), self.evidence
        by_count = np.argsort(np.argsort(-np.bincount(self.action[at]), kind="stable"))
        action = by_count[self.action[at]].clip(max=MOST_CLASSES - 1)
        dates = (each for each in evidence.left_out if each.kind == "date")
        seen = dict.fromkeys((*evidence.features, *evidence.context, *dates, *key.columns))
        coarse = [each for each in seen if each.ordered or 10 * each.distinct <= kept.clusters]
        errors = np.eye(action.max() + 1)[action]
        if inputs := rule_inputs(coarse, self.firsts[at], action):
            errors -= fitted_rule(inputs, action, kept.codes)[0]
        else:
            errors -= errors.mean(axis=0)
        later, earlier = kept.pairs
        terms = (errors[later] * errors[earlier]).sum(axis=1)
        shared = terms.mean() >= least * (1 - _chance_of_agreeing(action))
        # A few clusters beside a threshold of the rule share their errors too, so each counts once.
        return bool(shared) and is_positive(np.bincount(kept.codes[later], terms).astype(float))

    def copies(self) -> list[Key]:
        """Find equal rows among features with few values, by rewards that would seldom be equal.

        They must be far commoner than after shuffling the rewards within each action. Rewards that
        the features fix, or that recur under other actions as prices do, are no sign of copies.
        """
        evidence, reward = self.evidence, self.evidence.reward
        if evidence.sequential:
            return []
        codes, cell = reward.codes[self.firsts], self.key_of(*evidence.features).codes + 1
        usual = reward.counts[codes] >= USUAL * len(codes)
        shuffled, random = codes.copy(), np.random.default_rng(0)
        for action in evidence.common_actions:
            own = (self.action == action) & ~usual
            shuffled[own] = random.permutation(codes[own])
        treated = _joined(cell, self.exact)
        joint = _joined(treated, codes), _joined(treated, shuffled), _joined(cell, codes), treated
        equal, by_chance, any_action, any_reward = (Key((), each * ~usual) for each in joint)
        least = max(FEWEST_PAIRS, LEAST_SHARED * evidence.share * np.count_nonzero(~usual))
        if len(equal.pairs[0]) < max(least, 3 * len(by_chance.pairs[0])):
            return []
        if equal.clusters < MANY_UNITS or any_reward.agreeing(codes) > 0.9:
            return []
        if any_action.correlation(self.exact) < 0.5:
            return []
        values = np.unique(reward.cells.to_numpy()[self.firsts][usual]).tolist()
        return [Key(tuple(evidence.features), equal.codes, tuple(values))]
