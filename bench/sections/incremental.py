"""Cargo and CMake as stages with a scratch folder, beside the bare tools, on generated projects."""

import json
import os
import re
import shutil
import subprocess
import sys
from collections import defaultdict
from pathlib import Path
from statistics import median

from bench.measure import DOIT, heading, row, timed, timed_output
from ipubuild.init import init

# Each crate or library, with those that it uses.
PARTS = {
    "shapes": (),
    "numbers": (),
    "planner": ("shapes",),
    "placer": ("shapes",),
    "kernels": ("numbers",),
    "packer": ("numbers",),
    "compiler": ("planner", "placer", "kernels", "packer"),
}
TOP, LEAF = "compiler", "shapes"
COLD, NO_OP, NO_TOOL = "cold", "no-op", "no-op of a rule with no tool"
TOP_EDIT, LEAF_EDIT = "an edit to the top", "an edit to a leaf"
BACK, CLONE = "back to a built branch", "a second clone"
PLAIN_RULE = '[stage.copy]\nrun = ["cp", "dodo.py", "out"]\ninputs = ["dodo.py"]\noutputs = ["out"]\n'


class Cargo:
    name, programs, program = "cargo", ("cargo", "rustc", "cc"), f"target/release/{TOP}"
    functions, step = 24, r"Compiling (\w+)"
    edited = f"crates/{TOP}/src/main.rs", f"crates/{LEAF}/src/lib.rs"
    first = later = ("cargo", "build", "--offline", "--release")
    rule = f"""
        [stage.cargo]
        run = {json.dumps(first)}
        inputs = ["Cargo.toml", "Cargo.lock", "crates"]
        optional = [".cargo/config.toml"]
        tools = {{ rust = "~/rust" }}
        scratch = "target"
        outputs = ["{program}"]
        """

    def __init__(self):
        self.toolchain = Path(subprocess.check_output(["rustc", "--print", "sysroot"], text=True).strip())
        size = sum(file.lstat().st_size for file in self.toolchain.rglob("*"))
        self.title = f"cargo, with a toolchain of {size / 1e9:.1f} GB"

    def install(self, home):
        """Both sides start the toolchain's own cargo, with no rustup between."""
        (home / "rust").symlink_to(self.toolchain)
        return {"PATH": f"{home}/rust/bin{os.pathsep}{os.environ['PATH']}", "CARGO_HOME": f"{home}/.cargo"}

    def files(self, functions):
        yield "Cargo.toml", '[workspace]\nresolver = "2"\nmembers = ["crates/*"]\n'
        for part, used in sorted(PARTS.items()):
            package = f'name = "{part}"\nversion = "0.1.0"\n'
            paths = "".join(f'{each} = {{ path = "../{each}" }}\n' for each in used)
            yield (
                f"crates/{part}/Cargo.toml",
                f'[package]\n{package}edition = "2021"\n[dependencies]\n{paths}',
            )
            code = "const EDITION: u64 = 1;\n" + "".join(
                f"#[inline(never)] fn f{n}(x: u64) -> u64 {{\n"
                f"    #[derive(PartialEq, Eq, PartialOrd, Ord)] struct Key(u64);\n"
                f"    let mut map = std::collections::BTreeMap::new();\n"
                f"    for k in 0..x + 20 {{ map.insert(Key(k * {n + 3} % 31), [k; {n + 1}]); }}\n"
                f"    map.remove(&Key(x));\n"
                f"    map.into_values().map(|each| each[{n}]).sum()\n}}\n"
                for n in range(functions)
            )
            terms = [
                "EDITION",
                *(f"f{n}(x)" for n in range(functions)),
                *(f"{each}::sum(x)" for each in used),
            ]
            code += f"pub fn sum(x: u64) -> u64 {{ {' + '.join(terms)} }}\n"
            main = 'fn main() { println!("{}", sum(std::env::args().count() as u64)) }\n'
            yield (self.edited[0], code + main) if part == TOP else (f"crates/{part}/src/lib.rs", code)


