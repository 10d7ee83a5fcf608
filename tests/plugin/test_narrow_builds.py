"""After an edit to an input file, only the stages that it can reach are keyed. See also histories.py."""

import json
import os
import shutil
import time

import pytest
from projects import DODO, Folder, shape, shell

COUNTS = """
import atexit, json, os
from ipubuild.core.engine import steps
keyed, job_of = set(), steps.job_of
steps.job_of = lambda stage, *rest: keyed.add(stage.name.partition("/")[2]) or job_of(stage, *rest)
atexit.register(lambda: print(json.dumps(sorted(keyed))))
"""
# `a` and `b` have a folder in common, and `both` reads them. `c` is on its own.
RULE = (
    "".join(
        shell(name, f"cat {name}.in shared/* >{name}", inputs=[f"{name}.in", "shared"], outputs=[name])
        for name in "ab"
    )
    + shell("both", "cat a b >both", needs=["a", "b"], outputs=["both"])
    + shell("c", "mkdir c; cd c; sh ../c.in", inputs=["c.in"], outputs=["c"])
)
FILES = {"a.in": "a", "b.in": "b", "c.in": "echo >one", "shared/h": "h"}
ALL = {"a", "b", "both", "c"}


def keyed(folder, *words, **options):
    time.sleep(0.06)  # No snapshot vouches for a file that has only just been written.
    return set(json.loads(folder.doit(*words or ["build:t"], **options).splitlines()[-1]))


def built(folder, rule=RULE, **more):
    folder.write({"dodo.py": COUNTS + DODO, "rules/t.toml": rule} | FILES | more)
    keyed(folder)
    return folder


def is_as_a_full_build_leaves_it(folder):
    keys, files = {name: row["key"] for name, row in folder.rows.items()}, shape(folder.root / "build/t")
    shutil.rmtree(folder.root / "build/.snapshots")
    keyed(folder)
    now = {name: row["key"] for name, row in folder.rows.items()}
    return not folder.ran() and now == keys and shape(folder.root / "build/t") == files


def test_each_edit_in_turn_keys_only_what_it_reaches(folder):
    built(folder)
    for edit, reached, ran in [
        ({"a.in": "A"}, {"a", "both"}, {"a", "both"}),
        ({"c.in": "echo >two"}, {"c"}, {"c"}),
        ({"shared/new": "n"}, {"a", "b", "both"}, {"a", "b", "both"}),
        ({"b.in": "b"}, {"b", "both"}, set()),
        ({"shared/h": "H", "c.in": "echo >one"}, ALL, {"a", "b", "both"}),
        ({"a.in": "a"}, {"a", "both"}, {"a", "both"}),
        ({}, set(), set()),
    ]:
        folder.write(edit)
        assert keyed(folder) == reached and folder.ran() == ran and folder.rows.keys() == ALL
    assert shape(folder.root / "build/t") == {"both": (b"aHnbHn", False), "c": None, "c/one": (b"\n", False)}
    assert is_as_a_full_build_leaves_it(folder)


def test_a_function_s_files_are_its_own_too(folder):
    stages = '{name: Stage(f"t/{name}", "work:read", {"given": given}) for name, given in GIVEN.items()}'
    dodo = DODO.replace("tasks()", f'tasks(Target("t", {stages}))')
    given = 'from ipubuild import *\nGIVEN = {"a": File("a.in"), "b": Files("shared")}'
    work = """
    from pathlib import Path
    def read(given: Path) -> str:
        return (given / "h" if given.is_dir() else given).read_text()
    """
    folder.write({"dodo.py": COUNTS + given + dodo, "work.py": work} | FILES)
    keyed(folder)
    for file, name, text in ("a.in", "a", "1"), ("shared/h", "b", "2"), ("a.in", "a", "3"):
        folder.write({file: text})
        assert keyed(folder) == {name} and folder.read(f"build/t/{name}") == text


def test_a_file_that_is_also_another_stage_s_tool_concerns_the_whole_build(folder):
    tool = folder.root / "a.in"
    built(folder, RULE + shell("d", f"cat {tool} >d", tools=[str(tool)], outputs=["d"]))
    folder.write({"a.in": "A"})
    assert keyed(folder) == {*ALL, "d"} and folder.read("build/t/d") == "A"


def test_an_edit_reaches_a_stage_that_reads_a_delivery(folder):
    folder.write({"rules/u.toml": shell("d", "cat build/t/both >d", inputs=["build/t/both"], outputs=["d"])})
    keyed(built(folder), "build:u")
    keyed(folder, "build:u")
    folder.write({"a.in": "A"})
    keyed(folder, "build:u")
    assert folder.read("build/u/d") == "Ahbh"


def test_an_output_that_comes_to_clash_with_a_standing_stage_s_is_refused(folder):
    built(folder, RULE + shell("d", "mkdir -p c; echo >c/one", outputs=["c/one"]))
    folder.write({"c.in": "echo other >one"})
    time.sleep(0.06)
    assert "Two different files are named c/one" in folder.doit("build:t", status=1)


