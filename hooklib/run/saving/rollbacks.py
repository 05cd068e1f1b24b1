"""The copies that `snapshot` takes, and `rollback` puts back."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from hooklib.backend import trees
from hooklib.backend.wrappers import is_module, optimized
from hooklib.core.directives import TrainingDirective
from hooklib.core.events import RunResumed
from hooklib.core.hooks.state import StateTree, state_of
from hooklib.run.optimizers import Optimizers
from hooklib.run.sender import Sender
from hooklib.run.state import RunState

if TYPE_CHECKING:
    from hooklib.backend.run_weights import WeightsCopy

Tag = str | None
_KEEPER = "a snapshot"
__tracebackhide__ = True


class _Copy(NamedTuple):
    weights: WeightsCopy
    optimizers: list[dict[int, Any]]
    hooks: dict[str, Any]  # the state of those that roll back


class Rollbacks:
    def __init__(self, state: RunState, sender: Sender, optimizers: Optimizers, model: Any) -> None:
        self.count = 0
        self._state = state
        self._sender = sender
        self._all_rates = optimizers
        self._model = model
        self._copies: dict[Tag, _Copy] = {}
        self._followers: list[Callable[[], None]] = [state.measured.drop_non_finite]

    @property
    def _optimizers(self) -> list[Any]:
        return [rates.optimizer for rates in self._all_rates]

    def start_a_phase(self) -> None:
        """The snapshots keep their weights, and get the new optimizers' state as it is now."""
        if self._copies:
            from hooklib.backend import optimizers

            fresh = list(map(optimizers.copy_state, self._optimizers))
            self._copies = {tag: copied._replace(optimizers=fresh) for tag, copied in self._copies.items()}

    def follow(self, function: Callable[[], None]) -> None:
        """Have this called after each rollback."""
        self._followers.append(function)

    def carry_out(self) -> None:
        """What hooks have asked for: first a rollback, then snapshots."""
        back_to, tags = self._state.pending.pop_rollback_and_snapshots()
        for tag in back_to if is_module(self._model) else ():
            self._put_back(self._copies[tag])
        for tag in tags:
            if is_module(self._model):
                self._copies.pop(tag, None)  # first, so that there are never two
                self._copies[tag] = self._copy()
            self._state.record_snapshot(tag)

    def way_back(self) -> Callable[[], None]:
        """A function that undoes what `carry_out` is about to do, and leaves it pending again."""
        pending = self._state.pending
        asked = TrainingDirective(rollback_tags=pending.rollback, snapshot_tags=tuple(pending.snapshots))
        copies = dict(self._copies)
        steps = dict(self._state.snapshot_steps)
        present = self._copy() if pending.rollback and is_module(self._model) else None
        gradients = {parameter: parameter.grad for parameter in optimized(self._optimizers)}

        def undo() -> None:
            if present:
                self._put_back(present)
                for parameter, gradient in gradients.items():
                    parameter.grad = gradient
            self._copies = copies
            self._state.load_snapshot_steps(steps)
            pending.take("", asked)

        return undo

    def state_dict(self) -> list[list[Any]]:
        return [[tag, self._state.snapshot_steps[tag], self._stored(tag)] for tag in self._copies]

    def load_state_dict(self, saved: list[list[Any]]) -> None:
        self._copies = {tag: _loaded(stored) for tag, _, stored in saved}
        self._state.load_snapshot_steps({tag: step for tag, step, _ in saved})

    def _stored(self, tag: Tag) -> dict[str, Any]:
        copied = self._copies[tag]
        self._sender.access.weights.complete(copied.weights)
        weights = {"model": copied.weights.model, "outside": {}} | copied.weights.others()
        return weights | {"optimizers": copied.optimizers, "hooks": copied.hooks}

    def _copy(self) -> _Copy:
        from hooklib.backend import optimizers, weights

        frozen = self._sender.access.frozen
        with frozen.unchanging():
            return _Copy(
                self._sender.access.weights.take(),
                list(map(optimizers.copy_state, self._optimizers)),
                trees.tree_map(weights.copy_of, self._averages().state_dict()),
            )

    def _put_back(self, copied: _Copy) -> None:
        from hooklib.backend import gradients, optimizers

        self._sender.access.weights.restore(copied.weights, _KEEPER)
        for optimizer, state in zip(self._optimizers, copied.optimizers, strict=True):
            optimizers.set_state(optimizer, state)
        gradients.drop_gradients(optimized(self._optimizers))  # they are those of the weights that are gone
        self._put_back_averages(copied.hooks)
        self.count += 1
        for function in self._followers:
            function()

    def _averages(self) -> StateTree:
        handlers = [handler for handler in self._sender.wants.handlers if handler.routing.rolls_back]
        trees_by_key = state_of(handlers).saved().items()
        return StateTree({key: tree.branches["wrapped"] for key, tree in trees_by_key if "wrapped" in tree.branches})

    def _put_back_averages(self, saved: Mapping[str, Any]) -> None:
        for key, hook in self._averages().branches.items():
            if key in saved:
                StateTree({key: hook}).load_state_dict({key: saved[key]})
            else:
                StateTree({key: hook}).reset()  # it has joined since
        names = {handler.name for handler in self._sender.wants.handlers if handler.routing.rolls_back}
        self._sender.inform(
            RunResumed, tuple(handler for handler in self._sender.wants[RunResumed] if handler.name in names)
        )


def _loaded(stored: Mapping[str, Any]) -> _Copy:
    from hooklib.backend.run_weights import WeightsCopy

    return _Copy(WeightsCopy.of(stored, stored["model"]), stored["optimizers"], stored["hooks"])
