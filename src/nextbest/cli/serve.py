from pathlib import Path
from typing import Annotated

from typer import Option

from nextbest.cli.options import RunPath


def serve(
    run: RunPath,
    host: Annotated[
        str, Option(metavar="ADDRESS", help="Any but loopback needs a token in NEXTBEST_TOKEN.")
    ] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="0 takes a free one.")] = 8000,
    journal: Annotated[
        Path | None, Option(metavar="FILE", help="RUN/journal.sqlite by default.")
    ] = None,
    explore: Annotated[
        float, Option(metavar="EPSILON", help="The share of decisions to make at random.")
    ] = 0.0,
    seed: Annotated[int | None, Option(min=0, help="Makes the random choices repeatable.")] = None,
    control: Annotated[
        str | None,
        Option(
            metavar="RUN", help='Hold episodes out for this run, or for your own rule: "caller".'
        ),
    ] = None,
    share: Annotated[
        float | None, Option(help="The share of episodes that the control gets. 0.1 by default.")
    ] = None,
    trial: Annotated[
        float | None,
        Option(
            metavar="SHARE",
            help="The share of episodes for a candidate that retrain has put on trial. Twice "
            "--explore by default, and at most 0.5.",
        ),
    ] = None,
    workers: Annotated[
        int,
        Option(min=1, max=64, metavar="N", help="Processes that share the port and the journal."),
    ] = 1,
    cap: Annotated[
        list[str] | None,
        Option(
            metavar="ACTIONS=N/PERIOD",
            help="call=500/1d closes an action once it is full for the period. May be repeated.",
        ),
    ] = None,
) -> None:
    """Answer decisions over HTTP and journal them. A new policy in RUN is taken up at once."""
    from nextbest.serving import server

    server.speak()
    caps = tuple(cap or ())
    options = run, host, port, journal, explore, seed, control, share, workers, caps, trial
    server.serve(server.ServeOptions(*options))