class CMake:
    name, programs, program = "cmake", ("cmake", "ninja", "c++"), f"out/{TOP}"
    title, functions, step = "CMake with Ninja", 9, r"\[\d+/\d+\] (.+)"
    edited = f"src/{TOP}/sum.cpp", f"src/{LEAF}/{LEAF}.h"
    first = ("sh", "-ec", "cmake -S . -B out -G Ninja -DCMAKE_BUILD_TYPE=Release; cmake --build out")
    later = ("cmake", "--build", "out")
    rule = f"""
        [stage.cmake]
        run = {json.dumps(first)}
        inputs = ["CMakeLists.txt", "src"]
        tools = ["cmake", "ninja"]
        scratch = "out"
        outputs = ["{program}"]
        """

    def install(self, home):
        return {}

    def files(self, functions):
        """Each function has a file, which includes the headers of its library and of those that it uses."""
        lines = ["cmake_minimum_required(VERSION 3.14)", "project(bench CXX)", "include_directories(src)"]
        for part, used in PARTS.items():
            names = [f"{part}_{n}" for n in range(functions)]
            edition = f"const long {part}_EDITION = 1;\n"
            declared = "".join(f"long {name}(long);\n" for name in [*names, part])
            yield f"src/{part}/{part}.h", declared + ("" if part == TOP else edition)
            includes = "".join(f'#include "{each}/{each}.h"\n' for each in [part, *used])
            for n, name in enumerate(names):
                code = (
                    f"#include <algorithm>\n#include <map>\n#include <string>\n#include <vector>\n{includes}"
                    f"long {name}(long x) {{\n"
                    f"    std::map<std::string, std::vector<long>> map;\n"
                    f"    while (x++ < 20) map[std::to_string(x % 3)].push_back(x * {n + 3} % 31);\n"
                    f'    std::stable_sort(map["1"].begin(), map["1"].end());\n'
                    f'    return map["1"].back();\n}}\n'
                )
                yield f"src/{part}/{name}.cpp", code
            terms = " + ".join([f"{part}_EDITION", *(f"{name}(x)" for name in [*names, *used])])
            code = f"long {part}(long x) {{ return {terms}; }}\n"
            main = (
                f'#include <cstdio>\nint main(int count, char **) {{ std::printf("%ld", {TOP}(count)); }}\n'
            )
            yield f"src/{part}/sum.cpp", includes + (edition + code + main if part == TOP else code)
            listed = " ".join(f"src/{part}/{name}.cpp" for name in [*names, "sum"])
            lines.append(f"add_{'executable' if part == TOP else 'library'}({part} {listed})")
            lines.append(f"target_link_libraries({part} PRIVATE {' '.join(used)})")
        yield "CMakeLists.txt", "\n".join([*lines, ""])


def git(root, *arguments):
    settings = "user.name=bench", "user.email=bench@localhost", "commit.gpgsign=false"
    timed(["git", *(word for setting in settings for word in ("-c", setting)), *arguments], root)


class Bare:
    """A clone with a home folder of its own. `build` gives the seconds, and the steps that ran."""

    def __init__(self, tool, source, folder):
        self.tool, self.root, home = tool, folder / "project", folder / "home"
        home.mkdir(parents=True)
        git(source, "clone", ".", self.root)
        self.program = self.root / tool.program
        remote = str(folder.with_name("remote"))
        self.variables = {"HOME": str(home), "IPUBUILD_REMOTE": remote} | tool.install(home)

    def build(self):
        return self.measure(self.tool.later if self.program.exists() else self.tool.first)

    def measure(self, command):
        seconds, printed = timed_output(command, self.root, self.variables)
        return seconds, set(re.findall(self.tool.step, printed))

    def answer(self):
        return subprocess.check_output([self.program])

    def edit(self, name):
        (self.root / name).write_text(re.sub(r"(EDITION.* = )1;", r"\g<1>2;", (self.root / name).read_text()))


