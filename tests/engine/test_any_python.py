"""Keys that hold under every Python. ci/portability.py tries a real second one."""

import ast
import sys
from pathlib import Path

import pytest
from projects import install

from ipubuild.core.declare.stage import Stage
from ipubuild.core.declare.target import Target
from ipubuild.core.key.syntax import analyse
from ipubuild.init import init

OTHER = "ipubuild.core.key.resolver.PYTHON", "3.99"


@pytest.mark.parametrize("any_python", [True, False])
def test_a_stage_opts_in(folder, monkeypatch, any_python):
    folder.write({"work.py": "def run() -> int:\n    return 1"})
    target = Target("w", {"o": Stage("w/s", "work:run", any_python=any_python)})
    folder.build(target)
    monkeypatch.setattr(*OTHER)
    assert folder.build(target) == (set() if any_python else {"s"})


def test_of_a_model_s_stages_only_a_user_s_graph_builder_runs_again(folder, monkeypatch):
    list(init(folder.root))
    built_in = folder.read("rules/mlp.toml")
    assert 'graph = "mlp"' in built_in
    folder.write({"rules/own.toml": built_in.replace('graph = "mlp"', 'graph = "own:graph"')})
    folder.write({"own.py": "from ipubuild.ipu.models.architectures.mlp import graph"})
    for name in "mlp", "own":
        folder.build(name)
    monkeypatch.setattr(*OTHER)
    assert [folder.build(name) for name in ("mlp", "own")] == [set(), {"graph"}]


@pytest.mark.parametrize(
    "version, tag, file, is_same",
    [
        ("1.0", "cp313-cp313-manylinux_2_28_x86_64", "", True),
        ("1.0", "cp312-abi3-manylinux2014_x86_64", "", True),
        ("1.1", "cp313-cp313-manylinux_2_28_x86_64", "", False),
        ("1.0", "cp313-cp313-musllinux_1_2_x86_64", "", False),
        ("1.0", "cp313-cp313-linux_x86_64", "", False),
        ("1.0", "py3-none-any", "", False),
        ("1.0", "cp313-cp313-manylinux_2_28_x86_64", "direct_url.json", False),
    ],
)
@pytest.mark.parametrize("how", ["import helper", "__import__('hel' + 'per')"])
def test_only_published_wheels_of_one_release_count_as_one(
    folder, tmp_path, monkeypatch, version, tag, file, is_same, how
):
    def build(site, version, tag, file=""):
        install(site, "helper", version, f"TAG = {tag!r}")
        (site / f"helper-{version}.dist-info/WHEEL").write_text(f"Tag: {tag}\n")
        (site / f"helper-{version}.dist-info" / (file or "INSTALLER")).touch()
        with monkeypatch.context() as patch:
            patch.setattr(sys, "path", [str(site), *sys.path])
            return folder.build(Target("w", {"o": Stage("w/s", "work:run", any_python=True)}))

    folder.write({"work.py": f"def run() -> int:\n    {how}\n    return 1"})
    assert build(tmp_path.parent / f"{tmp_path.name}-a", "1.0", "cp311-cp311-manylinux_2_27_x86_64") == {"s"}
    assert build(tmp_path.parent / f"{tmp_path.name}-b", version, tag, file) == (set() if is_same else {"s"})


def fingerprint(code):
    return analyse(code.encode(), Path("a.py"), "").fingerprint


def test_the_field_that_python_3_12_adds_counts_only_if_it_is_used(monkeypatch):
    plain, usual = fingerprint("def f(): 1"), ast.FunctionDef._fields[:6]
    for fields in usual, (*usual, "type_params"):
        monkeypatch.setattr(ast.FunctionDef, "_fields", fields)
        assert fingerprint("def f(): 1") == plain
    generic = ast.parse("def f(): 1")
    generic.body[0].type_params = [ast.Name("T", ast.Load())]
    monkeypatch.setattr(ast, "parse", lambda *_: generic)
    found = fingerprint("def f[T](): 1")
    monkeypatch.undo()
    assert found != plain
