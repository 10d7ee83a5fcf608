"""Stages that are Python functions."""

import os
import platform
import py_compile
import sys
from pathlib import Path

import pytest
from projects import DODO

from ipubuild import BuildError, Built, Family, File, Files, Memo, Stage, Target, Unkeyed
from ipubuild.core.declare.inputs import Function, Sections
from ipubuild.core.key.syntax import analyse

WORK = """
import helper

def scale(number: int) -> str:
    return str(number * helper.FACTOR)
"""


def target(function, **args):
    return Target("t", {"out": Stage("t/s", function, args)})


def test_code_is_keyed_on_what_it_does_and_on_all_that_it_imports(folder):
    shout = "def shout(text: str) -> str:\n    return text + '!'"
    folder.write({"work.py": WORK, "helper.py": "FACTOR = 2", "other.py": shout, "unused.py": ""})

    def build(number=3):
        first = Stage("t/first", "work:scale", {"number": number})
        return folder.build(Target("t", {"out": Stage("t/second", "other:shout", {"text": first})}))

    assert build() == {"first", "second"}
    folder.write({"helper.py": "# Words.\n\nFACTOR = (\n    2  # More.\n)", "unused.py": "A = 1"})
    assert build() == set()
    folder.write({"helper.py": "FACTOR = 1 + 1"})
    assert build() == {"first"}
    assert folder.reason("first") == "code changed: helper.py"
    assert build(4) == {"first", "second"}
    assert folder.reason("first") == "option changed: number (3 -> 4)"
    assert folder.read("build/t/out") == "8!"


def test_code_that_differs_has_another_fingerprint():
    sources = ["a = 1", "a = 1.0", "a = True", "a = '1'", "a = b'1'", "a = [1]", "a = (1,)", "a = None"]
    sources += ["a = ...", "a = 'Name'", "a = Name", "f(a, b)", "f(a)(b)", "f(a=b)", "{**a}", "{None: a}"]
    sources += ["if a: b\nc", "if a: b; c", "if a: b\nelse: c", "a + b", "a - b", "a[:1]", "a[1:]"]
    assert len({analyse(source.encode(), Path("m.py"), "").fingerprint for source in sources}) == len(sources)


def test_a_name_that_two_scopes_import_leads_to_both_modules():
    source = b"def f():\n from a import x\n return x.one\ndef g():\n from b import x\n return x.two"
    assert {"a.x.one", "b.x.two"} <= set(analyse(source, Path("m.py"), "").imports)


def test_a_very_long_expression_has_a_fingerprint():
    one, other = (analyse(f"a = {first}{' + 1' * 900}".encode(), Path("m.py"), "") for first in (1, 2))
    assert one.fingerprint != other.fingerprint


@pytest.mark.new_processes
def test_a_stale_pyc_is_not_run(folder):
    folder.write({"work.py": WORK, "helper.py": "FACTOR = 2"})
    helper = folder.root / "helper.py"
    py_compile.compile(helper)
    before = helper.stat()
    helper.write_text("FACTOR = 5")
    os.utime(helper, ns=(before.st_atime_ns, before.st_mtime_ns))
    folder.build(target("work:scale", number=3))
    assert folder.read("build/t/out") == "15"


def test_a_stage_depends_only_on_the_public_names_that_it_uses(folder):
    folder.write({"work.py": "from ipubuild import progress\ndef run(): pass"})
    with folder.open() as context:
        sources = context.engine.resolve(Function("work:run")).sources
    assert "ipubuild.core.declare.results" in sources
    assert "ipubuild.core.engine.build" not in sources


def test_a_stage_may_search_the_path_for_a_distribution(folder, monkeypatch):
    monkeypatch.chdir(folder.root)
    monkeypatch.setattr(sys, "path", [*sys.path, "__editable__.other.finder.__path_hook__"])
    work = "import importlib.metadata as m\ndef run() -> int: return len(list(m.distributions(name='none')))"
    folder.write({"work.py": work})
    folder.build(target("work:run"))
    assert folder.read("build/t/out") == "0"


FAULTY = """
import importlib, os, signal, sys
from pathlib import Path

def reads(root: str, _=None) -> str:
    return Path(root[::-1], "secret.txt").read_text()

def imports() -> int:
    return importlib.import_module("helper").FACTOR

def edits(file: Path) -> str:
    file.write_text("changed")
    return file.read_text()

def edits_code(root: str) -> int:
    Path(root, "late.py").write_text("VALUE = 2")
    import late
    return late.VALUE

def dies() -> None:
    os.kill(os.getpid(), signal.SIGKILL)

def loses_its_supervisor() -> None:
    os.kill(os.getppid(), signal.SIGKILL)

def exits() -> None:
    sys.exit(0)

def raises() -> None:
    print("last words")
    raise KeyError("what")

def returns() -> object:
    return object()
"""


