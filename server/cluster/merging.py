"""Merges the replicas' metrics and dashboard data into one reply each."""

from collections.abc import Iterator
from typing import Any

from prometheus_client import Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.registry import Collector

from radixserve.server.api.insight.metrics import HTTP_ERRORS, PREFIX
from radixserve.server.api.transport import Json

MAX_PICTURES = 8  # The dashboard draws this many replicas' trees. More would be too thin to see.


class _Labelled(Collector):
    """Every replica's series with a `replica` label added, and the gateway's own series."""

    def __init__(self, texts: dict[int, bytes], replicas: int, errors: dict[str, int]) -> None:
        self._texts, self._replicas, self._errors = texts, replicas, errors

    def collect(self) -> Iterator[Metric]:
        up = GaugeMetricFamily(f"{PREFIX}replica_up", "Whether it answered", labels=["replica"])
        for number in range(self._replicas):
            up.add_metric([str(number)], number in self._texts)
        errors = CounterMetricFamily(PREFIX + HTTP_ERRORS[0], HTTP_ERRORS[1], labels=["status", "replica"])
        for status, count in self._errors.items():
            errors.add_metric([status, "gateway"], count)
        families: dict[str, Metric] = {up.name: up, errors.name: errors}
        for number, text in self._texts.items():
            for own in text_string_to_metric_families(text.decode()):
                family = families.setdefault(own.name, Metric(own.name, own.documentation, own.type))
                for sample in own.samples:
                    family.add_sample(sample.name, sample.labels | {"replica": str(number)}, sample.value)
        yield from families.values()


def metrics(texts: dict[int, bytes], replicas: int, errors: dict[str, int]) -> bytes:
    """Merge the /metrics texts, given by replica number. `errors` counts the gateway's own, by status."""
    return generate_latest(_Labelled(texts, replicas, errors))


def dashboard(states: list[Json]) -> Json:
    """Add up the replicas' figures, and stack the pictures of their trees one below the other."""
    drawn = states[:MAX_PICTURES]
    picture = [
        box | {"top": (row + box["top"]) / len(drawn), "height": box["height"] / len(drawn)}
        for row, state in enumerate(drawn)
        for box in state["picture"]
    ]
    total: Json = _total(states)
    return total | {"picture": picture}


def _total(values: list[Any]) -> Any:
    """Add up JSON values of one shape. For anything but numbers and objects, the first value stands."""
    if isinstance(values[0], dict):
        return {name: _total([each[name] for each in values if name in each]) for name in values[0]}
    return sum(values) if isinstance(values[0], int | float) else values[0]
