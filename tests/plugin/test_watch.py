"""`watch:T`."""

import os
import shutil
import signal
from contextlib import contextmanager

import pytest
from clusters import read_until
from projects import is_alive, shell, wait_until

DODO = """
from ipubuild import *
DOIT_CONFIG = doit_config()
def task_generate():
    return {"actions": ["cp seed generated"], "file_dep": ["seed"], "uptodate": [False]}
def task_ipubuild():
    inputs = {"text": File("generated"), "built": Built("t")}
    return tasks(Target("py", {"o": Stage("py/s", "code_.work:work", inputs, after=["generate"])}))
"""
WORK = """
def work(text: str, built: dict[str, str]):
    return " ".join([text, *built.values(), "v1"])
"""


@contextmanager
def watching(folder, *arguments, error=""):
    """It gives a function that makes a change, and returns the line that says why it built again."""
    with folder.start(*arguments) as watch:

        def after(change, outcome="is done"):
            # It must not see a file half written, for which it would rightly build twice.
            watch.send_signal(signal.SIGSTOP)
            os.waitpid(watch.pid, os.WUNTRACED)
            try:
                change()
            finally:
                watch.send_signal(signal.SIGCONT)
            line = next(line for line in watch.stdout if line.startswith("Changed: "))
            assert outcome in next(line for line in watch.stdout if "Watching for changes" in line)
            return line.removeprefix("Changed: ").strip()

        try:
            assert not error or any(error in line for line in watch.stdout)
            read_until(watch, "Watching for changes")
            yield after
        finally:
            watch.send_signal(signal.SIGINT)
        assert "Changed" not in watch.stdout.read()
    assert watch.returncode == 130


def test_it_builds_again_after_each_kind_of_change(folder):
    rule = '[variables]\nx = ""\n' + shell(
        "s", "(cat {file}; printf {x}.) >{stem}.o", foreach="src/**/*.c", outputs=["{stem}.o"]
    )
    files = {"dodo.py": DODO, "code_/work.py": WORK, "seed": "s", "src/a.c": "a", "rules/t.toml": rule}
    folder.write(files)
    with watching(folder, "watch:py", "x=X") as after:
        for change, why, made in [
            ({"notes.txt": "", "src/.a.c.swp": "", "src/a.c": "b"}, "src/a.c", "s bX. v1"),
            ({"src/new/c.c": "c"}, "what src/**/*.c matches", "s bX. cX. v1"),
            ({"code_/work.py": WORK.replace("v1", "v2")}, "code_/work.py", "s bX. cX. v2"),
            ({"rules/t.toml": rule.replace("{x}.", "{x}")}, "rules/t.toml", "s bX cX v2"),
            ({"seed": "t"}, "seed", "t bX cX v2"),
        ]:
            assert after(lambda change=change: folder.write(change)) == why
            assert folder.read("build/py/o") == made
        for name in "dodo.py", "rules/t.toml", "code_/work.py":
            text = folder.read(name)
            after(lambda name=name: folder.write({name: "("}), "FAILED")
            after(lambda name=name, text=text: folder.write({name: text}))
        shutil.rmtree(folder.root / "cache/store")
        after((folder.root / "src/a.c").unlink)
        assert folder.read("build/py/o") == "t cX v2"
        after(lambda: folder.write({"rules/t.toml": rule.replace("src/", "other/")}), "FAILED")
        after(lambda: folder.write({"other/d.c": "d"}))


RULE = '[variables]\nfrom = "src"\n' + shell("s", "cp {file} o", foreach="{from}/*.c", outputs=["o"])


@pytest.mark.parametrize(
    "broken, error, mended",
    [
        ({"rules/t.toml": "[stage"}, "t.toml: Expected", {"rules/t.toml": RULE}),
        ({"rules/t.toml": RULE + "input = []"}, "unknown key", {"rules/t.toml": RULE}),
        ({"rules/t.toml": RULE + 'after = ["nothing"]'}, "nothing", {"rules/t.toml": RULE}),
        ({"rules/t.toml": RULE.replace("}/*", "}/new/*")}, "no file matches lib/new", {"lib/new/b.c": "a"}),
        (
            {"rules/t.toml": RULE + 'targets = ["u"]', "rules/u.toml": "["},
            "u.toml: ",
            {"rules/u.toml": shell("s", "touch u", outputs=["u"])},
        ),
    ],
)
def test_it_starts_on_a_broken_rule(folder, broken, error, mended):
    folder.write({"lib/a.c": "a", **broken})
    with watching(folder, "watch:t", "from=lib", error=error) as after:
        after(lambda: folder.write(mended))
        assert folder.read("build/t/o") == "a"


def test_it_starts_on_a_broken_rule_that_an_ordinary_task_needs(folder):
    ship = 'def task_ship():\n    return {"actions": ["true"], "file_dep": ["build/t/o"]}\n'
    folder.write({"dodo.py": folder.read("dodo.py") + ship, "rules/t.toml": "[stage", "lib/a.c": "a"})
    with watching(folder, "watch:t", "from=lib", error="t.toml: Expected") as after:
        after(lambda: folder.write({"rules/t.toml": RULE}))


def test_a_sound_rule_still_refuses_a_misspelt_variable(folder):
    folder.write({"rules/t.toml": RULE, "src/a.c": "a"})
    assert "Did you mean 'from'?" in folder.doit("watch:t", "form=lib", status=3)


def test_it_watches_what_a_trace_shows(folder, tmp_path):
    (tmp_path / "a").write_text("a")
    folder.write(
        {"rules/t.toml": shell("s", f"cat {tmp_path}/a {tmp_path}/b >o; true", outputs=["o"], trace=True)}
    )
    with watching(folder, "watch:t") as after:
        assert after(lambda: (tmp_path / "b").write_text("b")) == f"{tmp_path}/b"
        assert after(lambda: (tmp_path / "a").write_text("c")) == f"{tmp_path}/a"
        assert folder.read("build/t/o") == "cb"


def test_its_build_ends_with_it(folder, tmp_path):
    folder.write(
        {
            "rules/t.toml": shell(
                "s", f"echo $$ >{tmp_path}/x; mv {tmp_path}/x {tmp_path}/pid; sleep 99", outputs=["o"]
            )
        }
    )
    watch = folder.start("watch:t")
    wait_until((tmp_path / "pid").exists)
    watch.terminate()
    assert "Traceback" not in watch.communicate(timeout=60)[0]
    assert not is_alive(int((tmp_path / "pid").read_text()))


def test_it_goes_on_watching_the_stages_that_a_narrow_build_does_not_key(folder):
    rule = "".join(shell(name, f"cp {name} {name}.o", inputs=[name], outputs=[f"{name}.o"]) for name in "ab")
    folder.write({"rules/t.toml": rule, "a": "", "b": ""})
    with watching(folder, "watch:t") as after:
        for name, text in "a1", "a2", "b3":
            assert after(lambda name=name, text=text: folder.write({name: text})) == name
            assert folder.read(f"build/t/{name}.o") == text


@pytest.mark.parametrize("edit", ["echo 2 >{}/src/a", "echo 2 >{}/src/b"])
def test_an_edit_while_a_stage_runs_starts_another_build(folder, edit):
    script = f"cat src/* >o; grep -q 2 o || {edit.format(folder.root)}; sleep 0.06"
    folder.write({"rules/t.toml": shell("s", script, inputs=["src"], outputs=["o"]), "src/a": ""})
    with watching(folder, "watch:t") as after:
        after(lambda: None)
        assert folder.read("build/t/o") == "2\n"
