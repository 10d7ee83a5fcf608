"""A traced command runs again if, and only if, something that it looked at has changed."""

import itertools
import json
import marshal
import os
import shutil
import socket
import subprocess
import sys

import pytest
from projects import is_alive, needs_cc, shell

from ipubuild import BuildError
from ipubuild.core.key import outside as outside_facts



@pytest.fixture
def sdk(tmp_path):
    (folder := tmp_path / 'sdk é\n"x').mkdir()
    (folder / "a").write_text("1")
    (folder / "sub").mkdir()
    (folder / "sub/b").write_text("2")
    (folder / "link").symlink_to("sub")
    (folder / "unread").write_text("3")
    return folder


def traced(folder, script, sdk="", **settings):
    rule = shell("s", script, **{"outputs": ["o"], "trace": True, **settings})
    folder.write({"rules/t.toml": f"{rule}env.S = {json.dumps(str(sdk))}\n"})


def python(code):
    return f"{sys.executable} -ISB -c 'import os, threading; S = os.environ[\"S\"]; {code}'"


def relink(link, target):
    link.unlink()
    link.symlink_to(target)


def edit(name):
    return lambda sdk: (sdk / name).write_text("edited")


WAYS = {
    "read": ('cat "$S/a"', edit("a")),
    "examined": ('stat -c %s "$S/a"', edit("a")),
    "mode": ('test -x "$S/a"; echo $?', lambda sdk: (sdk / "a").chmod(0o755)),
    "permissions": ('stat -c %a "$S/a"', lambda sdk: (sdk / "a").chmod(0o600)),
    "a folder's permissions": ('stat -c %a "$S/sub"', lambda sdk: (sdk / "sub").chmod(0o711)),
    "absent": ('cat "$S/new" "$S/a" 2>/dev/null | wc -c', edit("new")),
    "absent folder": ('test -e "$S/no/../a"; echo $?', lambda sdk: (sdk / "no").mkdir()),
    "removed": ('test -d "$S/sub"; echo $?', lambda sdk: shutil.rmtree(sdk / "sub")),
    "listed": ('ls "$S/sub"', edit("sub/c")),
    "link's target": ('cat "$S/link/b"', edit("sub/b")),
    "link": ('test -e "$S/link/b"; echo $?', lambda sdk: relink(sdk / "link", ".")),
    "link's text": ('readlink "$S/link"', lambda sdk: relink(sdk / "link", "./sub")),
    "up from a link": ('test -e "$S/link/../a"; echo $?', lambda sdk: relink(sdk / "link", "..")),
    "after cd": ('(cd "$S/sub"; exec sh -c "test -e c; echo \\$?")', edit("sub/c")),
    "own link": ('ln -s "$S" l; test -e l/new; echo $?; rm l', edit("new")),
    "own link, moved": ('mkdir d; ln -s "$S" d/l; mv d e; test -e e/l/new; echo $?; rm -r e', edit("new")),
    "own link, outside": ('ln -s sub "$S/l"; test -e "$S/l/c"; echo $?; rm "$S/l"', edit("sub/c")),
    "through /proc": ('cd "$S"; test -e /proc/self/cwd/new; echo $?', edit("new")),
    "descriptor": (python('print(os.access("c", 0, dir_fd=os.open(S + "/sub", 0)))'), edit("sub/c")),
    "fchdir": (python('os.fchdir(os.open(S, 0)); print(os.access("new", 0))'), edit("new")),
    "a thread's cd": (
        python(
            't = threading.Thread(target=os.chdir, args=[S]); t.start(); t.join(); print(os.access("new", 0))'
        ),
        edit("new"),
    ),
    "a thread's exec": (
        python('threading.Thread(target=os.execv, args=["/bin/cat", ["cat", S + "/a"]]).start()'),
        edit("a"),
    ),
    "failed write": ('(echo >"$S/no/x") 2>/dev/null; echo $?', lambda sdk: (sdk / "no").mkdir()),
}


@pytest.mark.parametrize("way", WAYS)
def test_each_way_to_look_outside_is_in_the_key(folder, sdk, way, capfd):
    script, change = WAYS[way]
    traced(folder, f"({script}) >o", sdk)
    assert folder.build() == {"s"}
    before = folder.read("build/t/o")
    (sdk / "unread").write_text("edited")
    assert not folder.build()
    change(sdk)
    assert folder.build() == {"s"}
    assert folder.read("build/t/o") != before
    assert "warning" not in capfd.readouterr().err


