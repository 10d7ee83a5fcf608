"""What a Python stage learns of the project and its libraries is in its key, or else the stage fails."""

import importlib
import os
import py_compile
import shutil
import sqlite3
import subprocess
import sys
import sysconfig
from contextlib import closing
from pathlib import Path

import pytest
from projects import DODO, Folder, install

from ipubuild import BuildError, File, Files, Stage, Target

START = """import glob, importlib.metadata, importlib.util, os
from pathlib import Path
HERE = Path(__file__).parent
"""


def result(folder, **args):
    folder.build(Target("t", {"o": Stage("t/s", "work:run", args)}))
    return folder.read("build/t/o")


def returning(expression, on_import=False):
    if on_import:
        return f"{START}SEEN = {expression}\ndef run(**_) -> str: return str(SEEN)"
    return f"{START}def run(data: Path = None) -> str: return str({expression})"


@pytest.mark.parametrize("on_import", [False, True])
@pytest.mark.parametrize(
    "expression",
    [
        "(HERE / '.data/x').exists()",
        "os.access(HERE / '.data/x', os.R_OK)",
        "os.path.lexists(f'{HERE}/.data/x')",
        "bool(os.listdir(HERE / '.data'))",
        "bool(glob.glob(f'{HERE}/.data/*'))",
        "any(files for _, _, files in os.walk(HERE / '.data'))",
    ],
)
def test_a_path_that_it_probes_or_lists_is_in_the_key(folder, expression, on_import):
    folder.write({"work.py": returning(expression, on_import)})
    (folder.root / ".data").mkdir()
    assert result(folder) == "False"
    folder.write({"unrelated": ""})
    assert (result(folder), folder.ran()) == ("False", set())
    folder.write({".data/x": ""})
    assert result(folder) == "True"
    assert ".data" in folder.reason("s")
    (folder.root / ".data/x").unlink()
    assert (result(folder), folder.ran()) == ("False", set())


@pytest.mark.parametrize("on_import", [False, True])
@pytest.mark.parametrize("way", ["HERE", "HERE.with_name('alias')"])
def test_a_file_in_a_hidden_folder_must_be_declared(folder, way, on_import):
    folder.write({"work.py": returning(f"({way} / '.config/x').read_text()", on_import), ".config/x": ""})
    folder.root.with_name("alias").symlink_to(folder.root)
    with pytest.raises(BuildError, match=r"opened .*\.config/x, which is not among its inputs"):
        result(folder)


@pytest.mark.parametrize(
    "expression",
    [
        "importlib.machinery.SourceFileLoader('x', f'{HERE}/sdk/x.py').get_code('x')",
        "(HERE / 'sdk/site-packages/x').read_text()",
        "(HERE / 'bin/../x.py').read_text()",
        "os.link(HERE / 'sdk/x.py', 'mine')",
        "__import__('sqlite3').connect(HERE / 'sdk/x.py')",
    ],
)
def test_a_file_must_be_declared_however_it_is_reached(folder, expression):
    folder.write({"work.py": returning(expression), "sdk/x.py": "", "sdk/site-packages/x": "", "x.py": ""})
    py_compile.compile(folder.root / "sdk/x.py")
    (folder.root / "bin").symlink_to("sdk/site-packages")
    with pytest.raises(BuildError, match=r"opened .*sdk/.*x.*, which is not among its inputs"):
        result(folder, data=File("x.py"))


@pytest.mark.skipif(not shutil.which("cc"), reason="there is no C compiler")
def test_a_shared_library_must_be_declared(folder):
    folder.write({"work.py": returning("bool(__import__('ctypes').CDLL(f'{HERE}/own.so'))")})
    subprocess.run(["cc", "-shared", "-xc", os.devnull, "-o", folder.root / "own.so"], check=True)
    with pytest.raises(BuildError, match=r"opened .*own\.so"):
        result(folder)
    assert result(folder, data=File("own.so")) == "True"


def test_a_source_that_it_reads_counts_with_its_comments(folder):
    for comment in "#a", "#b":
        folder.write({"work.py": comment + "\n" + returning("Path(__file__).read_text()[:2]")})
        assert result(folder) == comment


def test_a_dangling_link_counts_by_its_target(folder):
    folder.write({"work.py": returning("os.readlink(HERE / 'link')")})
    for target in "ab":
        (folder.root / "link").unlink(missing_ok=True)
        (folder.root / "link").symlink_to(target)
        assert result(folder) == target


