"""A run's state as one dict, and back."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from attrs import asdict, evolve, fields

from hooklib.backend import randomness, training_state
from hooklib.backend.checkpoints import format
from hooklib.backend.training_state import TrainingState
from hooklib.core.errors import CheckpointError, warn
from hooklib.core.events import AVERAGED_WEIGHTS
from hooklib.core.metrics import Metrics, is_bookkeeping
from hooklib.core.questions import RunResumed
from hooklib.run.history import dump_history, load_history

if TYPE_CHECKING:
    from hooklib.run.lifecycle import Lifecycle


def own_state(run: Lifecycle) -> dict[str, Any]:
    """What only the run knows. A host that keeps its own checkpoints adds this to them."""
    return format.HEADER | {
        "run_id": run.id,
        "world_size": run.ranks.size,
        "seconds": run.seconds(),
        "position": asdict(run.position) | {"epoch_began_at": run.epoch_began_at},
        "orders": asdict(run.orders),
        "hooks": run.table.state().state_dict(),
        "rates": run.optimizers.state_dict(),
        "history": dump_history(run.history),
        "repeats": dict(run.journal.repeats),
        "switches": training_state.switches(run.model),
    }


def whole_state(run: Lifecycle) -> dict[str, Any]:
    """That, with the torch objects and the random streams."""
    averaged = dict(run.access.extra.get(AVERAGED_WEIGHTS) or {})
    return (
        own_state(run)
        | _objects(run).state_dict()
        | {"averaged": averaged, "random": randomness.capture(run.access.device)}
    )


def load_state(run: Lifecycle, state: Mapping[str, Any], subject: str = "This state") -> None:
    """Load either kind of state. One that does not fit is refused, and changes nothing."""
    format.check(state, subject)
    whole = "random" in state
    if problem := run.optimizers.misfit(state["rates"]) or (whole and _objects(run).misfit(state)):
        raise CheckpointError(f"{subject} does not fit this run: {problem}. Build the run as it was saved.")
    run.claim()
    hooks = run.table.state()
    before = hooks.state_dict()
    try:
        hooks.load_state_dict(state["hooks"])
    except BaseException:
        hooks.load_state_dict(before)
        raise
    if whole:
        _objects(run).load_state_dict(state)
    training_state.set_switches(run.model, state["switches"], modes=whole)
    _load_progress(run, state)
    changes = sorted((change for answer in run.ask(RunResumed) for change in answer), key=lambda pair: pair[0])
    run.optimizers.load_state_dict(state["rates"], [change for _, change in changes])
    run.access = evolve(run.access, scheduler=run.optimizers.first and run.optimizers.first.scheduler)
    if whole:
        randomness.restore(state["random"], run.access.device)
    if state["world_size"] != run.ranks.size:
        warn(
            f"{subject} was saved by {state['world_size']} ranks and is resumed by {run.ranks.size}. The weights, "
            "optimizer and history are exact. The order of the data, the size of a whole batch, the random "
            "streams and the running means are not, and every rank takes rank 0's hook state."
        )


def _load_progress(run: Lifecycle, state: Mapping[str, Any]) -> None:
    """In place, since the loop and the user hold on to these objects."""
    history = load_history(state["history"])
    parts: list[tuple[Any, Any]] = [(run.position, state["position"]), (run.orders, state["orders"])]
    for target, values in parts:
        for attribute in fields(type(target)):
            value = values[attribute.name]
            setattr(target, attribute.name, list(value) if isinstance(value, list) else value)
    for attribute in fields(type(history)):
        setattr(run.history, attribute.name, getattr(history, attribute.name))
    run.journal.decisions, run.journal.repeats = history.decisions, dict(state["repeats"])
    run.id, run.epoch_began_at = state["run_id"], state["position"]["epoch_began_at"]
    run.seconds.set(state["seconds"])
    latest, stamps = {}, {}
    for number, row in enumerate(history.rows, start=1):
        for name in row:
            if not is_bookkeeping(name):
                latest[name], stamps[name] = row[name], number
    run.show_metrics(Metrics(latest, stamps, len(history.rows), run.metrics.catalog))


def _objects(run: Lifecycle) -> TrainingState:
    by_name = run.optimizers.by_name
    optimizers = {name: rates.optimizer for name, rates in by_name.items()}
    schedulers = {name: rates.torch.scheduler for name, rates in by_name.items() if rates.torch}
    return TrainingState(run.model, optimizers, schedulers, run.scaler)
