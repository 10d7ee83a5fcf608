"""What stages print: it is kept, shared, shown once, and holds no secret."""

import json
import random
from urllib.parse import quote

import pytest
from projects import DODO, shell

from ipubuild.core.declare.stage import Stage
from ipubuild.core.declare.target import Target
from ipubuild.core.errors import BuildError
from ipubuild.core.masking import Mask
from ipubuild.core.run import logs
from ipubuild.core.store import upkeep
from ipubuild.core.store.remote import objects
from ipubuild.core.tasks import log
from ipubuild.core.tasks.cache import sharing

TOKEN = "s3cr3t-value"


@pytest.fixture
def running(clone):
    def make(script, **settings):
        usual = {"inputs": ["in.txt"], "outputs": ["o"], "tools": []}
        (project := clone()).write({"rules/t.toml": shell("s", f"touch o; {script}", **usual | settings)})
        return project

    return make


def logged(project, **variables):
    return project.task(log.run, about="t", **variables)


def all_bytes(*tops):
    files = [path.read_bytes() for top in tops for path in top.rglob("*") if path.is_file()]
    return b"".join(objects.decompress(data, objects.TEXT_LIMIT) or data for data in files)


def test_a_hit_shows_its_log_when_it_arrives_and_a_no_op_is_quiet(shared, running):
    script = "echo warning: $(cat in.txt)"
    running(script).build()
    teammate, traveller = running(script), running(script)
    assert "hit   t/s: from the remote cache\nwarning: a\n" in teammate.doit("build:t")
    assert "warning" not in teammate.doit("build:t")
    teammate.write({"in.txt": "b"})
    teammate.build()
    teammate.write({"in.txt": "a"})
    assert "from the local cache\nwarning: a\n" in teammate.doit("build:t")
    assert "warning" not in traveller.doit("cache:pull", "log:t").partition("==")[0]
    assert "warning: a" in traveller.doit("build:t")
    assert running(script).doit("cache:pull", "build:t").count("warning: a") == 1


def test_a_long_log_is_shared_and_outlasts_upkeep_and_its_early_warnings_are_shown(any_remote, running):
    script = "echo Warning: early; seq 400000"
    author = running(script)
    author.build()
    author.task(sharing.prune, size="1GB")
    with author.session() as (_, store):
        upkeep.collect(store)
    text = logged(running(script))
    assert text.splitlines()[1:3] == ["Warning: early", "1"] and text.endswith("\n400000")
    assert "bytes were not kept" in text and logs.KEPT < len(text) < logs.KEPT + 300
    said = running(script).doit("build:t")
    assert "Warning: early\n1\n2\n3\n4\n...\n" in said and len(said) < logs.SHOWN + 300
    assert author.blobs()


def test_a_prune_keeps_an_old_log_and_a_lost_log_costs_no_run(shared, running, monkeypatch):
    monkeypatch.setattr("ipubuild.core.store.remote.upkeep.GRACE", -1)
    (author := running("seq 3000")).build()
    author.task(sharing.prune, size="1GB")
    (chunk,) = shared.glob("chunks/*")
    for path in chunk, *author.blobs():
        path.unlink()
    assert "Damaged: 0" in author.task(sharing.verify)
    author.task(sharing.prune, size="0B")
    assert "1 sent" in author.task(sharing.push)
    assert (teammate := running("seq 3000")).build() == set()
    assert logged(teammate).endswith("Its log has been evicted.")


def test_the_last_failure_is_kept_here_until_the_stage_has_a_result(shared, running):
    project = running("cat in.txt; echo; grep -q a in.txt")
    assert logged(project) == "No run is kept. Build it first."
    project.build()
    project.write({"in.txt": "broken"})
    assert "is out of date, and last ran" in logged(project)
    with pytest.raises(BuildError):
        project.build()
    heading, output, error = logged(project, stage="s").splitlines()
    assert heading.startswith("== t/s FAILED at") and output == "broken" and "status 1" in error
    assert b"broken" not in all_bytes(shared)
    project.write({"in.txt": "a"})
    project.build()
    assert logged(project).splitlines()[1:] == ["a"]
    assert b"broken" not in all_bytes(project.store)
    with pytest.raises(BuildError, match="no stage 'ss'"):
        logged(project, stage="ss")


def test_a_dodo_is_told_to_rename_its_task_named_log(running):
    project = running("echo printed")
    project.write(
        {"dodo.py": DODO + "def task_log():\n    return {'actions': ['echo mine'], 'verbosity': 2}"}
    )
    assert "a task named 'log', and so has ipubuild. Rename" in project.doit("log", "build:t", status=3)
    project.write({"dodo.py": project.read("dodo.py").replace("task_log", "task_mine")})
    assert "mine" in project.doit("mine", "build:t")
    assert "printed" in project.doit("log:t")


