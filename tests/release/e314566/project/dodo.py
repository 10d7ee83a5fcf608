"""Calls every public name twice where it can: with positional arguments, and with keywords."""

from pathlib import Path

from doit import get_var
from shapes import Style

import ipubuild
from ipubuild import Built, Family, File, Files, Memo, Stage, Target, Tool, Unkeyed, command

DOIT_CONFIG = ipubuild.doit_config()

count = Stage(
    "words/count",
    "counting:count",
    {"texts": Files("texts", ["*.txt"]), "memo": Memo("counts")},
    pool="mine",
    split=True,
    libraries=["doit"],
    env=["FLAVOUR"],
    scratch="state",
    exclusive="frozen-counter",
    shared=False,
    after=["prepare"],
)


def line(word, times):
    style = Style(get_var("mark", "*"), 12)
    arguments = {"word": word, "times": count["words"][word], "expected": times, "style": style}
    return Stage(name=f"words/line/{word}", function="counting:line", args=arguments)


def echo(name, entry):
    return Stage(f"words/echo/{name}", "counting:echo", {"value": entry})


lines = Family("words/line", count["words"], line)
sizes = Stage("words/sizes", "counting:sizes", {"files": Built(target="files")})
echoes = Family(name="words/echo", over=sizes, member=echo)
arguments = Stage(
    "words/arguments",
    "counting:arguments",
    {
        "plain": {"a": [1, 2.5, None, True]},
        "raw": b"\x00\xff",
        "path": File("texts/one.txt"),
        "text": File(path="texts/one.txt"),
        "data": [File(Path("texts/two.txt"))],
        "folder": Files(folder="texts", patterns=["one.*", "absent.*"], optional=["absent.*"]),
        "everything": Files("kit"),
        "built": Built("files"),
        "tools": {"program": Tool("sh"), "file": Tool(name="kit/motto")},
        "unkeyed": [Unkeyed(1), Unkeyed(value=2)],
        "tally": Stage("words/tally", "counting:tally"),
        "copy": count["total"],
        "lines": lines,
        "echoes": echoes,
        "memo": Memo(name="shared", code="shapes"),
    },
)
noise = Stage("words/noise", "counting:noise", {"memo": Memo("shared", "shapes")})
tree = Stage("tree/make", "counting:tree", {"noise": noise})

shout = command(
    "shout/upper",
    [
        "sh",
        "-ec",
        'test -d state; cat texts/one.txt made.txt summary.json note >all; tr a-z A-Z <all >"$OUT"',
    ],
    inputs=["texts/one.txt", "made.txt"],
    outputs=["upper"],
    needs=[
        command(
            name="shout/note", run=["sh", "-c", "echo $FLAVOUR >note"], outputs=["note"], env=["FLAVOUR"]
        ),
        Built("words"),
    ],
    tools=["kit"],
    env={"OUT": "upper"},
    pool="mine",
    scratch="state",
    exclusive="frozen-counter",
    after=["prepare"],
)

survey = Stage(
    "looking/survey",
    "looking:survey",
    {"folder": Files("texts")},
    any_python=True,
    secrets=["LICENCE"],
    timeout="10 minutes",
    retries=1,
    cores=2,
    memory="50 MB",
)
pick = command(
    "traced/pick",
    ["sh", "-c", 'read name <choice; read line <"texts/$name"; echo "$line" >picked'],
    inputs=["choice", "texts"],
    outputs=["picked"],
    trace=True,
    secrets=["LICENCE"],
    timeout="10 minutes",
    retries=1,
    cores=1,
    memory="50 MB",
)


def judge(name, word):
    return Stage(
        f"{name}/judge", "counting:judge", {"word": word, "text": File("texts/one.txt")}, pool="verdict"
    )


def task_prepare():
    return {"actions": ["echo made >made.txt"], "targets": ["made.txt"], "uptodate": [True]}


def task_ipubuild():
    return ipubuild.tasks(
        Target("words", {"summary.json": arguments, "noise.bin": noise}, variables=["mark"]),
        Target(name="tree", outputs=tree, settings={"gate": {"repro": False}}),
        Target("shout", shout),
        Target("looking", {"survey.json": survey}),
        Target("traced", pick),
        Target("approved", {"verdict": judge("approved", "tile")}),
        Target("rejected", {"verdict": judge("rejected", "pickle")}),
        Target("broken", {"never": Stage("broken/refuse", "counting:refuse")}),
    )
