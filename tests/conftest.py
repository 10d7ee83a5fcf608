import compileall
import os
import sys
import tempfile
from pathlib import Path
from unittest import mock

import pytest
import warm
from cards import Carded
from projects import CHAIN, Folder

import ipubuild
from ipubuild.core.key import closure, syntax
from ipubuild.core.run.imports import kept_code
from ipubuild.core.store.streams import file_digest
from ipubuild.ipu.kernels import toolchain


@pytest.hookimpl(tryfirst=True)  # Before pytest-xdist starts its workers.
def pytest_sessionstart(session):
    """Tests write no bytecode, so each build would otherwise parse and compile all of ipubuild again."""
    if hasattr(session.config, "workerinput"):
        return
    session.config.add_cleanup((kernels := tempfile.TemporaryDirectory()).cleanup)
    os.environ["OPENBLAS_THREAD_TIMEOUT"] = "18"  # Or its idle threads spin in each process that has numpy.
    os.environ["IPUBUILD_TEST_KERNELS"] = kernels.name
    top, analyser = Path(ipubuild.__file__).parent, file_digest(Path(syntax.__file__))
    with mock.patch.object(sys, "dont_write_bytecode", False):
        compileall.compile_dir(top, quiet=2)
        for path in top.rglob("*.py"):
            kept_code(str(path), source := path.read_bytes())
            closure.analysed(source, path, ".".join(path.parent.relative_to(top.parent).parts), analyser)


@pytest.fixture(scope="session", autouse=sys.platform == "linux")
def _warm_pythons():
    with pytest.MonkeyPatch.context() as patch, warm.pythons(patch):
        patch.setattr(toolchain, "zig", warm.remembering(toolchain.zig))
        yield


@pytest.fixture(autouse=True)
def _new_processes(request, monkeypatch):
    if request.node.get_closest_marker("new_processes"):
        monkeypatch.delenv(warm.VARIABLE, raising=False)


@pytest.fixture(autouse=True)
def _own_caches(monkeypatch):
    """No test may reach the developer's store or the team's."""
    monkeypatch.delenv("IPUBUILD_CACHE_DIR", raising=False)
    monkeypatch.delenv("IPUBUILD_REMOTE", raising=False)


@pytest.fixture(autouse=True)
def _no_new_bytecode(monkeypatch):
    """Tests rewrite modules within a second, and Python would go on trusting its bytecode of the old ones."""
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
    monkeypatch.setattr(sys, "dont_write_bytecode", True)


@pytest.fixture
def folder(tmp_path):
    return Folder(tmp_path / "project")


@pytest.fixture
def chain(folder):
    """A project whose target `t` is two commands in a row."""
    folder.write({"rules/t.toml": CHAIN, "in.txt": "a"})
    return folder


@pytest.fixture
def carded(tmp_path):
    return Carded(tmp_path / "carded", tmp_path / "runs")
