"""Adding a row to a run's history."""

from __future__ import annotations

from collections.abc import Mapping
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

from hooklib.core.events import MetricsReported, ValidationCompleted
from hooklib.core.metrics import first_present, is_bookkeeping, is_validation, validation_names

if TYPE_CHECKING:
    from hooklib.run.lifecycle import Lifecycle

__tracebackhide__ = True


def as_number(name: Any, value: Any) -> float:
    """A reported value as a float. It may be a number, a NumPy scalar or a tensor of one element."""
    if not isinstance(name, str) or not name:
        raise TypeError(f"A metric's name must be text, not {name!r}.")
    if is_bookkeeping(name):
        raise ValueError(f"The run fills in {name!r} itself. Leave it out, or report it under another name.")
    try:
        number = value.item() if hasattr(value, "item") else value
        if not isinstance(number, str | bytes):
            return float(number)
    except (TypeError, ValueError, RuntimeError):
        pass
    what = f"has the shape {tuple(value.shape)}: report its mean" if hasattr(value, "shape") else f"is {value!r}"
    raise TypeError(f"The metric {name!r} must be one number, but it {what}.")


def add(run: Lifecycle, values: Mapping[str, float], mid_epoch: bool) -> None:
    position, rows = run.position, run.history.rows
    counters = {"epoch": position.epoch, "step": position.step}
    rates = run.optimizers.columns(since_update=position.step > run.epoch_began_at)
    rows.append(row := {**counters, **values, **rates})
    position.reported = not mid_epoch
    run.show_metrics(run.metrics.updated(values, len(rows)))
    if (
        run.routes[ValidationCompleted]
        and ValidationCompleted not in run.host.sends
        and any(map(is_validation, values))
    ):
        run.send(ValidationCompleted, **_losses(values))
    if run.routes[MetricsReported]:
        shown = MappingProxyType(values)
        left = run.send(MetricsReported, row=shown, mid_epoch=mid_epoch).row
        if left is not shown:
            changed = {name: as_number(name, value) for name, value in left.items()}
            row.clear()
            row.update({**counters, **changed, **rates})
            run.show_metrics(run.metrics.updated(changed, len(rows)))


def _losses(values: Mapping[str, float]) -> dict[str, Any]:
    overall = first_present(validation_names("loss"), values)
    named = {
        name.replace("/", "_", 1).split("_", 1)[1].removesuffix("_loss"): value
        for name, value in values.items()
        if is_validation(name) and name.endswith("_loss") and name != overall
    }
    return {
        "total_loss": values[overall] if overall else sum(named.values()) if named else None,
        "target_losses": named,
    }
