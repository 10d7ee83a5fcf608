"""A dodo.py, rules and command lines that were written for a release still work."""

import ast

import pytest
from release.checkout import DETERMINISTIC

VALUES = {
    "age": "30days",
    "attention": "fp8",
    "base": "kit",
    "entry": "files/joined",
    "mapping": "mapping.json",
    "mark": "+",
    "python": "python3",
    "recipe": "plain.recipe.json",
    "scheduler": "inproc://unused",
    "size": "1GB",
    "stage": "plan",
    "state": "mlp.search.json",
    "steps": "1",
    "target": "files",
}


def names_used(source):
    """The full names of what a module both imports and reads."""
    nodes = list(ast.walk(ast.parse(source)))
    read = {ast.unparse(node) for node in nodes if isinstance(node, ast.Name | ast.Attribute)}
    imports = [node for node in nodes if isinstance(node, ast.ImportFrom)]
    return read | {
        f"{node.module}.{each.name}" for node in imports for each in node.names if each.name in read
    }


def test_the_project_uses_every_public_name(release, facts):
    public = {f"{module}.{name}" for module, names in facts["names"].items() for name in names}
    used = {name for file in release.glob("project/*.py") for name in names_used(file.read_text())}
    assert public
    assert public - used == set()


def test_commands_and_python_stages_deliver_the_same_files(facts, built):
    assert {name: built.delivered(name) for name in DETERMINISTIC} == facts["delivered"]


def test_their_locks_still_pass_and_can_still_fail(built):
    built.doit(*(f"check:{name}" for name in DETERMINISTIC))
    built.write({"kit/motto": "Build it twice.\n"})
    assert "rules/files.lock" in built.doit("check:files", status=1)


def test_a_variable_reaches_the_stages_that_read_it(built):
    built.doit("build:words", "mark=+")
    assert built.ran() == {"line/a", "line/is", "line/tile", "arguments"}
    assert "+++" in built.read("build/words/summary.json")


def test_a_stage_that_runs_again_finds_its_memo_and_scratch_folder(project):
    project.doit("words/count")
    assert project.rows["count"]["note"] == "memo empty, scratch empty"
    project.doit("words/count", FLAVOUR="spiced")
    assert project.rows["count"]["note"] == "memo kept, scratch kept"


@pytest.mark.parametrize(
    ("task", "stage", "passed", "words"),
    [
        ("build:approved", "judge", True, "it has tile"),
        ("build:rejected", "judge", False, "it lacks pickle"),
        ("validate:unsteady", "test", False, "The card disagrees."),
        ("build:broken", "refuse", None, "This stage always refuses."),
    ],
)
def test_verdicts_and_errors_are_reported(project, task, stage, passed, words):
    said = project.doit(task, status=0 if passed else 1)
    assert words in said
    assert "counting.py" not in said  # A traceback would name it.
    assert project.rows[stage].get("passed") is passed


def test_every_task_is_still_there(facts, project):
    assert set(facts["tasks"]) - set(project.doit("list", "--all", "--quiet").split()) == set()


def test_every_task_still_takes_its_variables(facts, project):
    """A refused command line exits with 3. An accepted one stops with 1 at the task that comes first."""
    stopping = ["-n", "0", "validate:unsteady"]
    project.doit(*stopping, "build:mlp", "unheard=1", status=3)
    for task, names in facts["variables"].items():
        said = project.doit(*stopping, task, *(f"{name}={VALUES[name]}" for name in names), status=1)
        assert "The card disagrees." in said


def test_command_lines_exit_as_they_did(release, built):
    lines = [line.split() for line in (release / "commands.txt").read_text().splitlines() if line[0] != "#"]
    assert lines
    for status, program, *arguments in lines:
        getattr(built, program)(*arguments, status=int(status))