@pytest.mark.parametrize(
    "script, outputs",
    [
        ("cat d/a >o", ["o"]),
        ("cd d; cat $PWD/a >../o", ["o"]),
        ("mv d e; cat e/a >o", ["o"]),
        ("mv d/a o", ["o"]),
        ("ln d/a o", ["o"]),
        ("ln -s d l; stat -c %s l/a >o; rm l", ["o"]),
        ("echo >>d/a; mv d/a o", ["o"]),
        ("true", ["d"]),
        ("true", ["d/a"]),
    ],
)
def test_only_the_inputs_that_were_used_are_in_the_key(folder, script, outputs):
    folder.write({"d/a": "1", "other": "1"})
    traced(folder, script, inputs=["d", "other"], outputs=outputs)
    assert folder.build() == {"s"}
    folder.write({"other": "22"})
    assert not folder.build()
    folder.write({"d/a": "22"})
    assert folder.build() == {"s"}
    assert folder.reason("s") == "file changed: d/a"
    folder.write({"d/a": "1"})
    assert not folder.build()
    folder.write({"d/new": ""})
    assert folder.build() == {"s"}


def test_a_needed_stage_s_files_count_as_they_are_read(folder):
    make = shell("make", "cp a x; cp b y; ln -s x l", inputs=["a", "b"], outputs=["x", "y", "l"])
    folder.write(
        {
            "a": "1",
            "b": "1",
            "rules/t.toml": make + shell("s", "cat l >o", needs=["make"], outputs=["o"], trace=True),
        }
    )
    folder.build()
    folder.write({"b": "2"})
    assert folder.build() == {"make"}
    folder.write({"a": "2"})
    assert folder.build() == {"make", "s"}


def test_an_earlier_read_set_is_found_again(folder, sdk):
    traced(folder, 'cat "$S/$(cat which)" >o', sdk, inputs=["which"])
    for name, runs in ("a", {"s"}), ("sub/b", {"s"}), ("a", set()), ("sub/b", set()):
        folder.write({"which": name})
        assert folder.build() == runs
        assert folder.read("build/t/o") == (sdk / name).read_text()


@needs_cc
def test_a_compiler_is_keyed_on_its_headers_and_its_back_end(folder, tmp_path):
    for name in "first", "second", "bin":
        (tmp_path / name).mkdir()
    (tmp_path / "second/sdk.h").write_text("#define SDK 1")
    (assembler := tmp_path / "bin/as").write_text('#!/bin/sh\nexec /usr/bin/as "$@"')
    assembler.chmod(0o755)
    flags = [f"-I{tmp_path}/first", f"-I{tmp_path}/second", f"-B{tmp_path}/bin", "-g"]
    rule = f"""
        [stage.cc]
        foreach = "*.c"
        run = {json.dumps(["cc", *flags, "-c", "{file}"])}
        inputs = ["*.h"]
        outputs = ["{{stem}}.o"]
        trace = true
    """
    sources = {
        "a.c": '#include "a.h"\nint a = A;',
        "b.c": "#include <sdk.h>\nint b = SDK;",
        "a.h": "#define A 1",
    }
    folder.write({"rules/t.toml": rule, **sources})
    assert folder.build() == {"cc/a.c", "cc/b.c"}
    folder.write({"a.h": "#define A 2"})
    assert folder.build() == {"cc/a.c"}
    (tmp_path / "second/sdk.h").write_text("#define SDK 2")
    assert folder.build() == {"cc/b.c"}
    assert folder.reason("cc/b.c") == f"outside changed: {tmp_path}/second/sdk.h"
    (tmp_path / "first/sdk.h").write_text("#define SDK 3")
    assert folder.build() == {"cc/b.c"}
    assembler.write_text(assembler.read_text() + " # 2")
    assert folder.build() == {"cc/a.c", "cc/b.c"}
    assert not folder.build()


