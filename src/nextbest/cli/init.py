from typing import Annotated

from typer import Option

from nextbest.cli.options import Out, Overwrite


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
    from nextbest.runs.first import parse_actions, random_policy, start_run

    start_run(random_policy(parse_actions(actions, bounds)), out.expanduser(), overwrite)
    err.print(f"Saved a random policy in {out}. Start it with:\n  nextbest serve {quote(str(out))}")
