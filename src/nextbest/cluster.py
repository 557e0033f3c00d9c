"""A Dask cluster as an Executor. Dask would wait for ever for a worker, so waits are bounded."""

import pkgutil
import threading
import time
import warnings
from collections.abc import Iterator
from concurrent.futures import CancelledError, Executor
from contextlib import contextmanager, suppress
from typing import Any

from distributed import Client, KilledWorker
from distributed.comm.core import CommClosedError

from nextbest.errors import InputError

CONNECT_SECONDS = 5
WORKERLESS_SECONDS = 30  # long enough for Dask to restart a worker that ran out of memory
VERSION = "nextbest:__version__"


@contextmanager
def dask_executor(address: str) -> Iterator[Executor]:
    with _joined(address) as client, _watched(client) as workerless, warnings.catch_warnings():
        # Tasks carry their rows, so that workers need no shared disk and can be lost.
        warnings.filterwarnings("ignore", "Sending large graph")
        executor = client.get_executor(pure=False)
        executor.width = 1 + sum(client.nthreads().values())
        try:
            yield executor
        except Exception as error:
            if workerless.is_set():
                cause = f"it has had no worker for {WORKERLESS_SECONDS} seconds. Start one"
            elif isinstance(error, KilledWorker):
                cause = "a task killed several workers. Give them more memory"
            elif client.status != "running" or isinstance(error, CancelledError | CommClosedError):
                cause = "the scheduler went away. Start it again"
            else:
                raise
            raise InputError(f"--cluster {address}: {cause}, and go on with --resume.") from None


@contextmanager
def _joined(address: str) -> Iterator[Any]:
    open_client: Any = Client
    try:
        client = open_client(address, timeout=CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise InputError(
            f"--cluster {address}: no Dask scheduler answered ({error}). "
            "Start one with `dask scheduler`, or leave out --cluster."
        ) from None
    with client:
        try:
            client.wait_for_workers(1, timeout=CONNECT_SECONDS)
        except TimeoutError:
            raise InputError(
                f"--cluster {address}: the scheduler has no workers. "
                f"Start one with `dask worker {address}`."
            ) from None
        _check_installed(client, address)
        yield client


def _check_installed(client: Any, address: str) -> None:
    """The question names nothing of ours, or a machine without nextbest could not even read it."""
    ours = pkgutil.resolve_name(VERSION)
    found = client.run(pkgutil.resolve_name, VERSION, on_error="return")
    try:
        found[address] = client.run_on_scheduler(pkgutil.resolve_name, VERSION)
    except ImportError as error:
        found[address] = error
    for machine, theirs in found.items():
        if theirs != ours:
            fault = (
                f"has nextbest {theirs}" if isinstance(theirs, str) else "cannot import nextbest"
            )
            raise InputError(
                f"--cluster {address}: {machine} {fault}. Install nextbest {ours} on the scheduler "
                "and on every worker."
            )


@contextmanager
def _watched(client: Any) -> Iterator[threading.Event]:
    """Closes the client, which cancels its tasks, once it has been too long without a worker."""
    done, workerless = threading.Event(), threading.Event()

    def watch() -> None:
        last_seen = time.monotonic()
        with suppress(OSError, RuntimeError):  # the scheduler is gone, which the tasks will report
            while not done.wait(WORKERLESS_SECONDS / 10) and client.scheduler is not None:
                if client.nthreads():
                    last_seen = time.monotonic()
                elif time.monotonic() - last_seen > WORKERLESS_SECONDS:
                    workerless.set()
                    client.close()
                    return

    threading.Thread(target=watch, daemon=True).start()
    try:
        yield workerless
    finally:
        done.set()