@pytest.mark.parametrize("setting", ["secrets", "env"])
@pytest.mark.parametrize("pool, status", [("program", 0), ("program", 1), ("verdict", 0), ("verdict", 1)])
def test_a_passed_value_reaches_no_output_store_or_remote(shared, running, setting, pool, status):
    script = f"set -x; test $TOKEN && echo got $TOKEN; exit {status}"
    project = running(script, pool=pool, **{setting: ["TOKEN"]})
    said = project.doit("build:t", status=status, TOKEN=TOKEN) + project.doit("log:t", TOKEN=TOKEN)
    assert said.count("\ngot ${TOKEN}") == 2
    assert TOKEN.encode() not in said.encode() + all_bytes(project.root, shared)


def test_a_secret_is_not_keyed(shared, running, monkeypatch):
    monkeypatch.setenv("TOKEN", TOKEN)
    running("test $TOKEN", secrets=["TOKEN"]).build()
    monkeypatch.delenv("TOKEN")
    assert running("test $TOKEN", secrets=["TOKEN"]).build() == set()
    with pytest.raises(BuildError, match="TOKEN is in env, which is keyed, and in secrets"):
        running("true", secrets=["TOKEN"], env=["TOKEN"]).build()


@pytest.mark.parametrize("last", ["return Verdict(True, token)", "raise BuildError(token)", "int(token)"])
def test_a_function_s_words_are_masked_too(shared, clone, monkeypatch, last):
    monkeypatch.setenv("TOKEN", TOKEN)
    code = "import os\nfrom ipubuild import BuildError, Verdict, note\ndef run() -> Verdict:\n"
    code += f"    print(token := os.environ['TOKEN']); note(token); {last}"
    (project := clone()).write({"work.py": code})
    target = Target("w", {"o": Stage("w/s", "work:run", pool="verdict", secrets=["TOKEN"])})
    try:
        project.build(target)
    except BuildError as error:
        assert str(error).count("${TOKEN}") == 2
    said = json.dumps(project.rows) + project.task(log.run, about=target)
    records = [record.outputs.inline for record in _records(project)]
    assert "${TOKEN}" in said
    assert TOKEN.encode() not in said.encode() + all_bytes(project.root, shared) + b"".join(records)


def test_a_function_cannot_print_another_stage_s_secret_or_a_likely_one(running, monkeypatch):
    for name, value in {"LICENCE": "declared", "HUB_TOKEN": "undeclared", "COLOUR": "harmless"}.items():
        monkeypatch.setenv(name, value)
    project = running("true", secrets=["LICENCE"])
    code = "import os\ndef run() -> None:\n    print(*map(os.getenv, ['LICENCE', 'HUB_TOKEN', 'COLOUR']))"
    project.write({"work.py": code})
    project.build(target := Target("w", {"o": Stage("w/s", "work:run")}))
    assert project.task(log.run, about=target).endswith("\n${LICENCE} ${HUB_TOKEN} ${COLOUR}")


def _records(project):
    with project.session() as (_, store):
        return list(upkeep.records(store))


@pytest.mark.parametrize(
    "value, text, masked",
    [
        ("a.b*c", "xa.b*cx aXbc", "x${V}x aXbc"),
        ("it's here", "+ echo 'it'\\''s here'", "+ echo '${V}'"),
        ('say "é"', json.dumps('say "é"'), '"${V}"'),
        ("p@ss/word", f"http://me:{quote('p@ss/word', safe='')}@host", "http://me:${V}@host"),
        ("line one\nline two\n", "line two\r\nline one", "${V}\r\n${V}"),
        ("Ab3/xY+z9=", "Ab3/xY%2Bz9%3D Ab3%2fxY%2bz9%3d", "${V} ${V}"),
        ("a horse$2", r"a+horse%242 a\ horse\$2", "${V} ${V}"),
        ('pa"é\t9', str('pa"é\t9'.encode()) + r" $'pa\"\303\251\t9'", "b'${V}' $'${V}'"),
        ("1", "v1 10 1.", "v1 10 ${V}."),
        ("", "all of it", "all of it"),
        (" \n", "all of it \n", "all of it \n"),
        ("caf\udce9", "caf\udce9!", "${V}!"),
    ],
)
def test_the_forms_that_a_value_takes(value, text, masked):
    assert Mask({"V": value})(text) == masked


def test_no_part_of_a_value_is_left_where_a_log_is_cut(tmp_path, monkeypatch):
    monkeypatch.setattr(logs, "KEPT", 200)
    chance, mask = random.Random(0), Mask({"V": "QWZXJY"})
    for _ in range(200):
        (tmp_path / "log").write_text("".join(chance.choices(["QWZXJY", ".", "é"], k=150)))
        assert set(logs.kept(tmp_path / "log", mask, mask.longest)).isdisjoint(b"QWZXJY")
