"""`ipubuild init --commands` in a cargo, CMake or make project."""

import shutil
import subprocess
import tomllib

import pytest
from projects import Folder, git, needs, shape

from ipubuild.init import init

MAIN = '#include <stdio.h>\nint answer(void);\nint main(void) { printf("%d", answer()); }\n'


def answer(number):
    return f"int answer(void) {{ return {number}; }}\n"


def crate(name, more=""):
    return f'[package]\nname = "{name}"\nversion = "0.1.0"\nedition = "2021"\n{more}'


@pytest.fixture
def project(tmp_path):
    (root := tmp_path / "my project").mkdir()
    return Folder(root)


def by_hand(project, script):
    return subprocess.check_output(script, shell=True, cwd=project.root, text=True)


def start(project, target):
    """Returns the stage that init wrote, and what it said. It must leave the project's files as they were."""
    before = shape(project.root)
    said = "\n".join(init(project.root, commands=True))
    after = shape(project.root)
    assert before.items() <= after.items()
    ours = {".gitignore", "cache", "cache/policy.toml", "rules", f"rules/{target}.toml"}
    assert after.keys() - before.keys() <= ours
    return tomllib.loads(project.read(f"rules/{target}.toml"))["stage"]["build"], said


@needs("cargo", "cc")
def test_a_workspace_with_no_lock_that_was_built_by_hand(project):
    needs_cache = '[dependencies]\ncache = { path = "../cache" }\n'
    extra = (
        '[features]\nmore = []\n[[bin]]\nname = "extra"\npath = "extra.rs"\nrequired-features = ["more"]\n'
    )
    project.write(
        {
            "Cargo.toml": '[workspace]\nresolver = "2"\nmembers = ["app", "cache", "ffi", "spare"]\n'
            'default-members = ["app", "cache", "ffi"]\n',
            "Makefile": "all:\n\tcargo build\n",
            "NOTICE": "one",
            "app/Cargo.toml": crate("my-app", needs_cache + extra),
            "app/extra.rs": "fn main() {}",
            "app/src/main.rs": 'fn main() { print!("{}", cache::NOTICE) }',
            "cache/Cargo.toml": crate("cache"),
            "cache/src/lib.rs": 'pub const NOTICE: &str = include_str!("../../NOTICE");',
            "ffi/Cargo.toml": crate("my-ffi", '[lib]\ncrate-type = ["cdylib"]\n'),
            "ffi/src/lib.rs": "",
            "spare/Cargo.toml": crate("spare"),
            "spare/src/main.rs": "fn main() {}",
        }
    )
    by_hand(project, "cargo check -q --offline -p cache && rm Cargo.lock")
    stage, _ = start(project, "cargo")
    assert stage["outputs"] == ["target/release/libmy_ffi.so", "target/release/my-app"]
    project.doit("build:cargo")
    project.write({"NOTICE": "two"})
    said = project.doit("build:cargo")
    assert "Compiling cache" in said
    assert "Compiling my-ffi" not in said
    assert by_hand(project, "build/cargo/target/release/my-app") == "two"


@needs("cargo")
def test_a_library_for_a_configured_target(project):
    host = by_hand(project, "rustc -vV | sed -n 's/^host: //p'").strip()
    config = f'[build]\ntarget = "{host}"\ntarget-dir = "elsewhere"\n'
    project.write({"Cargo.toml": crate("a-b"), "src/lib.rs": "", ".cargo/config.toml": config})
    start(project, "cargo")
    project.doit("build:cargo")
    assert (project.root / f"build/cargo/target/{host}/release/liba_b.rlib").is_file()


@needs("cargo")
@pytest.mark.parametrize(
    ("manifest", "reason"),
    [("[package", "cargo failed"), (crate("a", '[dependencies]\nb = { path = "../b" }'), "the build needs")],
)
def test_it_says_why_cargo_gives_no_outputs(project, manifest, reason):
    project.write(
        {"Cargo.toml": manifest, "src/lib.rs": "", "../b/Cargo.toml": crate("b"), "../b/src/lib.rs": ""}
    )
    stage, said = start(project, "cargo")
    assert stage["outputs"] == []
    assert reason in said