@needs_cc
def test_libraries_and_interpreters_are_in_the_key(folder, tmp_path):
    def cc(source, *flags):
        subprocess.run(["cc", "-xc", "-", *flags], input=source, text=True, cwd=tmp_path, check=True)

    main = '#include <stdio.h>\nint v(void); int main() { printf("%d", v() + N); }'
    cc("int v(void) { return 1; }", "-shared", "-fPIC", "-o", "libv.so")
    cc(main, "-DN=0", "-L.", "-lv", f"-Wl,-rpath,{tmp_path}", "-o", "interpreter")
    folder.write({"script": f"#!{tmp_path}/interpreter\n"})
    (folder.root / "script").chmod(0o755)
    traced(folder, "./script >o", inputs=["script"])
    folder.build()
    cc("int v(void) { return 2; }", "-shared", "-fPIC", "-o", "libv.so")
    assert (folder.build(), folder.read("build/t/o")) == ({"s"}, "2")
    cc(main, "-DN=10", "-L.", "-lv", f"-Wl,-rpath,{tmp_path}", "-o", "interpreter")
    assert (folder.build(), folder.read("build/t/o")) == ({"s"}, "12")
    with folder.open() as context:
        manifest = context.engine.ensure(context.project.target("t").stage("s")).record.manifest
    assert [name for name in manifest if "/ld-" in name and manifest[name].startswith("#")]


def test_the_loader_s_cache_counts_only_for_the_libraries_that_were_loaded(folder, tmp_path, monkeypatch):
    with open(outside_facts.LOADER_CACHE, "rb") as file:  # noqa: PTH123
        real = file.read()
    monkeypatch.setattr(outside_facts, "LOADER_CACHE", str(cache := tmp_path / "cache"))
    cache.write_bytes(real)
    traced(folder, ": >o")
    folder.build()
    cache.write_bytes(real + b"\0/opt/lib/libother.so.1\0")
    assert not folder.build()
    cache.write_bytes(real + b"\0/opt/lib/libc.so.6\0")
    assert folder.build() == {"s"}


def test_the_same_program_in_another_place_finds_other_files(folder, tmp_path, monkeypatch):
    folder.write({"rules/t.toml": '[stage.s]\nrun = ["tool"]\noutputs = ["o"]\ntrace = true'})
    for name in "one", "two":
        (tmp_path / name).mkdir()
        (tmp_path / name / "data").write_text(name)
        (tmp_path / name / "tool").write_text('#!/bin/sh\ncat "${0%/*}/data" >o')
        (tmp_path / name / "tool").chmod(0o755)
        monkeypatch.setenv("PATH", f"{tmp_path / name}:{os.environ['PATH']}")
        folder.build()
        assert folder.read("build/t/o") == name


@pytest.mark.parametrize("tool", ["bin", "bin/tool", "current/tool", "."])
def test_a_link_among_the_tools_cannot_be_turned_unseen(folder, tmp_path, tool):
    (sdk := tmp_path / "sdk").joinpath("bin").mkdir(parents=True)
    for name in "v1", "v2":
        (sdk / name).mkdir()
        (sdk / name / "data").write_text(name)
        (sdk / name / "tool").write_text('#!/bin/sh\ncat "$(dirname "$(realpath "$0")")/data"')
        (sdk / name / "tool").chmod(0o755)
    link = sdk / ("current" if tool == "current/tool" else "bin/tool")
    traced(folder, f"{sdk}/{tool if '/' in tool else 'bin/tool'} >o", tools=[str(sdk / tool)])
    for name in "v1", "v2":
        link.unlink(missing_ok=True)
        link.symlink_to(name if tool == "current/tool" else f"../{name}/tool")
        assert (folder.build(), folder.build(), folder.read("build/t/o")) == ({"s"}, set(), name)


def test_a_folder_that_another_process_swaps_in_is_seen(folder, sdk, tmp_path):
    (sdk / "next").mkdir()
    (sdk / "next/b").write_text("other")
    os.mkfifo(pipe := tmp_path / "pipe")
    traced(folder, f'cat "$S/sub/b" >o; echo >{pipe}; echo >{pipe}2', sdk)
    os.mkfifo(f"{pipe}2")
    swap = f"cat {pipe}; mv sub old; mv next sub; touch sub/installed; cat {pipe}2; cat {pipe} {pipe}2"
    with subprocess.Popen(["timeout", "20", "sh", "-c", swap], cwd=sdk):
        assert (folder.build(), folder.build(), folder.read("build/t/o")) == ({"s"}, {"s"}, "other")


