"""A scratch folder keeps a tool incremental, and each result equals that of an empty folder."""

import os
import shutil
import tempfile
from pathlib import Path

import pytest
from projects import Folder, needs, shell

from ipubuild import BuildError

pytestmark = needs("make")
MAKEFILE = """\
o: $(patsubst %.c,out/%.o,$(wildcard *.c))
\tcat $^ >o
out/%.o: %.c
\t@echo compiled $<
\t(echo $(MODE); cat $< $(HEADERS)) >$@
\t! grep -q bad $<
"""
COUNTING = "cat a.c; echo >>out/runs; wc -l <out/runs >o"


def rule(script="make -s", name="s", scratch='"out"', more="", **settings):
    settings = {"inputs": ["Makefile", "*.c"], "outputs": ["o"]} | settings
    return shell(name, script, **settings) + f"scratch = {scratch}\n{more}\n"


@pytest.fixture
def made(folder):
    folder.write({"rules/t.toml": rule(), "Makefile": MAKEFILE, "a.c": "a", "b.c": "b"})
    return folder


def compiled(folder, files=(), task="build:t", **options):
    folder.write(dict(files))
    folder.said = folder.doit(task, **options)
    return sorted(line.split()[1] for line in folder.said.splitlines() if line.startswith("compiled "))


def output(folder):
    return folder.read("build/t/o").split()


def runs(folder, files=(), **options):
    compiled(folder, files, **options)
    return int(folder.read("build/t/o"))


@pytest.mark.parametrize("trace", [True, False])
def test_only_what_changed_is_made_again_whatever_its_time(made, trace):
    assert compiled(made, {"rules/t.toml": rule(trace=trace)}) == ["a.c", "b.c"]
    assert compiled(made, {"a.c": "A"}) == ["a.c"]
    made.write({"b.c": "B"})
    os.utime(made.root / "b.c", (1, 1))
    assert compiled(made) == ["b.c"] and output(made) == ["A", "B"]
    assert compiled(made, {"c.c": "c"}) == ["c.c"]


def test_going_back_is_a_hit_and_an_edit_from_there_is_right(made):
    compiled(made)
    compiled(made, {"a.c": "A"})
    compiled(made, {"a.c": "a"})
    assert not made.ran() and output(made) == ["a", "b"]
    assert compiled(made, {"b.c": "B"}) == ["a.c", "b.c"] and output(made) == ["a", "B"]


def test_a_changed_input_is_newer_than_state_from_the_future(made):
    compiled(made, {"rules/t.toml": rule("make -s; touch -d tomorrow out/*")})
    assert compiled(made, {"a.c": "A"}) == ["a.c"] and "empty" not in made.said


@pytest.mark.parametrize(
    "change", ["command", "variable", "Makefile", "included", "script", "outside", "tool"]
)
def test_new_instructions_empty_the_folder(made, tmp_path, change):
    def state(text):
        texts = dict.fromkeys(
            ["command", "variable", "Makefile", "included", "script", "outside", "tool"], ""
        )
        texts[change] = text
        (tmp_path / "h").write_text(texts["outside"])
        (tmp_path / "tool").write_text(texts["tool"])
        flags = f"HEADERS = {tmp_path}/h {tmp_path}/tool\nMODE += {texts['Makefile']}\n"
        flags += "-include $(wildcard *.mk)\n"
        made.write({"Makefile": MAKEFILE + flags, "go.sh": f'MODE="{texts["script"]}$1$V" make -s'})
        made.write({"own.mk": "MODE += new"} if texts["included"] == "new" else {})
        settings = {"inputs": ["Makefile", "go.sh", "*.c"], "optional": ["*.mk"], "env": ["V"]}
        text = rule(f"sh go.sh {texts['command']}", tools=[str(tmp_path / "tool")], **settings)
        return compiled(made, {"rules/t.toml": text}, V=texts["variable"])

    state("old")
    assert state("new") == ["a.c", "b.c"] and "starts on an empty scratch folder" in made.said
    assert made.read("build/t/o").count("new") == 2 and "old" not in made.read("build/t/o")


@pytest.mark.parametrize("script", ["./cc", "sh -e cc", "true; . ./cc"])
def test_a_needed_program_counts_as_instructions(folder, script):
    compiler = shell("cc", "cp source cc; chmod +x cc", inputs=["source"], outputs=["cc"])
    folder.write({"rules/t.toml": compiler + rule(script, inputs=[], needs=["cc"])})
    for text in "old", "new":
        compiled(folder, {"source": f"#!/bin/sh\n[ -f out/k ] || echo {text} >out/k; cp out/k o"})
        assert output(folder) == [text]


