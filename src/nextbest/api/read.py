"""`read_log`: from any source to a Log, with the columns that policies and limits need."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial, reduce
from pathlib import Path
from typing import Any

from nextbest.api import log as public
from nextbest.data.actions.catalogue import PATTERNS
from nextbest.data.columns import Columns
from nextbest.data.features import find_features
from nextbest.data.kinds import Kind, interchangeable
from nextbest.data.log import Log
from nextbest.data.outcomes import unknown_share
from nextbest.data.table import Table
from nextbest.errors import InputError
from nextbest.evaluation.unseen.ripeness import ripe
from nextbest.files import PathLike
from nextbest.journal.log import SINGLE
from nextbest.outputs import MANIFEST
from nextbest.policy.limits import Limit
from nextbest.policy.policy import Policy
from nextbest.progress import advance, note
from nextbest.sources.company import with_company
from nextbest.sources.databases import is_sql_source
from nextbest.sources.journals import origin_of
from nextbest.sources.pieces import is_path
from nextbest.sources.registry import each_of, log_of, open_table
from nextbest.spec import merged, parse_spec, read_toml

ACCESS = {"encoding", "query", "date_format"}  # the flags that a source is opened with
# Those that other tables complete it by.
RECIPE = {"tables", "outcome", "time", "reward", "categorical", "lists", "ignore", "after"}


def read_log(source: Any, *, config: PathLike | None = None, **columns: Any) -> public.Log:
    """Read a table of past decisions, and give each column its role.

    Args:
        source: A Polars or pandas frame; the path of a file, folder, glob, database or journal; a
            `postgresql://` or `s3://` URL; or a list of these.
        config: A TOML file, whose `[columns]` give the roles that the keywords do not.
        **columns: The column flags, such as `action`, `reward`, `episode` and `propensity`, with
            `_` for `-`.

    Returns:
        A `Log`, which `train` and `evaluate` take in place of a source.

    Example:
        >>> nextbest.read_log(offers, action="offer", reward="paid")
        <Log of the frame: 400 episodes>
    """
    return read_source(source, columns, config=config)


def read_source(
    source: Any,
    columns: Mapping[str, Any],
    limits: Sequence[Limit] = (),
    config: PathLike | None = None,
) -> public.Log:
    """`read_log`, with the outcomes that these limits name among the log's metrics."""
    flags, items = _without_item_frame(columns)
    given = parse_spec(merged(read_toml(config), {"columns": flags})).columns
    advance("Reading")
    table = _opened(source, given)
    return _read(table, _with_outcomes_named(table, given, limits), {}, {}, items)


def read_for(
    runs: Sequence[Policy], source: Any, columns: Mapping[str, Any], limits: Sequence[Limit] = ()
) -> Log:
    """Read a source with the first run's column flags, and the features of all the runs.

    A keyword in `columns` overrides a flag, and an empty one takes it away.
    """
    advance("Reading")
    flags, items = _without_item_frame(columns)
    stored = runs[0].manifest.columns.given() if runs else {}
    if not any(map(is_sql_source, each_of(source))):
        stored.pop("query", None)
    access = {k: v for k, v in (stored | flags).items() if k in ACCESS | RECIPE and v != ""}
    table = _opened(source, Columns.parse(access, "columns"))
    run_items = runs[0].item_table if runs and "action_features" not in columns else None
    if (origin := origin_of(table)) and origin.beside is None:  # a journal knows its own columns
        stored, run_items = {}, run_items if origin.journal.actions.items() is None else None
    elif runs and run_items is None:
        # Only the run's own features are read, so what it left out need not be there.
        stored |= dict.fromkeys(PATTERNS, ())
    # These describe the log that the run learned from, and another log need not have them.
    stored = {k: v for k, v in stored.items() if k not in SINGLE or table.find(v)}
    for role in ("metrics", "protected", "segments", "after"):
        stored[role] = [name for name in stored.get(role, ()) if table.matches((name,))]
    if runs and runs[0].manifest.columns.minimize:
        stored["minimize"] = True
    given = Columns.parse({k: v for k, v in (stored | flags).items() if v != ""}, "columns")
    if run_items is not None:
        items = Table.of_frame("the run's items", run_items)
    return _read(table, _with_outcomes_named(table, given, limits), *needs(runs), items)


def _opened(source: Any, given: Columns) -> Table:
    completed = partial(with_company, columns=given)
    return open_table(source, **given.model_dump(include=ACCESS), completed=completed)


