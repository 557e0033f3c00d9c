"""The `nextbest` command. Its modules import what they need only when they run."""

import errno
import io
import os
import signal
import sys
from typing import Annotated

import typer

import nextbest
from nextbest.cli import (
    catalogue,
    demo,
    evaluate,
    init,
    inspect,
    online,
    predict,
    rollout,
    running,
    serve,
    simulate,
    train,
)
from nextbest.cli.process import settle_environment
from nextbest.errors import InputError

app = typer.Typer(
    help="Turn a table of past decisions into a better policy, judge it, and serve it.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,  # drawing panels would double the time of --help
)
app.command()(inspect.inspect)
app.command()(train.train)
app.command()(evaluate.evaluate)
app.command()(predict.predict)
app.command()(catalogue.catalogue)
app.command()(init.init)
app.command()(serve.serve)
app.command()(running.promote)
app.command()(running.rollback)
app.command()(running.retrain)
app.command()(running.monitor)
app.command()(running.archive)
app.command()(online.online)
app.command()(rollout.rollout)
app.command()(simulate.simulate)
app.command()(demo.demo)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"nextbest {nextbest.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    pass


def main() -> None:
    settle_environment()
    if isinstance(sys.stdout, io.TextIOWrapper):  # a label may have letters that a terminal lacks
        sys.stdout.reconfigure(errors="backslashreplace")
    # Unwind as Ctrl-C does, so that a checkpoint is saved and scratch files are removed.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        app(prog_name="nextbest")
    except InputError as error:
        _fail(str(error))
    except OSError as error:
        place = f"{error.filename}: " if error.filename else ""
        way_out = "Check the path and its permissions."
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG) or "No space" in str(error):
            scratch = os.environ.get("TMPDIR", "the temporary folder")
            way_out = f"Free some space there or in {scratch}, and run the command again."
        _fail(f"{place}{error.strerror or error}. {way_out}")


def _fail(message: str) -> None:
    print(f"error: {message}", file=sys.stderr)
    sys.exit(2)
