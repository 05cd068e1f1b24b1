"""The pieces of the notebook views. All text is escaped, and all colours work on light and dark pages."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from html import escape
from itertools import repeat

from hooklib.core.text.reprs import printable, show

_LINE = "1px solid rgba(128,128,128,.45)"
_CELL = f"padding:3px 10px;border-bottom:{_LINE};background:transparent;color:inherit"


class Markup(str):
    """Text that is HTML already."""


def _safe(content: object) -> str:
    return content if isinstance(content, Markup) else escape(printable(str(content), but="\n"))


def pill(text: str, strong: bool = False) -> Markup:
    tint = "rgba(66,133,244,.2)" if strong else "rgba(128,128,128,.14)"
    style = f"display:inline-block;margin:2px 0;padding:2px 8px;border:{_LINE};border-radius:6px"
    return Markup(f'<span style="{style};background:{tint};font-family:monospace">{_safe(text)}</span>')


def note(content: object) -> Markup:
    return Markup(f'<div style="opacity:.8;margin:4px 0;font-size:.9em">{_safe(content)}</div>')


def joined(parts: Iterable[object], separator: str = "") -> Markup:
    return Markup(escape(separator).join(map(_safe, parts)))


def pipeline(steps: list[str], parameters: Mapping[str, object], notes: Iterable[str] = ()) -> Markup:
    pills = joined((pill(step, strong=index == 0) for index, step in enumerate(steps)), " | ")
    details = ", ".join(f"{name}={show(value)}" for name, value in parameters.items())
    return Markup(f"<div>{pills}{joined(map(note, filter(None, [details, *notes])))}</div>")


def stack(title: str, blocks: Iterable[str]) -> Markup:
    inner = "".join(map(_safe, blocks))
    return Markup(f'<div>{note(title)}<div style="padding-left:10px;border-left:{_LINE}">{inner}</div></div>')


def progress(done: int, total: int | None, text: str, details: str) -> Markup:
    bar = f'<progress value="{done}" max="{total}" style="width:16em;margin-right:1em"></progress>' if total else ""
    return Markup(f"<div>{bar}{_safe(text)}{note(joined(details.split('  '), ' | '))}</div>")


def table(header: Iterable[object], rows: Iterable[Iterable[object]], align: str | list[str] = "left") -> Markup:
    """`align` is one side for all columns, or a side for each."""

    def line(tag: str, cells: Iterable[object]) -> str:
        placed = zip(cells, repeat(align) if isinstance(align, str) else align, strict=False)
        inner = "".join(f'<{tag} style="{_CELL};text-align:{side}">{_safe(cell)}</{tag}>' for cell, side in placed)
        return f'<tr style="background:transparent">{inner}</tr>'

    body = "".join(line("td", row) for row in rows)
    style = "border-collapse:collapse;margin:4px 0;table-layout:auto;color:inherit"
    markup = f'<table style="{style}"><thead>{line("th", header)}</thead><tbody>{body}</tbody></table>'
    return Markup(f'<div style="overflow-x:auto">{markup}</div>')
