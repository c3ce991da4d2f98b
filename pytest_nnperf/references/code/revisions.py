"""The project of a run, and its old revisions as places where a test can run."""

from __future__ import annotations

import codecs
import difflib
import os
import shutil
import sys
import sysconfig
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from pathlib import Path

from ...core import clocks, scratch
from ...core.checks import ChangedFile
from ...core.errors import NnperfError
from ...core.files import CACHES, building, cache_folder, relative_to, short_digest
from ...core.progress import Progress
from ...core.scratch import ScratchFiles
from ...core.settings import Settings
from ...measure.scheduler import Scheduler
from ...subjects.base import Side
from ...subjects.runners import Launch, OldTree, Origin, SideSpec
from ...subjects.usage import Usage
from . import landlock, prepare, todays_tests
from .checkout import Checkout, Untracked
from .git import FETCH, FETCH_IN_CI, SHORT, GitError, Repository
from .prepare import PrepareError
from .project import Project, RootMove, is_of_a_baseline
from .survey import Difference, Survey
from .tree import syntax_digest

_FROM_THE_WORKING_TREE = Untracked()
_OF_THIS_RUN = ("PYTEST_CURRENT_TEST", "COV_CORE_", "COVERAGE_PROCESS_", "GITHUB_STEP_SUMMARY", "PYTEST_XDIST_")


