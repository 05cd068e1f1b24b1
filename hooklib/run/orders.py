"""What hooks have decided and the loop has yet to do."""

from __future__ import annotations

from attrs import define, field

from hooklib.core.directives import TrainingDirective
from hooklib.core.errors import DirectiveConflictError


@define
class Orders:
    concern_update: bool = False  # whether any of the next four is set
    clip_norm: float | None = None
    no_clipping: bool = False
    clipper: str = ""
    skip_reason: str | None = None
    skip_scheduler: bool = False
    skip_batch: bool = False
    defer: bool = False
    end_epoch: bool = False
    saves: list[str | None] = field(factory=list)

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
            self.clip_norm, self.clipper = norm if self.clip_norm is None else min(norm, self.clip_norm), hook
        if directive.disable_gradient_clipping:
            self.no_clipping, self.clipper = True, hook
        if directive.skip_optimizer_step:
            self.skip_reason = self.skip_reason or directive.reason or f"skipped by {hook}"
        self.concern_update = bool(self.clipper or self.skip_reason)
        self.skip_scheduler |= directive.skip_scheduler_step
        self.skip_batch |= directive.skip_batch
        self.defer |= directive.defer_step
        self.end_epoch |= directive.end_epoch
        self.saves += [tag for tag in directive.save_tags if tag not in self.saves]

    def update_done(self) -> None:
        self.concern_update = self.no_clipping = False
        self.clip_norm, self.clipper, self.skip_reason = None, "", None
