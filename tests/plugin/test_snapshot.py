"""The quick no-op. tests/histories.py also checks it against a full keying, in random histories."""

import itertools
import json
import os
import shutil
import sys
import time
from contextlib import closing
from pathlib import Path

import onnx
import pytest
from checkpoints import save_siglip
from onnx_models import encoder
from projects import CHAIN, DODO, Folder, chain_output, install, shell

import ipubuild
from ipubuild.core.plugin.snapshot import LIFETIME
from ipubuild.core.processes.programs import Programs
from ipubuild.core.processes.supervisor import Setup
from ipubuild.init import init

pytestmark = pytest.mark.new_processes  # They tell a quick no-op by what it has imported.
TELLS = """
import atexit, sys
atexit.register(lambda: print("in full" if "ipubuild.core.engine.build" in sys.modules else "quickly"))
"""
OWN = """
from ipubuild import *
DOIT_CONFIG = doit_config()

class Own(Compiler):
    def target(self, name, rule, root, given):
        return Target(name, {{"out": (root / "in.txt").read_bytes()}})

def member(key, entry):
    return Stage(f"t/each/{{key}}", "work:echo", {{"text": open("in.txt").read()}})

def task_ipubuild():
    return tasks({})
"""
WORK = """
def echo(text: str) -> str:
    return text

def one() -> dict[str, int]:
    return {"out": 1}
"""


def build(folder, *words, **options):
    """Says whether it was quick. A file that has only just been written cannot be vouched for."""
    time.sleep(0.06)
    return folder.doit(*words or ["build:t"], **options).endswith("quickly\n")


def once_built(chain):
    """This is no fixture, as pytest changes the environment after those."""
    chain.write({"dodo.py": TELLS + DODO})
    assert not build(chain)
    return chain


@pytest.mark.parametrize("trace", [True, False])
def test_it_follows_a_build_and_says_and_writes_what_a_full_no_op_does(chain, trace):
    judge = shell("judge", "echo fine", needs=["twice"], pool="verdict", trace=trace)
    chain.write({"rules/t.toml": CHAIN + judge})
    built = once_built(chain)
    quick, report = built.doit("build:t").splitlines(), built.read("build/last-run.json")
    shutil.rmtree(built.root / "build/.snapshots")
    full = built.doit("build:t").splitlines()
    assert (quick.pop(), full.pop()) == ("quickly", "in full")
    assert quick[0].startswith("t/judge: passed") and quick[:-1] == full[:-1]
    assert quick[-1].partition(", in ")[0] == full[-1].partition(", in ")[0]
    assert json.loads(report) == json.loads(built.read("build/last-run.json"))


@pytest.mark.parametrize("trace", [True, False])
def test_a_failure_in_another_checkout_of_the_store_overturns_its_pass(tmp_path, trace):
    rule = shell("judge", "test -z $FLAKE", pool="verdict", trace=trace, secrets=["FLAKE"])
    files = {"rules/t.toml": rule, "cache/policy.toml": f'store = "{tmp_path}/store"'}
    ours, theirs = (once_built(Folder(tmp_path / name, files)) for name in ("ours", "theirs"))
    assert build(ours)
    theirs.doit("-a", "build:t", status=1, FLAKE="for-sure")
    assert "t/judge: FAILED" in ours.doit("build:t", status=1)


def replace_record(folder):
    record = next(folder.store.glob(f"records/*/{folder.rows['twice']['key']}"))
    record.write_bytes(record.read_bytes()[:-1] + b"?")


def damage_snapshot(folder):
    (file,) = folder.root.glob("build/.snapshots/[!.]*")
    file.write_text(file.read_text().replace("in.txt", "on.txt"))


def age_snapshot(folder):
    os.utime(*folder.root.glob("build/.snapshots/[!.]*"), (0, time.time() - LIFETIME))


@pytest.mark.parametrize(
    "change, ran",
    [
        (lambda folder: folder.write({"in.txt": "A"}), {"upper"}),
        (lambda folder: folder.write({"rules/t.toml": CHAIN.replace("cat upper", "cat  upper")}), {"twice"}),
        (lambda folder: folder.write({"cache/policy.toml": 'salt = "2"'}), {"upper", "twice"}),
        (lambda folder: (folder.root / "build/t/out").unlink(), set()),
        (lambda folder: folder.doit("forget", "t/twice"), {"twice"}),
        (lambda folder: shutil.rmtree(folder.store), {"upper", "twice"}),
        (lambda folder: (folder.store / "sessions/killed").mkdir(), set()),
        (lambda folder: folder.store.parent.chmod(0o700), set()),
        (lambda folder: folder.write({"new.py": ""}), set()),
        (replace_record, {"twice"}),
        (damage_snapshot, set()),
        (age_snapshot, set()),
    ],
)
def test_any_change_makes_a_full_build_and_a_new_snapshot(chain, change, ran):
    built = once_built(chain)
    change(built)
    assert not build(built) and built.ran() == ran
    assert build(built) and built.read("build/t/out") == chain_output("a")


