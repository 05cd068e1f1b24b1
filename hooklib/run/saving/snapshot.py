"""A run's state as one dict, and back. The keys of the stored format are spelled out here."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from hooklib.backend import plain, randomness, trees
from hooklib.backend.checkpoints import storable
from hooklib.backend.models import modes_of, set_modes
from hooklib.backend.ranks import Ranks
from hooklib.backend.training_state import TrainingState
from hooklib.backend.wrappers import is_module
from hooklib.core.directive_fields import BestSave
from hooklib.core.errors import CheckpointError, warn
from hooklib.core.events import RunResumed, WeightsNeeded
from hooklib.core.hooks.state import by_metric, state_of
from hooklib.run.applying import can_rebuild_a_schedule
from hooklib.run.history.history import dump_history, load_history
from hooklib.run.optimizers import Optimizers
from hooklib.run.saving.best import BestSaves
from hooklib.run.saving.migration import with_a_count_of_passes
from hooklib.run.saving.placement import Placement
from hooklib.run.saving.rollbacks import Rollbacks
from hooklib.run.saving.script import BuiltFrozen
from hooklib.run.saving.user_state import UserState
from hooklib.run.sender import Sender
from hooklib.run.state import Pending, Phase, Position, RunState

Snapshot = dict[str, Any]


class RunSerializer:
    def __init__(
        self,
        state: RunState,
        sender: Sender,
        optimizers: Optimizers,
        ranks: Ranks,
        model: Any,
        user_state: UserState,
        best_saves: BestSaves,
        save_frozen: bool,
    ) -> None:
        self.best_saves = best_saves
        self.rollbacks = Rollbacks(state, sender, optimizers, model)
        self._frozen = sender.access.frozen
        self._save_frozen = save_frozen
        self._state = state
        self._sender = sender
        self._optimizers = optimizers
        self._ranks = ranks
        self._model = model
        self.user_state = user_state
        self.built_frozen = BuiltFrozen(model)
        self.placement = Placement(model, optimizers, sender)

    @property
    def counts_all_updates(self) -> bool:
        return self._sender.access.counts_steps and not self._optimizers.take_turns

    @property
    def _objects(self) -> TrainingState:
        by_name = self._optimizers.by_name.items()
        return TrainingState(
            self._model,
            {name: rates.optimizer for name, rates in by_name},
            {name: rates.torch.scheduler for name, rates in by_name if rates.torch},
            self._sender.access.scaler,
        )

    def need_weights(self) -> None:
        """They are about to be used, so hooks may still roll them back."""
        self.rollbacks.carry_out()
        if self._sender.wants[WeightsNeeded]:
            self._sender.send(WeightsNeeded)
            self.rollbacks.carry_out()

    def own(self) -> Snapshot:
        """What only the run knows. A host that keeps its own checkpoints adds this to them."""
        with self._frozen.unchanging():
            return self._own()

    def _own(self) -> Snapshot:
        state = self._state
        return storable.HEADER | {
            "run_id": state.id,
            "world_size": self._ranks.size,
            "seconds": state.clock(),
            "position": _dump_position(state.position),
            "orders": _dump_pending(state.pending),
            "hooks": state_of(self._sender.wants.handlers).state_dict(),
            "rates": self._optimizers.state_dict(),
            "history": dump_history(state.history),
            "repeats": dict(state.journal.repeats),
            "measured": state.measured.state_dict(),
            "frozen": self._frozen.state_dict(),
            "best_saves": self.best_saves.state_dict(),
            "snapshots": self.rollbacks.state_dict(),
            "switches": modes_of(self._model),
            "averaged": dict(self._sender.access.averaged_weights),
            "phases": state.phases.state_dict(),
            "scored": self._sender.scored.state_dict(),
            "validated": self._sender.has_opened("validation"),
        }

    def whole(self, for_a_file: bool = False) -> Snapshot:
        """The run's state, with the model, optimizers and random streams."""
        streams = self.placement.capture_streams()
        whole: Snapshot = (
            self.own()
            | self._objects.state_dict()
            | {"random": streams, "built_frozen": self.built_frozen.state_dict()}
        )
        whole |= {"state": self.user_state.state_dict(), "state_identities": self.user_state.identities()}
        if for_a_file and not self._save_frozen and "model" in whole:
            left_out = self._frozen.as_built()
            weights = self._sender.access.weights
            keys = weights.keys_of(left_out)
            whole["model"] = {key: value for key, value in whole["model"].items() if key not in keys}
            whole["state"] = plain.without(whole["state"], weights.identities(left_out))
            whole["left_out"] = sorted(left_out)
        return whole

    def record(self) -> Snapshot:
        """What a closed run still tells."""
        state = self._state
        return {"run_id": state.id, "position": _dump_position(state.position), "history": dump_history(state.history)}

    def load_record(self, record: Mapping[str, Any]) -> None:
        position = _load_position(with_a_count_of_passes(record)["position"])
        self._state.load(record["run_id"], position, Pending(), load_history(record["history"]), {}, 0.0)

    def copy_objects(self) -> Snapshot:
        """A copy of all that a loop's own code can move, for `put_back_objects`."""
        from hooklib.backend.weights import copy_of

        objects = self._objects.state_dict()
        frozen = self._frozen.names()
        if "model" in objects and frozen:
            keys = self._sender.access.weights.keys_of(frozen)
            objects["model"] = {key: value for key, value in objects["model"].items() if key not in keys}
        objects |= {
            "left_out": sorted(frozen),
            "switches": modes_of(self._model),
            "state": self.user_state.state_dict(),
        }
        copied: Snapshot = trees.tree_map(copy_of, objects | {"rates": self._optimizers.state_dict()})
        return copied

    def put_back_objects(self, copied: Snapshot, identities: Mapping[str, Any], leaving: Any) -> None:
        """`leaving` is the data that is being gone through, which may be in the user's state too."""
        self._objects.load_state_dict(copied)
        set_modes(self._model, copied["switches"], with_eval=True)
        for name, rates in self._optimizers.by_name.items():
            rates.load_state_dict(copied["rates"][name], rates.pure, rates.t)
        self.user_state.load_state_dict(copied["state"], identities, [leaving])

    def check_storable(self, whole: bool, of_the_loop: Callable[[], Snapshot]) -> None:
        hooks = state_of(self._sender.wants.handlers).saved()
        parts: dict[tuple[str, ...], Callable[[], Any]] = {
            ("hooks", key): hook.state_dict for key, hook in hooks.items()
        }
        if whole:
            parts[()] = lambda: self._objects.state_dict() | of_the_loop()
            parts[("state",)] = self.user_state.state_dict
        self._ranks.on_each(lambda: storable.check_parts(parts))

    def check(self, snapshot: Mapping[str, Any], subject: str) -> None:
        """Refuse a snapshot of either kind that does not fit this run."""
        storable.check_format(snapshot, subject)
        saved_phase, phase = len(snapshot.get("phases", ())) + 1, len(self._state.phases.ended) + 1
        problem = self._optimizers.mismatch(snapshot["rates"])
        if _is_whole(snapshot) and saved_phase != phase:
            problem = f"it is of phase {saved_phase}, and this run is in phase {phase}, as its calls of use() say"
        if problem is None and _is_whole(snapshot):
            problem = self._objects.mismatch(snapshot, self._optimizers.groups_built)
        if problem is None and _is_whole(snapshot):
            problem = self.user_state.mismatch(snapshot.get("state", {}), snapshot.get("state_identities"))
        if problem is None and snapshot["version"] > 2 and not can_rebuild_a_schedule(self._sender.wants):
            problem = self._optimizers.lost_schedule(snapshot["rates"])
        left_out = {name: snapshot["frozen"][name] for name in snapshot.get("left_out", ())}
        if problem is None and (differing := self._frozen.differing(left_out)):
            problem = (
                f"it leaves out the frozen parameters, and this model has other values in {', '.join(differing[:3])}"
            )
        if problem:
            raise CheckpointError(f"{subject} does not fit this run: {problem}. Build the run as it was saved.")

    def load(self, snapshot: Mapping[str, Any], subject: str) -> None:
        """Load a checked snapshot. The hooks come first, so that one which refuses its state has changed nothing."""
        sender = self._sender
        frozen = snapshot.get("frozen")
        must_know = _is_whole(snapshot) and not self._save_frozen and not snapshot.get("left_out")
        not_as_built = self._frozen.differing(frozen) if frozen and must_know else []
        self._load_hooks(snapshot["hooks"])
        if _is_whole(snapshot):
            self._optimizers.drop_added_groups(
                {name: len(saved["groups"]) for name, saved in snapshot["optimizers"].items()}
            )
            self._objects.load_state_dict(snapshot)
            self._optimizers.record_own_groups()
        sender.forget_unfinished()
        set_modes(self._model, snapshot["switches"], with_eval=_is_whole(snapshot))
        self._state.load(
            snapshot["run_id"],
            _load_position(snapshot["position"]),
            _load_pending(snapshot["orders"]),
            load_history(snapshot["history"]),
            snapshot["repeats"],
            snapshot["seconds"],
        )
        self._state.phases.load_state_dict(snapshot.get("phases", ()))
        sender.scored.load_state_dict(snapshot.get("scored", {}))
        if _is_whole(snapshot):
            self._load_user_state(snapshot)
        self._frozen.load_state_dict(frozen, not_as_built, has_copies=self._may_have_copies(snapshot))
        self.best_saves.load_state_dict(snapshot.get("best_saves", {}))
        self.rollbacks.load_state_dict(snapshot.get("snapshots", []))
        self._state.measured.load_state_dict(snapshot.get("measured", {}))
        sender.update_access()
        changes = sender.inform(RunResumed, sender.wants[RunResumed]).schedule_changes
        began = max((phase.epoch for phase in self._state.phases.ended), default=-1)
        in_order = [change for epoch, change in sorted(changes, key=lambda pair: pair[0]) if epoch > began]
        position = self._state.position
        starts = [rates.torch and rates.torch.start for rates in self._optimizers]
        self._optimizers.load_state_dict(snapshot["rates"], in_order, position.step, position.epochs_done)
        if _is_whole(snapshot):
            self._follow_the_script(snapshot, starts)
        sender.update_access()
        if self._state.pending.best_saves and snapshot.get("validated"):  # which are owed the average that was scored
            sender.mark_as_opened("validation")
            sender.access.averaged_weights.update(snapshot["averaged"])
        if _is_whole(snapshot):
            self.placement.restore_streams(snapshot["random"])
        if snapshot["world_size"] != self._ranks.size:
            warn(
                f"{subject} was saved by {snapshot['world_size']} ranks and is resumed by {self._ranks.size}. The "
                "weights, optimizer and history are exact. The order of the data, the size of a whole batch, the "
                "random streams and the running means are not, and every rank takes rank 0's hook state."
            )

    def _may_have_copies(self, snapshot: Mapping[str, Any]) -> bool:
        keeps = any(handler.routing.changes_weights for handler in self._sender.wants.handlers)
        return keeps or bool(snapshot.get("snapshots"))

    def _follow_the_script(self, snapshot: Mapping[str, Any], starts: list[Any]) -> None:
        """What the user has changed since the save takes effect. `starts` are the schedulers as they were built."""
        changes = [self.built_frozen.apply_changes(snapshot.get("built_frozen"))]
        changes += [rates.follow_the_script(start) for rates, start in zip(self._optimizers, starts, strict=True)]
        for change in filter(None, changes):
            self._state.note("the script", change)

    def _load_user_state(self, snapshot: Mapping[str, Any]) -> None:
        is_own = snapshot["world_size"] == self._ranks.size or self._ranks.rank == 0  # or all would draw alike
        with randomness.preserved_states([] if is_own else self.user_state.generators):
            self.user_state.load_state_dict(snapshot.get("state", {}), snapshot.get("state_identities"))
        if snapshot.get("live_others") and is_module(self._model):
            from hooklib.backend.run_weights import WeightsCopy

            self._sender.access.weights.restore_others(WeightsCopy.of(snapshot["live_others"], {}))

    def _load_hooks(self, saved: Mapping[str, Any]) -> None:
        hooks = state_of(self._sender.wants.handlers)
        before = hooks.state_dict()
        try:
            hooks.load_state_dict(by_metric(saved, hooks.saved()))
        except BaseException:
            hooks.load_state_dict(before)
            raise


