"""A job is one case, on one seed, by one contender. Each result is a file of its own."""

import ast
import compileall
import inspect
import json
import os
import re
import shutil
import sys
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cache as memoised
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.processes import DATA, ROOT, Worker, WorkerError, cache, digest, locked, made_once
from benchmarks.variants import VARIANTS

# Each is a module with CASES. The last two run one job at a time: timings need an idle machine,
# and the services that are killed keep every core busy.
RUNNERS = ("quality", "calibration", "answers", "faults", "speed")
ALONE = ("faults", "speed")
FIRST_REPORT_SEED = 6000


@dataclass(frozen=True)
class Case:
    """One thing to measure."""

    measure: Callable  # from a Job and an empty folder, to a dict of figures
    size: int = 0  # episodes, rows or kills; the case says which
    runs: int = 1  # seeds, unless another number is asked for
    needs: tuple[str, ...] = ()  # folders of public data, as "letter/", and programs
    report: int = FIRST_REPORT_SEED  # seeds from this one on must guide no design
    peers: tuple[str, ...] = ()
    basis: object = None  # what its results depend on, beside `measure` and nextbest

    def missing(self):
        """Why it cannot run here, if it cannot."""
        for need in self.needs:
            if need.endswith("/") and not (DATA / need).is_dir():
                return f"../shared/data/{need} is absent"
            if not need.endswith("/") and not shutil.which(need):
                return f"the program {need} is not installed"
        return None


@dataclass(frozen=True)
class Contender:
    """Whose results these are: some version of nextbest, perhaps altered, or a peer."""

    label: str
    source: Path  # of nextbest
    learner: str | None = None
    variant: str | None = None
    peer: str | None = None


@dataclass(frozen=True)
class Job:
    runner: str
    name: str
    seed: int
    size: int
    who: Contender
    judged: bool = False  # whether a job for quality also waits for the verdict
    peers: bool = False  # whether a timing also times its peers

    @property
    def case(self):
        return cases_of(self.runner)[self.name]

    @property
    def path(self):
        """Of its result. The name changes with anything that the result depends on."""
        who = self.who
        code = fingerprint(import_module("benchmarks.peers")) if who.peer else who.source.name
        variant = who.variant and VARIANTS[who.variant].fingerprint()
        asked = who.learner, who.peer, self.judged and not who.peer, self.peers
        key = digest(_of_case(self.runner, self.name), code, variant, asked)
        return cache("results", self.runner, self.name, f"{self.seed}-{self.size}-{key}.json")

    def result(self):
        """Its figures, or None if it has not been run."""
        return json.loads(path.read_text()) if (path := self.path).exists() else None

    def failure(self):
        """The last line of its error, if its last run ended in one."""
        path = self.path.with_suffix(".error")
        return path.read_text().strip().splitlines()[-1] if path.exists() else None


def cases_of(runner):
    return import_module(f"benchmarks.{runner}").CASES


@memoised
def _of_case(runner, name):
    case = cases_of(runner)[name]
    return fingerprint(case.measure), case.basis and fingerprint(*case.basis)


def fingerprint(thing, *settings):
    """Of a world or a function: its arguments, its module, and the worlds that this imports."""
    module = inspect.getmodule(getattr(thing, "func", thing)).__name__
    named = "" if inspect.ismodule(thing) else repr((thing, settings))
    return digest(re.sub(r" at 0x\w+", "", named), _code(module))


@memoised
def _code(module):
    """Its statements but for its imports, so that a comment or a move elsewhere changes nothing."""
    stem = module.replace(".", "/")
    paths = (home / f"{stem}{end}.py" for home in (ROOT, ROOT / "src") for end in ("", "/__init__"))
    if not (path := next(filter(Path.exists, paths), None)):
        return ""  # a name within a module
    own, imported = [], []
    for node in ast.parse(path.read_text()).body:
        if isinstance(node, ast.ImportFrom):
            imported += [node.module, *(f"{node.module}.{each.name}" for each in node.names)]
        else:
            own.append(ast.dump(node))
    followed = ("benchmarks.worlds", "benchmarks.peer_", "harness.", "nextbest.worlds.")
    followed += ("examples.",)
    return digest(own, [_code(each) for each in imported if each.startswith(followed)])


def perform(job):
    """The job's figures, worked out in this process with whatever nextbest it has."""
    with TemporaryDirectory() as folder, ExitStack() as patches:
        if job.who.variant:
            patches.enter_context(VARIANTS[job.who.variant].applied())
        return job.case.measure(job, Path(folder))


def perform_and_keep(job, path):
    """What a worker does."""
    found = Path(import_module("nextbest").__file__)
    if not found.is_relative_to(job.who.source):
        raise RuntimeError(f"nextbest was imported from {found}, and not from {job.who.source}.")
    text = json.dumps(perform(job), default=lambda number: number.item())
    made_once(path, lambda draft: draft.write_text(text))


def run(jobs, workers):
    """Do those that have no result yet: side by side first, and then those that run alone."""
    # A machine's speed drifts, so the contenders of one timing are always timed together.
    undone = {(job.name, job.seed) for job in jobs if job.runner == "speed" and not job.result()}
    for job in (job for job in jobs if job.runner == "speed" and (job.name, job.seed) in undone):
        job.path.unlink(missing_ok=True)
    waiting = [job for path, job in {job.path: job for job in jobs}.items() if not path.exists()]
    together = deque(job for job in waiting if job.runner not in ALONE)
    with ThreadPoolExecutor(workers) as pool:
        try:
            for each in [pool.submit(_work_through, together) for _ in range(workers)]:
                each.result()
        finally:
            together.clear()
    for job in (job for job in waiting if job.runner in ALONE):
        if job.runner == "speed":
            compileall.compile_dir(job.who.source, quiet=2)  # as installing would
        _work_through(deque([job]), alone=True)


def _work_through(queue, alone=False):
    """With one worker for each version of nextbest, which saves importing it for each job."""
    with ExitStack() as stack:
        output, workers = stack.enter_context(cache("workers.log").open("a")), {}
        while job := _next(queue):
            source, error = job.who.source, job.path.with_suffix(".error")
            if source not in workers or workers[source].process.poll() is not None:
                started = Worker(source=source, one_thread=not alone, output=output)
                workers[source] = stack.enter_context(started)
            # Timings also wait for the jobs of other runs of the scoreboard.
            with locked("machine", shared=not alone):
                try:
                    workers[source].call("benchmarks.jobs:perform_and_keep", job, job.path)
                    error.unlink(missing_ok=True)
                except WorkerError as failure:
                    error.write_text(str(failure))
            said = f"failed; see {os.path.relpath(error)}" if error.exists() else "done"
            what = f"{job.runner} {job.name}, seed {job.seed}, {job.who.label}"
            print(f"{what}: {said}", file=sys.stderr, flush=True)


def _next(queue):
    try:
        return queue.popleft()
    except IndexError:
        return None
