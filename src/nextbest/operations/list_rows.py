"""A list's rows as the journal holds requests, and their past as it holds that."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import polars as pl

from nextbest import memory
from nextbest.arrays import Indices
from nextbest.data import spellings
from nextbest.data.actions.items import holds_records
from nextbest.data.features import noting_blanks
from nextbest.data.history import Past
from nextbest.data.kinds import KINDS
from nextbest.data.layout import ROW
from nextbest.data.table import find_name
from nextbest.journal.format import is_journal, json_cells, opened_to_read, parsed
from nextbest.journal.rows import STORED, last_number, scan
from nextbest.policy.choices import ChoicePolicy
from nextbest.policy.likeness import checked
from nextbest.policy.lists import Rows
from nextbest.policy.policy import Policy, drifting_features
from nextbest.progress import advance

PLACE = "@place"  # of a row in the list
STORED_ROWS = 50_000  # at a time, as Python objects


def check_rows(rows: Rows, drifting: str | Sequence[str]) -> None:
    """Refuse a table that is unlike the policy's log, or that lacks a cost."""
    policy, table = rows.policy, rows.typed[0]
    moving = drifting_features(policy.manifest, drifting)
    batches = checked(rows.batches("Checking"), table.name, policy.manifest, moving)
    for batch in noting_blanks(batches, table, policy.manifest.features):
        for name in policy.column_costs if isinstance(policy, ChoicePolicy) else ():
            message = f'"{name}" is blank, but --costs goes by it. Fill it in.'
            table.forbid(batch, pl.col(name).is_null(), message)


def as_requests(
    each: Sequence[Rows], kept: Sequence[str], episodes: pl.Series, order: Indices
) -> Iterator[pl.DataFrame]:
    """Each row's PLACE, `episode`, `features`, `available` and `candidates`, in this order.

    The features are those of all the policies, of which the live one comes first, and the `kept`
    columns. They are made now and wait on the disk, so that storing them is quick.
    """
    source, frames, names = each[0].source, [], list[str]()
    for rows in each:
        kinds = {n: kind for n, kind in rows.policy.manifest.features.items() if n not in names}
        frames.append(rows.typed[1].select(KINDS[k].native(pl.col(n)) for n, k in kinds.items()))
        names += kinds
    others = [n for n in kept if not find_name(n, names) and source.schema[n] != pl.Binary]
    frames.append(source.frame.select(ROW, *others, *_offers(each[0])))
    frames.append(pl.LazyFrame({"@episode": episodes, "@turn": np.argsort(order)}))
    query = pl.concat([x for x in frames if len(x.collect_schema())], how="horizontal")
    query.with_row_index(PLACE).sink_ipc(path := source.scratch.file(".arrow"))

    cells = {name: pl.col(f"@{name}") for name in ("episode", "available", "candidates")}
    cells["features"] = json_cells(pl.struct(pl.selectors.by_name(*names, *others)))
    size, files = max(int(memory.PART / source.cells_a_row(query)), 1), []
    for start in range(0, len(order), size):
        advance("Preparing the journal's rows", start, len(order))
        turns = pl.col("@turn").is_between(start, start + size, closed="left")
        some = source.collect(pl.scan_ipc(path, glob=False).filter(turns)).sort("@turn")
        for part in some.iter_slices(STORED_ROWS):
            files.append(source.scratch.file(".arrow"))
            part.select(PLACE, **cells).write_ipc(files[-1], compression="lz4")
    return (pl.read_ipc(file.read_bytes()) for file in files)


def _offers(rows: Rows) -> list[pl.Expr]:
    """Each row's open actions, as their labels or else as records."""
    source, column = rows.source, rows.policy.available_in(rows.source)
    listed = records = pl.lit(None, pl.String)
    if column and holds_records(source, column):
        records = json_cells(pl.col(column))
    elif column:
        listed = json_cells(spellings.items(pl.col(column), source.schema[column]))
    return [listed.alias("@available"), records.alias("@candidates")]


def past_in(journal: Path, policy: Policy, ids: pl.Series) -> Past | None:
    """For a policy with history, what the journal holds of each id's episode so far."""
    if not policy.manifest.history:
        return None
    names = ["episode", "action", "reward", "terminal"]
    rows = pl.DataFrame(schema={name: STORED[name] for name in names})
    if is_journal(journal):
        with opened_to_read(journal) as sql:
            last, is_listed = last_number(sql), pl.col("episode").is_in(ids.implode())
        rows = pl.concat(scan(journal, names, 0, last, lambda batch: batch.filter(is_listed)))
    # An id that is used again after an ending starts a new episode.
    ended = pl.col("terminal").fill_null(0).cum_sum(reverse=True).over("episode") > 0
    places = pl.DataFrame({"episode": ids}).with_row_index(PLACE)
    rows = rows.filter(~ended).join(places, "episode", maintain_order="left")
    rows = rows.sort(PLACE, maintain_order=True)
    step = np.bincount(rows[PLACE].to_numpy(), minlength=len(ids))
    return Past.of(parsed(rows["action"]), rows["reward"].to_numpy(), step, policy.manifest.actions)
