"""What algorithms ask of a run when it starts."""

from __future__ import annotations

from torch import nn

from hooklib.core.events import TrainingEvent
from hooklib.core.hooks import TrainerHook


def need_model(hook: TrainerHook, event: TrainingEvent) -> nn.Module:
    if not isinstance(event.model, nn.Module):
        raise ValueError(f"{hook!r} needs a torch model, and {event.access.host} has none: pass model=....")
    return event.model
