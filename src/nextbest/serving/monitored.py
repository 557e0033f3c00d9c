"""The main figures of the last `nextbest monitor`, for Prometheus."""

import json
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any

from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

KINDS = ("drift", "missing", "reward", "limit")
ESTIMATES = {
    "reward": "An episode's reward, where the policy does not explore.",
    "promised": "An episode's reward, as the policy's verdict promised it.",
    "experiment": "An episode's reward under the policy, less that under the control.",
}


@dataclass(frozen=True)
class Monitored(Collector):
    path: Path

    def collect(self) -> list[GaugeMetricFamily]:
        with suppress(OSError, ValueError, LookupError, TypeError):  # it has not been run
            return list(_gauges(json.loads(self.path.read_bytes())))
        return []


def _gauges(found: dict[str, Any]) -> Iterator[GaugeMetricFamily]:
    when = datetime.fromisoformat(found["time"]).timestamp()
    yield _gauge(
        "monitor_time_seconds", "When monitor last ran.", "policy", {found["policy"]: when}
    )
    counts = Counter(alert["kind"] for alert in found["alerts"])
    yield _gauge("alerts", "What monitor last raised.", "kind", {k: counts[k] for k in KINDS})
    gaps = {name: column["distance"] for name, column in found["columns"].items()}
    yield _gauge("drift", "The largest gap from training, as a share of rows.", "feature", gaps)
    for name, meaning in ESTIMATES.items():
        yield _gauge(name, meaning, "estimate", found[name] or {})
    uses = {limit["name"]: limit["policy"]["value"] for limit in found["limits"]}
    yield _gauge("limit_use", "How much of each limit is really used.", "limit", uses)


def _gauge(name: str, meaning: str, label: str, values: dict[str, Any]) -> GaugeMetricFamily:
    gauge = GaugeMetricFamily(f"nextbest_{name}", meaning, labels=[label])
    for key, value in values.items():
        if value is not None:
            gauge.add_metric([key], value)
    return gauge
