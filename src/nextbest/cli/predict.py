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
        bool, Option("--allocate", help="Keep limits on counts and costs exactly over this table.")
    ] = False,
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
    from nextbest.errors import InputError
    from nextbest.runs.loading import load
    from nextbest.sources.registry import open_table
    from nextbest.sources.write import check_writable, write_table

    if out:
        check_writable(out)
        if out.resolve() in (Path(name).resolve() for name in (*table, action_features) if name):
            raise InputError(f"--out {out} is the table itself. Name another file.")
    policy = load(run, seed)
    if action_features:
        policy = policy.with_items(action_features, encoding)
    kept = [name.strip() for name in keep.split(",") if name.strip()]
    with working():
        source = open_table(table, encoding, query=query, date_format=date_format, blank_rows=True)
        policy = policy.with_limits(source, budget=budget, limit=limit)
        asked = {"explain": explain, "scores": scores, "allocate": allocate}
        write_table(policy.predictions(source, kept, **asked), out)
