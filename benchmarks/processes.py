"""Other processes: workers, the environments of peers, and the code of any commit.

This imports the standard library alone, since it also runs in the peers' environments.
"""

import fcntl
import io
import os
import pickle
import shutil
import subprocess
import sys
import tarfile
import time
import traceback
import venv
from contextlib import AbstractContextManager, contextmanager
from hashlib import sha256
from pathlib import Path
from pkgutil import resolve_name
from tempfile import TemporaryDirectory
from typing import NamedTuple

ROOT = Path(__file__).parents[1]
DATA = ROOT.parent / "shared" / "data"
ENVIRONMENTS = {
    "d3rlpy": ["torch==2.13.0", "d3rlpy==2.8.1"],
    "econml": ["econml==0.17.*", "lightgbm"],
    "mushroom": ["torch==2.13.0", "mushroom-rl==1.10.*"],
    "sb3": ["torch==2.13.0", "stable-baselines3==2.9.*", "sbx-rl==0.28.*"],
    "vowpalwabbit": ["vowpalwabbit==9.*", "numpy"],
}
# OpenMP's, OpenBLAS's, Polars' and XLA's.
POOL_SIZES = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "POLARS_MAX_THREADS", "NPROC")


def cache(*parts):
    """A path in the folder that holds all that the scoreboard keeps. Its parent exists."""
    path = Path(os.environ.get("NEXTBEST_SCOREBOARD", ROOT / ".scoreboard"), *parts).absolute()
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


def digest(*parts):
    return sha256(repr(parts).encode()).hexdigest()[:12]


@contextmanager
def locked(name, shared=False):
    """A lock among all threads and processes that use the cache. A kill releases it."""
    with cache("locks", name).open("w") as file:
        fcntl.flock(file, fcntl.LOCK_SH if shared else fcntl.LOCK_EX)
        yield


def made_once(path, make):
    """The path, after `make` has written it if it was absent. It appears whole or not at all."""
    if not path.exists():
        with TemporaryDirectory(dir=path.parent) as scratch:
            make(draft := Path(scratch, path.name))
            with locked("renaming"):
                if not path.exists():
                    draft.rename(path)
    return path


def snapshot(commit=None):
    """A copy of `src` at a commit, or as it is now, in a folder that is named by its contents.

    So editing the checkout does not disturb a run, and its results still count once it is
    committed.
    """
    with TemporaryDirectory() as scratch:
        source = Path(scratch if commit else ROOT, "src")
        if commit:
            command = ["git", "archive", commit, "src"]
            packed = subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, check=True).stdout
            with tarfile.open(fileobj=io.BytesIO(packed)) as archive:
                archive.extractall(scratch, filter="data")
        files = sorted(p for p in source.rglob("*") if p.is_file() and p.suffix != ".pyc")
        name = digest([(str(p.relative_to(source)), p.read_bytes()) for p in files])
        skipped = shutil.ignore_patterns("__pycache__")
        return made_once(
            cache("code", name), lambda to: shutil.copytree(source, to, ignore=skipped)
        )


def environment(name):
    """The Python of one of ENVIRONMENTS, which is installed on first use."""
    home = cache("environments", name)
    with locked(f"environment-{name}"):
        if not (home / ".ready").exists():
            venv.create(home, with_pip=True)
            install = [home / "bin/python", "-m", "pip", "install", *ENVIRONMENTS[name]]
            subprocess.run(install, stdout=sys.stderr, check=True)
            (home / ".ready").touch()
    return home / "bin/python"


class WorkerError(Exception):
    """A call in a worker raised an error, whose traceback this holds, or the worker died."""


class Worker(AbstractContextManager):
    """A Python process that runs one function after another, and ends when its caller does.

    It imports nextbest from `source`, or else from where this process does. With `one_thread`, its
    libraries start no pools of threads. It prints to the file `output`, or to standard error.
    """

    def __init__(self, python=sys.executable, source=None, one_thread=False, output=None):
        path = [source or os.environ.get("PYTHONPATH"), ROOT]
        settings = {"PYTHONPATH": os.pathsep.join(str(each) for each in path if each)}
        settings |= dict.fromkeys(POOL_SIZES, "1") if one_thread else {}
        self.process = subprocess.Popen(
            [python, "-m", "benchmarks.processes"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=output,
            env=os.environ | settings,
        )

    def call(self, function, *arguments):
        """The result of the function that is named as in "package.module:function"."""
        try:
            self.process.stdin.write(pickle.dumps((function, arguments)))
            self.process.stdin.flush()
            result, failure = pickle.load(self.process.stdout)
        except (EOFError, BrokenPipeError):
            raise WorkerError(f"The worker ended with status {self.process.wait()}.") from None
        if failure:
            raise WorkerError(failure)
        return result

    def __exit__(self, *_):
        self.process.kill()
        self.process.communicate()


def _serve():
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # so that nothing that is printed mixes with the answers
    while sys.stdin.buffer.peek(1):
        function, arguments = pickle.load(sys.stdin.buffer)
        try:
            answer = pickle.dumps((resolve_name(function)(*arguments), None))
        except Exception:
            answer = pickle.dumps((None, traceback.format_exc()))
        answers.write(answer)
        answers.flush()


class Timed(NamedTuple):
    output: str
    seconds: float
    cpu: float
    megabytes: float  # peak resident memory

    def figures(self, prefix=""):
        found = {"seconds": self.seconds, "CPU seconds": self.cpu, "peak MB": self.megabytes}
        return {prefix + name: value for name, value in found.items()}


def timed(*arguments):
    """Run the command `nextbest` with these arguments."""
    # A child's peak memory starts from its parent's size, so a small process starts the command.
    with Worker() as launcher:
        return Timed(*launcher.call("benchmarks.processes:_launch", [*map(str, arguments)]))


def _launch(arguments):
    started, command = time.perf_counter(), [sys.executable, "-m", "nextbest", *arguments]
    child = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, text=True)
    output, (_, status, usage) = child.stdout.read(), os.wait4(child.pid, 0)
    if status:
        raise subprocess.CalledProcessError(os.waitstatus_to_exitcode(status), command)
    cpu = usage.ru_utime + usage.ru_stime
    return output, time.perf_counter() - started, cpu, usage.ru_maxrss / 1024


def clocked(work, clock=time.process_time):
    """What `work` gives, and the seconds that it took."""
    started = clock()
    return work(), clock() - started


if __name__ == "__main__":
    _serve()
