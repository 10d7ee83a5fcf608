"""A working copy of a release's project. The tests and freeze.py drive it in the same way."""

import hashlib
import json
import os
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import warm
from projects import Folder

STORE, REMOTE = "cache/kept", "team-cache"


def isolate(patch, folder):
    """Keeps builds away from the developer's store, remote, signing key and git settings, and the hub."""
    for name in list(os.environ):
        if name.startswith(("IPUBUILD_", "HF_", "HUGGINGFACE_", "GIT_")) or name in ("FAULT", "LICENCE"):
            patch.delenv(name)
    patch.setenv("XDG_CONFIG_HOME", str(folder / "config"))
    patch.setenv("GIT_CONFIG_GLOBAL", os.devnull)
    patch.setenv("IPUBUILD_REMOTE", "off")
    patch.setenv("HF_HOME", "downloads")
    patch.setenv("HF_HUB_OFFLINE", "1")
    patch.setenv("FLAVOUR", "plain")


def sha256(data):
    return hashlib.sha256(data).hexdigest()


class Checkout(Folder):
    def __init__(self, source, path):
        self.path = shutil.copytree(source, path, symlinks=True)
        super().__init__(self.path)

    def json(self, name):
        return json.loads(self.read(name))

    def replace(self, name, old, new):
        assert old in self.read(name)
        self.write({name: self.read(name).replace(old, new)})

    def ipubuild(self, *arguments, status=0):
        return self._run(warm.run, Path(sys.executable).with_name("ipubuild"), arguments, status)

    def python(self, *arguments):
        return self._run(subprocess.run, sys.executable, arguments, 0)

    def _run(self, how, program, arguments, status):
        done = how(
            [program, *arguments],
            cwd=self.path,
            env=os.environ,
            stdout=subprocess.PIPE,
            text=True,
            timeout=120,
        )
        assert done.returncode == status, done.stdout
        return done.stdout

    def unpack(self, archive):
        """The files count as used just now, so no pool's age can evict them."""
        with tarfile.open(archive) as tar:
            for member in tar:
                path = self.path / member.name
                if member.isdir():
                    path.mkdir(parents=True, exist_ok=True)
                elif member.issym():
                    path.symlink_to(member.linkname)
                else:
                    path.write_bytes(tar.extractfile(member).read())

    def cache_hub_model(self, commit):
        """Puts the checkpoint in the hub's cache, as the commit that the branch `stable` names."""
        model = "downloads/hub/models--acme--tiny"
        shutil.copytree(self.path / "checkpoint", self.path / model / "snapshots" / commit)
        self.write({f"{model}/refs/stable": commit})

    def delivered(self, target):
        top = self.path / "build" / target
        return {str(path.relative_to(top)): _describe(path) for path in top.rglob("*")}


def _describe(path):
    if path.is_symlink():
        return f"link to {path.readlink()}"
    if path.is_dir():
        return "folder"
    return f"{'executable' if path.stat().st_mode & 0o100 else 'file'} {sha256(path.read_bytes())}"
