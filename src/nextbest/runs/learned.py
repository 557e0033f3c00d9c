"""Fingerprints of the episodes that a run learned from, to notice when it is judged on them.

They follow content alone, so a log may be converted, shuffled or joined to another. The hash is
spelled out here, because a library's own may change between its versions.
"""

import math
import os
import zlib
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import polars as pl
from numpy.typing import NDArray
from pydantic import BaseModel, ValidationError

from nextbest.actions.choices import Choices
from nextbest.files import write_whole
from nextbest.journal.table import Journal
from nextbest.logs.log import Log
from nextbest.policies.policy import Policy
from nextbest.tables.layout import ACTION, EPISODE, REWARD, STEP
from nextbest.tables.spellings import label_of

LEARNED_FILE = "learned.json"
MOST_KEPT = 10_000  # fingerprints; beyond that, the lowest stand for all

Hashes = NDArray[np.uint64]


class Learned(BaseModel):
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


def remember(whole: Log, learned: Log, policy: Policy, folder: Path) -> None:
    share = min(1.0, MOST_KEPT / learned.size.episodes)
    prints, counts = np.unique(_lowest(learned, policy, share), return_counts=True)
    singles, rows = prints[counts == 1], whole.table.rows
    stored = Learned(
        model_sha256=policy.manifest.model_sha256,
        episodes=learned.size.episodes,
        share=share,
        # By Good and Turing's estimate, from how many came twice.
        twins=2 * (counts == 2).sum() / max(len(singles), 1) / learned.size.episodes,
        prints=[f"{each:016x}" for each in singles],
        rows=rows,
        digest=_digest(whole, policy, rows),
        source=str(Path(name).resolve()) if os.path.exists(name := whole.table.name) else None,  # noqa: PTH110 (any text)
        journal_until=_journal_until(whole),
    )
    write_whole(folder / LEARNED_FILE, stored.model_dump_json() + "\n")


def journal_of(log: Log) -> Journal | None:
    journal: Journal | None = getattr(log.table.origin, "journal", None)
    return journal


def _journal_until(log: Log) -> float:
    if (journal := journal_of(log)) is None:
        return 0
    return float(journal.table.collect(journal.table.frame.select(journal.seconds.max())).item())


def read_learned(folder: Path) -> Learned | None:
    try:
        stored = Learned.model_validate_json((folder / LEARNED_FILE).read_bytes())
    except (OSError, ValidationError):  # the file is optional
        return None
    return stored if stored.format_version == 1 else None


def learned_by(policy: Policy) -> Learned | None:
    stored = read_learned(policy.folder) if policy.folder else None
    return stored if stored and stored.model_sha256 == policy.manifest.model_sha256 else None


def is_own_log(log: Log, policy: Policy) -> bool:
    """Whether the log is the one that it learned from, or that with rows added below."""
    if (stored := learned_by(policy)) is None or log.table.rows < stored.rows:
        return False
    return _digest(log, policy, stored.rows) == stored.digest


def unlearned(log: Log, policy: Policy) -> pl.Expr:
    """Whether an episode is surely none that the policy learned from."""
    if (stored := learned_by(policy)) is None or not overlap_warning(log, policy):
        return pl.lit(True)
    found = pl.col(EPISODE) >= (stored.rows if is_own_log(log, policy) else math.inf)
    if stored.twins:  # then a learned episode may have no fingerprint
        return found
    known = np.array([int(each, 16) for each in stored.prints], np.uint64)
    others = [
        at[(each <= stored.share * 2.0**64) & ~np.isin(each, known)]
        for each, at in _prints(log, policy)
    ]
    return found | pl.col(EPISODE).is_in(
        pl.Series(np.concatenate(others), dtype=pl.Int64).implode()
    )


def overlap_warning(log: Log, policy: Policy) -> str | None:
    if policy.folder is None or (stored := learned_by(policy)) is None:
        return None
    if is_own_log(log, policy):
        shared = float(stored.episodes)
    else:
        own = {f"{each:016x}" for each in np.unique(_lowest(log, policy, stored.share))}
        found = len(own.intersection(stored.prints))
        by_chance = len(stored.prints) * -math.expm1(-stored.twins * log.size.episodes)
        if found <= 1.3 * by_chance + 4 * math.sqrt(by_chance) + min(3, len(stored.prints) / 2):
            return None
        shared = stored.episodes * (found - by_chance) / (len(stored.prints) - by_chance)
    return (
        f'The run "{policy.folder.resolve().name}" learned from about '
        f"{min(shared / log.size.episodes, 1):.0%} of these episodes, which flatters it. Judge it "
        "on a new log, or see its evaluation.json, which allows for that."
    )


def _lowest(log: Log, policy: Policy, share: float) -> Hashes:
    return np.concatenate([each[each <= share * 2.0**64] for each, _ in _prints(log, policy)])


def _digest(log: Log, policy: Policy, rows: int) -> str:
    """Of the episodes that start in the first `rows` rows, each with its place."""
    sums = [_mixed(each ^ at)[at < rows].sum() for each, at in _prints(log, policy)]
    return f"{np.sum(sums, dtype=np.uint64):016x}"


def _prints(log: Log, policy: Policy) -> Iterator[tuple[Hashes, Hashes]]:
    """For each part, its episodes' fingerprints and their first rows."""
    features = sorted(n for n, k in policy.manifest.features.items() if k not in ("list", "map"))
    for part in log.parts:
        columns = [part[name] for name in (STEP, REWARD, *features)]
        if isinstance(log.actions, Choices):
            columns.append(pl.Series([label_of(a) for a in log.actions.labels])[part[ACTION]])
        mixed = np.zeros(len(part), np.uint64)
        for column in columns:
            mixed = _mixed(mixed + _bits(column))
        first = np.flatnonzero(part[EPISODE].is_first_distinct())
        yield np.add.reduceat(mixed, first), part[EPISODE].to_numpy()[first].astype(np.uint64)


def _bits(cells: pl.Series) -> Hashes:
    """Numbers count in single precision, which every format keeps."""
    if cells.dtype == pl.String:
        texts = cells.drop_nulls().unique()
        codes = pl.Series([zlib.crc32(text.encode()) for text in texts], dtype=pl.UInt64)
        return cells.replace_strict(texts, codes, default=0, return_dtype=pl.UInt64).to_numpy()
    numbers = cells.cast(pl.Float32).fill_null(math.inf).to_numpy() + np.float32(0)
    return np.asarray(numbers.view(np.uint32), np.uint64)


def _mixed(values: Hashes) -> Hashes:
    """SplitMix64."""
    values = values + np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        values = (values ^ (values >> np.uint64(shift))) * np.uint64(factor)
    return values ^ (values >> np.uint64(31))