class Revisions(ScratchFiles):
    def __init__(self, root: Path) -> None:
        super().__init__()
        self.project = Project.around(root)
        self.root = self.project.relative(root) or "."
        """From the top of the repository."""
        self._checkouts: dict[tuple[str, Untracked], Checkout] = {}
        self.rootdir, self.scheduler, self.started_ns = root, Scheduler(), clocks.epoch_ns()
        self.used = Usage()
        """All that today's tests are known to use."""
        self._edits, self._trees = dict[str, dict[str, Difference]](), dict[Checkout, OldTree]()
        self.merge_base, self._move_since = cache(self._merge_base), cache(self._root_move)
        self._blob, self.changed_file = cache(self._read_blob), cache(self._changed_file)
        self.todays_tests = cache(self._todays_tests)
        self._failures: dict[Path, PrepareError] = {}
        self._prepared: dict[str, Path] = {}
        self.environment: Mapping[str, str] = os.environ
        """The variables that the run was started with."""

    def repository(self, purpose: str = "A revision") -> Repository:
        if isinstance(self.project.repository, GitError):
            error = self.project.repository
            raise NnperfError(f"{purpose} needs git's history: {error}. {error.fix or 'Run it in a git clone.'}")
        return self.project.repository

    def commit(self, revision: str, purpose: str) -> str:
        repository = self.repository(purpose)
        if commit := repository.resolve(revision):
            return commit
        remote, _, branch = revision.partition("/")
        if branch and remote in repository.remotes():  # A single-branch clone has no other, however deep it is.
            command = f"git fetch {'--unshallow ' * repository.is_shallow}{remote} {branch}:refs/remotes/{revision}"
            fix = f"Check its name, or fetch it with `{command}`. {FETCH_IN_CI}"
        elif branch and repository.resolve(branch):
            fix = f"This repository has no remote {remote!r}. Did you mean {branch!r}?"
        else:
            fix = FETCH if repository.is_shallow else "Check its name, or fetch it."
        raise NnperfError(f"{purpose}: git knows no revision {revision!r}. {fix}")

    def _merge_base(self, revision: str) -> str:
        repository, commits = self.repository("against"), [self.commit(x, "against") for x in ("HEAD", revision)]
        if commit := repository.merge_base(*commits):
            return commit
        fix = FETCH if repository.is_shallow else "Name a revision that this branch started from."
        raise NnperfError(f"against: HEAD and {revision} have no merge base here. {fix}")

    def _root_move(self, commit: str) -> RootMove | None:
        return self.project.move_since(self.repository(), self.root, commit)

    def path_at(self, commit: str, path: Path) -> str | None:
        """Where a path of the working tree was in a commit, from the top. None for one outside the repository."""
        inside, move = self.project.relative(path), self._move_since(commit)
        return move.backwards(inside) if inside and move else inside

    def paths(self, commit: str | None) -> Iterable[str]:
        """The files of a commit, or with None of the working tree."""
        return [each.path for each in self.repository().entries(commit)] if commit else self.project.files

    def text(self, commit: str | None, path: str) -> str:
        """The text of one of `paths`, or "" if it is absent. PowerShell's `pip freeze >` writes UTF-16."""
        content = self.source_at(commit, path)
        encoding = "utf-16" if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
        return "\n".join(content.decode(encoding, "replace").splitlines())

    def _new_checkout(self, commit: str, folder: Path, untracked: Untracked) -> Checkout:
        return Checkout(self.project, self.repository(), commit, folder, self._move_since(commit), untracked)

    def checkout(self, commit: str, untracked: Untracked = _FROM_THE_WORKING_TREE) -> Checkout:
        """The scratch copy of a commit, which is made once. Raises GitError if the commit cannot be read."""
        if (key := (commit, untracked)) not in self._checkouts:
            self._checkouts[key] = self._new_checkout(commit, self.enter_context(scratch.folder()), untracked)
        return self._checkouts[key]

    def prepared(self, commit: str, settings: Settings, progress: Progress) -> Path:
        """The cached folder of the files that `prepare` makes for a commit. Raises PrepareError or GitError."""
        assert settings.prepare
        parent = cache_folder(settings.cache_dir, "prepared")
        made_by = settings.prepare, self.root, sys.implementation.cache_tag, sysconfig.get_platform()
        folder = parent / f"{commit}-{short_digest(repr(made_by).encode())}"
        if folder in self._failures:
            raise self._failures[folder]
        try:
            with building(folder, parent) as partial, scratch.folder() as place:
                if partial:
                    progress(f"running prepare at {commit[:SHORT]}")
                    checkout = self._new_checkout(commit, place, Untracked(only_environments=True))
                    prepare.run(settings.prepare, checkout, self.root, partial)
        except (PrepareError, OSError) as error:
            self._failures[folder] = PrepareError(str(error))
            raise self._failures[folder] from None
        self._prepared[commit] = folder
        if not any(folder.iterdir()):
            self.discard_prepared(commit)
        return folder

    def discard_prepared(self, commit: str) -> None:
        """Makes the next run call `prepare` again. The files stay until this one ends, for its checkouts."""
        if folder := self._prepared.pop(commit, None):
            self.callback(shutil.rmtree, folder, ignore_errors=True)

    def edits_since(self, commit: str) -> dict[str, Difference]:
        """The paths that differ from a commit, but for baselines."""
        if commit not in self._edits:
            repository, project = self.repository(), self.project
            paths = [x for x in repository.changed_since(commit) if CACHES.isdisjoint(x.split("/"))]
            paths = [path for path in paths if not is_of_a_baseline(project.top / path)]
            on_both = {each.path for each in repository.entries(commit)} & project.files if paths else set()
            edits = {path: Difference.CONTENT if path in on_both else Difference.EXISTENCE for path in paths}
            modules = [path for path in paths if path.endswith(".py") and path in on_both and "\n" not in path]
            for path, old in zip(modules, repository.read([f"{commit}:{path}" for path in modules]), strict=True):
                if old is not None and syntax_digest(old) == syntax_digest(project.tree.source(path)):
                    edits[path] = Difference.COMMENTS
            self._edits[commit] = edits
        return self._edits[commit]

    def _todays_tests(self, commit: str, spec: SideSpec) -> frozenset[str]:
        """The files of the tests that differ from a commit's."""
        return todays_tests.among(self.edits_since(commit), self.project, spec)

    def _read_blob(self, commit: str, path: str) -> bytes:
        return ("\n" not in path and self.repository().read([f"{commit}:{path}"])[0]) or b""

    def source_at(self, commit: str | None, path: str) -> bytes:
        """A file of a commit, or with None of the working tree. It is empty if there is no such file."""
        return self._blob(commit, path) if commit else self.project.tree.source(path)

    def file_of(self, test: str) -> str:
        """The file of a node id, from the top. It is empty for one outside the repository."""
        return self.project.relative(self.rootdir / test.partition("::")[0]) or ""

    def _changed_file(self, commit: str, path: str) -> ChangedFile:
        lines = list[int]()
        if path.endswith(".py"):
            old, new = self.source_at(commit, path).splitlines(), self.project.tree.source(path).splitlines()
            for kind, _, _, start, end in difflib.SequenceMatcher(None, old, new).get_opcodes():
                lines += range(start + 1, max(end, start + 1) + 1) if kind != "equal" else ()
        return ChangedFile(relative_to(self.project.top / path, self.rootdir), tuple(lines))

    def survey_of(self, side: Side) -> Survey | None:
        """None if the side has not run in a session of its own."""
        origin, usage = side.subject.program.origin, side.lone_run and side.lone_run.usage
        return Survey(self.project, origin, usage, self.started_ns) if origin and usage else None

    def launch(
        self,
        config_file: Path | None,
        folder: Path,
        sys_path: Iterable[str],
        variables: Mapping[str, str],
        arguments: Sequence[str],
    ) -> Launch:
        project, self.environment = self.project, variables
        folders = [project.top / folder / each for folder in project.tree.folders for each in ("", "__pycache__")]
        folders += project.ignored_folders()
        return Launch(
            root=str(self.rootdir),
            config_file=str(config_file) if config_file else None,
            folder=str(folder),
            sys_path=[os.path.join(folder, each) for each in sys_path],
            environment={name: text for name, text in variables.items() if not name.startswith(_OF_THIS_RUN)},
            arguments=arguments,
            top=str(project.top),
            installed_copies=project.installed_copies,
            watched_folders=list(map(str, folders)),
            scratch=os.path.realpath(scratch.root()),
            shared=self.new_path(),
        )

    def _writable(self) -> tuple[str, ...]:
        """Old code gets the temporary folder, or if the user's files lie in that, what today's tests write there."""
        temporary, kept = (Path(os.path.realpath(tempfile.gettempdir())), [self.project.top, Path.home().resolve()])
        paths = [temporary]
        if any(each.is_relative_to(temporary) for each in kept):
            written = [Path(each) for each in self.used.written if Path(each).is_relative_to(temporary)]
            paths = [each for path in written for each in (path, path.parent)]
            paths = [path for path in paths if not any(path.is_relative_to(x) or x.is_relative_to(path) for x in kept)]
        return os.path.realpath(scratch.root()), "/dev", "/proc", *map(str, paths)

    def in_checkout(self, origin: Origin, checkout: Checkout, recorded: Iterable[str]) -> Origin:
        """`recorded` has the ignored files that the test read when it was recorded."""
        if checkout not in self._trees:
            used = map(self.project.relative, self.used.opened | self.used.read_natively | self.used.written)
            checkout.prepare_for_writes(filter(None, used))
            writable = self._writable() if landlock.is_available() else None
            self._trees[checkout] = OldTree(str(checkout.top), checkout.changed, writable)
        checkout.prepare_for_writes(path for path in recorded if not (os.path.isabs(path) or ".." in path.split("/")))
        return origin.with_spec(tree=self._trees[checkout])

    def close(self) -> None:
        self.scheduler.close()
        super().close()