def test_a_module_that_it_looks_for_is_in_the_key(folder):
    folder.write({"work.py": returning("bool(importlib.util.find_spec('extra'))")})
    assert result(folder) == "False"
    folder.write({"extra.py": ""})
    assert result(folder) == "True"
    (folder.root / "extra.py").unlink()
    assert result(folder) == "False"


def test_the_projects_own_version_is_in_the_key(folder):
    folder.write({"work.py": returning("importlib.metadata.version('mine')")})
    for version in "12":
        folder.write({"mine.egg-info/PKG-INFO": f"Name: mine\nVersion: {version}\n"})
        assert result(folder) == version


def test_a_listing_of_the_whole_project_comes_to_rest(folder):
    stage = "Stage('t/s', 'work:run', {'data': Files('.', ['**/*.c'])})"
    dodo = folder.read("dodo.py").replace("tasks()", f"tasks(Target('t', {{'o': {stage}}}))")
    folder.write({"dodo.py": f"from ipubuild import *{dodo}", "a.c": ""})
    folder.write({"work.py": returning("len(list(data.rglob('*.c')))")})
    for _ in range(3):
        folder.doit("build:t")
    assert (folder.read("build/t/o"), folder.ran()) == ("1", set())


def test_a_file_that_it_failed_to_open_must_stay_absent(folder):
    work = f"{START}def run() -> str:\n try: return (HERE / 'x').read_text()\n except OSError: return 'none'"
    folder.write({"work.py": work})
    assert result(folder) == "none"
    folder.write({"x": ""})
    with pytest.raises(BuildError, match="not among its inputs"):
        result(folder)


def test_what_lies_beside_an_input_depends_on_where_that_is(folder):
    folder.write(
        {"work.py": returning("data.with_name('beside').exists()"), "a/x": "", "b/x": "", "b/beside": ""}
    )
    assert [result(folder, data=File(name)) for name in ("a/x", "b/x")] == ["False", "True"]


def test_a_declared_folder_outside_the_project_is_watched_too(folder):
    folder.write({"work.py": returning("len(os.listdir(data))"), "../data/a.txt": ""})
    assert result(folder, data=Files("../data", ["*.txt"])) == "1"
    folder.write({"../data/b.dat": ""})
    assert result(folder, data=Files("../data", ["*.txt"])) == "2"


def test_a_path_that_changes_under_it_gives_no_hit(folder):
    folder.write({"work.py": returning("[(HERE / 'x').exists(), os.system(f'rm -f {HERE}/x')][0]")})
    for _ in range(2):
        folder.write({"x": ""})
        assert (result(folder), folder.ran()) == ("True", {"s"})


def test_a_fresh_clone_finds_the_result_only_if_it_sees_the_same(tmp_path, monkeypatch):
    (tmp_path / "remote").mkdir()
    monkeypatch.setenv("IPUBUILD_REMOTE", str(tmp_path / "remote"))
    first, same, other = (
        Folder(tmp_path / name, {"work.py": returning("(HERE / 'x').exists()")}) for name in "abc"
    )
    other.write({"x": ""})
    assert [result(clone) for clone in (first, same, other)] == ["False", "False", "True"]
    assert same.rows["s"]["outcome"] == "remote"


def test_a_file_that_is_read_on_import_is_read_again_for_each_stage(folder):
    folder.write({"work.py": returning("(HERE / 'x').read_text()", on_import=True)})
    with folder.open() as context:
        for text in "old", "new":
            folder.write({"x": text})
            assert context.engine.load(Stage(text, "work:run", {"x": File("x")}), str) == text


@pytest.fixture(params=["../site-packages", "vendor"])
def site(request, folder, monkeypatch):
    (site := (folder.root / request.param).resolve()).mkdir()
    monkeypatch.setattr(sys, "path", [*sys.path, str(site)])
    return site


