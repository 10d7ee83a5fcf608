"""Quick samples of the long runs under ci/."""

import errno
import itertools
import os
import subprocess
import sys
from pathlib import Path

import pytest
from checkpoints import save_siglip
from projects import chain_output

from ipubuild import BuildError

CI = Path(__file__).parents[2] / "ci"


def run(script, *arguments):
    done = subprocess.run([sys.executable, CI / script, *arguments], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_each_change_to_a_model_runs_exactly_its_stages(folder):
    save_siglip(folder.root / "tiny")
    folder.write({"rules/tiny.toml": 'model = "tiny"\nprecision = "fp16"\ntiles = 8\n'})
    table = run("rebuilds.py", folder.root / "rules/tiny.toml")
    assert "| a refactor of placement | place |" in table and "| a second target" in table


def test_killed_builds():
    assert "3 builds killed" in run("faults.py", "kills", "3")


def test_builds_at_once():
    assert "ran each stage once" in run("faults.py", "crowd", "3")


@pytest.mark.parametrize("call", ["fsync", "replace", "mkdir"])
def test_a_disk_that_fills_at_any_step(chain, monkeypatch, call):
    real = getattr(os, call)
    for allowed in itertools.count():
        calls = itertools.count()

        def failing(*arguments, calls=calls, allowed=allowed, **options):
            if next(calls) >= allowed:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            return real(*arguments, **options)

        chain.write({"in.txt": str(allowed)})
        with monkeypatch.context() as patch:
            patch.setattr(os, call, failing)
            try:
                chain.build()
                break
            except BuildError as error:
                assert "No space left" in str(error)
        chain.build()
        assert chain.read("build/t/out") == chain_output(str(allowed))
        assert not [*chain.store.glob("sessions/*"), *chain.root.glob("build/*.staging")]
    assert allowed >= 4
