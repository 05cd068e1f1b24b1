"""What the hooks that follow a metric have in common."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from attrs import Attribute, define, field, fields

from hooklib.core.events import MetricsKnown, MetricsReported
from hooklib.core.hooks.hook import TrainerHook
from hooklib.core.transformers.routing import on
from hooklib.monitors.conditions import Plateau
from hooklib.monitors.monitor import MetricMonitor
from hooklib.monitors.vocabulary import Mode

_JUDGING = ("metric", "monitor", "min_delta", "patience", "best_is", "filter_fn", "mode", "relative")
_COUNTING = ("cooldown", "start_from_epoch")
_FIXED = ("metric", "mode", "best_is")  # the values so far were judged by these


def takes_effect(hook: Any, attribute: Attribute[Any], value: Any) -> Any:
    """For `on_setattr`: hands a changed argument on to the monitor or the plateau, which work with it."""
    name = attribute.name
    if "_plateau" not in vars(hook) or value == getattr(hook, name):
        return value
    if name in _FIXED:
        raise AttributeError(
            f"Setting {name} would have no effect once {hook.base_hook_name} is built. "
            f"Build a new one with {name}={value!r}."
        )
    _plateau_of(hook.parameters | {name: value}, hook.base_hook_name)  # which checks it
    setattr(vars(hook)["_plateau" if name in _COUNTING else "monitor"], name, value)
    hook.parameters[name] = value
    return value


def _plateau_of(arguments: Mapping[str, Any], subject: str) -> Plateau:
    monitor = MetricMonitor(**{name: arguments[name] for name in _JUDGING if name in arguments})
    return Plateau(monitor, subject, **{name: arguments[name] for name in _COUNTING if name in arguments})


@define(eq=False, repr=False, slots=False)
class Watcher(TrainerHook):
    """A hook around a `plateau` condition. Its arguments are those of `MetricMonitor` and `plateau`."""

    metric: Any = field(default=None, on_setattr=takes_effect)
    _source_of_metrics: Any = field(default=None, alias="monitor")
    min_delta: float = field(default=1e-8, on_setattr=takes_effect)
    mode: Mode | None = field(default=None, kw_only=True, on_setattr=takes_effect)
    relative: bool = field(default=False, kw_only=True, on_setattr=takes_effect)

    trigger = (MetricsReported,)

    def __attrs_post_init__(self) -> None:
        self.parameters = {attribute.alias: getattr(self, attribute.name) for attribute in fields(type(self))}
        self._plateau = _plateau_of(self.parameters, self.base_hook_name)
        self.monitor = self._plateau.monitor
        self.declare_metric(self._plateau.metric_key)

    @property
    def counts_epochs(self) -> bool:  # type: ignore[override]
        return self._plateau.counts_epochs

    @on(MetricsKnown)
    def _names_known(self, event: MetricsKnown) -> None:
        self._plateau.check_name(event)

    def state_dict(self) -> dict[str, Any]:
        return self._plateau.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._plateau.load_state_dict(state)

    def reset(self) -> None:
        self._plateau.reset()

    def _hook_standing(self) -> list[str]:
        return [repr(self.monitor).removeprefix("<MetricMonitor of ")[:-1]] if self.monitor.history else []

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.declare_metric(self._plateau.metric_key)  # which pickles of 0.1.0 lack
