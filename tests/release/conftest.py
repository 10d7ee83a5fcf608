import fcntl
import json
import os

import pytest
from release.checkout import Checkout, isolate
from release.releases import CONTENTS, RELEASES


@pytest.fixture(autouse=True)
def _isolated(_own_caches, monkeypatch, tmp_path):
    isolate(monkeypatch, tmp_path)


@pytest.fixture(scope="session", params=RELEASES, ids=lambda path: path.name)
def release(request):
    return request.param


@pytest.fixture(scope="session")
def contents(release):
    return CONTENTS[release.name]


@pytest.fixture
def facts(release):
    """What the release said when it was frozen."""
    return json.loads((release / "facts.json").read_text())


@pytest.fixture
def project(release, tmp_path):
    """A copy of the release's project, with nothing built."""
    return Checkout(release / "project", tmp_path / "project")


@pytest.fixture(scope="session")
def _built(release, contents, tmp_path_factory):
    """The first of pytest-xdist's workers to need it builds it for all of them."""
    base = tmp_path_factory.getbasetemp()
    shared = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / f"release-{release.name}"
    shared.mkdir(exist_ok=True)
    with (shared / "lock").open("w") as lock, pytest.MonkeyPatch.context() as patch:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (shared / "built").exists():
            isolate(patch, shared)
            project = Checkout(release / "project", tmp_path_factory.mktemp("building") / "project")
            project.cache_hub_model(project.json("rules/hub.revision.json")["commit"])
            project.doit(*(f"build:{name}" for name in (*contents.models, *contents.deterministic)))
            project.path.rename(shared / "built")
    return shared / "built"


@pytest.fixture
def built(_built, tmp_path):
    """A copy of the release's project, as the present code builds it."""
    return Checkout(_built, tmp_path / "built")
