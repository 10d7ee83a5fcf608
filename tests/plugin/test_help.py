"""`doit help TASK`."""

import re
from types import SimpleNamespace

import pytest
from projects import CHAIN, shell

from ipubuild import Action, BuildError, Target
from ipubuild.core.engine.standing import Standing
from ipubuild.core.plugin import usage
from ipubuild.core.plugin.tasks import Tasks
from ipubuild.core.rules.project import load_project
from ipubuild.ipu.registration import Ipu

DODO = """
from ipubuild import *
DOIT_CONFIG = doit_config()
def task_ipubuild():
    stage = command("py/s", ["touch", "o"], outputs=["o"])
    flash = Action("Flash it", variables={"port": ("/dev/ttyUSB0", "The board's port")})
    return tasks(Target("py", stage, actions={"flash": flash}, variables=["mark"]))
"""
MODEL = 'graph = "mlp"\nprecision = "fp16"'
VARIANTS = set(Ipu.variants)


@pytest.fixture
def project(folder):
    app = '[variables]\nname = ""\n' + shell("s", "touch o", outputs=["o"], targets=["lib"])
    rules = {"app": app, "lib": '[variables]\nlevel = "-O2 -g"\n' + CHAIN, "m": MODEL, "broken": "["}
    folder.write({"dodo.py": DODO, **{f"rules/{name}.toml": text for name, text in rules.items()}})
    return folder


@pytest.mark.parametrize(
    "task, names",
    [
        ("build:lib", {"level", "scheduler"}),
        ("lib/upper", {"level", "scheduler"}),
        ("build:app", {"name", "level", "scheduler"}),
        ("build:m", {*VARIANTS, "scheduler"}),
        ("lock:m", {"accept", "scheduler"}),
        ("calibrate:m", {"scheduler"}),
        ("search:m", {*VARIANTS, "steps", "attention", "min_cosine", "scheduler"}),
        ("flash:py", {"port", "mark"}),
        ("build", {*VARIANTS, "name", "level", "mark", "scheduler"}),
        ("lock", {"accept", "name", "level", "mark", "scheduler"}),
        ("compare", {"base", "name", "level", "mark", "scheduler"}),
        ("cache:gc", {"pool", "size"}),
        ("cache:stats", set()),
        ("build:broken", set()),
    ],
)
def test_it_lists_what_the_task_takes(project, task, names):
    said = project.doit("help", task)
    assert said.startswith(f"{task}  ")
    assert sorted(re.findall(r"(?m)^  (\w+)=", said)) == sorted(names)


def test_it_shows_defaults_examples_and_descriptions(project):
    said = project.doit("help", "build:app")
    assert re.search(r"level='-O2 -g' +A variable of rules/lib.toml. The default is '-O2 -g'", said)
    assert re.search(r"name=VALUE +A variable of rules/app.toml. The default is ''", said)
    assert re.search(r"port=/dev/ttyUSB0 +The board's port", project.doit("help", "flash:py"))


def test_every_variable_of_a_built_in_task_has_an_example_and_a_description(folder):
    folder.write({"rules/m.toml": MODEL, "rules/t.toml": CHAIN})
    invocation = SimpleNamespace(tasks=dict, variables={}, runs=False)
    project = load_project(folder.root, {}, (), [Ipu()])
    tasks = Tasks(
        SimpleNamespace(
            standing=Standing({}), project=project, invocation=invocation, imports=lambda module: {module}
        )
    )
    for name in project.names():
        tasks.add_target(name)
    tasks.add_groups()
    rows = {row for name in tasks.own for row in usage.rows(name, tasks)}
    assert {row.name for row in rows} == {name for names in tasks.variables.values() for name in names}
    assert not [row for row in rows if row.example in ("", usage.ANY) or not row.doc]


@pytest.mark.parametrize("variables", [{"x": "1"}, {"x": ("1",)}, {"x": (1, "A number")}])
def test_a_description_of_another_shape_is_refused(variables):
    with pytest.raises(BuildError, match="example"):
        Target("t", {}, variables=variables)
    with pytest.raises(BuildError, match="example"):
        Action("Do it", variables=variables)


def test_a_build_does_not_import_it(chain):
    assert "plugin.usage" not in chain.doit("build:t", PYTHONPROFILEIMPORTTIME="1")
