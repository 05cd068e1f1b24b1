"""Where a restart first differs from the unbroken run, why, and how to say so."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal

from attrs import frozen

from hooklib.core.text import html
from hooklib.resume_check.recording import Streams, Update

Cause = Literal[
    "nondeterministic", "not resumed", "weights", "data", "random", "gradients", "rate", "optimizer", "length"
]

# What differs, and the remedy. pytest shows only 240 characters of a result.
_TEXTS: dict[Cause, tuple[str, str]] = {
    "nondeterministic": (
        "Two unbroken runs differ",
        "Build everything inside train, and seed each generator of your own. "
        "On a GPU, call torch.use_deterministic_algorithms(True).",
    ),
    "not resumed": (
        "Every restart began at the first update",
        "Save into the folder several times in the run, and load from it. With hooklib, pass checkpoint_dir=folder "
        "and resume=True, and add a saving_hook.",
    ),
    "weights": (
        "the weights are none that it had",
        "Save and load the state_dict of every module that trains, and load it after any initialisation.",
    ),
    "data": (
        "the batch is another",
        "The place in the data is not saved, or the data draws on something that is not. Use run.batches and state=.",
    ),
    "random": (
        "a random stream is another",
        "Save the streams of torch, NumPy and Python, and restore them last, after passing over the finished batches.",
    ),
    "gradients": (
        "the gradients are others",
        "Save all that the loss depends on: a teacher, a counter, a GradScaler, and gradients that wait for an update.",
    ),
    "rate": (
        "the learning rate is another",
        "Save and load the scheduler and the optimizer, and build both before you load either.",
    ),
    "optimizer": (
        "the same gradients move it elsewhere",
        "Save and load the state_dict of every optimizer, with all else that acts inside its step.",
    ),
    "length": (
        "it makes more or fewer updates",
        "Save the count of epochs and steps, and the state of whatever stops the run, and go on from there.",
    ),
}


@frozen
class Restart:
    broken_at: int
    resumed_after: int | None  # None if that cannot be told
    update: int | None = None  # the first that differs
    cause: Cause | None = None

    @property
    def outcome(self) -> str:
        if self.cause:
            return f"differs at update {self.update}: {_TEXTS[self.cause][0]}"
        return "exact" if self.resumed_after else "began again"


@frozen(repr=False)
class ResumeCheck:
    """What `check_resume` has found. It is true if the job resumes exactly, and prints as an explanation."""

    cause: Cause | None
    update: int | None  # the first that differs, from 1
    _updates: int
    _restarts: Sequence[Restart] = ()

    @classmethod
    def of(cls, restarts: Sequence[Restart], updates: int) -> ResumeCheck:
        if all(restart.resumed_after == 0 for restart in restarts):
            return cls("not resumed", None, updates, restarts)
        first = _first_to_differ(restarts)
        return cls(first.cause, first.update, updates, restarts)

    @property
    def exact(self) -> bool:
        return self.cause is None

    def __bool__(self) -> bool:
        return self.exact

    def __repr__(self) -> str:
        return " ".join(self._sentences())

    def __str__(self) -> str:
        return "\n".join(self._sentences())

    def _repr_html_(self) -> str:
        rows = [
            (restart.broken_at, "?" if restart.resumed_after is None else restart.resumed_after, restart.outcome)
            for restart in self._restarts
        ]
        table = html.table(["broken at update", "resumed after update", "the run"], rows) if rows else ""
        finding, *remedy = self._sentences()
        return html.Markup(f"<div>{html.joined([finding, *map(html.note, remedy), table])}</div>")

    def _sentences(self) -> list[str]:
        if self.cause is None:
            points = sorted({restart.resumed_after for restart in self._restarts if restart.resumed_after})
            after = f"update{'s' * (len(points) > 1)} {', '.join(map(str, points))}"
            return [f"Exact. Resumed after {after} of {self._updates}, the run made each later update as if unbroken."]
        what, remedy = _TEXTS[self.cause]
        if self.cause in ("nondeterministic", "not resumed"):
            return [f"Not exact. {what}{f' at update {self.update}' if self.update else ''}.", remedy]
        first = _first_to_differ(self._restarts)
        resumed = f" and resumed after update {first.resumed_after}" if first.resumed_after else ""
        return [f"Not exact. Broken at update {first.broken_at}{resumed}, the run {first.outcome}.", remedy]


def agreeing(expected: Sequence[Update], seen: Sequence[Update]) -> int:
    """For how many updates the two agree."""
    for index, (one, other) in enumerate(zip(expected, seen, strict=False)):
        if not one.has_the_effect_of(other):
            return index
    return min(len(expected), len(seen))


def judge(unbroken: Sequence[Update], seen: Sequence[Update], broken_at: int, fresh: Sequence[Update]) -> Restart:
    """`seen` has the updates of the restart, and `fresh` the first of a start with its seed in an empty folder."""
    if not seen:
        return Restart(broken_at, None, broken_at, "length")
    start = _start_of(unbroken, seen, broken_at)
    if not start and (agreeing(fresh, seen) or len(seen) >= len(unbroken)):
        return Restart(broken_at, 0)
    if not start:
        return Restart(broken_at, None, min(len(unbroken) - len(seen) + 1, broken_at), "weights")
    expected = unbroken[start:]
    count = agreeing(expected, seen)
    if count == len(expected) == len(seen):
        return Restart(broken_at, start)
    known_weights = {update.weights for update in unbroken}
    if count == min(len(expected), len(seen)):
        cause: Cause = "length"
    elif any(update.is_first and update.weights not in known_weights for update in _first_turn(seen)):
        cause = "weights"
    else:
        cause = _cause(expected[count], seen[count], unbroken[start + count - 1].updated_streams)
    return Restart(broken_at, start, start + count + 1, cause)


def _first_turn(updates: Sequence[Update]) -> Sequence[Update]:
    """Up to an optimizer's second update. One that joins later may have been given its weights in mid-run."""
    return updates[: next((index for index, update in enumerate(updates) if not update.is_first), len(updates))]


def _start_of(unbroken: Sequence[Update], seen: Sequence[Update], broken_at: int) -> int | None:
    """How many updates the restart has left out. Several may begin from the same weights, as at a rate of 0."""

    def fit(start: int) -> tuple[int, bool, int]:
        return agreeing(unbroken[start:], seen), start + len(seen) == len(unbroken), start

    starts = [start for start in range(broken_at) if unbroken[start].weights == seen[0].weights]
    return max(starts, key=fit, default=None)


def _cause(expected: Update, seen: Update, earlier_streams: Streams) -> Cause:
    if expected.gradients != seen.gradients:
        if expected.data and seen.data and expected.data != seen.data:
            return "data"
        return "random" if _drew_others(earlier_streams, expected.streams, seen.streams) else "gradients"
    if _drew_others(expected.streams, expected.updated_streams, seen.updated_streams):  # inside the step
        return "random"
    return "rate" if expected.rates != seen.rates else "optimizer"


def _drew_others(earlier: Streams, expected: Streams, seen: Streams) -> bool:
    """Whether a stream differs that the unbroken run has drawn on since `earlier`."""
    return any(state != earlier.get(name) and state != seen.get(name) for name, state in expected.items())


def _first_to_differ(restarts: Sequence[Restart]) -> Restart:
    return min(restarts, key=lambda restart: (restart.cause is None, restart.update or 0))
