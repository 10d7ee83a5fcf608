"""Which files a pattern names, and how much work it takes to find them."""

import os
import random
from fnmatch import fnmatchcase
from pathlib import Path
from types import SimpleNamespace

import pytest
from projects import shell

from ipubuild import BuildError
from ipubuild.core import globs
from ipubuild.ipu.models.inputs import patterns


def lay_out(top, files=(), links=()):
    for name in (*files, *links):
        (top / name).parent.mkdir(parents=True, exist_ok=True)
        (top / name).symlink_to(links[name]) if name in links else (top / name).touch()


def found(top, pattern):
    return " ".join(sorted(globs.files(top, pattern, ())))


def samples(top, pattern):
    rule = SimpleNamespace(root=top, validation_inputs=[pattern], beside=lambda _: "rule")
    return " ".join(patterns.for_validation(rule))


@pytest.fixture
def listings(monkeypatch):
    """Fails as soon as any folder is listed twice."""
    seen, scandir = set(), os.scandir

    def once(path):
        if not isinstance(path, int):
            assert os.path.realpath(path) not in seen
            seen.add(os.path.realpath(path))
        return scandir(path)

    monkeypatch.setattr(os, "scandir", once)
    return seen


@pytest.mark.parametrize(
    "pattern, names",
    [
        *((each, "src/a.c src/sub/b.c") for each in ("src/**", "src/*", "**", "*", "s?c", "src/**/")),
        ("src", "src/.git/x src/.y src/a.c src/sub/.x src/sub/b.c"),
        ("src/.*", "src/.git/x src/.y"),
        ("**/.x", "src/sub/.x"),
        ("src/.git/*", "src/.git/x"),
        ("src/*/**", "src/sub/b.c"),
        ("src/*/../a.c", "src/a.c"),
    ],
)
def test_only_a_plain_name_or_a_dot_brings_hidden_files(tmp_path, pattern, names):
    files = ["src/a.c", "src/.y", "src/.git/x", "src/sub/b.c", "src/sub/.x"]
    lay_out(tmp_path, files, {"src/.#a.c": "me@host.1", "src/sub/.#b.c": "me@host.1"})
    assert found(tmp_path, pattern) == names


@pytest.mark.parametrize("settings", [{"inputs": ["src"]}, {"inputs": ["src/**"]}, {"tools": ["src"]}])
def test_an_editor_s_lock_changes_nothing(folder, settings):
    folder.write({"src/a.c": "", "rules/t.toml": shell("s", "touch o", outputs=["o"], **settings)})
    folder.build()
    lay_out(folder.root, links={"src/.#a.c": "me@host.1"})
    assert not folder.build()


@pytest.mark.parametrize("link, pattern", [("src/b.c", "src"), ("src/b.c", "src/*"), ("src/.b", "src/.b")])
def test_any_other_dangling_link_is_an_error(folder, link, pattern):
    folder.write({"rules/t.toml": shell("s", "touch o", outputs=["o"], inputs=[pattern])})
    lay_out(folder.root, links={link: "nowhere"})
    with pytest.raises(BuildError, match=f"Cannot read {link}"):
        folder.build()


@pytest.mark.parametrize("find", [found, samples])
@pytest.mark.parametrize(
    "pattern, names",
    [("*.txt", "*.txt a.txt"), ("a[1].c", "a1.c a[1].c"), ("b[*].c", "b[*].c"), ("a[[]1].c", "a[1].c")],
)
def test_a_pattern_is_a_pattern_and_also_a_name(tmp_path, find, pattern, names):
    lay_out(tmp_path, ["*.txt", "a.txt", "a[1].c", "a1.c", "a[[]1].c", "b[*].c"])
    assert find(tmp_path, pattern) == names


def test_a_model_s_samples_are_files_and_keep_their_names(tmp_path):
    lay_out(tmp_path, ["p/a", "p/.b", "p/in/c"], {"p/loop": ".", "p/broken": "nowhere"})
    assert samples(tmp_path, "./p/*") == "./p/a"
    assert samples(tmp_path, "p/**") == "p/a p/in/c"
    assert samples(tmp_path / "p/in", "../?") == "../a"
    assert samples(tmp_path, f"{tmp_path}/p/*") == f"{tmp_path}/p/a"


@pytest.mark.parametrize("find", [found, samples])
@pytest.mark.parametrize(
    "pattern", ["**/" * 30 + "*c", "**/a/" * 10 + "**", "**/*", "**/" + "*a" * 40 + "*c"]
)
def test_each_folder_is_listed_once(tmp_path, listings, find, pattern):
    lay_out(tmp_path, [name := "a/" * 30 + "a" * 200 + "c", "." + "a" * 200])
    assert find(tmp_path, pattern) == name


@pytest.mark.parametrize("pattern", ["**/*.c", "src/**", "src"])
@pytest.mark.parametrize("leads_to", [lambda at: [at + 1] * 2, lambda _: range(30)], ids=["ladder", "mesh"])
def test_links_that_lead_to_no_file_are_not_tried_by_every_route(tmp_path, listings, pattern, leads_to):
    links = {f"src/{at}/{name}": f"../{to}" for at in range(30) for name, to in enumerate(leads_to(at))}
    lay_out(tmp_path, ["src/a.c"], links)
    (tmp_path / "src/30").mkdir()
    assert found(tmp_path, pattern) == "src/a.c"


def test_a_file_has_a_name_for_each_route(tmp_path, listings):
    lay_out(tmp_path, ["lib/x"], {"a": "lib", "b": "lib"})
    assert found(tmp_path, "**/x") == "a/x b/x lib/x"


def routes(path, above=()):
    """The parts of every file's name."""
    above = (*above, path.resolve())
    for child in path.iterdir():
        if not child.is_dir():
            if child.exists() or child.name[0] != ".":
                yield (child.name,)
        elif not any(each.is_relative_to(child.resolve()) for each in above):
            yield from ((child.name, *rest) for rest in routes(child, above))


def fits(parts, names):
    if not parts:
        return not any(name[0] == "." for name in names)
    if not names:
        return False
    is_seen = names[0][0] != "." or parts[0][0] == "."
    if parts[0] == "**":
        return fits(parts[1:], names) or (is_seen and fits(parts, names[1:]))
    return is_seen and fnmatchcase(names[0], parts[0]) and fits(parts[1:], names[1:])


@pytest.mark.parametrize("seed", range(30))
def test_any_pattern_finds_what_a_plain_search_does(tmp_path, seed):
    chance, folders = random.Random(seed), [tmp_path]
    for _ in range(40):
        path = chance.choice(folders) / chance.choice(["a", "b", "ab", ".a", "a.c", "*"])
        if os.path.lexists(path):
            continue
        if (kind := chance.choice("ddfffll")) == "d":
            path.mkdir()
            folders.append(path)
        else:
            path.touch() if kind == "f" else path.symlink_to(chance.choice([*folders, Path("nowhere")]))
    everything = list(routes(tmp_path))
    assert found(tmp_path, ".").split() == sorted(map("/".join, everything))
    wild = ["**", "**", "*", "?", "a*", ".*", "*.c", "[ab]"]
    for _ in range(40):
        parts = [chance.choice(wild), *chance.choices([*wild, "a", "b"], k=chance.randrange(4))]
        expected = sorted("/".join(names) for names in everything if fits(parts, names))
        assert found(tmp_path, "/".join(parts)).split() == expected, parts
