"""The flags for costs and limits."""

from typing import Annotated

from typer import Option

Costs = Annotated[
    str | None, Option(metavar="ACTION=COST,...", help="Taken off the reward; others are free.")
]
Budget = Annotated[
    str | None, Option(metavar="COST", help="The most that an episode may cost, on average.")
]
Limits = Annotated[
    list[str] | None,
    Option(
        metavar="ACTIONS=TIMES",
        help="'email|call=0.3' takes these at most 0.3 times an episode. May be repeated.",
    ),
]