@pytest.mark.parametrize(
    "way, requires",
    [
        ("import outer", ["Inner (>=1)"]),
        ("import outer", ["inner; extra == 'fast'"]),
        ("outer = importlib.import_module('outer')", []),
    ],
)
def test_a_library_counts_by_its_files_however_it_is_reached(folder, site, way, requires):
    install(site, "outer", "1", "from inner import VALUE", requires)
    folder.write({"work.py": f"{START}def run() -> str:\n {way}\n return outer.VALUE"})
    for version, text in ("1", "a"), ("2", "b"), ("2", "c"):
        install(site, "inner", version, f"VALUE = {text!r}")
        assert result(folder) == text
    assert "library changed: inner" in folder.reason("s")
    install(site, "inner", "2", "VALUE = 'c'")
    install(site, "unused", "1", "")
    assert (result(folder), folder.ran()) == ("c", set())


@pytest.mark.parametrize(
    "expression",
    [
        "__import__('outer').HAS_EXTRA",
        "any(importlib.metadata.distributions(name='Extra'))",
        "bool(importlib.metadata.entry_points(group='passes'))",
    ],
)
def test_a_library_that_was_sought_counts_when_it_arrives(folder, site, expression):
    install(site, "outer", "1", "try: import extra; HAS_EXTRA = True\nexcept ImportError: HAS_EXTRA = False")
    folder.write({"work.py": returning(expression)})
    assert result(folder) == "False"
    assert (result(folder), folder.ran()) == ("False", set())
    install(site, "extra", "1", "")
    (site / "extra-1.dist-info/entry_points.txt").write_text("[passes]\nfold = extra\n")
    importlib.invalidate_caches()
    assert result(folder) == "True"


def test_a_declared_library_brings_its_requirements(folder, site):
    install(site, "outer", "1", "", ["inner", "absent"])
    folder.write({"work.py": returning("1")})
    for version in "12":
        install(site, "inner", version, "")
        assert folder.build(Target("t", {"o": Stage("t/s", "work:run", libraries=["Outer"])})) == {"s"}


def test_a_library_may_read_its_own_files(folder, site):
    install(
        site, "mine", "1", "from pathlib import Path\nVALUE = Path(__file__).with_suffix('.txt').read_text()"
    )
    (site / "mine.txt").write_text("data")
    py_compile.compile(site / "mine.py")
    folder.write({"work.py": "import mine\ndef run() -> str: return mine.VALUE"})
    assert result(folder) == "data"


def test_an_upgrade_during_a_build_keeps_nothing(folder, site):
    install(site, "mine", "1", "VALUE = 'old'")
    folder.write({"work.py": "def run(n: int) -> str:\n import mine\n return mine.VALUE"})
    with folder.open() as context:
        context.engine.ensure(Stage("first", "work:run", {"n": 1}))
        shutil.rmtree(site / "__pycache__", ignore_errors=True)
        install(site, "mine", "2", "VALUE = 'new'")
        with pytest.raises(BuildError, match="The library mine changed while it ran"):
            context.engine.ensure(Stage("second", "work:run", {"n": 2}))


def history(folder, change, **settings):
    """Builds twice before a change and twice after, and returns the two results."""
    target, results = Target("t", {"o": Stage("t/s", "work:run", **settings)}), []
    for step in lambda: None, change:
        step()
        assert [folder.build(target), folder.build(target)] == [{"s"}, set()]
        results.append(folder.read("build/t/o"))
    return results


FORKED = "__import__('multiprocessing').Pool(1).apply"


@pytest.mark.parametrize("on_import", [False, True])
@pytest.mark.parametrize(
    "expression",
    [
        "os.environ.get('MODE')",
        "os.getenv('MODE')",
        "os.environb.get(b'MODE', b'None').decode()",
        "'MODE' in os.environ and __import__('subprocess').getoutput('echo $MODE') or None",
        "os.path.expandvars('$MODE').replace('$MODE', 'None')",
        "os.environ.pop('MODE', None)",
    ],
)
def test_a_variable_that_it_asks_for_is_given_and_is_in_the_key(folder, monkeypatch, expression, on_import):
    folder.write({"work.py": returning(expression, on_import)})
    assert history(folder, lambda: monkeypatch.setenv("MODE", "hush-hush")) == ["None", "hush-hush"]
    assert folder.reason("s") == "unchanged"
    monkeypatch.setenv("OTHER", "1")
    assert (result(folder), folder.ran()) == ("hush-hush", set())
    manifests = [file.read_text().partition('"outputs"')[0] for file in folder.store.glob("records/*/*")]
    assert not any("hush-hush" in text for text in manifests)


