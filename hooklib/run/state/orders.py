"""What hooks have decided and the loop has yet to do."""

from __future__ import annotations

from attrs import define, field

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

    def pop_saves(self) -> list[str | None]:
        tags = self.saves
        self.saves = []
        self._sum_up()
        return tags

    def put_back_saves(self, tags: list[str | None]) -> None:
        self.saves = list(dict.fromkeys([*tags, *self.saves]))
        self._sum_up()

    def _sum_up(self) -> None:
        self.concern_update = bool(self.clipper or self.skip_reason)
        self.is_unsettled = bool(self.saves)
        self.needs_pause = self.is_unsettled or self.end_epoch
