"""`serve`: check everything that can be wrong, and then listen."""

import errno
import gc
import os
import signal
import socket
from dataclasses import dataclass
from pathlib import Path

import uvicorn

from nextbest.errors import InputError
from nextbest.journal.format import CALLER, FILE_NAME
from nextbest.progress import note
from nextbest.serving.access import token_for
from nextbest.serving.app import Service, make_app
from nextbest.serving.decider import Decider
from nextbest.serving.experiment import USUAL_SHARE, Experiment
from nextbest.serving.metrics import Metrics
from nextbest.serving.run import ServedRun
from nextbest.serving.writer import Writer

GRACE_SECONDS = 5  # for requests in flight, once the service is told to stop
IDLE_SECONDS = 75  # longer than proxies and clients keep an idle connection


@dataclass(frozen=True)
class ServeOptions:
    """The flags of `nextbest serve`."""

    folder: Path
    host: str
    port: int
    journal: Path | None
    explore: float
    seed: int | None
    control: str | None
    share: float | None


def serve(options: ServeOptions) -> None:
    folder, host, port, journal = options.folder, options.host, options.port, options.journal
    token = token_for(host)
    run = ServedRun(folder, options.explore, options.seed)
    experiment = _experiment(options, run)
    with _listen(host, port) as listener:
        writer = Writer(journal.expanduser() if journal else run.folder / FILE_NAME)
        config = uvicorn.Config(
            make_app(Service(Decider(run, writer, Metrics(), experiment), token)),
            log_level="warning",
            access_log=False,
            proxy_headers=False,
            server_header=False,
            ws="none",
            timeout_keep_alive=IDLE_SECONDS,
            timeout_graceful_shutdown=GRACE_SECONDS,
        )
        run.announce()
        if journal is None and run.folder.is_symlink():
            note(
                f"warning: {folder} is a link, so after a restart the journal could be in another "
                "folder. Name one place for it with --journal."
            )
        note(f"The journal is {writer.path}.")
        shown = f"[{host}]" if ":" in host else host
        note(f"Listening on http://{shown}:{listener.getsockname()[1]}")
        gc.freeze()  # or each full collection would stall requests to walk the libraries
        _until_stopped(uvicorn.Server(config), listener)


def _until_stopped(server: uvicorn.Server, listener: socket.socket) -> None:
    """Uvicorn raises a signal again once it has stopped, but SIGTERM is no failure."""
    before = signal.signal(signal.SIGTERM, server.handle_exit)
    try:
        server.run([listener])
    finally:
        signal.signal(signal.SIGTERM, before)


def _experiment(options: ServeOptions, live: ServedRun) -> Experiment | None:
    if options.control is None:
        if options.share is not None:
            raise InputError(
                "--share is the control's share. Add --control RUN or --control caller."
            )
        return None
    seed = None if options.seed is None else options.seed + 2**32  # no worker's own
    run = None if options.control == CALLER else ServedRun(Path(options.control), 0, seed)
    experiment = Experiment(run, USUAL_SHARE if options.share is None else options.share)
    experiment.check(live.policy)
    return experiment


def _listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family)
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise InputError(
                f"Port {port} is in use on {host}. Stop what listens there, or pass another --port."
            ) from None
        cause = os.strerror(code) if (code := error.errno or 0) > 0 else "no such host"
        raise InputError(
            f"Cannot listen on {host}, port {port}: {cause}. Check --host and --port."
        ) from None