def test_a_forked_child_may_ask_too(folder, monkeypatch):
    folder.write({"work.py": returning(f"{FORKED}(os.getenv, ['MODE'])")})
    assert history(folder, lambda: monkeypatch.setenv("MODE", "a")) == ["None", "a"]


@pytest.mark.parametrize(
    "expression",
    [
        "__import__('subprocess').getoutput('echo $MODE') or None",
        "dict(os.environ).get('MODE')",
        "__import__('ctypes').CDLL(None).getenv(b'MODE') or None",
    ],
)
def test_all_else_has_only_the_declared_variables(folder, monkeypatch, expression):
    folder.write({"work.py": returning(f"({expression}) is not None")})
    monkeypatch.setenv("MODE", "a")
    assert result(folder) == "False"
    folder.build(Target("t", {"o": Stage("t/s", "work:run", env=["MODE"])}))
    assert folder.read("build/t/o") == "True"


def test_the_home_folder_counts_only_if_it_is_asked_for(folder, monkeypatch, tmp_path):
    folder.write({"work.py": returning("Path.home()")})
    assert history(folder, lambda: monkeypatch.setenv("HOME", str(tmp_path)))[1] == str(tmp_path)
    folder.write({"work.py": returning("os.environ.copy()['HOME']")})
    assert "ipubuild-stage" in result(folder)
    monkeypatch.setenv("HOME", "/")
    assert (result(folder), folder.ran())[1] == set()


@pytest.mark.parametrize(
    "expression, file",
    [
        ("(HERE.parent / 'x').read_text()", "../x"),
        ("__import__('numpy').fromfile(HERE.parent / 'x', 'S3')[0].decode()", "../x"),
        ("__import__('subprocess').getoutput(f'cat {HERE}/x')", "x"),
        (f"{FORKED}(Path.read_text, [HERE / 'x'])", "x"),
        ("os.read(os.open('x', 0, dir_fd=os.open(HERE.parent, 0)), 9).decode()", "../x"),
    ],
)
@pytest.mark.parametrize("on_import", [False, True])
def test_what_it_or_its_children_read_elsewhere_is_in_the_key(folder, expression, file, on_import):
    if on_import and FORKED in expression:
        pytest.skip("a pool cannot unpickle while its module is being imported")
    folder.write({"work.py": returning(expression, on_import), file: "old"})
    assert history(folder, lambda: folder.write({file: "new"})) == ["old", "new"]


def test_compiled_code_must_declare_a_file_of_the_project(folder):
    folder.write(
        {"work.py": returning("__import__('ctypes').CDLL(None).open(bytes(HERE / 'x'), 0)"), "x": ""}
    )
    with pytest.raises(BuildError, match=r"opened .*/x, which is not among its inputs"):
        result(folder)


def test_later_stages_inherit_what_the_import_read(folder, monkeypatch):
    folder.write(
        {"work.py": returning("(HERE.parent / 'x').read_text() + os.environ['MODE']", on_import=True)}
    )
    target = Target("t", {name: Stage(name, "work:run", {"n": ord(name)}) for name in "abc"})
    for text, mode in "xa", "ya", "yb":
        folder.write({"../x": text})
        monkeypatch.setenv("MODE", mode)
        assert [len(folder.build(target, jobs=1)) for _ in range(2)] == [3, 0]
        assert {folder.read(f"build/t/{name}") for name in "abc"} == {text + mode}


@pytest.mark.parametrize(
    "code, owner", [('"{}"', "tool"), ('def f():\n "{}"', "tool.f"), ('class C: "{}"', "tool.C")]
)
def test_a_docstring_is_in_the_key(folder, code, owner):
    folder.write({"work.py": "import tool\n" + returning(f"{owner}.__doc__"), "tool.py": code.format("old")})
    assert history(folder, lambda: folder.write({"tool.py": code.format("new")})) == ["old", "new"]


@pytest.mark.parametrize("way", ["import mine", "mine = importlib.import_module('mine')"])
def test_an_edit_to_an_installed_library_is_in_the_key(folder, site, way):
    install(site, "mine", "1", "VALUE = 'old'")
    os.utime(site / "mine.py", (0, 0))
    os.utime(site / "mine-1.dist-info/RECORD", (1, 1))
    folder.write({"work.py": f"{START}def run() -> str:\n {way}\n return mine.VALUE"})
    assert history(folder, lambda: (site / "mine.py").write_text("VALUE = 'new'")) == ["old", "new"]


