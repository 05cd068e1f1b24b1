"""The phases of a run, each with optimizers of its own, and a resumed script's way through those that are finished."""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Mapping
from typing import Any

from attrs import asdict, frozen

from hooklib.core.errors import CheckpointError, warn

Limits = tuple[int | None, int | None]  # in epochs, and in steps


@frozen
class Ended:
    """A phase that `use` has ended."""

    file: str | None  # the name of its last checkpoint
    epoch: int
    limits: Limits  # of its last loop
    was_closed: bool  # whether the script closed the run, or left its `with`, before that `use`


class Phases:
    """A resumed script comes to the phase of its checkpoint only through the loops of the earlier ones."""

    def __init__(self) -> None:
        self.ended: list[Ended] = []
        self.awaited: Any = None  # the choice of a checkpoint whose phase's loop has yet to begin
        self._ahead: list[Ended] = []  # those that were over at that checkpoint
        self._reminder: weakref.finalize[[str], Phases] | None = None

    @property
    def finished(self) -> Ended | None:
        """The phase in hand, if the saved run had left it behind."""
        return self._ahead[len(self.ended)] if len(self._ahead) > len(self.ended) else None

    def files(self) -> set[str]:
        return {phase.file for phase in self.ended if phase.file}

    def end(self, phase: Ended) -> None:
        self.ended = [*self.ended, self.finished or phase]

    def wait_for(self, choice: Any, saved: Iterable[Mapping[str, Any]]) -> None:
        """With no `choice`, wait no more."""
        self.awaited = choice
        self._ahead = _loaded(saved)
        self._stop_reminding()
        if choice:
            self._reminder = weakref.finalize(self, warn, self._unreached())  # a script that just ends cannot raise

    def check_loop(self, limits: Limits) -> None:
        """A loop of a finished phase that asks for more than that had belongs to a script without `use`."""
        assert self.finished
        for asked, had in zip(limits, self.finished.limits, strict=True):
            if asked is not None and (had is None or asked > had):
                self.refuse()

    def refuse(self) -> None:
        self._stop_reminding()
        raise CheckpointError(self._unreached())

    def state_dict(self) -> list[dict[str, Any]]:
        return list(map(asdict, self.ended))

    def load_state_dict(self, saved: Iterable[Mapping[str, Any]]) -> None:
        self.ended = _loaded(saved)

    def _stop_reminding(self) -> None:
        if self._reminder:
            self._reminder.detach()

    def _unreached(self) -> str:
        return (
            f"{self.awaited.path} is of phase {len(self._ahead) + 1}, which this script does not reach. Keep the "
            "loops of the earlier phases as they were, with use(optimizer) between them, and a loop after it."
        )


def _loaded(saved: Iterable[Mapping[str, Any]]) -> list[Ended]:
    return [Ended(**{**phase, "limits": tuple(phase["limits"])}) for phase in saved]
