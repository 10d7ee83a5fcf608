"""A dodo.py, rules and command lines that were written for a release still work."""

import ast
import signal

import pytest
from projects import wait_until
from release.releases import RELEASES, since

VALUES = {
    "against": "team",
    "age": "30days",
    "attention": "fp8",
    "base": "kit",
    "entry": "files/joined",
    "level": "0",
    "mapping": "mapping.json",
    "mark": "+",
    "min_cosine": "0.99",
    "profile": "plan.prof",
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


def command_lines(release):
    return [line.split() for line in (release / "commands.txt").read_text().splitlines() if line[0] != "#"]


def test_the_project_uses_every_public_name(release, facts):
    public = {f"{module}.{name}" for module, names in facts["names"].items() for name in names}
    used = {name for file in release.glob("project/*.py") for name in names_used(file.read_text())}
    assert public
    assert public - used == set()


def test_commands_and_python_stages_deliver_the_same_files(contents, facts, built):
    assert {name: built.delivered(name) for name in contents.deterministic} == facts["delivered"]


def test_their_locks_still_pass_and_can_still_fail(contents, built):
    built.doit(*(f"check:{name}" for name in contents.deterministic))
    built.write({"kit/motto": "Build it twice.\n"})
    assert "rules/files.lock" in built.doit("check:files", status=1)


def test_a_variable_reaches_the_stages_that_read_it(built):
    built.doit("build:words", "mark=+")
    assert built.ran() == {"line/a", "line/is", "line/tile", "arguments"}
    assert "+++" in built.read("build/words/summary.json")


@since("e314566")
def test_each_setting_of_a_variable_finds_its_own_lock(contents, built):
    for target, setting in contents.variants:
        built.doit(f"check:{target}", setting)
    built.write({"texts/two.txt": "another tile\n"})
    assert "rules/pieces@level=0.lock" in built.doit("check:pieces", "level=0", status=1)


@since("e314566")
def test_foreach_makes_a_stage_for_each_file(built):
    built.write({"texts/three.txt": "three\n"})
    built.doit("build:pieces")
    assert built.ran() == {"piece/texts/three.txt", "all"}
    assert built.read("build/pieces/all").startswith("texts/one.piece texts/three.piece texts/two.piece ")


@since("e314566")
def test_a_traced_command_depends_on_what_it_read(built):
    built.write({"texts/two.txt": "unread\n"})
    built.doit("build:traced")
    assert built.ran() == set()
    built.write({"texts/one.txt": "read\n"})
    built.doit("build:traced")
    assert built.read("build/traced/picked") == "read\n"


@since("e314566")
def test_a_secret_is_passed_and_masked(project):
    said = project.doit("noisy/short", "build:looking", LICENCE="open sesame")
    assert "warning: ${LICENCE} expires soon" in said
    assert "Surveyed with ${LICENCE}." in said


@since("e314566")
def test_a_slow_stage_is_stopped_and_a_busy_one_is_retried(project, tmp_path):
    assert "timed out" in project.doit("limited/slow", status=1)
    project.doit("limited/busy", MARK=str(tmp_path / "mark"))
    assert project.ran() == {"busy"}


@since("e314566")
def test_debug_opens_a_shell_in_the_working_folder(project):
    assert "choice\ntexts\n" in project.doit("debug:traced", "stage=pick", SHELL="/bin/ls")


@since("e314566")
def test_watch_builds_again_after_a_change(project):
    picked = project.path / "build/traced/picked"
    with project.start("watch:traced") as watching:
        try:
            wait_until(picked.exists)
            project.write({"choice": "two.txt\n"})
            wait_until(lambda: picked.read_text() == project.read("texts/two.txt"))
        finally:
            watching.send_signal(signal.SIGINT)
            watching.communicate(timeout=60)


def test_a_stage_that_runs_again_finds_its_memo_and_unless_a_variable_changed_its_scratch_folder(project):
    project.doit("words/count")
    assert project.rows["count"]["note"] == "memo empty, scratch empty"
    project.doit("words/count", FLAVOUR="spiced")
    assert project.rows["count"]["note"] == "memo kept, scratch empty"
    project.doit("forget", "words/count")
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
    project.doit(*stopping, status=1)  # Once the verdict is cached, scheduler= has nothing to send.
    for task, names in facts["variables"].items():
        said = project.doit(*stopping, task, *(f"{name}={VALUES[name]}" for name in names), status=1)
        assert "The card disagrees." in said


def test_command_lines_exit_as_they_did(release, built):
    """A line runs once, in the project of the first release that has it."""
    earlier = [line for each in RELEASES[: RELEASES.index(release)] for line in command_lines(each)]
    lines = [line for line in command_lines(release) if line not in earlier]
    assert lines
    for status, program, *arguments in lines:
        getattr(built, program)(*arguments, status=int(status))
