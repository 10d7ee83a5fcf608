"""A remote that asks its clients to slow down is waited for, and one that is down is not."""

import signal
import time
from collections import defaultdict
from email.utils import formatdate
from itertools import count

import pytest
from projects import wait_until
from remotes import as_bucket

from ipubuild.core.store.remote import link
from ipubuild.core.store.remote.backend import Fault

SLOW_DOWN = b"<Error><Code>SlowDown</Code></Error>"
BRIEF = 'timeout = "0.5 seconds"'


@pytest.fixture
def pauses(monkeypatch):
    """The seconds that a request would have waited before each retry."""
    asked = []
    monkeypatch.setattr(link.Link, "_pause", lambda _, seconds, writing: asked.append(seconds))
    return asked


def refuse(mock, when, status, body=b"", **headers):
    def answer(handler):
        if is_refused := when(handler):
            handler.rfile.read(int(handler.headers.get("Content-Length", 0)))
            handler.reply(status, body, **headers)
        return is_refused

    mock.intercept = answer


@pytest.mark.parametrize(
    "kind, status, body",
    [("s3", 503, SLOW_DOWN), ("s3", 429, b""), ("http", 503, SLOW_DOWN), ("http", 429, b"")],
)
@pytest.mark.parametrize("method", ["GET", "HEAD", "PUT"])
def test_a_busy_remote_is_waited_for(mock, clone, monkeypatch, capsys, pauses, kind, status, body, method):
    if kind == "s3":
        as_bucket(mock, monkeypatch)
    tries = defaultdict(count)
    refuse(mock, lambda handler: handler.command == method and next(tries[handler.path]) < 6, status, body)
    clone().build()
    assert clone().build() == set()
    assert "warning" not in capsys.readouterr().err


def test_the_pauses_grow_and_vary_and_end(mock, clone, pauses):
    refuse(mock, bool, 429)
    firsts = set()
    for _ in range(2):
        with clone().session() as (remote, _), pytest.raises(Fault, match=r"429.*busy"):
            remote.link.has("chunks/x")
        assert 30 <= sum(pauses) <= 60
        assert pauses[0] < 1 < pauses[-1]
        firsts.add(pauses[0])
        pauses.clear()
    assert len(firsts) == 2


@pytest.mark.parametrize("status, least, most", [(500, 0, 1), (502, 0, 1), (503, 30, 60)])
def test_a_bare_503_means_busy_only_from_a_server_that_has_been_up(mock, clone, pauses, status, least, most):
    refuse(mock, lambda handler: "refused" in handler.path, status)
    with clone().session() as (remote, _), pytest.raises(Fault):
        remote.link.has("chunks/refused")
    assert sum(pauses) < 1
    pauses.clear()
    with clone().session() as (remote, _), pytest.raises(Fault):
        assert remote.link.has("chunks/x") or remote.link.has("chunks/refused")
    assert least < sum(pauses) < most


@pytest.mark.parametrize(
    "told, least, most",
    [("20", 20, 30), ("date", 10, 30), ("3600", 0, 0), ("9" * 400, 0, 0), ("soon", 0.1, 1), ("-5", 0.1, 1)],
    ids=lambda value: str(value)[:8],
)
def test_retry_after_is_obeyed_unless_it_is_too_long(mock, clone, pauses, told, least, most):
    told = formatdate(time.time() + 20, usegmt=True) if told == "date" else told
    refuse(mock, bool, 503, **{"Retry-After": told})
    with clone().session() as (remote, _), pytest.raises(Fault, match="busy"):
        remote.link.has("chunks/x")
    assert least <= sum(pauses[:1]) <= most


def test_a_pause_is_no_silence(mock, clone):
    tries = count()
    refuse(mock, lambda _: not next(tries), 429, **{"Retry-After": "1"})
    with clone().remote(BRIEF).session() as (remote, _):
        assert not remote.link.has("chunks/x")


def test_a_bucket_that_refuses_the_probes_of_a_slow_upload_is_alive(mock, clone, monkeypatch):
    as_bucket(mock, monkeypatch)
    refuse(mock, lambda handler: handler.command == "HEAD" or time.sleep(2), 503)
    with clone().remote('timeout = "1 second"').session() as (remote, _):
        remote.link.put("chunks/x", b"x")


@pytest.mark.parametrize(
    "task, method, where",
    [
        ("build:t", "GET", "/revocations/"),
        ("build:t", "GET", "/results/"),
        ("build:t", "GET", "/chunks/"),
        ("build:t", "HEAD", "/chunks/"),
        ("cache:pull", "GET", "/chunks/"),
        ("cache:push", "HEAD", "/chunks/"),
        ("cache:verify-remote", "GET", "/results/0"),
    ],
)
def test_ctrl_c_ends_a_pause(mock, clone, task, method, where):
    (project := clone()).build()
    row = f'[{{"type": "file", "name": "{"0" * 64}", "size": 1, "mtime": "{formatdate(usegmt=True)}"}}]'
    mock.objects |= {"/": b"[]", "/v1/results/": row.encode()}
    if task != "cache:push":
        project = clone("b" if method == "HEAD" else "a")
    refused = []

    def is_struck(handler):
        if handler.command == method and where in handler.path:
            refused.append(handler.path)
        return handler.command == method and where in handler.path

    refuse(mock, is_struck, 429, **{"Retry-After": "20"})
    with project.start(task) as process:
        wait_until(lambda: refused)
        process.send_signal(signal.SIGINT)
        said = process.communicate(timeout=120)[0]
    assert (process.returncode, "Traceback" in said) == (130, False), said
    assert len(refused) == len(set(refused))  # No request sat out its pause.
