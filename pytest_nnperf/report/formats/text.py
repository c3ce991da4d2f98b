"""Plain text that fits the terminal. No name is ever shortened: a long one takes a line of its own."""

from __future__ import annotations

import shutil
import textwrap
import unicodedata
from collections.abc import Iterator, Sequence

from ..tables import Block, Column, Table, Text, printable

_GAP, _MARGIN = "  ", "  "
_MIN_NAME_WIDTH = 8
_PREFERRED_NAME_WIDTH = 28
_WIDE_COLUMN = 24  # A text column wider than this is moved or dropped first, since that frees the most room.
_MAX_INDENT = 12  # Deeper rows are indented no further, to leave room for their names.
_MIN_FOLD_WIDTH = 10  # However deep the indent, a wrapped line holds this many characters.
_MIN_TERMINAL_WIDTH = 40  # No table is readable in fewer columns.


def _char_width(char: str) -> int:
    if unicodedata.combining(char):
        return 0
    return 2 if unicodedata.east_asian_width(char) in ("W", "F") else 1


def _width(text: str) -> int:
    return len(text) if text.isascii() else sum(map(_char_width, text))


def _fold(text: str, width: int, indent: str) -> Iterator[str]:
    """Wraps text to `width`, at spaces where possible and inside a word otherwise."""
    room = max(width - len(indent), _MIN_FOLD_WIDTH)
    for line in textwrap.wrap(text, room, break_on_hyphens=False) or [""]:
        while _width(line) > room:
            cut = max(end for end in range(1, len(line)) if _width(line[:end]) <= room)
            yield indent + line[:cut]
            line = line[cut:]
        yield indent + line


def _layout(columns: Sequence[Column], widths: dict[str, int], width: int) -> tuple[list[Column], list[Column], str]:
    """The columns on the line, those below it, and the gap between them. Narrows the name in `widths` if it must."""
    inline, below = list(columns), list[Column]()

    def excess(name_width: int) -> int:
        taken = sum(min(widths[each.key], name_width) if each.key == "name" else widths[each.key] for each in inline)
        return len(_MARGIN) + taken + len(_GAP) * (len(inline) - 1) - width

    for narrow, name_width in (("wrap", width), ("drop", _PREFERRED_NAME_WIDTH), ("keep", _MIN_NAME_WIDTH)):
        movable = [each for each in inline if each.narrow == narrow and each.key != "name"]
        while movable and excess(name_width) > 0:
            wide = [each for each in movable if not each.numeric and widths[each.key] > _WIDE_COLUMN]
            column = (wide or movable)[-1]
            movable.remove(column)
            inline.remove(column)
            if narrow != "drop":
                below.append(column)
    below.sort(key=columns.index)
    if 0 < excess(widths["name"]) < len(inline):  # A narrower gap is enough to keep each row on one line.
        return inline, below, " "
    widths["name"] = min(widths["name"], max(widths["name"] - excess(widths["name"]), _MIN_NAME_WIDTH))
    return inline, below, _GAP


def _table(table: Table, width: int) -> Iterator[str]:
    rows = table.all_rows
    cells = [{column.key: column.text(row) for column in table.columns} for row in rows]
    for row, texts in zip(rows, cells, strict=True):
        texts["name"] = "  " * min(row.get("depth", 0), _MAX_INDENT) + texts["name"]
    header = {column.key: column.title for column in table.columns}
    widths = {key: max(_width(texts[key]) for texts in (header, *cells)) for key in header}
    inline, below, gap = _layout(table.columns, widths, width)
    name_at = next(index for index, column in enumerate(inline) if column.key == "name")

    def line(texts: dict[str, str], columns: Sequence[Column]) -> str:
        padded = []
        for column in columns:
            text = texts[column.key]
            padding = " " * (widths[column.key] - _width(text))
            padded.append(padding + text if column.numeric else text + padding)
        return _MARGIN + gap.join(padded)

    if table.title:
        yield from _fold(printable(table.title), width, "")
    yield line(header | {"name": header["name"][: widths["name"]]}, inline).rstrip()
    for texts in cells:
        name = texts["name"].lstrip(" ")
        lead = line(texts, inline[:name_at]) + (gap if name_at else "") + " " * (len(texts["name"]) - len(name))
        if _width(texts["name"]) > widths["name"]:
            first, *rest = _fold(name, width, " " * len(lead))
            yield from (lead + first[len(lead) :], *rest)
            texts = texts | {column.key: "" for column in inline[: name_at + 1]}
        if shown := line(texts, inline).rstrip():
            yield shown
        extra = [
            f"{each.title} {texts[each.key]}" if each.narrow == "keep" else texts[each.key]
            for each in below
            if texts[each.key]
        ]
        if extra:
            yield from _fold("  ".join(extra), width, " " * (len(lead) + 2))
    if table.footnote:
        yield from _fold(table.footnote, width, _MARGIN)


def _text(block: Text, width: int) -> Iterator[str]:
    if block.kind == "command":
        command = printable(block.text)
        together = f"{block.lead} {command}"
        yield from [together] if len(together) <= width else [block.lead, _MARGIN + command]
    elif block.kind == "code":
        yield from (block.lead, "", *map(printable, block.text.split("\n")))
    else:
        yield from _fold(printable(block.text), width, "")


def inert(line: str) -> str:
    """Defuses CI commands in a line. Runners execute log lines that start with `::`, or that contain `##[`."""
    line = line.replace("##[", "# #[")
    return line.replace("::", ": :", 1) if line.lstrip().startswith("::") else line


def render(blocks: Sequence[Block], width: int | None = None) -> str:
    width = max(width or shutil.get_terminal_size().columns, _MIN_TERMINAL_WIDTH)
    lines: list[str] = []
    for before, block in zip([None, *blocks], blocks, strict=False):
        both_notes = all(isinstance(each, Text) and each.kind == "note" for each in (before, block))
        if before and not both_notes:
            lines.append("")
        lines += _table(block, width) if isinstance(block, Table) else _text(block, width)
    return "\n".join(map(inert, lines)) + "\n"
