"""Several processes that serve one port. One that dies is replaced, and none outlives the first."""

import multiprocessing
import os
import signal
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess

from nextbest.errors import InputError
from nextbest.progress import note

Work = Callable[[Callable[[], None]], None]  # serves, and calls its argument once it is about to
RESTART_SECONDS = 0.5  # so that a worker that cannot start does not take a core
SPAWN = multiprocessing.get_context("spawn")  # ONNX Runtime's threads do not survive a fork


def supervise(works: Sequence[Work], started: Callable[[], None], grace: float) -> None:
    """Until Ctrl-C or SIGTERM, after which each worker has `grace` seconds to finish."""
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
        (worker := SPAWN.Process(target=_run, args=(work, tell))).start()
    return worker, ready


def _is_ready(ready: Connection) -> bool:
    with ready, suppress(EOFError):
        return bool(ready.recv())
    return False


def _run(work: Work, tell: Connection) -> None:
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
