"""`foreach` and `[variables]` in rules, and a lock for each set of variables."""

import subprocess

import pytest
from projects import shell

from ipubuild import BuildError

RULE = """
[variables]
level = 2
name = "all"

[stage.object]
foreach = ["src/z.c", "src/*.c"]
run = ["sh", "-c", 'file=x; (echo {level} {{level}} {other} ${file}; cat "$0") >"$1"', "{file}", "{stem}.o"]
outputs = ["{stem}.o"]

[stage.link]
run = ["sh", "-c", 'cat "$@" >{name}', "-", "{object}"]
needs = ["object"]
outputs = ["{name}"]
"""


@pytest.fixture
def project(folder):
    folder.write({"rules/t.toml": RULE, "src/z.c": "z\n", "src/a=* é.b.c": "a\n", "src/.hidden.c": ""})
    return folder


def made(level, *texts):
    return "".join(f"{level} {{level}} {{other}} x\n{text}\n" for text in texts)


def test_each_file_has_a_stage_and_a_word_stands_for_their_outputs(project):
    assert project.build() == {"object/src/z.c", "object/src/a%3D%2A é.b.c", "link"}
    assert project.read("build/t/all") == made(2, "z", "a")
    project.write({"src/b.c": "b\n"})
    assert project.build() == {"object/src/b.c", "link"}
    project.write({"src/z.c": "y\n"})
    assert project.build() == {"object/src/z.c", "link"}
    assert project.read("build/t/all") == made(2, "y", "a", "b")


def test_a_variable_is_text_and_is_known_to_all_that_build_on_it(project):
    project.write({"rules/u.toml": shell("s", "cp all copy", targets=["t"], outputs=["copy"])})
    project.doit("build:u", "level={name}")
    assert project.read("build/u/copy") == made("{name}", "z", "a")
    assert "Did you mean 'level'?" in project.doit("build:u", "levle=1", status=3)
    project.doit("lock", "level=1")
    assert {path.name for path in project.root.glob("rules/*.lock")} == {"t@level=1.lock", "u@level=1.lock"}


def test_a_table_s_name_can_be_escaped_and_a_number_can_be_a_variable(project):
    rule = RULE + shell("s", "echo {{object}} >o", outputs=["o"], cores="{level}")
    project.write({"rules/t.toml": rule})
    project.build()
    assert project.read("build/t/o") == "{object}\n"


@pytest.mark.parametrize("inputs", [[], ["{file}"], ["{stem}.h"], ["{stem}.[h]"]])
def test_a_file_s_name_is_never_a_glob(folder, inputs):
    stems = ["*", "?", "a", "[a]", "[[]a]"]
    run = ["sh", "-c", 'found=$(ls); echo "$found" >"$0"', "{stem}.o"]
    folder.write({f"{stem}.{suffix}": "" for stem in stems for suffix in "ch"})
    rule = shell("s", "", run=run, foreach="*.c", inputs=inputs, outputs=["{stem}.o"])
    folder.write({"rules/t.toml": rule})
    folder.build()
    for stem in stems:
        header = [f"{stem}.h"] if "stem" in str(inputs) else []
        assert folder.read(f"build/t/{stem}.o").split() == [f"{stem}.c", *header]


def test_a_program_s_name_is_never_a_glob(folder):
    rule = shell("s", "", run=["./{file}"], foreach="*.sh", outputs=["{file}.o"])
    folder.write({"rules/t.toml": rule})
    for name in "*.sh", "a.sh":
        folder.write({name: '#!/bin/sh\necho *.sh >"$0.o"'})
        (folder.root / name).chmod(0o755)
    folder.build()
    assert folder.read("build/t/*.sh.o") == "*.sh\n"


@pytest.mark.parametrize(
    "stem, start", [("-a", "./"), ("@a", "./"), ("+a", "./"), ("-d/a", "./"), ("a-", "")]
)
def test_a_file_s_name_is_never_an_option(folder, stem, start):
    script = 'printf "%s\\n" "$@" {file} "{stem}" >{stem}.o'
    run = ["sh", "-c", script, "sh", "{file}", "{nothing}{stem}.o", "lib{stem}", "{flag}"]
    rule = '[variables]\nnothing = ""\nflag = "-g"\n'
    rule += shell("each", "", run=run, foreach="**/*.c", outputs=["{stem}.o"])
    run = ["sh", "-c", '(cat "$0"; echo "$0") >o', "{each}"]
    folder.write({"rules/t.toml": rule + shell("all", "", run=run, needs=["each"], outputs=["o"])})
    folder.write({f"{stem}.c": ""})
    folder.build()
    path = start + stem
    words = [f"{path}.c", f"{path}.o", f"lib{stem}", "-g", f"{path}.c", path, f"{path}.o"]
    assert folder.read("build/t/o").split() == words


