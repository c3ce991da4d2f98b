"""A whole run: its JSON report, its overview, and its failures by cause, which keep hundreds of tests readable."""

from __future__ import annotations

import itertools
import json
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from importlib import resources
from pathlib import Path
from typing import Any

from ..core.checks import FAIL, IMPROVED, INCONCLUSIVE, PASS, Check, Record
from ..core.errors import NnperfError, brief
from ..core.metrics import FLOPS, MEMORY, PARAMS, TIME
from ..core.serial import parse_json
from ..core.units import plural
from . import origins
from .headline import main_cause
from .phrases import NOT_COMPARED, change_text, has_counts, moved_text, verdict_word, work, work_text
from .tables import Block, Column, Row, Table, Text
from .verdict import accepted_blocks, record_blocks, with_lead

SCHEMA_VERSION = 1
_LISTED_PER_DETAILED = 5
_STANDINGS = (
    "failed", "could not be measured", "accepted a regression", NOT_COMPARED, INCONCLUSIVE, IMPROVED, "passed",
    "skipped or expected to fail",
)  # fmt: skip
_LISTS = ("stale", "problems", "new_tests", "removed_tests", "unreached_functions")
FEW_TESTS = 10
"""Up to this many tests, each is shown by itself."""
_MAX_GROUPS, _ROWS_PER_GROUP = 10, 8
_MAX_GAP_LINES = 10
"""Changed lines that are no further apart are one edit."""
_ACCEPT_EACH = "The command above accepts one test. To accept these too, name each, or give a pattern that covers them."


def _cause(record: Record) -> Hashable:
    """The edit that is to blame, or else why the test was not compared. Any other failure stands by itself."""
    comparison, failures = record.comparison, record.comparison.failures
    if record.own_failure or not failures or any(check.kind == "budget" for check in failures):
        return id(record)
    if all(check.verdict != FAIL for check in failures):
        return tuple(check.unmeasured for check in failures) if all(x.unmeasured for x in failures) else id(record)
    cause = main_cause(comparison)
    frame, _ = origins.changed_line(comparison.changed_files, cause.changes, cause.field)
    edits = [(file.path, line) for file in comparison.changed_files for line in _first_lines(file.lines)]
    if frame:
        return max(edit for edit in edits if edit[0] == frame.file and edit[1] <= frame.line)
    changes = [*edits, *comparison.changed_packages, *comparison.changed_settings]
    return changes[0] if len(changes) == 1 else id(record)


def _first_lines(lines: Sequence[int]) -> list[int]:
    """The first line of each edit of a file, or 0 if the file has no lines."""
    pairs = itertools.pairwise([-math.inf, *sorted(lines)])
    return [int(line) for before, line in pairs if line - before > _MAX_GAP_LINES] or [0]


def _speed(record: Record) -> Check | None:
    """Its check of latency or throughput that moved the most."""
    return max((x for x in record.comparison.checks if x.is_speed and x.ratio), key=_size, default=None)


def _size(check: Check | None) -> float:
    return abs(math.log(check.ratio)) if check and check.ratio else 0.0


def _largest_first(records: Iterable[Record]) -> list[Record]:
    return sorted(records, key=lambda record: -_size(_speed(record)))


def by_cause(records: Iterable[Record]) -> list[list[Record]]:
    """The records in sets that failed for one cause. Each set starts with its largest change."""
    sets = defaultdict[Hashable, list[Record]](list)
    for record in records:
        sets[_cause(record) if record.failed else id(record)].append(record)
    return list(map(_largest_first, sets.values()))


def _change_row(record: Record) -> Row:
    """Its change in speed, unless it failed for something else."""
    check, failures = _speed(record), record.comparison.failures
    if check and (check in failures or not (record.failed and failures)):
        return {"name": record.title, "change": change_text(check), "verdict": verdict_word(check)}
    return {"name": record.title, "change": moved_text(record.comparison, failures[:2])}


def _changes_table(name: str, title: str, records: Sequence[Record], limit: int | None) -> Table:
    rows = list(map(_change_row, records))
    columns = [Column("name", "test"), Column("change", "change", numeric=True), Column("verdict", "")]
    return Table(name, title, columns, rows).first(limit)


def same_cause(others: Sequence[Record], limit: int | None = None) -> list[Block]:
    title = f"{plural(len(others), 'more test')} failed for the same cause"
    blocks: list[Block] = [_changes_table("same_cause", title, others, limit)] if others else []
    return [*blocks, Text(_ACCEPT_EACH)] if any(each.accept for each in others) else blocks


def largest_changes(records: Sequence[Record]) -> list[Block]:
    """A table for each group, in either direction of change. A test with no group is listed under its file."""
    groups = defaultdict[str, list[Record]](list)
    for record in _largest_first(filter(_speed, records)) if len(records) > FEW_TESTS else ():
        groups[record.group or record.nodeid.partition("::")[0]].append(record)
    shown = list(groups.items())[:_MAX_GROUPS]
    return [_changes_table("largest_changes", f"Largest changes in {x}", rows, _ROWS_PER_GROUP) for x, rows in shown]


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
        unreached = f"{plural(len(self.unreached_functions), 'changed function')} that no measured test ran"
        tables = (
            _list_table("new_tests", plural(len(self.new_tests), "new test"), "test", self.new_tests),
            _list_table("removed_tests", plural(len(self.removed_tests), "removed test"), "test", self.removed_tests),
            _list_table("unreached", unreached, "function", self.unreached_functions),
        )
        return [table.first(limit) for table in tables if table.rows]

    def in_order(self) -> list[Record]:
        """Failures first, then accepted regressions, then whatever else needs a look."""
        return sorted(self.records, key=lambda x: (not x.failed, not x.accepted, not needs_attention(x), x.title))


def _list_table(name: str, title: str, header: str, items: Sequence[str]) -> Table:
    return Table(name, title, [Column("name", header)], [{"name": item} for item in items])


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


def _check_schema(data: Any) -> None:
    """Raises TypeError with where and how the data first breaks the report's schema."""
    import jsonschema

    schema = json.loads((resources.files("pytest_nnperf") / "schemas" / "report.schema.json").read_bytes())
    for error in jsonschema.Draft202012Validator(schema).iter_errors(_without_ops(data)):
        where, message = ".".join(map(str, error.absolute_path)), brief(error.message, width=160)
        raise TypeError(f"{where}: {message}" if where else message)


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
    try:
        _check_schema(data)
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
        row: dict[str, Any] = {"name": record.title, "outcome": standing_word(record), "checks": remarks}
        row |= {"link": f"#model-{number}", "raw": {"flops": result.flops, "outcome": record.outcome}}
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
    return Table("overview", "", columns, rows).first(limit)


def stale_blocks(stale: Sequence[str], limit: int | None = None) -> list[Block]:
    title = f"{plural(len(stale), 'stale baseline')}, which no test uses"
    table = _list_table("stale", title, "file", stale).first(limit)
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
