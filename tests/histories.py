"""Plays a seeded history of edits, losses, upgrades and signals. Each build must equal a clean one."""

import json
import os
import random
import shutil
import signal
import sys
import time
from collections import Counter
from contextlib import contextmanager
from functools import cache
from itertools import chain
from pathlib import Path
from unittest import mock

from projects import Folder, install, is_alive, shape, shell, wait_until

from ipubuild import BuildError, Files, Stage, Target
from ipubuild.core import observed
from ipubuild.core.declare.walk import walk
from ipubuild.core.store import leads, upkeep
from ipubuild.core.store.blob import leaves
from ipubuild.core.store.disk import remove
from ipubuild.core.store.records import key_of

SHAPES = (
    "seq 1500 >o",
    "seq 1500 >o; chmod +x o",
    "mkdir o",
    "ln -s nowhere o",
    "mkdir -p o/v1; seq 1500 >o/v1/f; ln -s v1 o/now",
    "mkdir -p o/v1 o/now; seq 1500 | tee o/v1/f >o/now/f",
    "mkdir -p o/v1 o/now/f; ln -s ../now o/v1/f",
    "mkdir o; seq 1500 >o/v1; ln -s $PWD/o/v1 o/now",
)
WORK = """
import multiprocessing, os, subprocess
from pathlib import Path
import outer, told

def look(data: Path) -> str:
    names = sorted(str(path.relative_to(data)) for path in data.rglob("*"))
    return f"{names} {Path(__file__).with_name('flag').exists()} {outer.VALUE} " * 200

def far() -> str:
    here, top = Path(__file__).parents[:2]
    with multiprocessing.Pool(1) as pool:
        forked = pool.apply(Path.read_text, [here / "forked"])
    child = subprocess.getoutput(f"cat {here}/child; cat {top}/sdk/local/header || cat {top}/sdk/v2/header")
    child = child.replace(str(top), "")
    return f"{os.environ.get('HISTORY_MODE')} {(top / 'labels').read_text()} {forked} {child} {told.__doc__}"

def shout(text: str) -> str:
    return text.upper()
"""
PYTHON = """
look = Stage("python/look", "work:look", {"data": Files("data", ["*.txt"])})
python = Target("python", {"out": Stage("python/shout", "work:shout", {"text": look})})
far = Target("far", {"out": Stage("far/s", "work:far")})
"""
DODO = f"""
from ipubuild import *
DOIT_CONFIG = doit_config()
{PYTHON}
def task_ipubuild():
    return tasks(python, far)
"""
# As in many Makefiles, no rule names a header, and an archive keeps the members that it had.
MAKEFILE = """
MODE = {default}
out/program: out/archive
\tcat $</* >$@
out/archive: $(patsubst %.c,out/%.o,$(wildcard *.c))
\tmkdir -p $@; cp $^ $@; touch $@
out/%.o: %.c
\techo $(MODE) >$@
\tif grep -q halt $<; then echo >{top}/halted; sleep 99; fi
\tcat $< {top}/outside.h >>$@
\t$(if $(filter b,$*),cat own.h >>$@)
"""
# What each target's result depends on.
SETTINGS = {
    "chain": {"a": "xXyz", "b": "xXyz", "numbers": (1400, 1600)},
    "shapes": {"shape": SHAPES, "source": ("file", "folder", "link")},
    "python": {"extra": ("absent", "file", "folder"), "flag": (False, True), "inner": ("1 a", "1 b", "2 c")},
    "traced": {
        "header": "xyz",
        "shadow": ("absent", "file", "link"),
        "sdk": ("v1", "v2"),
        "back end": ("cat", "tac"),
        "plug-in": (False, True),
        "used": ("one", "two"),
        "one": "xy",
        "two": "xy",
    },
    "far": {
        "variable": (None, "debug", "release"),
        "labels": "xy",
        "forked": "xy",
        "child": "xy",
        "docstring": "xy",
        "shadow": ("absent", "file", "link"),
    },
    "made": {
        "a.c": "xyz",
        "b.c": "xyz",
        "c.c": (None, "x", "y"),
        "own.h": "xy",
        "outside.h": "xy",
        "option": ("", "MODE=fast", "MODE=small"),
        "default": ("plain", "safe"),
    },
    "lucky": {"luck": ("good 1", "good 2", "good 3", "bad")},
}
# The settings that are stages' own input files.
OWN_FILES = {"chain": "ab", "shapes": ["source"], "python": ["extra"], "traced": ["used", "one", "two"]}
EVENTS = {"chain": 12, "shapes": 18, "python": 12, "lucky": 10, "traced": 30, "far": 24, "made": 40}
EVENTS |= {"evict": 8, "collect": 8, "damage": 10, "delete": 10, "lose": 8, "interrupt": 4, "kill": 4}


