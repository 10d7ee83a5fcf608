"""A project in a temporary folder, built in this process or by a real doit."""

import ctypes
import json
import os
import shutil
import signal
import struct
import subprocess
import sys
import time
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from textwrap import dedent

import pytest
import warm

from ipubuild.core.rules.project import load_project
from ipubuild.core.tasks.context import opened
from ipubuild.core.trace import seccomp
from ipubuild.ipu.registration import Ipu

KNOWN = seccomp.numbers(os.uname().machine)
DODO = """
import ipubuild

DOIT_CONFIG = ipubuild.doit_config()

def task_ipubuild():
    return ipubuild.tasks()
"""


def shell(name, script, **settings):
    """A rule's table for a stage that runs a shell script."""
    settings = {"run": ["sh", "-c", script], **settings}
    return f"[stage.{name}]\n" + "".join(f"{key} = {json.dumps(value)}\n" for key, value in settings.items())


# `upper` gives the same bytes for "a" and "A", which stops a rebuild. Both outputs are too big to inline.
CHAIN = shell("upper", "(tr a-z A-Z <in.txt; seq 2000) >upper", inputs=["in.txt"], outputs=["upper"]) + shell(
    "twice", "cat upper upper >out", needs=["upper"], outputs=["out"]
)


def chain_output(text):
    return 2 * (text.upper() + "".join(f"{number}\n" for number in range(1, 2001)))


def shape(top):
    """All that a folder holds: bytes with the executable bit, a link's target, or None for a folder."""

    def entry(path):
        if path.is_symlink():
            return str(path.readlink())
        return None if path.is_dir() else (path.read_bytes(), bool(path.stat().st_mode & 0o100))

    found = (Path(parent, name) for parent, folders, files in os.walk(top) for name in folders + files)
    return {str(path.relative_to(top)): entry(path) for path in found}


def install(site, name, version, code, requires=()):
    """Lays out a library of one module as pip does."""
    for old in site.glob(f"{name}-*.dist-info"):
        shutil.rmtree(old)
    (info := site / f"{name}-{version}.dist-info").mkdir(parents=True)
    (site / f"{name}.py").write_text(code)
    (info / "METADATA").write_text("".join(f"Requires-Dist: {each}\n" for each in requires))
    own = f"../../bin/{name},sha256={os.urandom(4).hex()},1\n{info.name}/RECORD,,\n"
    (info / "RECORD").write_text(f"{name}.py,sha256={code.encode().hex()},{len(code)}\n{own}")


def git(root, *arguments):
    settings = ["user.name=test", "user.email=test@example.invalid", "commit.gpgsign=false"]
    options = [word for setting in settings for word in ("-c", setting)]
    return subprocess.check_output(["git", *options, *arguments], cwd=root, text=True)


def wait_until(holds):
    deadline = time.monotonic() + 60
    while not holds():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.01)


def is_alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def refuse(numbers):
    load, if_equal, give = 0x20, 0x15, 0x06
    tests = [each for number in numbers for each in ((if_equal, 0, 1, number), (give, 0, 0, 0x50001))]
    code = b"".join(
        struct.pack("HBBI", *each) for each in [(load, 0, 0, 0), *tests, (give, 0, 0, 0x7FFF0000)]
    )
    libc, instructions = ctypes.CDLL(None), ctypes.create_string_buffer(code)
    assert not libc.prctl(38, 1, 0, 0, 0)
    assert not libc.prctl(22, 2, struct.pack("HP", len(code) // 8, ctypes.addressof(instructions)))


class Folder:
    def __init__(self, root, files=()):
        self.root = root
        self.rows = {}
        self.write(({} if (root / "dodo.py").exists() else {"dodo.py": DODO}) | dict(files))

    @property
    def store(self):
        return self.root / "cache/store/v1"

    def write(self, files):
        for name, text in files.items():
            (self.root / name).parent.mkdir(parents=True, exist_ok=True)
            (self.root / name).write_text(dedent(text))

    def read(self, name):
        return (self.root / name).read_text()

    def copy_source(self):
        """Gives the project a copy of ipubuild to edit, which `python -m doit` then imports."""
        source = Path(find_spec("ipubuild").origin).parent
        shutil.copytree(source, self.root / "ipubuild")

    def blobs(self):
        return sorted(self.store.glob("blobs/*/*"))

    def open(self, *targets, **options):
        return opened(load_project(self.root, {}, targets, [Ipu()]), **options)

    def build(self, target="t", **options):
        """Builds a rule or a Target, and returns the short names of the stages that ran."""
        name, own = (target, []) if isinstance(target, str) else (target.name, [target])
        with self.open(*own, **options) as context:
            try:
                context.engine.deliver(context.project.target(name))
            finally:
                self._keep(context.finish())
        return self.ran()

    def doit(self, *arguments, status=0, **environment):
        """Returns all that it printed."""
        done = self.run(*arguments, **environment)
        assert done.returncode == status, done.stdout
        if (self.root / "build/last-run.json").exists():
            self._keep(json.loads(self.read("build/last-run.json")))
        return done.stdout

    def run(self, *arguments, **environment):
        return self._launch(warm.run, arguments, environment, timeout=120)

    def restricted(self, calls, *arguments, wait=True, **environment):
        """Runs doit where these system calls are refused, as Docker refuses `unshare`."""
        launch = partial(self._launch, arguments=arguments, environment=environment)
        build = launch(subprocess.Popen, preexec_fn=partial(refuse, [KNOWN[name] for name in calls.split()]))
        if not wait:
            return build
        said = build.communicate(timeout=120)[0]
        assert build.returncode == 0, said
        self._keep(json.loads(self.read("build/last-run.json")))
        return said

    def start(self, *arguments, **environment):
        """A doit that Ctrl-C can reach, even if these tests run as a background job."""
        reset = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
        return self._launch(subprocess.Popen, arguments, environment, preexec_fn=reset)

    def _launch(self, how, arguments, environment, **options):
        return how(
            [sys.executable, "-m", "doit", *arguments],
            cwd=self.root,
            env=os.environ | environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            **options,
        )

    def ran(self):
        return {name for name, row in self.rows.items() if row["outcome"] == "ran"}

    def reason(self, stage):
        return self.rows[stage]["reason"]

    def _keep(self, report):
        self.rows = {row["name"].split("/", 1)[-1]: row for row in report["stages"]}


def needs(*programs):
    return pytest.mark.skipif(not all(map(shutil.which, programs)), reason=f"needs {' and '.join(programs)}")


needs_cc = needs("cc")
