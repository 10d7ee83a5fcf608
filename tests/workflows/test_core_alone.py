"""The distribution `ipubuild-core`. ci/installs.py installs it, and builds with it."""

import re
import sys
import tomllib
from importlib.metadata import packages_distributions
from pathlib import Path

import pytest

import ipubuild
from ipubuild import BuildError, cli
from ipubuild.core.key import syntax
from ipubuild.core.key.libraries import normalised
from ipubuild.ipu import registration, requirements

pytestmark = pytest.mark.new_processes

ROOT = Path(__file__).parents[2]
WHOLE, CORE = (
    tomllib.loads((ROOT / folder / "pyproject.toml").read_text()) for folder in (".", "ipubuild-core")
)
ADVICE = "needs the compiler.*not installed: ziglang.*pip uninstall ipubuild-core"


def distributions(project):
    return {normalised(re.match(r"[\w.-]+", each)[0]) for each in project["project"]["dependencies"]}


def providers(modules):
    known = packages_distributions()
    return {normalised(name) for module in modules for name in known.get(module, ())}


def test_the_two_pyprojects_are_in_step():
    assert CORE["build-system"] == WHOLE["build-system"]
    assert CORE["tool"] == {"setuptools": WHOLE["tool"]["setuptools"]}
    core, whole = CORE["project"], WHOLE["project"]
    for key in whole.keys() - {"name", "description", "readme", "dependencies", "optional-dependencies"}:
        assert core[key] == whole[key], key
    assert set(core["dependencies"]) < set(whole["dependencies"])
    assert core["optional-dependencies"].items() <= whole["optional-dependencies"].items()


def test_it_has_each_dependency_that_the_core_imports():
    files = (ROOT / "ipubuild/core").rglob("*.py")
    imports = {name for file in files for name in syntax.analyse(file.read_bytes(), file, "").imports}
    used = providers({name.partition(".")[0] for name in imports}) & distributions(WHOLE)
    assert used - {"numpy"} == distributions(CORE)


def test_each_library_that_it_lacks_is_looked_for():
    assert providers([*requirements.MODULES, "tokenizers"]) == distributions(WHOLE) - distributions(CORE)


@pytest.fixture
def without_zig(monkeypatch):
    monkeypatch.setitem(sys.modules, "ziglang", None)


@pytest.mark.parametrize("command", ["init", "run a b -o c", "inspect a", "diff a b"])
def test_a_command_says_what_to_install(without_zig, command, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert cli.main(command.split()) == 2
    assert re.search(ADVICE, capsys.readouterr().err)
    assert not list(tmp_path.iterdir())


def test_load_and_a_model_rule_say_what_to_install(without_zig, tmp_path):
    with pytest.raises(BuildError, match=ADVICE):
        ipubuild.load("a")
    with pytest.raises(BuildError, match=f"rules/t.toml .*{ADVICE}"):
        registration.compiler().target("t", {"model": "a"}, tmp_path, {})
