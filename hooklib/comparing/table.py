"""`Table`: a result with a row for each run or candidate."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from attrs import field, frozen

from hooklib.core.errors import require
from hooklib.core.text import html
from hooklib.core.text.reprs import printable
from hooklib.reporting import plots
from hooklib.reporting.views import number

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_TEXT = ("run", "candidate", "stop_reason")
_SHARES = ("share", "regret", "worst_regret")


@frozen(repr=False)
class Table:
    """What `compare` and `what_if` give. It shows as text, and in a notebook as HTML.

    Args:
        rows: A dict for each run or candidate, in the order in which they were given.
        notes: What a reader should know.
    """

    rows: list[dict[str, Any]]
    notes: list[str]
    _draw: Callable[[Axes], None] = field(eq=False)

    def plot(self, ax: Axes | None = None) -> Axes:
        """Draw it on the matplotlib axes `ax`, or on those of a new figure. Returns the axes."""
        axes = ax or plots.new_axes(figsize=(8, 4.5))
        self._draw(axes)
        return axes

    def to_pandas(self) -> Any:
        """The rows as a DataFrame."""
        return require("pandas", "pandas", "to_pandas").DataFrame(self.rows)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        return iter(self.rows)

    def __len__(self) -> int:
        return len(self.rows)

    def __repr__(self) -> str:
        columns = []
        for name in self.rows[0]:
            cells = [printable(name), *(_cell(name, row[name]) for row in self.rows)]
            pad = str.ljust if name in _TEXT else str.rjust
            width = max(map(len, cells))
            columns.append([pad(cell, width) for cell in cells])
        lines = ["  ".join(cells).rstrip() for cells in zip(*columns, strict=True)]
        return "\n".join([*lines, *self.notes])

    def _repr_html_(self) -> str:
        names = list(self.rows[0])
        cells = [[_cell(name, row[name]) for name in names] for row in self.rows]
        sides = ["left" if name in _TEXT else "right" for name in names]
        return html.joined([html.table(names, cells, align=sides), *map(html.note, self.notes)])


def _cell(name: str, value: Any) -> str:
    if name in _SHARES and isinstance(value, float):
        return f"{value:.1%}"
    return (
        printable(" ".join(str(value).splitlines()))
        if (name in _TEXT and value is not None) or isinstance(value, str)
        else number(value)
    )
