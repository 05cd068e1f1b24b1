"""Which parameters have not changed since the run began. `requires_grad=False` does not prove it."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from attrs import define

from hooklib.backend import trees
from hooklib.backend.wrappers import folding_modules, is_a, is_module, is_sharded, named_parameters, reshard
from hooklib.core.errors import CheckpointError

_PROBES = 3  # in how many of the first updates the values themselves are looked at
_WIDTH = 4096  # of the table of words whose rows and columns are summed


@define(eq=False)
class _Entry:
    parameter: Any
    names: list[str]  # several, if it is tied
    checksum: str
    stamp: object  # which moves with most writes, but not with one through `.data`
    is_vouched_for: bool  # never to change, so that no copy of it is kept
    is_as_built: bool = True  # whether the user's code gives a new model this very value


class Frozen:
    """Hooks get it as `event.access.frozen`, and need neither copy nor average what it names.

    Once anyone relies on that, it keeps one copy of each, unless it is a PEFT model's base or the user vouches for it.

    Args:
        modules: Gives the modules in `state=`, by the prefixes of their names.
        all_stay: Whether the user vouches for all that is frozen, as with `save_frozen=False`.
    """

    def __init__(self, model: Any, modules: Callable[[], Mapping[str, Any]], all_stay: bool) -> None:
        self._modules = modules
        self._all_stay = all_stay
        self.is_relied_on = False  # by a copy or an average that leaves these out
        self._model = model
        self._entries: list[_Entry] = []
        self._names: frozenset[str] = frozenset()
        self._ever: frozenset[str] | None = None  # the names at the start
        self._originals: dict[str, Any] = {}
        self._probes = _PROBES
        self._is_unchanging = False

    def names(self, *, thorough: bool = True) -> frozenset[str]:
        """Those that are still unchanged. Unless it is `thorough`, it reads no values but in the first few calls."""
        is_the_first = not self.is_relied_on
        self.is_relied_on = True
        if thorough or self._probes or is_the_first:
            self._probes -= bool(self._probes) and not thorough
            self._compare()
        else:
            self.quick_check()
        if is_the_first:
            self._keep_originals()
        return self._names

    def changed(self) -> frozenset[str]:
        """Those that were frozen at the start, and are no longer as they were."""
        self._compare()
        return (self._ever or frozenset()) - self._names

    def original(self, name: str) -> Any:
        """The value that a parameter of this `name` had while it was frozen, or None if that is lost."""
        return self._originals.get(name)

    def completed(self, weights: Mapping[str, Any], keeper: str) -> dict[str, Any]:
        """The model's `weights` that `keeper` once copied, with those that it left out and that changed since."""
        missing = sorted((self.changed() & named_parameters(self._model, aliases=True).keys()) - weights.keys())
        if lost := [name for name in missing if name not in self._originals]:
            raise lost_weights(keeper, lost)
        return {**weights, **{name: self._originals[name] for name in missing}}

    def begin(self) -> None:
        if self._ever is None:
            folding = [module for part in self._parts().values() for module in folding_modules(part)]
            moving = {parameter for module in folding for parameter in module.parameters(recurse=False)}
            candidates = self._candidates().items()
            self._take({name: None for name, one in candidates if not one.requires_grad and one not in moving})

    def quick_check(self) -> None:
        """Before an update, so that a parameter which has been unfrozen is copied while it has its value."""
        suspects = [
            entry for entry in self._entries if entry.parameter.requires_grad or _stamp(entry.parameter) != entry.stamp
        ]
        if suspects:
            self._drop([entry for entry in suspects if self._has_left(entry)])

    @contextmanager
    def unchanging(self) -> Iterator[None]:
        """A context in which nothing changes, so that one look serves all who ask."""
        was_unchanging = self._is_unchanging
        self._compare()
        self._is_unchanging = True
        try:
            yield
        finally:
            self._is_unchanging = was_unchanging

    def as_built(self) -> set[str]:
        return {name for entry in self._entries if entry.is_as_built for name in entry.names}

    def state_dict(self) -> dict[str, str]:
        return {name: entry.checksum for entry in self._entries for name in entry.names}

    def differing(self, saved: Mapping[str, str]) -> list[str]:
        """The names under which the model has not the value of this checksum."""
        parameters = self._candidates() if saved else {}
        return [
            name
            for name, checksum in saved.items()
            if name not in parameters or _checksum(parameters[name]) != checksum
        ]

    def load_state_dict(self, saved: Mapping[str, str] | None, not_as_built: list[str], has_copies: bool) -> None:
        """After the weights have been loaded. Format version 1 has None. `has_copies` that leave these out."""
        self._originals = {}
        self._probes = _PROBES if saved is None else 0
        self._ever = None
        self.is_relied_on = self.is_relied_on or has_copies
        if saved is not None:
            self._take(saved)
        else:
            self.begin()
        for entry in self._entries:
            entry.is_as_built = saved is not None and not set(entry.names).intersection(not_as_built)

    def _parts(self) -> dict[str, Any]:
        return {"": self._model, **self._modules()} if is_module(self._model) else {}

    def _candidates(self) -> dict[str, Any]:
        parts = self._parts()
        for module in parts.values():
            reshard(module)
        return {
            prefix + name: parameter
            for prefix, module in parts.items()
            for name, parameter in named_parameters(module, aliases=True).items()
            if _has_a_checksum(parameter)
        }

    def _take(self, checksums: Mapping[str, str | None]) -> None:
        parameters = self._candidates() if checksums else {}
        bases = {id(one) for module in self._parts().values() for one in _peft_base(module)} if checksums else set()
        entries: dict[int, _Entry] = {}
        for name in filter(parameters.__contains__, checksums):
            parameter = parameters[name]
            if id(parameter) not in entries:
                is_vouched_for = self._all_stay or id(parameter) in bases
                entries[id(parameter)] = _Entry(parameter, [], _checksum(parameter), _stamp(parameter), is_vouched_for)
            entries[id(parameter)].names.append(name)
        self._entries = [entry for entry in entries.values() if checksums[entry.names[0]] in (None, entry.checksum)]
        self._ever = frozenset(checksums)
        self._drop([])
        if self.is_relied_on:
            self._keep_originals()

    def _keep_originals(self) -> None:
        for entry in self._entries:
            if not entry.is_vouched_for:
                self._keep_original(entry)

    def _compare(self) -> None:
        if self._is_unchanging or not self._entries:
            return
        parameters = self._candidates()
        for entry in self._entries:
            entry.parameter = parameters.get(entry.names[0], entry.parameter)  # it may have been replaced
        self._drop([entry for entry in self._entries if entry.names[0] not in parameters or self._has_left(entry)])

    def _has_left(self, entry: _Entry) -> bool:
        is_unchanged = _checksum(entry.parameter) == entry.checksum
        entry.stamp = _stamp(entry.parameter)
        if is_unchanged and entry.parameter.requires_grad and self.is_relied_on:
            self._keep_original(entry)
        return entry.parameter.requires_grad or not is_unchanged

    def _keep_original(self, entry: _Entry) -> None:
        from hooklib.backend.weights import copy_of

        if entry.names[0] not in self._originals:
            self._originals |= dict.fromkeys(entry.names, copy_of(entry.parameter))

    def _drop(self, changed: list[_Entry]) -> None:
        self._entries = [entry for entry in self._entries if entry not in changed]
        names = frozenset(self.state_dict())
        if names != self._names:  # otherwise it stays the same object, which is quick to compare
            self._names = names


