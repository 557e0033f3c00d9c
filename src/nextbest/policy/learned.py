"""Fingerprints of the episodes that a run learned from, so that it is never judged on them.

They follow content alone, so a log may be converted, shuffled or joined to another. The hashes are
spelled out here, since a library's may change with its version.
"""

import math
import os
import zlib
from collections.abc import Iterator, Sequence
from itertools import chain
from pathlib import Path

import numpy as np
import polars as pl
from numpy.typing import NDArray
from pydantic import BaseModel, ValidationError

from nextbest.data.kinds import KINDS
from nextbest.data.layout import ACTION, EPISODE, REWARD, ROW, STEP
from nextbest.data.log import Log
from nextbest.data.spellings import label_of
from nextbest.journal.table import JournalTable
from nextbest.outputs import LEARNED, MANIFEST, is_own
from nextbest.policy.policy import Policy
from nextbest.sources.journals import origin_of

MOST_KEPT = 10_000  # fingerprints, about 200 kB; beyond that, the lowest are a random sample of all
FEWEST_KEPT = 9_500  # of that sample, by chance: five standard deviations fewer

Hashes = NDArray[np.uint64]


class Learned(BaseModel):
    """The content of learned.json."""

    format_version: int = 1
    model_sha256: str
    episodes: int  # learned from
    share: float  # of all hashes, from 0 up, that were kept
    twins: float  # the chance that a fresh episode equals a given one of `prints`
    prints: list[str]  # of learned episodes that had no equal
    # Rows that repeat have no telling prints, so the whole log is also known by one sum.
    rows: int
    digest: str
    # Absent from a run that is older than they are.
    source: str | None = None  # the log's path, if it was one file or folder
    journal_until: float | None = None  # the time of the last decision read from a journal, or 0
    unrewarded: "Learned | None" = None  # the same without the reward, for when another is judged


def remembered(whole: Log, learned: Log, policy: Policy) -> bytes:
    """Return learned.json for a policy that learned from this part of the `whole` log."""
    name = whole.table.name
    more = {
        "source": str(Path(name).resolve()) if os.path.exists(name) else None,  # noqa: PTH110 (any text)
        "journal_until": _journal_until(whole),
        "unrewarded": _fingerprinted(whole, learned, policy, rewarded=False),
    }
    stored = _fingerprinted(whole, learned, policy, rewarded=True).model_copy(update=more)
    return stored.model_dump_json().encode() + b"\n"


def _fingerprinted(whole: Log, learned: Log, policy: Policy, rewarded: bool) -> Learned:
    share, names = min(1.0, MOST_KEPT / learned.size.episodes), _columns(policy, rewarded)
    prints, counts = np.unique(_lowest(learned, names, share), return_counts=True)
    singles, rows = prints[counts == 1], whole.table.rows
    return Learned(
        model_sha256=policy.manifest.model_sha256,
        episodes=learned.size.episodes,
        share=share,
        # By Good and Turing's estimate, from how many came twice.
        twins=2 * (counts == 2).sum() / max(len(singles), 1) / learned.size.episodes,
        prints=[f"{each:016x}" for each in singles],
        rows=rows,
        digest=_digest(whole, names, rows),
    )


def journal_of(log: Log) -> JournalTable | None:
    origin = origin_of(log.table)
    return origin.journal if origin else None


def journal_start(log: Log) -> int:
    """Return the first row that came from a journal. Such rows follow those of any tables."""
    return log.table.rows - (journal.table.rows if (journal := journal_of(log)) else 0)


def begun(log: Log, since: float = 0, until: float = math.inf) -> pl.Expr:
    """Whether an episode is a journal's, and began after `since`, and no later than `until`."""
    if (journal := journal_of(log)) is None:
        return pl.lit(False)
    within = journal.seconds.is_between(since, until, closed="right")
    rows = journal.table.collect(journal.table.frame.filter(within).select(ROW))[ROW]
    return pl.col(EPISODE).is_in((rows + journal_start(log)).implode())


