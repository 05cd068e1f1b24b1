"""Following a loop that writes `group["lr"]` itself."""

from __future__ import annotations

from attrs import define

from hooklib.core.errors import warn


@define
class LoopWrites:
    """One write may be a one-off, so a cut is still shown in the group. From the second, the loop finds its own value.

    A write over a cut is in doubt: `lr = 0.1` has replaced the cut, but `lr *= 0.9` has taken it in.
    """

    count: int = 0
    over_a_cut: bool = False
    warned: bool = False

    @property
    def are_habit(self) -> bool:
        return self.count >= 2

    def note(self, over_a_cut: bool) -> None:
        self.count = min(self.count + 1, 2)
        self.over_a_cut |= over_a_cut
        if self.are_habit and self.over_a_cut and not self.warned:
            self.warned = True
            warn(
                "The loop wrote group['lr'] while that held a hook's cut. Its value is taken as the uncut rate, so if "
                "it was computed from the old one, as in lr *= 0.9, the cut is now applied twice. Pass "
                "attach(..., writes_lr=True), and the loop always finds its own value there. In a hook, return "
                "set_lr or scale_lr instead."
            )

    def note_scheduler(self, over_a_cut: bool) -> None:
        """A scheduler has been built, which takes the rate that it finds as its base."""
        self.count = 2
        self.note(over_a_cut)
