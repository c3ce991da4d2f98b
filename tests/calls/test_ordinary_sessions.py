"""A side is an ordinary pytest session. Wherever it could differ from one, a regression tries to hide."""

import json
import os
import socket
import subprocess
import sys
import time
from collections import defaultdict

import pytest

from pytest_nnperf.gate.checks import latency
from pytest_nnperf.measure.paired import PairSampler, SerialSampler
from pytest_nnperf.references.code import landlock
from tests.conftest import ONLY_OUR_PLUGIN, checks
from tests.repos import ANSWER, TEST_OF_ANSWER, WORK

AGAINST = "--nnperf-against=HEAD"
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells that")
PROCESS = """
import gc, os
def answer():
    names = ("OMP_NUM_THREADS", "MALLOC_TRIM_THRESHOLD_", "GLIBC_TUNABLES", "JAX_CPU_ENABLE_ASYNC_DISPATCH")
    return [gc.isenabled(), gc.get_freeze_count(), gc.get_threshold()[0], *map(os.getenv, names)]
"""
COUNTING = "import itertools\nfrom fake_clock import spend\ncalls = itertools.count(1)\ndef work():\n    spend({})\n"


def test_a_side_keeps_its_collector_its_allocator_and_the_users_threads(repo, monkeypatch, tmp_path):
    monkeypatch.setenv("OMP_NUM_THREADS", "3")
    repo.write("lib.py", PROCESS)
    repo.project.test(f"""
        import json, lib
        def test_model(nnperf, nnperf_side):
            nnperf(lambda: open({str(tmp_path)!r} + "/" + nnperf_side, "w").write(json.dumps(lib.answer())))
    """)
    repo.commit()
    result = repo.check(AGAINST)
    assert result.ret == 0, result.text
    command = [sys.executable, "-c", "import json, lib; print(json.dumps(lib.answer()))"]
    assert json.loads((tmp_path / "side1").read_text()) == json.loads(subprocess.check_output(command, cwd=repo.path))
    assert (tmp_path / "main").exists()


@pytest.mark.parametrize(
    ("cost", "metric"),
    [("0.1 if next(calls) % 400 else {} * 40", "mean_latency"), ("0.1 * ({} if next(calls) > 500 else 1)", "latency")],
    ids=["periodic", "late"],
)
def test_work_that_a_short_round_would_not_reach_fails(repo, cost, metric):
    repo.of_work(COUNTING.format(cost.format(1))).commit()
    repo.write("lib.py", COUNTING.format(cost.format(9)))
    assert repo.check(AGAINST, "--nnperf-max-time=5s").verdicts[metric] == "fail"


def test_a_fixture_that_sets_a_file_aside_never_runs_inside_itself(repo):
    repo.write(".git/info/exclude", "settings*")
    repo.write("settings", "real")
    repo.project.test("""
        import shutil, lib
        @pytest.fixture(scope="session", autouse=True)
        def other_settings():
            shutil.copy("settings", "settings.backup")
            open("settings", "w").write("test")
            yield
            shutil.copy("settings.backup", "settings")
        def test_earlier(): pass
        def test_model(nnperf): nnperf(lib.answer, reference=lambda: 2)
    """)
    assert repo.check().verdicts["parity"] == "fail"
    assert (repo.path / "settings").read_text() == "real"


@on_linux
def test_sides_that_need_one_port_are_judged_in_turn(repo):
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = free.getsockname()
    test = f"import lib, socket\ndef test_model(nnperf):\n with socket.create_server({address}): nnperf(lib.work)"
    repo.of_work(test=test).commit()
    repo.write("lib.py", WORK.format(3))
    result = repo.check(AGAINST)
    assert checks(result)["latency"]["ratio"] == pytest.approx(3) and "one side after the other" in result.words


@on_linux
def test_sides_that_share_a_file_outside_their_trees_are_never_paired(repo, tmp_path):
    source = f"from fake_clock import spend\nFILE = {str(tmp_path / 'size')!r}\n"
    source += "def build():\n    open(FILE, 'w').write('{}')\ndef work():\n    spend(int(open(FILE).read()))\n"
    repo.of_work(
        source.format(1), "import lib\ndef test_model(nnperf):\n    lib.build()\n    nnperf(lib.work)"
    ).commit()
    repo.write("lib.py", source.format(4))
    result = repo.check(AGAINST)
    assert checks(result)["latency"]["ratio"] == pytest.approx(4) and "writes to size" in result.words