def test_an_undeclared_file_of_the_project_fails_the_stage(folder):
    folder.write({"secret.h": "1", "env/pyvenv.cfg": "", "env/lib.py": "1", "a": "1"})
    traced(folder, 'cat "$S/secret.h" >o', folder.root)
    with pytest.raises(BuildError, match=r"It read secret\.h in the project"):
        folder.build()
    traced(folder, 'cat "$S/env/lib.py" "$S/a" >o', folder.root, inputs=["a"])
    folder.build()
    for name, made in ("env/lib.py", "21"), ("a", "22"):
        folder.write({name: "2"})
        assert (folder.build(), folder.read("build/t/o")) == ({"s"}, made)


@pytest.mark.parametrize(
    "script",
    [
        'cat "$S/a" >o; echo x >>"$S/a"',
        'cat "$S/a" >o; rm "$S/a"; echo 2 >"$S/a"',
        'test -e "$S/new"; echo $? >o; touch "$S/new"',
        'test -e "$S/new"; echo $? >o; mkdir -p "$S/new"',
        'ls "$S/sub" >o; touch "$S/sub/new"',
        'cat "$S/sub/b" >o; cd "$S"; /bin/sh -c "test -d next && mv sub old && mv next sub"; true',
    ],
)
def test_what_changes_during_a_run_is_never_a_hit(folder, sdk, script, capfd):
    (sdk / "next").mkdir()
    (sdk / "next/b").write_text("other")
    traced(folder, script, sdk)
    folder.build()
    before = folder.read("build/t/o")
    assert "changed while t/s ran, so it will run again" in capfd.readouterr().err
    assert folder.build() == {"s"}
    assert folder.read("build/t/o") != before


def test_a_folder_that_is_moved_and_put_back_hides_no_read(folder, sdk):
    traced(folder, 'mv "$S/sub" "$S/x"; cat "$S/x/b" >o; mv "$S/x" "$S/sub"', sdk)
    folder.build()
    (sdk / "sub/b").write_text("edited")
    folder.build()
    assert folder.read("build/t/o") == "edited"


def test_bytecode_counts_by_its_code_and_not_by_its_date(folder, sdk):
    def install(text):
        (sdk / "tool.py").write_text(f"print({text})")
        os.utime(sdk / "tool.py", (0, next(dates)))
        subprocess.run([sys.executable, "-m", "py_compile", sdk / "tool.py"], check=True)

    dates = itertools.count(1)
    traced(folder, python("import sys; sys.path += [S]; import tool") + " >o", sdk)
    install(1)
    folder.build()
    install(1)
    assert not folder.build()
    (bytecode,) = sdk.glob("__pycache__/*")
    bytecode.write_bytes(bytecode.read_bytes()[:16] + marshal.dumps(compile("print(2)", "", "exec")))
    assert (folder.build(), folder.read("build/t/o")) == ({"s"}, "2\n")


def test_a_command_whose_strace_is_killed_gives_no_verdict(folder):
    script = "kill -9 $(awk '/TracerPid/ {print $2}' /proc/$$/status); while : </; do :; done; exit 1"
    folder.write({"rules/t.toml": shell("s", script, pool="verdict", trace=True)})
    with pytest.raises(BuildError, match=r"strace failed|killed by signal"):
        folder.build()
    assert not list(folder.store.glob("records/*/*"))


def test_what_a_command_writes_outside_is_not_an_input(folder, sdk):
    traced(folder, 'echo ran >>"$S/log"; t=$(mktemp -p "$S"); echo 1 >"$t"; cat "$t" >o; rm "$t"', sdk)
    assert (folder.build(), folder.build()) == ({"s"}, set())
    assert (sdk / "log").read_text() == "ran\n"


def falls_back(folder, capfd, reason):
    folder.write({"unread": "1"})
    assert (folder.build(), folder.build()) == ({"s"}, set())
    assert capfd.readouterr().err.count(reason) == 1
    folder.write({"unread": "2"})
    assert folder.build() == {"s"}
    with folder.open() as context:
        assert not context.engine.ensure(context.project.target("t").stage("s")).record.may_be_shared


