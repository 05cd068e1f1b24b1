"""`run.batches`: the passes over an epoch's data, and the way back to the batch at which a run was saved."""

from __future__ import annotations

import itertools
from collections.abc import Generator, Iterator, Mapping
from typing import Any

from attrs import frozen

from hooklib.backend import plain, trees
from hooklib.backend.data import loaders
from hooklib.backend.data.batches import are_class_labels, check_data, count_of_labels, join, split, weight_of
from hooklib.backend.data.feed import Feed, Place, state_of
from hooklib.backend.data.splitting import Splitter
from hooklib.backend.data.workers import outliving_signals
from hooklib.backend.models import is_causal
from hooklib.core import events as e
from hooklib.run import landmark
from hooklib.run.body import Body, Section
from hooklib.run.course import Course
from hooklib.run.diagnostics import SkipStreak
from hooklib.run.lifecycle import Lifecycle
from hooklib.run.loop_events import LoopEvents
from hooklib.run.saving.snapshot import Snapshot
from hooklib.run.saving.user_state import Objects
from hooklib.run.signals import Signals

_SKIPPED = object()
__tracebackhide__ = True


@frozen
class _AsSaved:
    """All that is put back once the data has caught up."""

    streams: landmark.Landmark
    objects: Snapshot | None  # None if the loop has no top that could move them
    gradients: Mapping[int, Any]