def _is_whole(snapshot: Mapping[str, Any]) -> bool:
    return "random" in snapshot


def _dump_position(position: Position) -> dict[str, Any]:
    return {
        "epoch": position.epoch,
        "batch": position.batch,
        "global_batch_step": position.global_batch_step,
        "step": position.step,
        "attempts": position.attempts,
        "accumulation_index": position.accumulation_index,
        "accumulation_steps": position.accumulation_steps,
        "in_epoch": position.in_epoch,
        "cut_short": position.phase is Phase.CUT_SHORT,
        "reported": position.reported,
        "epoch_began_at": position.epoch_began_at,
        "passes": position.passes,
    }


def _load_position(stored: Mapping[str, Any]) -> Position:
    phase = Phase.BETWEEN
    if stored["in_epoch"]:
        phase = Phase.CUT_SHORT if stored["cut_short"] else Phase.OPEN
    return Position(
        epoch=stored["epoch"],
        batch=stored["batch"],
        global_batch_step=stored["global_batch_step"],
        step=stored["step"],
        attempts=stored["attempts"],
        accumulation_index=stored["accumulation_index"],
        accumulation_steps=stored["accumulation_steps"],
        phase=phase,
        reported=stored["reported"],
        epoch_began_at=stored["epoch_began_at"],
        passes=stored.get("passes"),
    )


