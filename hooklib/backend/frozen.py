"""Which parameters have not changed since the run began. `requires_grad=False` does not prove it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from attrs import define

from hooklib.backend import trees
from hooklib.backend.wrappers import is_module, is_sharded, named_parameters, reshard
from hooklib.core.errors import warn

_SPARE_BYTES = 32 * 2**20  # the smallest are copied up to this, so that they lose nothing if they change unannounced
_PROBES = 3  # in how many of the first updates the values themselves are looked at
_WIDTH = 4096  # of the table of words whose rows and columns are summed


@define(eq=False)
class _Entry:
    parameter: Any
    names: list[str]  # several, if it is tied
    checksum: str
    stamp: object  # which moves with most writes, but not with one through `.data`
    is_as_built: bool = True  # whether the user's code gives a new model this very value


class Frozen:
    """Hooks get it as `event.access.frozen`, and need neither copy nor average what it names."""

    def __init__(self, model: Any = None) -> None:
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
        self.is_relied_on = True
        if thorough or self._probes:
            self._probes -= not thorough
            self._compare()
        else:
            self.quick_check()
        return self._names

    def original(self, name: str) -> Any:
        """The value that a parameter of this `name` had while it was frozen, or None if that is lost."""
        return self._originals.get(name)

    def completed(self, weights: Mapping[str, Any], keeper: str) -> dict[str, Any]:
        """The `weights` that `keeper` once copied, with the parameters that it left out and that changed since."""
        still = self.names()
        missing = sorted((self._ever or frozenset()) - still - weights.keys())
        if not missing:
            return dict(weights)
        from hooklib.backend.weights import copy_of

        now = named_parameters(self._model, aliases=True)
        if lost := [name for name in missing if name not in self._originals and name in now]:
            warn(
                f"{', '.join(lost[:3])} began to change without requires_grad, so {keeper} has lost the earlier value, "
                "and takes the present one. To have it kept, leave requires_grad on, and keep it out of the optimizer."
            )
        found = {name: self._originals[name] for name in missing if name in self._originals}
        return {**weights, **found, **{name: copy_of(now[name]) for name in lost}}

    def begin(self) -> None:
        if self._ever is None:
            self._take({name: None for name, parameter in self._candidates().items() if not parameter.requires_grad})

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

    def load_state_dict(self, saved: Mapping[str, str] | None, not_as_built: list[str]) -> None:
        """After the weights have been loaded. Format version 1 has None."""
        self._originals = {}
        self._probes = _PROBES if saved is None else 0
        self._ever = None
        if saved is not None:
            self._take(saved)
            self.is_relied_on = bool(saved)
        else:
            self.begin()
        for entry in self._entries:
            entry.is_as_built = saved is not None and not set(entry.names).intersection(not_as_built)

    def _candidates(self) -> dict[str, Any]:
        if not is_module(self._model):
            return {}

        reshard(self._model)
        return {
            name: parameter
            for name, parameter in named_parameters(self._model, aliases=True).items()
            if _has_a_checksum(parameter)
        }

    def _take(self, checksums: Mapping[str, str | None]) -> None:
        parameters = self._candidates() if checksums else {}
        entries: dict[int, _Entry] = {}
        for name in filter(parameters.__contains__, checksums):
            if id(parameters[name]) not in entries:
                entries[id(parameters[name])] = _Entry(
                    parameters[name], [], _checksum(parameters[name]), _stamp(parameters[name])
                )
            entries[id(parameters[name])].names.append(name)
        self._entries = [entry for entry in entries.values() if checksums[entry.names[0]] in (None, entry.checksum)]
        self._ever = frozenset(checksums)
        self._drop([])
        room = _SPARE_BYTES
        for entry in sorted(self._entries, key=lambda entry: entry.parameter.numel()):
            room -= entry.parameter.numel() * entry.parameter.element_size()
            if room >= 0:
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
