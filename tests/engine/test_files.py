"""Atomic writes, exclusive locks, and the phrases that messages share."""

import errno
import fcntl
import os

import pytest

from ipubuild.core.errors import BuildError, and_more, listed
from ipubuild.core.files import locked, write_atomically


@pytest.mark.parametrize("call", ["fsync", "replace"])
def test_a_failed_write_leaves_the_old_file_and_nothing_else(tmp_path, monkeypatch, call):
    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    write_atomically(path := tmp_path / "new/file", "öld")
    monkeypatch.setattr(os, call, full)
    with pytest.raises(BuildError, match=r"Cannot write .*new/file: No space left"):
        write_atomically(path, "new")
    assert {file.name: file.read_bytes() for file in path.parent.iterdir()} == {"file": "öld".encode()}


def test_a_lock_excludes_the_plain_flock_of_an_earlier_release(tmp_path):
    (path := tmp_path / "lock").touch(0o444)
    with path.open("rb") as other:
        with locked(os.open(path, os.O_RDONLY)) as descriptor:
            inherited = os.dup(descriptor)  # As a command's leftover child would have it.
            with pytest.raises(BlockingIOError):
                fcntl.flock(other, fcntl.LOCK_EX | fcntl.LOCK_NB)
        fcntl.flock(other, fcntl.LOCK_EX | fcntl.LOCK_NB)
    os.close(inherited)


def test_a_long_list_is_cut_and_counted():
    assert [listed("abcd"[:size], 2) for size in range(5)] == [
        "",
        "a",
        "a, b",
        "a, b and 1 more",
        "a, b and 2 more",
    ]
    assert (and_more(range(1004), 4, "files"), and_more(range(4), 4)) == (["and 1,000 more files"], [])
