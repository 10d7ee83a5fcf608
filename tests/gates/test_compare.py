import json
import shutil
import tomllib
from pathlib import Path

import pytest
from projects import CHAIN, Folder, git, shell

import ipubuild
from ipubuild.ipu.package.read import read
from ipubuild.ipu.package.summary import summary

SOURCE = Path(ipubuild.__file__).parent


def commit(root):
    (root / ".gitignore").write_text("build/\nstore/\n.doit.db*\n__pycache__/\n*.weights\n")
    git(root, "init", "-q")
    git(root, "-c", "advice.addEmbeddedRepo=false", "add", ".")
    git(root, "commit", "-qm", "base")


def results(folder, file="build/compare.json"):
    return {each["target"]: each for each in json.loads(folder.read(file))["targets"]}


def test_saved_files_and_folders(chain, tmp_path):
    chain.doit("build:t")
    saved = shutil.copytree(chain.root / "build", tmp_path / "saved")
    for base in saved, saved / "t", "../saved/t/out":
        assert "byte-identical" in chain.doit("compare", f"base={base}")
    chain.write({"in.txt": "b"})
    said = chain.doit("compare:t", f"base={saved}", status=1)
    assert "-A1" in said and "+B1" in said
    assert json.loads(chain.read("build/compare-t.json"))["identical"] is False


def test_a_base_with_nothing_in_it_is_no_pass(chain, tmp_path):
    assert "has neither out nor t/out" in chain.doit("compare", f"base={tmp_path}", status=1)
    assert "nor a git revision" in chain.doit("compare", "base=nowhere", status=1)
    assert not (chain.root / "build/compare.json").exists()
    assert "base=REVISION" in chain.doit("compare", status=1)


def test_a_revision_has_its_own_rules_and_leaves_the_work_tree_alone(tmp_path):
    top = tmp_path / "repository"
    folder = Folder(top / "project", {"rules/t.toml": CHAIN, "rules/old.toml": CHAIN, "in.txt": "a"})
    rule = shell("cat", "cat a.weights sub/b >out", inputs=["a.weights", "sub/b"], outputs=["out"])
    folder.write({"rules/same.toml": rule, "a.weights": "ignored", "sub/b": "in a submodule"})
    folder.write({".gitattributes": "in.txt export-ignore"})
    commit(folder.root / "sub")
    commit(top)
    folder.doit("build")
    (folder.root / "rules/old.toml").rename(folder.root / "rules/new.toml")
    folder.write({"rules/t.toml": CHAIN.replace("upper upper", "upper")})
    git(top, "add", "project/rules/t.toml")
    before = git(top, "status", "--porcelain", "--ignored"), git(top, "for-each-ref")

    assert "t/twice (command changed" in folder.doit("compare", "base=HEAD", status=1)
    found = results(folder)
    assert {name for name in found if found[name]["status"] == "passed"} == {"same"}
    assert set(found) == {"new", "old", "same", "t"}
    assert found["t"]["base_stages_run"] == []
    assert before == (git(top, "status", "--porcelain", "--ignored"), git(top, "for-each-ref"))


def test_a_revision_with_other_pins_is_built_by_its_own_launcher(chain):
    launcher = "import runpy; open('in.txt', 'w').write('z'); runpy.run_module('doit', run_name='__main__')"
    chain.write({"doitw": launcher, "constraints.txt": "ziglang==1"})
    commit(chain.root)
    chain.doit("compare", "base=HEAD")
    chain.write({"constraints.txt": "ziglang==2"})
    assert "-Z1" in chain.doit("compare", "base=HEAD", status=1)


def test_a_revision_with_its_own_ipubuild_and_plugin_is_built_by_them(chain):
    launcher = """
        import runpy, sys
        if "=" in sys.argv[-1]:
            sys.exit(f"build:t takes no variable {sys.argv[-1].partition('=')[0]!r}.")
        open("in.txt", "w").write("z")
        runpy.run_module("doit", run_name="__main__")
    """
    chain.write({"doitw": launcher, "pyproject.toml": 'ipubuild = "ipubuild.here:Database"'})
    commit(chain.root)
    chain.write({"pyproject.toml": 'ipubuild = "ipubuild.there:Database"'})
    assert "-Z1" in chain.doit("compare", "base=HEAD", status=1)


@pytest.mark.parametrize("task", ["compare:t", "report:t"])
def test_a_base_runs_no_verdict(chain, tmp_path, task):
    chain.write(
        {"rules/t.toml": CHAIN + shell("card", f"touch {tmp_path}/used", needs=["twice"], pool="verdict")}
    )
    commit(chain.root)
    chain.doit(task, "base=HEAD")
    assert not (tmp_path / "used").exists()
    chain.doit("build:t")
    assert (tmp_path / "used").exists()


