"""Closed pipes, names that are not UTF-8, a Python with no fcntl, and families that cannot be made."""

import json
import os
import subprocess
import sys
from xml.etree import ElementTree

import pytest
from projects import DODO, Folder, chain_output, shell

from ipubuild import BuildError, Stage, Target

pytestmark = pytest.mark.new_processes

ODD = os.fsdecode(b"caf\xe9")
STRICT = {"PYTHONIOENCODING": "utf-8:strict"}  # As in a locale such as en_US.UTF-8.
DOIT = ("-m", "doit")
IPUBUILD = ("-c", "import sys, ipubuild.cli; sys.exit(ipubuild.cli.main())")
NO_FCNTL = ("-c", "import sys; sys.modules['fcntl'] = None; import doit.__main__; doit.__main__.main()")
FAMILY = """
import ipubuild
from ipubuild import Family, Stage, Target, command

def member(key, entry):
    return command(f"t/{key}", ["touch", "o"], outputs=["o"], after=[AFTER])

def task_first():
    return {"actions": ["touch first"]}

def task_ipubuild():
    family = Family("t/each", Stage("t/list", "listing:entries", {}), member)
    return ipubuild.tasks(Target("f", {"all": family}))

DOIT_CONFIG = ipubuild.doit_config()
"""
LISTING = "def entries() -> dict[str, int]:\n    return {'a': 1}\n"


def python(folder, *arguments):
    command = [sys.executable, *arguments]
    return subprocess.run(command, cwd=folder.root, capture_output=True, text=True, timeout=120)


def status_with_no_reader(folder, *arguments, unbuffered=""):
    reading, writing = os.pipe()
    os.close(reading)
    with os.fdopen(writing, "wb") as pipe:
        command, environment = [sys.executable, *arguments], os.environ | {"PYTHONUNBUFFERED": unbuffered}
        return subprocess.call(
            command, cwd=folder.root, env=environment, stdout=pipe, stderr=pipe, timeout=120
        )


@pytest.mark.parametrize(
    ("dodo", "options", "unbuffered"),
    [(DODO, (), ""), (DODO, ("-r", "json"), "1"), (DODO.replace("DOIT_CONFIG =", "#"), (), "1")],
    ids=["console", "json", "no config"],
)
def test_a_build_with_no_reader_delivers(chain, dodo, options, unbuffered):
    chain.write({"dodo.py": dodo})
    assert status_with_no_reader(chain, *DOIT, *options, "build:t", unbuffered=unbuffered) == 0
    assert chain.read("build/t/out") == chain_output("a")
    assert len(json.loads(chain.read("build/last-run.json"))["stages"]) == 2


@pytest.mark.parametrize(
    ("arguments", "status"),
    [
        ((*DOIT, "list"), 0),
        ((*DOIT, "explain:t"), 0),
        ((*DOIT, "build:nothing"), 3),
        ((*IPUBUILD, "init", "new"), 0),
        ((*IPUBUILD, "inspect", "nothing"), 2),
    ],
)
def test_a_command_with_no_reader_keeps_its_status(chain, arguments, status):
    assert status_with_no_reader(chain, *arguments) == status


def test_an_output_whose_name_is_not_utf8_is_locked_and_reported(tmp_path):
    rule = "[gate]\nrepro = false\n" + shell(
        "s", r"mkdir d; cp in d/$(printf 'caf\351')", inputs=["in"], outputs=["d"]
    )
    folder = Folder(tmp_path / "project", {"rules/t.toml": rule, "in": "a"})
    assert "caf\\udce9" in folder.doit("build:t", **STRICT)
    assert folder.read(f"build/t/d/{ODD}") == "a"
    folder.doit("lock:t", **STRICT)
    folder.doit("check:t", **STRICT)
    folder.write({"in": "b"})
    folder.doit("-o", "said", "gate", status=1, **STRICT)
    assert "caf\\udce9" in folder.read("build/gate.md")
    assert "caf\\udce9" in ElementTree.parse(folder.root / "build/gate.xml").find(".//failure").text


def test_a_rule_whose_name_is_not_utf8_is_listed(folder):
    folder.write({f"rules/{ODD}.toml": shell("s", "touch o", outputs=["o"])})
    assert "build:caf\\udce9" in folder.doit("list", "--all", **STRICT)


@pytest.mark.parametrize("arguments", [["build:t"], ["t/b"]])
def test_a_kept_name_that_the_locale_cannot_spell_is_an_error(folder, arguments):
    rule = shell("a", "mkdir o; touch o/café", outputs=["o"])
    rule += shell("b", "touch p", needs=["a"], outputs=["p"]) * ("t/b" in arguments)
    folder.write({"rules/t.toml": rule})
    folder.doit("t/a")
    said = folder.doit(*arguments, status=1, LC_ALL="C", PYTHONUTF8="0", PYTHONCOERCECLOCALE="0")
    assert "can't encode" in said and "Traceback" not in said


def test_a_build_needs_no_standard_output(chain):
    done = subprocess.run(["sh", "-c", '"$0" -m doit build:t >&-', sys.executable], cwd=chain.root)
    assert done.returncode == 0
    assert chain.read("build/t/out") == chain_output("a")


@pytest.mark.parametrize("name", ["build", "cache/store"])
def test_a_link_to_itself_is_an_error(chain, name):
    (chain.root / "cache").mkdir(exist_ok=True)
    (chain.root / name).symlink_to(chain.root / name)
    done = python(chain, *DOIT, "build:t")
    assert done.returncode and "Traceback" not in done.stderr


@pytest.mark.parametrize(
    "work, said",
    [
        ("X = " + "1+" * 50_000 + "1", "work.py is not valid Python"),
        ("def run() -> 'Later': ...", "annotations of work:run are needed when it runs"),
    ],
    ids=["deep", "annotation"],
)
def test_a_module_that_cannot_be_used_is_named(folder, work, said):
    folder.write({"work.py": work})
    with pytest.raises(BuildError, match=said):
        folder.build(Target("t", {"o": Stage("t/s", "work:run")}))


def test_without_fcntl_only_a_project_that_uses_ipubuild_is_refused(chain):
    refused = python(chain, *NO_FCNTL)
    assert (refused.returncode, refused.stderr.count("\n")) == (3, 1)
    assert "needs file locks like those of Linux or macOS" in refused.stderr
    chain.write({"dodo.py": "def task_plain():\n    return {'actions': ['touch made']}\n"})
    assert python(chain, *NO_FCNTL, "--backend", "ipubuild").returncode == 0
    assert (chain.root / "made").exists()


@pytest.mark.parametrize(
    ("after", "said"), [("{}[key]", "in member"), ("'frist'", "t/a is after 'frist', which is no task")]
)
def test_a_family_that_cannot_be_made_fails_alone(chain, after, said):
    chain.write({"dodo.py": FAMILY.replace("AFTER", after), "listing.py": LISTING})
    output = chain.doit("-c", "build:f", "build:t", status=2)
    assert said in output and "ipubuild/" not in output and "doit/" not in output
    assert chain.rows["each"]["outcome"] == "failed"
    assert chain.read("build/t/out") == chain_output("a")
    assert "Traceback" not in chain.doit("list", "--all", "--status")
