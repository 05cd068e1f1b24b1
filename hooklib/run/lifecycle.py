"""The one lifecycle. `Trainer`, `attach`, `replay` and every adapter drive it:

begin, then for each epoch (start_epoch, updates and reports, end_epoch), then finish.
"""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NoReturn, TypeVar
from weakref import WeakKeyDictionary, ref

from attrs import evolve

from hooklib.backend.captures import Captures
from hooklib.backend.catalog import ParameterCatalog
from hooklib.backend.ranks import Ranks
from hooklib.backend.replicas import Replicas
from hooklib.backend.wrappers import is_module
from hooklib.core import events as e
from hooklib.core import questions as q
from hooklib.core.dispatch import Handler, Route, Verdict, ask, dispatch
from hooklib.core.hooks import TrainerHook
from hooklib.core.metrics import Catalog, Metrics
from hooklib.core.registry import HookRegistry
from hooklib.core.table import Table, check_order
from hooklib.run import deciding, ending, profiling, rows
from hooklib.run.agreement import Agreement
from hooklib.run.claims import Claims
from hooklib.run.history import History
from hooklib.run.host import RATE_ACTIONS, UPDATE_ACTIONS, Host
from hooklib.run.journal import Journal
from hooklib.run.optimizers import Optimizers
from hooklib.run.orders import Orders
from hooklib.run.position import Position, Stopwatch
from hooklib.run.scopes import Scopes
from hooklib.run.signals import Signalled
from hooklib.run.tap import Tap
from hooklib.run.updates import Updates

E = TypeVar("E", bound=e.TrainingEvent)
_LIVE: WeakKeyDictionary[Any, ref[Lifecycle]] = WeakKeyDictionary()  # by optimizer
__tracebackhide__ = True


class Saver:
    """How a loop writes checkpoints. This one writes none, as in a replay."""

    def save(self, tag: str | None) -> None:
        """Write one because a hook has asked."""

    def save_last(self) -> None:
        """Write one, if need be, because the run is ending."""

    def close(self) -> None:
        """Let go of the place where they go."""


