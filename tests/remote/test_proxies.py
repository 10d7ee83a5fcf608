"""A caching proxy hides no change to the remote."""

import os
from contextlib import closing
from http.client import HTTPConnection
from urllib.parse import urlsplit

import pytest
from remotes import Mock, as_bucket, use_real_server

from ipubuild.core.tasks.cache import entries, sharing

REAL = pytest.mark.parametrize("origin", ["nginx", "seaweedfs"], indirect=True)


@pytest.fixture(params=["http", "s3", "nginx", "seaweedfs"])
def origin(request, monkeypatch):
    """Returns the variable that holds the server's address."""
    if request.param in ("nginx", "seaweedfs"):
        use_real_server(request.param, monkeypatch)
    else:
        server = request.getfixturevalue("mock")
        server.intercept = lambda handler: _delete_or_list(server, handler)
        if request.param == "s3":
            as_bucket(server, monkeypatch)
    return "AWS_ENDPOINT_URL" if "AWS_ENDPOINT_URL" in os.environ else "IPUBUILD_REMOTE"


def _delete_or_list(server, handler):
    if handler.command == "DELETE":
        server.objects.pop(handler.path, None)
        handler.reply(204)
    elif "list-type" in handler.path:
        handler.reply(200, b"<ListBucketResult></ListBucketResult>")
    return handler.command == "DELETE" or "list-type" in handler.path


@pytest.fixture(autouse=True)
def _proxy(origin, monkeypatch):
    """It keeps every answer, even a 404, and sees no write, as if those came by another way."""
    address, kept = urlsplit(os.environ[origin]).netloc, {}

    def relay(handler):
        request = handler.command, handler.path
        body = handler.rfile.read(int(handler.headers.get("Content-Length", 0)))
        may_reuse = handler.command in ("GET", "HEAD") and handler.headers["Cache-Control"] != "no-cache"
        if not (may_reuse and request in kept):
            with closing(HTTPConnection(address)) as connection:
                connection.request(*request, body or None, dict(handler.headers))
                response = connection.getresponse()
                kept[request] = response.status, response.read()
        handler.reply(*kept[request])
        return True

    with closing(Mock()) as proxy:
        proxy.intercept = relay
        monkeypatch.setenv(origin, os.environ[origin].replace(f"http://{address}", proxy.url))
        yield


def test_a_miss_is_not_kept(clone, capsys):
    clone().build()
    assert clone().build() == set()
    assert not capsys.readouterr().err


def test_each_revocation_is_seen(clone):
    for _ in range(2):
        author = clone()
        assert "twice" in author.build()
        author.task(entries.revoke, entry="t/twice")
    assert clone().build() == {"twice"}


def test_a_newer_verdict_is_seen(clone):
    for passed in True, False:
        key = clone().share("test", b"figures", passed=passed).key
        with clone().session() as (remote, _):
            assert remote.lookup(key).passed is passed


@REAL
def test_what_was_pruned_is_sent_again(clone, noise):
    data = noise(5000)
    for name in "first", "second":
        assert clone().take(clone().share(name, data)) == data
        assert "Objects checked: 2. Damaged: 0" in clone().task(sharing.verify)
        assert "Results removed: 1" in clone().task(sharing.prune, size="0B")