def test_the_command_and_its_environment_count(chain):
    built = once_built(chain)
    assert not build(built, "-a", "build:t") and built.ran() == {"upper", "twice"}
    assert [build(built, "build:t", MODE="1") for _ in range(2)] == [False, True]
    assert [build(built, "build") for _ in range(2)] == [False, True]
    built.write({"rules/u.toml": CHAIN})
    assert not build(built, "build") and built.read("build/u/out") == chain_output("a")
    built.doit("ignore", "build:t")
    assert "did not run" in built.doit("build", status=1)


@pytest.mark.parametrize("words", ["-a build:t", "lock:t gate", "repro:t", "-r zero build:t", "explain:t"])
def test_only_a_plain_build_uses_it(chain, words):
    built = once_built(chain)
    saved = list(built.root.glob("build/.snapshots/[!.]*"))
    assert not build(built, *words.split())
    assert list(built.root.glob("build/.snapshots/[!.]*")) == saved


def test_it_renews_the_life_of_results_and_leads(chain):
    built = once_built(chain)
    for record in (records := list(built.store.glob("records/*/*"))):
        os.utime(record, (1, 1))
    assert build(built)
    assert len(records) == 4 and all(record.stat().st_mtime > 1 for record in records)


def test_a_warning_is_repeated(folder):
    rule = shell("s", "cat extra >out; true", outputs=["out"])
    folder.write({"dodo.py": TELLS + DODO, "rules/t.toml": rule, "extra": ""})
    assert not build(folder)
    assert "looked for extra" in folder.doit("build:t")


def test_an_ordinary_task_that_the_build_needs_is_never_passed_over(folder):
    entries = {"actions": ["cp first in.txt"], "file_dep": ["first"], "targets": ["in.txt"]}
    task = f"def task_write():\n    return {entries}\n"
    folder.write({"dodo.py": TELLS + DODO + task, "rules/t.toml": CHAIN, "first": "a"})
    assert not any(build(folder) for _ in range(3))
    folder.write({"first": "b"})
    assert not build(folder) and folder.read("build/t/out") == chain_output("b")


@pytest.mark.parametrize(
    "arguments, is_quick",
    [
        ('Target("t", {"out": Stage("t/s", "work:echo", {"text": open("in.txt").read()})})', True),
        ('Target("t", Family("t/each", Stage("t/s", "work:one"), member))', False),
        ("compilers=[Own()]", False),
    ],
)
def test_what_a_dodo_s_own_code_reads_is_not_missed(folder, arguments, is_quick):
    folder.write({"dodo.py": TELLS + OWN.format(arguments), "work.py": WORK, "in.txt": "a"})
    folder.write({"rules/t.toml": ""} if "Own" in arguments else {})
    assert [build(folder), build(folder)] == [False, is_quick]
    folder.write({"in.txt": "b"})
    assert not build(folder) and folder.read("build/t/out") == "b"


def every_kind_of_rule(folder, top):
    list(init(folder.root))
    save_siglip(folder.root / "tiny")
    onnx.save(encoder(), folder.root / "m.onnx", save_as_external_data=True, location="m.data")
    install(top / "site", "outer", "1", "VALUE = 'v'")
    small = 'precision = "fp16"\ntiles = 8\n'
    files = {"inputs": ["src", "*.txt"], "optional": ["absent"], "exclude": ["src/skipped"]}
    rule = shell("all", f"(ls . {top}/sdk; cat src/*/* {top}/sdk/h; true) >out", outputs=["out"], **files)
    rule += shell("blind", "true >b", outputs=["b"], trace=False, tools=[f"{top}/sdk"], cpu=True, **files)
    rule += shell(
        "each", "mkdir -p o; cp {file} o/{stem}", foreach="*.txt", outputs=["o/{stem}"], targets=["mlp"]
    )
    rule += (
        f'[stage.named]\nrun = ["tool"]\noutputs = ["n"]\nscratch = "s"\ntools = {{ sdk = "{top}/sdk" }}\n'
    )
    rule += shell("judge", "test -e out", needs=["all"], pool="verdict", subject=["out"])
    target = (
        'Target("py", {"out": Stage("py/s", "own.work:read", {"data": Files("src"), "tool": Tool("sh")})})'
    )
    folder.write(
        {
            "dodo.py": OWN.format(target),
            "own/work.py": "import outer\ndef read(data, tool) -> str:\n    return outer.VALUE",
            "rules/tiny.toml": f'model = "tiny"\n{small}',
            "rules/m.toml": f'onnx = "m.onnx"\n{small}',
            "rules/t.toml": rule,
            "../sdk/bin/tool": "#!/bin/sh\necho >n",
        }
        | dict.fromkeys(["a.txt", "src/deep/c", "src/skipped/d", "../sdk/h"], "")
    )
    (top / "sdk/bin/tool").chmod(0o755)
    (folder.root / "src/link").symlink_to("deep")


