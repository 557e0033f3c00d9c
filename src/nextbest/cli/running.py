"""The commands that put a policy to use, and keep it up to date in service."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from nextbest.cli import options
from nextbest.cli.options import Budget, Journal, Limits, Live, Out, Overwrite, RunPath, Seed

if TYPE_CHECKING:
    from nextbest.operations.gate import Promotion


def predict(
    run: RunPath,
    table: options.Rows,
    keep: options.Keep = "",
    action_features: Annotated[
        str | None, Option(metavar="FILE", help="The items to choose from, in place of the run's.")
    ] = None,
    explain: options.Explain = False,
    scores: Annotated[
        bool, Option("--scores", help="Add each action's score, before any limit's price.")
    ] = False,
    effects: Annotated[
        bool, Option("--effects", help="Add what each action changes, with its interval.")
    ] = False,
    over: Annotated[
        str | None, Option(metavar="ACTION", help="What effects are over; else the commonest.")
    ] = None,
    amounts: Annotated[
        str | None, Option(metavar="7,9,11", help="Add the expected reward at these amounts.")
    ] = None,
    allocate: Annotated[
        bool | None,
        Option(
            "--allocate/--no-allocate",
            help="Fill limits exactly over this table, or decide each row alone. By default, a "
            "one-step list is adjusted only where it would pass a limit.",
        ),
    ] = None,
    available: options.Available = None,
    drifting: options.Drifting = "",
    budget: Budget = None,
    limit: Limits = None,
    out: Annotated[
        Path | None, Option(metavar="FILE", help="Where to write; CSV is printed by default.")
    ] = None,
    encoding: options.Encoding = "utf-8",
    query: options.Query = None,
    date_format: options.DateFormat = None,
    at: options.At = None,
    config: options.Tables = None,
    seed: Seed = None,
) -> None:
    """Choose an action for each row of a table."""
    from nextbest.cli.terminal import err, working
    from nextbest.policy.loading import load
    from nextbest.policy.policy import completed, predictions
    from nextbest.sources.registry import open_table
    from nextbest.sources.write import check_table, is_earlier_list, write_table

    out = out and check_table(out, bool, [table, action_features])
    policy = load(run, seed or 0)
    if action_features:
        policy = policy.with_items(action_features, encoding)
    kept = [name.strip() for name in keep.split(",") if name.strip()]
    with working():
        source = open_table(table, encoding, query=query, date_format=date_format, blank_rows=True)
        answers = predictions(
            policy,
            completed(policy, source, at, options.tables_in(config)),
            kept,
            explain=explain,
            scores=scores,
            effects=effects,
            over=over,
            amounts=amounts,
            allocate=allocate,
            available=available,
            drifting=drifting,
            budget=budget,
            limit=limit,
        )
        first = next(answers)
        out = out and check_table(out, partial(is_earlier_list, first.columns))
        write_table(chain([first], answers), out)
    if out:
        err.print(f"Wrote the list to {out}.")


def catalogue(
    run: RunPath,
    items: Annotated[str, Argument(metavar="FILE", help="The items to choose from, from now on.")],
    encoding: options.Encoding = "utf-8",
) -> None:
    """Replace a run's table of items, without retraining."""
    from nextbest.cli.terminal import err
    from nextbest.operations.live_folder import LiveFolder
    from nextbest.policy.loading import load

    policy, folder = load(run).with_items(items, encoding), LiveFolder(run.expanduser())
    with folder.changing():  # which keeps the policy before, with its verdict, for a rollback
        policy.save(folder.path)
    err.print(f"{run} now chooses from the items in {items}.")


def init(
    actions: Annotated[str, Option(metavar="A,B", help="What there is to choose from.")],
    out: Out,
    bounds: Annotated[
        str | None, Option(metavar="LOW,HIGH", help="Makes --actions the names of amounts.")
    ] = None,
    overwrite: Overwrite = False,
) -> None:
    """Make a first policy, which picks at random. Serve it to collect a log."""
    from shlex import quote

    from nextbest.cli.terminal import err
    from nextbest.policy.export import parse_actions, random_policy, start_run

    start_run(random_policy(parse_actions(actions, bounds)), out.expanduser(), overwrite)
    err.print(f"Saved a random policy in {out}. Start it with:\n  nextbest serve {quote(str(out))}")


