"""The copies that `snapshot` takes, and `rollback` puts back."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from hooklib.backend import trees
from hooklib.backend.wrappers import is_module, optimized, outside_parameters, reshard
from hooklib.core.events import RunResumed
from hooklib.core.hooks.state import StateTree, state_of
from hooklib.run.delivery.sender import Sender
from hooklib.run.rates.optimizers import Optimizers
from hooklib.run.state.run_state import RunState

Tag = str | None

__tracebackhide__ = True


class Rollbacks:
    def __init__(self, state: RunState, sender: Sender, optimizers: Optimizers, model: Any) -> None:
        self.count = 0
        self._state = state
        self._sender = sender
        self._optimizers = [rates.optimizer for rates in optimizers]
        self._model = model
        self._copies: dict[Tag, dict[str, Any]] = {}
        self._followers: list[Callable[[], None]] = [state.measured.drop_non_finite]

    def follow(self, function: Callable[[], None]) -> None:
        """Have this called after each rollback."""
        self._followers.append(function)

    def carry_out(self) -> None:
        """What hooks have asked for: first a rollback, then snapshots."""
        back_to, tags = self._state.orders.pop_rollback_and_snapshots()
        for tag in back_to if is_module(self._model) else ():
            self._put_back(self._complete(tag))
        for tag in tags:
            if is_module(self._model):
                self._copies.pop(tag, None)  # first, so that there are never two
                self._copies[tag] = self._copy()
            self._state.note_snapshot(tag)

    def state_dict(self) -> list[list[Any]]:
        return [[tag, self._state.snapshot_steps[tag], self._complete(tag)] for tag in self._copies]

    def load_state_dict(self, saved: list[list[Any]]) -> None:
        self._copies = {tag: copied for tag, _, copied in saved}
        self._state.load_snapshot_steps({tag: step for tag, step, _ in saved})

    def _complete(self, tag: Tag) -> dict[str, Any]:
        copied = self._copies[tag]
        copied["model"] = self._sender.access.frozen.completed(copied["model"], "a snapshot")
        return copied

    def _copy(self) -> dict[str, Any]:
        from hooklib.backend import optimizer_state, weights

        frozen = self._sender.access.frozen
        reshard(self._model)
        with frozen.settled():
            return {
                "model": weights.copy_weights(self._model, leaving=frozen.names()),
                "outside": trees.tree_map(weights.copy_of, outside_parameters(self._model, self._optimizers)),
                "optimizers": list(map(optimizer_state.copy_state, self._optimizers)),
                "hooks": trees.tree_map(weights.copy_of, self._averages().state_dict()),
            }

    def _put_back(self, copied: Mapping[str, Any]) -> None:
        from hooklib.backend import gradients, optimizer_state, weights

        reshard(self._model)
        weights.set_weights(self._model, copied["model"], leaving=self._sender.access.frozen.names(thorough=False))
        for index, parameter in outside_parameters(self._model, self._optimizers).items():
            if index in copied["outside"]:
                parameter.detach().copy_(copied["outside"][index])
        for optimizer, state in zip(self._optimizers, copied["optimizers"], strict=True):
            optimizer_state.set_state(optimizer, state)
        gradients.drop_gradients(optimized(self._optimizers))  # they are those of the weights that are gone
        self._put_back_averages(copied["hooks"])
        self.count += 1
        for function in self._followers:
            function()

    def _averages(self) -> StateTree:
        handlers = [handler for handler in self._sender.table.handlers if handler.routing.rolls_back]
        trees_by_key = state_of(handlers).saved().items()
        return StateTree({key: tree.branches["wrapped"] for key, tree in trees_by_key if "wrapped" in tree.branches})

    def _put_back_averages(self, saved: Mapping[str, Any]) -> None:
        for key, hook in self._averages().branches.items():
            if key in saved:
                StateTree({key: hook}).load_state_dict({key: saved[key]})
            else:
                StateTree({key: hook}).reset()  # it has joined since
        names = {handler.name for handler in self._sender.table.handlers if handler.routing.rolls_back}
        self._sender.inform(RunResumed, tuple(one for one in self._sender.wants[RunResumed] if one.name in names))
