"""The state of the torch objects of a run: model, optimizers, schedulers and scaler."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import Any

from attrs import frozen

from hooklib.backend.wrappers import is_module, named_parameters, outside_parameters
from hooklib.core.errors import warn


def _with_own(model: Any, state: Mapping[str, Any]) -> Mapping[str, Any]:
    """The saved weights, with the model's own in place of the frozen ones that were left out."""
    from hooklib.backend import weights

    saved: Mapping[str, Any] = state["model"]
    if not state.get("left_out"):
        return saved
    own = weights.state(model)
    keys = weights.keys_by_name(model)
    return {key: own[key] for name in state["left_out"] for key in keys.get(name, ()) if key in own} | dict(saved)


@frozen
class TrainingState:
    model: Any
    optimizers: Mapping[str, Any]
    schedulers: Mapping[str, Any]
    scaler: Any

    def state_dict(self) -> dict[str, Any]:
        state: dict[str, Any] = {
            "optimizers": {name: self._describe(optimizer) for name, optimizer in self.optimizers.items()},
            "schedulers": {name: scheduler.state_dict() for name, scheduler in self.schedulers.items()},
            "scaler": self.scaler.state_dict() if self.scaler else None,
            "outside": {
                name: {
                    index: parameter.detach() for index, parameter in outside_parameters(self.model, optimizer).items()
                }
                for name, optimizer in self.optimizers.items()
            },
        }
        if is_module(self.model):
            from hooklib.backend import weights

            state["model"] = weights.state(self.model)
            self._add_evaluation_weights(state)
        return state

    def _add_evaluation_weights(self, state: dict[str, Any]) -> None:
        """Under a schedule-free optimizer, `model` gets the weights that are scored. Those that train lie beside."""
        from hooklib.backend import gradients, optimizers, weights

        named = named_parameters(self.model, aliases=True)
        for optimizer in filter(optimizers.is_schedule_free, self.optimizers.values()):
            if optimizers.is_training(optimizer):
                trained = set(gradients.parameters_of(optimizer))
                keys = weights.keys_by_name(self.model)
                live = {key: one for name, one in named.items() if one in trained for key in keys[name]}
                with optimizers.evaluation_weights(optimizer):
                    scored = {key: parameter.detach().clone() for key, parameter in live.items()}
                state.setdefault("training_weights", {}).update({key: one.detach() for key, one in live.items()})
                state["model"].update(scored)

    def mismatch(self, state: Mapping[str, Any], built: Mapping[str, int]) -> str | None:
        """Why this state cannot be loaded, if it cannot. `built` is how many groups each optimizer came with."""
        if is_module(self.model) and "model" not in state:
            return "it has no weights, since its run was given no model"
        if is_module(self.model):
            from hooklib.backend import weights

            if problem := weights.mismatch(self.model, _with_own(self.model, state)):
                return f"it is another model's: {problem}"
        for name, optimizer in self.optimizers.items():
            saved = state["optimizers"][name]
            if type(optimizer).__name__ != saved["type"]:
                return f"its optimizer is {saved['type']}, not {type(optimizer).__name__}"
            sizes = [len(group["params"]) for group in optimizer.param_groups][: max(len(saved["groups"]), built[name])]
            addable = all(name is not None for group in saved["groups"][len(sizes) :] for name in group)
            if sizes != list(map(len, saved["groups"][: len(sizes)])) or not addable:
                return "its optimizer has other parameter groups"
            for parameter, value in self._outside(name, state):
                if parameter.shape != value.shape:
                    return f"a parameter outside its model has the shape {(*value.shape,)}, not {(*parameter.shape,)}"
        return None

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if is_module(self.model):
            from hooklib.backend import optimizers, weights

            for optimizer in filter(optimizers.is_schedule_free, self.optimizers.values()):
                if "training_weights" in state:
                    optimizer.train()  # not all keep their mode in their state
            live = {**state["model"], **state.get("live_weights", {}), **state.get("training_weights", {})}
            weights.load(self.model, live, strict=not state.get("left_out"))
        for name, optimizer in self.optimizers.items():
            from hooklib.backend import optimizers

            optimizers.load(optimizer, state["optimizers"][name], self.model)
            self._load_outside(name, state)
        for name, scheduler in self.schedulers.items():
            scheduler.load_state_dict(copy.deepcopy(state["schedulers"][name]))
        if self.scaler and state["scaler"]:
            self.scaler.load_state_dict(state["scaler"])
        elif self.scaler or state["scaler"]:
            warn("Only one of the saved run and this one scales its loss, so the resume is not exact.")

    def _outside(self, name: str, state: Mapping[str, Any]) -> list[tuple[Any, Any]]:
        """Each of this optimizer's parameters outside the model, with its saved value."""
        saved = state.get("outside", {}).get(name, {})
        outside = outside_parameters(self.model, self.optimizers[name])
        return [(parameter, saved[index]) for index, parameter in outside.items() if index in saved]

    def _load_outside(self, name: str, state: Mapping[str, Any]) -> None:
        from hooklib.backend import weights

        for parameter, value in self._outside(name, state):
            parameter.detach().copy_(weights.sharded_like(parameter, value))

    def _describe(self, optimizer: Any) -> dict[str, Any]:
        named = named_parameters(self.model) if is_module(self.model) else {}
        names = {parameter: name for name, parameter in named.items()}
        groups = [[names.get(parameter) for parameter in group["params"]] for group in optimizer.param_groups]
        return {"type": type(optimizer).__name__, "groups": groups, "state": optimizer.state_dict()}