def serve(
    run: Annotated[Path, Argument(metavar="LIVE", help="A live folder, or any run folder.")],
    host: Annotated[
        str, Option(metavar="ADDRESS", help="Any but loopback needs a token in NEXTBEST_TOKEN.")
    ] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, metavar="N", help="0 takes a free port.")] = 8000,
    journal: Journal = None,
    explore: options.Explore = 0.0,
    seed: options.Draws = None,
    evenly: options.Evenly = False,
    control: Annotated[
        str | None,
        Option(
            metavar="RUN", help='Hold episodes out for this run, or for your own rule: "caller".'
        ),
    ] = None,
    share: options.Share = None,
    trial: options.Trial = None,
    workers: Annotated[
        int,
        Option(min=1, max=64, metavar="N", help="Processes that share the port and the journal."),
    ] = 1,
    cap: options.Caps = None,
) -> None:
    """Answer decisions over HTTP, and record them in the journal.

    A new policy in the folder is taken up at once.
    """
    from nextbest.serving import server

    server.configure_logging()
    caps = tuple(cap or ())
    given = run, host, port, journal, explore, seed, control, share, workers, caps, trial
    server.serve(server.ServeOptions(*given, evenly))


def promote(
    run: options.RunPath,
    live: Live,
    log: Annotated[
        list[str] | None, Argument(metavar="[LOG]...", help="Episodes to judge it on.")
    ] = None,
    force: Annotated[bool, Option("--force", help="Promote it whatever the verdict.")] = False,
    journal: Journal = None,
    json: options.Json = False,
) -> None:
    """Put a run in service, if it beats the live policy and its limits hold."""
    from nextbest.cli import terminal
    from nextbest.operations.promote import promote

    with terminal.working():
        result = promote(run, live, log or None, force=force, journal=journal)
    _show(result, live, json)


def rollback(live: Live, json: options.Json = False) -> None:
    """Go back to the policy that was served before."""
    from nextbest.cli import terminal
    from nextbest.operations.promote import rollback

    result = rollback(live)
    terminal.print_result(result.reason, result.to_dict(), json)


@options.with_columns
def retrain(
    live: Live,
    log: Annotated[
        list[str] | None, Argument(metavar="[LOG]...", help="Other logs to learn from too.")
    ] = None,
    journal: Journal = None,
    learner: Annotated[
        str | None, Option(metavar="NAME", help="A learner in place of the live policy's.")
    ] = None,
    config: options.ConfigFile = None,
    keep_old: Annotated[
        bool, Option("--keep-old", help="Also learn from before a change in the rewards.")
    ] = False,
    json: options.Json = False,
    *,
    columns: dict[str, Any],
) -> None:
    """Train again with the live policy's settings and journal, and promote what is better."""
    given = options.keywords(locals())
    from nextbest.cli import terminal
    from nextbest.operations.retrain import retrain

    with terminal.working():
        result = retrain(**given)
    _show(result, live, json)


def monitor(
    live: Live,
    report: Annotated[Path | None, Option(metavar="FILE", help="An HTML page to write.")] = None,
    journal: Journal = None,
    ignore: Annotated[
        str | None, Option(metavar="COLUMNS", help="Columns that are expected to drift.")
    ] = None,
    default_reward: Annotated[float | None, options.column_flag("default_reward")] = None,
    reward_wait: Annotated[str | None, options.column_flag("reward_wait")] = None,
    json: options.Json = False,
) -> None:
    """Check the live policy for drift, lost reward and broken limits, and compare its arms."""
    given = options.keywords(locals())
    from nextbest.cli import terminal
    from nextbest.operations.monitor import monitor
    from nextbest.operations.monitoring.result import findings

    with terminal.working():
        found = monitor(**given)
    worded = _worded(live)
    if json:
        terminal.print_json(found.to_dict())
    else:
        alerts = [f"Alert ({each.kind}): {each.message}" for each in found.alerts] or ["No alerts."]
        terminal.out.print(worded("\n".join([*alerts, *findings(found)])))
    terminal.warn(map(worded, found.notes), "note")
    if report:
        terminal.err.print(f"Wrote the report to {report}.")


def archive(
    live: Annotated[Path, Argument(metavar="LIVE", help="A live folder, or a journal.")],
    older_than: Annotated[
        str, Option(metavar="TIME", help="Such as 180d. These decisions take no more rewards.")
    ],
    json: options.Json = False,
) -> None:
    """Move old decisions from the journal to Parquet. It still reads as one log."""
    from nextbest.cli import terminal
    from nextbest.errors import counted
    from nextbest.operations.archive import archive

    with terminal.working():
        moved = archive(live, older_than)
    terminal.print_result(f"Archived {counted(moved, 'decision')}.", {"archived": moved}, json)


def _worded(live: Path) -> Callable[[str], str]:
    """Where each of a policy's rows is a decision by itself, its user is told of rows."""
    from nextbest.errors import InputError, in_rows
    from nextbest.policy.loading import load

    with suppress(InputError):  # a refused first promotion makes no folder
        return in_rows if load(live).takes_one_step else str
    return str


def _show(result: "Promotion", live: Path, json: bool) -> None:
    from nextbest.cli import terminal

    if json:
        terminal.print_json(result.to_dict())
    elif result.promoted:
        terminal.out.print(f"Promoted policy {result.policy}. {_worded(live)(result.reason)}")
    else:
        terminal.out.print(f"Not promoted. {_worded(live)(result.reason)}")
