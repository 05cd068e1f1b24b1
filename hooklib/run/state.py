"""All that a run knows about itself: where it is, what hooks have asked for, and its history."""

from __future__ import annotations

import enum
import os
from collections.abc import Collection, Mapping
from typing import Any

from attrs import define, evolve, field, fields

from hooklib.backend.ranks import Ranks
from hooklib.core.directive_fields import BestSave
from hooklib.core.directives import TrainingDirective
from hooklib.core.errors import DirectiveConflictError
from hooklib.core.metric_names import is_bookkeeping
from hooklib.core.metrics import ExpectedMetrics, Metrics
from hooklib.run.clock import StepClock, Stopwatch
from hooklib.run.history.history import History
from hooklib.run.history.journal import Journal
from hooklib.run.means import Measured
from hooklib.run.phases import Phases


class Phase(enum.Enum):
    BETWEEN = "between epochs"
    STARTING = "in an epoch whose start hooks have yet to hear of"
    OPEN = "in an epoch"
    CUT_SHORT = "in an epoch that a limit has ended, and that a higher one may go on with"


@define
class Position:
    """The run's counters."""

    epoch: int = 0
    batch: int = 0
    global_batch_step: int = 0
    step: int = 0
    attempts: int = 0
    accumulation_index: int = 0
    accumulation_steps: int = 1
    phase: Phase = Phase.BETWEEN
    epoch_began_at: int = 0  # the step
    reported: bool = False  # whether a row for the epoch's end has been added since the last update
    passes: int | None = None  # how many are done, in a run that goes by `run.steps`

    @property
    def in_epoch(self) -> bool:
        return self.phase is not Phase.BETWEEN

    @property
    def awaits_the_epochs_end(self) -> bool:
        return self.phase in (Phase.STARTING, Phase.OPEN)

    @property
    def epochs_done(self) -> int:
        return self.epoch - 1 if self.in_epoch else self.epoch

    @property
    def epoch_has_update(self) -> bool:
        return self.step > self.epoch_began_at

    def start_epoch(self, number: int | None = None) -> None:
        self.epoch = number or self.epoch + 1
        self.batch = 0
        self.phase = Phase.STARTING
        self.epoch_began_at = self.step
        self.reported = False

    def open_epoch(self) -> None:
        self.phase = Phase.OPEN

    def cut_epoch_short(self) -> None:
        self.phase = Phase.CUT_SHORT

    def leave_epoch(self) -> None:
        self.phase = Phase.BETWEEN

    def accumulate(self, batches: int) -> None:
        self.accumulation_steps = batches

    def next_batch(self, accumulation_index: int = 0) -> None:
        self.batch += 1
        self.global_batch_step += 1
        self.accumulation_index = accumulation_index

    def go_to_batch(self, batch: int) -> None:
        self.batch = batch

    def take_back_batches(self, count: int) -> None:
        self.batch -= count
        self.global_batch_step -= count

    def count_passes(self, done: int | None) -> None:
        self.passes = done

    def attempted(self) -> None:
        self.attempts += 1

    def stepped(self) -> None:
        self.step += 1
        self.reported = False

    def jump_to(self, step: int) -> None:
        """Take over the count of updates that this run has not seen."""
        self.step = step
        self.attempts = step
        self.epoch_began_at = step

    def row_added(self, mid_epoch: bool) -> None:
        self.reported = not mid_epoch