def test_a_package_that_imports_its_modules_by_name_is_keyed_on_all_of_them(folder):
    table = """
        from importlib import import_module

        def of(name: str) -> int:
            return import_module(f"{__package__}.{name}").VALUE
    """
    folder.write({"table/__init__.py": table, "table/one.py": "VALUE = 1", "table/notes.txt": ""})
    target = Target("t", {"o": Stage("t/value", "table:of", {"name": "one"})})
    for files, ran, value in [
        ({}, {"value"}, "1"),
        ({"table/notes.txt": "more", "table/one.py": "VALUE = 1  # Still."}, set(), "1"),
        ({"table/one.py": "VALUE = 2"}, {"value"}, "2"),
        ({"table/two.py": ""}, {"value"}, "2"),
    ]:
        folder.write(files)
        assert (folder.build(target), folder.read("build/t/o")) == (ran, value)


@pytest.mark.new_processes
def test_a_stage_that_breaks_the_rules_fails_and_nothing_is_kept(folder):
    files = {"secret.txt": "", "in.txt": "", "helper.py": "FACTOR = 2", "late.py": "VALUE = 1"}
    folder.write({"faulty.py": FAULTY} | files)
    cases = [
        ("reads", {"root": str(folder.root)[::-1]}, r"opened .*secret\.txt, which is not among its inputs"),
        ("imports", {}, "imported helper, which no import statement"),
        ("edits", {"file": File("in.txt")}, r"in\.txt changed while it ran"),
        ("dies", {}, "killed by signal 9.*memory"),
        ("exits", {}, "SystemExit"),
        ("raises", {}, r"(?s)KeyError: 'what'.*faulty\.py.*last words"),
        ("returns", {}, "Cannot encode object"),
        ("raises", {"extra": 1}, "arguments do not fit"),
        ("rases", {}, "faulty has no function 'rases'. Did you mean 'raises'"),
        ("reads", {"root": Function("faulty:absent")}, "faulty has no function 'absent'"),
        ("raises", {"extra": {1, 2}}, "is a set, which cannot be keyed"),
        ("edits_code", {"root": Unkeyed(str(folder.root))}, r"late\.py was edited during the build"),
        ("loses_its_supervisor", {}, "Its process died"),
    ]
    with folder.open() as context:
        for function, args, message in cases:
            with pytest.raises(BuildError, match=message):
                context.engine.ensure(Stage(function, f"faulty:{function}", args))
    assert not list(folder.store.glob("records/*/*"))


PARTS = """
from pathlib import Path

def split(file: Path) -> dict[str, str]:
    return dict(line.split() for line in file.read_text().splitlines())

def double(word: str) -> str:
    return 2 * word

def join(parts: dict[str, str]) -> str:
    return " ".join(parts.values())
"""


def test_a_family_runs_only_its_changed_members(folder):
    def build(text):
        folder.write({"parts.py": PARTS, "in.txt": text})
        split = Stage("t/split", "parts:split", {"file": File("in.txt")}, split=True)
        each = Family("t/each", split, lambda key, _: Stage(f"t/{key}", "parts:double", {"word": split[key]}))
        return folder.build(Target("t", {"out": Stage("t/join", "parts:join", {"parts": each})}))

    assert build("a x\nb y") == {"split", "a", "b", "join"}
    assert build("a x\nb z\nc w") == {"split", "b", "c", "join"}
    assert folder.read("build/t/out") == "xx zz ww"


def test_the_order_of_a_dict_is_in_no_key(folder):
    folder.write({"parts.py": PARTS})
    folder.build(target("parts:join", parts={"b": "2", "a": "1"}))
    assert folder.build(target("parts:join", parts={"a": "1", "b": "2"})) == set()
    assert folder.read("build/t/out") == "1 2"


MEMO = """
from ipubuild import Memo, note

def run(number: int, memo: Memo) -> int:
    note(f"found {len(memo.data) // 5000}")
    memo.data += bytes(5000)
    return number
"""


def found(context, number, memo=None, module="work"):
    done = context.engine.ensure(Stage("s", f"{module}:run", {"number": number, "memo": memo or Memo("m")}))
    return done.row().get("note")


def test_a_memo_is_kept_by_name_and_code_and_is_in_no_key(folder):
    folder.write({"work.py": MEMO, "edited.py": MEMO + "A = 1"})
    with folder.open() as context:
        assert [found(context, 1), found(context, 2), found(context, 2)] == ["found 0", "found 1", None]
        assert found(context, 2, Memo("other")) is None
        assert found(context, 3, Memo("other")) == "found 0"
        assert found(context, 4, module="edited") == "found 0"
        assert found(context, 5, Memo("m", code="work"), "edited") == "found 2"
    with folder.open() as context:
        assert found(context, 6) == "found 3"
        for blob in folder.blobs():
            blob.write_bytes(b"damage")
        assert [found(context, 7), found(context, 8)] == ["found 0", "found 1"]
    with folder.open(always=True) as context:
        assert found(context, 8) == "found 0"
    assert len(list(folder.store.glob("records/expansion/*"))) == 3


