"""Saving, loading and resetting whatever holds state inside hooks."""

from __future__ import annotations

import copy
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from typing import Any, TypeVar

from hooklib.core.dispatch.handler import Handler
from hooklib.core.errors import warn

T = TypeVar("T")
GateStates = list[list[dict[str, Any]]]  # for each handler that gates reach, the state of each of its gates
STATE_METHODS = ("state_dict", "load_state_dict", "reset")


class Memory(dict[str, Any]):
    """The state of a gate."""

    def state_dict(self) -> dict[str, Any]:
        return dict(self)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.clear()
        self.update(state)

    def reset(self) -> None:
        self.clear()


class StateTree:
    """Objects with any of the state methods, as one. Their keys are stored, and survive a reordering of the hooks."""

    def __init__(self, branches: Mapping[str, Any], owner: str = "") -> None:
        self.branches = branches
        self.owner = owner

    def saved(self) -> dict[str, Any]:
        """The branches that have something to save."""
        return {key: branch for key, branch in self.branches.items() if _saves(branch)}

    def state_dict(self) -> dict[str, Any]:
        return {key: branch.state_dict() for key, branch in self.saved().items()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        branches = self.saved()
        where = f" in {self.owner}" if self.owner else ""
        for key in state:
            if key not in branches:
                warn(f"The saved state of {key}{where} has no hook to go to, and is left out.")
        for key, branch in branches.items():
            if key not in state:
                warn(f"There is no saved state for {key}{where}, so it starts afresh.")
                reset(branch)
                continue
            try:
                branch.load_state_dict(_unshared(state[key]))
            except Exception as error:
                error.add_note(f"while loading the state of {key}{where}")
                raise

    def reset(self) -> None:
        for branch in self.branches.values():
            reset(branch)


def reset(value: Any) -> None:
    if hasattr(value, "reset"):
        value.reset()


def state_in(wrapped: Any) -> dict[str, Any]:
    """A user's object as a branch, if it has any of the state methods."""
    return {"wrapped": wrapped} if any(hasattr(wrapped, name) for name in STATE_METHODS) else {}


def branches_of(handler: Handler) -> dict[str, Any]:
    """What holds the state of a handler and of its gates."""
    gates = [branch for gate in handler.gates[handler.gates_in_state :] for branch in gate.state.items()]
    return _numbered([*handler.state.items(), *gates])


def state_of(handlers: Iterable[Handler]) -> StateTree:
    """The state of each handler that has any, by its name and metric."""
    trees = []
    owners: set[int] = set()
    for handler in handlers:
        if handler.owner_state and id(handler.owner_state) not in owners:
            owners.add(id(handler.owner_state))
            trees.append(StateTree(handler.owner_state, handler.name))
        metric = handler.routing.metric
        key = f"{handler.name}({metric})" if metric else handler.name
        trees.append(StateTree(branches_of(handler), key))
    saved = _numbered((tree.owner, tree) for tree in trees if tree.saved())
    only_reset = {f"#{index}": tree for index, tree in enumerate(trees) if tree.branches and not tree.saved()}
    return StateTree(saved | only_reset)


def by_metric(saved: Mapping[str, Any], keys: Collection[str]) -> dict[str, Any]:
    """`saved`, under the `keys` of hooks that now name the metric that they watched, or no longer do."""
    renamed = dict(saved)
    for key in [key for key in keys if key not in saved]:
        name, _, metric = key.removesuffix(")").partition("(")
        for old in [old for old in renamed if old not in keys and old.partition("(")[0] == name]:
            watched = _watched(renamed[old])
            if any(one in (metric or "val_loss", f"val_{metric}") for one in watched):
                renamed[key] = renamed.pop(old)
                break
    return renamed


def _watched(state: Any) -> list[str]:
    """The metrics of the monitors in a saved state."""
    if not isinstance(state, Mapping):
        return []
    return (
        [state["metric_name"]]
        if "metric_name" in state
        else [name for part in state.values() for name in _watched(part)]
    )


def shared_state(handler: Handler) -> list[Any]:
    """The user's objects with state that every copy of this handler works on."""
    wrapped = [state["wrapped"] for state in (handler.owner_state, handler.state) if "wrapped" in state]
    predicates = [predicate for gate in handler.every_gate() for predicate in gate.predicates]
    return wrapped + [predicate for predicate in predicates if hasattr(predicate, "reset")]


def gate_states(handlers: Iterable[Handler]) -> GateStates:
    gated = [handler for handler in handlers if handler.gated]
    return [[copy.deepcopy(StateTree(gate.state).state_dict()) for gate in handler.gates] for handler in gated]


def load_gate_states(handlers: Iterable[Handler], states: GateStates) -> None:
    """The states may be those of a shorter pipe, and then go to the inner gates."""
    gated = [handler for handler in handlers if handler.gated]
    for handler, saved in zip(gated, states, strict=True):
        for gate, state in zip(handler.gates, saved, strict=False):
            StateTree(gate.state).load_state_dict(state)


def _saves(branch: Any) -> bool:
    return bool(branch.saved()) if isinstance(branch, StateTree) else hasattr(branch, "state_dict")


def _numbered(pairs: Iterable[tuple[str, T]]) -> dict[str, T]:
    """A dict in which equal keys are told apart by their order: `a`, `a#2`."""
    seen: Counter[str] = Counter()
    result = {}
    for key, value in pairs:
        seen[key] += 1
        result[key if seen[key] == 1 else f"{key}#{seen[key]}"] = value
    return result


def _unshared(state: Any) -> Any:
    """A copy of the containers in `state`, so that one state can be loaded twice."""
    if isinstance(state, dict):
        state = copy.copy(state)
        for key, value in state.items():
            state[key] = _unshared(value)
    return list(map(_unshared, state)) if type(state) is list else state
