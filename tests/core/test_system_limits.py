"""The limits of control groups, a full disk, and pytest's configuration files."""

import _ctypes
import errno
import os
import runpy
import sys
import sysconfig
from types import SimpleNamespace

import pytest

from pytest_nnperf import NnperfError, profile
from pytest_nnperf.core import cgroups, config_files, cores, files
from pytest_nnperf.core.settings import Settings
from pytest_nnperf.measure import system, worker
from pytest_nnperf.subjects.call import sources
from tests import models

V2 = "0::/slurm/job", "/ {}/v2 rw - cgroup2 cgroup2 rw"
V1 = "4:cpu,cpuacct:/docker/a/b\n5:memory:/docker/a/b", "/docker/a {}/v1 rw shared:1 - cgroup cgroup rw,cpu,memory"


@pytest.fixture
def in_groups(tmp_path, monkeypatch):
    def enter(layout, files):
        groups, mount = layout
        for name, text in {"cgroup": groups, "mountinfo": "1 0 0:1 " + mount.format(tmp_path), **files}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")
        forget()

    def forget():
        cgroups.folders.cache_clear()
        cores._quota.cache_clear()

    monkeypatch.setattr(cgroups, "_PROC", tmp_path)
    monkeypatch.setattr(cores, "usable_cores", lambda: list(range(64)))
    yield enter
    forget()


@pytest.mark.parametrize(
    ("layout", "files", "threads"),
    [
        (V2, {"v2/cpu.max": "200000 100000"}, 2),
        (V2, {"v2/slurm/job/cpu.max": "max 100000", "v2/slurm/cpu.max": "450000 100000"}, 4),
        (V2, {"v2/slurm/job/cpu.max": "50000 100000"}, 1),
        (V2, {"v2/slurm/job/cpu.max": "max 100000", "v2/other/cpu.max": "1000 1000"}, 64),
        (V1, {"v1/b/cpu.cfs_quota_us": 300000, "v1/b/cpu.cfs_period_us": 100000}, 3),
        (V1, {"v1/cpu.cfs_quota_us": -1, "v1/cpu.cfs_period_us": 100000}, 64),
    ],
)
def test_all_threads_are_as_many_as_the_cpu_quota_allows(in_groups, layout, files, threads):
    in_groups(layout, files)
    assert Settings(threads="all").thread_count == threads


@pytest.mark.parametrize(
    ("layout", "folder", "names"),
    [
        (V2, "v2/slurm", ("memory.max", "memory.current", "inactive_file")),
        (V1, "v1/b", ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file")),
    ],
)
def test_a_memory_limit_below_the_root_group_is_found(in_groups, layout, folder, names):
    limit, used, reclaimable = names
    in_groups(layout, {f"{folder}/{limit}": 4096, f"{folder}/{used}": 1, f"{folder}/memory.stat": f"{reclaimable} 0"})
    assert system.total_bytes() == 4096


@pytest.mark.parametrize("place", ["tempfile.TemporaryFile", "tempfile.TemporaryDirectory", "worker"])
def test_a_full_disk_is_told_with_the_fix(monkeypatch, place):
    def fail(*arguments, **options):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    if place == "worker":
        monkeypatch.setattr(worker, "_connect", lambda program, huge_pages: worker._ThisProcess(program))
    monkeypatch.setattr("pytest_nnperf.subjects.onnx.runtime.session.open_runner" if place == "worker" else place, fail)
    with pytest.raises(NnperfError, match="point TMPDIR at a folder"):
        profile(models.mlp(), device="cpu")


@pytest.mark.parametrize("name", ["pytest.toml", ".pytest.toml"])
def test_pytests_own_toml_files_are_read(tmp_path, name):
    (tmp_path / name).write_text('[pytest]\naddopts = ["-x"]\n')
    (tmp_path / "pyproject.toml").write_text('[tool.pytest.ini_options]\naddopts = "-q"\n')
    assert config_files.find_config_file(tmp_path) == tmp_path / name


def test_on_windows_a_large_file_is_read_again_although_its_size_and_times_are_the_same(tmp_path, monkeypatch):
    (path := tmp_path / "weights").write_bytes(b"old")
    found = path.stat()
    monkeypatch.setattr(type(path), "stat", lambda self, **options: found)
    monkeypatch.setattr(files, "_SLOW_TO_DIGEST_BYTES", 1)
    monkeypatch.setattr(files, "cache_folder", lambda *arguments: tmp_path)
    monkeypatch.setattr(files, "sys", SimpleNamespace(platform="win32"))
    before = files.digest(path)
    path.write_bytes(b"new")
    assert files.digest(path) != before


def test_the_standard_library_is_known_where_sysconfig_gives_a_link_to_it(monkeypatch):
    """Homebrew's is imported from its Cellar."""
    monkeypatch.setattr(sysconfig, "get_path", lambda name: "/opt/homebrew/opt/python/lib")
    module = runpy.run_path(sources.__file__)
    assert module["owner_of"](runpy.__file__).name == "PYTHON" and module["owner_of"](__file__).name == "PROJECT"


def test_the_standard_librarys_native_modules_are_not_taken_for_the_project():
    """Windows keeps them in a folder of their own."""
    assert sources.owner_of(getattr(_ctypes, "__file__", runpy.__file__)).name == "PYTHON"


@pytest.mark.parametrize(("created_ms", "modified_ms", "is_written"), [(0, 0, False), (0, 990, True), (990, 0, True)])
def test_on_windows_a_file_is_written_if_it_is_rewritten_or_copied(monkeypatch, created_ms, modified_ms, is_written):
    """The run starts at 1,000 ms. File times may be a tick behind that clock."""
    monkeypatch.setattr(files, "sys", SimpleNamespace(platform="win32"))
    found = SimpleNamespace(st_ctime_ns=created_ms * 10**6, st_mtime_ns=modified_ms * 10**6)
    assert (files.last_change_ns(found) >= 10**9) == is_written


@pytest.mark.skipif(sys.platform != "linux", reason="the manual gives the folder on Linux")
def test_the_cache_is_where_the_manual_says(tmp_path, monkeypatch):
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    monkeypatch.setenv("HOME", str(tmp_path))
    assert files.cache_folder(None, "exports") == tmp_path / ".cache" / "pytest-nnperf" / "exports"
