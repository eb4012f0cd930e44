"""Formats the entries of a whole-file plan for display."""

from collections import Counter
from collections.abc import Iterable

from slabcut.engine.formatting import escape_text, format_count, format_shape
from slabcut.engine.types import Shape
from slabcut.engine.wholefile.entry import Action, PlanEntry

COLUMN_TITLES = ("action", "object", "source", "output", "link", "method", "note")

_MAX_COLUMN_WIDTH = 70


def format_entry(entry: PlanEntry) -> tuple[str, ...]:
    """Return the escaped text of `entry` for each of `COLUMN_TITLES`."""
    node = entry.node
    source_text = _format_optional_shape(node.shape) or node.kind
    if node.link and (node.kind == "link" or entry.is_external):
        source_text = f"{node.link.kind} link"
    link_text = f"{entry.link or 'none'} ({entry.link_origin})" if entry.link or entry.link_origin == "user" else ""
    cells = (entry.action, entry.path, source_text, _format_optional_shape(entry.shape), link_text, entry.method)
    return tuple(map(escape_text, (*cells, entry.reason)))


def _format_optional_shape(shape: Shape | None) -> str:
    """Return `shape` as text, "scalar" if it has no axes, or "" if it is None."""
    return "" if shape is None else format_shape(shape) if shape else "scalar"


def format_plan(entries: Iterable[PlanEntry]) -> str:
    """Return `entries` as an aligned table, without the groups that are copied and the columns that are empty."""
    rows = [format_entry(entry) for entry in entries if entry.node.kind != "group" or entry.action != "copy"]
    columns = [column for column in zip(COLUMN_TITLES, *rows, strict=True) if any(column[1:])]
    widths = [min(max(map(len, column)), _MAX_COLUMN_WIDTH) for column in columns]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in zip(*columns, strict=True))


def format_summary(entries: Iterable[PlanEntry]) -> str:
    """Return the number of arrays in `entries` for each action, as in "5 datasets cut, 12 copied"."""
    counts = Counter(entry.action for entry in entries if entry.node.kind == "array")
    participles: dict[Action, str] = {"update": "updated", "copy": "copied", "drop": "dropped"}
    others = (f"{counts[action]:,} {participle}" for action, participle in participles.items() if counts[action])
    return ", ".join([f"{format_count(counts['cut'], 'dataset')} cut", *others])
