"""A base is what a fresh clone of its revision builds, and no second build changes a real file."""

import json
import os
import random
import re
import shutil
import subprocess
import sys
from functools import partial

import pytest
from projects import DODO, KNOWN, Folder, git, needs, refuse, shape, shell

from ipubuild.core.store.streams import file_digest

LOCAL = ("-c", "protocol.file.allow=always")
IGNORED = "build/\nstore/\n.doit.db*\n__pycache__/\n/ignored/\n/target/\n"


def commit(root):
    (root / ".gitignore").write_text(IGNORED)
    git(root, "init", "-q")
    git(root, "add", "-A")
    git(root, "commit", "-qm", "next", "--allow-empty")


@pytest.fixture(params=["mounted", "unmounted"])
def doit(request):
    """Runs doit with or without namespaces, and returns its status and what it said."""
    if request.param == "mounted" and subprocess.run(["unshare", "-rm", "true"]).returncode:
        pytest.skip("needs a mount namespace")

    def run(folder, *words, **environment):
        if run.is_mounted:
            done = folder.run(*words, **environment)
        else:
            refusing = partial(refuse, [KNOWN["unshare"]])
            done = folder._launch(subprocess.run, words, environment, preexec_fn=refusing, timeout=120)
        return done.returncode, done.stdout

    run.is_mounted = request.param == "mounted"
    return run


def task(script, **more):
    return DODO + f"def task_make():\n    return {dict(actions=[script], **more)}\n"


def reaching(kind, root):
    """A project whose output is src/value, reached by the work tree's absolute path."""
    read, usual = f"cat {root}/src/value", {"inputs": ["src"], "outputs": ["o"]}
    return {
        "command": {"rules/t.toml": shell("s", f"{read} >o", **usual)},
        "untraced": {"rules/t.toml": shell("s", f"{read} >o", **usual, trace=False)},
        "tool": {"rules/t.toml": shell("s", f"{read} >o", outputs=["o"], tools=[f"{root}/src"])},
        "task": {
            "rules/t.toml": shell("s", "cp ignored/made o", inputs=["ignored/made"], outputs=["o"]),
            "dodo.py": task(f"mkdir -p ignored; {read} >ignored/made", targets=["ignored/made"]),
        },
    }[kind]


@pytest.mark.parametrize("kind", ["command", "untraced", "tool", "task"])
def test_an_absolute_path_does_not_lead_a_base_into_the_work_tree(folder, doit, kind):
    folder.write(reaching(kind, folder.root) | {"src/value": "old"})
    commit(folder.root)
    if doit.is_mounted or kind != "task":
        assert doit(folder, "compare", "base=HEAD")[0] == 0
        shutil.rmtree(folder.root / "cache/store")
    folder.write({"src/value": "newer"})
    status, said = doit(folder, "compare", "base=HEAD")
    assert status == 1 and ("-old" if doit.is_mounted else "the work tree") in said
    folder.write({"src/value": "old"})
    folder.doit("build:t")
    assert folder.read("build/t/o") == "old"


def test_an_environment_and_a_remote_in_the_project_serve_the_base(folder, doit):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder.root / "ignored"], check=True)
    (next(folder.root.glob("ignored/lib/*/site-packages")) / "own.pth").write_text(f"{folder.root}/src")
    run = ["ignored/bin/python", "-B", "-c", "import mine; open('o', 'w').write(mine.V)"]
    folder.write(
        {"rules/t.toml": shell("s", "", run=run, inputs=["src"], outputs=["o"]), "src/mine.py": "V = 'old'"}
    )
    commit(folder.root)
    remote = {"IPUBUILD_REMOTE": str(folder.root / "target")}
    folder.doit("build:t", **remote)
    shutil.rmtree(folder.root / "cache/store")
    folder.write({"src/mine.py": "V = 'newer'"})
    status, said = doit(folder, "compare", "base=HEAD", **remote)
    assert status == 1 and ("-old" if doit.is_mounted else "mine.py in the work tree") in said
    (found,) = json.loads(folder.read("build/compare.json"))["targets"]
    assert not doit.is_mounted or found["base_stages_run"] == []


SECOND_BUILDS = [["compare", "base=HEAD"], ["repro:t"], ["report:t", "base=HEAD"]]


