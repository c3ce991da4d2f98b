"""GitHub-flavoured Markdown."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence

from ..tables import Block, Table, Text, printable

# One long name or message must not use up the size that a comment or a job summary may have.
_MAX_CELL_LENGTH = 200
_MAX_PARAGRAPH_LENGTH = 2000
# An underscore inside a word is plain text already, so names stay searchable.
_MARKUP = re.compile(r"[\\`*|$]|~(?=.*~)|(?<![A-Za-z0-9])_|_(?![A-Za-z0-9])|^[#+-](?= )|^#+|\](?=[(:\[])|!(?=\[)")
_LINKS = re.compile(r"(@|:(?=//)|www(?=\.)|#(?=[0-9]))")


def escape(text: str) -> str:
    """Escapes text so that GitHub renders no markup, HTML, link or mention in it."""
    text = _MARKUP.sub(lambda match: "".join("\\" + char for char in match[0]), printable(text))
    text = _LINKS.sub("\\1\N{ZERO WIDTH SPACE}", text)
    return text.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")


def _table(table: Table) -> Iterator[str]:
    def cell(text: str) -> str:
        return escape(text if len(text) <= _MAX_CELL_LENGTH else text[: _MAX_CELL_LENGTH - 3] + "...")

    if table.title:
        yield f"**{escape(table.title)}**\n"
    yield "| " + " | ".join(escape(column.title) for column in table.columns) + " |"
    yield "|" + "|".join("--:" if column.numeric else ":--" for column in table.columns) + "|"
    for row in table.all_rows:
        indent = "&nbsp;&nbsp;" * row.get("depth", 0)
        cells = [(indent if each.key == "name" else "") + cell(each.text(row)) for each in table.columns]
        yield "| " + " | ".join(cells) + " |"
    if table.footnote:
        yield f"\n{escape(table.footnote)}"


def _text(block: Text) -> str:
    if block.kind in ("command", "code"):
        text = "\n".join(map(printable, block.text.split("\n") if block.kind == "code" else [block.text]))
        fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
        return f"{escape(block.lead)}\n\n{fence}\n{text}\n{fence}"
    paragraph = escape(" ".join(block.text.split())[:_MAX_PARAGRAPH_LENGTH])
    return f"### {paragraph}" if block.kind == "heading" else paragraph


def render(blocks: Sequence[Block]) -> str:
    paragraphs = ("\n".join(_table(block)) if isinstance(block, Table) else _text(block) for block in blocks)
    return "\n\n".join(paragraphs) + "\n"
