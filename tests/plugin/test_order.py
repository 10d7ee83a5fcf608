"""A stage waits for the tasks that write its inputs, and sees what they wrote."""

import json
import shutil

import pytest
from projects import DODO, shell

HEAD = "import ipubuild\nfrom ipubuild import *\nDOIT_CONFIG = doit_config() | {'num_process': 4}\n"


def generator(target, name="gen", **more):
    """An ordinary task that is slow to copy `seed` to its target."""
    task = {"actions": [f"sleep 0.3; mkdir -p $(dirname {target}); cp seed {target}"], "file_dep": ["seed"]}
    return f"def task_{name}():\n    return {task | {'targets': [target]} | more}\n"


def declaring(code, *targets):
    return f"{HEAD}{code}\ndef task_ipubuild():\n    return tasks({', '.join(targets)})\n"


@pytest.mark.parametrize(
    "written, named",
    [
        ("src/in", "src/in"),
        ("./src/in", "src"),
        ("src/in", "src/*"),
        ("src/in", "**/i?"),
        ("linked/in", "src/in"),
    ],
)
def test_an_input_waits_for_the_task_whose_target_it_is(folder, written, named):
    rule = shell("s", "cp src/in o", inputs=[named], outputs=["o"])
    folder.write({"dodo.py": DODO + generator(written), "rules/t.toml": rule, "src/in": "old", "seed": "new"})
    (folder.root / "linked").symlink_to("src")
    folder.doit("build:t")
    assert folder.read("build/t/o") == "new"


@pytest.mark.parametrize("written", ["other.h", "src/in.txt", "build/gen/a.c"])
def test_other_tasks_are_not_run(folder, written):
    rule = shell("s", "touch o", inputs=["**/*.c"], outputs=["o"])
    folder.write({"dodo.py": DODO + generator(written), "rules/t.toml": rule, "a.c": ""})
    folder.doit("build:t")


@pytest.mark.parametrize("named", ["build/u/o", "build/u", "build/*/o"])
@pytest.mark.parametrize("task", ["build:t", "lock:t"])
def test_an_input_in_another_target_s_folder_waits_for_its_delivery(folder, named, task):
    folder.write({"rules/u.toml": shell("s", "sleep 0.3; cp seed o", inputs=["seed"], outputs=["o"])})
    folder.write({"rules/t.toml": shell("s", "cp build/u/o p", inputs=[named], outputs=["p"])})
    for text in "old", "new":
        folder.write({"seed": text})
        folder.doit(task)
        assert folder.read("build/u/o") == text and "ran" in {row["outcome"] for row in rows(folder, "t/s")}


def rows(folder, name):
    return [row for row in json.loads(folder.read("build/last-run.json"))["stages"] if row["name"] == name]


def test_a_stage_cannot_read_its_own_delivery(folder):
    rule = shell("a", "touch o", outputs=["o"]) + shell("b", "touch p", inputs=["build/t/o"], outputs=["p"])
    folder.write({"rules/t.toml": rule})
    assert "need each other: build:t -> t/b -> build:t" in folder.doit("build:t", status=3)


def test_a_task_that_needs_the_stage_may_write_among_its_inputs(folder):
    dodo = DODO + generator("src/notes", task_dep=["build:t"])
    folder.write({"dodo.py": dodo, "rules/t.toml": shell("s", "touch o", inputs=["src"], outputs=["o"])})
    folder.write({"src/a": "", "seed": "new"})
    folder.doit()
    assert folder.read("src/notes") == "new"


def test_foreach_does_not_skip_a_file_that_a_task_makes(folder):
    rule = '[stage.e]\nforeach = "src/*.c"\nrun = ["cp", "{file}", "{stem}.o"]\noutputs = ["{stem}.o"]'
    folder.write({"dodo.py": DODO + generator("src/b.c"), "rules/t.toml": rule, "src/a.c": "", "seed": ""})
    folder.doit("build:t")
    assert (folder.root / "build/t/src/b.o").exists()
    folder.write({"dodo.py": DODO + generator("src/c.c", targets=["src"]), "seed": "other"})
    assert "foreach matches other files since the build began (src/c.c)" in folder.doit("build:t", status=1)


def test_a_glob_waits_for_a_folder_that_does_not_exist_yet(folder):
    rule = shell("s", "cat lib/*/a.h >o", inputs=["lib/*/*.h"], outputs=["o"])
    dodo = DODO + generator("lib/zlib-1.3/a.h", targets=["lib/zlib-1.3"])
    folder.write({"dodo.py": dodo, "rules/t.toml": rule, "lib/own/a.h": "own ", "seed": "zlib"})
    folder.doit("build:t")
    assert folder.read("build/t/o") == "own zlib"


WORK = "def other() -> int:\n    return 1\ndef run() -> str:\n    import gen\n    return gen.V\n"


