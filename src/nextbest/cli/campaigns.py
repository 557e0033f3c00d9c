"""The commands of a team that runs no service: plan, decide and reward."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from nextbest.cli import options
from nextbest.cli.options import column

Id = Annotated[str, column("Whose row it is, such as a customer's id.")]


@options.with_columns
def plan(
    log: options.LogPath,
    detect: Annotated[
        float, Option(metavar="LIFT", help="The least difference between two actions to find.")
    ],
    actions: Annotated[
        str | None, Option(metavar="A,B", help="The actions to compare; the log's by default.")
    ] = None,
    out: Annotated[
        Path | None, Option(metavar="RUN", help="Where to write the policy that runs it.")
    ] = None,
    explore: Annotated[
        float, Option(metavar="SHARE", help="The random share; the old rule decides the rest.")
    ] = 1.0,
    costs: options.Costs = None,
    budget: options.Budget = None,
    limit: options.Limits = None,
    config: options.ConfigFile = None,
    overwrite: options.Overwrite = False,
    json: options.Json = False,
    *,
    columns: dict[str, Any],
) -> None:
    """Size a first experiment from past decisions, even those of a fixed rule."""
    given = options.keywords(locals())
    from nextbest.api.plan import plan
    from nextbest.cli import terminal

    with terminal.working():
        planned = plan(**given)
    terminal.print_result(str(planned), planned.to_dict(), json)
    terminal.warn(planned.warnings, "note")
    if out:
        terminal.err.print(f"Saved its policy in {out}. Run it with nextbest decide or serve.")


def decide(
    live: options.Live,
    rows: options.Rows,
    id: Id,
    campaign: Annotated[
        str, Option(metavar="NAME", help="The list's name. The same name gives the same list.")
    ],
    out: Annotated[
        str | None, Option(metavar="FILE", help="A file or a database; CSV is printed by default.")
    ] = None,
    table: Annotated[str | None, Option(metavar="NAME", help="The table in that database.")] = None,
    at: options.At = None,
    budget: options.Budget = None,
    limit: options.Limits = None,
    explore: options.Explore = 0.0,
    evenly: options.Evenly = False,
    control: Annotated[
        str | None, Option(metavar="RUN", help="Hold a share of the ids out for this run.")
    ] = None,
    control_column: Annotated[
        str | None, column("Hold a share of the ids out for your own rule, whose action is here.")
    ] = None,
    share: options.Share = None,
    trial: options.Trial = None,
    cap: options.Caps = None,
    explain: options.Explain = False,
    keep: options.Keep = "",
    available: options.Available = None,
    drifting: options.Drifting = "",
    config: options.Tables = None,
    journal: options.Journal = None,
    seed: options.Draws = None,
    encoding: options.Encoding = "utf-8",
    query: options.Query = None,
    date_format: options.DateFormat = None,
    json: Annotated[bool, Option("--json", help="Print a summary, in place of the list.")] = False,
) -> None:
    """Make a campaign's list, and record its decisions in the journal."""
    given: dict[str, Any] = dict(locals())
    from nextbest.cli import terminal
    from nextbest.operations.decide import Order
    from nextbest.sources.write import write_table

    reading = {name: given.pop(name) for name in ("encoding", "query", "date_format")}
    del given["json"], given["config"]
    given |= {"limit": limit or None, "tables": options.tables_in(config)}
    order = Order(**given, reading=reading)
    with terminal.working():
        listed, summary = order.listed()
    if json:
        terminal.print_json(summary.to_dict())
    elif out is None:
        write_table(listed.iter_slices())


def reward(
    live: options.Live,
    rows: Annotated[list[str], Argument(metavar="TABLE...", help="The outcomes, such as orders.")],
    id: Id,
    reward: Annotated[str, column("What each row earned.")],
    campaign: Annotated[
        str | None, Option(metavar="NAME", help="Sum each id's rows as its reward in this one.")
    ] = None,
    time: Annotated[str | None, column("Or credit rows to the latest decision before.")] = None,
    within: Annotated[
        str | None, Option(metavar="TIME", help="How long a decision takes credit, such as 14d.")
    ] = None,
    until: Annotated[
        str | None,
        Option(metavar="TIME", help="By when the table is complete; else its last time."),
    ] = None,
    zone: Annotated[
        str | None, Option(metavar="NAME", help="The zone of times with none; else this machine's.")
    ] = None,
    metrics: Annotated[str, Option(metavar="COLUMNS", help="Other outcomes to sum.")] = "",
    terminal: Annotated[str | None, column("True where an episode has ended.")] = None,
    clicked: Annotated[str | None, column("For slates: the item taken.")] = None,
    journal: options.Journal = None,
    encoding: options.Encoding = "utf-8",
    query: options.Query = None,
    date_format: options.DateFormat = None,
    json: options.Json = False,
) -> None:
    """Give the decisions of campaigns their rewards, from a table of outcomes.

    Pass either --campaign, or --time and --within.
    """
    given = options.keywords(locals())
    from nextbest.cli.terminal import print_result, working
    from nextbest.operations import reward as rewarding

    with working():
        done = rewarding.reward(**given)
    print_result(str(done), done.to_dict(), json)