@define
class Pending:
    """What hooks have decided and the loop has yet to do."""

    clip_norm: float | None = None
    no_clipping: bool = False
    clipper: str = ""  # the hook that gave one of those two
    skip_reason: str | None = None
    skip_scheduler: bool = False
    skip_batch: bool = False
    defer: bool = False
    end_epoch: bool = False
    saves: list[str | None] = field(factory=list)
    best_saves: dict[str | None, BestSave] = field(factory=dict)  # for some of those
    snapshots: list[str | None] = field(factory=list)
    rollback: tuple[str | None, ...] = ()  # the one tag, if any
    is_writing: bool = False  # a checkpoint, in the background. It is not stored.
    skipper: str = ""  # the hook that last skipped an update or a batch, for a warning. It is not stored.

    # These sum up the others, so that a step which has no order looks at nothing else.
    concern_update: bool = field(init=False)
    has_pending: bool = field(init=False)  # whether something waits for a point between updates
    needs_pause: bool = field(init=False)
    is_calm: bool = field(init=False, eq=False)  # known to ask nothing of updates and batches. Any change ends that.

    def __attrs_post_init__(self) -> None:
        self._sum_up()

    def check(self, hook: str, directive: TrainingDirective) -> None:
        """Refuse what contradicts an order from an earlier event of the same update."""
        wants_clip = directive.gradient_clip_norm is not None
        if (wants_clip and self.no_clipping) or (directive.disable_gradient_clipping and self.clip_norm is not None):
            raise DirectiveConflictError(
                f"{self.clipper} and {hook} conflict: one sets gradient_clip_norm and the other disables "
                "clipping, for the same update. Gate one of them, so that they never act together."
            )
        if self.rollback and directive.rollback_tags not in ((), self.rollback):
            raise DirectiveConflictError(
                f"{hook} asks for a rollback to {directive.rollback_tags[0]!r}, and one to {self.rollback[0]!r} is "
                "still to be carried out. Gate one of the hooks, so that they never act together."
            )

    def take(self, hook: str, directive: TrainingDirective) -> None:
        if (norm := directive.gradient_clip_norm) is not None:
            self.clip_norm = norm if self.clip_norm is None else min(norm, self.clip_norm)
            self.clipper = hook
        if directive.disable_gradient_clipping:
            self.no_clipping = True
            self.clipper = hook
        if directive.skip_optimizer_step:
            self.skip_reason = self.skip_reason or directive.reason or f"skipped by {hook}"
        if directive.skip_optimizer_step or directive.skip_batch:
            self.skipper = hook
        self.skip_scheduler |= directive.skip_scheduler_step
        self.skip_batch |= directive.skip_batch
        self.defer |= directive.defer_step
        self.end_epoch |= directive.end_epoch
        self.saves += [tag for tag in directive.save_tags if tag not in self.saves]
        for save in directive.save_best:
            rivals = [self.best_saves.get(save.tag, save), save]
            self.best_saves[save.tag] = (max if save.mode == "max" else min)(rivals, key=lambda rival: rival.value)
        self.snapshots += [tag for tag in directive.snapshot_tags if tag not in self.snapshots]
        self.rollback = directive.rollback_tags or self.rollback
        self._sum_up()

    def clip_limit(self, default: float | None) -> float | None:
        """The norm to clip the update in hand to, if any."""
        if self.no_clipping:
            return None
        return default if self.clip_norm is None else self.clip_norm

    def update_done(self) -> None:
        self.clip_norm = None
        self.no_clipping = False
        self.clipper = ""
        self.skip_reason = None
        self._sum_up()

    def batch_done(self) -> None:
        self.skip_batch = False
        self.defer = False

    def epoch_done(self) -> None:
        self.end_epoch = False
        self._sum_up()

    def scheduler_step_done(self) -> None:
        self.skip_scheduler = False

    def pop_save(self, first: Collection[str | None] = ()) -> tuple[str | None, BestSave | None]:
        tag = min(self.saves, key=lambda tag: tag not in first)
        self.saves.remove(tag)
        self._sum_up()
        return tag, self.best_saves.pop(tag, None)

    def put_back_save(self, tag: str | None, best: BestSave | None) -> None:
        self.saves = list(dict.fromkeys([tag, *self.saves]))
        if best:
            self.best_saves[tag] = best
        self._sum_up()

    def set_writing(self, is_writing: bool) -> None:
        self.is_writing = is_writing
        self._sum_up()

    def pop_rollback_and_snapshots(self) -> tuple[tuple[str | None, ...], list[str | None]]:
        both = self.rollback, self.snapshots
        self.rollback = ()
        self.snapshots = []
        self._sum_up()
        return both

    def calm_down(self) -> None:
        """Updates and batches concern no hook. That makes a calm, unless an order waits."""
        self.is_calm = not (self.concern_update or self.skip_scheduler or self.needs_pause)

    def stir(self) -> None:
        """The next update or batch may have more to do."""
        self.is_calm = False

    def _sum_up(self) -> None:
        self.stir()
        self.concern_update = bool(self.clipper or self.skip_reason)
        self.has_pending = bool(self.saves or self.snapshots or self.rollback or self.is_writing)
        self.needs_pause = self.has_pending or self.end_epoch