def test_a_refactor_of_the_compiler_keeps_the_verdict_and_a_change_is_caught(folder):
    shutil.copytree(SOURCE, folder.root / "ipubuild", ignore=shutil.ignore_patterns("starter"))
    folder.write({"rules/mlp.toml": (SOURCE.parent / "rules/mlp.toml").read_text()})
    folder.doit("build:mlp", "lock:mlp", "validate:mlp")
    commit(folder.root)
    facts = summary(read(folder.root / "build/mlp/mlp.ipupkg"))
    figures = tomllib.loads(folder.read("rules/mlp.lock"))["figures"]["mlp.ipupkg"]
    assert figures == {name: facts[name] for name in ("modelled_cycles", "peak_tile_bytes")}

    def append(path, code):
        path.write_text(f"{path.read_text()}\n{code}\n")

    for part in "plan", "mid", "low", "backend":
        for path in (folder.root / "ipubuild/ipu/compiler" / part).glob("*.py"):
            append(path, "_REFACTORED = True")
    said = folder.doit("compare:mlp", "validate:mlp", "base=HEAD")
    assert "byte-identical" in said and "stands" in said
    assert {"plan", "expand", "place", "schedule"} <= folder.ran() and "validate" not in folder.ran()

    flip = "_pack = pack\ndef pack(*arguments):\n    return b'\\1\\2' + _pack(*arguments)[2:]"
    append(folder.root / "ipubuild/ipu/compiler/weights.py", flip)
    said = folder.doit("compare:mlp", "base=HEAD", status=1)
    assert (
        "first changed stage: mlp/weights/" in said
        and "code changed: ipubuild/ipu/compiler/weights.py" in said
    )
    assert "tensors: 3 changed" in said
    said = folder.doit("check:mlp", status=1)
    assert f"modelled cycles: {facts['modelled_cycles']:,}, unchanged" in said
    assert "takes no recipe=" in folder.doit("lock:mlp", "recipe=other.json", status=1)


WRITER = """
def task_write():
    paths = "large.weights linked/file around/file ../project/data/file"
    return {"actions": [f"for path in {paths}; do echo $PWD >>$path; done", "git add -A || true"]}
"""


@pytest.mark.parametrize("task", [["compare", "base=HEAD"], ["repro:t"]])
def test_a_second_build_cannot_write_to_the_work_tree(folder, task):
    rule = shell("s", "touch o", outputs=["o"], after=["write"])
    folder.write({"rules/t.toml": rule, "data/file": "", "large.weights": "x" * (17 << 20)})
    folder.write({"dodo.py": folder.read("dodo.py") + WRITER})
    (folder.root / "linked").symlink_to(folder.root / "data")
    (folder.root / "around").symlink_to("../project/data")
    commit(folder.root)
    folder.doit(*task)
    assert set(folder.read("data/file").split()) == {str(folder.root)}
    assert folder.read("large.weights").lstrip("x") == f"{folder.root}\n"
    assert git(folder.root, "show", ":data/file") == folder.read("data/file")


@pytest.mark.parametrize("layout", ["plain", "worktree", "subfolder"])
@pytest.mark.parametrize("task", [["compare", "base=HEAD"], ["repro:t"]])
def test_a_second_build_has_a_repository_of_its_own(tmp_path, task, layout):
    folder = Folder(tmp_path / "top" / ("inner" if layout == "subfolder" else ""))
    tagger = "def task_tag(): return {'actions': ['git tag -f in-$(basename $PWD)']}"
    rule = shell("s", "touch o", outputs=["o"], after=["tag"])
    folder.write({"rules/t.toml": rule, "dodo.py": folder.read("dodo.py") + tagger})
    commit(tmp_path / "top")
    if layout == "worktree":
        git(folder.root, "worktree", "add", "-q", "../second")
        folder = Folder(tmp_path / "second")
    before = git(folder.root, "symbolic-ref", "HEAD")
    folder.doit(*task)
    assert git(folder.root, "tag").split() == [f"in-{folder.root.name}"]
    assert git(folder.root, "symbolic-ref", "HEAD") == before


def test_a_revision_is_not_delivered_through_a_tracked_link(folder, tmp_path):
    (tmp_path / "big").mkdir()
    (folder.root / "build").symlink_to(tmp_path / "big")
    folder.write({"rules/t.toml": CHAIN, "in.txt": "old"})
    commit(folder.root)
    folder.write({"in.txt": "new"})
    folder.doit("build:t")
    folder.doit("compare:t", "base=HEAD", status=1)
    assert folder.read("build/t/out").startswith("NEW")


def test_the_variables_of_a_hook_do_not_mislead_git(tmp_path):
    other, folder = (Folder(tmp_path / name, {"rules/t.toml": CHAIN, "in.txt": name}) for name in "ab")
    commit(other.root)
    commit(folder.root)
    hook = {"GIT_DIR": f"{other.root}/.git", "GIT_WORK_TREE": str(other.root), "GIT_INDEX_FILE": "nowhere"}
    assert "byte-identical" in folder.doit("compare", "base=HEAD", **hook)
