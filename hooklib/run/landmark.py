"""What a resume must put back in order to run a part of the loop's body again."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from hooklib.backend import randomness
from hooklib.run.lifecycle import Lifecycle

Landmark = Mapping[str, Any]


def take(run: Lifecycle) -> Landmark:
    """The random streams and the generators in `state=`, and how far the schedulers and the groups have come."""
    return {
        "random": run.serializer.placement.capture_streams(),
        "generators": list(map(randomness.state_of, run.serializer.user_state.generators)),
        "schedulers": _counts_of_schedulers(run),
        "groups": {name: len(rates.optimizer.param_groups) for name, rates in run.optimizers.by_name.items()},
    }


def go_back_to(run: Lifecycle, landmark: Landmark) -> None:
    """Only the streams and the generators go back."""
    run.serializer.placement.restore_streams(landmark["random"])
    for generator, state in zip(run.serializer.user_state.generators, landmark["generators"], strict=False):
        randomness.set_state(generator, state)


def schedulers_have_moved(run: Lifecycle, since: Landmark | None) -> bool:
    return since is None or since["schedulers"] != _counts_of_schedulers(run)


def _counts_of_schedulers(run: Lifecycle) -> list[Any]:
    schedulers = [rates.torch.scheduler for rates in run.optimizers if rates.torch]
    counts = [getattr(holder, "last_epoch", None) for holder in [*schedulers, *run.serializer.user_state.stateful]]
    counts += [run.access.scaler.get_scale()] if run.access.scaler else []  # the only trace of a pass that overflowed
    return [float(count) for count in counts if count is not None]
