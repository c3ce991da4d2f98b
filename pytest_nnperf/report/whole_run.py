"""A whole run: its JSON report, its overview, and its comment for a pull request."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..core import schemas
from ..core.checks import IMPROVED, INCONCLUSIVE, PASS, Record
from ..core.errors import NnperfError
from ..core.metrics import FLOPS, MEMORY, PARAMS, TIME
from ..core.serial import parse_json
from ..core.units import plural
from .many_tests import by_cause, largest_changes, same_cause
from .phrases import NOT_COMPARED, has_counts, moved_text, work, work_text
from .tables import Block, Column, Row, Table, Text, first_rows
from .verdict import accepted_blocks, record_blocks, with_lead

SCHEMA_VERSION = 1
_LISTED_PER_DETAILED = 5
_STANDINGS = (
    "failed", "could not be measured", "accepted a regression", NOT_COMPARED, INCONCLUSIVE, IMPROVED, "passed",
    "skipped or expected to fail",
)  # fmt: skip
_LISTS = ("stale", "problems", "new_tests", "removed_tests", "unreached_functions")


@dataclass
class Run:
    records: list[Record] = field(default_factory=list)
    errors: dict[str, str] = field(default_factory=dict)
    """Why a test could not measure its model, by node id."""
    stale: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    """Why the run failed, apart from its tests."""
    new_tests: list[str] = field(default_factory=list)
    removed_tests: list[str] = field(default_factory=list)
    """The tests that went since the revision that the run was compared with. `new_tests` has those that came."""
    unreached_functions: list[str] = field(default_factory=list)
    """The project's functions that changed since then, and that no measured test ran."""

    @property
    def failed(self) -> bool:
        return bool(self.errors or self.problems) or any(record.failed for record in self.records)

    def trouble(self) -> list[Text]:
        """The failures that have no record."""
        unmeasured = (f"{nodeid} could not be measured: {message}" for nodeid, message in self.errors.items())
        return [Text(line) for line in (*self.problems, *unmeasured)]

    def coverage_tables(self, limit: int | None = None) -> list[Table]:
        tables = []
        for kind, tests in (("new", self.new_tests), ("removed", self.removed_tests)):
            rows, footnote = first_rows([{"name": test} for test in tests], limit)
            title = plural(len(tests), f"{kind} test")
            tables += [Table(f"{kind}_tests", title, [Column("name", "test")], rows, None, footnote)] if tests else []
        rows, footnote = first_rows([{"name": each} for each in self.unreached_functions], limit)
        title = f"{plural(len(self.unreached_functions), 'changed function')} that no measured test ran"
        return (
            [*tables, Table("unreached", title, [Column("name", "function")], rows, None, footnote)] if rows else tables
        )

    def in_order(self) -> list[Record]:
        """Failures first, then accepted regressions, then whatever else needs a look."""
        return sorted(
            self.records, key=lambda each: (not each.failed, not each.accepted, not needs_attention(each), each.title)
        )


def needs_attention(record: Record) -> bool:
    if record.failed or record.accepted or (record.base and record.base.note):
        return True
    return any(check.verdict != PASS for check in record.comparison.checks)


def to_json(run: Run) -> str:
    """The JSON report, with one test per line, so that only one is ever held twice in memory."""
    ordered = sorted(run.records, key=lambda record: record.title)
    tests = ",\n".join(json.dumps(record.to_dict(), allow_nan=False) for record in ordered)
    errors = json.dumps([{"nodeid": nodeid, "message": message} for nodeid, message in sorted(run.errors.items())])
    head = f'"schema_version": {SCHEMA_VERSION}, "errors": {errors}, "stale": {json.dumps(run.stale)}'
    for key in _LISTS[1:]:
        head += f', "{key}": {json.dumps(getattr(run, key))}'
    return f'{{{head}, "tests": [\n{tests}\n]}}\n'


