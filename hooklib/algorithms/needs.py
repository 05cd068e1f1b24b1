"""What algorithms ask of a run when it starts."""

from __future__ import annotations

from torch import nn

from hooklib.core.events import TrainingEvent
from hooklib.core.hooks.hook import TrainerHook


def need_model(hook: TrainerHook, event: TrainingEvent) -> nn.Module:
    if not isinstance(event.model, nn.Module):
        where = event.access.host or "this event"
        raise ValueError(f"{hook!r} needs a torch model, and {where} has none: pass model=model.")
    return event.model
