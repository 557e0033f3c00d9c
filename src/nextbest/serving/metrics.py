"""What Prometheus is told: the service's own counts, and the last result of `monitor`."""

import collections
import json
import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from functools import cache
from pathlib import Path
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.multiprocess import MultiProcessCollector
from prometheus_client.registry import Collector

from nextbest.data.actions.space import ActionSpace
from nextbest.journal.records import Answer
from nextbest.policy.features.blocks import Cells
from nextbest.policy.likeness import Notices
from nextbest.policy.manifest import Manifest
from nextbest.policy.policy import Row

SECONDS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1.0, 2.5)
SHARED_COUNTS = "PROMETHEUS_MULTIPROC_DIR"  # names the folder where workers keep their counts
MOST_ACTIONS = 500  # named one by one; a catalogue would make too many series
ALERT_KINDS = ("drift", "missing", "reward", "limit", "unchecked")
ESTIMATES = {
    "reward": "An episode's reward, where the policy does not explore.",
    "promised": "An episode's reward, as the policy's verdict promised it.",
    "experiment": "An episode's reward under the policy, less that under the control.",
}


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

    def decided(self, answer: Answer, actions: ActionSpace) -> None:
        self._decisions(answer["policy"]).inc()
        if "arm" in answer:
            self._arms(answer["arm"]).inc()
        for name in actions.metric_names(answer["action"]):
            if len(self._named) < MOST_ACTIONS:
                self._named.add(name)
            self._actions(name if name in self._named else "(other)").inc()

    def read(self, manifest: Manifest, row: Row, cells: Cells) -> None:
        """Count the features that a request lacks, and its labels that the policy never saw."""
        vocabularies = manifest.encoder.vocabularies
        for name in manifest.features:
            cell = cells[name]
            if cell != cell or cell == "" or (not cell and row.get(name) is None):
                self._missing(name).inc()
            elif (vocabulary := vocabularies.get(name)) is not None:
                for label in (cell,) if isinstance(cell, str) else cell:
                    if not vocabulary.code_one(label):
                        self._unseen(name).inc()


@dataclass(frozen=True)
class Monitored(Collector):
    """The main figures in the file that `monitor` leaves in the live folder."""

    path: Path

    def collect(self) -> list[GaugeMetricFamily]:
        with suppress(OSError, ValueError, LookupError, TypeError):  # it has not been run
            return list(_gauges(json.loads(self.path.read_bytes())))
        return []


def _gauges(result: dict[str, Any]) -> Iterator[GaugeMetricFamily]:
    when = datetime.fromisoformat(result["time"]).timestamp()
    yield _gauge(
        "monitor_time_seconds", "When monitor last ran.", "policy", {result["policy"]: when}
    )
    counts = collections.Counter(alert["kind"] for alert in result["alerts"])
    yield _gauge("alerts", "What monitor last raised.", "kind", {k: counts[k] for k in ALERT_KINDS})
    gaps = {name: column["distance"] for name, column in result["columns"].items()}
    yield _gauge("drift", "The largest gap from training, as a share of rows.", "feature", gaps)
    for name, meaning in ESTIMATES.items():
        yield _gauge(name, meaning, "estimate", result[name] or {})
    uses = {limit["name"]: limit["policy"]["value"] for limit in result["limits"]}
    yield _gauge("limit_use", "How much of each limit is really used.", "limit", uses)


def _gauge(name: str, meaning: str, label: str, values: dict[str, Any]) -> GaugeMetricFamily:
    gauge = GaugeMetricFamily(f"nextbest_{name}", meaning, labels=[label])
    for key, value in values.items():
        if value is not None:
            gauge.add_metric([key], value)
    return gauge
