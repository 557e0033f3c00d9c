"""`serve`: check everything that can be wrong, and then listen, in one process or several.

A worker that dies is replaced, and none outlives the first process.
"""

import errno
import gc
import logging
import multiprocessing
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from pathlib import Path

import uvicorn
from prometheus_client import disable_created_metrics

from nextbest.errors import InputError
from nextbest.files import Scratch
from nextbest.journal.caps import Caps
from nextbest.journal.journal import Journal
from nextbest.operations.deployment import Deployment, journal_path
from nextbest.progress import note
from nextbest.serving.app import App
from nextbest.serving.decider import Decider
from nextbest.serving.messages import token_for
from nextbest.serving.metrics import SHARED_COUNTS

GRACE_SECONDS = 5  # for requests in flight, once the service is told to stop
IDLE_SECONDS = 75  # longer than proxies and clients keep an idle connection

Work = Callable[[Callable[[], None]], None]  # serves, and calls its argument once it is about to
RESTART_SECONDS = 0.5  # so that a worker that cannot start does not take a core
SPAWN = multiprocessing.get_context("spawn")  # ONNX Runtime's threads do not survive a fork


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
    evenly: bool = False

    def deployment(self) -> Deployment:
        return Deployment(
            self.folder, self.explore, self.control, self.share, self.trial, self.seed, self.evenly
        )


def serve(options: ServeOptions) -> None:
    token_for(options.host)
    deployment, caps = options.deployment(), Caps(options.caps)
    caps.check(deployment.mixture.actions)
    run = deployment.live
    path = journal_path(run.folder, options.journal)
    with _listen(options.host, options.port) as listener:
        # Opened here even for workers, so that it is migrated or refused once.
        journal = Journal(path, caps, patience=0)
        run.announce()
        if options.journal is None and run.folder.is_symlink():
            note(
                f"warning: {run.folder} is a link, so after a restart the journal could be in "
                "another folder. Name one place for it with --journal."
            )
        deployment.announce_control()
        note(f"The journal is {journal.path}.")
        options = replace(options, port=listener.getsockname()[1], journal=journal.path)
        shown = f"[{options.host}]" if ":" in options.host else options.host
        started = partial(note, f"Listening on http://{shown}:{options.port}")
        if options.workers == 1:
            _run(Decider(deployment, journal), options.host, listener, started)
        else:
            journal.close()
            _run_workers(options, listener, started)


def _run_workers(
    options: ServeOptions, listener: socket.socket, started: Callable[[], None]
) -> None:
    listeners, scratch = [listener] * options.workers, Scratch()
    if sys.platform == "linux":  # it spreads connections evenly, but only over separate sockets
        listener.close()
        listeners = [_listen(options.host, options.port, shared=True) for _ in listeners]
    os.environ[SHARED_COUNTS] = str(scratch.folder)
    works = [partial(_work, options, each) for each in listeners]
    supervise(works, started, GRACE_SECONDS + 1)


def _work(options: ServeOptions, listener: socket.socket, started: Callable[[], None]) -> None:
    """Serve in a worker's process, with a seed that no other or earlier worker has."""
    assert options.journal is not None
    configure_logging()
    seed = None if options.seed is None else options.seed + os.getpid()
    deployment = replace(options, seed=seed).deployment()
    journal = Journal(options.journal, Caps(options.caps), patience=0)
    _run(Decider(deployment, journal), options.host, listener, started)


def configure_logging() -> None:
    """Show the library's notes, in a process that only serves."""
    disable_created_metrics()  # type: ignore[no-untyped-call]
    logging.basicConfig(format="%(message)s")
    logging.getLogger("nextbest").setLevel(logging.INFO)


def _run(decider: Decider, host: str, listener: socket.socket, started: Callable[[], None]) -> None:
    config = uvicorn.Config(
        App(decider, token_for(host)),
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


def supervise(works: Sequence[Work], started: Callable[[], None], grace: float) -> None:
    """Run the workers until Ctrl-C or SIGTERM, and then give each `grace` seconds to finish."""
    workers: list[BaseProcess] = []
    try:
        readiness = []
        for work in works:
            worker, ready = _start(work)
            workers.append(worker)
            readiness.append(ready)
        if not all(map(_is_ready, readiness)):
            raise InputError("A worker could not start. Its message is above.")
        started()
        while True:
            wait([worker.sentinel for worker in workers])
            time.sleep(RESTART_SECONDS)
            for place, worker in enumerate(workers):
                if not worker.is_alive():
                    note(f"warning: Worker {worker.pid} stopped, so another takes its place.")
                    workers[place], ready = _start(works[place])
                    _is_ready(ready)
    except KeyboardInterrupt:
        pass
    finally:
        for worker in workers:
            worker.terminate()
        for worker in workers:
            worker.join(grace)
            worker.kill()


def _start(work: Work) -> tuple[BaseProcess, Connection]:
    ready, tell = SPAWN.Pipe(duplex=False)
    with tell:
        (worker := SPAWN.Process(target=_run_worker, args=(work, tell))).start()
    return worker, ready


def _is_ready(ready: Connection) -> bool:
    with ready, suppress(EOFError):
        return bool(ready.recv())
    return False


def _run_worker(work: Work, tell: Connection) -> None:
    def stop_with_parent() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
        os.kill(os.getpid(), signal.SIGTERM)

    threading.Thread(target=stop_with_parent, daemon=True).start()
    try:
        work(lambda: tell.send(True))
    except InputError as error:
        note(f"error: {error}")
    except KeyboardInterrupt:  # a terminal sends it to every worker
        pass
