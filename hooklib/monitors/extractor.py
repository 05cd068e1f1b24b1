"""Finding a metric among those that are reported."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping
from typing import Any

from hooklib.core import habits
from hooklib.core.errors import MetricNotFoundError
from hooklib.core.events import MetricsReported
from hooklib.core.metric_names import is_validation, read
from hooklib.core.metrics import ExpectedMetrics, Metrics, not_reported
from hooklib.core.text.reprs import also_takes, name_of
from hooklib.monitors.choice import find_metric
from hooklib.monitors.vocabulary import Direction, direction_of, direction_of_object

METRIC_ARGUMENTS = """
    metric: The name of the metric to watch, or a metric object. By default, the validation loss.
    monitor: That name under Keras's keyword, or an object whose `computed_metrics` are read instead.
"""
_NOTHING_EXPECTED = ExpectedMetrics()


@also_takes(METRIC_ARGUMENTS)
class MetricExtractor:
    """Looks up one metric in events. Its `subject` is what error messages call the hook that watches.

    >>> extractor = MetricExtractor("accuracy")
    >>> event = hl.EpochCompleted(hl.TrainingAccess(metrics={"train_accuracy": 0.9, "val_accuracy": 0.8}))
    >>> extractor.extract_metric_value(event), extractor.metric_name, extractor.get_metric_best_is()
    (0.8, 'val_accuracy', 'higher')
    """

    checked_row = 0  # the number of the last row whose value has been judged. Only later names can take over.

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
        return direction_of_object(self.metric) or self._declared or direction_of(self.metric_name or "")

    def reset(self) -> None:
        """Forget the name that was found."""
        self.found: str | None = None
        self._declared: Direction | None = None
        self._searched: object = None
        self.checked_row = 0

    def latest_values(self, event: Any) -> Mapping[str, Any]:
        """The latest value of each metric at `event`."""
        if self.monitor is not None:
            computed: Mapping[str, Any] = self.monitor.computed_metrics
            return computed
        if hasattr(event, "__float__"):
            raise TypeError(habits.advice(self.subject, "a call with a value"))
        latest: Mapping[str, Any] = event.metrics
        if isinstance(event, MetricsReported) and not isinstance(latest, Metrics):
            return {**latest, **event.row}
        return latest

    def find_name(self, event: Any) -> str | None:
        """The metric's name among those known at `event`.

        Once found, it gives way only to a name that is new: the exact one, or a validation one for a training one.
        """
        values = self.latest_values(event)
        expected = values.expected if isinstance(values, Metrics) else _NOTHING_EXPECTED
        if self._searched == (len(values), expected):
            return self.found
        self._searched = (len(values), expected) if isinstance(values, Metrics) else None
        names = self._candidates(values, expected)
        if self.found in expected.measured and self.found not in names:  # it has turned out to be a mapping
            self.found = None
        best = self._best_among(names, expected, getattr(getattr(event, "access", None), "loss_fn", None))
        if best and best != self.found and self._gives_way_to(best):
            self.found = best
        if self.found:
            owners = [name for name in expected.objects if self.found.endswith(f"_{name}")]
            self._declared = direction_of_object(expected.objects[max(owners, key=len)]) if owners else None
        return self.found

    def require_name(self, event: Any) -> str:
        """The metric's name at `event`, or a `MetricNotFoundError` that lists the known ones."""
        if found := self.find_name(event):
            return found
        values = self.latest_values(event)
        names = dict.fromkeys([*values, *(values.expected.to_come(values) if isinstance(values, Metrics) else ())])
        if self.wanted is not None and is_validation(self.wanted) and names and all(map(_is_of_training, names)):
            raise MetricNotFoundError(
                f"{self.subject} watches {self.wanted!r}, which is not reported.\nReported: {', '.join(names)}. "
                f"Validate, or if it comes only at some rows, pass metric_names=[{self.wanted!r}]."
            )
        if self.wanted is not None:
            raise not_reported(f"{self.subject} watches", self.wanted, names)
        if not names:
            raise MetricNotFoundError(f"{self.subject} has nothing to watch: no metric is reported.")
        raise MetricNotFoundError(
            f"{self.subject} has nothing to watch: it takes {', '.join(names)} for clocks, counters or rates. "
            "Name the metric that you mean."
        )

    def _candidates(self, values: Mapping[str, Any], expected: ExpectedMetrics) -> list[str]:
        """A resumed monitor keeps its metric, so the names that it had seen and left aside are not among them."""
        first_rows = values.first_rows if isinstance(values, Metrics) else {}
        names = dict.fromkeys([*values, *expected.to_come(values)])
        return [name for name in names if name == self.found or first_rows.get(name, math.inf) > self.checked_row]

    def _best_among(self, names: Collection[str], expected: ExpectedMetrics, loss_fn: Any) -> str | None:
        sources = [name for name, source in expected.objects.items() if source is self.metric]
        if not sources and self.metric is not None and self.metric is loss_fn:
            sources = ["loss"]
        if sources and f"val_{sources[0]}" not in names:  # with named validation sets, it is the first set's
            in_sets = [name for name in names if name.startswith("val_") and name.endswith(f"_{sources[0]}")]
            sources = in_sets or sources
        return find_metric(sources[0] if sources else self.wanted, names, expected.awaits_validation)

    def _gives_way_to(self, name: str) -> bool:
        return self.found is None or name == self.wanted or (is_validation(name) and not is_validation(self.found))


def _is_of_training(name: str) -> bool:
    return read(name).split == "train"
