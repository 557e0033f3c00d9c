"""Columns that are kept out of the features, although no flag names them.

One sort is all but a copy of a protected column, as a title is of sex. The other is a field that
few customers fill, since the key of {"ann@example.org": "spouse"} is personal data too.
"""

from collections.abc import Collection, Iterable
from dataclasses import replace

import numpy as np
import polars as pl

from nextbest import memory
from nextbest.arrays import Floats, Indices
from nextbest.data.groups import FEW_NUMBERS, OTHERS, groups_of
from nextbest.data.kinds import KINDS
from nextbest.data.layout import ACTION, EPISODE, GROUP, UNIT
from nextbest.data.log import Log
from nextbest.data.privacy import ADDRESS, FEWEST_CUSTOMERS, fewest_of
from nextbest.data.table import fold
from nextbest.errors import counted

MOST_ROWS = 20_000  # that are compared; it bounds the time
# A near-copy accounts for this share of the variance in belonging to a group, as a flag does that
# agrees on 93% of the rows. For a number such as age, it is the share of the variance in rank.
COPIES_GROUP, COPIES_ORDER = 0.75, 0.9
BINS = 20  # of a number; that loses 1 / 20^2 of the variance of its ranks
FEWEST_FREE = 20  # degrees of freedom within a feature's values; with fewer, chance could do it
FEWEST_ROWS = 100  # in a smaller log, an ordinary field may be filled in only a few


def without_copies(log: Log, kept: Iterable[str]) -> Log:
    """Turn near-copies of protected columns into confounders, which no policy sees.

    The verdict still adjusts for them. The columns in `kept` stay features: those that a user
    named, or that a policy to be judged reads.
    """
    if not (protected := log.grouped("protected")):
        return log
    named = set(map(fold, kept))
    kinds = {name: kind for name, kind in log.features.items() if fold(name) not in named}
    rows = one_row_an_episode(log)
    copies: dict[str, str] = {}
    for name in protected:
        filled = rows.drop_nulls(GROUP + name)
        traits, least = _traits(filled[GROUP + name])
        for column in (n for n, kind in kinds.items() if not KINDS[kind].is_nested):
            codes = value_codes(filled[column], BINS)
            free = len(codes) - codes.max(initial=0)
            if free > FEWEST_FREE and any(explained(codes, each) >= least for each in traits):
                copies.setdefault(column, name)
    if not copies:
        return log
    said = [
        f'"{column}" is all but a copy of the protected column "{name}", so it is left out of the '
        "features too. To use it all the same, name it in --features."
        for column, name in copies.items()
    ]
    # The flags carry this on to later runs, whose logs may lack the protected column.
    listed = log.columns.features and tuple(n for n in log.columns.features if n not in copies)
    flags = {"confounders": (*log.columns.confounders, *copies), "features": listed}
    return replace(
        log,
        columns=log.columns.model_copy(update=flags),
        features={name: kind for name, kind in log.features.items() if name not in copies},
        confounders=log.confounders | {name: kinds[name] for name in copies},
        warnings=(*log.warnings, *said),
    )


def one_row_an_episode(log: Log) -> pl.DataFrame:
    """Sample at most one decision from each episode, so that they are independent."""
    rows = log.sample(min(5 * MOST_ROWS, memory.SMALL_SAMPLE // (len(log.features) + 10)))
    rows = rows.drop_nulls(ACTION).sample(fraction=1, shuffle=True, seed=0)
    return rows.unique(EPISODE, keep="first", maintain_order=True).head(MOST_ROWS)


def memberships(cells: pl.Series, fewest: int) -> list[Floats]:
    """Return a 0/1 indicator for each of a column's groups, the largest group first."""
    groups = groups_of(cells)
    groups.pop(OTHERS, None)
    flags = [
        cells.to_frame().select(member.fill_null(False)).to_series() for member in groups.values()
    ]
    sized = [member for member in flags if fewest <= member.sum() <= len(member) - fewest]
    return sorted(
        (member.to_numpy().astype(float) for member in sized), key=lambda member: -member.sum()
    )


def value_codes(cells: pl.Series, bins: int) -> Indices:
    """A code for each value, or for each of this many bins where numbers have many values."""
    if cells.dtype != pl.String and cells.n_unique() > 2 * bins:
        cells = (cells.rank("min") - 1).cast(int) * bins // len(cells)
    return np.unique(cells.rank("dense").fill_null(0).to_numpy(), return_inverse=True)[1]


def explained(codes: Indices, trait: Floats) -> float:
    """Return the share of a trait's variance that the codes explain: Kelley's epsilon squared."""
    sizes, centred = np.bincount(codes), trait - trait.mean()
    share = (np.bincount(codes, centred) ** 2 / sizes).sum() / (centred @ centred)
    return float(1 - (1 - share) * (len(codes) - 1) / (len(codes) - len(sizes)))


def _traits(cells: pl.Series) -> tuple[list[Floats], float]:
    """Return what a copy of this column would predict, and the share that it must explain."""
    if cells.dtype != pl.String and cells.n_unique() > FEW_NUMBERS:
        return [cells.rank().to_numpy()], COPIES_ORDER
    return memberships(cells, FEWEST_CUSTOMERS), COPIES_GROUP


def without_rare_fields(log: Log, kept: Collection[str]) -> Log:
    """Drop the fields of JSON, structs or requests that few customers fill."""
    headed = (piece for piece in log.table.pieces if not piece.sparse)
    columns = {name for piece in headed for name in piece.frame.collect_schema()}
    declared = set(map(fold, (*columns, *kept)))
    if not (fields := [name for name in log.features if fold(name) not in declared]):
        return log
    rare = {name for name in fields if ADDRESS.search(name)}
    if log.size.rows >= FEWEST_ROWS:
        customer = pl.col(UNIT if log.has_units else EPISODE)
        each = (customer.filter(pl.col(n).is_not_null()).n_unique().alias(n) for n in fields)
        counts = log.parts.select(*each).sum().row(0, named=True)
        fewest = fewest_of(log.units)
        rare |= {name for name in fields if counts[name] < fewest}
    if not rare:
        return log
    note = (
        f"{counted(len(rare), 'field')} of JSON, structs or requests, which few customers fill, "
        "will not be used. To use one, name it in --features."
    )
    return replace(
        log,
        table=replace(log.table, frame=log.table.frame.drop(rare)),
        features={name: kind for name, kind in log.features.items() if name not in rare},
        spellings={name: how for name, how in log.spellings.items() if name not in rare},
        notes=(*log.notes, note),
        warnings=tuple(w for w in log.warnings if not any(f'"{name}"' in w for name in rare)),
    )