def _without_ops(data: Any) -> Any:
    """The data with one op per list. Checking thousands against the schema takes seconds, and reading checks them."""
    if isinstance(data, dict):
        return {
            key: value[:1] if key == "ops" and isinstance(value, list) else _without_ops(value)
            for key, value in data.items()
        }
    return [_without_ops(item) for item in data] if isinstance(data, list) else data


def _with_row_kinds(entry: dict[str, Any]) -> dict[str, Any]:
    """Adds `Op.kind` to an entry of a report that marks the rows which are not ops only by their domain."""
    profiles = (side.get("profile") for side in (entry["result"], entry.get("reference")) if side)
    glue = [each.get("glue") for each in profiles if each]
    rows = [row for each in glue if isinstance(each, list) for row in each]
    rows += [change[side] for change in entry["op_diff"] for side in ("old", "new")]
    for row in rows:
        if isinstance(row, dict) and row.get("domain") in ("runtime", "unattributed", "unused"):
            row.setdefault("kind", row["domain"])
    return entry


def parse(content: bytes) -> Run:
    """Reads a JSON report. Raises ValueError with the cause."""
    data = parse_json(content)
    if isinstance(data, dict) and "graph_sha256" in data:
        raise ValueError("it is a baseline, which `nnperf diff` compares with another, and not a report")
    version = data.get("schema_version") if isinstance(data, dict) else None
    if isinstance(version, int) and version > SCHEMA_VERSION:
        raise ValueError(f"it is in format version {version}, from a newer pytest-nnperf; upgrade pytest-nnperf")
    if problem := schemas.violation("report", _without_ops(data)):
        raise ValueError(f"it does not match the report schema ({problem})")
    try:
        records = [Record.from_dict(_with_row_kinds(entry)) for entry in data["tests"]]
    except TypeError as error:
        raise ValueError(f"it does not match the report schema ({error})") from None
    errors = {each["nodeid"]: each["message"] for each in data.get("errors", ())}
    return Run(records, errors, *(data.get(key, []) for key in _LISTS))


def read(paths: Iterable[Path]) -> Run:
    """Merges reports. A test that failed in any of them stays failed; one listed twice on one device is kept once."""
    merged, records = Run(), dict[object, Record]()
    unreached: list[set[str]] = []
    for path in paths:
        try:
            part = parse(path.read_bytes())
        except OSError as error:
            raise NnperfError(f"Could not read the report {path}: {error.strerror}. Check the path.") from None
        except ValueError as error:
            raise NnperfError(
                f"The report {path} cannot be used: {error}. Write one with --nnperf-report=FILE.json."
            ) from None
        for record in part.records:
            timing = record.comparison.result.timing
            key = record.nodeid, record.name, timing and timing.device
            if key not in records or not records[key].failed:
                records[key] = record
        merged.errors |= part.errors
        unreached += [set(part.unreached_functions)] if part.records else []
        for name in _LISTS:
            setattr(merged, name, sorted({*getattr(merged, name), *getattr(part, name)}))
    merged.records = list(records.values())
    merged.unreached_functions = sorted(set(merged.unreached_functions).intersection(*unreached))
    return merged


def _standing(record: Record) -> str:
    verdicts = {check.verdict for check in record.comparison.checks}
    if record.outcome != "passed":
        return "failed" if record.failed else "skipped or expected to fail"
    if record.accepted:
        return "accepted a regression"
    if any(check.unmeasured for check in record.comparison.checks):
        return NOT_COMPARED
    return next((verdict for verdict in (INCONCLUSIVE, IMPROVED) if verdict in verdicts), "passed")


def standing_word(record: Record) -> str:
    """pytest's outcome or, for a test that passed, whether it was accepted, not compared, inconclusive or improved."""
    return record.outcome if record.outcome != "passed" else "accepted" if record.accepted else _standing(record)


