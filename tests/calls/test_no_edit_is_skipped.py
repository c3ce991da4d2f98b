"""Random edits to a small project. Its call returns its own amount of work, which a plain run gives as the truth."""

import random
import re
import subprocess
import sys

import pytest

FILES = {
    "lib.py": '''
        import functools, glob, inspect, json, os, pathlib, threading
        from parts import inner
        try:
            from faster import EXTRA
        except ImportError:
            EXTRA = 11
        SIZE = 12 + len(glob.glob("shards/*")) + os.path.exists("flags/on") + pathlib.Path("conf/new.json").exists()

        def scaled(factor):
            return lambda function: functools.wraps(function)(lambda: factor * function())

        class Model:
            width = 13
            @property
            def depth(self):
                return 14
            def idle(self):
                return 15

        @scaled(16)
        def decorated():
            return 17

        def with_default(size=18):
            """19"""
            return 20

        def only_read():
            return 21

        def lazy():
            yield 22

        def in_thread(found):
            found.append(23)

        def answer():
            def nested():
                return 24
            def never():
                return 25
            (thread := threading.Thread(target=in_thread, args=(found := [],))).start()
            thread.join()
            total = SIZE + EXTRA + Model.width + Model().depth + decorated() + nested() + found[0] + inner.work()
            total += with_default.__defaults__[0] + int(with_default.__doc__) + only_read.__code__.co_consts[-1]
            total += json.load(open("conf/model.json")) + len(open("script.py").read()) + inspect.isgenerator(lazy())
            return total  # 26
    ''',
    "parts/inner.py": "from inspect import getsource\ndef kernel(): 27\ndef work(): return len(getsource(kernel))",
    "script.py": "# 28",
    "unused.py": "VALUE = 29",
    "conf/model.json": "30",
    "conf/unused.json": "31",
    "README.md": "32",
    "shards/a": "",
    "flags/on": "",
}
ADDED = ("faster.py", "shards/b", "conf/new.json", "other.py", "notes.txt")
REMOVED = ("shards/a", "flags/on", "unused.py", "conf/unused.json")


def edits(repo):
    def replacing(name, old, new):
        return lambda: repo.write(name, (repo.path / name).read_text().replace(old, new))

    found = {
        f"{name} {old}": replacing(name, old, f"{old}7")
        for name, text in FILES.items()
        for old in re.findall(r"\d\d", text)
    }
    found |= {f"add {name}": lambda name=name: repo.write(name, "EXTRA = 99") for name in ADDED}
    found |= {f"remove {name}": (repo.path / name).unlink for name in REMOVED}
    return found


@pytest.mark.parametrize("share", range(2))
def test_no_edit_that_changes_the_work_is_skipped_and_harmless_ones_are(repo, share):
    def work():
        return subprocess.check_output([sys.executable, "-SBc", "import lib; print(lib.answer())"], cwd=repo.path)

    for name, text in FILES.items():
        repo.write(name, text)
    repo.write("parts/__init__.py", "")
    repo.project.configure("runs = 1\ntolerance = { latency = 'off', peak_rss_bytes = 'off', finite = 'off' }")
    repo.record_or_copy()
    recorded, choices, draw = work(), edits(repo), random.Random(share)
    harmless, harmful = [], []
    for name, edit in choices.items():
        edit()
        (harmless if work() == recorded else harmful).append(name)
        repo.git("checkout", ".")
        repo.git("clean", "-fdq")
    harmless = [name for name in harmless if "lib.py" not in name or name == "lib.py 26"]  # Skipping is by file.
    harmful = [name for name in harmful if "lib.py" not in name or name in ("lib.py 19", "lib.py 21")]
    assert len(harmless) >= 6 and len(harmful) >= 9
    # Each harmful edit is hidden among harmless ones. The last round has only those.
    for chosen in [*([each, *draw.sample(harmless, 3)] for each in harmful[share::2]), harmless]:
        for name in sorted(chosen, key=lambda name: name.startswith("remove")):
            choices[name]()
        was_replayed = "The old side is" in repo.check().words
        assert was_replayed == (work() != recorded), chosen
        repo.git("checkout", ".")
        repo.git("clean", "-fdq")
