"""Features in the latest decisions, against the profile of what the policy learned from.

Only the first decisions of episodes are compared, since the policy itself shapes the later rows.
A gap must be both beyond chance and large enough to matter. Only common labels are named.
"""

import math
from collections.abc import Collection, Iterator, Sequence
from difflib import get_close_matches
from fnmatch import fnmatch
from itertools import pairwise

import numpy as np
import polars as pl

from nextbest.arrays import Floats
from nextbest.data.kinds import KINDS, Kind
from nextbest.data.layout import EPISODE, ROW
from nextbest.data.privacy import ADDRESS, FEWEST_CUSTOMERS, common_labels, labels_by_row
from nextbest.errors import listing
from nextbest.evaluation.result import percent
from nextbest.operations.monitoring.recent import Recent
from nextbest.operations.monitoring.result import Alert, ColumnDrift
from nextbest.policy.features.labels import Vocabulary
from nextbest.policy.features.profile import ColumnProfile, Profile, fit_profile
from nextbest.significance import FEWEST_EFFECTIVE

WINDOWS = (1_000, 250, 5_000)  # the latest rows: short ones react fast, long ones see small gaps
FALSE_ALARMS = 0.01  # of runs of `monitor`, over all columns and windows
LEAST_GAP = 0.1  # in the share of rows under some value, or with some label
LEAST_MOVE = 0.2  # of a mean, in standard deviations
LEAST_NEW = 0.05  # the rise in the share of rows that are blank, or have an unseen label
BINS = 10  # in a chart


