"""Where a user's loop stands, as a checkpoint holds it, and how the loop goes on from there."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, Literal

from hooklib.backend.wrappers import is_module
from hooklib.run import landmark
from hooklib.run.body import Body, Section
from hooklib.run.lifecycle import Lifecycle
from hooklib.run.loop_events import LoopEvents
from hooklib.run.saving.snapshot import Snapshot
from hooklib.run.signals import Signals
from hooklib.run.state import Phase

if TYPE_CHECKING:
    from hooklib.run.batches import Batches

# The next epoch; the top of the open one; its next pass; its end; or nowhere exactly, inside a plain epoch.
ResumeAt = Literal["next", "top", "passes", "end", "plain"]


class Place:
    """Between two epochs or two passes, all is known. Inside the body, a resume has to repeat a part of it."""

    def __init__(self, run: Lifecycle, body: Body, events: LoopEvents, signals: Signals) -> None:
        self.has_begun = False  # a loop that the run drives, since the last load
        self.had_rows_before = False  # that loop
        self.epoch_has_report = False
        self.saved: Mapping[str, Any] = {}  # what the last load gave, until the loop goes on from it
        self.body_has_run = False  # in the open epoch
        self.is_in_doubt = False  # whether it was left at a place that cannot be told
        self._reports_per_epoch = 0  # as the last one had
        self._run = run
        self._body = body
        self._parts = (run, body, events, signals)
        self._batches: Batches | None = None
        self._start: landmark.Landmark | None = None  # of the open epoch
        self._resume_from: landmark.Landmark | None = None  # the start of the part of the body that would run again
        self._as_loaded: landmark.Landmark | None = None
        self._as_left: landmark.Landmark | None = None
        self._gradients: Mapping[int, Any] = {}  # of the last load

    @property
    def batches(self) -> Batches:
        if self._batches is None:
            from hooklib.run.batches import Batches  # which needs torch

            self._batches = Batches(*self._parts)
        return self._batches

    @property
    def is_in_batches(self) -> bool:
        """Whether the open epoch has called `run.batches`."""
        return self._batches is not None and self._batches.is_open

    @property
    def is_repeating_the_top(self) -> bool:
        return self._batches is not None and self._batches.is_repeating_the_top

    def resume_at(self) -> ResumeAt | None:
        """None before a loop that the run drives."""
        if not self.has_begun:
            return self.saved.get("resume_at")
        body = self._body
        if body.section is Section.OUTSIDE and not self._run.position.in_epoch:
            return "next"
        if body.section is Section.OUTSIDE:
            goes_by_steps = self._run.access.max_steps is not None or self._run.position.phase is Phase.CUT_SHORT
            return "passes" if goes_by_steps else "end"
        if body.section in (Section.BETWEEN, Section.PASS) or self.is_repeating_the_top:
            return "passes"
        if body.section is Section.BOTTOM:
            return "end" if body.is_reported else "passes"
        if body.is_reported and (body.has_updated or self._trains_unseen()):
            return "end"
        return "plain" if body.has_updated or self._run.position.epoch_has_update else "top"

    def is_resumable(self) -> bool:
        run = self._run
        body = self._body
        resume_at = self.resume_at()
        if self.is_in_doubt:
            return False
        if not self.has_begun or resume_at in ("next", "end"):
            return resume_at != "plain" or self.has_a_loader()
        if body.section is Section.PASS:
            return body.has_updated or self._pass_is_untouched()
        if body.section in (Section.BETWEEN, Section.OUTSIDE):
            return True
        if resume_at == "plain":
            return self.has_a_loader() and not landmark.schedulers_have_moved(run, self._start)
        if body.section is Section.TOP and self.body_has_run and body.gradients.may_wait():
            return False  # they may be those of a plain epoch's first passes
        is_seen = run.access.counts_steps or not self.body_has_run  # or else the weights may have moved
        return is_seen and not body.has_updated and not landmark.schedulers_have_moved(run, self._resume_from)

    # As the loop goes

    def begin(self) -> ResumeAt | None:
        """A loop begins. What the script has drawn or cleared since a load is put back. Returns where it goes on."""
        run = self._run
        resume_at = self.resume_at()
        if self.has_begun and resume_at in ("top", "passes"):  # it was left, and goes on as if resumed
            self._reload()
        elif self._as_left:
            landmark.go_back_to(run, self._as_left)
        if "streams" in self.saved and resume_at:
            self.go_back_to_the_load()
        if self._gradients:
            self._body.gradients.load_state_dict(self._gradients)
        if resume_at is None:
            self.had_rows_before = any(row["epoch"] for row in run.history.rows) and not run.position.attempts
        self.has_begun = True
        self.is_in_doubt = False
        self._body.enter(Section.OUTSIDE)
        self._as_left = None
        self.forget_the_load()
        return resume_at

    def start_a_phase(self) -> None:
        """The streams go on from where the script has brought them."""
        self._as_left = self._as_loaded = None
        self._gradients = {}
        if self._start:
            now = landmark.take(self._run)
            self._start = {**self._start, "groups": now["groups"], "schedulers": now["schedulers"]}

    def _reload(self) -> None:
        data = self._batches and self._batches.feed and self._batches.feed.original
        with self.as_it_was_left():
            self.load_state_dict(self.state_dict() | {"world_size": self._run.ranks.size})
        if self._batches:
            self._batches.left_in = data

    def go_back_to_the_load(self) -> None:
        if self._as_loaded:
            landmark.go_back_to(self._run, self._as_loaded)

    def forget_the_load(self) -> None:
        self.saved = {}
        self._gradients = {}
        self._as_loaded = None

    def start_epoch(self, resume_at: ResumeAt | None, has_top: bool) -> None:
        """`resume_at` is None for a new epoch."""
        self._body.enter(Section.TOP if has_top else Section.BETWEEN)
        self.body_has_run = False
        self.epoch_has_report = self.epoch_has_report and resume_at is not None
        if resume_at == "passes" and self._start and self._batches:
            self._batches.repeat_the_top(self._start, has_top)
            return
        self._start = landmark.take(self._run)
        self._resume_from = self._start if has_top else None
        if self._batches:
            self._batches.start_epoch()

    def start_passes(self) -> None:
        self._resume_from = None

    def end_passes(self) -> None:
        self._body.enter(Section.BOTTOM)
        self._body.was_left = False
        self._resume_from = landmark.take(self._run)

    def end_epoch(self) -> None:
        self._reports_per_epoch = self._body.reports
        self._body.end_epoch()
        self._resume_from = None

    def may_be_inside_an_epoch(self) -> bool:
        """In a plain loop, a report shows the epoch's end only if the loop makes none before that."""
        body = self._body
        more_may_follow = body.reports_in_mid_epoch or body.reports < self._reports_per_epoch
        return body.section is Section.TOP and (more_may_follow or body.gradients.may_wait())

    def leave(self) -> None:
        """The loop has been left. What the script draws before the run is closed is no part of it."""
        if self.is_repeating_the_top:
            self.batches.put_back()
            self._body.enter(Section.BETWEEN)
        self._as_left = self._as_left or landmark.take(self._run)

    @contextmanager
    def as_it_was_left(self) -> Iterator[None]:
        """A context with the run's own streams. What hooks draw in it is part of the run."""
        now = landmark.take(self._run)
        landmark.go_back_to(self._run, self._as_left or now)
        try:
            yield
        finally:
            self._as_left = self._as_left and landmark.take(self._run)
            landmark.go_back_to(self._run, now)

    # In checkpoints

    def state_dict(self) -> Snapshot:
        body = self._body
        if not self.has_begun and self.saved:
            return {"own_loop": dict(self.saved), "gradients": dict(self._gradients)}
        resume_at = self.resume_at()
        is_untouched = body.section is Section.PASS and not body.has_trained()
        repeats_a_part = resume_at == "top" or is_untouched
        own_loop = {
            "resume_at": resume_at,
            "streams": self._resume_from if resume_at in ("top", "passes") else None,
            "start": self._start,
            "reports": (body.reports if repeats_a_part else 0) + body.reports_to_repeat,
            "had_rows_before": self.had_rows_before,
            "epoch_has_report": self.epoch_has_report,
            "losses": body.mean.state_dict(),
            "batches": self._batches and self._batches.state_dict(is_untouched and self.is_in_batches),
            "reports_per_epoch": self._reports_per_epoch,
            "reports_in_mid_epoch": body.reports_in_mid_epoch,
            "pass_is_done": not is_untouched if body.section is Section.PASS else None,
        }
        return {
            "own_loop": own_loop,
            "gradients": body.gradients.state_dict() if self.has_begun or self._run.has_folder else {},
        }

    def load_state_dict(self, snapshot: Mapping[str, Any]) -> None:
        """After the run has been given the same snapshot."""
        run = self._run
        saved = self.saved = snapshot.get("own_loop") or {}
        self.has_begun = False
        self._as_left = self._resume_from = None
        self._body.enter(Section.OUTSIDE)
        self.had_rows_before = saved.get("had_rows_before", False)
        self.epoch_has_report = saved.get("epoch_has_report", False)
        self._body.reports_to_repeat = saved.get("reports", 0)
        self._start = saved.get("start")
        self._body.mean.load_state_dict(saved.get("losses"), run.access.device)
        self._gradients = snapshot.get("gradients", {})
        self._body.gradients.load_state_dict(self._gradients)
        if saved.get("streams"):
            landmark.go_back_to(run, saved["streams"])
        self._as_loaded = landmark.take(run)
        self._body.reports_in_mid_epoch = saved.get("reports_in_mid_epoch", False)
        self._reports_per_epoch = saved.get("reports_per_epoch", 0)
        if saved.get("pass_is_done") is not None:
            self._leave_the_pass(saved["pass_is_done"])
            self.saved = {**saved, "pass_is_done": None}
        self._batches = None
        if batches := saved.get("batches"):
            self.batches.load_state_dict(self._for_these_ranks(batches, snapshot["world_size"]))

    def _leave_the_pass(self, is_done: bool) -> None:
        """Under `run.steps`, one that was left counts whole or not at all."""
        position = self._run.position
        if position.passes is not None and is_done:
            position.count_passes(position.passes + 1)
        elif position.passes is not None and self._body.counts_batches:
            position.take_back_batches(1)

    def _for_these_ranks(self, batches: Mapping[str, Any], world_size: int) -> Mapping[str, Any]:
        """With another number of ranks, the same share of the epoch is done, but the batches are others."""
        run = self._run
        if world_size == run.ranks.size or not batches["feed"]:
            return batches
        run.position.go_to_batch(run.position.batch * world_size // run.ranks.size)
        return {**batches, "feed": batches["feed"] | {"batches": None, "loader": None}}

    def _trains_unseen(self) -> bool:
        """Whether its epochs have no updates that the run would see, so that a report is not one at their top."""
        position = self._run.position
        return not position.attempts and (position.epoch > 1 or not self._run.access.counts_steps)

    def _pass_is_untouched(self) -> bool:
        body = self._body
        if body.losses or body.reports or body.gradients.may_wait() or not self._run.access.counts_steps:
            return False
        return not self.is_in_batches or self.batches.can_keep_the_batch()

    def has_a_loader(self) -> bool:
        """Whether `state=` has one, which then knows the place in the data."""
        stateful = self._run.serializer.user_state.stateful
        return any(hasattr(value, "__iter__") and not is_module(value) for value in stateful)