class Checkout(Folder):
    """The project in some state, with a folder of libraries and other outside files of its own."""

    def __init__(self, top, state):
        super().__init__(top / "project", {"dodo.py": DODO, "work.py": WORK, "data/a.txt": ""})
        self.top, self.state, self.snapshots = top, {}, {}
        install(top / "site", "outer", "1", "from inner import VALUE", ["inner"])
        for name, value in state.items():
            self.set(name, value)

    def set(self, name, value):
        self.state[name] = value
        match name:
            case "a" | "b":
                self.write({f"{name}.txt": value})
            case "numbers":
                self.write({"rules/chain.toml": _chain(value)})
            case "shape":
                pause = (
                    f"if [ -e {self.top}/pause ]; then setsid sleep 99 & echo $! >{self.top}/pid; wait; fi"
                )
                rule = shell("make", f"{pause}; {value}", outputs=["o"])
                both = {"needs": ["make"], "inputs": ["source"], "outputs": ["o", "listed"]}
                rule += shell("list", "find o source -printf '%p %y %l\\n' | sort >listed", **both)
                self.write({"rules/shapes.toml": rule})
            case "source" | "extra":
                remove(path := self.root / {"source": "source", "extra": "data/extra"}[name])
                if value == "link":
                    path.symlink_to("data/a.txt")
                elif value != "absent":
                    self.write({path / "inner" if value == "folder" else path: "text"})
            case "flag":
                (self.root / "flag").touch() if value else remove(self.root / "flag")
            case "inner":
                version, text = value.split()
                install(self.top / "site", "inner", version, f"VALUE = {text!r}")
            case "header" | "sdk" | "back end" | "shadow" | "plug-in":
                _install_sdk(self.top, self.state)
                self.write({"rules/traced.toml": _traced(self.top)})
            case "used" | "one" | "two":
                self.write({f"traced/{name}": value})
            case "forked" | "child" | "docstring" | "labels":
                file = {"docstring": "told.py", "labels": "../labels"}.get(name, name)
                self.write({file: repr(value)})
            case "a.c" | "b.c" | "c.c" | "own.h" | "outside.h":
                remove(path := (self.top if name == "outside.h" else self.root) / name)
                if value:
                    path.write_text(value)
                    os.utime(path, (1, 1))
            case "option":
                files = {"inputs": ["Makefile", "*.c", "own.h"], "outputs": ["out/program"]}
                self.write({"rules/made.toml": shell("make", f"make -s {value}", scratch="out", **files)})
            case "default":
                (self.root / "Makefile").write_text(MAKEFILE.format(default=value, top=self.top))
            case "luck":  # The file stands for chance, which no trace sees.
                (self.top / "luck").write_text(f"{value}\n")
                rule = shell(
                    "noise", f"(cat {self.top}/luck; seq 1500) >noise", outputs=["noise"], trace=False
                )
                rule += shell("first", "head -1 noise >first", needs=["noise"], outputs=["first"])
                rule += shell("keep", "cp noise kept", needs=["noise"], outputs=["kept"])
                rule += shell("judge", "grep -q good noise", needs=["noise"], pool="verdict")
                self.write({"rules/lucky.toml": rule})

    def deliver(self, names, notes=None, unedited=None):
        """Returns the keys of the stages that ran, by name, and the error if there was one.

        Like doit, it keeps what it observed if there would be nothing left to do. After an edit, it takes the
        `notes` that still hold, and the stages that are `unedited`.
        """
        space = {"Files": Files, "Stage": Stage, "Target": Target}
        exec(PYTHON, space)
        observed.begin(notes)
        with self.environment(), self.open(space["python"], space["far"]) as context:
            failure, self.written = "", set()
            standing = context.engine.take_as_read(unedited or {})
            for node, needs, *_ in walk(list(map(context.project.outputs, names))):
                standing.admit(node, needs)
            try:
                for name in names:
                    if not context.engine.delivery(target := context.project.target(name)).is_current():
                        self.written.add(name)
                        context.engine.deliver(target)
            except BuildError as error:
                failure = str(error)
            is_kept = not failure and context.engine.is_all_kept()
            rows, saved = context.finish()["stages"], context.engine.as_saved()
            self.keys = {row["name"]: row["key"] for row in rows}
        if is_kept and (notes := observed.notes()):
            self.snapshots[tuple(names)] = json.dumps([self.variables(), notes, saved])
        observed.give_up()
        return {row["name"]: row["key"] for row in rows if row["outcome"] == "ran"}, failure

    @contextmanager
    def environment(self):
        with (
            mock.patch.object(sys, "path", [str(self.top / "site"), *sys.path]),
            mock.patch.dict(os.environ, self.variables()),
        ):
            yield

    def check_snapshots(self):
        """After a quick no-op or a narrow build, a full one must find the same keys and do nothing.

        It gives the kind of each that it checks.
        """
        for names, snapshot in list(self.snapshots.items()):
            variables, notes, saved = json.loads(snapshot)
            with self.environment():
                edited = observed.drop_changed(notes) if variables == self.variables() else None
            if edited is None:
                continue
            keys = {name: row["key"] for name, (row, _) in saved.items()}
            if edited:
                assert not self.deliver(names, notes, {name: saved[name] for name in saved.keys() - edited})[
                    1
                ]
                keys = self.keys
            assert self.deliver(names) == ({}, "") and not self.written and self.keys == keys, names
            yield "narrow builds" if edited else "quick no-ops"

    def variables(self):
        return {"HISTORY_MODE": self.state["variable"]} if self.state["variable"] else {}

    def whole_keys(self):
        """Those of the results that are sound, and that a lookup can find.

        Reading a damaged blob drops it, so this reads a copy of the store.
        """
        remove(copy := self.top / "copy")
        with self.open(store=shutil.copytree(self.store.parent, copy, symlinks=True)) as context:
            records = list(upkeep.records(context.cache.store))
            sound = context.cache.store.blobs.is_sound
            whole = [each for each in records if all(sound(blob) for _, blob in leaves(each.outputs))]
            sets = {each.key: leads.read_sets(each) for each in records if leads.is_lead(each)}

            def is_led_to(record):
                firsts = (
                    (names, {name: text for name, text in record.manifest.items() if name not in names})
                    for names in map(set, chain(*sets.values()))
                    if names <= record.manifest.keys()
                )
                return any(
                    sorted(names) in sets.get(leads.key_for(key_of(first)), ()) for names, first in firsts
                )

            return {each.key for each in whole if "trace" not in each.manifest or is_led_to(each)}

    def disturb(self, event, chance):
        files = [*self.store.rglob("*"), *self.root.glob("build/[!.]*/**/*")]
        files = sorted(path for path in files if path.is_file() and not path.is_symlink())
        match event:
            case "evict":
                with self.open() as context:
                    keys = sorted(record.key for record in upkeep.records(context.cache.store))
                    upkeep.evict(context.cache.store, chance.sample(keys, min(2, len(keys))))
            case "collect":
                pool, size = chance.choice(["program", "package"]), chance.choice([0, 12, 40])
                self.write({"cache/policy.toml": f"pool.{pool}.size = '{size} kB'"})
                with self.open() as context:
                    upkeep.collect(context.cache.store)
                (self.root / "cache/policy.toml").unlink()
            case "damage":
                for path in chance.sample(files, min(4, len(files))):
                    data = bytearray(path.read_bytes() or b"?")
                    data[chance.randrange(len(data))] ^= 1 << chance.randrange(8)
                    path.write_bytes(data)
            case "delete":
                for path in chance.sample(files, min(4, len(files))):
                    path.unlink()
            case "lose":
                remove(self.store / "blobs")
                remove(self.root / "build" / chance.choice(["lucky", *SETTINGS]))
            case "interrupt":
                self.interrupt(chance)
            case "kill":
                self.kill_make(chance)
            case target:
                name, values = chance.choice(list(SETTINGS[target].items()))
                self.set(name, chance.choice(values))

    def kill_make(self, chance):
        """When half of an object has been written."""
        remove(halted := self.top / "halted")
        before = self.state["a.c"]
        self.set("a.c", "halt")
        build = self.start("build:made")
        wait_until(halted.exists)
        build.send_signal(chance.choice([signal.SIGINT, signal.SIGKILL]))
        build.communicate(timeout=60)
        self.set("a.c", before)

    def interrupt(self, chance):
        """At any moment of a build in which one stage never ends."""
        (self.top / "pause").touch()
        remove(pid := self.top / "pid")
        build = self.start("-a", "-c", "build", PYTHONPATH=str(self.top / "site"), **self.variables())
        if chance.random() < 0.5:
            wait_until(lambda: pid.exists() and pid.read_text())
        time.sleep(chance.uniform(0, 0.5))
        build.send_signal(chance.choice([signal.SIGINT, signal.SIGTERM, signal.SIGKILL]))
        build.communicate(timeout=60)
        assert build.returncode
        assert not (pid.exists() and pid.read_text() and is_alive(int(pid.read_text())))
        (self.top / "pause").unlink()


