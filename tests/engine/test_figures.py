"""What a stage measures, and what it cost."""

import sys

import pytest
from projects import Folder, shell

from ipubuild import BuildError, Stage, Target


def printing(folder, text, figures='["cycles"]', ending="", **settings):
    (folder.root / "text").write_bytes(text.encode())
    rule = shell("s", f"cat text; touch out{ending}", inputs=["text"], outputs=["out"], **settings)
    folder.write({"rules/t.toml": f"{rule}figures = {figures}\n"})
    folder.build()
    return folder.rows["s"].get("figures")


@pytest.mark.parametrize(
    "text, value",
    [
        ("cycles=1\ncycles=2 cycles: 3\nno cycles: here", 3),
        ("cycles=7 idle_cycles=1 --cycles=2 dma.cycles=3 cycles2=4 recycles=5 ops/cycles: 6", 7),
        ("cycles=100 M=64 K=32", 100),
        ("cycles=1234 567 tiles", 1234),
        ("cycles = 1,234,567, cosine=1", 1234567),
        ('{"cycles": 9007199254740993}', 9007199254740993),
        ("\x1b[1mcycles\x1b[0m=\x1b[32m1_000\x1b[0m\r\n", 1000),
        ("cycles=1\rcycles=-2.5e-3ms", -0.0025),
        ("It took cycles:\t.5.", 0.5),
    ],
)
def test_the_last_number_of_that_name_counts(folder, text, value):
    found = printing(folder, text)["cycles"]
    assert (found, type(found)) == (value, type(value))


def test_a_figure_is_found_in_the_part_of_a_log_that_is_not_kept(folder):
    padding = ("x" * 99 + "\n") * 8000
    assert printing(folder, f"cycles=1\n{padding}cycles=2\n{padding}") == {"cycles": 2}


NEAR_MISSES = "1 000 000", "1\u202f000", "1m23.4s", "1:23.45", "1.0D+03", "1.2 M", "tensor(9.)", "N/A"


@pytest.mark.parametrize(
    "text", ["nan", "-inf", "0x1F", "0,998", "1.2M", "1.2.3", "1e999", "1'000", *NEAR_MISSES]
)
def test_what_is_no_plain_number_is_not_read_in_part(folder, text):
    with pytest.raises(BuildError, match="for its figure cycles, and that is no plain number"):
        printing(folder, f"cycles=1\ncycles={text}")


def test_a_figure_that_was_not_printed_is_an_error_and_nothing_is_kept(folder):
    for _ in range(2):
        with pytest.raises(BuildError, match="did not print its figure cosine, as cosine=NUMBER"):
            printing(folder, "cycles=1", '["cycles", "cosine"]', pool="verdict")


def test_a_failed_verdict_keeps_those_that_it_printed(folder):
    rule = shell("s", "echo cycles=5; exit 1", pool="verdict", figures=["cycles", "cosine"])
    folder.write({"rules/t.toml": rule})
    folder.doit("validate:t", status=1)
    assert (folder.rows["s"]["passed"], folder.rows["s"]["figures"]) == (False, {"cycles": 5})


def test_a_table_gives_patterns_and_they_are_in_the_key(folder):
    text = "ran 1,200 cycles in 3.5 ms\n"
    assert printing(folder, text, r"{ cycles = '^ran (\S+) cycles' }") == {"cycles": 1200}
    assert printing(folder, text, r"{ cycles = '([\d.]+) ms$' }") == {"cycles": 3.5}
    with pytest.raises(BuildError, match="no line matches"):
        printing(folder, text, "{ cycles = 'took (.*)' }")


@pytest.mark.parametrize(
    "figures, complaint",
    [
        ('"cycles"', "figures must be a list"),
        ('["a,b"]', "cannot name a figure"),
        ("[1]", "cannot name a figure"),
        ("{ a = '(' }", "no regular expression"),
        ("{ a = 'b' }", "must have one group"),
        ("{ a = { better = 'lower' } }", r"own \[figures\] table"),
    ],
)
def test_a_wrong_declaration_is_named(folder, figures, complaint):
    with pytest.raises(BuildError, match=complaint):
        printing(folder, "", figures)


WORK = """
    import numpy as np
    import ipubuild

    def measure(value: str) -> bytes:
        ipubuild.figure("cycles", 1)
        ipubuild.figure("cycles", eval(value))
        print("watts=2.5 cycles=0")
        return b""
"""


def test_a_function_gives_figures_or_prints_them(folder):
    def figures(value, **settings):
        folder.build(Target("t", {"out": Stage("t/s", "work:measure", {"value": value}, **settings)}))
        return folder.rows["s"]["figures"]

    folder.write({"work.py": WORK})
    assert figures("np.int64(7)") == {"cycles": 7}
    assert figures("np.array(0.5)", figures=["cycles", "watts"]) == {"cycles": 0.5, "watts": 2.5}
    with pytest.raises(BuildError, match="did not print its figure volts"):
        figures("1", figures=["volts"])
    for wrong in "float('nan')", "'1'", "True", "10**400", "np.ones(2)":
        with pytest.raises(BuildError, match="cycles must be a finite number"):
            figures(wrong)


def test_a_teammate_gets_the_figures_and_the_cost(folder, tmp_path_factory):
    team = {"IPUBUILD_REMOTE": str(tmp_path_factory.mktemp("remote"))}
    files = {"rules/t.toml": shell("s", "echo cycles=1200; touch out", outputs=["out"], figures=["cycles"])}
    folder.write(files)
    folder.doit("build:t", **team)
    (other := Folder(tmp_path_factory.mktemp("other"), files)).doit("build:t", **team)
    assert (other.rows["s"]["outcome"], other.rows["s"]["figures"]) == ("remote", {"cycles": 1200})
    shown = other.doit("cache:show", "entry=t/s", **team)
    assert "figures  cycles=1,200\n" in shown and " s of CPU, and " in shown


HUNGRY = """
import os, sys, time
held = bytearray(b"x") * 150_000_000
while time.process_time() < 0.3:
    pass
open(sys.argv[1], "w")
while not os.path.exists(sys.argv[2]):
    time.sleep(0.01)
time.sleep(1)
"""


def test_the_cost_has_the_children_that_ran_side_by_side(folder):
    python = f"{sys.executable} hungry.py"
    rule = shell("s", f"{python} a b & {python} b a; wait", inputs=["hungry.py"], outputs=["a"])
    folder.write({"rules/t.toml": rule, "hungry.py": HUNGRY})
    folder.doit("lock:t")
    assert 300e6 < folder.rows["s"]["peak_rss"] < 400e6
    assert folder.rows["s"]["cpu_seconds"] >= 0.6
    assert "figures" not in folder.read("rules/t.lock")


def test_a_tool_that_prints_it_only_when_it_works_starts_afresh(folder):
    script = "test -e obj/a || echo size=7; cp in obj/a; cp in out"
    folder.write(
        {"rules/t.toml": shell("s", script, inputs=["in"], outputs=["out"], scratch="obj", figures=["size"])}
    )
    for text in "ab":
        folder.write({"in": text})
        assert folder.build() == {"s"} and folder.rows["s"]["figures"] == {"size": 7}
