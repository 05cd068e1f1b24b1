"""`evaluating`: a hook that runs as validation does."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from attrs import evolve

from hooklib.backend.randomness import preserved_randomness
from hooklib.backend.wrappers import is_module, reshard
from hooklib.core.access import TrainingAccess
from hooklib.core.dispatch.handler import Handler
from hooklib.core.events import MetricsReported, TrainingEvent
from hooklib.core.habits import knows_habits
from hooklib.core.hooks.hook import Transformer
from hooklib.core.hooks.pipe import Stage

__tracebackhide__ = True


@knows_habits
def evaluating() -> Transformer:
    """Run the hook as validation runs, so that it cannot disturb training.

    The model is in eval mode, without gradients, inside the `around("validation")` hooks, and has the weights of
    `EMA` or `SWA` if there are any. Afterwards its modes and the random streams are put back. Put gates after
    it, so that all this happens only when they open.

    >>> sample = (lambda event: print(event.model.training)) | evaluating() | hl.call_every(2)
    >>> _ = hl.Trainer(model, optimizer, loss_fn, hooks=[sample], progress=False).fit(train, max_epochs=2)
    False
    """

    def apply(handler: Handler) -> list[Handler]:
        def call(event: Any) -> Any:
            with as_in_validation(event.access if isinstance(event, TrainingEvent) else TrainingAccess()):
                result = handler.call(event)
                if isinstance(result, MetricsReported) and event.access.scored:
                    event.access.scored.add_measured(dict(result.row.items() - event.row.items()))
                return result

        return [evolve(handler, call=call)]

    return Transformer(Stage("evaluating", (), {}, apply))


@contextmanager
def as_in_validation(access: TrainingAccess) -> Iterator[None]:
    with ExitStack() as stack:
        stack.enter_context(preserved_randomness(access.device, model=access.model))
        if is_module(access.model):
            from hooklib import tensors

            stack.enter_context(tensors.evaluation_weights(access.optimizers or access.optimizer))
            stack.enter_context(tensors.preserved_modes(access.model))  # an adapter unfolds what it has folded in
        stack.enter_context(access.validating())
        if torch := sys.modules.get("torch"):
            stack.enter_context(torch.no_grad())
        if is_module(access.model):
            stack.callback(reshard, access.model)
            access.model.eval()
        yield
