"""One test's measurements: how they decide its outcome, and how they travel to whoever writes the results."""

from __future__ import annotations

import base64
import contextlib
import json
import os
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import pytest

from ..core.errors import NnperfError, brief
from ..report.tables import printable
from . import markers
from .flags import MODE

if TYPE_CHECKING:
    from ..core.checks import Record
    from ..references.baseline.store import Update

PAYLOAD = "nnperf_payload"


def identify(item: pytest.Item) -> str:
    """Like a node id, but the same whatever the working directory, and without the suffix that xdist's groups add."""
    names = [
        node.name for node in item.listchain() if not isinstance(node, pytest.Session | pytest.Directory | pytest.File)
    ]
    return "::".join([relative_file(item.config, item.path), *names])


def relative_file(config: pytest.Config, path: os.PathLike[str]) -> str:
    return os.path.relpath(path, config.rootpath).replace(os.sep, "/")


def failure_line(report: pytest.TestReport | pytest.CollectReport) -> str:
    crash = getattr(report.longrepr, "reprcrash", None)
    return brief(crash.message if crash else report.longreprtext.strip().rpartition("\n")[2].removeprefix("E "))


@dataclass
class Measured:
    record: Record
    fails: bool
    folder: str = ""
    update: Update | None = None


@dataclass
class TestState:
    __test__ = False

    item: pytest.Item
    measured: list[Measured] = field(default_factory=list)
    names: list[str | None] = field(default_factory=list)
    baselines_used: list[str | None] = field(default_factory=list)
    error: str | None = None
    told: bool = False
    ended: bool = False

    @contextlib.contextmanager
    def telling_errors(self) -> Iterator[None]:
        """A user's mistake gets its message, and no traceback."""
        try:
            yield
        except NnperfError as error:
            self.error = "\n".join(map(printable, str(error).split("\n")))
            raise pytest.fail.Exception(self.error, pytrace=False) from None

    def failure_text(self) -> str:
        failed = [each.record for each in self.measured if each.fails]
        if not failed:
            return ""
        from ..report.formats import text
        from ..report.verdict import heading, verdict_blocks

        config = self.item.config
        limit = None if config.get_verbosity() >= 2 else 12
        hint = " (-vv shows all)"
        blocks = [block for each in failed for block in (heading(each), *verdict_blocks(each, limit, hint))]
        return text.render(blocks, getattr(config, "workerinput", {}).get("nnperf_width")).rstrip()

    def enforce(self) -> None:
        budgets = markers.budgets_for(self.item)
        if budgets and not self.measured:
            raise NnperfError(
                f"This test has a {' and a '.join(budgets)}, but measured no model. Call the nnperf fixture in it."
            )
        if message := self.failure_text():
            self.told = True
            pytest.fail(message, pytrace=False)

    def attach_to(self, report: pytest.TestReport) -> None:
        """Only built-in types can pass from an xdist worker to its controller."""
        if report.when == "call" and report.failed and not self.told and (message := self.failure_text()):
            # The test's own failure came first. Ours belongs in the same report.
            if hasattr(report.longrepr, "addsection"):
                report.longrepr.addsection("nnperf", message)  # type: ignore[union-attr]
            else:
                report.sections.append(("nnperf", message))
        if report.failed and not (self.measured or self.error) and "nnperf" in getattr(self.item, "fixturenames", ()):
            self.error = failure_line(report)
        if report.when == "teardown" and (self.names or self.error):
            payload = {
                "error": self.error,
                "used": self.baselines_used,
                "measured": list(map(self._packed, self.measured)),
            }
            setattr(report, PAYLOAD, json.dumps(payload))
        if report.when == "teardown" and self.item.config.stash[MODE].asked:
            report.nnperf_test = identify(self.item)  # type: ignore[attr-defined]

    def _packed(self, measured: Measured) -> dict[str, Any]:
        record, update = measured.record, measured.update
        if record.passed and not record.op_diff and not self.item.config.stash[MODE].reports:
            # Nothing will show its ops, and a run may hold thousands of models.
            result = replace(record.result, ops=tuple(op for op in record.result.ops if op.uncounted), profile=None)
            record = replace(
                record, result=result, reference=record.reference and replace(record.reference, ops=(), profile=None)
            )
        files = update and [base64.b64encode(content or b"").decode() for content in (update.content, update.twin)]
        return {
            "record": record.to_dict(),
            "folder": measured.folder,
            "files": files,
            "summary": update and update.summary,
        }


STATE = pytest.StashKey[TestState]()