def test_a_test_is_not_blamed_for_what_an_earlier_one_left_behind(repo):
    source = WORK.format("SLOWER[0]") + "SLOWER = [1]\ndef first():\n    SLOWER[0] = {}\n    spend(1)\n"
    tests = "import lib\ndef test_first(nnperf): nnperf(lib.first)\ndef test_second(nnperf): nnperf(lib.work)"
    repo.of_work(source.format(1), tests).commit()
    repo.write("lib.py", source.format(5))
    result = repo.check(AGAINST)
    assert [each["outcome"] for each in result.tests] == ["passed", "passed"]


@on_linux
def test_a_whole_suite_shares_one_session_for_each_side(repo, sessions):
    tests = "import lib\n@pytest.mark.parametrize('n', range(1, 7))\ndef test_a(nnperf, n): nnperf(lib.work, n)"
    repo.of_work(test=tests).commit()
    repo.write("lib.py", WORK.format("+1"))
    found = (each for test in repo.check(AGAINST).tests for each in test["checks"] if each["metric"] == "latency")
    assert [each["ratio"] for each in found] == [pytest.approx(1)] * 6
    assert sessions == ["new", "old"]


@pytest.mark.parametrize(
    ("call", "words"), [("os.abort", "SIGABRT"), ("lambda: time.sleep(600)", "did not finish")], ids=["crash", "hang"]
)
def test_a_call_that_crashes_or_hangs_fails_only_its_own_test(repo, call, words):
    repo.project.test(f"import os, time\ndef test_bad(nnperf): nnperf({call})\n{TEST_OF_ANSWER}")
    result = repo.project.run("--nnperf-update", "--nnperf-max-time=0.1s")
    result.assert_outcomes(passed=1, failed=1)
    assert words in result.words


def test_a_budget_is_not_decided_by_a_tracer_or_a_frozen_clock(repo):
    repo.project.configure("baseline = false\nmax_time = 1")
    repo.project.test("""
        import time
        @pytest.mark.latency_budget("1 ms")
        def test_model(nnperf, monkeypatch):
            for name in ("time", "monotonic", "perf_counter", "thread_time", "process_time"):
                monkeypatch.setattr(time, name, lambda: 1.7e9)
            nnperf(lambda: time.sleep(0.01))
    """)
    assert repo.check().verdicts["latency"] == "fail"


def test_a_coroutine_that_waits_for_a_fixtures_task_runs_on_that_loop(repo):
    repo.project.configure("baseline = false\nmax_time = 1")
    repo.project.test("""
        import asyncio
        @pytest.fixture
        def queue():
            async def answer(queue):
                while True:
                    (await queue.get()).set_result(1)
            loop, queue = asyncio.new_event_loop(), asyncio.Queue()
            task = loop.create_task(answer(queue))
            loop.run_until_complete(asyncio.sleep(0))
            yield queue
            task.cancel()
            loop.run_until_complete(asyncio.gather(task, return_exceptions=True))
            loop.close()
        def test_model(nnperf, queue):
            async def ask(number):
                queue.put_nowait(future := asyncio.get_running_loop().create_future())
                return await future
            assert nnperf.serve(ask, [1, 2]).requests_per_s > 0
    """)
    result = repo.check()
    assert result.ret == 0, result.text


@on_linux
@pytest.mark.parametrize(
    "holds",
    [
        "class Job: pass\ndef work():\n    job = Job()\n    job.data, job.owner = bytes(range(250)) * 2000, job",
        "import subprocess, sys\nCODE = 'x = b\"x\" * 150_000_000; print(flush=True); input()'\n"
        "CHILD = []\ndef work():\n    if not CHILD:\n"
        "        CHILD.append(subprocess.Popen([sys.executable, '-Sc', CODE], stdin=-1, stdout=-1, stderr=-1))\n"
        "        CHILD[0].stdout.readline()\n    return [sum(range(5000))]",
    ],
    ids=["garbage in cycles", "a child process"],
)
def test_memory_is_what_the_job_really_takes(repo, holds):
    repo.project.configure("baseline = false\nmax_time = 0.5")
    repo.write("lib.py", holds)
    repo.project.test("""
        import lib
        @pytest.mark.rss_budget("60 MiB")
        def test_model(nnperf):
            lib.work()
            nnperf(lib.work)
    """)
    assert repo.check(in_subprocess=True).verdicts["peak_rss_bytes"] == "fail"


@on_linux
def test_what_pytests_log_capture_keeps_is_no_leak(repo):
    repo.project.configure("tolerance = { latency = 'off' }")
    repo.commit()
    repo.write(
        "lib.py", "import logging\ndef answer():\n    logging.warning('%.1s', bytes(range(250)) * 200)\n    return 1"
    )
    assert repo.check(AGAINST).verdicts["leak_bytes"] == "pass"


