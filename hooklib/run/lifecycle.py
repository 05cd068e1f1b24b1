"""The course of a run. `Trainer`, `attach`, `replay` and every adapter drive it:

begin, then for each epoch (start_epoch, updates and reports, end_epoch, settle), then finish.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any, NoReturn
from weakref import WeakKeyDictionary, ref

from hooklib.backend.captures import Captures
from hooklib.backend.catalog import ParameterCatalog
from hooklib.backend.frozen import Frozen
from hooklib.backend.randomness import preserved_randomness
from hooklib.backend.ranks import Ranks
from hooklib.backend.replicas import Replicas
from hooklib.backend.wrappers import device_of, has_fsdp1, is_a, is_module
from hooklib.core.access import TrainingAccess
from hooklib.core.errors import warn
from hooklib.core.events import (
    CompletionReason,
    EpochCompleted,
    EpochStarted,
    MetricsReported,
    RunCompleted,
    WeightsNeeded,
)
from hooklib.core.hooks.hook import HookLike, TrainerHook
from hooklib.run.delivery import ending
from hooklib.run.delivery.epochless import EpochWatch
from hooklib.run.delivery.host import Host
from hooklib.run.delivery.roster import Roster, Status
from hooklib.run.delivery.rows import Rows
from hooklib.run.delivery.sender import Sender
from hooklib.run.rates.optimizers import Optimizers
from hooklib.run.rates.rates import Rates
from hooklib.run.saving.best import BestSaves
from hooklib.run.saving.checkpoints import Checkpoints
from hooklib.run.saving.loop_state import LoopState
from hooklib.run.saving.saver import Saver
from hooklib.run.saving.signals import Signalled
from hooklib.run.saving.snapshot import Snapshots
from hooklib.run.state.position import Phase
from hooklib.run.state.run_state import RunState
from hooklib.run.updates.joint import JointUpdate
from hooklib.run.updates.save_points import SavePoints
from hooklib.run.updates.step_hooks import StepHooks
from hooklib.run.updates.updates import Updates

_LIVE: WeakKeyDictionary[Any, ref[Lifecycle]] = WeakKeyDictionary()  # by optimizer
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
        loop_state: Mapping[str, Any] | None = None,
        save_frozen: bool = True,
        profile: bool = False,
        defaults: Iterable[TrainerHook] = (),
    ) -> None:
        if saver and saver.has_folder:
            _refuse_what_cannot_be_saved(model, optimizers, ranks)
        self.optimizers = optimizers
        self.ranks = ranks
        self.model = model
        self.state = RunState(ranks)
        self.captures = Captures(model)
        self.replicas = Replicas(model) if ranks.size > 1 and is_module(model) else None
        access = TrainingAccess(
            model=model,
            parameter_catalog=ParameterCatalog(model, optimizers.groups),
            optimizer=optimizers.first and optimizers.first.optimizer,
            optimizers=tuple(rates.optimizer for rates in optimizers.together()),
            scaler=scaler if scaler is not None and scaler.is_enabled() else None,
            device=device_of(model, optimizers.first and optimizers.first.optimizer),
            history=self.state.history,
            host=host.name,
            frozen=Frozen(model),
            real_rates=optimizers.real,
            counts_steps=optimizers.first is not None and optimizers.first.sees_updates,
        )
        self.sender = Sender(self.state, optimizers, ranks, host, access)
        self.roster = Roster(hooks, self.sender, self.state, self.captures, defaults, profile)
        self.rows = Rows(self.state, self.sender, optimizers, ranks)
        self.epoch_watch = EpochWatch(self.sender.table, self.state)
        saver = saver or Saver()
        best_saves = BestSaves(access.best_saves, saver.path_of)
        own = (LoopState(loop_state), best_saves, save_frozen)
        self.snapshots = Snapshots(self.state, self.sender, optimizers, ranks, model, *own)
        self.rollbacks = self.snapshots.rollbacks
        self.checkpoints = Checkpoints(saver, self.state, self.sender, self.snapshots)
        self._save_points: SavePoints | None = None
        self._needed_at = -1  # the count of attempted updates at the last validation
        self._step_hooks: list[StepHooks] = []

    @property
    def is_running(self) -> bool:
        return self.roster.status is Status.RUNNING

    def updates(self, members: list[Rates], clip_norm: float | None = None) -> Updates:
        replicas = None if self.optimizers.take_turns else self.replicas  # such loops toggle parameters all the time
        return Updates(self.sender, self.state, self.optimizers, members, self.model, replicas, clip_norm)

    def claim(self) -> None:
        """Take over the optimizers and the hooks from any earlier run."""
        self.roster.claims.check()
        for rates in self.optimizers:
            earlier = _LIVE[rates.optimizer]() if rates.optimizer in _LIVE else None
            if earlier and earlier is not self:
                earlier.finish("interrupted")
            _LIVE[rates.optimizer] = ref(self)
        if not self.is_running:
            self.optimizers.note_given_groups()
        self.roster.claim()

    def load(self, snapshot: Mapping[str, Any], subject: str = "This state") -> None:
        """One that does not fit is refused, and changes nothing."""
        self.snapshots.check(snapshot, subject)
        self.claim()
        self.snapshots.load(snapshot, subject)
        self.rows.forget()
        self.checkpoints.note_loaded()
        if self.is_running:
            self.optimizers.warn_of_other_rates()

    def begin(self, *, hook_steps: bool = False, settles_at_steps: bool = False, **access: Any) -> None:
        """Start, or go on. With `hook_steps`, the optimizers' own `step` drives the updates, and may also settle."""
        self.claim()
        self.sender.update_access(**access)
        if hook_steps:
            self._hook_steps(settles_at_steps)
        self.state.clock.start()
        self.roster.open()
        self.sender.access.frozen.begin()  # after the hooks that freeze
        self.optimizers.warn_of_other_rates()

    def finish_events(self) -> None:
        """Deliver what an error between two updates has cut off. An epoch's start and end come again by themselves."""
        self.rows.finish()
        self.checkpoints.finish_announcing()
        if self.state.stopped and not self.state.position.awaits_the_epochs_end:
            ending.call_periodic_hooks(self.sender, self.state.position.epoch)

    def enter_epoch(self) -> bool:
        """Go on with the open epoch, or else start one. Returns whether to train it."""
        position = self.state.position
        if position.phase in (Phase.BETWEEN, Phase.STARTING):
            return self.start_epoch(position.epochs_done + 1)
        position.open_epoch()
        self.snapshots.placement.follow()
        if not self.sender.is_open("epoch"):
            self.sender.open_scope("epoch")
        return True

    def start_epoch(self, number: int | None = None) -> bool:
        """Whether to train this epoch. If a hook skips it, or stops the run, it is over already."""
        state = self.state
        self.roster.claims.check()
        state.position.start_epoch(number)
        state.orders.epoch_done()
        self.snapshots.placement.follow()
        self.sender.open_scope("epoch")
        was_stopped = state.stopped
        self.sender.send(EpochStarted)
        state.position.open_epoch()
        if state.orders.end_epoch or (state.stopped and not was_stopped):
            self._leave_epoch()
            return False
        if self.replicas:
            self.replicas.follow_freezing()
        return True

    def ensure_epoch(self) -> None:
        """For loops that announce no epochs: whatever happens after one has ended starts the next."""
        self.roster.claims.check()
        if not self.state.position.in_epoch and not self.start_epoch():
            self.state.position.open_epoch()

    def block_steps(self) -> None:
        """Make whatever steps a host still takes do nothing."""
        for hooks in self._step_hooks:
            hooks.block()

    def report(self, values: Mapping[str, float], mid_epoch: bool = False) -> None:
        """Add a row, whose values are the same on all ranks."""
        self.roster.claims.check()
        if self.sender.wants[WeightsNeeded] and any(
            one.routing.changes_weights for one in self.sender.wants[MetricsReported]
        ):
            self._check_weights_that_may_be_kept()
        known = len(self.state.metrics)
        self.rows.add(values, mid_epoch)
        if self.sender.table.measured_names and len(self.state.metrics) > known and self.roster.metrics_are_known:
            self.roster.check_metrics()  # only now are the keys of a measure's mapping known
        self.roster.check_metrics_of_latecomers()
        if self._save_points:
            self._save_points.note_row()
        if mid_epoch:
            self.epoch_watch.note_unended_epoch()

    def end_epoch(self, cut_short: bool = False) -> None:
        """An epoch that is `cut_short` by a limit stays open, so that a higher limit can go on with it."""
        sender = self.sender
        if cut_short:
            self.epoch_watch.note_unended_epoch()
        with self._ending_early() if cut_short else nullcontext():
            sender.send(EpochCompleted, cut_short=cut_short)
        try:
            if self.state.stopped:
                ending.call_periodic_hooks(sender, self.state.position.epoch)
        finally:
            if cut_short:
                self.state.position.cut_epoch_short()
                sender.close_scope("epoch")
            else:
                self._leave_epoch()

    def settle(self) -> None:
        """A point between updates, at which every hook has run."""
        if self.replicas:
            self.replicas.follow_freezing()
        if self.state.orders.is_unsettled:
            self.rollbacks.carry_out()
            self.checkpoints.save_requested()

    def need_weights(self) -> None:
        """Call this before a validation."""
        self.snapshots.need_weights()
        self._needed_at = self.state.position.attempts

    def _check_weights_that_may_be_kept(self) -> None:
        """A hook may keep the weights of a row that had no validation."""
        if self._needed_at != self.state.position.attempts:
            self.need_weights()

    def finish(
        self, reason: CompletionReason | None = None, error: BaseException | None = None, left_early: bool = False
    ) -> None:
        """Send `RunCompleted` once, and let go of everything, whatever raises."""
        was_running = self.is_running
        try:
            self.roster.close()
            self._save_points = None
            while self._step_hooks:
                self._step_hooks.pop().remove()
            if was_running:
                self._complete(reason, error, left_early)
        finally:
            self.state.clock.stop()
            if was_running:
                self.optimizers.note_own_groups()
            self.checkpoints.close()

    @contextmanager
    def finishing(self) -> Iterator[None]:
        """Finish after the block, in the way that it ended."""
        try:
            yield
            if self.is_running:
                self.need_weights()
        except Signalled as signalled:
            self.interrupt(signalled)
        except BaseException as error:
            self.finish(error=error)
            raise
        self.finish()

    def interrupt(self, signalled: Signalled) -> NoReturn:
        try:
            self.settle()
            self.checkpoints.save_last()
        finally:
            self.finish(error=signalled.outcome())
        raise signalled.outcome() from None  # kept in a variable, it would form a cycle with its traceback

    def _hook_steps(self, settles: bool) -> None:
        optimizers = self.optimizers
        scaler = self.sender.access.scaler
        if settles:
            self._save_points = SavePoints(self.state, self.model, self.settle, optimizers.take_turns)
        if optimizers.are_joint and (why := optimizers.why_updates_are_unseen()):
            raise ValueError(f"These optimizers cannot make one update: {why}.")
        for members in [list(optimizers)] if optimizers.are_joint else [[rates] for rates in optimizers]:
            updates = self.updates(members)
            joint = JointUpdate(updates, scaler) if len(members) > 1 else None
            shared = (optimizers, updates, self.state, self.roster.claims, scaler, self._start_with_a_step)
            hooked = [rates for rates in members if rates.sees_updates]
            self._step_hooks += [StepHooks(rates, *shared, self._save_points, joint) for rates in hooked]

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
            preserved_randomness(sender.access.device),
            self.state.measured.left_out(),
        ):
            yield

    def _leave_epoch(self) -> None:
        orders = self.state.orders
        for rates in self.optimizers:
            rates.refresh()  # so that a write as this epoch ends and one as the next begins count as two
            if not rates.per_step and not orders.skip_scheduler:
                rates.advance()
        self.optimizers.review_counter()
        orders.pop_skip_scheduler()
        orders.epoch_done()
        self.state.position.leave_epoch()
        self.sender.close_scope("epoch")

    def _complete(self, reason: CompletionReason | None, error: BaseException | None, left_early: bool) -> None:
        """Every hook gets to clean up, and then the contexts unwind."""
        sender = self.sender
        if reason is None and error is not None:
            reason = "failed" if isinstance(error, Exception) else "interrupted"
        taken = self.roster.claims.lost  # hooks that were taken serve their new run
        clean_up = ending.CleanUp(sender, () if taken else sender.wants[RunCompleted])
        try:
            try:
                sender.close_scope("epoch", error)
            finally:
                clean_up.send(reason or ("stopped" if self.state.stopped else "normal_completion"), left_early)
            if reason is None:
                clean_up.carry_out()
                self.checkpoints.save_requested()
                self.checkpoints.finish_writing(wait=True)
        finally:
            sender.close_scope("run", error)
        failures = clean_up.failures
        for other in failures if error else failures[1:]:
            warn(f"While cleaning up, {other!r} was raised {other.__notes__[-1]}.")
        if failures and not error:
            raise failures.pop(0)  # held here, it would form a cycle with its traceback, and keep the model alive


def _refuse_what_cannot_be_saved(model: Any, optimizers: Optimizers, ranks: Ranks) -> None:
    if any(is_a(rates.optimizer, "ZeroRedundancyOptimizer") for rates in optimizers):
        raise ValueError(
            "A ZeroRedundancyOptimizer's state cannot go into a checkpoint. "
            "Use fully_shard with a plain optimizer, or leave checkpoint_dir out."
        )
    if ranks.size > 1 and has_fsdp1(model):
        raise ValueError(
            "A FullyShardedDataParallel (FSDP1) model's optimizer cannot go into a checkpoint. "
            "Use fully_shard, or leave checkpoint_dir out."
        )