def unseen_by(policy: Policy, log: Log) -> pl.Expr:
    """Whether an episode is one that the policy cannot have learned from.

    A table's episodes are recognised by their content. A journal's go by their time, since revised
    rewards change their content.
    """
    if not policy.manifest.features and policy.manifest.learner == "random":
        return pl.lit(True)
    tables = pl.col(EPISODE) < journal_start(log)
    unseen = tables & unlearned(log.where(tables), policy) if journal_start(log) else pl.lit(False)
    if journal := journal_of(log):
        unseen |= begun(log, since=read_until(policy, journal))
    return unseen


def read_until(policy: Policy, journal: JournalTable) -> float:
    """Return the time of the last decision in a journal that the policy may have learned from."""
    if (learned := learned_by(policy)) and learned.journal_until is not None:
        return learned.journal_until
    if policy.folder is None:
        return before_serving(policy, journal)
    saved = (policy.folder / MANIFEST).stat().st_mtime  # later than the truth, if it was copied
    return min(saved, before_serving(policy, journal))


def before_serving(policy: Policy, journal: JournalTable) -> float:
    """Return a moment just before the policy's first decision."""
    times = journal.seconds.filter(journal.decided_by(policy.id))
    first = journal.table.collect(journal.table.frame.select(times.min()))
    return float((first.item() or math.inf) - 1e-6)


def _journal_until(log: Log) -> float:
    if (journal := journal_of(log)) is None:
        return 0
    return float(journal.table.collect(journal.table.frame.select(journal.seconds.max())).item())


def read_learned(folder: Path) -> Learned | None:
    return _parsed((folder / LEARNED).read_bytes()) if is_own(folder / LEARNED) else None


def _parsed(content: bytes) -> Learned | None:
    try:
        stored = Learned.model_validate_json(content)
    except ValidationError:  # the file is optional
        return None
    return stored if stored.format_version == 1 else None


def learned_by(policy: Policy) -> Learned | None:
    stored = _parsed(policy.learned)
    return stored if stored and stored.model_sha256 == policy.manifest.model_sha256 else None


def is_own_log(log: Log, policy: Policy) -> bool:
    """Whether the log is the one that it learned from, or that with rows added below."""
    stored, names = _comparable(log, policy)
    if stored is None or log.table.rows < stored.rows:
        return False
    return _digest(log, names, stored.rows) == stored.digest


def unlearned(log: Log, policy: Policy) -> pl.Expr:
    """Whether an episode is surely none that the policy learned from."""
    stored, names = _comparable(log, policy)
    if stored is None or not overlap_warning(log, policy):
        return pl.lit(True)
    found = pl.col(EPISODE) >= (stored.rows if is_own_log(log, policy) else math.inf)
    expected = stored.episodes if stored.share == 1 else FEWEST_KEPT
    if stored.twins or len(stored.prints) < expected:  # episodes that repeat have no fingerprint
        return found
    known = np.array([int(each, 16) for each in stored.prints], np.uint64)
    others = [
        at[(each <= stored.share * 2.0**64) & ~np.isin(each, known)]
        for each, at in episode_prints(log, names)
    ]
    return found | pl.col(EPISODE).is_in(
        pl.Series(np.concatenate(others), dtype=pl.Int64).implode()
    )


def overlap_warning(log: Log, policy: Policy) -> str | None:
    """Warn if a policy learned from some of a log's episodes.

    The overlap is estimated from the fingerprints that they share, beyond what chance would give.
    """
    stored, names = _comparable(log, policy)
    if stored is None:
        return None
    if is_own_log(log, policy):
        shared = float(stored.episodes)
    else:
        own = {f"{each:016x}" for each in np.unique(_lowest(log, names, stored.share))}
        found = len(own.intersection(stored.prints))
        by_chance = len(stored.prints) * -math.expm1(-stored.twins * log.size.episodes)
        if found <= 1.3 * by_chance + 4 * math.sqrt(by_chance) + min(3, len(stored.prints) / 2):
            return None
        shared = stored.episodes * (found - by_chance) / (len(stored.prints) - by_chance)
    name = f' "{policy.folder.resolve().name}"' if policy.folder else ""
    return (
        f"The run{name} learned from about "
        f"{min(shared / log.size.episodes, 1):.0%} of these episodes, which flatters it. Judge it "
        "on a new log, or see its evaluation.json, which allows for that."
    )


