"""Opening the pickles of earlier releases, which name modules and classes that have since moved or gone.

`install` makes each such module importable, with the names that pickles ask it for. Nothing else uses them.
"""

from __future__ import annotations

import functools
import importlib.util
import sys
from collections.abc import Collection, Iterator
from types import ModuleType
from typing import Any

from hooklib.core.events import TrainingEvent
from hooklib.core.hooks import pickling
from hooklib.core.hooks.builders import transformer
from hooklib.core.hooks.handlers import handlers
from hooklib.core.hooks.hook import DirectiveHook, Methods, TrainerHook, Transformer
from hooklib.core.hooks.pipe import Stage
from hooklib.core.hooks.state import StateTree
from hooklib.core.metrics import ExpectedMetrics
from hooklib.core.transformers import conditions, gates, payload, periodic, routing

_LayerStates = list[dict[str, Any]]  # of each layer of a pipe, from the outside in


class _OldStage(Stage):
    """It held the class of a layer with its options. Here each such class is a function that gives a transformer."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        build = state["build"]
        new = build if isinstance(build, Transformer) else _call(build)
        (stage,) = new._stages
        vars(self).update(vars(stage))


def _call(layer: functools.partial[Any]) -> Any:
    return (periodic.call_every if layer.func is periodic.CallEvery else layer.func)(**layer.keywords)


class _OldAround(payload.Around):
    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__class__ = payload.Around  # type: ignore[assignment]
        payload.Around.__init__(self, state["trigger"][0], state["wrapped"])


class _OldWrapStep(payload.WrapStep):
    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__class__ = payload.WrapStep  # type: ignore[assignment]
        vars(self).update(state, trigger=())


def _window(limits: dict[str, int], beyond: bool) -> Transformer:
    return gates.after(**limits) if beyond else gates.until(**limits)


def _routed(**options: Any) -> Transformer:
    match options:
        case {"trigger": [scope], "decides": ()}:
            return payload.around(scope, optional=options["optional"])
        case {"trigger": kinds}:
            return routing.on(*kinds, optional=options["optional"])
        case {"runs_after": [name]}:
            return routing.runs_after(name)
        case {"captures": names}:
            return routing.capture(*names)
    by_event = {kind: int(n) if n.is_integer() else n for kind, n in options["priorities"]}
    return routing.priority(by_event[TrainingEvent] if list(by_event) == [TrainingEvent] else by_event)


def _catch(types: tuple[type[BaseException], ...]) -> Transformer:
    return routing.catch() if types == (Exception,) else routing.catch(*types)


def _rebuild(stage: Stage, wrapped: TrainerHook, states: _LayerStates) -> TrainerHook:
    return _rebuild_group((stage, wrapped), states)


def _rebuild_group(recipe: tuple[Any, ...], states: _LayerStates) -> TrainerHook:
    build, *arguments = recipe
    hook: TrainerHook = (Transformer(build) if isinstance(build, Stage) else build)(*arguments)
    remaining = iter(states)
    for tree in _gate_trees(hook):
        if keys := tree.saved().keys():  # the layers that had no state, or lay within a user's, are passed over
            tree.load_state_dict(next(state for state in remaining if state.keys() == keys))
    return hook


def _gate_trees(hook: TrainerHook) -> Iterator[StateTree]:
    for handler in handlers(hook):
        if handler.gated:
            yield from (StateTree(gate.state) for gate in reversed(handler.gates))


# By module of 0.1.0, the names that were private. The public ones are still found under their names.
_PRIVATE: dict[str, dict[str, Any]] = {
    "core.chains": {"_handlers_group": Methods, "_rebuild_group": _rebuild_group},
    "core.composition": {"_Applying": transformer},
    "core.gates": {"_Once": gates.once, "_When": gates.when, "_Window": _window},
    "core.hooks": {"Constant": DirectiveHook},
    "core.layers": {"Stage": _OldStage, "_rebuild": _rebuild},
    "core.metrics": {"Catalog": ExpectedMetrics},
    "core.param_groups": {},
    "core.payload": {
        "_Around": _OldAround,
        "_MapBatch": payload.MapBatch,
        "_MapLoss": payload.MapLoss,
        "_WrapStep": _OldWrapStep,
    },
    "core.periodic": {},
    "core.questions": {
        "RunScope": "run",
        "EpochScope": "epoch",
        "BatchScope": "batch",
        "ValidationScope": "validation",
        "StepWrapping": "wrap_step",
    },
    "core.references": {"_bind": pickling.bound, "_undecorated": pickling.undecorated},
    "core.transformers": {
        "Routed": _routed,
        "_Catch": _catch,
        "_Named": routing.named,
        "_RankZero": routing.rank_zero_only,
    },
    "monitors.conditions": {"_Combined": conditions.Combined},
    "run.agreement": {},
    "run.history": {},
    "run.journal": {},
}


# By module of 0.2.0 that is gone, where its names are now.
_MOVED = {
    "backend.foreach": "backend.gradients",
    "backend.loaders": "backend.data.loaders",
    "backend.moving": "backend.devices",
    "backend.schedule_free": "backend.optimizers",
    "core.transformers.counting": "core.transformers.gates",
    "core.transformers.wrapping": "core.transformers.routing",
    "run.state.means": "core.metrics",
    "train.scoring.whole": "train.scores",
}


def install(public_names: Collection[str]) -> None:
    for path, private in _PRIVATE.items():
        name = f"hooklib.{path}"
        module = importlib.import_module(name) if importlib.util.find_spec(name) else _stand_in(name)
        vars(module)["__getattr__"] = functools.partial(_find, private, public_names)
    for old, new in _MOVED.items():
        vars(_stand_in(f"hooklib.{old}"))["__getattr__"] = functools.partial(_find_in, f"hooklib.{new}")


def _stand_in(name: str) -> ModuleType:
    return sys.modules.setdefault(name, ModuleType(name))


def _find(private: dict[str, Any], public_names: Collection[str], name: str) -> Any:
    if name in private:
        return private[name]
    if name == "Timing":
        return _find_in("hooklib.run.history.history", name)
    if name in public_names:
        return _find_in("hooklib", name)
    raise AttributeError(name)


def _find_in(module: str, name: str) -> Any:
    if name.startswith("__"):  # tools that look at every module must not make it import torch
        raise AttributeError(name)
    return getattr(importlib.import_module(module), name)
