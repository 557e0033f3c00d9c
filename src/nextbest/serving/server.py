"""`serve`: check everything that can be wrong, and then listen."""

import errno
import gc
import logging
import os
import signal
import socket
import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import uvicorn
from prometheus_client import disable_created_metrics

from nextbest.errors import InputError
from nextbest.journal.format import CALLER, FILE_NAME, is_journal
from nextbest.outputs import MONITOR, check_file
from nextbest.progress import note
from nextbest.scratch import Scratch
from nextbest.serving.access import token_for
from nextbest.serving.app import App, Service
from nextbest.serving.caps import Caps
from nextbest.serving.decider import Decider
from nextbest.serving.experiment import USUAL_SHARE, Experiment
from nextbest.serving.metrics import SHARED_COUNTS, Metrics
from nextbest.serving.run import ServedRun
from nextbest.serving.trial import ServedTrial, usual_share
from nextbest.serving.workers import supervise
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
    workers: int
    caps: tuple[str, ...] = ()
    trial: float | None = None


def serve(options: ServeOptions) -> None:
    token_for(options.host)
    run = ServedRun(options.folder, options.explore, options.seed)
    experiment, trial = _experiment(options, run), _trial(options, run)
    control = experiment and experiment.run
    Caps(options.caps).check((run.policy, control.policy) if control else (run.policy,))
    journal = options.journal.expanduser() if options.journal else run.folder / FILE_NAME
    is_new = not journal.exists() or not journal.stat().st_size  # the writer checks any other
    if is_new and journal.name != FILE_NAME:
        check_file(journal, is_earlier=is_journal)
    with _listen(options.host, options.port) as listener:
        # Opened here even for workers, so that it is migrated or refused once.
        writer = Writer(journal)
        run.announce()
        if options.journal is None and run.folder.is_symlink():
            note(
                f"warning: {run.folder} is a link, so after a restart the journal could be in "
                "another folder. Name one place for it with --journal."
            )
        if experiment:
            note(experiment.description)
        note(f"The journal is {writer.path}.")
        options = replace(options, port=listener.getsockname()[1], journal=writer.path)
        shown = f"[{options.host}]" if ":" in options.host else options.host
        started = partial(note, f"Listening on http://{shown}:{options.port}")
        if options.workers == 1:
            _run(options, run, experiment, trial, writer, listener, started)
        else:
            writer.close()
            _share_out(options, listener, started)


def _share_out(options: ServeOptions, listener: socket.socket, started: Callable[[], None]) -> None:
    listeners, scratch = [listener] * options.workers, Scratch()
    if sys.platform == "linux":  # it spreads connections evenly, but only over separate sockets
        listener.close()
        listeners = [_listen(options.host, options.port, shared=True) for _ in listeners]
    os.environ[SHARED_COUNTS] = str(scratch.folder)
    works = [partial(_work, options, each) for each in listeners]
    supervise(works, started, GRACE_SECONDS + 1)


def _work(options: ServeOptions, listener: socket.socket, started: Callable[[], None]) -> None:
    """In a worker's process. Its draws must be no other's, nor those of one that it replaces."""
    journal = options.journal
    assert journal is not None
    if options.seed is not None:
        options = replace(options, seed=options.seed + os.getpid())
    speak()
    run = ServedRun(options.folder, options.explore, options.seed)
    experiment, trial = _experiment(options, run), _trial(options, run)
    _run(options, run, experiment, trial, Writer(journal), listener, started)


def speak() -> None:
    """Show the library's notes, in a process that only serves."""
    disable_created_metrics()  # type: ignore[no-untyped-call]
    logging.basicConfig(format="%(message)s")
    logging.getLogger("nextbest").setLevel(logging.INFO)


def _run(
    options: ServeOptions,
    run: ServedRun,
    experiment: Experiment | None,
    trial: ServedTrial | None,
    writer: Writer,
    listener: socket.socket,
    started: Callable[[], None],
) -> None:
    metrics = Metrics(run.folder / MONITOR)
    decider = Decider(run, writer, metrics, experiment, Caps(options.caps), trial)
    config = uvicorn.Config(
        App(Service(decider, token_for(options.host))),
        log_level="warning",
        access_log=False,
        proxy_headers=False,
        server_header=False,
        ws="none",
        timeout_keep_alive=IDLE_SECONDS,
        timeout_graceful_shutdown=GRACE_SECONDS,
    )
    started()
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


def _trial(options: ServeOptions, live: ServedRun) -> ServedTrial | None:
    share = usual_share(options.explore) if options.trial is None else options.trial
    seed = None if options.seed is None else options.seed + 2**33  # nor the control's
    return ServedTrial(live.folder, share, seed) if share else None


def _listen(host: str, port: int, shared: bool = False) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family, reuse_port=shared)
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise InputError(
                f"Port {port} is in use on {host}. Stop what listens there, or pass another --port."
            ) from None
        cause = os.strerror(code) if (code := error.errno or 0) > 0 else "no such host"
        raise InputError(
            f"Cannot listen on {host}, port {port}: {cause}. Check --host and --port."
        ) from None
    # Connections inherit this. asyncio would not set it on them, and an answer's body would then
    # wait some 40 ms for the client to acknowledge its header.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
