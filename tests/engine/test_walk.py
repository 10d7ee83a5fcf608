"""The one walk over the graph, and the tasks that rest on it."""

import pytest
from projects import DODO

from ipubuild import BuildError, Built, Family, Stage, Target
from ipubuild.core.declare.walk import walk

WORK = """
def names() -> dict[str, int]:
    return {"a": 1, "b": 2}

def same(x=None, key=None) -> int:
    return 1
"""


def stage(name, reads=None, **settings):
    return Stage(name, "work:same", {"x": reads, "key": name}, **settings)


def names(visits):
    return [visit.node.name for visit in visits]


def test_a_family_follows_its_members_and_all_that_they_read():
    listing, extra = stage("listing"), stage("extra", after=["download"])
    family = Family("each", listing, None)
    members = {"a": stage("a", [listing, extra]), "b": stage("b", extra)}
    last = stage("last", {"parts": family, "again": listing["part"]})
    assert names(walk(last)) == ["listing", "each", "last"]
    visits = {visit.node.name: visit for visit in walk(last, members_of={family: members}.get)}
    assert list(visits) == ["listing", "extra", "a", "b", "each", "last"]
    assert (visits["each"].needs, visits["each"].members) == ([listing], members)
    assert (visits["last"].needs, visits["extra"].after) == ([family, listing], ["download"])
    assert names(walk(last, members_of={family: members}.get, skip={members["a"], listing})) == [
        "extra",
        "b",
        "each",
        "last",
    ]


def test_members_are_asked_for_only_after_the_visit_to_their_listing():
    events = []
    for visit in walk(Family("each", stage("listing"), None), members_of=lambda _: events.append("asked")):
        events.append(visit.node.name)
    assert events == ["listing", "asked", "each"]


def test_another_target_is_entered_only_on_request():
    judge, outputs = stage("judge", Built("t")), {"t": {"out": stage("made")}}
    assert names(walk(judge)) == ["judge"]
    assert names(walk(judge, outputs.get)) == ["made", "judge"]


def test_a_chain_may_be_longer_than_python_s_stack():
    last = None
    for index in range(5000):
        last = stage(str(index), last)
    assert names(walk(last)) == [str(index) for index in range(5000)]


def project(folder, declarations):
    dodo = DODO.replace("tasks()", 'tasks(Target("t", outputs))')
    folder.write({"work.py": WORK, "dodo.py": f"from ipubuild import *\n{dodo}\n{declarations}"})
    return folder


THROUGH_A_MEMBER = """
names = Stage("t/names", "work:names")
each = Family("t/each", names, lambda key, _: Stage(f"t/{key}", "work:same", {"x": join}))
join = Stage("t/join", "work:same", {"x": each})
outputs = {"out": join}
"""


@pytest.mark.parametrize("task", ["build:t", "lock:t", "gate:t", "report:t"])
def test_a_cycle_through_a_member_is_named(folder, task):
    assert "each other: t/each -> t/a -> t/join -> t/each" in project(folder, THROUGH_A_MEMBER).doit(
        task, status=1
    )
    assert "would fail   t/each: These stages need each other" in folder.doit("explain:t")


def test_a_cycle_through_after_is_named(folder):
    stages = 'Stage(f"t/{me}", "work:same", {"key": me}, after=[f"t/{you}"]) for me, you in ("ab", "ba")'
    project(folder, f"outputs = {{each.name: each for each in ({stages})}}")
    assert "each other: t/a -> t/b -> t/a" in folder.doit("build:t", status=3)


def test_a_cycle_through_a_member_s_after_is_named(folder):
    project(folder, THROUGH_A_MEMBER.replace('{"x": join}', 'after=["t/join"]'))
    assert "each other: t/each -> t/a -> t/join -> t/each" in folder.doit("build:t", status=1)


@pytest.mark.parametrize(
    "member, message",
    [
        ('Stage(key, "work:same", {"x": Built("absent")})', "There is no target 'absent'"),
        ("None", "t/each: its member for 'a' must be a Stage, not None"),
    ],
)
def test_a_bad_member_fails_its_family(folder, member, message):
    project(folder, THROUGH_A_MEMBER.replace('Stage(f"t/{key}", "work:same", {"x": join})', member))
    assert message in folder.doit("build:t", status=1)
    said = folder.doit("explain:t")
    assert "would fail   t/each" in said and message in said and "may run      t/join" in said


@pytest.mark.parametrize("task", ["build:t", "lock:t", "gate:t", "report:t"])
def test_a_failed_family_is_in_the_last_run(folder, task):
    project(folder, THROUGH_A_MEMBER.replace('Stage(f"t/{key}", "work:same", {"x": join})', "None"))
    assert "1 failed" in folder.doit(task, status=1)
    failures = {row["name"]: row["reason"] for row in folder.rows.values() if row["outcome"] == "failed"}
    assert failures == {"t/each": "t/each: its member for 'a' must be a Stage, not None."}


def test_a_member_function_that_exits_is_no_success(folder):
    project(folder, "import sys" + THROUGH_A_MEMBER.replace('{"x": join}', "sys.exit(0)"))
    assert "SystemExit" in folder.doit("build:t", status=1)


def test_the_setup_of_a_task_that_is_up_to_date_closes_no_cycle(folder):
    declarations = """
def task_ready():
    return {"actions": ["false"], "setup": ["build:t"], "uptodate": [True]}

outputs = {"out": Stage("t/s", "work:same", after=["ready"])}
"""
    project(folder, declarations).doit("build:t")
    assert folder.ran() == {"s"}


def test_explain_covers_what_only_a_member_reads(folder):
    declarations = """
extra = Stage("t/extra", "work:same", {"x": File("in.txt")})
names = Stage("t/names", "work:names")
each = Family("t/each", names, lambda key, _: Stage(f"t/{key}", "work:same", {"x": extra}))
outputs = {"out": Stage("t/join", "work:same", {"x": each})}
"""
    project(folder, declarations).write({"in.txt": "a"})
    folder.doit("build:t")
    folder.write({"in.txt": "b"})
    assert "would run    t/extra: file changed: in.txt" in folder.doit("explain:t")


def test_a_failure_is_met_once_and_spares_the_stages_beside_it(folder):
    folder.write({"work.py": WORK})
    broken = Stage("t/broken", "work:absent")
    outputs = {"fine": stage("t/fine"), "a": stage("t/a", broken), "b": stage("t/b", broken)}
    with pytest.raises(BuildError, match=r"^t/broken: work has no function"):
        folder.build(Target("t", outputs), jobs=2)
    assert {name: row["outcome"] for name, row in folder.rows.items()} == {"fine": "ran", "broken": "failed"}
