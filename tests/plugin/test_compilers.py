"""Another compiler reaches the core as the IPU's does."""

import tomllib

import pytest

DODO = """
import html
import ipubuild

class Shouter(ipubuild.Compiler):
    suffix = ".loud"

    def target(self, name, rule, root, given):
        if "shout" not in rule:
            return None
        script = f"tr a-z A-Z <{rule['shout']} >{name}.loud"
        file = f"{name}.loud"
        stage = ipubuild.command(f"{name}/s", ["sh", "-c", script], inputs=[rule["shout"]], outputs=[file])
        echo = ipubuild.Action("Print it", "hearing:echo", needs=[stage], args={"file": stage[file]})
        return ipubuild.Target(name, stage, actions={"echo": echo})

    def figures(self, file):
        return {"loud words": len(file.read_text().split())}

    def compare_files(self, a, b):
        return [f"now shouts {b.read_text()}"]

    def chart(self, context, file):
        section = f"<section id='shout'>{html.escape(file.read_text())}</section>"
        return ipubuild.Chart({"<words>": "many"}, section, lambda old: (f"was {old.read_text()}", ""))

DOIT_CONFIG = ipubuild.doit_config()

def task_ipubuild():
    return ipubuild.tasks(compilers=[Shouter()])
"""
HEARING = """
from pathlib import Path

def echo(context, file):
    context.say(f"{context.target.name} says {context.engine.load(file, Path).read_text()}")
"""


@pytest.fixture
def project(folder):
    folder.write({"dodo.py": DODO, "hearing.py": HEARING, "rules/t.toml": 'shout = "in"', "in": "a b"})
    return folder


def test_it_has_its_own_rules_and_tasks_beside_the_ipus(project):
    project.write({"rules/m.toml": 'graph = "mlp"\nprecision = "fp16"'})
    assert "t says A B" in project.doit("echo:t")
    assert {"echo:t", "sites:m"} <= set(project.doit("list", "--all", "--quiet").split())


def test_it_describes_compares_and_charts_its_files(project):
    project.doit("build:t", "lock:t")
    assert tomllib.loads(project.read("rules/t.lock"))["figures"] == {"t.loud": {"loud words": 2}}
    project.write({"old.loud": "A B", "in": "a b c"})
    assert "loud words: 2 -> 3 (+1, +50.00%)" in project.doit("check:t", status=1)
    assert "now shouts A B C" in project.doit("compare:t", "base=old.loud", status=1)
    project.doit("report:t", "base=old.loud")
    page = project.read("build/t.report.html")
    assert "<section id='shout'>A B C</section>" in page and "was A B" in page
    assert "<dt>&lt;words&gt;</dt><dd>many</dd>" in page


def test_it_reads_a_delivered_file_that_stays_right_and_else_one_copy(project):
    def files_read(then="pass"):
        noting = f"print(file, file=open('read', 'a')); {then}\n        "
        dodo = DODO.replace('return {"loud', noting + 'return {"loud')
        project.write({"dodo.py": dodo.replace("section = ", noting + "section = "), "read": ""})
        project.doit("report:t")
        assert "<section id='shout'>A B</section>" in project.read("build/t.report.html")
        return project.read("read").splitlines()

    project.doit("build:t")
    delivered = str(project.root / "build/t/t.loud")
    assert files_read() == [delivered] * 2
    first, copy, again = files_read(f"__import__('pathlib').Path({delivered!r}).write_text('X Y')")
    assert first == delivered != copy == again
    assert delivered not in files_read()


@pytest.mark.parametrize(
    "right, wrong, task, complaint",
    [
        ("[Shouter()]", "[Shouter]", "build:t", "takes instances of Compiler"),
        ("Target(name, stage,", "Target('u', stage,", "build:t", "Shouter.target must return a Target named"),
        ('ipubuild.Target(name, stage, actions={"echo": echo})', "stage", "build:t", "Shouter.target must"),
        ('{"echo": echo}', '{"check": echo}', "check:t", "check:t is ipubuild's own task"),
        ('{"echo": echo}', '{"echo": "hearing:echo"}', "echo:t", "must be an Action"),
        ('"hearing:echo"', "print", "echo:t", 'as "module:function"'),
        ('"hearing:echo"', '"hearing:eco"', "echo:t", "Cannot find hearing:eco"),
        ("len(file.read_text().split())", "0.5", "lock:t", "Shouter.figures"),
        ('[f"now shouts {b.read_text()}"]', '"loud"', "compare:t base=in", "Shouter.compare_files"),
        ('"many"}, section', '"many"}, [section]', "report:t", "Shouter.chart"),
        ("ipubuild.Chart(", "(", "report:t", "Shouter.chart"),
        ('(f"was {old.read_text()}", "")', '"ab"', "report:t base=in", "against"),
    ],
)
def test_a_mistake_in_a_compiler_is_named(project, right, wrong, task, complaint):
    assert right in DODO
    project.write({"dodo.py": DODO.replace(right, wrong)})
    is_at_loading = task in ("build:t", "check:t", "echo:t") and "eco" not in complaint.split(":")
    printed = project.doit(*task.split(), status=3 if is_at_loading else 1)
    assert complaint in printed and "Traceback" not in printed