def test_what_an_earlier_run_read_stays_in_the_key(made, tmp_path):
    (header := tmp_path / "h").write_text("old")
    compiled(
        made,
        {"Makefile": MAKEFILE + f"out/b.o: HEADERS = {header} own.h", "own.h": ""}
        | {"rules/t.toml": rule(inputs=["Makefile", "*.c", "own.h", "*.txt"]), "unread.txt": "1"},
    )
    assert compiled(made, {"a.c": "A"}) == ["a.c"]
    compiled(made, {"unread.txt": "2"})
    assert not made.ran()
    header.write_text("new")
    assert compiled(made) == ["a.c", "b.c"] and output(made) == ["A", "bnew"]
    assert compiled(made, {"a.c": "a"}) == ["a.c"]
    compiled(made, {"own.h": "!"})
    assert output(made) == ["a", "bnew!"] and "may have missed a change to own.h" in made.said


def test_a_removed_input_leaves_nothing_behind(made):
    compiled(made, {"Makefile": MAKEFILE.replace("$^", "out/*")})
    (made.root / "a.c").unlink()
    compiled(made)
    assert output(made) == ["b"]


def test_an_old_output_is_not_delivered(folder):
    text = rule('cat a.c >"out/$(cat b.c)"', inputs=["*.c"], outputs=["out/p"])
    compiled(folder, {"rules/t.toml": text, "a.c": "old", "b.c": "p"})
    compiled(folder, {"b.c": "q"}, status=1)
    assert "did not write its output out/p" in folder.said


@pytest.mark.parametrize("outputs", [["o"], ["o/a.c", "o/b.c"]])
def test_outputs_that_a_stamp_hides_are_made_from_empty(made, outputs):
    makefile = "all: out/a out/b\nout/%: %.c\n\tmkdir -p o; cp $< o; touch $@"
    compiled(made, {"Makefile": makefile, "rules/t.toml": rule(outputs=outputs)})
    compiled(made, {"a.c": "A"})
    assert [made.read(f"build/t/o/{name}.c") for name in "ab"] == ["A", "b"]


def test_an_error_keeps_the_finished_work_and_not_the_broken(made):
    compiled(made, {"c.c": "c"})
    assert compiled(made, {"a.c": "A", "b.c": "bad", "c.c": "C"}, status=1) == ["a.c", "b.c"]
    assert compiled(made, status=1) == ["b.c"]
    assert compiled(made, {"b.c": "B"}) == ["b.c", "c.c"] and output(made) == ["A", "B", "C"]


@pytest.mark.parametrize("trace", [True, False])
@pytest.mark.parametrize("task", ["lock:t", "check:t", "repro:t", "gate", "compare base=first"])
def test_a_result_on_old_state_stays_here_and_checks_make_it_again(made, tmp_path, task, trace):
    remote = {"IPUBUILD_REMOTE": str(tmp_path / "remote")}
    compiled(made, {"rules/t.toml": rule(COUNTING, trace=trace)}, "lock:t", **remote)
    made.write({"first/o": "1\n"})
    assert runs(made, {"a.c": "A"}, **remote) == 2
    assert runs(made, **remote) == 2 and not made.ran()
    mate = Folder(
        tmp_path / "mate", {name: made.read(name) for name in ("rules/t.toml", "Makefile", "a.c", "b.c")}
    )
    assert runs(mate, **remote) == 1 and mate.ran()
    made.doit(*task.split())
    assert made.ran() == {"s"}
    assert runs(made) == 1 and not made.ran()


def test_a_kept_folder_outlives_the_command_and_is_shared(made, tmp_path):
    remote, kept = {"IPUBUILD_REMOTE": str(tmp_path / "remote")}, '{ folder = "out", keep = true }'
    assert runs(made, {"rules/t.toml": rule(COUNTING, scratch=kept)}, **remote) == 1
    assert runs(made, {"rules/t.toml": rule(f"{COUNTING}; true", scratch=kept)}, **remote) == 2
    made.doit("lock:t")
    assert not made.ran()
    shutil.rmtree(made.store)
    assert runs(made, **remote) == 2 and not made.ran()
    made.doit("-a", "build:t")
    assert output(made) == ["1"]


