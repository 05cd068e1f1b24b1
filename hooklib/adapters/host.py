"""How an adapter describes its host: what it sends and obeys, and how its learning rate is reached."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any, ClassVar

from attrs import field, frozen

from hooklib.core import checks
from hooklib.core import events as e
from hooklib.core.directives import actions_on
from hooklib.run.delivery import host as inside

_UPDATE_DIRECTIVES = ("skip_optimizer_step", "gradient_clip_norm", "disable_gradient_clipping", *actions_on("weights"))
_OPTIONAL_EVENTS = (*e.OPTIMIZER_EVENTS, e.BatchCompleted, *e.CHECKPOINT_EVENTS, "validation")
_OPTIONAL_DIRECTIVES = ("stop_after_step", "save_tags", "save_best", "end_epoch", *_UPDATE_DIRECTIVES)


def _listed(values: Iterable[Any]) -> tuple[Any, ...]:
    return (values,) if isinstance(values, str) else tuple(values)


@frozen
class Host:
    """What a framework can do for hooks. One that needs more is refused by name when training starts.

    Every host has the events of the run, of epochs and of rows. Rates can be changed if the `Bridge` can reach them.

    Args:
        name: What messages and `event.access.host` call it.
        sends: Further events: any of `Host.UPDATE_EVENTS`, `BatchCompleted`, `CheckpointSaving` and
            `CheckpointSaved`, and "validation" if the adapter opens that scope.
        obeys: Fields of a directive: "stop_after_step", "save_tags", "save_best", "end_epoch", and for a torch
            optimizer `Host.UPDATE_DIRECTIVES`, which are skips, clips and rollbacks.
        lacks: For an event or a field that it cannot offer, why, and what to do. This wins over the two above.
        clips_first: Whether it clips the gradients before the optimizer's step.
        reports: The metrics that it reports by itself and that a built-in measure would add too.

    >>> Host("my framework", sends=[hl.BatchCompleted]).obeys
    ('stop_after_step',)
    """

    UPDATE_EVENTS: ClassVar[tuple[type[e.TrainingEvent], ...]] = e.OPTIMIZER_EVENTS
    UPDATE_DIRECTIVES: ClassVar[tuple[str, ...]] = _UPDATE_DIRECTIVES

    name: str
    sends: tuple[Any, ...] = field(default=(), converter=_listed, kw_only=True)
    obeys: tuple[str, ...] = field(default=("stop_after_step",), converter=_listed, kw_only=True)
    lacks: Mapping[Any, str] = field(factory=dict, kw_only=True)
    clips_first: bool = field(default=False, kw_only=True)
    reports: tuple[str, ...] = field(default=(), converter=_listed, kw_only=True)

    def __attrs_post_init__(self) -> None:
        for action in self.obeys:
            checks.choice("An entry of obeys", action, _OPTIONAL_DIRECTIVES)
        for kind in self.sends:
            if kind not in _OPTIONAL_EVENTS:
                names = ", ".join(getattr(one, "__name__", repr(one)) for one in _OPTIONAL_EVENTS)
                raise ValueError(f"sends cannot list {kind!r}. Choose from: {names}.")


@frozen
class Rate:
    """The learning rate of a host that has no torch optimizer. Give it to a `Bridge` as its `optimizer`.

    Args:
        get: Gives the rate that the host would use now.
        set: Makes the host use another. Without it, hooks that change rates are refused.

    >>> settings = {"eta": 0.3}
    >>> Rate(lambda: settings["eta"], lambda lr: settings.update(eta=lr)).get()
    0.3
    """

    get: Callable[[], Any]
    set: Callable[[float], Any] | None = None


class RateHolder:
    """Stands for an optimizer with one group, whose rate is kept in step with the host's."""

    def __init__(self, rate: Rate, announces_updates: bool) -> None:
        self.announces_updates = announces_updates
        self._rate = rate
        self._in_host = self._given = float(rate.get())  # these differ if the host rounds what it is given
        self.param_groups: list[dict[str, Any]] = [{"params": [], "lr": self._given}]

    def pull(self) -> None:
        if (lr := float(self._rate.get())) != self._in_host:
            self._in_host = self._given = self.param_groups[0]["lr"] = lr

    def push(self, instead: float | None = None) -> None:
        lr = self.param_groups[0]["lr"] if instead is None else instead
        if self._rate.set and lr != self._given:
            self._rate.set(lr)
            self._given = lr
            self._in_host = float(self._rate.get())


def as_the_run_sees_it(host: Host, optimizer: Any, can_save: bool) -> inside.Host:
    lacks: dict[object, str] = {}
    if host.clips_first:
        lacks["disable_gradient_clipping"] = "it clips first. Turn its own clipping off"
    for action in _OPTIONAL_DIRECTIVES:
        if action not in host.obeys or (action.startswith("save") and not can_save):
            lacks[action] = "it offers no way to. Leave this hook out, or use hooklib.Trainer"
    if isinstance(optimizer, Rate):
        unseen = (*_UPDATE_DIRECTIVES, *e.OPTIMIZER_EVENTS[:-1], "scheduler_state_updates")
        lacks |= dict.fromkeys(unseen, "it has no torch optimizer. Leave this hook out, or use hooklib.Trainer")
        if optimizer.set is None:
            lacks |= dict.fromkeys(actions_on("rates"), "its learning rate cannot be set. Give it a plain number")
    return inside.Host(
        host.name,
        sends=host.sends,
        obeys={"end_epoch": (*e.OPTIMIZER_EVENTS, e.BatchCompleted)} if "end_epoch" in host.obeys else {},
        lacks=lacks | dict(host.lacks),
        advice="it keeps the step to itself. Use hooklib.Trainer for this hook",
        clips_first=host.clips_first,
        reports=host.reports,
    )