def _dump_pending(pending: Pending) -> dict[str, Any]:
    return {
        "concern_update": pending.concern_update,
        "clip_norm": pending.clip_norm,
        "no_clipping": pending.no_clipping,
        "clipper": pending.clipper,
        "skip_reason": pending.skip_reason,
        "skip_scheduler": pending.skip_scheduler,
        "skip_batch": pending.skip_batch,
        "defer": pending.defer,
        "end_epoch": pending.end_epoch,
        "saves": list(pending.saves),
        "best_saves": [list(save) for save in pending.best_saves.values()],
        "snapshots": list(pending.snapshots),
        "rollback": list(pending.rollback),
    }


def _load_pending(stored: Mapping[str, Any]) -> Pending:
    return Pending(
        clip_norm=stored["clip_norm"],
        no_clipping=stored["no_clipping"],
        clipper=stored["clipper"],
        skip_reason=stored["skip_reason"],
        skip_scheduler=stored["skip_scheduler"],
        skip_batch=stored["skip_batch"],
        defer=stored["defer"],
        end_epoch=stored["end_epoch"],
        saves=list(stored["saves"]),
        best_saves={save[0]: BestSave(*save) for save in stored.get("best_saves", ())},
        snapshots=list(stored.get("snapshots", ())),
        rollback=tuple(stored.get("rollback", ())),
    )