class RunState:
    """`position`, `pending` and `history` stay the same objects throughout, so the loop and the user may hold them."""

    def __init__(self, ranks: Ranks) -> None:
        self.id = os.urandom(8).hex()
        self.position = Position()
        self.pending = Pending()
        self.history = History()
        self.phases = Phases()
        self.journal = Journal(self.history.decisions)
        self.metrics = Metrics()
        self.clock = Stopwatch()
        self.step_clock = StepClock(self.clock)
        self.measured = Measured(ranks)
        self.snapshot_steps: dict[str | None, int] = {}  # by tag

    @property
    def stopped(self) -> bool:
        return self.history.stop_reason is not None

    def stop(self, reason: str) -> None:
        """The first reason stands."""
        if not self.stopped:
            self.history.stop_reason = reason

    def clear_stop(self) -> None:
        self.history.stop_reason = None

    def note(self, who: str, what: str) -> None:
        """A line in the journal for something that no hook has decided."""
        self.journal.record(self.position.epoch, self.position.step, who, TrainingDirective(reason=what), "", None)

    def adopt_id(self, run_id: str) -> None:
        self.id = run_id

    def expect(self, expected: ExpectedMetrics) -> None:
        self.metrics = evolve(self.metrics, expected=expected)

    def add_row(self, values: Mapping[str, float], rates: Mapping[str, float], mid_epoch: bool) -> None:
        rows = self.history.rows
        rows.append({"epoch": self.position.epoch, "step": self.position.step, **values, **rates})
        self.position.row_added(mid_epoch)
        self.metrics = self.metrics.updated(values, len(rows))

    def amend_row(self, values: Mapping[str, float], rates: Mapping[str, float]) -> None:
        """Give the last row the values that hooks have left in it."""
        rows = self.history.rows
        amended = {"epoch": rows[-1]["epoch"], "step": rows[-1]["step"], **values, **rates}
        rows[-1].clear()
        rows[-1].update(amended)
        self.metrics = self.metrics.updated(values, len(rows))

    def record_snapshot(self, tag: str | None) -> None:
        self.snapshot_steps[tag] = self.position.step

    def load_snapshot_steps(self, steps: Mapping[str | None, int]) -> None:
        self.snapshot_steps = dict(steps)

    def merge_epochs(self) -> None:
        """Each report so far has counted as an epoch. They turn out to be the start of the first."""
        for row in self.history.rows:
            row["epoch"] = min(row["epoch"], 1)
        self.position.start_epoch(1)
        self.position.open_epoch()

    def load(
        self,
        run_id: str,
        position: Position,
        pending: Pending,
        history: History,
        repeats: Mapping[str, list[int]],
        seconds: float,
    ) -> None:
        self.id = run_id
        _overwrite(self.position, position)
        _overwrite(self.pending, pending)
        summary = self.history.summary  # what the script has put there stays
        summary.update(history.summary | summary)
        _overwrite(self.history, evolve(history, summary=summary))
        self.journal = Journal(self.history.decisions, repeats)
        self.clock.set(seconds)
        latest = {}
        stamps = {}
        first_rows: dict[str, int] = {}
        for number, row in enumerate(history.rows, start=1):
            for name in row:
                if not is_bookkeeping(name):
                    latest[name] = row[name]
                    stamps[name] = number
                    first_rows.setdefault(name, number)
        self.metrics = Metrics(latest, stamps, len(history.rows), self.metrics.expected, first_rows)


def _overwrite(target: Any, source: Any) -> None:
    for attribute in fields(type(target)):
        setattr(target, attribute.name, getattr(source, attribute.name))