def drift(
    recent: Recent, ignore: Sequence[str]
) -> tuple[list[Alert], dict[str, ColumnDrift], list[str]]:
    """Check each feature for drift. Returns the alerts, every column's figures, and notes."""
    manifest = recent.policy.manifest
    kinds = {n: k for n, k in manifest.features.items() if not any(fnmatch(n, p) for p in ignore)}
    rows = recent.features.filter(recent.rows["step"] == 0)
    profiles, notes = [manifest.profile.first or manifest.profile] if manifest.profile else [], []
    if manifest.profile and manifest.profile.first and not recent.rows["episode"].count():
        profiles.append(manifest.profile)  # the requests do not say which are an episode's first
    if kinds and not profiles:
        earliest = rows.head(min(len(rows) // 2, max(WINDOWS)))
        rows = rows.slice(len(earliest))
        profiles = [fit_profile(earliest.with_row_index(EPISODE), kinds)]
        notes.append(
            "The run keeps no profile of its log, so columns are compared with earlier decisions."
        )
    if kinds and len(rows) < FEWEST_EFFECTIVE:
        return [], {}, [f"Columns are checked once {FEWEST_EFFECTIVE} episodes have begun."]
    alerts, columns, common = [], {}, _common(recent)
    for name, kind in kinds.items():
        known = manifest.encoder.vocabularies.get(name) if manifest.profile else None
        chance = FALSE_ALARMS / (len(kinds) * len(WINDOWS) * 3)  # a column has three tests
        for size in dict.fromkeys(min(size, len(rows)) for size in WINDOWS):
            cells, shown = rows[name].tail(size), common.get(name, ())
            checks = [_Check(cells, kind, each, chance, known, shown) for each in profiles]
            raised = [next(check.alerts(recent), None) for check in checks]
            if name not in columns or all(raised):
                columns[name] = checks[0].figures()
            if raised[0] and all(raised):
                alerts.append(raised[0])
                break
    return alerts, columns, notes


def _common(recent: Recent) -> dict[str, frozenset[str]]:
    """The labels that may be named: those that were common in training, or are common now.

    In a column that had no common label in training, a frequent new one may be one caller's.
    """
    manifest, row = recent.policy.manifest, pl.int_range(pl.len())
    customer = pl.col("episode").rank("dense").cast(pl.Int64).fill_null(-1 - row)
    now = common_labels(recent.features.hstack(recent.rows.select(customer.alias(EPISODE))))
    if manifest.profile is None:
        return now
    trained = {name: manifest.common_labels(name) for name in now}
    return {name: labels and labels | now[name] for name, labels in trained.items()}


class _Check:
    """The tests of one column, in one window of the latest rows, against its profile."""

    def __init__(
        self,
        cells: pl.Series,
        kind: Kind,
        profile: Profile,
        chance: float,
        vocabulary: Vocabulary | None,
        common: Collection[str],
    ) -> None:
        self.name, self.kind, self.size = cells.name, kind, len(cells)
        self.was: ColumnProfile = profile.columns[cells.name]
        self.was_size, self.chance, self.common = profile.rows, chance, common
        self.was_shares = dict(self.was.shares)
        if KINDS[kind].is_numeric:
            self.values = np.sort(cells.filter(cells.is_finite()).to_numpy())
            self.missing = 1 - len(self.values) / len(cells)
            self.shares: dict[str, float] = {}
        else:
            held = labels_by_row(cells)
            if vocabulary:
                held, names = _respelled(held, vocabulary), vocabulary.names
                self.was_shares |= {names[code - 1]: s for code, s in self.was.hidden.items()}
            counts = held["label"].value_counts().sort("count", "label", descending=True)
            self.values, self.missing = np.empty(0), 1 - held[ROW].n_unique() / len(cells)
            self.shares = {label: count / len(cells) for label, count in counts.iter_rows()}

    def alerts(self, recent: Recent) -> Iterator[Alert]:
        name, latest = self.name, f"the latest {self.size:,} episodes"
        if self._moved(self.was.missing, self.missing, LEAST_NEW) > 0:
            yield Alert(
                "missing",
                name,
                f'"{name}" is missing in {percent(self.missing)} of {latest}, against '
                f"{percent(self.was.missing)} in training. {_renamed(name, recent)}",
            )
        for how in self._numbers() if self.kind in ("number", "boolean") else self._labels():
            yield Alert("drift", name, f'"{name}" has drifted in {latest}: {how}.')

    def _numbers(self) -> Iterator[str]:
        was, now = np.array(self.was.quantiles), self.values
        if not len(was) or len(now) < FEWEST_EFFECTIVE:
            return
        error = math.sqrt(1 / len(now) + 1 / (self.was_size * (1 - self.was.missing)))
        bound = error * math.sqrt(2 * math.log(2 / self.chance))  # in deviations
        # Winsorise both samples at the same points.
        ends = was[[len(was) // 50, -1 - len(was) // 50]]
        clipped, clipped_now = np.clip(was, *ends), np.clip(now, *ends)
        moved = abs(clipped_now.mean() - clipped.mean())
        if moved > max(
            bound * max(clipped.std(), clipped_now.std()), LEAST_MOVE * was.std(), self._noise()
        ):
            yield f"its mean is {now.mean():.4g}, against {was.mean():.4g} in training"
        # Kolmogorov and Smirnov's distance, which the profile knows only to within a slice.
        gap, at, share, was_share = self._widest_gap()
        if gap > max(bound / 2 + 1 / len(was), LEAST_GAP):
            yield f"{share:.0%} are under {at:.4g}, against {was_share:.0%} in training"

    def _widest_gap(self) -> tuple[float, float, float, float]:
        was = np.array(self.was.quantiles)
        distinct, reach = np.unique(was), self._noise()
        beyond = [was[0] - reach, was[-1] + reach]
        cuts = np.concatenate([(distinct[1:] + distinct[:-1]) / 2, beyond])
        now, then = (np.searchsorted(each, cuts) / len(each) for each in (self.values, was))
        widest = np.abs(now - then).argmax()
        return abs(now[widest] - then[widest]), cuts[widest], now[widest], then[widest]

    def _labels(self) -> Iterator[str]:
        known, tests = self.was_shares, len(self.was_shares) + 1
        new = [label for label in self.shares if label not in known]
        if self.kind == "label":
            was_rare = max(1 - self.was.missing - sum(known.values()), 0)
            rare = sum(self.shares[label] for label in new)
            if self._moved(was_rare, rare, LEAST_NEW) > 0:
                named = [label[:80] for label in new if label in self.common][:3]
                examples = f", such as {listing(named)}" if named else ""
                yield f"{percent(rare)} have labels that were unseen or rare in training{examples}"
        rarest = min(known.values(), default=1)  # what the profile leaves out was rarer still
        for label in sorted([*known, *new[:1]], key=lambda label: -self._gap(label)):
            was, now = known.get(label, rarest), self.shares.get(label, 0)
            moved = self._moved(was, now, LEAST_GAP, tests)
            if moved > 0 or (moved and label in known):
                before = percent(was) if label in known else "few or none"
                which = f'"{label[:80]}"' if label in self.common else "one label that is not shown"
                yield f"{percent(now)} have {which}, against {before} in training"

    def _noise(self) -> float:
        """A difference that rounding could make, in the profile or in single precision."""
        quantiles = np.array(self.was.quantiles)
        size = float(np.abs(quantiles).max())
        rounded = np.ptp(quantiles) or size * (self.was.missing >= 0.5)
        return max(1e-6 * size, 0.01 * float(rounded)) or 1e-12

    def _gap(self, label: str) -> float:
        return abs(self.shares.get(label, 0) - self.was_shares.get(label, 0))

    def _moved(self, was: float, now: float, least: float, tests: int = 1) -> int:
        """1 if a share rose, -1 if it fell, and 0 if it may be chance: the G-test."""
        sizes = self.was_size, self.size
        pooled = (was * sizes[0] + now * sizes[1]) / sum(sizes)
        evidence = sizes[0] * _divergence(was, pooled) + sizes[1] * _divergence(now, pooled)
        clear = abs(now - was) >= least and evidence > math.log(2 * tests / self.chance)
        return int(np.sign(now - was)) * clear

    def figures(self) -> ColumnDrift:
        was, distance = np.array(self.was.quantiles), 0.0
        bins: list[str]
        if self.kind == "date" or (len(was) and not len(self.values)):
            bins, shares, was_shares = [], [], []
        elif len(was):
            distance, (bins, edges) = self._widest_gap()[0], _bins(was)
            shares, was_shares = (
                (np.histogram(each, edges)[0] / len(each)).tolist() for each in (self.values, was)
            )
        else:
            bins = sorted(self.was_shares | self.shares, key=lambda label: -self._gap(label))[:BINS]
            shares, was_shares = (
                [each.get(label, 0.0) for label in bins] for each in (self.shares, self.was_shares)
            )
            distance = max(map(self._gap, bins), default=0.0)
            bins = [b if b in self.common else f"(not shown {n})" for n, b in enumerate(bins, 1)]
        missing = self.missing, self.was.missing
        return ColumnDrift(float(distance), *missing, bins, shares, was_shares)


def _respelled(held: pl.DataFrame, vocabulary: Vocabulary) -> pl.DataFrame:
    """Spell each label that the policy knows as its vocabulary does."""
    names = pl.Series([None, *vocabulary.names, None], dtype=pl.String)
    known = names.gather(vocabulary.code(held["label"]).clip(max=len(names) - 1))
    return held.with_columns(label=known.fill_null(held["label"])).unique()


def _divergence(share: float, expected: float) -> float:
    pairs = (share, expected), (1 - share, 1 - expected)
    return sum(p * math.log(p / q) for p, q in pairs if p > 0 and q > 0)


def _bins(quantiles: Floats) -> tuple[list[str], Floats]:
    """Names and edges. Each edge lies between two values, so that ties stay together."""
    values = np.unique(quantiles)
    wanted = quantiles[len(quantiles) * np.arange(1, BINS) // BINS]
    places = np.unique(np.clip(np.searchsorted(values, wanted), 1, None))
    cuts = [(values[at - 1] + values[at]) / 2 for at in places if at < len(values)]
    if not cuts:
        return ["any"], np.array([-np.inf, np.inf])
    between = [f"{low:.4g} to {high:.4g}" for low, high in pairwise(cuts)]
    names = [f"under {cuts[0]:.4g}", *between, f"{cuts[-1]:.4g} or more"]
    return names, np.array([-np.inf, *cuts, np.inf])


def _renamed(name: str, recent: Recent) -> str:
    # A key that few requests hold may be a customer's value.
    shared = (k for k, n in recent.keys.items() if n >= FEWEST_CUSTOMERS and not ADDRESS.search(k))
    strangers = [key for key in shared if key not in recent.policy.manifest.features]
    if name in recent.keys or not strangers:
        return "Check what sends it."
    near = get_close_matches(name, strangers, n=1, cutoff=0.4) or strangers
    shown = listing((key[:80] for key in near), 3)
    return f"Requests hold {shown}, which the policy does not read. Was it renamed?"
