"""The verbs of a run. `Course`, `Bridge` and `replay` call them in this order:

begin, then for each epoch (start_epoch, updates and reports, end_epoch, run_pending), then finish.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary, WeakValueDictionary, ref

from attrs import evolve

from hooklib.backend.frozen import Frozen
from hooklib.backend.models import Captures, ParameterCatalog
from hooklib.backend.randomness import preserved_randomness
from hooklib.backend.ranks import Ranks
from hooklib.backend.replicas import Replicas, is_replicated
from hooklib.backend.wrappers import device_of, is_module
from hooklib.core.access import TrainingAccess
from hooklib.core.errors import CheckpointError, RefusedError
from hooklib.core.events import (
    CompletionReason,
    EpochCompleted,
    EpochStarted,
    MetricsReported,
    WeightsNeeded,
)
from hooklib.core.hooks.handlers import contents
from hooklib.core.hooks.hook import DirectiveHook, HookLike
from hooklib.core.hooks.state import state_of
from hooklib.core.metrics import ExpectedMetrics
from hooklib.run import ending
from hooklib.run.applying import check_can_be_saved
from hooklib.run.calm import CalmStepHooks
from hooklib.run.diagnostics import EpochWatch
from hooklib.run.host import Host
from hooklib.run.optimizers import Optimizers
from hooklib.run.phases import Ended, Limits
from hooklib.run.rates import Rates
from hooklib.run.roster import RunHooks, Status
from hooklib.run.rows import Rows
from hooklib.run.saving import refusals
from hooklib.run.saving.best import BestSaves
from hooklib.run.saving.checkpoints import Checkpoints, Resume, Saver
from hooklib.run.saving.migration import upgraded
from hooklib.run.saving.snapshot import RunSerializer
from hooklib.run.saving.user_state import UserState
from hooklib.run.sender import Sender
from hooklib.run.state import Phase, RunState
from hooklib.run.step_hooks import JointUpdate, Listener, StepHooks
from hooklib.run.updates import Updates

_LIVE: WeakKeyDictionary[Any, ref[Lifecycle]] = WeakKeyDictionary()  # by optimizer
_IN_FOLDERS: WeakValueDictionary[tuple[Any, int], Lifecycle] = WeakValueDictionary()  # by folder and thread
_LONGEST_WAIT = 1000  # updates
__tracebackhide__ = True


class Lifecycle:
    """Puts a run's parts together. They keep its state, and none is replaced.

    Once it has finished, no part holds it, so dropping it frees the model and the loaders at once.
    """

    def __init__(
        self,
        hooks: HookLike,
        host: Host,
        optimizers: Optimizers,
        ranks: Ranks,
        *,
        model: Any = None,
        scaler: Any = None,
        saver: Saver | None = None,
        user_state: Mapping[str, Any] | None = None,
        save_frozen: bool = True,
        autosave: float | None = None,
        profile: bool = False,
    ) -> None:
        if saver and saver.has_folder:
            refusals.check_sharding(model, optimizers, ranks)
        self.optimizers = optimizers
        self.ranks = ranks
        self.model = model
        self.state = RunState(ranks)
        optimizers.keep_a_journal(self.state.note)
        self.position = self.state.position
        self.pending = self.state.pending
        self.history = self.state.history
        self.phases = self.state.phases
        self.busy_with: set[str] = set()  # what keeps a newer run from taking over its folder
        self.has_ended_well = False  # so that `restore_best` has acted
        self.captures = Captures(model)
        self.replicas = Replicas(model) if is_replicated(model, ranks) else None
        users = UserState(user_state)
        frozen = Frozen(model, users.modules, all_stay=not save_frozen)
        access = TrainingAccess(
            model=model,
            scaler=scaler if scaler is not None and scaler.is_enabled() else None,
            device=device_of(model, optimizers.first and optimizers.first.optimizer),
            history=self.state.history,
            host=host.name,
            frozen=frozen,
            weights=_weights_of(model, optimizers, frozen, users),
            real_rates=optimizers.real,
            **_access_to(optimizers, model),
        )
        self.sender = Sender(self.state, optimizers, ranks, host, access)
        self.wants = self.sender.wants
        self.hooks = RunHooks(hooks, self.sender, self.state, self.captures, profile)
        self.rows = Rows(self.state, self.sender, optimizers, ranks)
        self.epoch_watch = EpochWatch(self.sender.wants, self.state)
        saver = saver or Saver()
        best_saves = BestSaves(access.best_saves, saver.path_of)
        kept = (users, best_saves, save_frozen)
        self.serializer = RunSerializer(self.state, self.sender, optimizers, ranks, model, *kept)
        self.rollbacks = self.serializer.rollbacks
        self.checkpoints = Checkpoints(saver, self.state, self.sender, self.serializer, ranks, autosave)
        self.sender.has_folder = saver.has_folder
        self._autosave_due_at: int | None = None  # the count of attempted updates since which it has waited
        self._needed_at = -1  # the count of attempted updates at the last validation
        self._step_hooks: list[StepHooks] = []
        self.at_the_end: list[Callable[[], Any]] = []  # what else lets go of torch

    @property
    def is_running(self) -> bool:
        return self.hooks.status is Status.RUNNING

    @property
    def stopped(self) -> bool:
        return self.state.stopped

    @property
    def has_folder(self) -> bool:
        return self.checkpoints.saver.has_folder

    @property
    def access(self) -> TrainingAccess:
        return self.sender.access

    def check_owner(self) -> None:
        """Raise if a newer run has taken over one of the hooks."""
        self.hooks.owners.check()

    # Starting

    def updates(self, members: list[Rates], clip_norm: float | None = None) -> Updates:
        replicas = None if self.optimizers.take_turns else self.replicas  # such loops toggle parameters all the time
        return Updates(self.sender, self.state, self.optimizers, members, self.model, replicas, clip_norm)

    def claim(self) -> None:
        """Take over the optimizers and the hooks from any earlier run."""
        self.check_owner()
        for rates in self.optimizers:
            earlier = _LIVE[rates.optimizer]() if rates.optimizer in _LIVE else None
            if earlier and earlier is not self:
                earlier.finish("interrupted")
            _LIVE[rates.optimizer] = ref(self)
        if not self.is_running:
            self.optimizers.record_given_groups()
        self.serializer.built_frozen.take()
        self.hooks.claim()

    def open_and_resume(self, resume: Resume) -> Mapping[str, Any] | None:
        """Lock the run's folder and load the checkpoint that `resume` asks for, which is returned."""
        from hooklib.run.saving.saver import FolderSaver, open_and_read  # which needs torch

        saver = self.checkpoints.saver
        if resume is True and not saver.has_folder:
            raise ValueError("resume=True needs a checkpoint_dir to look in. Pass one, or give resume a path.")
        self.claim()
        if isinstance(saver, FolderSaver):
            self._take_over(saver.folder.path)
            self.checkpoints.rejoin()
        choice, checkpoint = open_and_read(saver, resume, self.state.id, self.model, self.ranks, self.phases)
        loaded = None if checkpoint is None else self.load(checkpoint, str(choice.path))
        self.state.adopt_id(choice.run_id)
        if isinstance(saver, FolderSaver) and not self.phases.finished:
            if (choice.path or choice.passed_over) and saver.start_from(choice, checkpoint):
                self.checkpoints.mark_as_saved(choice.path)
            saver.check_room()
        return loaded

    def load(self, snapshot: Mapping[str, Any], subject: str = "This state") -> Mapping[str, Any]:
        """Returns the snapshot in today's format. One that does not fit is refused, and changes nothing."""
        self.serializer.check(snapshot, subject)
        self.claim()
        snapshot = upgraded(snapshot)
        self.serializer.load(snapshot, subject)
        self.rows.forget()
        self.checkpoints.start_from(snapshot)
        if self.is_running:
            self.optimizers.warn_of_other_options()
        return snapshot

    def begin(self, *, hook_steps: bool = False, **access: Any) -> None:
        """Start, or go on. With `hook_steps`, the optimizers' own `step` drives the updates."""
        self.claim()
        self.sender.update_access(**access)
        if hook_steps:
            self.hook_steps()
        self.state.clock.start()
        self.has_ended_well = False
        self.hooks.open()
        self.sender.access.frozen.begin()  # after the hooks that freeze
        self.optimizers.warn_of_other_options()

    def hook_steps(self, listener: Listener | None = None, clip_norm: float | None = None) -> None:
        """Have the optimizers' own `step` drive the updates."""
        optimizers = self.optimizers
        scaler = self.access.scaler
        if optimizers.are_joint and (why := optimizers.why_updates_are_unseen()):
            raise ValueError(f"These optimizers cannot make one update: {why}.")
        may_calm_down = listener is None and scaler is None and len(optimizers.by_name) == 1
        kind = CalmStepHooks if may_calm_down else StepHooks
        for members in [list(optimizers)] if optimizers.are_joint else [[rates] for rates in optimizers]:
            updates = self.updates(members, clip_norm)
            joint = JointUpdate(updates, scaler) if len(members) > 1 else None
            shared = (optimizers, updates, self.state, self.hooks.owners, scaler, self._start_with_a_step)
            hooked = [rates for rates in members if rates.sees_updates]
            self._step_hooks += [kind(rates, *shared, listener, joint) for rates in hooked]

    def unhook_steps(self) -> None:
        while self._step_hooks:
            self._step_hooks.pop().remove()

    def finish_events(self) -> None:
        """Deliver what an error between two updates has cut off. An epoch's start and end come again by themselves."""
        self.rows.finish()
        self.checkpoints.finish_announcing()
        if self.state.stopped and not self.position.awaits_the_epochs_end:
            ending.call_periodic_hooks(self.sender, self.position.epoch)

    # Phases

    def use(self, optimizers: Optimizers, was_closed: bool = False) -> None:
        """Begin a new phase with these, in a run that is not running. `was_closed` is by the script itself."""
        self.follow(optimizers, self._end_the_phase() if self.phases.awaited is None else None, was_closed)
        self.state.clear_stop()
        self.serializer.built_frozen.take(anew=True)

    def follow(self, optimizers: Optimizers, file: str | None = None, was_closed: bool = False) -> None:
        """End the phase, whose last checkpoint is `file`, and put these in the place of its optimizers."""
        limits = self.access.max_epochs, self.access.max_steps
        self.phases.end(Ended(file, self.position.epoch, limits, was_closed))
        self.optimizers.become(optimizers)
        self.optimizers.keep_a_journal(self.state.note)
        if self.access.weights:
            self.access.weights.use([rates.optimizer for rates in optimizers])
        self.rollbacks.start_a_phase()
        self.sender.update_access(**_access_to(self.optimizers, self.model))
        self.sender.scored.counts_steps = self.access.counts_steps
        self.sender.use_host(self.sender.given_host)
        self.sender.forget_unfinished()
        names = " and ".join(type(rates.optimizer).__name__ for rates in optimizers if rates.sees_updates)
        self.state.note("use", f"phase {len(self.phases.ended) + 1} begins" + (f", with {names}" if names else ""))

    def check_fit(self, optimizers: Optimizers) -> None:
        """Raise if the run could not go on with these."""
        self.check_owner()
        self.sender.check_hooks_fit(optimizers)
        if self.has_folder:
            refusals.check_sharding(self.model, optimizers, self.ranks)

    def pass_over_the_phase(self, limits: Limits) -> None:
        """In place of a loop of a finished phase, whose last checkpoint has been loaded: end as that did."""
        self.finish()
        self.phases.check_loop(limits)
        ending.restore_the_best(self.sender)

    def _end_the_phase(self) -> str | None:
        """Make up for what an untidy end has left undone. Returns the name of the phase's last checkpoint."""
        if self.has_folder and not self.checkpoints.name_of_this_moment():
            try:
                self.open_and_resume(False)
                self.save_last(marked=True)
            finally:
                self.finish()
        if not self.has_ended_well and self.position.epoch:
            ending.restore_the_best(self.sender)
            self.has_ended_well = True
        return self.checkpoints.name_of_this_moment() if self.has_folder else None

    def _take_over(self, folder: Path | str) -> None:
        """From a run that is open but idle, as after a notebook's set-up cell."""
        key = folder.resolve() if isinstance(folder, Path) else folder, threading.get_ident()
        earlier = _IN_FOLDERS.get(key)
        if earlier and earlier is not self and earlier.is_running and not earlier.busy_with:
            try:
                if not earlier.hooks.owners.lost:
                    earlier.checkpoints.save_any_progress(marked=bool(earlier.sender.unfinished))
            finally:
                earlier.finish("interrupted")
        _IN_FOLDERS[key] = self

    # Epochs

    def enter_epoch(self) -> bool:
        """Go on with the open epoch, or else start one. Returns whether to train it."""
        position = self.position
        if position.phase in (Phase.BETWEEN, Phase.STARTING):
            return self.start_epoch(position.epochs_done + 1)
        position.open_epoch()
        self.serializer.placement.follow()
        if not self.sender.is_open("epoch"):
            self.sender.open_scope("epoch")
        return True

    def start_epoch(self, number: int | None = None) -> bool:
        """Whether to train this epoch. If a hook skips it, or stops the run, it is over already."""
        state = self.state
        self.check_owner()
        state.position.start_epoch(number)
        state.pending.epoch_done()
        self.serializer.placement.follow()
        self.sender.open_scope("epoch")
        was_stopped = state.stopped
        self.sender.send(EpochStarted)
        state.position.open_epoch()
        if state.pending.end_epoch or (state.stopped and not was_stopped):
            self._leave_epoch()
            return False
        if self.replicas:
            self.replicas.follow_freezing()
        return True

    def ensure_epoch(self) -> None:
        """For loops that announce no epochs: whatever happens after one has ended starts the next."""
        self.check_owner()
        if not self.position.in_epoch and not self.start_epoch():
            self.position.open_epoch()

    def end_epoch(self, cut_short: bool = False) -> None:
        """An epoch that is `cut_short` by a limit stays open, so that a higher limit can go on with it."""
        sender = self.sender
        if cut_short:
            self.epoch_watch.warn_if_overdue()
        with self._ending_early() if cut_short else nullcontext():
            sender.send(EpochCompleted, cut_short=cut_short)
        try:
            if self.state.stopped:
                ending.call_periodic_hooks(sender, self.position.epoch)
        finally:
            if cut_short:
                self.position.cut_epoch_short()
                sender.close_scope("epoch")
            else:
                self._leave_epoch()

    def block_steps(self, blocked: bool = True) -> None:
        """Make whatever steps the loop takes do nothing."""
        for hooks in self._step_hooks:
            hooks.block(blocked)

    # Rows

    def expect(self, expected: ExpectedMetrics) -> None:
        """Tell hooks of the metrics that are to come."""
        self.sender.expect(expected)

    def check_metrics(self) -> None:
        """All metrics are known by name now, so a hook that watches another raises."""
        self.hooks.check_metrics()

    def report(
        self,
        values: Mapping[str, float],
        mid_epoch: bool = False,
        names_complete: bool = False,
        *,
        validated: Collection[str] | None = None,
        saves_wait: bool = False,
    ) -> None:
        """Add a row, the same on all ranks.

        Args:
            values: The metrics.
            mid_epoch: Whether its epoch goes on.
            names_complete: Whether no more metrics are to come. At the first such row, they are checked.
            validated: The names whose values came from a validation, if the loop knows.
            saves_wait: Whether the loop goes on before the saves that this row asks for can be written.
        """
        self.check_owner()
        is_first_full_row = names_complete and not self.hooks.metrics_are_known
        if is_first_full_row:
            self.expect(evolve(self.state.metrics.expected, awaits_validation=False))
        if self.wants[WeightsNeeded] and any(
            handler.routing.changes_weights for handler in self.wants[MetricsReported]
        ):
            self._check_weights_that_may_be_kept()
        known = len(self.state.metrics)
        with self.checkpoints.saving_before_a_refusal():
            with self.checkpoints.around_a_row(saves_wait):
                self.rows.add(values, mid_epoch, validated)
            if self.wants.measured_names and len(self.state.metrics) > known and self.hooks.metrics_are_known:
                self.hooks.check_metrics()  # only now are the keys of a measure's mapping known
            self.hooks.check_metrics_of_latecomers()
            if is_first_full_row:
                self.check_metrics()
        if mid_epoch:
            self.epoch_watch.warn_if_overdue()

    def validation(self) -> AbstractContextManager[None]:
        """The scope of a validation whose values are then reported. Call `need_weights` first."""
        return self.sender.validation()

    def open_validation(self) -> None:
        """The same in two calls, for a host."""
        if not self.sender.is_open("validation"):
            self.need_weights()
            self.sender.open_scope("validation")

    def close_validation(self, had_other_weights: bool = False) -> None:
        self.sender.close_validation(had_other_weights)

    # Between updates

    def run_pending(self, marked: bool = False) -> None:
        """A point between updates, at which every hook has run. Saves are `marked` if it is none to resume from."""
        if self.replicas:
            self.replicas.follow_freezing()
        if self.pending.has_pending:
            self.rollbacks.carry_out()
            self.checkpoints.save_requested(marked)

    def roll_back(self) -> None:
        """Carry out only the rollback and the snapshots that hooks have asked for."""
        self.rollbacks.carry_out()

    def save_if_due(self, may_skip: bool = False) -> None:
        """A point to resume from. Ranks that come to many such points `may_skip` comparing their clocks at some."""
        self.checkpoints.save_if_due(may_skip, self._has_been_checked)

    def save_last(self, marked: bool = False) -> None:
        """Save because the run is ending, unless that was just done."""
        self.checkpoints.save_last(marked)

    def check_can_save(self, whole: bool = True) -> None:
        """Raise now for state that a save would refuse."""
        self.checkpoints.check_can_save(whole)
        if self.has_folder:
            self.check_schedulers(thorough=False)
            for hook in [part for listed in self.hooks.registry for part in contents(listed)]:
                if isinstance(hook, DirectiveHook):
                    check_can_be_saved(hook.base_hook_name, hook.directive, self.wants)

    def check_schedulers(self, thorough: bool) -> None:
        """Refuse a torch scheduler whose state checkpoints would lack."""
        holders = self.serializer.user_state, state_of(self.wants.handlers)
        refusals.check_schedulers(self.optimizers, lambda: [holder.state_dict() for holder in holders], thorough)

    def need_weights(self) -> None:
        """Call this before a validation."""
        self.serializer.need_weights()
        self._needed_at = self.position.attempts

    def _check_weights_that_may_be_kept(self) -> None:
        """A hook may keep the weights of a row that had no validation."""
        if self._needed_at != self.position.attempts:
            self.need_weights()

    def _has_been_checked(self) -> bool:
        """Under a hook such as `Recover`, an autosave waits for its next check, but not for ever."""
        attempts = self.position.attempts
        if self._autosave_due_at is None:
            self._autosave_due_at = attempts
        is_watched = bool(self.wants[WeightsNeeded] and self.state.snapshot_steps)
        is_checked = attempts == self._needed_at or self.position.step in self.state.snapshot_steps.values()
        if is_watched and not is_checked and attempts - self._autosave_due_at < _LONGEST_WAIT:
            return False
        self._autosave_due_at = None
        return True

    # Ending

    def finish(
        self, reason: CompletionReason | None = None, error: BaseException | None = None, left_early: bool = False
    ) -> None:
        """Send `RunCompleted` once, and let go of everything, whatever raises.

        With neither a `reason` nor an `error` the end is orderly, and all ranks are sure to be at it.
        """
        was_running = self.is_running
        try:
            if was_running and isinstance(error, RefusedError):
                self._save_before(error)
            self.hooks.close()
            self.unhook_steps()
            while self.at_the_end:
                self.at_the_end.pop()()
            if was_running:
                ending.complete(self.sender, self.checkpoints, not self.hooks.owners.lost, reason, error, left_early)
        finally:
            self.state.clock.stop()
            if was_running:
                self.has_ended_well = error is None and (reason is None or left_early)
                self.serializer.built_frozen.leave()
                self.optimizers.record_own_groups()
            self.checkpoints.close()

    @contextmanager
    def finishing(self, left_early: bool = False) -> Iterator[None]:
        """Finish after the block, in the way that it ended."""
        try:
            yield
            if self.is_running:
                self.need_weights()
        except BaseException as error:
            self.finish(error=error)
            raise
        self.finish(left_early=left_early)

    def _save_before(self, refusal: RefusedError) -> None:
        try:
            self.checkpoints.save_alone()
        except CheckpointError as failure:
            refusal.add_note(f"The save before it failed: {failure}")

    def _start_with_a_step(self) -> None:
        if not self.sender.has_opened("epoch"):
            self.state.clock.start()  # the time before the first batch was not training
        self.ensure_epoch()

    @contextmanager
    def _ending_early(self) -> Iterator[None]:
        """A run with a higher limit has no such end, so what hooks count, draw or measure here is put back."""
        sender = self.sender
        with (
            sender.repeats.cutting_short(sender.wants[EpochCompleted]),
            preserved_randomness(sender.access.device, model=self.model),
            self.state.measured.left_out(),
        ):
            yield

    def _leave_epoch(self) -> None:
        pending = self.pending
        for rates in self.optimizers:
            rates.refresh()  # so that a write as this epoch ends and one as the next begins count as two
            if not rates.per_step and not pending.skip_scheduler:
                rates.advance()
        self.optimizers.review_counter()
        pending.scheduler_step_done()
        pending.epoch_done()
        self.position.leave_epoch()
        self.sender.close_scope("epoch")


def _access_to(optimizers: Optimizers, model: Any) -> dict[str, Any]:
    first = optimizers.first
    return {
        "parameter_catalog": ParameterCatalog(model, optimizers.groups),
        "optimizer": first and first.optimizer,
        "optimizers": tuple(rates.optimizer for rates in optimizers.together()),
        "counts_steps": first is not None and first.sees_updates,
    }


def _weights_of(model: Any, optimizers: Optimizers, frozen: Frozen, users: UserState) -> Any:
    if not is_module(model):
        return None
    from hooklib.backend.run_weights import RunWeights  # which needs torch

    return RunWeights(model, [rates.optimizer for rates in optimizers], frozen, users.modules)
