"""A run's weights: those of its model, of the modules in `state=`, and its optimizers' other parameters."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from typing import Any

from attrs import define, field, frozen

from hooklib.backend import trees, weights
from hooklib.backend.frozen import lost_weights
from hooklib.backend.wrappers import outside_parameters, reshard


@define
class WeightsCopy:
    """What `restore_best`, `SaveBest`, snapshots and `find_lr` keep of one moment."""

    model: dict[str, Any]  # by the keys of its state dict
    outside: Mapping[int, Any] = field(factory=dict)  # the optimizers' other parameters, by their place
    modules: dict[str, Any] = field(factory=dict)  # the same as `model`, each key after its module's prefix

    @classmethod
    def of(cls, stored: Mapping[str, Any], model: dict[str, Any]) -> WeightsCopy:
        """From `model`, and what `others` gave."""
        return cls(model, stored.get("outside", {}), dict(stored.get("modules", {})))

    def others(self) -> dict[str, Any]:
        """What it has beside the model's, to be stored."""
        return {key: part for key, part in {"outside": self.outside, "modules": self.modules}.items() if part}


@frozen(eq=False)
class RunWeights:
    """A copy leaves out what `frozen` names. If that changes later, the copy gets its earlier value from there.

    Args:
        modules: Gives the modules in `state=`, by the prefixes of their names.
        earlier: The other parameters of earlier phases' optimizers, which keep their places in copies.
    """

    model: Any
    optimizers: Any = None
    frozen: Any = None
    modules: Callable[[], Mapping[str, Any]] = dict
    earlier: dict[int, Any] = field(factory=dict)

    def take(self, replacements: Mapping[str, Any] | None = None) -> WeightsCopy:
        """`replacements` stand in for the model's tensors of their names, as an average does."""
        model = self.model
        reshard(model)
        with weights.preserved_folds(model), weights.unfolded(model):
            keys = self._keys()
            leaving = _as_keys(self.frozen.names() if self.frozen else (), keys)
            replaced = {key: value for name, value in (replacements or {}).items() for key in keys.get(name, [name])}
            of_the_model = weights.copy_weights(model, replaced, leaving=leaving)
        others = self.others()
        outside = {index: weights.copy_of(parameter) for index, parameter in others.outside.items()}
        modules = {key: weights.copy_of(value) for key, value in others.modules.items() if key not in leaving}
        return WeightsCopy(of_the_model, outside, modules)

    def others(self) -> WeightsCopy:
        """The very tensors that are not the model's."""
        modules = self.modules()
        shared = set(map(weights.identity_of, weights.state(self.model).values())) if modules else set()
        entries = {
            prefix + key: value
            for prefix, module in modules.items()
            for key, value in weights.state(module).items()
            if weights.identity_of(value) not in shared
        }
        return WeightsCopy({}, self._outside(), entries)

    def identities(self, names: Collection[str]) -> set[object]:
        """Of the tensors of these parameters, as state dicts have them."""
        keys = self.keys_of(names)
        return {weights.identity_of(value) for key, value in self.others().modules.items() if key in keys}

    def keys_of(self, names: Collection[str]) -> set[str]:
        return _as_keys(names, self._keys())

    def complete(self, copied: WeightsCopy) -> list[str]:
        """Add the earlier values of what was left out, and has changed since. Returns the names of those lost."""
        changed = self.frozen.changed() if self.frozen else ()
        if not changed:
            return []
        keys = self._keys()
        others = self.others().modules
        prefixes = tuple(self.modules())
        lost = []
        for name in sorted(keys.keys() & changed):
            is_the_models = not name.startswith(prefixes)
            part = copied.model if is_the_models else copied.modules
            missing = [key for key in keys[name] if key not in part and (is_the_models or key in others)]
            if missing and (original := self.frozen.original(name)) is not None:
                part.update(dict.fromkeys(missing, original))
            elif missing:
                lost.append(name)
        return lost

    def restore(self, copied: WeightsCopy, keeper: str) -> None:
        """If the model has changed so that the copy no longer fits, it raises `ValueError`, and loads nothing."""
        model = self.model
        reshard(model)
        if lost := self.complete(copied):
            raise lost_weights(keeper, lost)
        leaving = self.keys_of(self.frozen.names(thorough=False) if self.frozen else ())
        with weights.unfolded(model):
            weights.set_weights(model, copied.model, leaving=leaving)
        self.restore_others(copied)

    def restore_others(self, copied: WeightsCopy) -> None:
        for prefix, module in self.modules().items():
            own = {key.removeprefix(prefix): value for key, value in copied.modules.items() if key.startswith(prefix)}
            if own:
                reshard(module)
                weights.load(module, own, strict=False)
        for index, parameter in self._outside().items():
            if index in copied.outside:
                parameter.detach().copy_(weights.sharded_like(parameter, copied.outside[index]))

    def changed_since(self, copied: WeightsCopy) -> dict[str, Any]:
        """Copies of the model's tensors that are no longer as they were then."""
        now = self.take().model
        return {
            key: value
            for key, value in now.items()
            if key in copied.model and trees.fingerprint(value) != trees.fingerprint(copied.model[key])
        }

    def overwrite(self, values: Mapping[str, Any]) -> None:
        weights.load(self.model, values, strict=False)

    def use(self, optimizers: list[Any]) -> None:
        """A new phase's, in place of the list that it was given."""
        self.earlier.update(self._outside())
        self.optimizers[:] = optimizers

    def _outside(self) -> dict[int, Any]:
        known = set(self.earlier.values())
        start = max(self.earlier, default=-1) + 1
        present = outside_parameters(self.model, self.optimizers).items()
        return self.earlier | {start + index: parameter for index, parameter in present if parameter not in known}

    def _keys(self) -> dict[str, list[str]]:
        return {
            prefix + name: [prefix + key for key in keys]
            for prefix, module in {"": self.model, **self.modules()}.items()
            for name, keys in weights.keys_by_name(module).items()
        }


def _as_keys(names: Collection[str], keys: Mapping[str, list[str]]) -> set[str]:
    return {key for name in names for key in keys.get(name, [name])}
