"""What `EMA` and `SWA` share: an average that follows the model, and is swapped in for validation."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from hooklib import tensors
from hooklib.core import checks
from hooklib.core.events import (
    ModelReady,
    RunResumed,
    TrainingEvent,
)
from hooklib.core.hooks.hook import TrainerHook
from hooklib.core.transformers.payload import around
from hooklib.core.transformers.routing import on


class WeightAverage(TrainerHook):
    """Keeps an average of the weights, in at least fp32, and swaps it in for validation."""

    decides = ()
    changes_weights = True
    rolls_back = True
    _model: Any = None
    _access: Any = None
    _is_sharded = False
    _is_rare = False  # whether it averages so seldom that it can look at the frozen parameters' values each time
    _frozen: frozenset[str] = frozenset()  # the parameters that are their own average
    buffers = False  # whether it averages those too
    _constant: frozenset[str] = frozenset()  # the buffers that cannot be averaged
    _layout: list[tuple[Any, ...]] | None = None  # of the parameters, when they were last looked at

    _average: dict[str, Tensor]
    _live: dict[str, Tensor]

    def __init__(self) -> None:
        self.reset()

    def averaged_model(self) -> nn.Module:
        """A copy of the model with the average as its weights, in eval mode."""
        if not self._average or self._model is None:
            raise ValueError(f"{self!r} has not started averaging yet.")
        if tensors.sharded_modules(self._model):
            raise ValueError("A sharded model cannot be copied. Use load_weights(checkpoint, averaged=True).")
        self._follow_the_model()
        self._mend_the_buffers()
        if self._access.scored:
            self._access.scored.lend()
        with self._swapped_in(self._average):
            model = _copy_of(tensors.bare_model(self._model))
        return model.eval()

    def state_dict(self) -> dict[str, Any]:
        self._follow_the_model()
        return {"count": self.count, "average": dict(self._average)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.count = state["count"]
        self._average = clones(state["average"])
        self._forget_the_parameters()

    def reset(self) -> None:
        self._constant = frozenset()
        self.count = 0  # of the weights that went into the average
        self._average = {}
        self._forget_the_parameters()

    @on(ModelReady, RunResumed)
    def _set_up(self, event: TrainingEvent) -> None:
        self._model = checks.has_a_model(self, event)
        self._access = event.access
        tensors.reshard(self._model)
        self._layout = None
        if self._average:
            self._follow_the_model()
        else:
            self._publish({})

    @around("validation", optional=True)
    @contextmanager
    def _validate_the_average(self, event: TrainingEvent) -> Iterator[None]:
        scored = event.access.scored
        published = self._access.averaged_weights
        outer_hidden = scored.hidden if scored else {}  # by an average that comes earlier in the list
        outer = dict(published) if outer_hidden else {}
        self._follow_the_model()
        self._mend_the_buffers()
        average = self._to_validate(event)
        self._publish(average)
        with self._swapped_in(average) as hidden:
            published.update(outer | published)
            try:
                if scored:
                    scored.hidden = hidden | outer_hidden
                yield
            finally:
                if scored:
                    scored.hidden = outer_hidden

    def _forget_the_parameters(self) -> None:
        self._live = {}
        self._layout = None

    def _follow_the_model(self, thorough: bool = True) -> None:
        """A parameter keeps its average under a new name, as after pruning. One that is new starts its own."""
        if self._model is None:
            return
        frozen = self._access.frozen.names(thorough=thorough)
        if frozen == self._frozen and self._layout and self._is_sharded:  # fully_shard swaps its parameters as it goes
            return
        buffers = self._model.named_buffers() if self.buffers else ()
        layout = [(name, *_layout_of(tensor)) for name, tensor in [*self._model.named_parameters(), *buffers]]
        if layout == self._layout and frozen == self._frozen:
            return
        was_frozen = self._frozen
        self._frozen = frozen
        self._layout = layout
        self._is_sharded = bool(tensors.sharded_modules(self._model))
        old_names = {parameter: name for name, parameter in self._live.items()}
        tensors.reshard(self._model)
        named = tensors.named_parameters(self._model).items()
        floating = {name: p for name, p in named if p.is_floating_point() or p.is_complex()}
        self._live = {
            name: p for name, p in floating.items() if name not in frozen or name in self._average
        } or floating
        if self.buffers:
            averaged = self._buffers_to_average()
            if old_names:  # a buffer goes by its name, since a module may replace it at each pass
                old_names |= {buffer: name for name, buffer in averaged.items()}
            self._live |= averaged
        if self._average:
            self._average = self._carried_over(old_names or {p: name for name, p in self._live.items()}, was_frozen)
        self._publish(self._average)

    def _buffers_to_average(self) -> dict[str, Tensor]:
        """Those that checkpoints hold. One that is not finite, such as a mask, has no average."""
        named = tensors.named_buffers(self._model).items()
        filled = {name: b for name, b in named if not nn.parameter.is_lazy(b) and b.layout == torch.strided}
        floating = {name: b for name, b in filled.items() if b.is_floating_point() and b.element_size() > 1}
        if self._average and not floating.keys() & self._average.keys():
            return {}  # an average goes on as it was begun, since the run's values so far are its scores
        if new := floating.keys() - self._average.keys() - self._constant:
            stored = tensors.keys_by_name(self._model)
            self._constant |= {name for name in new if name not in stored or not floating[name].isfinite().all()}
        return {name: buffer for name, buffer in floating.items() if name not in self._constant}

    def _mend_the_buffers(self) -> None:
        """An entry that has become infinite, as in a mask that is filled later, takes the live value."""
        for name in tensors.named_buffers(self._model).keys() & self._average.keys():
            mean = self._average[name]
            mean.copy_(torch.where(mean.isfinite(), mean, self._live[name].to(mean.dtype)))

    def _carried_over(self, old_names: Mapping[Tensor, str], was_frozen: frozenset[str]) -> dict[str, Tensor]:
        average = {}
        new = []
        for name, parameter in self._live.items():
            old = self._average.get(old_names.get(parameter, ""))
            if old is None and name in was_frozen:
                old = self._access.frozen.original(name)
            if old is None or old.shape != parameter.shape:
                average[name] = _precise_copy(parameter)
                new.append(name)
            else:
                average[name] = tensors.sharded_like(parameter, old).to(
                    parameter.device, _precise(parameter.dtype), copy=True
                )
        if new:
            self._add_new(new)
        return average

    def _add_new(self, names: list[str]) -> None:
        """A moving average soon forgets how it started."""

    def _to_validate(self, event: TrainingEvent) -> dict[str, Tensor]:
        return self._average

    def _add(self, share: float, event: TrainingEvent) -> None:
        if self._model is None:  # called by hand, outside a run
            self._set_up(event)
        self._follow_the_model(thorough=self._is_rare)
        starting = not self._average
        self._average = self._mixed(self._average, share)
        self.count += 1
        if starting:
            self._publish(self._average)

    @torch.no_grad()
    def _mixed(self, average: dict[str, Tensor], share: float) -> dict[str, Tensor]:
        """`average`, moved in place by `share` of the way to the live weights; a copy of them if it is empty."""
        if not average:
            return {name: _precise_copy(parameter) for name, parameter in self._live.items()}
        live = [
            p if p.dtype == mean.dtype else p.to(mean.dtype)
            for p, mean in zip(self._live.values(), average.values(), strict=True)
        ]
        for means, values in tensors.foreach_groups(average.values(), live):
            torch._foreach_lerp_(means, values, share)
        return average

    @contextmanager
    def _swapped_in(self, average: dict[str, Tensor]) -> Iterator[dict[str, Tensor]]:
        """Gives the live values, by name. Beside those that it averages, `average` may name other buffers."""
        if not average:
            yield {}
            return
        named = tensors.named_buffers(self._model) | self._live
        targets = [named[name] for name in average]
        with tensors.swapped_in(self._model, targets, list(average.values())) as hidden:
            yield self._by_key(dict(zip(average, hidden, strict=True)))

    def _publish(self, average: Mapping[str, Tensor]) -> None:
        """Tell `restore_best` and checkpoints what stands in for the weights."""
        self._access.averaged_weights.clear()
        self._access.averaged_weights.update(self._by_key(average))

    def _by_key(self, values: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Under their keys in the state dict, of which a tied weight has several."""
        if not values:
            return {}
        model = self._model
        named = tensors.named_parameters(model, aliases=True) | tensors.named_buffers(model, aliases=True)
        by_tensor = {named[name]: value for name, value in values.items() if name in named}
        keys = tensors.keys_by_name(model)
        return {key: by_tensor[named[name]] for name in keys if named[name] in by_tensor for key in keys[name]}

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_model": None, "_access": None, "_live": {}, "_layout": None, "_frozen": frozenset()}


def _copy_of(model: nn.Module) -> nn.Module:
    """What a module has computed from its parameters, as `weight_norm` does, cannot be copied with its graph."""
    held = [value for module in model.modules() for value in vars(module).values() if isinstance(value, Tensor)]
    return copy.deepcopy(model, {id(value): value.detach().clone() for value in held if not value.is_leaf})


def _layout_of(parameter: Tensor) -> tuple[Any, ...]:
    shape = None if nn.parameter.is_lazy(parameter) else parameter.shape
    return id(parameter), shape, parameter.dtype, parameter.device


def _precise(dtype: torch.dtype) -> torch.dtype:
    if dtype.is_complex:
        return torch.promote_types(dtype, torch.complex64)
    return dtype if dtype == torch.float64 else torch.float32


def clones(named: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {name: tensor.clone() for name, tensor in named.items()}


def _precise_copy(parameter: Tensor) -> Tensor:
    return parameter.detach().to(_precise(parameter.dtype), copy=True)