class Lifecycle:
    """Once it has finished, none of its parts holds it, so dropping it frees the model and the loaders at once."""

    def __init__(
        self,
        hooks: Any,
        host: Host,
        optimizers: Optimizers,
        ranks: Ranks,
        *,
        model: Any = None,
        scaler: Any = None,
        profile: bool = False,
        defaults: Iterable[TrainerHook] = (),
    ) -> None:
        self.optimizers, self.ranks, self.model = optimizers, ranks, model
        self.scaler = scaler if scaler is not None and scaler.is_enabled() else None
        self.id = os.urandom(8).hex()
        self.position, self.orders, self.history = Position(), Orders(), History()
        self.journal, self.scopes, self.claims = Journal(self.history.decisions), Scopes(), Claims()
        self.seconds = Stopwatch()
        self.captures = Captures(model)
        self.replicas = Replicas(model) if ranks.size > 1 and is_module(model) else None
        self.agreement = Agreement(ranks, self.seconds) if ranks.size > 1 else None
        self.saver = Saver()
        self.has_folder = False  # of checkpoints, which the run keeps itself
        self.running = self.names_checked = self._ended = False
        self.epoch_began_at = 0  # the step
        self.metrics = Metrics()
        first = optimizers.first
        self.access = e.TrainingAccess(
            model=model,
            parameter_catalog=ParameterCatalog(model, optimizers.groups),
            optimizer=first and first.optimizer,
            scheduler=first and first.scheduler,
            scaler=self.scaler,
            device=next((p.device for p in model.parameters()), None) if is_module(model) else None,
            metrics=self.metrics,
            history=self.history,
            host=host.name,
            real_rates=optimizers.real,
            clock=(lambda: agreed.seconds) if (agreed := self.agreement) else self.seconds,
        )
        self._profile, self._taps, self._padding = profile, list[Tap](), list[Handler]()
        self._defaults = [Handler.of(part) for hook in defaults for part in hook._parts()]
        self._dispatch = self.agreement.dispatch if self.agreement else dispatch
        self.host = self.limited(host)
        self.registry = hooks if isinstance(hooks, HookRegistry) else HookRegistry(hooks)
        self.table = Table(self._review)
        self.routes = self.table.routes
        self.registry._serve(self.table)

    @property
    def stopped(self) -> bool:
        return self.history.stop_reason is not None

    def limited(self, host: Host) -> Host:
        """The host, less what these optimizers rule out."""
        obstacles = {action: self.optimizers.obstacle(action) for action in (*RATE_ACTIONS, *UPDATE_ACTIONS)}
        lacks: dict[object, str] = {action: why for action, why in obstacles.items() if why}
        if not self.optimizers.first:
            lacks |= dict.fromkeys(e.OPTIMIZER_EVENTS, lacks["lr_scales"])
        return evolve(host.without(lacks), schedule_per_step=any(rates.per_step for rates in self.optimizers))

    def expect(self, catalog: Catalog) -> None:
        self.show_metrics(evolve(self.metrics, catalog=catalog))

    def show_metrics(self, metrics: Metrics) -> None:
        access = object.__new__(e.TrainingAccess)  # as `evolve` would, which is too slow for every row
        vars(access).update(vars(self.access), metrics=metrics)
        self.metrics, self.access = metrics, access

    # The course of a run

    def claim(self) -> None:
        """Take over the optimizers and the hooks. Their state may be loaded after this."""
        self.claims.check()
        for rates in self.optimizers:
            if (earlier := _LIVE.get(rates.optimizer, lambda: None)()) and earlier is not self:
                earlier.finish("interrupted")
            _LIVE[rates.optimizer] = ref(self)
        self._ended = False
        self.registry._serve(self.table)
        check_order(self.table.handlers)
        self.claims.take(self.table.handlers)

    def begin(self, *, tap: bool = False, **access: Any) -> None:
        """Start, or go on. With `tap`, the optimizers' own `step` drives the updates."""
        self.claim()
        self.access = evolve(self.access, **access)
        self._padding = self.agreement.padding(self.table.handlers) if self.agreement else []
        self.running = True
        self.registry._serve(self.table)
        self._taps = [Tap(Updates(self, rates)) for rates in self.optimizers] if tap else []
        self.open_scope(q.RunScope)
        self.send(e.ModelReady)
        self.settle()

    def start_epoch(self, number: int | None = None) -> bool:
        """Whether to train this epoch. If a hook skips it, or stops the run, it is over already."""
        self.claims.check()
        position = self.position
        position.epoch, position.batch = number or position.epoch + 1, 0
        position.in_epoch, position.reported, self.epoch_began_at = True, False, position.step
        self.orders.end_epoch = False
        self.open_scope(q.EpochScope)
        was_stopped = self.stopped
        self.send(e.EpochStarted)
        if self.orders.end_epoch or (self.stopped and not was_stopped):
            self._leave_epoch()
            return False
        if self.replicas:
            self.replicas.follow_freezing()
        return True

    def ensure_epoch(self) -> None:
        """For loops that announce no epochs: whatever happens after one has ended starts the next."""
        self.claims.check()
        if not self.position.in_epoch and not self.start_epoch():
            self.position.in_epoch = True

    def hold_still(self) -> None:
        """Make whatever steps a host still takes do nothing."""
        for tap in self._taps:
            tap.blocked = True

    def report(self, values: Mapping[str, float], mid_epoch: bool = False) -> None:
        """Add a row, whose values are the same on all ranks."""
        self.claims.check()
        rows.add(self, values, mid_epoch)

    def check_names(self) -> None:
        """All metrics are known by name now, so a monitor whose own is not among them raises."""
        self.expect(evolve(self.metrics.catalog, awaits_validation=False))
        self.ask(q.MetricsKnown)
        self.names_checked = True

    def end_epoch(self, cut_short: bool = False) -> None:
        """An epoch that is `cut_short` by a limit stays open, so that a higher limit can go on with it."""
        self.send(e.EpochCompleted)
        if self.stopped:
            ending.make_final_calls(self)
        self.position.cut_short = cut_short
        if cut_short:
            self.scopes.close(q.EpochScope)
        else:
            self._leave_epoch()

    def settle(self) -> None:
        """A point between updates, at which every hook has run."""
        if self.replicas:
            self.replicas.follow_freezing()
        if self.orders.saves:
            self.save_point()

    def save_point(self) -> None:
        tags, self.orders.saves = self.orders.saves, []
        for tag in tags:
            self.saver.save(tag)

    def finish(self, reason: e.CompletionReason | None = None, error: BaseException | None = None) -> None:
        """Send `RunCompleted` once, and let go of everything, whatever raises."""
        running, self.running = self.running, False
        try:
            while self._taps:
                self._taps.pop().remove()
            self.captures.watch(())
            if running:
                ending.complete(self, reason, error)
        finally:
            self._ended = True
            self.saver.close()

    @contextmanager
    def finishing(self) -> Iterator[None]:
        """Finish after the block, in the way that it ended."""
        try:
            yield
        except Signalled as signalled:
            self.interrupt(signalled)
        except BaseException as error:
            self.finish(error=error)
            raise
        self.finish()

    def interrupt(self, signalled: Signalled) -> NoReturn:
        try:
            self.save_point()
            self.saver.save_last()
        finally:
            self.finish(error=signalled.outcome())
        raise signalled.outcome() from None  # kept in a variable, it would form a cycle with its traceback

    # Events

    def identity(self) -> e.StepIdentity:
        at = self.position
        return e.StepIdentity(
            at.epoch, at.batch, at.global_batch_step, at.step, at.accumulation_index, at.accumulation_steps,
            self.ranks.rank, self.ranks.size, at.attempts,
        )  # fmt: skip

    def send(self, kind: type[E], **payload: Any) -> E:
        """Build an event, call its hooks, carry out their directives, and return it as they left it."""
        return self.deliver(kind(self.access, self.identity(), **payload))

    def deliver(self, event: E, verdicts: list[Verdict] | None = None) -> E:
        verdicts = [] if verdicts is None else verdicts
        event = self._dispatch(self.routes[type(event)], event, verdicts)
        if verdicts:
            deciding.carry_out(self, verdicts, type(event))
        return event

    def ask(self, kind: type[e.TrainingEvent]) -> list[Any]:
        route: Route = self.routes[kind]
        return [answer for _, answer in ask(route, kind(self.access, self.identity()))] if route else []

    def open_scope(self, kind: type[e.TrainingEvent]) -> None:
        self.scopes.open(kind, self.ask(kind))

    @contextmanager
    def scope(self, kind: type[e.TrainingEvent]) -> Iterator[None]:
        try:
            self.open_scope(kind)
            yield
        except BaseException as error:
            self.scopes.close(kind, error)
            raise
        self.scopes.close(kind)

    def _leave_epoch(self) -> None:
        for rates in self.optimizers:
            if not rates.per_step and not self.orders.skip_scheduler:
                rates.advance()
        self.position.in_epoch = self.orders.end_epoch = self.orders.skip_scheduler = False
        self.scopes.close(q.EpochScope)

    def _review(self, handlers: list[Handler]) -> list[Handler]:
        if self._ended:  # it has no say over later changes, until it goes on
            return handlers
        taken = {handler.name for handler in handlers}  # a user's own hook replaces a default of its name
        handlers = self.host.admit(handlers + [handler for handler in self._defaults if handler.name not in taken])
        names = {name for handler in handlers for name in handler.routing.captures}
        if self.running:
            check_order(handlers)
            self.captures.watch(names)
            self.claims.take(handlers)
        else:
            self.captures.find(names)
        return (profiling.timed(handlers, self.history) if self._profile else handlers) + self._padding