def test_a_standing_stage_s_file_that_goes_during_the_build_is_delivered_again(folder):
    built(folder).write({"c.in": f"rm {folder.root}/build/t/both; echo >two"})
    keyed(folder)
    assert folder.read("build/t/both") == "ahbh" and folder.rows.keys() == ALL


def test_a_standing_result_that_goes_and_comes_back_otherwise_reaches_all_its_readers(folder, tmp_path):
    rule = RULE + shell("luck", f"cat {tmp_path}/luck >luck", outputs=["luck"], trace=False)
    rule += shell("first", "cp luck first", needs=["luck"], outputs=["first"])
    rule += shell("second", "cp luck second", needs=["luck", "c"], outputs=["second"])
    (tmp_path / "luck").write_text("bad")
    key = built(folder, rule).rows["luck"]["key"]
    (tmp_path / "luck").write_text("good")
    folder.write({"c.in": f"rm {folder.store}/records/program/{key}; echo >two"})
    keyed(folder)
    assert folder.read("build/t/first") == folder.read("build/t/second") == "good"


def test_a_revocation_that_a_narrow_build_hears_of_reaches_a_standing_stage(tmp_path):
    rule = RULE + shell("luck", f"cat {tmp_path}/luck >luck", outputs=["luck"], trace=False)
    policy = {"cache/policy.toml": f'remote.url = "{tmp_path}/remote"'}
    (tmp_path / "luck").write_text("bad")
    ours, theirs = (built(Folder(tmp_path / name), rule, **policy) for name in ("ours", "theirs"))
    keyed(ours)
    (tmp_path / "luck").write_text("good")
    theirs.doit("cache:revoke", "entry=t/luck")
    ours.write({"c.in": "echo >two"})
    keyed(ours)
    assert ours.read("build/t/luck") == "good"


def test_narrow_builds_do_not_lengthen_a_snapshot_s_life(folder):
    (file,) = built(folder).root.glob("build/.snapshots/[!.]*")
    os.utime(file, (earlier := int(time.time()) - 3600, earlier))
    folder.write({"c.in": "echo >two"})
    assert keyed(folder) == {"c"} and keyed(folder) == set() and file.stat().st_mtime == earlier


def test_verdicts_are_repeated_and_an_edit_can_fail_one(folder):
    built(folder, RULE + shell("judge", "grep -q ah both", needs=["both"], pool="verdict"))
    folder.write({"c.in": "echo >two"})
    time.sleep(0.06)
    said = folder.doit("build:t")
    assert "t/judge: passed" in said and said.endswith('["c", "judge"]\n')
    folder.write({"a.in": "A"})
    assert keyed(folder, status=1) == {"a", "both", "judge"} and folder.rows["judge"]["passed"] is False


def test_failures_and_other_commands_leave_the_next_build_narrow(folder):
    built(folder, **{"rules/u.toml": RULE})
    folder.write({"c.in": "false"})
    assert keyed(folder, status=1) == {"c"}
    folder.write({"c.in": "echo >two"})
    keyed(folder, "build:u")
    keyed(folder, "explain:t")
    assert keyed(folder) == {"c"}
    folder.doit("forget", "t/a")
    assert keyed(folder) == {"a", "both"} and folder.ran() == {"a"}
    assert keyed(folder) == set()


@pytest.mark.parametrize("pattern", ["*.in", ["a.in", "b.in"]])
def test_only_the_matches_of_a_foreach_concern_the_whole_build(folder, pattern):
    built(folder, shell("each", "cp {file} {stem}", foreach=pattern, outputs=["{stem}"]))
    folder.write({"a.in": "A", ".a.in.swp": "", "a.in~": ""})
    assert keyed(folder) == {"each/a.in"}
    folder.write({"d.in": "d"})
    keyed(folder)
    assert (folder.root / "build/t/d").exists() == (pattern == "*.in")


def test_a_superseded_result_is_no_longer_renewed(folder):
    old = folder.store / "records/program" / built(folder).rows["c"]["key"]
    folder.write({"c.in": "echo >two"})
    keyed(folder)
    os.utime(old, (1, 1))
    assert keyed(folder) == set() and old.stat().st_mtime == 1


@pytest.mark.parametrize("link, leads_to", [("both", "../build/t/both"), ("t", "../build/t")])
def test_a_delivery_that_was_read_too_soon_through_a_link_is_an_error(folder, link, leads_to):
    rule = shell("d", "cat $(find links -name both) >d", inputs=["links"], outputs=["d"])
    (built(folder, **{"rules/early.toml": rule}).root / "links").mkdir()
    (folder.root / "links" / link).symlink_to(leads_to)
    for _ in range(2):
        keyed(folder, "-n", "1", "build:early", "build:t")
    folder.write({"a.in": "A"})
    assert 'after = ["build:t"]' in folder.doit("-n", "1", "build:early", "build:t", status=1)
    folder.write({"a.in": "a", "rules/early.toml": rule + 'after = ["build:t"]'})
    keyed(folder, "-n", "1", "build:early", "build:t")
    assert folder.read("build/early/d") == "ahbh"
