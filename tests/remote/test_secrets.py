"""No password or token that a stage was given reaches the remote, however the stage treats it."""

import base64
from types import SimpleNamespace

import pytest
from projects import needs, shell

from ipubuild.core.declare.command import command
from ipubuild.core.declare.inputs import Unkeyed
from ipubuild.core.declare.stage import Stage
from ipubuild.core.declare.target import Target
from ipubuild.core.masking import Mask
from ipubuild.core.store.remote import objects
from ipubuild.core.tasks import explain, log
from ipubuild.core.tasks.cache import sharing

VALUE = "xq7-invented-91z"
URL = f"postgres://app:{VALUE}@localhost/db"
WORK = """
import os
from ipubuild import Verdict

def quiet(value) -> int:
    return 1

def loud(value) -> int:
    print("using", value, os.environ.get("DEPLOY"))
    return 1

def judge(value) -> Verdict:
    return Verdict(True, f"using {value} {os.environ.get('DEPLOY')}")

def echo(token) -> str:
    return "padding " * 1000 + token

def short() -> dict:
    return {"a": "xq7-invented-91z"}
"""


def is_on_the_remote(project):
    """Pushes all that the project offers, and searches every object."""
    project.task(sharing.push)
    forms = [VALUE.encode(), *(base64.b64encode(b"x" * n + VALUE.encode())[4:-4] for n in range(3))]
    with project.session() as (remote, _):
        folders = "results", "chunks", "lists", "latest"
        names = [f"{folder}/{row.name}" for folder in folders for row in remote.link.listing(folder)]
        found = [remote.link.get(name, objects.TEXT_LIMIT) for name in names]
    return any(form in (objects.decompress(data, 1 << 26) or data) for data in found for form in forms)


def function(name, value, **settings):
    return Stage("w/s", f"work:{name}", {"value": value}, **settings)


def script(text, *words, **settings):
    return command("w/s", ["sh", "-c", f"touch o; {text}", *words], outputs=["o"], **settings)


SHARED = {
    "argument": function("quiet", VALUE),
    "printed argument": function("loud", {"nested": [VALUE]}),
    "unkeyed": function("loud", Unkeyed(VALUE)),
    "unkeyed instance": function("loud", Unkeyed(SimpleNamespace(inner=SimpleNamespace(value=VALUE)))),
    "url": function("loud", URL),
    "variable": function("loud", 1),
    "variable, untraced": function("loud", 1, trace=False),
    "summary": function("judge", VALUE, pool="verdict"),
    "variable in a summary": function("judge", 1, pool="verdict"),
    "private input": function("quiet", Stage("w/p", "work:short", shared=False)),
    "word": script('echo "$0"', VALUE),
    "option": script('echo "${0#*=}"', f"--with={VALUE}"),
    "setting": script("echo $A", env={"A": VALUE}),
    "script": script(f"set -x; true 'Authorization: Bearer {VALUE}'"),
    "encoded": script('printf "me:%s" "$0" | base64', VALUE),
    "tried as a path": script('test ! -e "$0"', URL),
    "url from a file": script("cat url", inputs=["url"]),
    "verdict": script('echo "$0"', VALUE, pool="verdict"),
}


@pytest.mark.parametrize("case", SHARED)
def test_the_result_is_shared_and_the_value_is_not(any_remote, clone, monkeypatch, case):
    if "variable" in case:
        monkeypatch.setenv("DEPLOY", VALUE)
    author, teammate = clone(), clone()
    for project in author, teammate:
        project.write({"work.py": WORK, "url": URL})
        project.build(Target("w", {"o": SHARED[case]}))
    assert "s" in author.ran() and "s" not in teammate.ran()
    assert not is_on_the_remote(author) and not is_on_the_remote(teammate)


def test_a_failed_verdict_does_not_quote_its_command(shared, clone):
    (project := clone()).write(
        {"rules/t.toml": "[variables]\nword = ''\n" + shell("s", "false {word}", pool="verdict")}
    )
    assert "`sh` exited with status 1" in project.doit("build:t", f"word={VALUE}", status=1)
    assert not is_on_the_remote(project)