@pytest.mark.parametrize(
    "tool", [pytest.param(each, marks=needs(each, "cmake", "cc")) for each in ("ninja", "make")]
)
def test_cmake_delivers_a_program_that_finds_its_library(project, tool, monkeypatch):
    which = shutil.which
    project.write(
        {
            "CMakeLists.txt": """
                cmake_minimum_required(VERSION 3.14)
                project(demo C)
                file(WRITE ${CMAKE_SOURCE_DIR}/configured.txt "")
                add_subdirectory(lib)
                add_executable(app main.c)
                target_link_libraries(app answer)
                add_executable(broken EXCLUDE_FROM_ALL lib/answer.c)
                """,
            "lib/CMakeLists.txt": """
                add_library(answer SHARED answer.c)
                set_target_properties(answer PROPERTIES VERSION 1.2 SOVERSION 1)
                """,
            "lib/answer.c": answer(1),
            "main.c": MAIN,
            "debug/CMakeCache.txt": "",
        }
    )
    with monkeypatch.context() as patch:
        patch.setattr(shutil, "which", lambda name: which(name) if name == tool else None)
        stage, _ = start(project, "cmake")
    assert tool in stage["tools"]
    assert "debug" in stage["exclude"]
    project.doit("build:cmake")
    project.write({"lib/answer.c": answer(2)})
    said = project.doit("build:cmake")
    assert "answer.c.o" in said
    assert "main.c.o" not in said
    assert by_hand(project, "build/cmake/out/app") == "2"


@needs("make", "cc", "ar")
@pytest.mark.parametrize("name", ["Makefile", "makefile", "GNUmakefile"])
def test_make_uses_nothing_that_was_built_by_hand(project, name):
    rules = "all: app\napp: main.o libanswer.a\n\tcc -o $@ $^\nlibanswer.a: answer.o\n\tar rc $@ $^\n"
    project.write({name: rules, "main.c": MAIN, "answer.c": answer(1)})
    stage, _ = start(project, "make")
    assert (stage["outputs"], stage.get("scratch")) == (["app"], None)
    by_hand(project, "make")
    project.write({"answer.c": answer(2)})
    project.doit("build:make")
    assert by_hand(project, "build/make/app") == "2"


@needs("make", "cc", "git")
@pytest.mark.parametrize("folder", ["obj", "build"])
def test_make_keeps_its_folder_of_objects(project, folder):
    rules = (
        f"OBJECTS = $(patsubst %.c,{folder}/%.o,$(wildcard *.c))\n.PHONY: everything\n"
        f"everything: {folder} bin/app\n\t@echo done\nbin/app: LDLIBS = -lm\n"
        "bin/app: $(OBJECTS)\n\tmkdir -p bin && cc -o $@ $^\n"
        f"{folder}/%.o: %.c | {folder}\n\tcc -MMD -c $< -o $@\n{folder}:\n\tmkdir $@\n-include {folder}/*.d\n"
    )
    project.write(
        {"Makefile": rules, "main.c": MAIN, "answer.c": answer(1), ".gitignore": "data/\n", "data/a": ""}
    )
    git(project.root, "init", "-q")
    by_hand(project, "make")
    stage, _ = start(project, "make")
    assert (stage["outputs"], stage["scratch"]) == (["bin/app"], folder)
    assert "data" in stage["exclude"]
    project.doit("build:make")
    project.write({"answer.c": answer(2)})
    said = project.doit("build:make")
    assert "-c answer.c" in said
    assert "-c main.c" not in said
    assert by_hand(project, "build/make/bin/app") == "2"


@needs("make")
def test_outputs_that_make_does_not_name_are_left_to_fill_in(project):
    project.write({"Makefile": "all:\n\t$(MAKE) -C sub\n", "sub/Makefile": "made:\n\techo yes >$@\n"})
    _, said = start(project, "make")
    assert "fill in `outputs` in rules/make.toml" in said
    assert "has no outputs" in project.doit("build:make", status=3)
    filled = project.read("rules/make.toml").replace("outputs = []", 'outputs = ["sub/made"]')
    project.write({"rules/make.toml": filled})
    assert "fill in" not in start(project, "make")[1]
    project.doit("build:make")
    assert project.read("build/make/sub/made") == "yes\n"


def test_a_tool_that_is_not_installed(project, monkeypatch):
    project.write({"CMakeLists.txt": ""})
    monkeypatch.setenv("PATH", str(project.root))
    assert "cmake cannot be run" in start(project, "cmake")[1]
