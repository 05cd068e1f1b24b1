"""What hooks have decided and the loop has yet to do."""

from __future__ import annotations

from attrs import define, field

from hooklib.core.directive_fields import BestSave
from hooklib.core.directives import TrainingDirective
from hooklib.core.errors import DirectiveConflictError


@define
class Orders:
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
    is_unsettled: bool = field(init=False)  # whether something waits for a point between updates
    needs_pause: bool = field(init=False)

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
            self.best_saves[save.tag] = (max if save.mode == "max" else min)(rivals, key=lambda one: one.value)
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

    def pop_skip_scheduler(self) -> bool:
        skip = self.skip_scheduler
        self.skip_scheduler = False
        return skip

    def pop_save(self) -> tuple[str | None, BestSave | None]:
        tag = self.saves.pop(0)
        self._sum_up()
        return tag, self.best_saves.pop(tag, None)

    def put_back_save(self, tag: str | None, best: BestSave | None) -> None:
        self.saves = list(dict.fromkeys([tag, *self.saves]))
        if best:
            self.best_saves[tag] = best
        self._sum_up()

    def note_writing(self, is_writing: bool) -> None:
        self.is_writing = is_writing
        self._sum_up()

    def pop_rollback_and_snapshots(self) -> tuple[tuple[str | None, ...], list[str | None]]:
        both = self.rollback, self.snapshots
        self.rollback = ()
        self.snapshots = []
        self._sum_up()
        return both

    def _sum_up(self) -> None:
        self.concern_update = bool(self.clipper or self.skip_reason)
        self.is_unsettled = bool(self.saves or self.snapshots or self.rollback or self.is_writing)
        self.needs_pause = self.is_unsettled or self.end_epoch
