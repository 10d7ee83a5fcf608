import random
import time
from contextlib import contextmanager
from dataclasses import replace

import pytest
from projects import Folder, shell
from remotes import Mock, foreign_settings, use_real_server

from ipubuild.core.declare.target import Target
from ipubuild.core.key.history import History
from ipubuild.core.store.records import Record, key_of
from ipubuild.core.store.remote.signing import generate

# Both outputs are too big to inline.
RULE = shell("upper", "(tr a-z A-Z <in.txt; seq 2000) >upper", inputs=["in.txt"], outputs=["upper"], tools=[])
RULE += shell("twice", "cat upper upper >out", needs=["upper"], outputs=["out"], tools=[])


@pytest.fixture(autouse=True)
def _no_other_remote(monkeypatch, tmp_path):
    for name in foreign_settings():
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))


@pytest.fixture
def shared(tmp_path, monkeypatch):
    """The remote is a folder, and this is where its objects lie."""
    monkeypatch.setenv("IPUBUILD_REMOTE", str(tmp_path / "téam cache"))
    return tmp_path / "téam cache/v1"


@pytest.fixture
def mock(monkeypatch):
    server = Mock()
    monkeypatch.setenv("IPUBUILD_REMOTE", server.url)
    yield server
    server.close()


@pytest.fixture(params=["shared", "nginx", "seaweedfs"])
def any_remote(request, monkeypatch):
    if request.param == "shared":
        request.getfixturevalue("shared")
    else:
        use_real_server(request.param, monkeypatch)
    return request.param


@pytest.fixture(params=["fetched", "streamed"])
def _either_delivery(request, monkeypatch):
    if request.param == "streamed":
        monkeypatch.setattr("ipubuild.core.store.cache.STREAMED", 0)


class Clone(Folder):
    def remote(self, *lines):
        self.write({"cache/policy.toml": "\n".join(["[remote]", *lines])})
        return self

    @contextmanager
    def session(self):
        with self.open() as context:
            yield context.cache.remote, context.cache.store
        self.moved = context.finish()

    def task(self, function, about=None, **variables):
        """Calls a task's function in this process, and returns what it said."""
        said, (name, own) = [], (about.name, [about]) if isinstance(about, Target) else (about, [])
        with self.open(*own) as context:
            function(replace(context, variables=variables, say=said.append, target_name=name))
        return "\n".join(said)

    def share(self, name, *parts, **fields):
        """Uploads a result that joins the given bytes, as a package does its layers."""
        with self.session() as (remote, store):
            blob = store.blobs.join([store.blobs.put(part) for part in parts])
            manifest = {"name": name} | ({"verdict": "true"} if "passed" in fields else {})
            fields["checkout"] = History(store, self.root, False).checkout
            record = Record(key_of(manifest), manifest, blob, name, time.time(), 0, 0, **fields)
            store.add(record, "program")
            remote.push(record)
        return record

    def take(self, record):
        """The bytes of a result, or None if they are not to be had."""
        with self.session() as (remote, store):
            if found := remote.lookup(record.key):
                store.add(found, "program")
                remote.fetch([found.outputs])
            return store.blobs.read(found.outputs) if found and store.blobs.is_sound(found.outputs) else None


@pytest.fixture
def clone(tmp_path):
    """Makes checkouts with empty stores, whose target `t` is two shared commands in a row."""
    made = []

    def make(text="a"):
        made.append(Clone(tmp_path / f"clone{len(made)}", {"rules/t.toml": RULE, "in.txt": text}))
        return made[-1]

    return make


@pytest.fixture
def sign_as(tmp_path, monkeypatch):
    """Makes later builds sign with this person's key, and returns the policy's line that trusts it."""

    def choose(name):
        monkeypatch.setenv("IPUBUILD_SIGNING_KEY", str(tmp_path / name) if name else "")
        return f'trusted_keys = ["{generate(tmp_path / name)[0]}"]' if name else None

    return choose


@pytest.fixture
def outside(tmp_path, clone):
    """A file that only a trace puts in a key, and a maker of checkouts whose stages read it."""
    (file := tmp_path / "outside").write_text("bad")

    def make(rule):
        project = clone()
        project.write({"rules/t.toml": rule.replace("OUTSIDE", str(file))})
        return project

    return file, make


@pytest.fixture
def noise():
    return random.Random(0).randbytes