@pytest.mark.parametrize(
    "stage",
    [
        Stage("w/s", "work:echo", {"token": VALUE}),
        script("echo $LICENCE >o", secrets=["LICENCE"]),
        script('echo "$1" >o', "--api-key", VALUE),
        script('echo "$0" >o', URL),
        script('echo "$0" >o', f"https://me:a/{VALUE}@host"),
        script('echo "$0" >o', f"--password={VALUE}!#%"),
        script('echo "$0" >o', f'{{"token": "{VALUE}"}}'),
        script('echo "$0" >o', f"Authorization: token {VALUE}"),
        script('echo "$0" >o', f"ghp_{VALUE}0123"),
        script("echo $MYSQL_PWD >o", env={"MYSQL_PWD": VALUE}),
        script("test ! -e /$LICENCE", secrets=["LICENCE"]),
        command(
            "w/s", ["cp", "x", "o"], outputs=["o"], needs=[{"x": Stage("w/p", "work:echo", {"token": VALUE})}]
        ),
    ],
)
def test_a_result_that_holds_a_secret_stays_here(shared, clone, monkeypatch, stage):
    shared.mkdir(parents=True)
    if stage.secrets:
        monkeypatch.setenv("LICENCE", VALUE)
    (project := clone()).write({"work.py": WORK})
    project.build(target := Target("w", {"o": stage}))
    assert project.build(target) == set()
    assert "as it holds the value of" in project.task(sharing.push, about=target)
    assert not is_on_the_remote(project)


@pytest.mark.parametrize(
    "word",
    [
        "-DTOKEN_TYPE=uint32_t",
        "eos_token=<|endoftext|>",
        "PASS=loop-unroll",
        "CACHE_KEY=linux-x86_64",
        "SmolLM2ForCausalLM",
        "7fd15f0689c79d79e38b1c2e",
    ],
)
def test_a_compiler_s_tokens_passes_and_keys_are_no_secrets(shared, clone, word):
    target = Target("w", script('echo "$0" >o', word))
    assert [clone().build(target) for _ in "ab"] == [{"s"}, set()]


RANDOM = "Kq7w3Ze81xT5mB0vYc"


@pytest.mark.parametrize("stage", [function("quiet", {RANDOM: 1}), script('echo "$0" >o', RANDOM)])
def test_what_looks_random_is_a_secret_under_any_name(shared, clone, stage):
    (project := clone()).write({"work.py": WORK})
    project.build(Target("w", {"o": stage}))
    assert not list(shared.glob("results/*"))


def test_a_miss_is_explained_by_name_and_numbers_are_shown(shared, clone):
    def target(word, number):
        return Target("w", {"o": function("quiet", {"word": word, "number": number, "same": "text"})})

    author, teammate = clone(), clone()
    for project in author, teammate:
        project.write({"work.py": WORK})
    author.build(target(VALUE, 64))
    said = teammate.task(explain.run, about=target("other", 128), against="team")
    assert "option changed: value.number (64 -> 128), value.word\n" in said


@needs("cc")
def test_files_flags_and_words_stay_readable_in_a_log(shared, clone):
    run = ["cc", "-Wunused-variable", "-c", "src/unit_0001_main.c", "-o", "objects/unit0001"]
    (project := clone()).write({"src/unit_0001_main.c": "void f(void) { int n; }"})
    project.build(target := Target("w", command("w/s", run, inputs=["src"], outputs=run[-1:])))
    said = project.task(log.run, about=target)
    assert "src/unit_0001_main.c:1" in said and "[-Wunused-variable]" in said


@pytest.mark.parametrize(
    "text, masked",
    [
        ("a://me:p@ss@host/x@y", "a://me:***@host/x@y"),
        ("redis://:pw@host", "redis://:***@host"),
        ("https://0123456789abcdef@host", "https://***@host"),
        ("https://host/x?a=1&access_token=abc&b=2", "https://host/x?a=1&access_token=***&b=2"),
        ("ssh://git@host:22/x http://host:80/@me", "ssh://git@host:22/x http://host:80/@me"),
    ],
)
def test_a_url_loses_its_password_and_no_more(text, masked):
    assert Mask({})(text) == masked