@pytest.mark.parametrize(
    "script, reason",
    [
        (python("import socket; socket.socket(socket.AF_UNIX).connect(S)"), "it connected to /tmp/"),
        ("printf '#!/bin/sh\\n' >x; chmod +x x; ./x; rm x", "removed or replaced it"),
        ("for _ in 1 2; do printf '#!/bin/sh\\n' >x; chmod +x x; ./x; done", "removed or replaced it"),
        ("exec 7</usr; test -e /proc/self/fd/7/lib", "a path through /proc/self/fd/7"),
    ],
)
def test_a_trace_that_is_not_understood_falls_back(folder, capfd, script, reason):
    with socket.socket(socket.AF_UNIX) as service:
        service.bind(path := f"/tmp/ipubuild-test-{os.urandom(8).hex()}")
        service.listen()
        try:
            traced(folder, f"{script}; : >o", path, inputs=["unread"])
            falls_back(folder, capfd, reason)
        finally:
            os.remove(path)  # noqa: PTH107


@pytest.mark.parametrize(
    "damage, reason",
    [
        (lambda text: text[: text.rindex("\n", 0, -1) + 1], "cut short"),
        (lambda text: f"{text}what is this?\n", "strace wrote the line"),
        (
            lambda text: text.replace(" access(", " open_by_dream(").replace("= -1 ENOENT", "= 0"),
            "open_by_dream",
        ),
    ],
)
def test_a_damaged_trace_falls_back(folder, capfd, monkeypatch, damage, reason):
    def read(trace, read=strace.read):
        if trace.name == "trace":
            trace.write_text(damage(trace.read_text()).replace(" faccessat(", " open_by_dream("))
        return read(trace)

    monkeypatch.setattr(strace, "read", read)
    traced(folder, ": >o", inputs=["unread"])
    falls_back(folder, capfd, reason)


def test_a_filled_scratch_folder_may_hide_reads(folder, capfd):
    folder.write({"a": "1", "unread": "0"})
    traced(folder, "cat a >>c/log; cat a >o; cat c/log", inputs=["a", "unread"], scratch="c")
    folder.build()
    assert not capfd.readouterr().err
    folder.write({"a": "2"})
    falls_back(folder, capfd, "scratch folder")


@pytest.mark.parametrize("script", ["exit 1", "echo PTRACE_TRACEME denied >&2", "exit 0"])
def test_without_strace_it_is_keyed_on_its_inputs_until_there_is_one(
    folder, tmp_path, capfd, monkeypatch, script
):
    (tmp_path / "strace").write_text(f"#!/bin/sh\n{script}")
    (tmp_path / "strace").chmod(0o755)
    traced(folder, ": >o", inputs=["unread"])
    with monkeypatch.context() as patch:
        patch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
        falls_back(folder, capfd, "warning: strace does not")
    assert folder.build() == {"s"}


def test_a_traced_command_ends_as_any_other_does(folder, tmp_path):
    traced(folder, f"setsid sleep 99 & echo $! >{tmp_path}/pid; : >o")
    folder.build()
    assert not is_alive(int((tmp_path / "pid").read_text()))
    traced(folder, "kill -SEGV $$")
    with pytest.raises(BuildError, match="killed by signal 11"):
        folder.build()
    folder.write(
        {"x": "no program", "rules/t.toml": '[stage.s]\nrun = ["./x"]\npool = "verdict"\ntrace = true'}
    )
    for _ in range(2):  # It gives no verdict, so none stands.
        with pytest.raises(BuildError, match=r"Cannot start \./x"):
            folder.build()


def test_a_task_that_a_stage_is_after_may_change_the_outside(folder, sdk):
    task = {"actions": [f"cp new {sdk.parent}/file"], "task_dep": ["t/first"]}
    dodo = f"\ndef task_install():\n    return {task}\n"
    read = f"cat {sdk.parent}/file"
    rule = shell("first", f"{read} >x", outputs=["x"], trace=True)
    rule += shell("s", f"{read} >o", outputs=["o"], trace=True, after=["install"])
    folder.write({"dodo.py": folder.read("dodo.py") + dodo, "rules/t.toml": rule, "new": "1"})
    (sdk.parent / "file").write_text("1")
    folder.doit("build:t")
    folder.write({"new": "2"})
    folder.doit("build:t")
    assert folder.read("build/t/o") == "2"