@pytest.mark.parametrize("words", SECOND_BUILDS, ids=lambda words: words[0])
@pytest.mark.parametrize("path", ["linked/x", "../beside/x", "ignored/x"])
def test_a_declared_target_behind_a_link_is_written_in_the_copy(folder, tmp_path, doit, words, path):
    script = (
        f"mkdir -p ignored; cp seed {path}; echo $IPUBUILD_CACHE_DIR >>{path}.by; cat {path} linked/other >in"
    )
    folder.write({"dodo.py": task(script, targets=[path, f"{path}.by", "in"]), "seed": "1"})
    folder.write(
        {"rules/t.toml": shell("s", "cp in o", inputs=["in"], outputs=["o"]), "../beside/other": "2"}
    )
    (folder.root / "linked").symlink_to(tmp_path / "beside")
    commit(folder.root)
    status, said = doit(folder, *words)
    assert status == 0 and "Permission" not in said, said
    assert folder.read(f"{path}.by") == "\n"


@pytest.mark.parametrize("words", SECOND_BUILDS[:2], ids=lambda words: words[0])
@pytest.mark.parametrize("when", ["task", "import"])
def test_nothing_else_real_can_be_written(folder, tmp_path, doit, words, when):
    paths = f"linked/x ../beside/x {tmp_path}/beside/x {folder.root}/seed ignored/lib/x .git/objects/x"
    script = f'[ "$IPUBUILD_CACHE_DIR" ] && for x in {paths}; do echo 1 >>$x; rm -f $x; done 2>&-; true'
    dodo = task(script) if when == "task" else task("true") + f"import os\nos.system({script!r})"
    folder.write({"dodo.py": dodo, "rules/t.toml": shell("s", "touch o", outputs=["o"], after=["make"])})
    folder.write({"../beside/x": "", "seed": "", "ignored/pyvenv.cfg": "", "ignored/lib/x": ""})
    (folder.root / "linked").symlink_to(tmp_path / "beside")
    commit(folder.root)
    (folder.root / ".git/objects/x").touch()
    status, said = doit(folder, *words)
    assert status == 0, said
    assert {folder.read(name) for name in ("../beside/x", "seed", "ignored/lib/x", ".git/objects/x")} == {""}


@pytest.mark.parametrize("words", SECOND_BUILDS[:2], ids=lambda words: words[0])
@pytest.mark.parametrize("writes", [False, True])
def test_an_ignored_folder_is_copied_only_for_a_task_that_writes_there(folder, doit, words, writes):
    folder.write({"ignored/big": "1", "target/big": "", "target/CACHEDIR.TAG": ""})
    inodes = {name: (folder.root / name).stat().st_ino for name in ("ignored/big", "target/big")}
    same = {
        name: f"[ ! -e {name} -o $(stat -Lc %%i {name} || echo 0) = {inode} ]"
        for name, inode in inodes.items()
    }
    script = "echo >>ignored/notes" if writes else same["ignored/big"]
    rule = shell("s", "cp ignored/big o", inputs=["ignored/big"], outputs=["o"], after=["make"])
    folder.write({"dodo.py": task(f"{script} && {same['target/big']}"), "rules/t.toml": rule})
    commit(folder.root)
    status, said = doit(folder, *words)
    assert status == 0, said
    assert ("Git ignores ignored, so the base was given today's" in said) == (words[0] == "compare")
    assert not writes or folder.read("ignored/notes") == "\n"


MAKEFILE = "ignored/o: ignored/a.o\n\tcp $< $@\nignored/a.o: a.c\n\tmkdir -p ignored; cp $< $@\n"


@needs("make")
@pytest.mark.parametrize("targets", [[], ["ignored/o"]])
@pytest.mark.parametrize("checkpoint", [None, "a.bin", "ignored/a.bin"])
def test_what_today_s_tasks_made_is_not_taken_for_the_base_s(folder, doit, targets, checkpoint):
    rule = shell(
        "s", "cp ignored/o o", inputs=["ignored/o", checkpoint or "a.c"], outputs=["o"], after=["make"]
    )
    folder.write({"dodo.py": task("make", targets=targets), "rules/t.toml": rule, "a.c": "old"})
    (folder.root / "Makefile").write_text(MAKEFILE)
    commit(folder.root)
    folder.write({"a.c": "newer", checkpoint or "notes": "", ".git/info/exclude": "*.bin"})
    status, said = doit(folder, "compare", "base=HEAD")
    assert status == 1 and "-old" in said, said


