"""A delivery removes and overwrites only what a delivery wrote."""

import json
import os
import time
from itertools import count, permutations

import pytest
from projects import shape, shell

from ipubuild.core.engine.deliver import clean
from ipubuild.core.store.disk import remove

FILE, OTHER, FOLDER = "echo 1 >o", "echo 2 >o", "mkdir -p o/in; echo 1 >o/in/a"
LINK, EMPTY, ELSEWHERE = "ln -s there o", "mkdir o", "echo 1 >p"


def build(folder, script):
    folder.write({"rules/t.toml": shell("s", script, outputs=["p" if script == ELSEWHERE else "o"])})
    folder.build()
    return shape(folder.root / "build/t")


def change(folder, script):
    assert not os.system(f"mkdir -p {folder.root}/build/t && cd {folder.root}/build/t && {script}")


def aside(folder):
    found = shape(folder.root / "build/.t.aside")
    return {name: each if isinstance(each, str) else each[0] for name, each in found.items() if each}


@pytest.mark.parametrize(
    "first, edit, second, moved, kept",
    [
        (FOLDER, "echo x >o/notes", FILE, "o", {"1/o/notes": b"x\n"}),
        (
            FOLDER,
            "echo x >o/notes; echo y >o/in/a",
            FILE,
            "o/in/a",
            {"1/o/in/a": b"y\n", "2/o/notes": b"x\n"},
        ),
        (EMPTY, "echo x >o/notes", LINK, "o", {"1/o/notes": b"x\n"}),
        (ELSEWHERE, "echo x >o", FILE, "o", {"1/o": b"x\n"}),
        (ELSEWHERE, "echo x >o", FOLDER, "o", {"1/o": b"x\n"}),
        (ELSEWHERE, "echo x >o", EMPTY, "o", {"1/o": b"x\n"}),
        (ELSEWHERE, "mkdir o", FILE, "o", {}),
        (ELSEWHERE, "ln -s ../../rules o", FILE, "o", {"1/o": "../../rules"}),
        (ELSEWHERE, "ln -s ../../rules o", FOLDER, "o", {"1/o": "../../rules"}),
        (FILE, "echo x >o", FILE, "o", {"1/o": b"x\n"}),
        (FILE, "echo x >o", OTHER, "o", {"1/o": b"x\n"}),
        (FILE, "echo x >o", FOLDER, "o", {"1/o": b"x\n"}),
        (FILE, "echo x >o", ELSEWHERE, "o", {"1/o": b"x\n"}),
        (FILE, "rm o; mkdir o; echo x >o/a", ELSEWHERE, "o", {"1/o/a": b"x\n"}),
        (LINK, "ln -sf here o", LINK, "o", {"1/o": "here"}),
        (LINK, "rm o; printf there >o", ELSEWHERE, "o", {"1/o": b"there"}),
    ],
)
def test_what_is_the_user_s_is_moved_aside(folder, capsys, first, edit, second, moved, kept):
    expected = build(folder, second)
    build(folder, first)
    change(folder, edit)
    assert build(folder, second) == expected
    assert aside(folder) == kept
    said = capsys.readouterr().err
    assert f"build/t/{moved} " in said
    assert f"build/.t.aside/1/{moved}" in said


def test_a_file_in_place_of_the_whole_folder_is_moved_aside(folder):
    folder.write({"build/t": "x"})
    assert list(build(folder, FILE)) == ["o"]
    assert aside(folder) == {"1/t": b"x"}


def test_nothing_is_moved_over_an_earlier_file(folder):
    for text in "xy":
        change(folder, f"echo {text} >o")
        build(folder, FILE)
    assert aside(folder) == {"1/o": b"x\n", "2/o": b"y\n"}


def test_an_edited_file_is_replaced_in_one_step(folder, monkeypatch):
    build(folder, FILE)
    change(folder, "echo x >o")
    replace, before = os.replace, []

    def watched(source, path):
        if str(path).endswith("build/t/o"):
            before.append(folder.read("build/t/o"))
        replace(source, path)

    monkeypatch.setattr(os, "replace", watched)
    build(folder, FILE)
    assert (before, aside(folder)) == (["x\n"], {"1/o": b"x\n"})


def test_clean_leaves_what_no_build_wrote(folder):
    build(folder, "mkdir -p o/empty o/used o/in; touch o/same o/edited o/relinked o/in/a")
    change(folder, "cd o; echo x >edited; touch used/notes; ln -sf same relinked; mv in real; ln -s real in")
    top, before = folder.root / "build/t", shape(folder.root / "build/t")
    assert clean(top, dry_run=True) == ["o/empty", "o/same"]
    assert shape(top) == before
    assert clean(top, dry_run=False) == ["o/empty", "o/same"]
    assert before.keys() - shape(top).keys() == {"o/empty", "o/same"}


@pytest.mark.parametrize("is_edited", [False, True])
@pytest.mark.parametrize("first", [FILE, LINK])
def test_a_list_without_digests_is_read(folder, first, is_edited):
    build(folder, first)
    assert json.loads(folder.read("build/.t.delivered"))["files"] == ["o"]
    folder.write({"build/.t.delivered": '{"version": 1, "files": ["o"]}'})
    if is_edited:
        change(folder, "rm o; echo x >o")
        os.utime(folder.root / "build/t/o", (time.time() + 5,) * 2)
    assert list(build(folder, ELSEWHERE)) == ["p"]
    assert aside(folder) == ({"1/o": b"x\n"} if is_edited else {})


class Killed(BaseException):
    pass


def is_killed(folder, script, steps):
    """Builds, but makes only so many changes under build/."""
    left = iter(range(steps))

    def mortal(call):
        def attempt(*paths, **options):
            is_change = "/build/" in str(paths[-1]) and "staging" not in str(paths[-1])
            if is_change and next(left, None) is None:
                raise Killed
            return call(*paths, **options)

        return attempt

    with pytest.MonkeyPatch.context() as patch:
        for name in "replace", "rename", "unlink", "rmdir":
            patch.setattr(os, name, mortal(getattr(os, name)))
        try:
            build(folder, script)
        except Killed:
            return True
    return False


@pytest.mark.parametrize("first, second", [(FILE, OTHER), *permutations([FILE, FOLDER, LINK, EMPTY], 2)])
def test_a_killed_delivery_leaves_nothing_that_seems_the_user_s(folder, first, second):
    expected = {script: build(folder, script) for script in (first, second, ELSEWHERE)}
    for third in expected:
        for steps in count():
            remove(folder.root / "build")
            build(folder, first)
            if not is_killed(folder, second, steps):
                break
            assert build(folder, third) == expected[third]
            assert not (folder.root / "build/.t.aside").exists()
        assert steps
