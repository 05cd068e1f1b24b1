"""How an adapter describes its host: what it sends and obeys, and how its learning rate is reached."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from attrs import frozen

from hooklib.core import events as e
from hooklib.core.directives import actions_on
from hooklib.run.host import Host, Lacks

__all__ = ["Host", "Rate"]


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
        self.can_be_set = rate.set is not None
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

    @property
    def lacks(self) -> Lacks:
        """What a host with only a rate cannot offer."""
        unseen = (*Host.UPDATE_DIRECTIVES, *e.OPTIMIZER_EVENTS[:-1], "scheduler_state_updates")
        lacks: dict[object, str] = dict.fromkeys(
            unseen, "it has no torch optimizer. Leave this hook out, or use hooklib.Trainer"
        )
        if self._rate.set is None:
            lacks |= dict.fromkeys(actions_on("rates"), "its learning rate cannot be set. Give it a plain number")
        return lacks
