"""A project in a temporary folder, built in this process or by a real doit."""

import json
import os
import subprocess
import sys
from textwrap import dedent

from ipubuild.rules.project import load_project
from ipubuild.workflows.context import opened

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

    def blobs(self):
        return sorted(self.store.glob("blobs/*/*"))

    def open(self, *targets, **options):
        return opened(load_project(self.root, {}, targets), **options)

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
        done = subprocess.run(
            [sys.executable, "-m", "doit", *arguments],
            cwd=self.root,
            env=os.environ | environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=120,
        )
        assert done.returncode == status, done.stdout
        if (self.root / "build/last-run.json").exists():
            self._keep(json.loads(self.read("build/last-run.json")))
        return done.stdout

    def ran(self):
        return {name for name, row in self.rows.items() if row["outcome"] == "ran"}

    def reason(self, stage):
        return self.rows[stage]["reason"]

    def _keep(self, report):
        self.rows = {row["name"].split("/", 1)[-1]: row for row in report["stages"]}
