import re

from pytest_nnperf.references.baseline.naming import relative_path

IDS = [
    "a/b",
    "a\\b",
    "a_b",
    "A_b",
    "a b",
    "../../up",
    "模型",
    "模块",
    "é",
    "e\u0301",
    "x" * 300,
    "x" * 301,
    "a:b*?",
    "a.",
    "",
    "]@b",
]


def test_a_plain_test_has_a_plain_name():
    assert str(relative_path("tests/test_models.py::test_encoder", None)) == "tests/test_models/test_encoder.json"
    assert str(relative_path("test_a.py::test_b[resnet-50]", "decoder")) == "test_a/test_b[resnet-50]@decoder.json"


def test_odd_ids_never_collide_and_obey_windows_rules():
    tests = [f"t.py::test[{each}]" for each in IDS] + [
        "t.py::TestA::test",
        "t.py::Testa::test",
        "t.py::con",
        "aux/a:b.py::test",
        "../t.py::test",
    ]
    paths = [relative_path(test, name) for test in tests for name in (None, *IDS[:-2])]
    assert len({str(path).casefold() for path in paths}) == len(paths)
    for part in (part for path in paths for part in path.parts):
        assert len(part) <= 90 and part.isascii()
        assert not re.search(r'[<>:"/\\|?*]|[. ]$|^(con|aux|nul)(\.|$)', part, re.IGNORECASE)