def sharing():
    named = '{ folder = "out", name = "both" }'
    inputs = ["Makefile", "*.c", "data"]
    building = rule("make -s; cp o out/p", scratch=named, inputs=inputs, outputs=["out/p"])
    judged = {"needs": ["s"], "pool": "verdict", "outputs": [], "inputs": inputs}
    return building + rule("make -s; cat data out/p out/a.o", "test", named, **judged)


def test_a_build_and_its_test_share_a_folder_and_their_results(made, tmp_path):
    remote = {"IPUBUILD_REMOTE": str(tmp_path / "remote")}
    assert compiled(made, {"rules/t.toml": sharing(), "data": ""}, **remote) == ["a.c", "b.c"]
    assert made.ran() == {"s", "test"} and "Not shared" not in made.said
    assert compiled(made, {"a.c": "A"}) == ["a.c"]
    assert compiled(made, {"data": "1"}) == [] and "test" in made.ran()
    assert compiled(made, {"b.c": "B"}) == ["b.c"]
    shutil.rmtree(made.store)
    compiled(made, {"a.c": "a", "b.c": "b", "data": ""}, **remote)
    assert not made.ran()


def test_a_flag_that_another_stage_dropped_does_not_live_on(made):
    named = '{ folder = "out", name = "both" }'
    for flag in "MODE=fast", "":
        first = rule(f"make -s {flag}; echo >done", "first", named, outputs=["done"])
        compiled(made, {"rules/t.toml": first + rule(scratch=named, needs=["first"])})
        assert ("fast" in output(made)) == bool(flag)


def test_a_result_on_another_stages_inputs_is_not_shared(made, tmp_path):
    named = '{ folder = "out", name = "both" }'
    second = rule("cat out/* >p", "second", named, inputs=[], outputs=["p"], after=["t/s"])
    compiled(made, {"rules/t.toml": rule(scratch=named) + second}, IPUBUILD_REMOTE=str(tmp_path / "remote"))
    assert "Not shared with the team: t/second" in made.said


def following(folder, **settings):
    """As ctest does, the test passes if it finds nothing, and judges more than the build's outputs."""
    named = '{ folder = "out", name = "both" }'
    building = rule("make -s; cp out/a.o out/p", scratch=named, outputs=["out/p"], **settings)
    judged = {"needs": ["s"], "pool": "verdict", "outputs": [], "inputs": ["data"]} | settings
    script = "cat data out/p; ! grep -s wrong out/b.o"
    folder.write({"rules/t.toml": building + rule(script, "test", named, **judged), "data": ""})


@pytest.mark.parametrize("trace", [True, False])
def test_a_stage_always_finds_the_work_of_one_that_it_needs(made, tmp_path, trace):
    remote = {"IPUBUILD_REMOTE": str(tmp_path / "remote")}
    following(made, trace=trace)
    assert compiled(made, **remote) == ["a.c", "b.c"] and "Not shared" not in made.said
    assert compiled(made, {"b.c": "wrong"}, status=1) == ["b.c"] and "t/test: FAILED" in made.said
    compiled(made, {"b.c": "b", "data": "1"})
    assert "t/test needs its work" in made.said and made.ran() == {"test"}
    compiled(made, {"b.c": "wrong", "data": "2"}, status=1)
    shutil.rmtree(made.store / "scratch")
    compiled(made, {"data": "3"}, status=1)
    assert "t/test: FAILED" in made.said
    compiled(made, {"b.c": "b"}, "lock:t")
    assert "t/test: passed" in made.doit("gate")
    shutil.rmtree(made.store)
    compiled(made, {"data": ""}, **remote)
    assert not made.ran()


def test_it_finds_that_work_without_a_tracer_too(made):
    following(made)
    made.write({"b.c": "wrong"})
    build = made.restricted("seccomp", "build:t", wait=False)
    assert "t/test: FAILED" in build.communicate(timeout=120)[0]


def test_a_test_may_run_the_program_that_was_built_in_the_folder(made):
    named = '{ folder = "out", name = "both" }'
    building = rule(
        "make -s; (echo '#!/bin/sh'; cat o) >out/p; chmod +x out/p", scratch=named, outputs=["out/p"]
    )
    text = building + rule("out/p", "test", named, needs=["s"], pool="verdict", outputs=[])
    compiled(made, {"rules/t.toml": text, "a.c": "true", "b.c": "true"})
    assert compiled(made, {"b.c": ":"}) == ["b.c"] and "empty" not in made.said