def test_a_base_runs_its_own_program_from_a_folder_of_the_project_on_path(folder, doit):
    rule = shell("s", "cp ignored/o o", inputs=["ignored/o"], outputs=["o"])
    dodo = task("mkdir -p ignored; uname >ignored/o", targets=["ignored/o"])
    folder.write({"dodo.py": dodo, "rules/t.toml": rule, "bin/uname": "#!/bin/sh\necho vendored"})
    (folder.root / "bin/uname").chmod(0o755)
    commit(folder.root)
    (folder.root / "bin/uname").unlink()
    assert (
        "-vendored" in doit(folder, "compare", "base=HEAD", PATH=f"{folder.root}/bin:{os.environ['PATH']}")[1]
    )


def test_a_checkpoint_that_a_submodule_ignores_reaches_the_base(folder, tmp_path):
    folder.write({"rules/t.toml": shell("s", "cp dep/ignored/w o", inputs=["dep/ignored/w"], outputs=["o"])})
    commit(folder.root)
    git(folder.root, *LOCAL, "submodule", "add", "-q", library(tmp_path / "library", ""), "dep")
    commit(folder.root)
    folder.write({"dep/ignored/w": ""})
    assert "Git ignores dep/ignored" in folder.doit("compare", "base=HEAD")


def test_a_compiler_that_was_built_by_hand_is_not_the_base_s(folder):
    folder.write({"target/cc": "", "target/CACHEDIR.TAG": ""})
    folder.write({"rules/t.toml": shell("s", "cp target/cc o", inputs=["target/cc"], outputs=["o"])})
    commit(folder.root)
    assert "A base is not given target/" in folder.doit("compare", "base=HEAD", status=1)


def test_a_base_keeps_its_own_folder_for_stages(folder, tmp_path):
    folder.write({"rules/t.toml": shell("s", "pwd >o", outputs=["o"])})
    commit(folder.root)
    folder.write({"cache/policy.toml": f"work = '{tmp_path}/work'"})
    assert "-/tmp/ipubuild-stage-" in folder.doit("compare", "base=HEAD", status=1)


def test_a_base_that_misses_its_own_lock_is_warned_of(chain):
    chain.doit("lock:t")
    chain.write({"in.txt": "b"})
    commit(chain.root)
    assert "warning: Built here, the base does not match its own rules/t.lock" in chain.doit(
        "compare", "base=HEAD"
    )


def library(path, text):
    path.mkdir(exist_ok=True)
    (path / "v.txt").write_text(text)
    commit(path)
    return f"file://{path}"


@pytest.mark.parametrize("then", ["stays", "moves", "goes"])
def test_a_shallow_clone_says_what_to_fetch(folder, tmp_path, then):
    folder.write(
        {"rules/t.toml": shell("s", "cat */v.txt >o", inputs=["*/v.txt"], outputs=["o"]), "a/v.txt": ""}
    )
    commit(folder.root)
    git(folder.root, *LOCAL, "submodule", "add", "-q", library(tmp_path / "library", "old"), "dep")
    commit(folder.root)
    library(tmp_path / "library", "newer")
    git(folder.root / "dep", "pull", "-q")
    for words in {"stays": [], "moves": [["mv", "dep", "other"]], "goes": [["rm", "-qf", "dep"]]}[then]:
        git(folder.root, *words)
    commit(folder.root)
    shallow = ["--depth=1", "--recurse-submodules", "--shallow-submodules"]
    git(tmp_path, *LOCAL, "clone", "-q", *shallow, f"file://{folder.root}", "clone")
    clone = Folder(tmp_path / "clone")
    for _ in "history", "submodule":
        said = clone.doit("compare", "base=HEAD~1", status=1)
        remedy = re.search(r"with `(git fetch --unshallow)`|Fetch it: (.*)", said)
        subprocess.run(remedy[1] or remedy[2], shell=True, cwd=clone.root, capture_output=True)
    assert "-old" in clone.doit("compare", "base=HEAD~1", status=1)


