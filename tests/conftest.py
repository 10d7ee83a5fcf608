import sys

import pytest
from cards import Carded
from projects import CHAIN, Folder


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