def test_state_that_names_a_removed_input_does_not_fail_the_build(made):
    makefile = (
        "o: out/a\n\tcp $< o\nout/a: a.c\n\tcat `cat a.c` >$@; echo $@: `cat a.c` >out/d\n-include out/d"
    )
    compiled(made, {"Makefile": makefile, "a.c": "b.c"})
    (made.root / "b.c").rename(made.root / "c.c")
    compiled(made, {"a.c": "c.c"})
    assert output(made) == ["b"]


@needs("cargo")
def test_cargo_stays_incremental_when_sources_go(folder):
    package = '[package]\nname = "{}"\nedition = "2021"\n'
    settings = {"run": ["cargo", "build", "--offline"], "inputs": ["Cargo.toml", "src", "leaf"]}
    files = {
        "rules/t.toml": rule(scratch='"target"', outputs=["target/debug/top"], **settings),
        "Cargo.toml": package.format("top") + '[dependencies]\nleaf = { path = "leaf" }',
        "leaf/Cargo.toml": package.format("leaf"),
        **dict.fromkeys(["leaf/src/lib.rs", "src/old/mod.rs"], ""),
        "src/main.rs": "mod old; fn main() {}",
    }
    compiled(folder, files)
    shutil.rmtree(folder.root / "src/old")
    compiled(folder, {"src/main.rs": "fn main() {}"})
    assert "Compiling top" in folder.said and "Compiling leaf" not in folder.said


def test_it_is_a_real_folder_that_may_be_nested_or_made_anew(made):
    script = "cd x/y; cat ../../a.c *.old >../../o; cd ..; rm -r y; mkdir y; cp ../a.c y/a.old"
    assert compiled(made, {"rules/t.toml": rule(script, scratch='"x/y"')}) == []
    compiled(made, {"a.c": "A"})
    assert output(made) == ["Aa"]


def test_a_folder_too_large_for_its_pool_is_reported(made):
    text = rule("cat a.c >o; head -c 300000 /dev/zero >out/big")
    compiled(made, {"rules/t.toml": text, "cache/policy.toml": "pool.scratch.size = '0.1 MB'"})
    assert "kB, and their pool only 100.0 kB" in made.said
    compiled(made, {"a.c": "A"})
    assert "the last one was evicted" in made.said


def test_a_folder_is_not_copied_to_another_file_system(made, tmp_path):
    if not os.access("/dev/shm", os.W_OK) or Path("/dev/shm").stat().st_dev == tmp_path.stat().st_dev:
        pytest.skip("there is no second file system")
    with tempfile.TemporaryDirectory(dir="/dev/shm") as work:
        text = rule("cat a.c; date +%N >>out/x; stat -c %i out/x >o")
        made.write({"cache/policy.toml": f"work = '{work}'", "rules/t.toml": text})
        assert runs(made) == runs(made, {"a.c": "A"}) and len(list(Path(work).iterdir())) == 1
        shutil.rmtree(made.store)
        runs(made)
        assert len(list(Path(work).iterdir())) == 1
        made.write({"cache/policy.toml": f"work = '{work}'\npool.scratch.size = '1 B'"})
        made.doit("cache:gc")
        assert not list(Path(work).iterdir())


@pytest.mark.parametrize(
    "scratch, words",
    [
        ('"."', "a folder inside"),
        ("{ name = 'x' }", "a folder inside"),
        ("{ folder = 'x', kept = true }", "Did you mean 'keep'"),
        ("{ folder = 'x', keep = 'yes' }", "true or false"),
        ("{ folder = 'x', name = 1 }", "must be a string"),
        ('"a.c/x"', "overlaps the scratch folder"),
    ],
)
def test_a_bad_setting_gets_its_cause(made, scratch, words):
    made.write({"rules/t.toml": rule(scratch=scratch)})
    with pytest.raises(BuildError, match=words):
        made.build()


@pytest.mark.parametrize("damage", ["cut", "altered", "removed"])
def test_state_that_changed_between_runs_is_not_used(made, damage):
    compiled(made, {"Makefile": MAKEFILE.replace("$^", "out/*") + "\ttouch out/extra\n"})
    (file,) = made.store.glob("scratch/*/files/b.o")
    file.with_name("extra").unlink() if damage == "removed" else file.write_text(
        {"cut": "", "altered": "\nx"}[damage]
    )
    assert compiled(made, {"a.c": "A"}) == ["a.c", "b.c"] and output(made) == ["A", "b"]
