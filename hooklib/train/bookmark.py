"""Where a `fit` has left off, for the next one: in this process, or through a checkpoint."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from attrs import frozen

from hooklib.core.errors import warn
from hooklib.run.lifecycle import Lifecycle
from hooklib.run.position import Position
from hooklib.train.loop import Loop
from hooklib.train.scores import Scores


@frozen
class Bookmark:
    feed: Mapping[str, Any] | None
    rows: Mapping[str, Any]
    data: Any = None  # in this process: what the feed was reading
    random: Mapping[str, Any] | None = None  # in this process: the streams at an interrupt

    @classmethod
    def here(cls, loop: Loop, random: Mapping[str, Any] | None = None) -> Bookmark:
        return cls(loop.feed.state_dict(), loop.rows.state_dict(), loop.feed.original, random)

    @classmethod
    def of(cls, checkpoint: Mapping[str, Any], scores: Scores, run: Lifecycle) -> Bookmark:
        """A checkpoint's bookmark. Its running means go into `scores`."""
        state, position = checkpoint["loop"], run.position
        if state is None:
            if position.in_epoch:
                warn(f"A hand-written loop saved this checkpoint inside epoch {position.epoch}, which starts again.")
            position.batch = 0
            return cls(None, {"validated": (0, 0), "reported": 0})
        scores.load_state_dict(state["scores"])
        feed = state["feed"]
        if checkpoint["world_size"] != run.ranks.size:
            position.batch = position.batch * checkpoint["world_size"] // run.ranks.size
            feed = feed | {"batches": None, "loader": None}
        return cls(feed, state["rows"])

    def stored(self, scores: Scores) -> dict[str, Any]:
        return {"feed": self.feed, "rows": self.rows, "scores": scores.state_dict()}

    def place_in(self, data: Any, position: Position) -> Mapping[str, Any] | None:
        """What a feed over `data` needs in order to go on."""
        if self.feed is None or self.data is None:
            return self.feed
        if not position.in_epoch:
            return {"seed": self.feed["seed"]}  # the loader is still as the last epoch left it
        return {**self.feed, "goes_on": data is self.data and isinstance(data, Iterator)}
