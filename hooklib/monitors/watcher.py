"""What the hooks that follow a metric have in common."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from attrs import define, field, fields

from hooklib.core.events import MetricsKnown, MetricsReported
from hooklib.core.hooks.hook import TrainerHook
from hooklib.core.transformers.routing import on
from hooklib.monitors.conditions import Plateau
from hooklib.monitors.direction import Mode
from hooklib.monitors.monitor import MetricMonitor


@define(eq=False, repr=False, slots=False)
class Watcher(TrainerHook):
    """A hook around a `plateau` condition. Its arguments are those of `MetricMonitor` and `plateau`."""

    metric: Any = None
    _source_of_metrics: Any = field(default=None, alias="monitor")
    min_delta: float = 1e-8
    mode: Mode | None = field(default=None, kw_only=True)
    relative: bool = field(default=False, kw_only=True)

    trigger = (MetricsReported,)

    def __attrs_post_init__(self) -> None:
        self.parameters = given = {a.alias: getattr(self, a.name) for a in fields(type(self))}
        judging = ("metric", "monitor", "min_delta", "patience", "best_is", "filter_fn", "mode", "relative")
        self.monitor = MetricMonitor(**{name: given[name] for name in judging if name in given})
        counting = {name: given[name] for name in ("cooldown", "start_from_epoch") if name in given}
        self._plateau = Plateau(self.monitor, self.base_hook_name, **counting)
        self.declare_metric(self._plateau.metric_key)

    @on(MetricsKnown)
    def _names_known(self, event: MetricsKnown) -> None:
        self._plateau.check_name(event)

    def state_dict(self) -> dict[str, Any]:
        return self._plateau.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._plateau.load_state_dict(state)

    def reset(self) -> None:
        self._plateau.reset()

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.declare_metric(self._plateau.metric_key)  # which pickles of 0.1.0 lack