def _lowest(log: Log, names: list[str], share: float) -> Hashes:
    return np.concatenate([each[each <= share * 2.0**64] for each, _ in episode_prints(log, names)])


def _digest(log: Log, names: list[str], rows: int) -> str:
    """Hash the episodes that start in the first `rows` rows, each with its place."""
    sums = [mixed(each ^ at)[at < rows].sum() for each, at in episode_prints(log, names)]
    return f"{np.sum(sums, dtype=np.uint64):016x}"


def _columns(policy: Policy, rewarded: bool) -> list[str]:
    features = sorted(n for n, k in policy.manifest.features.items() if not KINDS[k].is_nested)
    return [REWARD, *features] if rewarded else features


def _comparable(log: Log, policy: Policy) -> tuple[Learned | None, list[str]]:
    """The fingerprints that can be found again in this log, and the columns that they are of."""
    stored, own, its = learned_by(policy), policy.manifest.columns, log.columns
    other_outcome = (own.reward, own.minimize) != (its.reward, its.minimize) and not journal_of(log)
    if stored and stored.unrewarded and other_outcome:
        return stored.unrewarded, _columns(policy, rewarded=False)
    return stored, _columns(policy, rewarded=True)


def episode_prints(log: Log, names: Sequence[str]) -> Iterator[tuple[Hashes, Hashes]]:
    """Yield each part's episodes: their fingerprints by these columns, and first rows."""
    for part in log.parts:
        columns = [part[name] for name in (STEP, *names)]
        if log.actions.is_labelled:
            columns.append(
                pl.Series([label_of(a) for a in log.actions.by_index(None)])[part[ACTION]]
            )
        hashes = np.zeros(len(part), np.uint64)
        for column in columns:
            hashes = mixed(hashes + _bits(column))
        first = np.flatnonzero(part[EPISODE].is_first_distinct())
        yield np.add.reduceat(hashes, first), part[EPISODE].to_numpy()[first].astype(np.uint64)


def content_digest(log: Log) -> str:
    """Hash every cell that learning or judging reads, however the log is cut into parts."""
    frames = [] if log.items is None else [log.items.with_row_index(ROW)]
    total = sum(
        _sum(c, f[ROW].to_numpy().astype(np.uint64)) for f in chain(frames, log.parts) for c in f
    )
    return f"{(total + zlib.crc32(log.actions.model_dump_json().encode())) % 2**64:016x}"


def _sum(cells: pl.Series, places: Hashes) -> int:
    places = mixed(places + np.uint64(zlib.crc32(cells.name.encode())))
    if cells.dtype == pl.Struct:
        return sum(_sum(field, places) for field in cells.struct.unnest())
    if cells.dtype.is_nested():
        cells = cells.arr.to_list() if cells.dtype == pl.Array else cells
        lengths = cells.list.len().fill_null(0).to_numpy().astype(np.int64)
        order = np.arange(lengths.sum()) - np.repeat(lengths.cumsum() - lengths, lengths)
        flat = cells.explode(empty_as_null=False, keep_nulls=False)
        return _sum(flat, np.repeat(places, lengths) + order.astype(np.uint64))
    if cells.dtype == pl.String:
        return int(mixed(places ^ _bits(cells)).sum())
    exact = cells.cast(pl.Float64).fill_null(math.inf).to_numpy().view(np.uint64)
    return int(mixed(places ^ exact).sum())


def _bits(cells: pl.Series) -> Hashes:
    """Numbers count in single precision, which every format keeps."""
    if cells.dtype == pl.String:
        texts = cells.drop_nulls().unique()
        codes = pl.Series([zlib.crc32(text.encode()) for text in texts], dtype=pl.UInt64)
        return cells.replace_strict(texts, codes, default=0, return_dtype=pl.UInt64).to_numpy()
    numbers = cells.cast(pl.Float32).fill_null(math.inf).to_numpy() + np.float32(0)
    return np.asarray(numbers.view(np.uint32), np.uint64)


def mixed(values: Hashes) -> Hashes:
    """SplitMix64."""
    values = values + np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        values = (values ^ (values >> np.uint64(shift))) * np.uint64(factor)
    return values ^ (values >> np.uint64(31))
