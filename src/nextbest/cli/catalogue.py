from typing import Annotated

from typer import Argument, Option

from nextbest.cli.options import RunPath


def catalogue(
    run: RunPath,
    items: Annotated[str, Argument(metavar="FILE", help="The items to choose from, from now on.")],
    encoding: Annotated[
        str, Option(metavar="NAME", help="Of a text file.", show_default=False)
    ] = "utf-8",
) -> None:
    """Replace a run's table of items, without retraining."""
    from nextbest.cli.terminal import err
    from nextbest.runs.live_folder import LiveFolder
    from nextbest.runs.loading import load

    policy, folder = load(run).with_items(items, encoding), LiveFolder(run.expanduser())
    with folder.changing():  # which keeps the policy before, with its verdict, for a rollback
        policy.save(folder.path)
    err.print(f"{run} now chooses from the items in {items}.")
