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


LIBRARY = (
    "libanswer.a: answer.o\n\tar rc $@ $^\nanswer.o: number.h\n"
    'number.h: number\n\techo "#define NUMBER $$(cat $<)" >$@\n'
)


@needs("make", "cc", "ar")
@pytest.mark.parametrize("is_built_first", [True, False])
@pytest.mark.parametrize("call", ["$(MAKE) -C lib", "cd lib && make"])
@pytest.mark.parametrize("main", ["main.o", "obj/main.o"])
def test_a_sub_make_uses_nothing_that_was_built_by_hand(project, main, call, is_built_first):
    rules = (
        f"app: {main} lib/number\n\t{call}\n\tcc -o $@ $< lib/libanswer.a\n"
        f"{main}: main.c\n\tmkdir -p $(@D) && cc -c $< -o $@\n"
    )
    library = {"lib/Makefile": LIBRARY, "lib/answer.c": '#include "number.h"\n' + answer("NUMBER")}
    project.write({"Makefile": rules, "main.c": MAIN, "lib/number": "1", **library})
    by_hand(project, "make" if is_built_first else "true")
    start(project, "make")
    by_hand(project, "make")
    project.write({"lib/number": "2"})
    project.doit("build:make")
    assert by_hand(project, "build/make/app") == "2"


@needs("make")
def test_a_product_that_is_newer_than_the_rule_is_made_again(project):
    project.write({"Makefile": "app: text\n\tcp $< $@\n", "text": "1"})
    start(project, "make")
    project.write({"Makefile": "app: step\n\tcp $< $@\nstep: text\n\tcp $< $@\n", "step": "1", "text": "2"})
    project.doit("build:make")
    assert project.read("build/make/app") == "2"


@needs("make")
def test_make_keeps_what_is_shipped_or_configured(project):
    rules = (
        "include made.mk\napp: Makefile config.status shipped.a\n\techo $(N) | cat shipped.a - >$@\n"
        "Makefile: config.status\n\tfalse\nconfig.status: configure\n\tfalse\n"
        "made.mk: number\n\techo N=$$(cat $<) >$@\n"
    )
    project.write({"configure": "", "config.status": "", "Makefile": rules, "shipped.a": "a", "number": "1"})
    by_hand(project, "make")
    start(project, "make")
    project.write({"number": "2"})
    project.doit("build:make")
    assert project.read("build/make/app") == "a2\n"


@needs("make")
def test_a_generated_header_does_not_exclude_the_others(project):
    project.write({"Makefile": "app: a.h\n\tcat *.h >$@\na.h:\n\tprintf a >$@\n"})
    start(project, "make")
    project.write({"b.h": "b"})
    project.doit("build:make")
    assert project.read("build/make/app") == "ab"


@needs("make")
def test_make_gets_the_hidden_files_that_it_reads(project):
    rules = (
        "-include .config .later\nB := $(shell cat .b)\napp: .stamp\n\techo $(A)$(B)$(D) | cat .c - >$@\n"
        ".stamp:\n\ttouch $@\ndeploy:\n\tcat .env\n"
    )
    hidden = {".config": "include .mk/a", ".mk/a": "A = a", ".b": "b", ".c": "c", ".env": "", ".stamp": ""}
    project.write({"Makefile": rules, **hidden})
    assert start(project, "make")[0]["optional"] == [".b", ".c", ".config", ".later", ".mk/a"]
    project.write({".later": "D = d"})
    project.doit("build:make")
    assert project.read("build/make/app") == "cabd\n"


@needs("cargo", "cc", "git")
def test_sources_in_build_are_inputs_that_git_sees(project):
    sources = {"build/main.rs": "mod a; fn main() {}", "build/a/mod.rs": "", "src/build/mod.rs": ""}
    manifest = crate("a", 'build = "build/main.rs"')
    project.write({"Cargo.toml": manifest, "src/main.rs": "mod build; fn main() {}", **sources})
    assert "build/ holds sources" in start(project, "cargo")[1]
    project.doit("build:cargo")
    git(project.root, "init", "-q")
    assert set(by_hand(project, "git ls-files -o --exclude-standard build src/build").split()) == {*sources}


@needs("make", "git")
@pytest.mark.parametrize("is_tracked", [True, False])
def test_no_delivery_replaces_sources_in_build(project, is_tracked):
    rules = "app: build/a.o\n\tcp $< $@\nbuild/a.o: build/make/a\n\tcp $< $@\n"
    project.write({"Makefile": "include build/make/rules", "build/make/rules": rules, "build/make/a": "1"})
    by_hand(project, "git init -q && git add . && make" if is_tracked else "make")
    start(project, "make-build")
    project.write({"build/make/a": "2"})
    project.doit("build:make-build")
    assert project.read("build/make-build/app") == project.read("build/make/a") == "2"


@needs("make")
def test_the_projects_own_files_in_rules(project):
    own = {"rules/fold.toml": "[[rewrite]]\n", "rules/other.toml": '[stage.a]\nrun = ["true"]\n'}
    project.write({"Makefile": "app:\n\tcat rules/* >$@\n", **own})
    _, said = start(project, "make")
    assert "move rules/fold.toml to" in said
    project.doit("build:make")
    assert project.read("build/make/app") == "[[rewrite]]\n"


@needs("cargo")
def test_the_host_tuple_and_a_dangling_link(project):
    config = '[build]\ntarget = "host-tuple"\n'
    project.write({"Cargo.toml": crate("a"), "src/lib.rs": "", ".cargo/config.toml": config})
    (project.root / "compile_commands.json").symlink_to("nowhere")
    stage, _ = start(project, "cargo")
    assert "compile_commands.json" in stage["exclude"]
    project.doit("build:cargo")
