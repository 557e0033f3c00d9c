"""What Prometheus is told."""

import os
from functools import cache
from pathlib import Path
from typing import Any

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Gauge,
    Histogram,
    ProcessCollector,
)
from prometheus_client.multiprocess import MultiProcessCollector

from nextbest.policies.notices import Notices
from nextbest.serving.decisions import Entry
from nextbest.serving.monitored import Monitored
from nextbest.serving.scoring import ScoredRow

SECONDS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1.0, 2.5)
SHARED_COUNTS = "PROMETHEUS_MULTIPROC_DIR"  # names the folder where workers keep their counts
MOST_ACTIONS = 500  # named one by one; a catalogue would make too many series


class Metrics:
    def __init__(self, monitored: Path) -> None:
        self.registry = registry = CollectorRegistry()
        if SHARED_COUNTS in os.environ:  # then only the sums over all workers are shown
            self.registry = CollectorRegistry()
            MultiProcessCollector(self.registry)  # type: ignore[no-untyped-call]
        else:
            ProcessCollector(registry=registry)
        self.registry.register(Monitored(monitored))

        def counter(name: str, meaning: str, *labels: str) -> Any:
            # Looking a series up costs several times what counting does.
            return cache(Counter(f"nextbest_{name}", meaning, labels, registry=registry).labels)

        seconds = Histogram(
            "nextbest_request_seconds",
            "Time to answer, with the wait for the journal.",
            ["route"],
            registry=registry,
            buckets=SECONDS,
        )
        self._seconds = cache(seconds.labels)
        self._requests = counter("requests", "Requests, by their answer.", "route", "status")
        self._actions = counter("actions", "How often each action was served.", "action")
        self._missing = counter("missing_features", "Decisions that lacked a feature.", "feature")
        self._unseen = counter("unseen_labels", "Labels that the policy never saw.", "feature")
        self._decisions = counter("decisions", "Decisions, by the policy's id.", "policy")
        self._notices = counter("warnings", "Answers that came with a warning.", "kind")
        self._arms = counter("arm_decisions", "Decisions, by an experiment's arm.", "arm")
        self.stale = Gauge(
            "nextbest_run_broken",
            "1 while an older policy stands in.",
            registry=registry,
            multiprocess_mode="mostrecent",
        )
        self._named: set[str] = set()

    def answered(self, route: str, status: int, seconds: float) -> None:
        self._seconds(route).observe(seconds)
        self._requests(route, status).inc()

    def noticed(self, notices: Notices) -> None:
        for kind in notices:
            self._notices(kind).inc()

    def decided(self, entry: Entry, live: ScoredRow) -> None:
        self._decisions(entry.policy.id).inc()
        if entry.arm:
            self._arms(entry.arm.name).inc()
        for name in entry.policy.manifest.actions.metric_names(entry.decision.action):
            if len(self._named) < MOST_ACTIONS:
                self._named.add(name)
            self._actions(name if name in self._named else "(other)").inc()
        vocabularies = live.policy.manifest.encoder.vocabularies
        for name in live.policy.manifest.features:
            cell = live.cells[name]
            if cell != cell or cell == "" or (not cell and live.row.get(name) is None):
                self._missing(name).inc()
            elif (vocabulary := vocabularies.get(name)) is not None:
                for label in (cell,) if isinstance(cell, str) else cell:
                    if not vocabulary.code_one(label):
                        self._unseen(name).inc()
