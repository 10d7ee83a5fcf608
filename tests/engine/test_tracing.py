"""A traced command runs again if, and only if, something that it looked at has changed."""

import json
import os
import shutil
import subprocess
import sys
import threading

import pytest
from projects import is_alive, needs, needs_cc, shell

from ipubuild import BuildError
from ipubuild.core.key import outside as outside_facts
from ipubuild.core.trace import seccomp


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
    rule = shell("s", script, **{"outputs": ["o"], **settings})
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
    "through a descriptor": ('exec 7<"$S"; test -e /proc/self/fd/7/new; echo $?', edit("new")),
    "beside a nameless file": (
        python('os.open(S, os.O_TMPFILE | os.O_RDWR); print(open(S + "/a").read())'),
        edit("a"),
    ),
    "a script that has gone": (
        'printf "#!/bin/sh\\nexec cat \\"\\$S/a\\"" >x; chmod +x x; ./x; rm x',
        edit("a"),
    ),
    "hard link": ('ln "$S/a" l; cat l', edit("a")),
    "lock file": (python('print(os.read(os.open(S + "/lock", os.O_CREAT | os.O_RDWR), 9))'), edit("lock")),
    "a folder that it makes and removes": (
        'mkdir -p "$S/d"; ls "$S/d"; rm -r "$S/d" 2>&1 >/dev/null',
        lambda sdk: (sdk / "d/x").mkdir(parents=True),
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
    assert "warning" not in capfd.readouterr().err
    change(sdk)
    assert folder.build() == {"s"}
    assert folder.read("build/t/o") != before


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
    assert folder.reason("s") in ("file changed: d/a", "tree changed: d")
    folder.write({"d/a": "1"})
    assert not folder.build()
    folder.write({"d/new": ""})
    assert bool(folder.build()) == ("mv d e" in script or outputs == ["d"])


@pytest.mark.parametrize(
    "script, new",
    [
        ("ls d", "d/new"),
        ("echo d/*", "d/new"),
        ("find d", "d/sub/deep/new"),
        ("test -e d/x/y; echo $?", "d/x/y"),
        ("test -d d/x; echo $?", "d/x/y"),
        ("mkdir d/x; echo $?", "d/x"),
        ("dd conv=excl status=none if=e/a of=d/x; echo $?", "d/x"),
        ("mkdir -p d/x/y; ls d/x/y", "d/x/y/z"),
        ("echo more >>d/log; cat d/log", "d/log"),
        ("rm d/a; rmdir d; echo $?", "d/new"),
    ],
)
def test_a_new_input_counts_if_it_was_listed_or_looked_for(folder, script, new):
    folder.write({"d/a": "1", "e/a": ""})
    traced(folder, f"({script}) >o 2>&1", inputs=["d", "e"])
    folder.build()
    before = folder.read("build/t/o")
    folder.write({"e/new": ""})
    assert not folder.build()
    folder.write({new: "text"})
    assert folder.build() == {"s"}
    assert folder.read("build/t/o") != before


def test_a_file_that_the_project_has_and_its_inputs_lack_is_named_in_every_build(folder):
    traced(folder, "cat .tool/config >o; test -e .git; test -e stale; : >stale")
    folder.write({".git/HEAD": "", "stale": ""})
    assert "warning" not in folder.doit("build:t")
    folder.write({".tool/config": "x"})
    for _ in range(2):
        assert "t/s looked for .tool/config, which the project has and its inputs lack" in folder.doit(
            "build:t"
        )
        assert not folder.ran()
    traced(folder, "test -e .tool/config || exit 1; : >o")
    assert "The project has .tool/config, but inputs" in folder.doit("build:t", status=1)
    traced(folder, "cat .tool/config >o", inputs=[".tool"])
    assert "warning" not in folder.doit("build:t")


def test_a_needed_stage_s_files_count_as_they_are_read(folder):
    make = shell("make", "cp a x; cp b y; ln -s x l", inputs=["a", "b"], outputs=["x", "y", "l"])
    folder.write(
        {
            "a": "1",
            "b": "1",
            "rules/t.toml": make + shell("s", "cat l >o", needs=["make"], outputs=["o"]),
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
    folder.write({"rules/t.toml": '[stage.s]\nrun = ["tool"]\noutputs = ["o"]'})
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
    assert "changed while it ran" in capfd.readouterr().err
    assert folder.build() == {"s"}
    assert folder.read("build/t/o") != before


def test_a_folder_that_is_moved_and_put_back_hides_no_read(folder, sdk):
    traced(folder, 'mv "$S/sub" "$S/x"; cat "$S/x/b" >o; mv "$S/x" "$S/sub"', sdk)
    folder.build()
    (sdk / "sub/b").write_text("edited")
    folder.build()
    assert folder.read("build/t/o") == "edited"


def test_a_file_that_it_writes_again_with_the_same_bytes_has_not_changed(folder, sdk):
    traced(folder, 'cat "$S/a" >o; echo 2 >"$S/a"', sdk)
    assert [bool(folder.build()) for _ in range(3)] == [True, True, False]


def test_a_temporary_folder_or_file_of_its_own_changes_nothing(folder, sdk):
    traced(folder, 'd=$(mktemp -dp "$S"); touch "$d/x"; ls "$d" >o; rm -r "$d"', sdk)
    assert [folder.build(), folder.build()] == [{"s"}, set()]
    traced(folder, "echo a >o; sed -i s/a/b/ o")
    folder.build()
    key = folder.rows["s"]["key"]
    folder.build(always=True)
    assert folder.rows["s"]["key"] == key


def test_other_files_may_come_and_go_beside_it_and_above_it(folder, sdk, capfd):
    traced(folder, 'cat "$S/sub/b" "$S/link/b" >o; test -e "$S/sub/none"; sleep 0.3', sdk)
    has_ended = threading.Event()

    def churn():
        while not has_ended.wait(0.005):
            for path in sdk / "sub/.swp", sdk / ".swp", sdk.parent / ".history":
                path.touch()
                path.unlink()

    (thread := threading.Thread(target=churn)).start()
    try:
        assert [folder.build(), folder.build()] == [{"s"}, set()]
    finally:
        has_ended.set()
        thread.join()
    assert not capfd.readouterr().err


def test_bytecode_counts_only_if_it_may_be_stale(folder, sdk):
    def run():
        return bool(folder.build()), folder.read("build/t/o")

    traced(folder, python("import sys; sys.path += [S]; import tool").replace("-ISB", "-IS") + " >o", sdk)
    (source := sdk / "tool.py").write_text("print(1)")
    assert [run(), run()] == [(True, "1\n"), (False, "1\n")]
    before = source.stat()
    source.write_text("print(2)")
    os.utime(source, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert run() == (True, "1\n")  # Python itself trusts the old bytecode.
    shutil.rmtree(sdk / "__pycache__")
    assert [run(), run()] == [(True, "2\n"), (False, "2\n")]
    shutil.rmtree(sdk / "__pycache__")
    assert run() == (False, "2\n")


def test_what_a_command_writes_outside_is_not_an_input(folder, sdk):
    traced(folder, 'echo ran >>"$S/log"; t=$(mktemp -p "$S"); echo 1 >"$t"; cat "$t" >o; rm "$t"', sdk)
    assert (folder.build(), folder.build()) == ({"s"}, set())
    assert (sdk / "log").read_text() == "ran\n"


def is_shared(folder):
    with folder.open() as context:
        return context.engine.ensure(context.project.target("t").stage("s")).record.may_be_shared


@pytest.mark.parametrize(
    "call, reason",
    [
        ("syscall(999)", "system call 999, which ipubuild does not know"),
        ("syscall(400)", "system call 400, which ipubuild does not know"),
        ('chroot(b"/")', "it called chroot"),
    ],
)
def test_a_call_that_is_not_understood_is_doubt(folder, capfd, call, reason):
    traced(folder, python(f"import ctypes; ctypes.CDLL(None).{call}") + " >o")
    assert [folder.build(), folder.build()] == [{"s"}, {"s"}]
    assert reason in capfd.readouterr().err and reason in folder.reason("s")
    assert not is_shared(folder)


@needs_cc
@pytest.mark.skipif(os.uname().machine != "x86_64", reason="it makes a 32-bit x86 call")
def test_another_architecture_is_doubt(folder, capfd):
    folder.write({"a.c": 'int main(void) { int n = 20; __asm__ volatile("int $0x80" : "+a"(n)); }'})
    traced(folder, "cc a.c && ./a.out; echo $? >o", inputs=["a.c"])
    folder.build()
    if folder.read("build/t/o") != "0\n":
        pytest.skip("this kernel has no 32-bit calls")
    assert "another architecture" in capfd.readouterr().err and folder.build()


@needs("make")
@pytest.mark.parametrize("state", ["scratch", "outside", "outside, in a new checkout"])
def test_a_tool_with_earlier_work_never_takes_a_new_input_for_an_old_one(folder, tmp_path, state):
    kept = "c" if state == "scratch" else tmp_path
    makefile = f"o: {kept}/made\n\tcp $< $@\n{kept}/made: a\n\tcp a $@\n"
    traced(folder, "make", inputs=["a", "Makefile"], **({"scratch": "c"} if kept == "c" else {}))
    for text in "123":
        folder.write({"Makefile": makefile, "a": text})
        folder.build()
        assert folder.read("build/t/o") == text
        if "new" in state:
            shutil.rmtree(folder.store)


def test_a_lock_file_alone_is_no_state(folder, sdk):
    traced(folder, 'flock "$S/lock" cat a >o', sdk / "sub", inputs=["a"])
    for text in "12":
        folder.write({"a": text})
        assert [folder.build(), folder.build(), is_shared(folder)] == [{"s"}, set(), True]


@pytest.mark.parametrize(
    "script, settings, counts",
    [
        ("/bin/echo -O2 --host=x", {}, False),
        ("/bin/echo -march=native", {}, True),
        ("/bin/echo -C target-cpu=native", {}, True),
        ("/bin/echo --iree-llvmcpu-target-cpu=host", {}, True),
        ("F=-mcpu; /bin/echo $F native", {}, True),
        ("F=-mtune; echo $F=native >flags; /bin/echo @flags", {}, True),
        ("cat /proc/cpuinfo", {}, True),
        ("true", {"cpu": True}, True),
    ],
)
def test_the_processor_counts_if_a_program_is_told_to_use_it(folder, monkeypatch, script, settings, counts):
    folder.write({"script": f"({script}) >/dev/null; : >o"})
    traced(folder, ". ./script", inputs=["script"], **settings)
    assert [folder.build(), folder.build()] == [{"s"}, set()]
    monkeypatch.setattr("ipubuild.core.observed.processor", lambda: ["flags\t: sse2"])
    outside_facts.processor.cache_clear()
    try:
        assert bool(folder.build()) == counts
    finally:
        outside_facts.processor.cache_clear()


def test_a_child_s_end_makes_no_call_of_its_shell_fail(folder):
    script = (
        "for i in $(seq 300); do true & true & for j in 1 2 3 4 5 6; do test -e /usr || echo lost; done; done"
    )
    traced(folder, f"({script}; wait) >o")
    folder.build()
    assert folder.read("build/t/o") == ""


@pytest.mark.parametrize(
    "name, start",
    [
        ("SIGALRM", "signal.setitimer(0, 0.0001, 0.0001)"),
        ("SIGUSR1", "os.fork() or [os.kill(pid, signal.SIGUSR1) for _ in range(3000)] and os._exit(0)"),
    ],
)
def test_a_call_that_a_signal_made_fail_is_doubt(folder, capfd, name, start):
    handling = f"import signal; pid = os.getpid(); signal.signal(signal.{name}, lambda *_: 0)"
    counting = 'print(sum(not os.access("/usr", 0) for _ in range(20000)))'
    traced(
        folder,
        python(f"{handling}; {start}; {counting}; signal.signal(signal.{name}, signal.SIG_IGN)") + " >o",
    )
    folder.build()
    assert folder.read("build/t/o") == "0\n" or f"{name} may have made" in capfd.readouterr().err


def test_python_s_handler_of_a_child_s_end_still_ends_a_wait(folder):
    code = "import signal, time; signal.signal(signal.SIGCHLD, lambda *_: os._exit(0))"
    code += "; os.fork() or (time.sleep(0.2), os._exit(0)); os.read(os.pipe()[0], 1)"
    traced(folder, python(code) + " >o", timeout="20 seconds")
    assert folder.build()


@needs("cc", "gdb")
def test_gdb_and_the_leak_sanitizer_work(folder, capfd):
    folder.write({"a.c": "#include <stdlib.h>\nint main(void) { void *p = malloc(77); p = 0; }"})
    script = "cc -g a.c; gdb -batch -nx -ex 'b main' -ex run a.out; cc -fsanitize=leak a.c; ./a.out"
    traced(folder, f"({script}) >o 2>&1; true", inputs=["a.c"])
    assert [folder.build(), folder.build()] == [{"s"}, set()], capfd.readouterr().err
    assert "Breakpoint 1, main" in folder.read("build/t/o") and "leak of 77 byte" in folder.read("build/t/o")


@pytest.fixture
def venv(folder):
    """The project's own, with a module and with an editable package that has a script."""
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder.root / ".venv"], check=True)
    (site,) = folder.root.glob(".venv/lib/*/site-packages")
    script = f"#!{folder.root}/.venv/bin/python\nimport gen"
    code = "import lib; open('o', 'w').write(lib.V + '{}')"
    files = {site / "lib.py": "V = 'a'", site / "own.pth": f"{folder.root}/src", ".venv/bin/gen": script}
    folder.write({**files, "src/gen.py": code.format("1")})
    (folder.root / ".venv/bin/gen").chmod(0o755)
    return site


@pytest.mark.parametrize(
    "run, tools",
    [
        ([".venv/bin/python", "-m", "gen"], []),
        (["./.venv/bin/gen"], []),
        (["sh", "-c", ".venv/bin/python -m gen"], [".venv"]),
        (["gen"], ["./.venv"]),
        (["gen"], []),
    ],
)
def test_an_environment_in_the_project_is_a_tool(folder, venv, monkeypatch, capfd, run, tools):
    monkeypatch.setenv("PATH", f"{os.environ['PATH']}:{folder.root}/.venv/bin")
    traced(folder, "", run=run, tools=tools, inputs=["src"])
    assert [folder.build(), folder.build(), folder.read("build/t/o")] == [{"s"}, set(), "a1"]
    assert list(venv.glob("__pycache__/*")) and list(folder.root.glob("src/__pycache__/*"))
    folder.write({venv / "lib.py": "V = 'bb'"})
    assert [folder.build(), folder.build(), folder.read("build/t/o")] == [{"s"}, set(), "bb1"]
    folder.write({"src/gen.py": folder.read("src/gen.py").replace("1", "22")})
    assert [folder.build(), folder.build(), folder.read("build/t/o")] == [{"s"}, set(), "bb22"]
    assert not capfd.readouterr().err


@needs("make")
def test_without_a_tracer_a_tool_s_outside_state_is_never_taken_for_new(folder, tmp_path):
    traced(folder, "make", inputs=["a", "Makefile"])
    for text in "12":
        folder.write(
            {"Makefile": f"o: {tmp_path}/made\n\tcp $< $@\n{tmp_path}/made: a\n\tcp a $@\n", "a": text}
        )
        folder.restricted("seccomp", "build:t")
        assert folder.read("build/t/o") == text


@pytest.mark.parametrize("is_promised", [False, True])
def test_without_a_tracer_only_a_promise_is_cached(folder, is_promised):
    promise = {"trace": not is_promised, "tools": []}
    stage = f"ipubuild.Stage('f/s', 'work:run', trace={not is_promised})"
    dodo = folder.read("dodo.py").replace("tasks()", f"tasks(ipubuild.Target('f', {{'o': {stage}}}))")
    rule = "".join(shell(name, f"echo >{name}", outputs=[name], **promise) for name in "ab")
    folder.write({"rules/t.toml": rule, "dodo.py": dodo, "work.py": "def run() -> int: return 1"})
    for is_first in True, False:
        said = folder.restricted("seccomp", "build:t", "build:f")
        assert said.count("warning") == said.count("The tracer cannot run here") == (not is_promised)
        assert folder.ran() == ({"a", "b", "s"} if is_first or not is_promised else set())


@pytest.mark.parametrize(
    "system, why",
    [
        (("Darwin", "24.1", "arm64"), "Linux"),
        (("Linux", "5.4.0-9", "x86_64"), "5.5"),
        (("Linux", "6.8", "riscv64"), "Arm"),
    ],
)
def test_other_systems_have_no_tracer(monkeypatch, system, why):
    assert not seccomp.unsupported()
    monkeypatch.setattr(sys, "platform", system[0].lower())
    monkeypatch.setattr(os, "uname", lambda: os.uname_result((system[0], "", system[1], "", system[2])))
    assert why in seccomp.unsupported()


def test_a_build_inside_a_stage_has_no_tracer_and_stays_right(folder, sdk):
    inner = shell("s", f"cat {sdk.parent}/value >o", outputs=["o"])
    folder.write({"inner/dodo.py": folder.read("dodo.py"), "inner/rules/t.toml": inner})
    doit = f"{sys.executable} -B -m doit build:t"
    traced(folder, f"cd inner; ({doit}; {doit}; cat build/t/o) >../o 2>&1", inputs=["inner"])
    for value in "first", "second":
        (sdk.parent / "value").write_text(value)
        folder.build()
        said = folder.read("build/t/o")
        assert said.count("cannot run here, as the build itself is being traced") == said.count("1 ran") == 2
        assert said.endswith(value)


def test_a_traced_command_ends_as_any_other_does(folder, tmp_path):
    traced(folder, f"setsid sleep 99 & echo $! >{tmp_path}/pid; : >o")
    folder.build()
    assert not is_alive(int((tmp_path / "pid").read_text()))
    traced(folder, "kill -SEGV $$")
    with pytest.raises(BuildError, match="killed by signal 11"):
        folder.build()
    folder.write({"x": "no program", "rules/t.toml": '[stage.s]\nrun = ["./x"]\npool = "verdict"'})
    for _ in range(2):  # It gives no verdict, so none stands.
        with pytest.raises(BuildError, match=r"Cannot start \./x"):
            folder.build()


def test_a_task_that_a_stage_is_after_may_change_the_outside(folder, sdk):
    task = {"actions": [f"cp new {sdk.parent}/file"], "task_dep": ["t/first"]}
    dodo = f"\ndef task_install():\n    return {task}\n"
    read = f"cat {sdk.parent}/file"
    rule = shell("first", f"{read} >x", outputs=["x"])
    rule += shell("s", f"{read} >o", outputs=["o"], after=["install"])
    folder.write({"dodo.py": folder.read("dodo.py") + dodo, "rules/t.toml": rule, "new": "1"})
    (sdk.parent / "file").write_text("1")
    folder.doit("build:t")
    folder.write({"new": "2"})
    folder.doit("build:t")
    assert folder.read("build/t/o") == "2"
