"""The environment variables that a change sets for its own job, in a Dockerfile, a workflow or a script."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping

from ...subjects.runners import Interpreter
from ..code.revisions import Revisions
from ..reproduction import Change, Reproduction
from .installer import without_credentials

_FILES = re.compile(
    r"(^|/)((Docker|Container|Jenkins|Make|GNUmake|just)file[^/]*|\.env[^/]*|tox\.ini|(tox|pixi|mise|pyproject)\.toml"
    r"|\.?devcontainer\.json)$|\.(dockerfile|env|ya?ml|sh|bash|zsh|mk|ps1|bat|cmd)$",
    re.IGNORECASE,
)
_IGNORED = re.compile(r"PATH|HOME|PWD|SHELL|USER|CI|TMPDIR|VIRTUAL_ENV|(.*_)?(TOKEN|SECRET|PASSWORD|(API|ACCESS)_KEY)")
"""Variables that lead to the job's programs and folders, and credentials. Both sides need today's."""
_ASSIGNMENT = re.compile(
    r"""(?: ^[ \t]*ENV[ \t]+(?=\w+[ \t]+[^=\s]) | (?P<listed>\bname:[ ]*(?=\w+\s+value:)) | (?<![\w$./{-]) )
    (?P<name>[A-Za-z_]\w*)
    (?P<operator> (?(listed) \s+value:[ ]* | (?: ["']?[ \t]*(?:[:?+]?=(?!=)|:(?=[ \t]))[ \t]* | [ \t]+ ) ) )
    (?=(?P<rest>.*))""",
    re.MULTILINE | re.VERBOSE,
)
_EXPRESSION = r"\$\{\{.*?\}\}|\$\{.*?\}|\$\(.*?\)|\$\w+|`.*?`|\{[\w\[].*?\}|%\w+%|^[|>*].*"
_UNSET, _UNKNOWN = "unset", "unknown"


def _value(rest: str, *, is_one_word: bool) -> str:
    if quoted := re.match(r"""(["'])(.*?)\1(?![\w$/])""", rest):
        return quoted[2]
    word = re.match(rf"""(?:{_EXPRESSION}|[^\s;"'])*""", rest)
    return word[0] if word and is_one_word else re.sub(r"\s+#.*|\s*\\$", "", rest).strip()


def assignments(path: str, text: str, environment: Mapping[str, str]) -> Iterator[tuple[str, str]]:
    """The name and the value of each variable that a file may set."""
    if path.endswith((".yml", ".yaml")) and not re.search(r"\b(env|environment|variables|run|script):", text):
        return
    text, is_a_list = re.sub(r"(?m)^[ \t]*#.*", "", text), bool(re.search(r"(?i)\.env(?!rc)|\.ini$", path))
    for match in _ASSIGNMENT.finditer(text):
        name, operator = match["name"], match["operator"]
        before = text[text.rfind("\n", 0, match.start()) + 1 : match.start("name")].strip()
        if (operator.isspace() and before != "ENV") or _IGNORED.fullmatch(name):
            continue
        has_spaces = is_a_list or (before == "-" and " " in environment.get(name, ""))
        value = _value(match["rest"], is_one_word=operator == "=" and not has_spaces)
        value = f"${{{name}}} {value}" if "+" in operator else value
        is_exported = is_a_list or operator.startswith(":") or before.startswith(("export", "ENV"))
        # With no trace in the environment, a computed value is taken for a script's own variable.
        is_plausible = name.isupper() and (is_exported or not re.search(_EXPRESSION, value))
        if (name in environment or is_plausible) and "secrets." not in value:
            yield name, value


def _may_give(written: str, value: str | None) -> bool:
    pattern = ".*".join(map(re.escape, re.split(_EXPRESSION, written)))
    return value is not None and bool(re.fullmatch(pattern, value, re.DOTALL))


def _old_and_new(before: Counter[str], after: Counter[str], today: str | None) -> tuple[set[str], str] | None:
    """The values that a variable may have had, and the written one that gives today's. None if nothing changed it."""
    removed, added = before - after, after - before
    if (new := next((each for each in added if _may_give(each, today)), None)) is not None:
        return None if not removed and set(before) == {new} else (set(removed) or {*before, _UNSET}, new)
    if added or not removed or today in removed:
        return None
    if today is None:
        return set(removed), _UNSET
    return ({*removed, today}, today) if today in after else None


def is_of_this_workflow(path: str, text: str, environment: Mapping[str, str]) -> bool:
    """GitHub says which workflow is running. Another counts only if that one can call it."""
    running = environment.get("GITHUB_WORKFLOW_REF")
    return not (running and path.startswith(".github/workflows/")) or f"/{path}@" in running or "workflow_call" in text


def between(
    then: Iterable[tuple[str, str]], now: Iterable[tuple[str, str]], environment: Mapping[str, str]
) -> Reproduction:
    """The variables for an old side. `then` and `now` have the path and the text of each file."""
    before, after = defaultdict[str, Counter[str]](Counter), defaultdict[str, Counter[str]](Counter)
    for values, files in ((before, then), (after, now)):
        for path, text in (each for each in files if is_of_this_workflow(*each, environment)):
            for name, value in assignments(path, text, environment):
                values[name][value] += 1
    changed, lacking, old_values = list[Change](), list[Change](), dict[str, str | None]()
    for name in sorted({*before, *after}):
        if not (found := _old_and_new(before[name], after[name], environment.get(name))):
            continue
        (old, *others), new = found
        is_known = not (others or re.search(_EXPRESSION, old))
        if is_known and old == environment.get(name):
            continue
        shown_old, shown_new = (without_credentials(each) or '""' for each in (old if is_known else _UNKNOWN, new))
        changed.append(Change(name, shown_old, shown_new, is_variable=True))
        if is_known:
            old_values[name] = None if old == _UNSET else old
        else:
            lacking.append(changed[-1])
    fix = (
        f"The diff does not tell the old value of {', '.join(each.name for each in lacking)}. To measure the rest, "
        "change that variable in a pull request of its own. To measure it too, set it in conftest.py."
    )
    return Reproduction(Interpreter(variables=tuple(old_values.items())), tuple(changed), tuple(lacking), fix)


def since(revisions: Revisions, commit: str) -> Reproduction:
    """Only committed files count, since one that is not yet ignored may hold secrets."""
    if not any(map(_FILES.search, revisions.edits_since(commit))):
        return Reproduction()
    paths = sorted(filter(_FILES.search, {*revisions.paths(commit), *revisions.paths("HEAD")}))
    edits, now = revisions.edits_since(commit), {path: revisions.text(None, path) for path in paths}
    then = {path: revisions.text(commit, path) if path in edits else now[path] for path in paths}
    return between(then.items(), now.items(), revisions.environment)
