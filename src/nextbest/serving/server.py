"""`serve`: check everything that can be wrong, and then listen."""

import errno
import gc
import os
import socket
from pathlib import Path

import uvicorn

from nextbest.errors import InputError
from nextbest.journal.format import FILE_NAME
from nextbest.progress import note
from nextbest.serving.access import token_for
from nextbest.serving.app import Service, make_app
from nextbest.serving.run import ServedRun
from nextbest.serving.writer import Writer

GRACE_SECONDS = 5  # for requests in flight, once the service is told to stop
IDLE_SECONDS = 75  # longer than proxies and clients keep an idle connection


def serve(
    folder: Path, host: str, port: int, journal: Path | None, explore: float, seed: int | None
) -> None:
    token = token_for(host)
    run = ServedRun(folder, explore, seed)
    with _listen(host, port) as listener:
        writer = Writer(journal.expanduser() if journal else run.folder / FILE_NAME)
        config = uvicorn.Config(
            make_app(Service(run, writer, token)),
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
        uvicorn.Server(config).run([listener])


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