class Ours(Bare):
    def __init__(self, tool, source, folder):
        super().__init__(tool, source, folder)
        self.program = self.root / "build/t" / tool.program

    def build(self, target="t"):
        seconds, steps = self.measure([*DOIT, f"build:{target}"])
        stages = json.loads((self.root / "build/last-run.json").read_text())["stages"]
        # A cache hit can show a log too.
        return seconds, steps if any(stage["outcome"] == "ran" for stage in stages) else set()


def generate(tool, source, scale):
    source.mkdir()
    list(init(source, commands=True))
    (source / "rules/hello.toml").unlink()
    rules = ("rules/t.toml", tool.rule), ("rules/plain.toml", PLAIN_RULE)
    for name, text in *tool.files(max(1, round(tool.functions * scale))), *rules:
        (source / name).parent.mkdir(parents=True, exist_ok=True)
        (source / name).write_text(text)
    if isinstance(tool, Cargo):
        timed(["cargo", "generate-lockfile", "--offline"], source)
    git(source, "init", "--initial-branch=main")
    git(source, "add", ".")
    git(source, "commit", "-m", "Generate")
    return source


def turn(tool, kinds, source, folder, results):
    """Adds to each case once, or thrice for a no-op. The two sides take turns within a case."""
    (folder / "remote").mkdir(parents=True)
    sides = {kind: kind(tool, source, folder / kind.__name__) for kind in kinds}

    def measure(case):
        for kind, side in sides.items():
            results[case][kind].append(side.build())
        if sides[Ours].answer() != sides[Bare].answer():
            sys.exit(f"The two sides' programs disagree, after {case}.")
        return sides[Ours].answer()

    answers = [measure(COLD)]
    sides[Ours].build("plain")
    for side in sides.values():
        side.build()
        git(side.root, "switch", "--create", "edits")
    for _ in range(3):
        measure(NO_OP)
        results[NO_TOOL][Ours].append(sides[Ours].build("plain"))
    for case, name in zip((TOP_EDIT, LEAF_EDIT), tool.edited, strict=True):
        for side in sides.values():
            side.edit(name)
        answers.append(measure(case))
    if len(set(answers)) < len(answers):
        sys.exit("An edit did not change what the program prints.")
    for side in sides.values():
        git(side.root, "commit", "-am", "Edit")
        git(side.root, "switch", "main")
    back = measure(BACK)
    clone = Ours(tool, source, folder / "second")
    results[CLONE][Ours].append(clone.build())
    results[CLONE][Bare] = results[COLD][Bare]
    if {back, clone.answer()} != {answers[0]}:
        sys.exit("Going back, or a second clone, gave another program.")
    shutil.rmtree(folder)


def report(tool, results):
    heading(tool.title, "bare, s", "ipubuild, s", "Ratio", "steps, bare", "steps, ipubuild", "the same")
    for case, sides in results.items():
        ours = median(seconds for seconds, _ in sides[Ours])
        if Bare not in sides:
            row(case, "", ours, "", "", "", "")
            continue
        bare = median(seconds for seconds, _ in sides[Bare])
        steps = [[ran for _, ran in sides[kind]] for kind in (Bare, Ours)]
        counts = [max(map(len, each)) for each in steps]
        same = "yes" if steps[0] == steps[1] else "no"
        row(case, bare, ours, ours / bare, *counts, same if all(counts) else "")


def run(folder, options):
    for kind in Cargo, CMake:
        if missing := [program for program in kind.programs if not shutil.which(program)]:
            print(f"\n{kind.name} is left out, because {missing[0]} is not installed.")
            continue
        tool, results = kind(), defaultdict(lambda: defaultdict(list))
        source = generate(tool, folder / tool.name, options.scale)
        for number in range(options.runs):
            turn(tool, (Ours, Bare) if number % 2 else (Bare, Ours), source, folder / "turn", results)
        report(tool, results)
    print("\nThe top is the program's own source. The leaf is a crate, or a header, that two libraries use.")
    print(
        "ipubuild's times include writing to a folder remote. A bare tool's second clone is its cold build."
    )