def play(top, seed, events):
    """Returns how often each kind of event happened, and each use of a snapshot."""
    chance, played, checked = random.Random(seed), Counter(), Counter()
    start = {name: values[0] for settings in SETTINGS.values() for name, values in settings.items()}
    checkout = Checkout(top / "played", start)
    checkout.deliver(SETTINGS)

    @cache
    def clean(target, *values):
        remove(top / "clean")
        fresh = Checkout(top / "clean", start | dict(zip(SETTINGS[target], values, strict=True)))
        assert not fresh.deliver([target])[1]
        return shape(fresh.root / "build" / target)

    while played.total() < events:
        for event in chance.choices(list(EVENTS), list(EVENTS.values()), k=chance.randint(1, 6)):
            checkout.disturb(event, chance)
            played[event] += 1
            checked.update(checkout.check_snapshots())
        whole = checkout.whole_keys()
        ran, failure = checkout.deliver(SETTINGS)
        assert not {name for name, key in ran.items() if key in whole}, (seed, played.total())
        if failure:
            _overturn(checkout, failure)
        # The lucky stage may stand from any earlier luck. All else must be as if that were today's.
        state = checkout.state | {"luck": checkout.read("build/lucky/kept").partition("\n")[0]}
        for target, settings in SETTINGS.items():
            expected = clean(target, *map(state.get, settings))
            assert shape(checkout.root / "build" / target) == expected, (seed, played.total(), target)
        assert not [*checkout.store.glob("sessions/*"), *checkout.root.glob("build/*.staging")]
        time.sleep(0.05)  # No snapshot vouches for a file that has only just been written.
        for target in chance.sample(list(SETTINGS), 3):
            checkout.deliver([target])
        checkout.deliver([target := chance.choice(list(OWN_FILES))])
        checkout.set(name := chance.choice(OWN_FILES[target]), chance.choice(SETTINGS[target][name]))
        checked.update(checkout.check_snapshots())
    return played, checked