def test_packages_include_those_of_children_and_of_importorskip(repo, packages):
    for name in ("inchild", "optional", "unused"):
        packages.install(name, "1.0", "")
    repo.project.test(f"""
        import subprocess, sys
        pytest.importorskip("optional")
        def test_model(nnperf):
            subprocess.run([sys.executable, "-c", "import sys; sys.path += {sys.path}; import inchild"], check=True)
            nnperf(int)
    """)
    repo.record()
    recorded = json.loads(repo.project.baseline.read_text())["environment"]["packages"]
    assert {"inchild", "optional", "unused"} & recorded.keys() == {"inchild", "optional"}


@pytest.mark.skipif(not landlock.is_available(), reason="without Landlock, ignored files are copied")
def test_old_code_gets_its_own_caches_and_database_and_no_copy_of_what_it_never_reads(repo, monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    repo.write(tmp_path / ".build/kernel", "0")
    repo.write(".git/info/exclude", "data/")
    repo.write("data/unread", "x")
    source = """
        import os, pathlib, sqlite3
        (pathlib.Path.home() / ".build/kernel").write_text("{0}")
        os.makedirs(pathlib.Path.home() / ".triton/cache{0}", exist_ok=True)
        with sqlite3.connect("data/state.db") as database:
            database.execute("create table if not exists t{0} (x)")
        database.close()
        def answer():
            return 1 if os.path.islink("data/unread") else 2
    """
    repo.write("lib.py", source.format(1))
    repo.commit()
    repo.write("lib.py", source.format(2))
    result = repo.check(AGAINST)
    assert result.verdicts["parity"] == "fail" and "largest difference 1)" in result.words
    assert (tmp_path / ".build/kernel").read_text() == "2" and os.listdir(tmp_path / ".triton") == ["cache2"]
    assert b"t1" not in (repo.path / "data/state.db").read_bytes()


@on_linux
def test_prepare_ends_with_pytest(repo):
    def is_running():
        return any(marker.encode() in _command_line(each) for each in os.listdir("/proc") if each.isdigit())

    def wait_until(condition):
        deadline = time.monotonic() + 60
        while not condition() and time.monotonic() < deadline:
            time.sleep(0.05)
        return condition()

    marker = f"600.{os.getpid()}"
    repo.project.configure(f"prepare = 'setsid sleep {marker}'")
    repo.commit()
    repo.write("lib.py", ANSWER.format(2))
    run = subprocess.Popen([sys.executable, "-m", "pytest", AGAINST], cwd=repo.path, env=os.environ | ONLY_OUR_PLUGIN)
    assert wait_until(is_running)
    run.kill()
    run.wait()
    assert wait_until(lambda: not is_running())


def _command_line(pid):
    try:
        with open(f"/proc/{pid}/cmdline", "rb") as file:
            return file.read()
    except OSError:
        return b""


def test_sessions_that_cannot_fork_give_independent_rounds(repo, monkeypatch):
    generations, run = [], PairSampler.run

    def noting(*arguments):
        replay = run(*arguments)
        generations.extend(each.generation for each in replay.rounds)
        return replay

    monkeypatch.setattr(PairSampler, "run", noting)
    repo.of_work()
    repo.write("lib.py", "KEPT = open(__file__)\n" + WORK.format(1))
    repo.commit()
    repo.write("lib.py", "KEPT = open(__file__)\nUNUSED = 1\n" + WORK.format(1))
    assert repo.check("--nnperf-against=HEAD").verdicts["latency"] == "pass"
    assert len(set(generations)) == len(generations) == 3


def test_rounds_that_keep_freed_memory_share_no_process_with_ordinary_rounds(repo, monkeypatch):
    opened, open_side = defaultdict(set), SerialSampler._open

    def noting(sampler, at, worker):
        opened[worker.pid].add(sampler.replay.method.keeps_freed_memory)
        return open_side(sampler, at, worker)

    def is_scattered(plan, replay):
        return plan.paired["latency"] > 5 and not replay.method.keeps_freed_memory

    test = "def test_{}(nnperf): nnperf(lib.work, tolerance={{'latency': '{}%', 'mean_latency': 'off'}})\n"
    repo.project.test("import lib\n" + test.format("scattered", 900) + test.format("steady", 400))
    repo.write("lib.py", "def work(): return sum(range(1000))")
    repo.record()
    repo.write("lib.py", "def work(): return sum(range(1, 1000))")
    monkeypatch.setattr(SerialSampler, "_open", noting)
    monkeypatch.setattr(latency, "_is_scattered_by_faults", is_scattered)
    result = repo.check()
    assert result.ret == 0 and "further rounds that kept freed memory" in result.words
    assert {frozenset(each) for each in opened.values()} == {frozenset([True]), frozenset([False])}