class Batches:
    """A resume inside an epoch runs the top of its body again, and then passes over the batches that are done."""

    def __init__(self, run: Lifecycle, body: Body, events: LoopEvents, signals: Signals) -> None:
        self.feed: Feed | None = None
        self.left_in: Any = None  # the data of a loop that was left in this process
        self.is_open = False  # whether this epoch has had its call
        self._run = run
        self._body = body
        self._events = events
        self._signals = signals
        self._is_causal = is_causal(run.model)
        self._skips = SkipStreak("batches")
        self._batch: Any = None  # in hand
        self._objects: Objects = {}  # what was in the user's state at this epoch's call
        self._saved: Mapping[str, Any] = {}  # of a resume, until the data has been brought there
        self._as_saved: _AsSaved | None = None
        # A script may keep one loader or build a new one in each epoch. Only the first carries its state over.
        self._carries_over: bool | None = None
        self._as_first_given: str | None = None
        self._as_left: str | None = None

    @property
    def is_repeating_the_top(self) -> bool:
        return self._as_saved is not None

    def start_epoch(self) -> None:
        self.is_open = False
        self._as_left = _fingerprint(self.feed.original) if self.feed else None

    def repeat_the_top(self, start: landmark.Landmark, has_top: bool) -> None:
        """Go back to the epoch's `start`. Until the data has caught up, nothing that the loop does counts."""
        run = self._run
        gradients = {index: grad.clone() for index, grad in self._body.gradients.state_dict().items()}
        self._as_saved = _AsSaved(landmark.take(run), run.serializer.copy_objects() if has_top else None, gradients)
        if has_top:
            run.optimizers.drop_added_groups(start["groups"])  # which the top will add again
        landmark.go_back_to(run, start)
        run.block_steps()

    def as_saved(self, snapshot: Snapshot) -> Snapshot:
        """A snapshot that is taken meanwhile, without what the top has moved."""
        assert self._as_saved is not None
        assert self._as_saved.objects is not None
        objects = {key: value for key, value in self._as_saved.objects.items() if key != "left_out"}
        model = {"model": snapshot["model"] | objects["model"]} if "model" in snapshot else {}
        own_loop = snapshot["own_loop"] | {"streams": self._as_saved.streams}
        return snapshot | objects | model | {"own_loop": own_loop, "gradients": self._as_saved.gradients}

    def put_back(self) -> None:
        """End that, with all as it was saved."""
        run = self._run
        saved = self._as_saved
        if saved is None:
            return
        self._as_saved = None
        if saved.objects is not None:
            run.serializer.put_back_objects(saved.objects, self._saved["identities"], self.feed and self.feed.original)
        self._body.gradients.load_state_dict(saved.gradients)
        landmark.go_back_to(run, saved.streams)
        run.block_steps(False)

    def open(self, data: Any, sets_epoch: bool) -> int | None:
        """Take the data for this epoch. Returns how many of its batches are left, if that is known."""
        check_data("run.batches' data", data)
        run = self._run
        is_the_same = self.feed is not None and self.feed.original is data
        if self.feed and is_the_same:
            self.feed.measure()
        else:
            splitter = Splitter(run.ranks, wanted=False)
            given = run.access.device, None, self._signals.has_come, self._place_in(data)
            self.feed = Feed(data, splitter, *given, sets_epoch, run.serializer.user_state.generators)
        if self._as_left is not None:
            self._carries_over = self._as_left == _fingerprint(data) and (is_the_same or not loaders.is_stateful(data))
        self._as_first_given = self._as_first_given or _fingerprint(data)
        self.is_open = True
        if not self.is_repeating_the_top:
            run.position.go_to_batch(0)
            self._body.reports_to_repeat = 0
        self._events.add(e.BatchPrepared, e.BatchCompleted)
        length = self.feed.length
        if length != run.access.batches_per_epoch:
            run.sender.update_access(batches_per_epoch=length)
        return length and max(length - run.position.batch, 0) + ("batch" in self._saved)

    def passes(self, course: Course) -> Generator[Any, None, None]:
        """The batches that are left, as hooks have left them."""
        run = self._run
        body = self._body
        position = run.position
        feed = self.feed
        assert feed
        with outliving_signals([feed.data]):
            feed.catch_up(position.epoch, position.batch)
            self.put_back()
            untouched = [plain.rebuilt(self._saved["batch"])] if "batch" in self._saved else []
            self._saved = {}
            self._objects = run.serializer.user_state.objects()
            body.start_passes()
            batches = feed.rest_of_epoch(position.epoch, position.batch)
            if untouched:
                batches = itertools.chain([(untouched[0], position.batch == feed.length)], batches)
            is_used_up = bool(untouched) or feed.is_used_up(position.batch)
            for batch, is_last in course.passes(batches, body.gradients_wait, is_used_up=is_used_up):
                if untouched:  # hooks have prepared it before the save
                    untouched = []
                else:
                    position.next_batch()
                    if run.wants[e.BatchPrepared] and (batch := self._prepared(batch, is_last)) is _SKIPPED:
                        continue
                self._batch = batch
                body.parts = split(batch)
                body.weight = self._weight_of(batch, body.parts[1])
                body.start_pass()
                yield batch
                if not run.is_running or body.section is not Section.PASS:
                    return
                self._batch = None
                body.end_pass()
        run.roll_back()

    def can_keep_the_batch(self) -> bool:
        return plain.is_data(self._batch)

    def state_dict(self, with_the_batch: bool) -> dict[str, Any]:
        """`with_the_batch` is for a pass that was left before it had trained."""
        if self._saved:
            return dict(self._saved)
        state = {
            "feed": self.feed and self.feed.state_dict(),
            "carries_over": self._carries_over,
            "as_first_given": self._as_first_given,
            "identities": self._run.serializer.user_state.identities(self._objects),
        }
        return state | ({"batch": plain.dumped(self._batch)} if with_the_batch else {})

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        self.feed = None
        self._saved = saved
        self._carries_over = saved["carries_over"]
        self._as_first_given = saved["as_first_given"]
        self._as_left = None

    def _place_in(self, data: Any) -> Place | None:
        place: Place | None = self._saved.get("feed")
        if place and data is self.left_in and isinstance(data, Iterator):
            return {**place, "goes_on": True}
        if place is None or self.is_repeating_the_top:
            return place
        carries_over = self._carries_over
        if carries_over is None:  # the run has had one epoch, so the loader is the same if it comes as that one did
            carries_over = loaders.is_stateful(data) or self._as_first_given == _fingerprint(data)
        return place if carries_over else None

    def _weight_of(self, batch: Any, targets: Any) -> Any:
        """A mapping with a label for each token is for a model that takes the mean over those."""
        if isinstance(batch, Mapping) and are_class_labels(targets) and targets.ndim > 1:
            return count_of_labels(targets, self._is_causal).float()
        return weight_of(batch, targets, None)

    def _prepared(self, batch: Any, is_last: bool) -> Any:
        if e.BatchPrepared in self._events.emits:
            return batch
        run = self._run
        inputs, targets = split(batch)
        run.pending.batch_done()
        event = run.sender.send(e.BatchPrepared, inputs=inputs, targets=targets, metadata={"is_last": is_last})
        if run.pending.skip_batch:
            run.pending.batch_done()
            self._skips.add(run.position.global_batch_step, run.pending.skipper)
            return _SKIPPED
        is_unchanged = event.inputs is inputs and event.targets is targets
        return batch if is_unchanged else join(batch, event.inputs, event.targets)


def _fingerprint(data: Any) -> str:
    return trees.fingerprint(state_of(data))