def test_a_rule_with_neither_keeps_its_braces(folder):
    folder.write({"rules/t.toml": shell("s", "echo '{file} {{stem}} {s}' >o", outputs=["o"])})
    folder.build()
    assert folder.read("build/t/o") == "{file} {{stem}} {s}\n"


@pytest.mark.parametrize(
    "old, new, message",
    [
        ('"src/*.c"]', '"src/*.cc"]', r"stage.object.foreach: no file matches src/\*.cc"),
        ('"src/*.c"]', '"../*.c"]', "must be relative"),
        ('["src/z.c", "src/*.c"]', "[]", "no pattern"),
        ('["src/z.c", "src/*.c"]', "3", "a glob or a list"),
        ('"{object}"', '"x {object}"', "a word of its own"),
        ('["{stem}.o"]', '["x.o"]', "would write x.o for both src/z.c and src/a"),
        ('needs = ["object"]', "", "add 'object' to its needs"),
        ("level = 2", "level = [2]", "must be a string"),
        ("level = 2", "stage = 2", "Rename the variable stage"),
        ("level = 2", "object = 2", "a foreach stage has that name"),
        ("level = 2", "'a b' = 2", "cannot name a variable"),
        ("needs", "trace = 'yes'\nneeds", "trace must be true or false"),
        ("needs", "timeout = 5\nneeds", 'Write it like "10 minutes"'),
        ("needs", "timeout = '0 seconds'\nneeds", "above zero"),
        ("needs", "memory = 'lots'\nneeds", 'Write it like "6 GB"'),
        ("needs", "cores = 0\nneeds", "cores must be a whole number from 1"),
        ("needs", "retries = true\nneeds", "retries must be a whole number"),
    ],
)
def test_a_fault_in_a_rule_is_named(project, old, new, message):
    project.write({"rules/t.toml": RULE.replace(old, new, 1)})
    with pytest.raises(BuildError, match=message):
        project.build()


def test_a_file_that_a_task_adds_is_not_silently_left_out(project):
    task = "\ndef task_generate():\n    return {'actions': ['echo n >src/new.c']}\n"
    project.write({"dodo.py": project.read("dodo.py") + task})
    project.write({"rules/t.toml": RULE.replace("foreach", 'after = ["generate"]\nforeach')})
    assert "since the build began (src/new.c)" in project.doit("build:t", status=1)
    project.doit("build:t")
    assert project.read("build/t/all") == made(2, "z", "a", "n")


def test_each_set_of_variables_has_its_own_lock(project):
    sets = [[], ["level=0"], ["level=0", "name=x"], ["level=A"], ["level=a"], ["level=a/b"], ["level=a_b"]]
    for words in sets:
        project.doit("lock:t", *words)
    locks = {path.name.lower(): path.read_text() for path in project.root.glob("rules/*.lock")}
    assert len(set(locks.values())) == len(sets)
    assert {"t.lock", "t@level=0.lock", "t@level=0,name=x.lock"} < locks.keys()
    assert "those of rules/t.lock" in project.doit("check:t", "level=2")
    assert "run `doit lock:t level=7`" in project.doit("check:t", "level=7", status=1)
    assert "those of rules/t@level=0,name=x.lock" in project.doit("gate", "name=x", "level=0")


def test_a_revision_is_built_with_the_same_variables(project):
    for words in (
        ["init", "-q"],
        ["add", "."],
        ["-c", "user.name=a", "-c", "user.email=a@b", "commit", "-qm", "a"],
    ):
        subprocess.run(["git", *words], cwd=project.root, check=True)
    assert "byte-identical" in project.doit("compare:t", "base=HEAD", "level=0")


def test_a_variable_of_a_dodo_has_its_own_lock_too(folder):
    dodo = """
        from doit import get_var
        from ipubuild import *
        s = command("t/s", ["sh", "-c", f"echo {get_var('level', 'a')} >o"], outputs=["o"], tools=[])
        def task_ipubuild():
            return tasks(Target("t", s, variables=["level"]))
    """
    folder.write({"dodo.py": dodo})
    folder.doit("lock:t")
    folder.doit("check:t", "level=a")
    folder.doit("lock:t", "level=b")
    folder.doit("check:t")
    folder.doit("check:t", "level=b")
