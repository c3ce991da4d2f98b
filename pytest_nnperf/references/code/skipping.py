"""Whether a replay can be skipped. It can only if each difference from the old commit is shown to be harmless."""

from __future__ import annotations

from collections.abc import Mapping

from ...core.progress import Progress
from ...core.units import some_of
from ...subjects.base import Side
from ...subjects.runners import RunnerError
from ..baseline.document import Code
from .checkout import Checkout
from .project import Project
from .survey import Survey


def suspects(edits: Mapping[str, bool], code: Code) -> set[str]:
    """The edited paths that may matter. Prose and comments do only to a test that reads them as data."""
    as_data = code.files.keys() - code.modules.keys()
    return {path for path, is_cosmetic in edits.items() if not is_cosmetic or path in as_data}


def reason_to_replay(
    project: Project, checkout: Checkout, edits: Mapping[str, bool], code: Code, new: Side, progress: Progress
) -> str:
    """A clause, which is empty if neither the recorded run nor one that is made now meets any of the `edits`."""
    then = checkout.tree.differences(code, only_executed=True)
    if used := project.tree.differences(code, only_executed=True) - then:
        return f"the recorded run used {some_of(sorted(used))}"
    if not (doubtful := suspects(edits, code) & checkout.changed):
        return ""
    progress("finding what the test uses")
    try:
        survey = Survey.of(new, project, for_baseline=False)
    except RunnerError as error:
        return str(error)
    today = survey.code()
    if used := checkout.tree.differences(today, only_executed=True):
        return f"the test uses {some_of(sorted(used))}"
    if not today.is_complete:
        unseen = {path for path in doubtful if not (survey.sees_every_lookup and path.endswith(".py"))}
    else:
        unseen = set() if survey.sees_every_lookup else doubtful - (checkout.files & project.files)
    return f"native code or a child process may use {some_of(sorted(unseen))}" if unseen else ""