JUDGE = """
from pathlib import Path
from ipubuild import Verdict

def judge(folder: Path) -> Verdict:
    return Verdict((folder / "out").read_text().startswith("A"), "It must start with A.")
"""


def test_a_function_can_judge_another_target(chain):
    chain.write({"judge.py": JUDGE})
    check = Target(
        "check", {"verdict.json": Stage("check/s", "judge:judge", {"folder": Built("t")}, pool="verdict")}
    )
    assert "s" in chain.build(check)
    chain.write({"in.txt": "b"})
    for expected in {"upper", "twice", "s"}, set():
        with pytest.raises(BuildError, match=r"(?s)FAILED.*It must start with A"):
            chain.build(check)
        assert chain.ran() == expected


def test_a_build_promotes_a_candidate_without_running_it(folder):
    folder.write({"parts.py": PARTS})
    with folder.open() as context:
        trial = Stage("trial", "parts:double", {"word": "a"}, pool="candidate")
        assert context.engine.load(trial, str) == "aa"
    assert folder.build(target("parts:double", word="a")) == set()
    assert {path.parent.name for path in folder.store.glob("records/*/*")} == {"candidate", "program"}


@pytest.mark.new_processes
def test_the_bytecode_of_ipubuilds_own_stages_is_used_only_for_the_same_source(folder):
    folder.copy_source()
    dodo = DODO.replace(
        "tasks()", "tasks(ipubuild.Target('t', {'out': ipubuild.Stage('t/s', 'ipubuild.own:run')}))"
    )
    folder.write({"dodo.py": dodo, "ipubuild/own.py": "def run(): return 'a'"})
    source = folder.root / "ipubuild/own.py"

    def built():
        folder.doit("-a", "build:t", PYTHONDONTWRITEBYTECODE="")
        (bytecode,) = folder.root.glob("ipubuild/__pycache__/own.*.stage.pyc")
        return folder.read("build/t/out"), bytecode, bytecode.stat().st_mtime_ns

    first = built()
    assert built() == first
    before = source.stat()
    source.write_text("def run(): return 'b'")
    os.utime(source, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert (first[0], built()[0]) == ("a", "b")
    first[1].write_bytes(first[1].read_bytes()[:-5])
    assert built()[0] == "b"


def test_a_file_in_sections_is_keyed_on_all_of_them_and_may_not_change_during_a_run(folder):
    work = """
    from pathlib import Path

    def run(cut: dict[str, dict[str, str]], path: Path) -> str:
        if path.read_text() == "edit me":
            path.write_text("edited!")
        return " | ".join(cut["data"])
    """
    folder.write({"work.py": work, "data": "abcdef"})
    cut = Sections(Files(".", ["data"]), lambda _: {2: "rest"})
    built = target("work:run", cut=cut, path=Unkeyed(folder.root / "data"))
    assert folder.build(built) == {"s"}
    assert folder.read("build/t/out") == "0 2  | 2 6 rest"
    for text, ran in ("abcdef", set()), ("Abcdef", {"s"}), ("abcdeF", {"s"}), ("abcdef", set()):
        folder.write({"data": text})
        assert folder.build(built) == ran
    folder.write({"data": "edit me"})
    with pytest.raises(BuildError, match="data changed while it ran"):
        folder.build(built)


def test_sections_that_are_new_here_are_hashed_beside_other_stages(folder):
    dodo = """
    import threading
    from ipubuild import Files, Stage, Target, doit_config, tasks
    from ipubuild.core.declare.inputs import Sections

    DOIT_CONFIG = doit_config()

    def starts(_):
        print("in a job:", threading.current_thread() is not threading.main_thread())
        return {}

    def task_ipubuild():
        stage = Stage("t/s", "work:run", {"cut": Sections(Files(".", ["data"]), starts)})
        return tasks(Target("t", {"out": stage}))
    """
    folder.write({"dodo.py": dodo, "work.py": "def run(cut: dict) -> str:\n    return ''", "data": "abc"})
    said = folder.doit("-n", "2", "build:t")
    assert "in a job: True" in said and "in a job: False" not in said


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc")
def test_freed_memory_is_used_again_without_new_pages(folder):
    work = """
    from resource import RUSAGE_SELF, getrusage

    def run() -> str:
        for _ in range(3):
            before = getrusage(RUSAGE_SELF).ru_minflt
            [bytearray(2 << 20) for _ in range(8)]
        return str(getrusage(RUSAGE_SELF).ru_minflt - before)
    """
    folder.write({"work.py": work})
    folder.build(target("work:run"))
    assert int(folder.read("build/t/out")) < 100
