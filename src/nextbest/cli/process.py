"""Settings for the whole process, which only the command may make. The user's own win."""

import os
from pathlib import Path

from nextbest.threads import cores

# OpenMP's (LightGBM), OpenBLAS's, Polars' and XLA's. Not all of them see a container's quota.
POOL_SIZES = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "POLARS_MAX_THREADS", "NPROC")


def settle_environment() -> None:
    """Each library reads these when it is imported, so this comes first."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))  # noqa: PTH111
    settings = dict.fromkeys(POOL_SIZES, str(cores())) | {
        # A thread that spins while it waits takes the core from the thread that it waits for, as
        # soon as anything else is running. These make idle threads sleep.
        "OMP_WAIT_POLICY": "passive",
        "OPENBLAS_THREAD_TIMEOUT": "4",  # the least: 2^4 cycles
        # Logs of about one size share a compiled loop, which takes seconds to make.
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0.1",
    }
    if os.access(cache if cache.exists() else cache.parent, os.W_OK):
        settings["JAX_COMPILATION_CACHE_DIR"] = str(cache / "nextbest" / "jax")
    for name, value in settings.items():
        os.environ.setdefault(name, value)