def lost_weights(keeper: str, names: list[str]) -> CheckpointError:
    return CheckpointError(
        f"The copy of {keeper} lacks {', '.join(names[:3])}, which was frozen, and then changed without an optimizer. "
        "Copies leave out a PEFT model's base, and all that is frozen under save_frozen=False. To have it kept, "
        "leave requires_grad on for it, and keep it out of the optimizer."
    )


def _peft_base(model: Any) -> list[Any]:
    """The parameters of the PEFT models in `model`, but for their adapters."""
    tuned = [module for module in model.modules() if "peft_config" in vars(module) or is_a(module, "PeftModel")]
    layers = [layer for module in tuned for layer in module.modules() if hasattr(layer, "adapter_layer_names")]
    holders: list[Any] = [getattr(layer, name, None) for layer in layers for name in layer.adapter_layer_names]
    adapters = {id(parameter) for holder in filter(is_module, holders) for parameter in holder.parameters()}
    return [parameter for module in tuned for parameter in module.parameters() if id(parameter) not in adapters]


def _stamp(parameter: Any) -> object:
    """A shard has none, since the ranks must all come to look at it together."""
    return None if is_sharded(parameter) else (parameter._version, parameter.data_ptr())


def _has_a_checksum(tensor: Any) -> bool:
    import torch

    if torch.nn.parameter.is_lazy(tensor) or tensor.layout != torch.strided or tensor.is_quantized:
        return False
    return tensor.device.type in ("cpu", "cuda", "mps") and (is_sharded(tensor) or type(tensor.data) is torch.Tensor)


def _checksum(tensor: Any) -> str:
    """Summed where the tensor is, and the same on any device. For a sharded one, all ranks must ask together."""
    import torch

    whole = tensor.data
    if is_sharded(whole):
        whole = whole.to(whole.device_mesh.device_type).full_tensor()
    flat = whole.contiguous().reshape(-1)
    if flat.storage_offset() * flat.element_size() % 4:
        flat = flat.clone()
    raw = flat.view(torch.uint8)
    size = len(raw) // (4 * _WIDTH) * (4 * _WIDTH)
    table = raw[:size].view(torch.int32).view(-1, _WIDTH) if size else None
    sums = [] if table is None else [table.sum(axis, dtype=torch.int32) for axis in (0, 1)]
    return trees.fingerprint([str(whole.dtype), *whole.shape, *sums, raw[size:]])[:16]
