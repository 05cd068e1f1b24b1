"""Finding a metric among those that are reported."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

from hooklib.core.errors import MetricNotFoundError
from hooklib.core.events import MetricsReported
from hooklib.core.metrics import ExpectedMetrics, Metrics, first_present, is_validation, not_reported, validation_names
from hooklib.core.text.docs import also_takes
from hooklib.core.text.reprs import name_of
from hooklib.monitors import direction
from hooklib.monitors.direction import Direction

METRIC_ARGUMENTS = """
    metric: The name of the metric to watch, or a metric object. By default, the validation loss.
    monitor: That name under Keras's keyword, or an object whose `computed_metrics` are read instead.
"""
_NOTHING_EXPECTED = ExpectedMetrics()


def find_metric(
    wanted: str | None, names: Collection[str], expected: ExpectedMetrics = _NOTHING_EXPECTED
) -> str | None:
    """The exact name, else a validation one, else a training one. None asks for the loss, else the first."""
    if wanted is not None:
        fallback = [] if is_validation(wanted) or expected.awaits_validation else [f"train_{wanted}"]
        return first_present([wanted, *validation_names(wanted), *fallback], names, expected.loose)
    validation = [name for name in names if is_validation(name)]
    losses = [*validation_names("loss"), *(name for name in validation if "loss" in name)]
    if expected.awaits_validation:
        return first_present(losses, names, expected.loose)
    return first_present([*losses, "loss", "train_loss", *names], names, expected.loose)


@also_takes(METRIC_ARGUMENTS)
class MetricExtractor:
    """Looks up one metric in events. Its `subject` is what error messages call the hook that watches.

    >>> extractor = MetricExtractor("accuracy")
    >>> event = hl.EpochCompleted(hl.TrainingAccess(metrics={"train_accuracy": 0.9, "val_accuracy": 0.8}))
    >>> extractor.extract_metric_value(event), extractor.metric_name, extractor.get_metric_best_is()
    (0.8, 'val_accuracy', 'higher')
    """

    def __init__(self, metric: Any = None, monitor: Any = None) -> None:
        if isinstance(monitor, str):
            if metric is not None and str(metric) != monitor:
                raise ValueError(f"metric={metric!r} and monitor={monitor!r} both name a metric. Give one.")
            metric = monitor
            monitor = None
        if (
            monitor is not None
            and not hasattr(type(monitor), "computed_metrics")
            and not hasattr(monitor, "computed_metrics")
        ):
            raise TypeError(f"monitor must be a metric's name or have computed_metrics, not {monitor!r}.")
        if isinstance(metric, int | float | list | tuple | dict) or (isinstance(metric, str) and not metric):
            raise TypeError(f"metric must be one name, such as 'val_loss', or a metric object, not {metric!r}.")
        self.metric = metric
        self.monitor = monitor
        self.wanted: str | None = metric
        if not isinstance(metric, str | None):
            self.wanted = name if isinstance(name := getattr(metric, "name", None), str) else name_of(metric)
        self.subject = "A monitor"
        self.reset()

    @property
    def metric_name(self) -> str | None:
        """The name that was found, or until then the one that was asked for."""
        return self.found or self.wanted

    def extract_metric_value(self, event: Any) -> float:
        """The metric's latest value at `event`."""
        return float(self.latest_values(event)[self.require_name(event)])

    def get_metric_best_is(self) -> Direction | None:
        """The direction that the metric object or its name gives, if any."""
        return direction.of_object(self.metric) or self._declared or direction.of_name(self.metric_name or "")

    def reset(self) -> None:
        """Forget the name that was found."""
        self.found: str | None = None
        self._declared: Direction | None = None
        self._searched: object = None

    def latest_values(self, event: Any) -> Mapping[str, Any]:
        """The latest value of each metric at `event`."""
        if self.monitor is not None:
            computed: Mapping[str, Any] = self.monitor.computed_metrics
            return computed
        latest: Mapping[str, Any] = event.metrics
        if isinstance(event, MetricsReported) and not isinstance(latest, Metrics):
            return {**latest, **event.row}
        return latest

    def find_name(self, event: Any) -> str | None:
        """The metric's name among those known at `event`. It can only change from training to validation."""
        values = self.latest_values(event)
        expected = values.expected if isinstance(values, Metrics) else _NOTHING_EXPECTED
        if (self.found and is_validation(self.found)) or self._searched == (len(values), expected):
            return self.found
        self._searched = (len(values), expected) if isinstance(values, Metrics) else None
        by_object = [name for name, source in expected.objects.items() if source is self.metric]
        names = dict.fromkeys([*values, *expected.names])
        found = find_metric(by_object[0] if by_object else self.wanted, names, expected)
        if found and (self.found is None or is_validation(found)):
            self.found = found
            sources = [source for name, source in expected.objects.items() if found.endswith(f"_{name}")]
            self._declared = direction.of_object(sources[0]) if sources else None
        return self.found

    def require_name(self, event: Any) -> str:
        """The metric's name at `event`, or a `MetricNotFoundError` that lists the known ones."""
        if found := self.find_name(event):
            return found
        values = self.latest_values(event)
        names = dict.fromkeys([*values, *(values.expected.names if isinstance(values, Metrics) else ())])
        if self.wanted is None:
            raise MetricNotFoundError(f"{self.subject} has nothing to watch: no metric is reported.")
        raise not_reported(f"{self.subject} watches", self.wanted, names)
