from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from nextbest.cli.options import Seed
from nextbest.worlds import WORLDS


def simulate(
    name: Annotated[str, Argument(metavar="WORLD", help=", ".join(WORLDS) + ".")],
    episodes: Annotated[int, Option(min=1, metavar="N", help="How many episodes to write.")],
    out: Annotated[Path, Option(metavar="FILE", help="A .csv, .tsv, .parquet or .jsonl file.")],
    seed: Seed = None,
) -> None:
    """Write a log from a built-in world."""
    from nextbest.cli.terminal import err
    from nextbest.sources.write import check_table, write_table
    from nextbest.tables.columns import flag
    from nextbest.worlds import world

    simulator = world(name)
    check_table(out, lambda columns: columns == simulator.simulate(1, 0).columns)
    rows = simulator.simulate(episodes, seed or 0)
    write_table([rows], out.expanduser())
    flags = (flag(k) + ("" if v is True else f" {v}") for k, v in simulator.COLUMNS.items())
    err.print(f"Wrote {len(rows):,} rows to {out}. Read them with:\n  {' '.join(flags)}")
