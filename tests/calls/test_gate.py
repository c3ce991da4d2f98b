"""Verdicts on calls, with real workers and effects too large for noise to matter."""

import json
import os
import time

import pytest

from tests.repos import ANSWER, TWO_ROUNDS

pytestmark = pytest.mark.skipif(not os.path.exists("/proc/self/schedstat"), reason="these need Linux's clocks")
PIPELINE = """
import time

def tokenize(text):
    {tokenize}
    return text.split()

def answer():
    time.sleep(0.001)
    {answer}
    return len(tokenize("a cat"))
"""
ONLY = "tolerance = {{ {} }}"


def pipeline(tokenize="", answer="", top=""):
    return top + PIPELINE.format(tokenize=tokenize, answer=answer)


@pytest.mark.parametrize(
    ("edit", "clock"),
    [("time.sleep(0.02)", "Wall time was compared"), ("sum(range(10**6))", "")],
    ids=["asleep", "in Python"],
)
def test_a_slower_function_fails_and_is_named_until_it_is_accepted(repo, edit, clock):
    repo.project.configure(f"{TWO_ROUNDS}\n" + ONLY.format("peak_rss_bytes = 'off'"))
    repo.write("lib.py", pipeline())
    repo.record()
    repo.write("lib.py", pipeline(edit, top="# Every line moves.\n"))
    result = repo.check()
    assert (result.ret, result.verdicts["latency"]) == (1, "fail")
    cause = result.tests[0]["op_diff"][0]
    assert (cause["name"], cause["change"], cause["source"]) == ("tokenize (lib.py:6)", "added", "lib.py:6")
    assert "tokenize (lib.py:6)" in result.words
    assert clock in result.words
    repo.record("--nnperf-tolerance=latency=off,finite=off")
    assert repo.check().ret == 0


def test_a_test_that_passes_gets_no_note_on_its_time_asleep(repo):
    repo.project.configure(ONLY.format("latency = '900%', peak_rss_bytes = 'off', mean_latency = 'off'"))
    repo.write("lib.py", pipeline("time.sleep(0.002)"))
    repo.record()
    repo.write("lib.py", pipeline("time.sleep(0.004)"))
    result = repo.check()
    assert result.verdicts["latency"] == "pass" and "spends asleep" not in result.words


def test_an_update_after_a_harmless_edit_keeps_the_old_side_where_it_is(repo):
    repo.project.configure(ONLY.format("latency = '900%', peak_rss_bytes = 'off', mean_latency = 'off'"))
    repo.write("lib.py", pipeline())
    repo.record()
    before = repo.project.files()
    repo.write("lib.py", pipeline("text = text.strip()"))
    assert "no baseline was changed" in repo.project.record().words
    assert repo.project.files() == before


def test_an_occasional_slow_call_fails_on_the_mean_and_is_named(repo):
    repo.project.configure(ONLY.format("peak_rss_bytes = 'off', latency = '900%'"))
    repo.write("lib.py", pipeline())
    repo.record()
    repo.write("lib.py", pipeline("calls.append(1); len(calls) % 8 or time.sleep(0.1)", top="calls = []\n"))
    result = repo.check()
    assert (result.verdicts["latency"], result.verdicts["mean_latency"]) == ("pass", "fail")
    assert result.tests[0]["op_diff"][0]["name"].startswith("tokenize")


def test_memory_that_the_new_code_holds_fails_and_so_does_a_budget(repo):
    repo.project.configure("runs = 2\n" + ONLY.format("latency = 'off'"))
    repo.record()
    repo.write("lib.py", "TABLE = b'1' * (200 << 20)\n" + ANSWER.format(1))
    repo.project.test(
        "from lib import answer\n@pytest.mark.rss_budget('150 MiB')\ndef test_model(nnperf): nnperf(answer)"
    )
    (test,) = repo.check().tests
    verdicts = {each["kind"]: each["verdict"] for each in test["checks"] if each["metric"] == "peak_rss_bytes"}
    assert verdicts == {"baseline": "fail", "budget": "fail"}
    assert 200 << 20 < test["result"]["peak_rss_bytes"] < 300 << 20


def test_an_output_that_turns_nan_fails(repo):
    repo.project.configure("runs = 2\n" + ONLY.format("latency = 'off', peak_rss_bytes = 'off'"))
    repo.write("lib.py", ANSWER.format("{'loss': 1.0}"))
    repo.record()
    repo.write("lib.py", ANSWER.format("{'loss': float('nan')}"))
    assert "These outputs hold NaN or infinity: output.loss" in repo.check().words