def tally(run: Run) -> str:
    """The headline of a run. Each test counts once on each device, by its most severe outcome."""
    tests: dict[object, list[str]] = {(nodeid, None): ["could not be measured"] for nodeid in run.errors}
    for record in run.records:
        timing = None if record.nodeid in run.errors else record.comparison.result.timing
        tests.setdefault((record.nodeid, timing and timing.device), []).append(_standing(record))
    counts = Counter(min(standings, key=_STANDINGS.index) for standings in tests.values())
    listed = ", ".join(f"{counts[standing]} {standing}" for standing in _STANDINGS if counts[standing])
    text = f"nnperf: {listed or 'no model was measured'}"
    return f"{text}, and the run failed" if run.problems else text


def overview(
    records: Sequence[Record],
    limit: int | None = None,
    errors: Mapping[str, str] | None = None,
    checks_text: Callable[[Record], str] = lambda record: moved_text(record.comparison),
) -> Table:
    """A table with a row for each test, which links to its place among `records`. `errors` is as in `Run`."""
    rows: list[Row] = [
        {"name": nodeid, "outcome": "error", "checks": f"could not be measured: {message}"}
        for nodeid, message in (errors or {}).items()
    ]
    for number, record in enumerate(records, 1):
        result = record.comparison.result
        uncounted = f"uncounted: {' '.join(result.uncounted)}" if result.uncounted else ""
        accepted = f"accepted: {', '.join(each.metric for each in record.accepted)}" if record.accepted else ""
        remarks = ", ".join(filter(None, (checks_text(record), accepted, uncounted, record.own_failure)))
        row: dict[str, Any] = {
            "name": record.title,
            "outcome": standing_word(record),
            "raw": {"flops": result.flops, "outcome": record.outcome},
        }
        row |= {"checks": remarks, "link": f"#model-{number}"}
        if has_counts(result):
            row |= {"flops": work(result), "params": result.params, "memory": result.memory_bytes}
        if timing := result.timing:
            row |= {"latency": timing.median_s if result.service else timing.undisturbed_s, "device": timing.device}
            row["raw"]["latency"] = timing.median_s
        rows.append(row)
    columns = [
        Column("name", "test"),
        Column("outcome", "outcome"),
        Column("flops", FLOPS.title, work_text, True),
        Column("params", PARAMS.title, PARAMS.format, True, "drop"),
        Column("memory", MEMORY.title, MEMORY.format, True, "drop"),
        Column("latency", "latency", TIME.format, True),
        Column("device", "device", narrow="drop"),
        Column("checks", "checks", narrow="wrap"),
    ]
    shown, footnote = first_rows(rows, limit)
    return Table("overview", "", columns, shown, None, footnote)


def stale_blocks(stale: Sequence[str], limit: int | None = None) -> list[Block]:
    rows, footnote = first_rows([{"name": path} for path in stale], limit)
    title = f"{plural(len(stale), 'stale baseline')}, which no test uses"
    table = Table("stale", title, [Column("name", "file")], rows, None, footnote)
    return [table, Text("pytest --nnperf --nnperf-prune", "command", "Remove them with:")] if stale else []


def run_blocks(run: Run, limit: int | None = None, rows: int | None = 12) -> list[Block]:
    """The tally, what was accepted and the overview, then the details of up to `limit` tests that need a look."""
    records = run.in_order()
    blocks: list[Block] = [Text(tally(run), "heading"), *run.trouble()[:limit]]
    leading = [each for each in records if each.accepted and each.comparison.passed][:limit]
    for record in leading:
        blocks += accepted_blocks(record, rows)
    blocks += largest_changes(records)
    if records:
        blocks.append(overview(records, limit and _LISTED_PER_DETAILED * limit))
    noted = by_cause(x for x in records if needs_attention(x) and not any(x is other for other in leading))
    for record, *others in noted[:limit]:
        blocks.append(with_lead(f"{record.title}: {record.outcome}", record.comparison))
        blocks += [*record_blocks(record, rows), *same_cause(others, limit)]
    if limit is not None and len(noted) > limit:
        blocks.append(Text(f"{len(noted) - limit} more to look at are in the test log and in the HTML report."))
    return [*blocks, *run.coverage_tables(limit), *stale_blocks(run.stale, limit)]
