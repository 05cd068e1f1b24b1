"""Watching the updates of any loop through torch's global hooks, and keeping only their fingerprints."""

from __future__ import annotations

import random
import sys
import traceback
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from attrs import define, field
from torch import Tensor
from torch.nn.modules import module as modules
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from hooklib.backend import trees
from hooklib.backend.wrappers import local, optimized, with_closure

Streams = Mapping[str, object]  # a fingerprint of each global random stream


@define
class Update:
    """One optimizer's `step`."""

    weights: int  # before it
    is_first: bool  # whether no earlier update of this run had any of its parameters
    rates: list[float] = field(factory=list)
    data: str | None = None  # None if no module was seen to be called
    gradients: int = 0
    streams: Streams = field(factory=dict)  # once the gradients are there
    updated_weights: int = 0
    updated_streams: Streams = field(factory=dict)

    def has_the_effect_of(self, other: Update) -> bool:
        return self.gradients == other.gradients and self.updated_weights == other.updated_weights


class Break(Exception):
    """What breaks a run."""


class Swallowed(BaseException):
    """Ends a run that goes on after its break."""


class Breaker:
    """Raises in place of the update with this number."""

    def __init__(self, at: int) -> None:
        self.updates = 0
        self._at = at

    @property
    def has_raised(self) -> bool:
        return self.updates >= self._at

    @contextmanager
    def watching(self) -> Iterator[None]:
        with register_optimizer_step_pre_hook(torch.compiler.disable(self._before_step)):
            yield

    def _before_step(self, *_: Any) -> None:
        if _is_a_nested_step():
            return
        if self.has_raised:
            raise Swallowed
        self.updates += 1
        if self.has_raised:
            raise Break(f"check_resume breaks the run at update {self._at}.")


class Recorder:
    def __init__(self) -> None:
        self.updates: list[Update] = []
        self._inputs = _FirstInput()
        self._stepped: set[Tensor] = set()
        self._update: Update | None = None  # in hand

    @contextmanager
    def watching(self) -> Iterator[None]:
        with (
            register_optimizer_step_pre_hook(torch.compiler.disable(self._before_step)),
            register_optimizer_step_post_hook(torch.compiler.disable(self._after_step)),
            self._inputs.watching(),
        ):
            yield

    def _before_step(self, optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if _is_a_nested_step():
            return None
        parameters = optimized(optimizer)
        self._update = update = Update(_fingerprint(parameters), is_first=self._stepped.isdisjoint(parameters))
        self._stepped.update(parameters)

        def take_gradients() -> None:
            update.gradients = _fingerprint(parameter.grad for parameter in parameters)
            update.rates = [float(group.get("lr") or 0) for group in optimizer.param_groups]
            update.streams = _streams(parameters)

        def watched(closure: Callable[[], Any]) -> Callable[[], Any]:
            def call() -> Any:
                loss = closure()
                if not update.streams:
                    take_gradients()
                return loss

            return call

        changed = with_closure(args, kwargs, watched)
        if changed is None:
            take_gradients()
        return changed

    def _after_step(self, optimizer: Any, *_: Any) -> None:
        if _is_a_nested_step() or self._update is None:
            return
        parameters = optimized(optimizer)
        self._update.data = self._inputs.pop()
        self._update.updated_weights = _fingerprint(parameters)
        self._update.updated_streams = _streams(parameters)
        self.updates.append(self._update)
        self._update = None


class _FirstInput:
    """Of the first module that is called with gradients on. One in training mode goes before one that is not."""

    def __init__(self) -> None:
        self._modules: dict[bool, Any] = {}  # by mode
        self._inputs: dict[bool, str] = {}

    @contextmanager
    def watching(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(warnings.catch_warnings())
            warnings.filterwarnings("ignore", "Using `torch.compile.module.` when there are global hooks")
            stack.enter_context(modules.register_module_forward_pre_hook(self._before_call))
            handle = stack.enter_context(modules.register_module_forward_hook(self._after_call, with_kwargs=True))
            stack.callback(modules._global_forward_hooks_with_kwargs.pop, handle.id, None)  # the handle leaves that
            yield

    def pop(self) -> str | None:
        inputs = self._inputs
        self._modules = {}
        self._inputs = {}
        return inputs.get(True, inputs.get(False))

    def _before_call(self, module: Any, args: Any) -> None:
        if not torch.compiler.is_compiling() and torch.is_grad_enabled():
            self._modules.setdefault(module.training, module)

    def _after_call(self, module: Any, args: Any, kwargs: Any, output: Any) -> None:
        """Only this hook is given the keyword arguments."""
        mode = module.training
        if torch.compiler.is_compiling() or mode in self._inputs:
            return
        if self._modules.get(mode) is module:
            self._inputs[mode] = trees.fingerprint([args, kwargs])


def _is_a_nested_step() -> bool:
    """As of a subclass that calls `super().step()`, or of an optimizer that wraps another."""
    codes = (frame.f_code for frame, _ in traceback.walk_stack(sys._getframe()))
    return sum(code.co_qualname == "Optimizer.profile_hook_step.<locals>.wrapper" for code in codes) > 1


def _fingerprint(tensors: Iterable[Tensor | None]) -> int:
    """Two sums over the bits of each tensor, taken on its device, so that a change in a last place shows."""
    sums: dict[torch.device, list[Tensor]] = {}
    for tensor in tensors:
        if tensor is not None and not torch.nn.parameter.is_lazy(tensor):
            bits = _bits(tensor)
            sums.setdefault(bits.device, []).extend([bits.sum(dtype=torch.int32), (bits * bits).sum(dtype=torch.int32)])
    return hash(tuple(str(torch.stack(of_a_device).tolist()) for of_a_device in sums.values()))


def _bits(tensor: Tensor) -> Tensor:
    values: Tensor = local([tensor.detach()])[0]
    if values.layout != torch.strided:
        values = values.to_sparse_coo().coalesce().values()
    values = values.resolve_conj().reshape(-1).contiguous()
    return values.view({1: torch.int8, 2: torch.int16}.get(values.element_size(), torch.int32)).int()


def _streams(parameters: list[Tensor]) -> Streams:
    streams = {"Python": hash(random.getstate()[1]), "torch": trees.fingerprint(torch.get_rng_state())}
    if numpy := sys.modules.get("numpy"):
        streams["NumPy"] = trees.fingerprint(numpy.random.get_state(legacy=False))
    for device in {parameter.device for parameter in parameters if parameter.device.type != "cpu"}:
        if get_state := getattr(getattr(torch, device.type, None), "get_rng_state", None):
            streams[str(device)] = trees.fingerprint(get_state(device))
    return streams
