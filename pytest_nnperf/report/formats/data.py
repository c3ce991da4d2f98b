"""CSV and JSON, with raw numbers: seconds, bytes and exact counts."""

from __future__ import annotations

import csv
import io
from collections.abc import Sequence
from typing import Any

from ..tables import Block, Row, Table, Text, printable


def _keys(table: Table) -> list[str]:
    keys = [column.key for column in table.columns]
    if any("depth" in row for row in table.rows):
        keys.append("depth")
    return keys


def _raw(row: Row, key: str) -> Any:
    return row.get("raw", {}).get(key, row.get(key))


def _csv_cell(value: object) -> object:
    """Escapes a cell. Text that starts like a formula gets a leading apostrophe, so a spreadsheet does not run it."""
    if not isinstance(value, str):
        return value
    text = printable(value)
    return "'" + text if text.lstrip().startswith(("=", "+", "-", "@")) else text


def render_csv(blocks: Sequence[Block]) -> str:
    """The tables as CSV, without total rows and with an empty line between them. An unknown value is an empty cell."""
    out = io.StringIO()
    writer = csv.writer(out, lineterminator="\n")
    tables = [block for block in blocks if isinstance(block, Table)]
    for table in tables:
        keys = _keys(table)
        if table is not tables[0]:
            writer.writerow([])
        writer.writerow(keys)
        writer.writerows([_csv_cell(_raw(row, key)) for key in keys] for row in table.rows)
    if not tables:
        writer.writerows([["note"], *([_csv_cell(block.text)] for block in blocks if isinstance(block, Text))])
    return out.getvalue()


def as_data(blocks: Sequence[Block]) -> dict[str, Any]:
    tables = []
    for table in (block for block in blocks if isinstance(block, Table)):
        keys = _keys(table)
        rows = [{key: _raw(row, key) for key in keys} for row in table.all_rows]
        total = rows.pop() if table.total else None
        tables.append({"name": table.name, "rows": rows, "total": total})
    return {"tables": tables, "text": [block.text for block in blocks if isinstance(block, Text)]}
