"""Which lines of a log are errors and warnings, and that they outlast its cuts."""

import pytest

from ipubuild.core.masking import Mask
from ipubuild.core.run import logs

LINES = {
    "warning": """
        a.c:1:20: warning: unused variable 'error' [-Wunused-variable]
        \x1b[1m\x1b[33mwarning\x1b[0m\x1b[1m: unused import: `fmt`
        warning: the build failed: it will be tried again
        a.cu(3): warning #177-D: variable "x" was declared but never referenced
        a.c(3): warning C4996: 'strcpy'
        %Warning-WIDTH: top.v:3: Operator ASSIGN expects 8 bits
        net.py:3: DeprecationWarning: use another
        WARNING:root:slow
        12:00:01 WARN the clock is behind
        [warn] there was one
        CMake Deprecation Warning at CMakeLists.txt:1 (cmake_minimum_required):
        Note: A.java uses or overrides a deprecated API.
        == 5 passed, 10 warnings in 0.1s ==
    """,
    "error": """
        a.c:1:10: fatal error: b.h: No such file or directory
        a.c:1:20: error: unused variable 'x' [-Werror=unused-variable]
        error[E0308]: mismatched types
        json.decoder.JSONDecodeError: Expecting value
        FAILED tests/test_a.py::test_b
        test sums ... FAILED
        a.c:(.text+0x5): undefined reference to `f'
        thread 'main' panicked at src/main.rs:2:5:
        a.out: a.c:3: main: Assertion `n' failed.
        not ok 3 - sums
    """,
    "": """
        0 warnings, 0 errors
        Finished with no warnings: good
        Warnings: 0
        warning: 0, error: 0, FAILED: 0
            0 Warning(s)
        cc -Wno-warning -Wno-deprecated -Werror --no-warn -DWARN -DLEVEL=WARNING -c warning.c
        src/warning.c: compiled
        test warning::tests::error_path ... ok
        test_on_error: passed
        Compiling thiserror v1.0.0
    """,
}


@pytest.mark.parametrize("kind", LINES)
def test_the_kind_of_a_line(kind):
    lines = [line.strip() for line in LINES[kind].strip().splitlines()]
    found = {line: each for each, _, line in logs.diagnostics("\n".join(lines))}
    assert found == (dict.fromkeys(lines, kind) if kind else {})


def test_warnings_do_not_crowd_out_an_error():
    shown = logs.shown(b"warning: idle\n" * 5000 + b"error: broken\n" + b"warning: idle\n" * 5000)
    assert "error: broken" in shown and len(shown) < 2 * logs.SHOWN


def test_an_error_is_kept_whole_and_masked_wherever_the_cuts_fall(tmp_path, monkeypatch):
    monkeypatch.setattr(logs, "KEPT", 2000)
    monkeypatch.setattr(logs, "SHOWN", 300)
    mask = Mask({"V": "QWZXJY"})
    for before in range(1000):
        (tmp_path / "log").write_text(
            "fine\n" * before + "error: QWZXJY is wrong\n" + "fine\n" * (1000 - before)
        )
        kept = logs.kept(tmp_path / "log", mask, mask.longest)
        assert "error: ${V} is wrong" in logs.shown(kept) and set(kept).isdisjoint(b"QWZXJY")
