"""A plot that grows while the run goes on."""

from __future__ import annotations

import base64
import io
import time
from typing import Any

from attrs import evolve

from hooklib.core import checks
from hooklib.core.errors import require, warn
from hooklib.core.events import MetricsKnown, ModelReady, RunCompleted, TrainingEvent
from hooklib.core.transformers.routing import on
from hooklib.monitors.choice import find_metric
from hooklib.monitors.extractor import MetricExtractor
from hooklib.reporting import plots
from hooklib.reporting.reporter import LiveOutput, Reporter, in_notebook


class LivePlot(Reporter):
    """Redraws the history's plot in place in a notebook.

    Args:
        metrics: The names of those to draw. By default, the losses.
        interval: The least number of seconds between two drawings.

    >>> LivePlot("val_loss", "val_accuracy")
    LivePlot('val_loss', 'val_accuracy')
    """

    _due = 0.0

    def __init__(self, *metrics: str, interval: float = 1.0) -> None:
        require("matplotlib", "matplotlib", "LivePlot")
        if not all(isinstance(metric, str) for metric in metrics):
            raise TypeError(f"LivePlot takes names, as in LivePlot('train_loss', 'val_loss'), not {metrics!r}.")
        self.metrics = metrics
        self.interval = checks.number("LivePlot's interval", interval)
        self._display = LiveOutput()
        self.parameters = {"metrics": metrics, "interval": interval}

    @on(ModelReady)
    def _open(self, event: ModelReady) -> None:
        self._remember_run(event)
        self._display = LiveOutput()
        self._due = 0.0
        if self._should_write(event) and not in_notebook():
            warn("LivePlot draws only in a notebook. Elsewhere, call history.plot() after the run.")

    @on(MetricsKnown)
    def _check_names(self, event: MetricsKnown) -> None:
        for extractor in map(MetricExtractor, self.metrics):
            extractor.subject = "LivePlot"
            extractor.require_name(event)

    def _report(self, row: dict[str, Any], event: TrainingEvent) -> None:
        history = event.access.history
        if time.monotonic() >= self._due and history is not None:
            self._draw(event, evolve(history, rows=[*history.rows[:-1], row]))

    @on(RunCompleted)
    def _close(self, event: RunCompleted) -> None:
        if self._should_write(event):
            self._draw(event, event.access.history)

    def _draw(self, event: TrainingEvent, history: Any) -> None:
        ready = [metric for metric in self.metrics if find_metric(metric, event.metrics)]
        if not in_notebook() or not (ready if self.metrics else event.metrics):
            return
        from matplotlib.figure import Figure

        began = time.monotonic()
        figure: Any = plots.draw_panels(history, ready, Figure).figure
        figure.savefig(picture := io.BytesIO(), format="png")
        self._display.show({"image/png": base64.b64encode(picture.getvalue()).decode(), "text/plain": repr(self)})
        now = time.monotonic()
        self._due = now + max(self.interval, 5 * (now - began))  # drawing must not crowd out training

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_display": LiveOutput()}
