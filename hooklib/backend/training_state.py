"""The state of the torch objects of a run: model, optimizers, schedulers and scaler."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import Any

from attrs import frozen

from hooklib.backend.wrappers import is_module, named_modules, named_parameters, outside_parameters
from hooklib.core.errors import warn


def switches(model: Any) -> dict[str, list[str]] | None:
    """Which parameters are frozen and which modules are in eval mode. A state dict holds neither."""
    if not is_module(model):
        return None
    return {
        "frozen": [name for name, parameter in named_parameters(model).items() if not parameter.requires_grad],
        "eval": [name for name, module in named_modules(model).items() if not module.training],
    }


def set_switches(model: Any, saved: Mapping[str, list[str]] | None, *, modes: bool) -> None:
    if saved is None or not is_module(model):
        return
    frozen_names = set(saved["frozen"])
    resting = set(saved["eval"])
    for name, parameter in named_parameters(model).items():
        parameter.requires_grad_(name not in frozen_names)
    if modes and "" not in resting:
        for name, module in named_modules(model).items():
            module.training = name not in resting


def _with_own(model: Any, state: Mapping[str, Any]) -> dict[str, Any]:
    """The saved weights, and the model's own in the place of those that were left out."""
    own = named_parameters(model, aliases=True)
    return {name: own[name] for name in state.get("left_out", ()) if name in own} | dict(state["model"])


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
                name: {index: parameter.detach() for index, parameter in outside_parameters(self.model, one).items()}
                for name, one in self.optimizers.items()
            },
        }
        if is_module(self.model):
            from hooklib.backend import weights

            state["model"] = weights.state(self.model)
            self._add_evaluation_weights(state)
        return state

    def _add_evaluation_weights(self, state: dict[str, Any]) -> None:
        """Under a schedule-free optimizer, `model` gets the weights that are scored. Those that train lie beside."""
        from hooklib.backend import gradients, schedule_free

        named = named_parameters(self.model, aliases=True)
        for optimizer in filter(schedule_free.is_schedule_free, self.optimizers.values()):
            if schedule_free.is_training(optimizer):
                own = set(gradients.parameters_of(optimizer))
                names = [name for name, parameter in named.items() if parameter in own]
                with schedule_free.evaluation_weights(optimizer):
                    scored = {name: named[name].detach().clone() for name in names}
                state.setdefault("training_weights", {}).update({name: named[name].detach() for name in names})
                state["model"].update(scored)

    def mismatch(self, state: Mapping[str, Any], built: Mapping[str, int]) -> str | None:
        """Why this state cannot be loaded, if it cannot. `built` is how many groups each optimizer came with."""
        if is_module(self.model) and "model" in state:
            from hooklib.backend import weights

            if problem := weights.mismatch(self.model, _with_own(self.model, state)):
                return f"it is another model's: {problem}"
        for name, optimizer in self.optimizers.items():
            saved = state["optimizers"][name]
            if type(optimizer).__name__ != saved["type"]:
                return f"its optimizer is {saved['type']}, not {type(optimizer).__name__}"
            own = [len(group["params"]) for group in optimizer.param_groups][: max(len(saved["groups"]), built[name])]
            addable = all(name is not None for group in saved["groups"][len(own) :] for name in group)
            if own != list(map(len, saved["groups"][: len(own)])) or not addable:
                return "its optimizer has other parameter groups"
            for parameter, value in self._outside(name, state):
                if parameter.shape != value.shape:
                    return f"a parameter outside its model has the shape {(*value.shape,)}, not {(*parameter.shape,)}"
        return None

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if is_module(self.model) and "model" in state:
            from hooklib.backend import schedule_free, weights

            for optimizer in filter(schedule_free.is_schedule_free, self.optimizers.values()):
                if "training_weights" in state:
                    optimizer.train()  # not all keep their mode in their state
            weights.load(
                self.model, {**state["model"], **state.get("training_weights", {})}, strict=not state.get("left_out")
            )
        elif is_module(self.model):
            warn("The saved run was given no model, so the weights are not restored.")
        for name, optimizer in self.optimizers.items():
            self._load_optimizer(optimizer, state["optimizers"][name])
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
        own = outside_parameters(self.model, self.optimizers[name])
        return [(parameter, saved[index]) for index, parameter in own.items() if index in saved]

    def _load_outside(self, name: str, state: Mapping[str, Any]) -> None:
        from hooklib.backend import weights

        for parameter, value in self._outside(name, state):
            parameter.detach().copy_(weights.sharded_like(parameter, value))

    def _describe(self, optimizer: Any) -> dict[str, Any]:
        named = named_parameters(self.model) if is_module(self.model) else {}
        names = {parameter: name for name, parameter in named.items()}
        groups = [[names.get(parameter) for parameter in group["params"]] for group in optimizer.param_groups]
        return {"type": type(optimizer).__name__, "groups": groups, "state": optimizer.state_dict()}

    def _load_optimizer(self, optimizer: Any, saved: Mapping[str, Any]) -> None:
        from hooklib.backend import gradients, trees, weights

        for names in saved["groups"][len(optimizer.param_groups) :]:  # groups that were added in mid-run
            named = named_parameters(self.model)
            optimizer.add_param_group({"params": [named[name] for name in names]})
        parameters = gradients.parameters_of(optimizer)
        state = trees.tree_map(lambda leaf: leaf.clone() if hasattr(leaf, "clone") else leaf, saved["state"])
        for index, entries in state["state"].items():
            entries.update({key: weights.sharded_like(parameters[index], value) for key, value in entries.items()})
        rates = [group.get("lr") for group in optimizer.param_groups]
        if len(optimizer.param_groups) > len(saved["groups"]):  # those that the user has added since stay as they are
            state["param_groups"] += optimizer.state_dict()["param_groups"][len(saved["groups"]) :]
        optimizer.load_state_dict(state)
        for group, rate in zip(optimizer.param_groups, rates, strict=True):
            if hasattr(rate, "fill_"):
                group["lr"] = rate.fill_(float(group["lr"]))