def test_a_teammate_with_other_paths_shares_a_numpy_function_and_the_compiler_s_stages(tmp_path):
    """Each has a virtual environment, which borrows these tests' libraries by links."""
    (tmp_path / "remote").mkdir()
    work = """
        import numpy as np, pathlib, subprocess
        def run() -> float:
            assert not pathlib.Path(__file__).resolve().with_name("absent").exists()
            subprocess.run(["true"])
            return float(np.linalg.norm(np.fft.fft(np.random.default_rng(0).random(8))))
    """
    ran = []
    for name in "ann", "bo/deeper":
        folder = Folder(tmp_path / name / "checkout", {"work.py": work})
        target = "ipubuild.Target('f', {'o': ipubuild.Stage('f/s', 'work:run')})"
        rule = Path(__file__).parents[2].joinpath("rules/mlp.toml").read_text()
        folder.write({"dodo.py": DODO.replace("tasks()", f"tasks({target})"), "rules/mlp.toml": rule})
        subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / name / "env"], check=True)
        (site,) = (tmp_path / name).glob("env/lib/*/site-packages")
        for each in Path(sysconfig.get_path("purelib")).iterdir():
            if each.name.startswith("numpy"):
                shutil.copytree(each, site / each.name)
            else:
                (site / each.name).symlink_to(each)
        environment = {"HOME": str(tmp_path / name), "IPUBUILD_REMOTE": str(tmp_path / "remote")}
        environment["PATH"] = f"{tmp_path / name}/env/bin:{os.environ['PATH']}"
        doit = ["python", "-m", "doit", "build:f", "build:mlp"]
        said = subprocess.check_output(doit, cwd=folder.root, env=os.environ | environment, text=True)
        ran.append([line for line in said.splitlines() if line.startswith("run ")])
    assert len(ran[0]) > 10 and not ran[1]


def test_a_folder_that_it_adds_to_python_s_path_is_traced(folder):
    search = "__import__('sys').path.append(f'{HERE.parent}/sdk') or bool(importlib.util.find_spec('plug'))"
    folder.write({"work.py": returning(search), "../sdk/other": ""})
    assert history(folder, lambda: folder.write({"../sdk/plug.py": ""})) == ["False", "True"]


def test_a_second_work_tree_that_is_led_back_to_the_first_gets_no_stale_hit(tmp_path, monkeypatch):
    (tmp_path / "remote").mkdir()
    monkeypatch.setenv("IPUBUILD_REMOTE", str(tmp_path / "remote"))
    work = returning(f"__import__('subprocess').getoutput('cat $(cat {tmp_path}/link.pth)')")
    first, second = (Folder(tmp_path / name, {"work.py": work, "x": "old"}) for name in ("one", "two"))
    (tmp_path / "link.pth").write_text(f"{first.root}/x")
    assert result(first) == "old"
    first.write({"x": "new"})
    assert result(second) == "new"


def test_a_database_may_make_its_journal_beside_it(folder):
    with closing(sqlite3.connect(folder.root / "d.db")) as database:
        database.execute("pragma journal_mode = wal")
    work = """
        import contextlib, pathlib, sqlite3
        def run(data: pathlib.Path) -> int:
            with contextlib.closing(sqlite3.connect(data)) as database:
                return len(database.execute("select * from sqlite_master").fetchall())
    """
    folder.write({"work.py": work})
    assert result(folder, data=File("d.db")).isdecimal()
    assert (result(folder, data=File("d.db")), folder.ran())[1] == set()


def test_a_child_that_has_the_project_on_its_path_runs_once(folder):
    child = "__import__('subprocess').getoutput(f'python -B {HERE}/child.py')"
    folder.write({"work.py": returning(child), "child.py": "import json; print(1)"})
    assert [(result(folder), folder.ran()) for _ in range(2)] == [("1", {"s"}), ("1", set())]


def test_a_file_beside_the_store_is_traced(folder, tmp_path, monkeypatch):
    monkeypatch.setenv("IPUBUILD_CACHE_DIR", str(tmp_path))
    folder.write({"work.py": returning("(HERE.parent / 'x').read_text()"), "../x": "old"})
    assert history(folder, lambda: folder.write({"../x": "new"})) == ["old", "new"]