ATTRIBUTES = [
    "",
    "*.txt text eol=crlf",
    "*.txt ident",
    "a.txt export-ignore",
    "*.txt -text",
    "sub/* eol=crlf",
]


def change(chance, root, libraries):
    """Makes one change to a file, the attributes or the submodules."""
    mounted = [line.split()[1] for line in git(root, "submodule", "status").splitlines()]
    free = chance.choice(
        [f"src/{name}" for name in ("x", "y", "deep/z", "w") if f"src/{name}" not in mounted]
    )
    (root / free).parent.mkdir(exist_ok=True)
    kind = chance.choice(
        ["edit", "note", "attributes", "attributes", "add", "move", "bump", "remove"][: 8 if mounted else 5]
    )
    if kind in ("edit", "note"):
        (root / ("src/a.txt" if kind == "edit" else "notes")).write_text(f"$Id$ {chance.randrange(3)}\n")
    elif kind == "attributes":
        (root / chance.choice([".", "src"]) / ".gitattributes").write_text(chance.choice(ATTRIBUTES))
    elif kind == "add" and len(mounted) < 3:
        url = library(libraries / (name := f"lib{chance.getrandbits(32)}"), "$Id$\n")
        git(root, *LOCAL, "submodule", "add", "-q", "--name", name, url, free)
    elif kind == "move":
        git(root, "mv", chance.choice(mounted), free)
    elif kind == "bump":
        inner = root / chance.choice(mounted)
        source = libraries / git(inner, "remote", "get-url", "origin").strip().rpartition("/")[2]
        (source / ".gitattributes").write_text(chance.choice(ATTRIBUTES))
        library(source, f"$Id$ {chance.randrange(2)}\n")
        git(inner, "pull", "-q")
    elif kind == "remove":
        git(root, "rm", "-qf", chance.choice(mounted))
    git(root, "-c", "core.safecrlf=false", "add", "-A")
    commit(root)


@pytest.mark.parametrize("seed", range(int(os.environ.get("IPUBUILD_TEST_SEEDS", 3))))
def test_compare_agrees_with_two_fresh_clones(folder, tmp_path, seed):
    chance = random.Random(seed)
    script = "cat $(find src -name '*.txt' | sort) >o"
    folder.write({"rules/t.toml": shell("s", script, inputs=["src/**"], outputs=["o"])})
    folder.write({"src/a.txt": "$Id$\n", "src/sub/b.txt": "b\n"})
    commit(folder.root)
    for _ in range(8):
        change(chance, folder.root, tmp_path)

    def cloned(back):
        git(tmp_path, "clone", "-qn", folder.root, path := tmp_path / f"clone{back}")
        git(path, "checkout", "-q", f"HEAD~{back}")
        git(path, *LOCAL, "submodule", "update", "-q", "--init")
        (clone := Folder(path)).build()
        return clone

    # It has been through the whole history, so it knows the submodules that have gone.
    today = cloned(0)
    for gitdir in folder.root.glob(".git/modules/*"):
        if not (today.root / ".git/modules" / gitdir.name).exists():
            shutil.copytree(gitdir, today.root / ".git/modules" / gitdir.name)
    (today.root / ".git/info/attributes").write_text("*.txt eol=crlf")
    for back in chance.sample(range(1, 9), 3):
        base = cloned(back)
        is_same = shape(base.root / "build/t") == shape(today.root / "build/t")
        today.doit("compare", f"base=HEAD~{back}", status=int(not is_same))
        (found,) = json.loads(today.read("build/compare.json"))["targets"]
        assert found["files"]["o"]["base"] == file_digest(base.root / "build/t/o")


def test_a_revision_that_its_own_launcher_builds_gets_copies_of_ignored_folders(chain):
    launcher = "import runpy; open('ignored/x', 'w'); runpy.run_module('doit', run_name='__main__')"
    chain.write({"doitw": launcher, "constraints.txt": "ziglang==1", "ignored/x": "mine"})
    commit(chain.root)
    chain.write({"constraints.txt": "ziglang==2"})
    chain.doit("compare", "base=HEAD")
    assert chain.read("ignored/x") == "mine"