def test_a_function_waits_for_a_module_that_it_imports(folder):
    dodo = declaring(generator("gen.py"), 'Target("t", {"o": Stage("t/s", "work:run")})')
    folder.write({"dodo.py": dodo, "work.py": WORK})
    for text in "old", "newer":
        folder.write({"seed": f"V = {text!r}"})
        folder.doit("build:t")
        assert folder.read("build/t/o") == text


def test_a_function_waits_for_a_folder_on_its_path_and_for_what_a_generated_module_imports(folder):
    first = {"actions": ["echo 'from second import V' >gen.py"], "targets": ["gen.py"]}
    for code in (
        generator("made/gen.py", targets=["made"]),
        generator("second.py") + f"def task_first(): return {first}",
    ):
        shutil.rmtree(folder.root / "made", ignore_errors=True)
        dodo = declaring(code, 'Target("t", {"o": Stage("t/s", "work:run")})')
        folder.write({"dodo.py": dodo, "work.py": WORK, "seed": f"V = {code[-9:]!r}"})
        folder.doit("build:t", PYTHONPATH=str(folder.root / "made"))
        assert folder.read("build/t/o") == code[-9:]


@pytest.mark.parametrize(
    "file, text, stage",
    [
        ("gen.py", "V = '{}'", 'lambda name, **how: Stage(name, "work:run", **how)'),
        (
            "tool",
            "#!/bin/sh\nprintf {} >o",
            'lambda name, **how: command(name, [TOOL], outputs=["o"], trace=False, **how)["o"]',
        ),
    ],
)
def test_what_a_stage_saw_before_a_task_is_not_used_after_it(folder, file, text, stage):
    task = generator(file, targets=[], task_dep=["t/first"])
    stages = f"import os\nTOOL = os.path.abspath('tool')\nmake = {stage}\n{task}"
    target = 'Target("t", {"first": make("t/first"), "second": make("t/second", after=["gen"])})'
    folder.write({"dodo.py": declaring(stages, target), "work.py": WORK})
    folder.write({file: text.format("old"), "seed": text.format("newer")})
    (folder.root / file).chmod(0o755)
    folder.doit("build:t")
    assert (folder.read("build/t/first"), folder.read("build/t/second")) == ("old", "newer")


def family(member):
    code = f'members = Family("t/m", Stage("t/list", "listing:names"), lambda key, _: {member})\n'
    listing = (
        "def names() -> dict:\n    return {'a': 1, 'b': 2}\ndef read(text: str) -> str:\n    return text"
    )
    return {"dodo.py": declaring(generator("in") + code, 'Target("t", members)'), "listing.py": listing}


@pytest.mark.parametrize("how", ["", ', after=["gen"]', ', after=["ge*"]'])
@pytest.mark.parametrize("task", ["check:t", "gate", "build:t"])
def test_a_gate_runs_the_tasks_that_a_family_s_members_wait_for(folder, how, task):
    files = family(f'Stage(f"t/m/{{key}}", "listing:read", {{"text": File("in")}}{how})')
    files["dodo.py"] = (
        files["dodo.py"].replace("'targets': ['in']", "'targets': []") if how else files["dodo.py"]
    )
    folder.write(files | {"seed": "old"})
    folder.doit("lock:t")
    folder.write({"seed": "newer"})
    said = folder.doit(task, status=int(task != "build:t"))
    assert folder.read("in") == "newer" and ("differ from rules/t.lock" in said or task == "build:t")


@pytest.mark.parametrize("task", ["explain:t", "lock:t", "gate"])
def test_members_with_one_name_are_refused(folder, task):
    folder.write(family('Stage("t/m/same", "listing:read", {"text": key})'))
    folder.doit("t/list")
    assert "Two stages or tasks are named t/m/same" in folder.doit(task, status=1)


@pytest.mark.parametrize("task", [["explain:t"], ["log:t"], ["explain", "cache:show", "entry=t/upper"]])
def test_a_question_leaves_the_last_run_s_report(chain, task):
    chain.doit("build:t")
    before = chain.read("build/last-run.json")
    chain.doit(*task)
    assert chain.read("build/last-run.json") == before


@pytest.mark.new_processes
def test_a_file_that_the_dodo_leaves_open_keeps_its_data(chain):
    chain.write({"dodo.py": DODO + "notes = open('notes', 'w')\nnotes.write('kept')"})
    chain.doit("build:t")
    assert chain.read("notes") == "kept"


def test_validate_delivers_what_it_judged(folder):
    rule = shell("s", "echo 1 >o", outputs=["o"]) + shell("test", "test -s o", needs=["s"], pool="verdict")
    folder.write({"rules/t.toml": rule})
    folder.doit("validate:t")
    assert folder.read("build/t/o") == "1\n"
