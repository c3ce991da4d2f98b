import contextlib
import json
import random
from importlib import resources

import numpy as np
import pytest

from pytest_nnperf import NnperfError
from pytest_nnperf.core import units
from pytest_nnperf.core.progress import ProgressLine
from pytest_nnperf.core.settings import HELP, Settings, project_settings

PARSERS = (units.parse_flops, units.parse_params, units.parse_bytes, units.parse_latency, units.parse_tolerance)
FLOPS, PARAMS, BYTES, LATENCY, TOLERANCE = PARSERS


@pytest.mark.parametrize(
    ("parse", "typed", "meant"),
    [
        *(
            (LATENCY, each, 0.005)
            for each in ("5ms", "5 MS", " 5\N{NO-BREAK SPACE}ms ", "5000 \N{MICRO SIGN}s", "0.005 s", 0.005)
        ),
        (BYTES, "64MB", 64_000_000),
        (BYTES, "64 MiB", 64 << 20),
        (BYTES, np.int64(1024), 1024),
        (FLOPS, "1.5 GFLOPs", 1_500_000_000),
        (FLOPS, "2 GMACs", 4_000_000_000),
        (FLOPS, "4.1G", 4_100_000_000),
        (FLOPS, 1e9, 10**9),
        (FLOPS, "1,500,000", 1_500_000),
        (FLOPS, 10**18 + 1, 10**18 + 1),
        (PARAMS, "25M", 25_000_000),
        (PARAMS, "1.5B params", 1_500_000_000),
        *((TOLERANCE, each, 0.1) for each in ("10 %", "10%", "+10%", 0.1, "0.1")),
        (TOLERANCE, "OFF", None),
    ],
)
def test_quantities_as_people_type_them(parse, typed, meant):
    assert parse(typed, "limit") == meant


@pytest.mark.parametrize(
    ("parse", "typed", "message"),
    [
        (FLOPS, "1,500 G", "ambiguous.*'1500 g' or '1.500 g'"),
        (FLOPS, "2 GFLPOs", "unknown unit.*Did you mean 'gflops'"),
        (FLOPS, "5 ms", "unknown unit"),
        (BYTES, "64M", "ambiguous.*'64 MB' or '64 MiB'"),
        (LATENCY, 5, "ambiguous without a unit.*'5 ms'"),
        (TOLERANCE, 5, "ambiguous.*'5%'"),
        (TOLERANCE, "1,5%", "ambiguous"),
        *((parse, each, "not a finite number") for parse in PARSERS for each in (float("nan"), float("inf"), "")),
        *((parse, -0.5, "negative") for parse in PARSERS),
        (PARAMS, True, "not a quantity"),
    ],
)
def test_doubtful_quantities_are_refused_by_name(parse, typed, message):
    with pytest.raises(NnperfError, match=f"(?i)^limit: .*{message}"):
        parse(typed, "limit")


def test_random_text_is_parsed_or_refused():
    rng, accepted = random.Random(0), 0
    pieces = [*"0123456789.,_+-e% ", "ms", "G", "iB", "FLOPs", "\n", "\x00", "٣", "e999", "nan"]
    for _ in range(5000):
        with contextlib.suppress(NnperfError):
            assert 0 <= rng.choice(PARSERS)("".join(rng.choices(pieces, k=rng.randint(1, 5))), "limit") <= 1e30
            accepted += 1
    assert accepted > 100


def test_random_settings_are_accepted_or_refused():
    rng, accepted = random.Random(0), 0
    atoms = [None, True, 0, -1, 2, 1.5, float("nan"), "", "all", "5%", "latency=5%", "a,b", object(), b"x"]
    for _ in range(3000):
        name, atom = rng.choice(list(HELP)), rng.choice(atoms)
        with contextlib.suppress(NnperfError):
            value = rng.choice([atom, [atom], [[atom]], {"latency": atom}, {1: atom}])
            if isinstance(value, str):
                Settings().with_flags({name: [value]}, str)
            else:
                Settings().merged({name: value}, "test")
            accepted += 1
    assert accepted > 100


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[tool.nnperf]\ntolerence = {}", "unknown setting 'tolerence'. Did you mean 'tolerance'"),
        ("[tool.nnperf]\nbaseline-dir = 'x'", "Did you mean 'baseline_dir'"),
        ("[tool.nnperf.tolerance]\nlatancy = '5%'", "unknown metric 'latancy'. Did you mean 'latency'"),
        ("[tool.nnperf]\ntolerance = '5%'", "does not say which metric"),
        ("[tool.nnperf]\nthreads = 0", "threads: 0 is less than the minimum of 1"),
        ("[tool.nnperf]\nthreads = 'two'", "threads: 'two' is not of type 'integer'"),
        ("[tool.nnperf]\nfail_on = ['stail']", "Did you mean 'stale'"),
        ("[tool.nnperf]\nmax_time = nan", "max_time: nan is not a finite number"),
        ("[tool.pytest-nnperf]\nthreads = 2", r"Did you mean \[tool.nnperf\]"),
        ("[tool.nnperf", "must be valid TOML"),
    ],
)
def test_wrong_project_settings(tmp_path, text, message):
    (tmp_path / "pyproject.toml").write_text(text)
    with pytest.raises(NnperfError, match=message):
        project_settings(tmp_path)


def test_project_settings_with_a_bom_and_crlf(tmp_path):
    (tmp_path / "pyproject.toml").write_bytes(b"\xef\xbb\xbf[tool.nnperf]\r\ntolerance = { latency = '10 %' }\r\n")
    tolerance = project_settings(tmp_path).tolerance
    assert (tolerance["latency"], tolerance["flops"]) == (0.1, 0.01)


def test_the_schema_lists_every_setting():
    schema = json.loads((resources.files("pytest_nnperf") / "schemas" / "settings.schema.json").read_text())
    assert set(schema["properties"]) == set(HELP)


def test_progress_shows_only_for_slow_work_and_is_erased(monkeypatch):
    now, written = [0.0], []
    monkeypatch.setattr("time.monotonic", lambda: now[0])
    with ProgressLine(written.append) as progress:
        progress("round 1")
        now[0] = 3.0
        progress("round 2")
    assert "round 2 (3 s)" in written[0] and written[1:] == ["\x1b[K"]