@pytest.mark.parametrize(("before", "after"), [("1000", "10"), ("['a cat', 'a dog']", "['a cat']"), ("'a cat'", "'a'")])
def test_smaller_inputs_cannot_hide_slower_code(repo, before, after):
    repo.project.test(f"def test_model(nnperf): nnperf(repr, {before})")
    repo.record()
    repo.project.test(f"def test_model(nnperf): nnperf(repr, {after})")
    assert repo.check().verdicts["inputs"] == "fail"


def test_another_callable_as_the_reference(repo, sessions):
    repo.project.configure(f"{TWO_ROUNDS}\n" + ONLY.format("peak_rss_bytes = 'off'"))
    repo.project.test("""
        import time
        def test_model(nnperf):
            nnperf(lambda x: time.sleep(0.02) or x, 1, reference=lambda x: time.sleep(0.001) or -x, parity={"atol": 1})
    """)
    result = repo.check()
    assert (result.verdicts["latency"], result.verdicts["parity"]) == ("fail", "fail")
    assert sessions == ["new"] * 4


def test_both_sides_draw_the_same_weights_and_get_the_same_inputs(repo):
    repo.write("lib.py", "import random\nWEIGHT = random.random()\ndef answer(x): return WEIGHT * x")
    repo.project.test("""
        import numpy
        from lib import answer
        def test_model(nnperf): nnperf(answer, numpy.random.default_rng().random(4))
    """)
    repo.record()
    repo.write("lib.py", (repo.path / "lib.py").read_text() + "  # Edited.")
    assert repo.check().verdicts["parity"] == "pass"


def test_a_test_that_no_worker_can_run_says_so_when_it_is_recorded(repo):
    repo.project.test(
        f"import os\ndef test_model(nnperf):\n    assert os.getpid() == {os.getpid()}, 'in use'\n    nnperf(int)"
    )
    words = repo.project.record().words
    assert "once its code changes, it cannot be timed" in words
    assert "in use" in words


def test_what_a_test_starts_ends_with_its_worker(repo, tmp_path):
    repo.project.test(f"""
        import json, os, subprocess
        def test_model(nnperf):
            if os.getpid() != {os.getpid()}:
                open({str(tmp_path / "pid")!r}, "w").write(str(subprocess.Popen(["sleep", "60"]).pid))
            nnperf(int)
    """)
    repo.project.record()
    status = f"/proc/{json.loads((tmp_path / 'pid').read_text())}/cmdline"
    for _ in range(100):
        with open(status if os.path.exists(status) else os.devnull) as file:
            if not file.read():
                return
        time.sleep(0.05)
    pytest.fail("it is still running")


def test_counts_that_depend_on_kernels_are_not_gated_on_another_torch(repo):
    repo.project.configure("")
    repo.project.record()

    def elsewhere(data):
        data["code"]["counted_on"] = "torch 2.8.0 (Darwin arm64, cpu)"
        data["counts"].update(peak_activation_bytes=8, flops=8)

    repo.project.edit_baseline(elsewhere)
    result = repo.check()
    assert (result.verdicts["peak_activation_bytes"], result.verdicts["flops"]) == ("inconclusive", "improved")


def test_a_worker_imports_no_onnx_for_a_call_that_has_none(repo):
    repo.project.test(f"""
        import os, sys
        def test_model(nnperf):
            assert os.getpid() == {os.getpid()} or "onnx" not in sys.modules
            nnperf(int)
    """)
    assert "cannot be timed" not in repo.project.record().words


def test_startup_sees_a_new_import_of_an_installed_package(repo, packages):
    repo.project.configure(
        "runs = 2\ntolerance = { startup = '50%', latency = 'off', peak_rss_bytes = 'off' }\nmax_time = 1"
    )
    repo.record()
    repo.write("lib.py", "import heavy\ndef answer(): return 1")
    packages.install(
        "heavy", "1.0", "import time\nend = time.thread_time() + 0.7\nwhile time.thread_time() < end: pass"
    )
    assert repo.check().verdicts["startup"] == "fail"


def test_a_test_that_fails_for_the_same_cause_is_listed_with_the_check_that_failed(repo):
    repo.project.configure(ONLY.format("latency = '900%', peak_rss_bytes = 'off', mean_latency = 'off'"))
    repo.project.test("import lib\ndef test_one(nnperf): nnperf(lib.work)\ndef test_two(nnperf): nnperf(lib.work)")
    repo.write("lib.py", "import numpy\ndef work(): return numpy.zeros(3)")
    repo.record()
    repo.write("lib.py", "import numpy\ndef work(): return numpy.zeros(3) + numpy.nan")
    listing = repo.check().words.partition("failed for the same cause")[2].partition("The command above")[0]
    assert "finite fail" in listing and " ok" not in listing