def _overturn(checkout, failure):
    """Only the verdict on bad bytes may fail a build. Better luck and a new run then mend it."""
    assert "lucky/judge: FAILED" in failure
    checkout.set("luck", "good 1")
    with checkout.open() as context:
        noise = context.project.target("lucky").stage("noise")
        judged = context.engine.ensure(noise).outputs["noise"]
        assert judged.size == len("bad\n" + "".join(f"{number}\n" for number in range(1, 1501)))
        context.engine.history.forget([noise])
    assert not checkout.deliver(SETTINGS)[1]


def _install_sdk(top, state):
    """An outside compiler, with a search path, a back end and plug-ins. What is right is left alone."""

    def put(name, content, mode=0o644):
        path = top / "sdk" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if content != (path.readlink() if path.is_symlink() else path.read_text() if path.exists() else None):
            remove(path)
            if isinstance(content, Path):
                path.symlink_to(content)
            elif content:
                path.write_text(content)
                path.chmod(mode)

    put("v1/header", f"{state.get('header')}\n")
    put("v2/header", "fixed\n")
    put("current", Path(state.get("sdk", "v1")))
    put("local/header", {"file": "shadow\n", "link": Path("../v2/header")}.get(state.get("shadow")))
    put("back-end", f"#!/bin/sh\nexec {state.get('back end')}", 0o755)
    put("plug-ins/extra", "on" if state.get("plug-in") else None)


def _traced(top):
    header = "cat $S/local/header || cat $S/current/header"
    script = f"S={top}/sdk; ({header}; cat traced/$(cat traced/used); seq 1500) | $S/back-end >object"
    link = f"(ls {top}/sdk/plug-ins; cat object) >program"
    rule = shell("compile", script, inputs=["traced"], outputs=["object"])
    return rule + shell("link", link, needs=["compile"], outputs=["program"])


def _chain(numbers):
    return (
        shell("a", f"(tr a-z A-Z <a.txt; seq {numbers}) >a", inputs=["a.txt"], outputs=["a"])
        + shell("b", "(cat b.txt; seq 1500) >b; cp b.txt small", inputs=["b.txt"], outputs=["b", "small"])
        + shell("copy", "cp a copy", needs=["a"], outputs=["copy"], pool="kernel")
        + shell("both", "cat a b >both", needs=["a", "b"], outputs=["both"])
        + shell("out", "cat both copy >out", needs=["both", "copy"], outputs=["out"], pool="package")
        + shell("other", "tac b small >other", needs=["b"], outputs=["other"])
    )
