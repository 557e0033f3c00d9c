"""The `nextbest` command. Its modules import what they need only when they run."""

import atexit
import errno
import gc
import io
import os
import signal
import sys
from pathlib import Path
from typing import Annotated

import typer

import nextbest
from nextbest.cli import campaigns, learning, running, simulation
from nextbest.cli.help import FIRST, Command, Commands
from nextbest.errors import InputError
from nextbest.parallel import cores
from nextbest.plugins import spared

# OpenMP's (LightGBM), Polars' and XLA's. Not all of them see a container's quota.
POOL_SIZES = ("OMP_NUM_THREADS", "POLARS_MAX_THREADS", "NPROC")

app = typer.Typer(
    cls=Commands,
    help="Turn a table of past decisions into a better policy, judge it, and serve it.",
    epilog="Start with train. nextbest COMMAND --help lists a command's flags.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,  # drawing panels would double the time of --help
)
_DEFINED = vars(campaigns) | vars(learning) | vars(running) | vars(simulation)
for _name in FIRST:
    app.command(cls=Command)(_DEFINED[_name])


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
    spared.update(("sklearn", "pandas"))
    # Imports make many objects that last, and looking through them for garbage is wasted.
    gc.set_threshold(50_000)
    atexit.register(gc.freeze)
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


def settle_environment() -> None:
    """Set the libraries' variables before they are imported. The user's own settings win."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))  # noqa: PTH111
    settings = dict.fromkeys(POOL_SIZES, str(cores())) | {
        # A thread that spins while it waits takes the core from the thread that it waits for.
        "OMP_WAIT_POLICY": "passive",
        "OPENBLAS_NUM_THREADS": "1",  # nextbest shares the cores among its models instead
        # Logs of about one size share a compiled loop, which takes seconds to make.
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0.1",
    }
    if os.access(cache if cache.exists() else cache.parent, os.W_OK):
        settings["JAX_COMPILATION_CACHE_DIR"] = str(cache / "nextbest" / "jax")
    for name, value in settings.items():
        os.environ.setdefault(name, value)


def _fail(message: str) -> None:
    print(f"error: {message}", file=sys.stderr)
    sys.exit(2)
