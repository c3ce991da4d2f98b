"""Format-independent tables and text. Views make them, and each format renders them."""

from __future__ import annotations

import unicodedata
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

Row = Mapping[str, Any]
"""Raw values by column key. A row of a tree also has a `depth`, and a `label` to show in place of its name.

A row whose cells are text already gives their numbers in a dict under `raw`.
"""
Narrow = Literal["keep", "drop", "wrap"]


@dataclass(frozen=True)
class Column:
    key: str
    title: str
    format: Callable[[Any], str] = str
    numeric: bool = False
    narrow: Narrow = "keep"
    """What happens to the column when a terminal is too narrow: "keep", "drop", or "wrap" to a line of its own."""

    def text(self, row: Row) -> str:
        """The row's formatted cell. It is empty if the row has no such cell, and "?" if its value is unknown."""
        if self.key not in row:
            return ""
        value = row.get("label", row["name"]) if self.key == "name" else row[self.key]
        return "?" if value is None else printable(self.format(value))


@dataclass(frozen=True)
class Table:
    name: str
    title: str
    columns: Sequence[Column]
    rows: Sequence[Row]
    total: Row | None = None
    footnote: str = ""

    @property
    def all_rows(self) -> list[Row]:
        return [*self.rows, self.total] if self.total else list(self.rows)

    def first(self, limit: int | None, hint: str = "") -> Table:
        """The table with at most `limit` rows, and a footnote that says how many were left out."""
        if limit is None or len(self.rows) <= limit:
            return self
        return replace(self, rows=self.rows[:limit], footnote=f"... and {len(self.rows) - limit:,} more{hint}")


@dataclass(frozen=True)
class Text:
    text: str
    kind: Literal["heading", "note", "command", "code"] = "note"
    """How the text is laid out. A command stays on one line, and code keeps its line breaks."""
    lead: str = ""
    """Words that introduce a command."""


Block = Table | Text


def printable(text: str) -> str:
    """Replaces control codes, line breaks and direction marks with escapes, since a model's names are untrusted."""
    if text.isprintable():
        return text
    return "".join(
        char if char.isprintable() or unicodedata.category(char) == "Zs" else char.encode("unicode_escape").decode()
        for char in text
    )


def signed(formatter: Callable[[float], str]) -> Callable[[float], str]:
    def text(value: float) -> str:
        amount = formatter(abs(value))
        return "0" if amount == formatter(0) else ("+" if value > 0 else "-") + amount

    return text


def percent(share: float) -> str:
    return f"{share:.1%}"