def test_the_kernel_sees_a_full_no_op_look_at_nothing_that_its_snapshot_lacks(folder, tmp_path):
    every_kind_of_rule(folder, tmp_path)
    variables = {"PYTHONPATH": str(tmp_path / "site"), "PATH": f"{tmp_path}/sdk/bin:{os.environ['PATH']}"}
    build(folder, "build", **variables)
    shutil.rmtree(folder.root / "build/.snapshots", ignore_errors=True)
    words, setup = [sys.executable, "-m", "doit", "build"], Setup(is_traced=True)
    with closing(Programs()) as programs:
        ending = programs.run(words, folder.root, os.environ | variables, tmp_path / "log", setup=setup)
    assert ending.code == 0 and " ran" not in (tmp_path / "log").read_text()

    (file,) = folder.root.glob("build/.snapshots/[!.]*")
    asked, listed = set(), {str(tmp_path / "site")}
    notes = json.loads(file.read_text().splitlines()[1])[2]
    for probe, *arguments in (each.split("\0") for _, answers in notes.values() for each in answers):
        paths = [Path(folder.root, each) for each in arguments[:1]]
        paths = [Path(each, arguments[0]) for each in arguments[1].split(":")] if probe == "which" else paths
        forms = [(each, each.parent.resolve() / each.name, each.resolve()) for each in paths]
        for path in itertools.chain(*forms):
            asked.update(map(str, [path, *path.parents]))
            listed.update([str(path)] if probe in ("entries", "names") else [])
    # Python lists a folder that it imports from. The rest is bookkeeping, or is named by its content.
    package = str(Path(ipubuild.__file__).parent)
    own = (
        "/.snapshots",
        "last-run.json",
        "/sessions/",
        "/gate.lock",
        "/v1/usage",
        "/v1/locks",
        "/v1/blobs",
        ".pyc",
    )
    own += (
        "__pycache__",
        "/__init__.",
        "/pyvenv.cfg",
        "/pyproject.toml",
        "/doit.cfg",
        "/entry_points.txt",
        "/dodo.py",
    )

    def unknown(paths, known):
        inside = (path for path in paths - known if path.startswith((str(tmp_path), package)))
        return {path for path in inside if not any(part in path for part in own)}

    assert f"{package}/ipu/kernels/tile.h" in ending.accesses.read
    assert sorted(unknown(ending.accesses.examined, asked)) == []
    assert not {path for path in unknown(ending.accesses.listed, listed) if not path.startswith(package)} - {
        str(folder.root)
    }


def test_the_shell_s_own_variables_count_only_for_a_stage_that_asks_for_them(chain):
    built = once_built(chain)
    assert build(built, OLDPWD="/elsewhere", SHLVL="9")
    built.write({"rules/t.toml": shell("s", "echo $OLDPWD >out", outputs=["out"], env=["OLDPWD"])})
    for folder in "/usr", "/etc":
        assert not build(built, OLDPWD=folder) and built.read("build/t/out") == f"{folder}\n"


def test_a_package_that_comes_to_hide_a_library_s_module_is_in_the_key(folder, tmp_path):
    target = 'Target("t", {"out": Stage("t/s", "work:value")})'
    work = "import outer\ndef value() -> str:\n    return outer.VALUE"
    folder.write({"dodo.py": OWN.format(target), "work.py": work})
    install(tmp_path / "site", "outer", "1", "VALUE = 'installed'")
    for value in "installed", "added", "edited":
        folder.write({} if value == "installed" else {"../site/outer/__init__.py": f"VALUE = {value!r}"})
        build(folder, PYTHONPATH=str(tmp_path / "site"))
        assert folder.read("build/t/out") == value
