from functools import partial
from itertools import chain
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from nextbest.cli.options import COLUMN_FLAGS, RunPath, Seed
from nextbest.cli.terms import Budget, Limits


def predict(
    run: RunPath,
    table: Annotated[list[str], Argument(metavar="TABLE...", help="The rows to decide on.")],
    keep: Annotated[
        str, Option(metavar="COLUMNS", help="Columns to copy beside the answers.")
    ] = "",
    action_features: Annotated[
        str | None, Option(metavar="FILE", help="The items to choose from, in place of the run's.")
    ] = None,
    explain: Annotated[
        bool, Option("--explain", help="Add each decision's three main reasons.")
    ] = False,
    scores: Annotated[
        bool, Option("--scores", help="Add each action's score, before any limit's price.")
    ] = False,
    allocate: Annotated[
        bool | None,
        Option(
            "--allocate/--no-allocate",
            help="Fill limits exactly over this table, or decide each row alone. By default, a "
            "one-step list is adjusted only where it would pass a limit.",
        ),
    ] = None,
    available: Annotated[
        str | None,
        Option(metavar="COLUMN", help='The open actions, if not as in the log; "" opens all.'),
    ] = None,
    drifting: Annotated[
        str, Option(metavar="COLUMNS", help="Columns that may be unlike those of the log.")
    ] = "",
    budget: Budget = None,
    limit: Limits = None,
    out: Annotated[
        Path | None, Option(metavar="FILE", help="Where to write; CSV is printed by default.")
    ] = None,
    encoding: Annotated[
        str, Option(metavar="NAME", help="Of a text file.", show_default=False)
    ] = "utf-8",
    query: Annotated[str | None, Option(metavar="SQL", help=COLUMN_FLAGS["query"][1])] = None,
    date_format: Annotated[
        str | None, Option(metavar="FORMAT", help=COLUMN_FLAGS["date_format"][1])
    ] = None,
    seed: Seed = None,
) -> None:
    """Choose an action for each row of a table."""
    from nextbest.cli.terminal import working
    from nextbest.policies.predicting import predictions
    from nextbest.runs.loading import load
    from nextbest.sources.registry import open_table
    from nextbest.sources.write import check_table, write_table

    out = out and check_table(out, bool, [table, action_features])
    policy = load(run, seed or 0)
    if action_features:
        policy = policy.with_items(action_features, encoding)
    kept = [name.strip() for name in keep.split(",") if name.strip()]
    with working():
        source = open_table(table, encoding, query=query, date_format=date_format, blank_rows=True)
        answers = predictions(
            policy,
            source,
            kept,
            explain=explain,
            scores=scores,
            allocate=allocate,
            available=available,
            drifting=drifting,
            budget=budget,
            limit=limit,
        )
        first = next(answers)
        out = out and check_table(out, partial(_is_earlier_list, first.columns))
        write_table(chain([first], answers), out)


def _is_earlier_list(now: list[str], there: list[str]) -> bool:
    """By their columns: it ends with the answers, and has no other that the new list lacks."""
    plain = [name for name in there if name != "explanation" and not name.startswith("score.")]
    return plain[-2:] == ["action", "probability"] and set(plain) <= set(now)