def _with_outcomes_named(table: Table, given: Columns, limits: Sequence[Limit]) -> Columns:
    """Add the columns that limits name to --metrics, so that one reading serves them too."""
    named = []
    for limit in limits:
        for name in limit.columns:
            # A field of a struct, or of JSON text, is a column only once the table is flattened.
            home = table if table.find(name) else find_features(table, {})
            named.append(home.need(name, f'The limit "{limit.title}"'))
    if not named:
        return given
    metrics = given.metrics
    if not metrics and (origin := origin_of(table)):  # a journal's are all read by default
        metrics = tuple(origin.journal.metrics.names.values())
    return given.model_copy(update={"metrics": (*metrics, *named)})


def with_features(log: Log, kinds: Mapping[str, Kind], spellings: Mapping[str, str]) -> Log:
    """Read a log again, if need be, so that it has these features as a policy reads them."""
    if kinds.items() <= (log.features | log.confounders).items():
        return log
    return _read(log.table, log.columns, kinds, spellings, log.item_table)


def with_outcomes(log: Log, limits: Sequence[Limit], own: Sequence[Limit] = ()) -> Log:
    """Read a log again if it lacks, among its metrics, an outcome that a limit names.

    That can happen to a `Log` that was read before the limits were known. Without `limits`, those
    of a run's `own` count, where the log has their columns.
    """
    table = log.table
    named = [table.need(n, f'The limit "{each.title}"') for each in limits for n in each.columns]
    if not limits:
        named = [found for each in own for name in each.columns if (found := table.find(name))]
    if set(named) <= set(log.columns.metrics):
        return log
    columns = log.columns.model_copy(update={"metrics": (*log.columns.metrics, *named)})
    kinds = {name: kind for name, kind in log.features.items() if name not in named}
    return _read(table, columns, kinds, log.spellings, log.item_table)


def needs(runs: Sequence[Policy]) -> tuple[dict[str, Kind], dict[str, str]]:
    """Return the kinds of the features that these runs read, and how their logs spelled them."""
    kinds: dict[str, Kind] = {}
    spellings: dict[str, str] = {}
    for run in runs:
        for name, kind in run.manifest.features.items():
            if not interchangeable(kinds.setdefault(name, kind), kind):
                raise InputError(
                    f'One run reads "{name}" as a {kinds[name]} and the other as a {kind}, so '
                    "they cannot be compared. Train both with the same --categorical and --lists."
                )
        spellings = run.manifest.spellings | spellings
    return kinds, spellings


def refuse_columns(function: str, columns: Mapping[str, Any]) -> None:
    """Refuse column keywords beside a Log, whose columns have their roles already."""
    if columns:
        raise InputError(
            f'{function} takes no "{next(iter(columns))}" beside a Log. If it names a column, '
            "give it to read_log."
        )


def noted(log: Log) -> Log:
    """Show a log's notes to the user, and return the log."""
    for each in log.notes:
        note(f"note: {log.worded(each)}")
    return log


def _without_item_frame(columns: Mapping[str, Any]) -> tuple[dict[str, Any], Table | None]:
    """Settings hold only paths, but `action_features` may be a frame."""
    flags = {name: value for name, value in columns.items() if value is not None}
    if is_path(flags.get("action_features", "")):
        return flags, None
    return flags, replace(open_table(flags.pop("action_features")), name="the item table")


def _read(
    table: Table,
    given: Columns,
    kinds: Mapping[str, Kind],
    spellings: Mapping[str, str],
    items: Table | None,
) -> public.Log:
    if items is None and given.action_features:
        items = open_table(given.action_features, given.encoding, date_format=given.date_format)
    return public.Log.of(_with_unseen(log_of(table, given, kinds, spellings, items)))


def _with_unseen(log: Log) -> Log:
    """Leave out what is too young, and let the outcomes that were seen stand in for the rest."""
    log = ripe(log)
    unknown = [name for name in log.columns.metrics if unknown_share(log, name)]
    if log.lost is None and not unknown:
        return log
    from nextbest.evaluation.unseen import weighting  # reading a complete log needs no LightGBM

    log = log if log.lost is None else weighting.weighted(log)
    return replace(reduce(weighting.with_metric_filled, unknown, log), lost=None, gapped=())


def paths_read(log: Any, *runs: Any) -> list[Any]:
    """Return the paths that a command reads, so that no output lands on them.

    `log` is a Log or a source, and each of `runs` is a policy, its folder, or anything else.
    """
    folders: list[Any] = [run.folder if isinstance(run, Policy) else run for run in runs]
    found = [Path(folder) / MANIFEST for folder in folders if is_path(folder)]
    if not isinstance(log, Log):
        return [*found, log]
    tables = [table for table in (log.table, log.item_table) if table]
    pieces = [piece.name for table in tables for piece in table.pieces]
    return [*found, *pieces, *(table.name for table in tables)]
