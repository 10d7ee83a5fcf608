"""Lists every ingredient of a stage's result. The digest of that manifest is its key."""

import os
import sys
from pathlib import Path
from typing import Any

from ipubuild.engine.content import LocalFile
from ipubuild.engine.declare.inputs import Lazy
from ipubuild.engine.declare.results import Memo
from ipubuild.engine.declare.stage import Command, Stage, Targets
from ipubuild.engine.history import History
from ipubuild.engine.key.closure import Code
from ipubuild.engine.key.hashing import Hasher
from ipubuild.engine.key.resolver import Job, Resolver, Results, shown
from ipubuild.store.blob import Digest
from ipubuild.store.records import key_of
from ipubuild.store.remote.settings import SECRETS

# A result also depends on how it is encoded.
CODEC_MODULES = ("ipubuild.codec", "ipubuild.engine.run.values")
CODEC_LIBRARIES = ("attrs", "cattrs")
PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"
COMMAND_RULES = "1"  # Raise it when a command would see a different folder or environment.


class Keys:
    def __init__(self, root: Path, history: History, generated: tuple[Path, ...], targets: Targets) -> None:
        self.root = root
        self.environ = {name: text for name, text in os.environ.items() if name not in SECRETS}
        self.hasher = Hasher(history, root, generated)
        self.code = Code(root, self.hasher, history)
        self.targets = targets
        self.tools: dict[str, tuple[Path, Digest, list[LocalFile]]] = {}  # By name, as first found.
        self.lazy: dict[Lazy, Any] = {}

    def job(self, stage: Stage, results: Results) -> Job:
        resolver = Resolver(self, results)
        job, manifest = resolver.job, resolver.job.manifest
        memos = {name: value for name, value in stage.args.items() if isinstance(value, Memo)}
        job.inputs = {
            name: resolver.resolve(stage.args[name], name) for name in sorted(stage.args.keys() - memos)
        }
        if isinstance(stage.function, Command):
            manifest["command"] = shown(list(stage.function.run), limit=400)
            manifest["outputs"] = shown(sorted(stage.function.outputs))
            manifest["platform"] = f"{sys.platform} {os.uname().machine}"
            manifest["engine"] = COMMAND_RULES
            manifest |= {f"setting {name}": shown(text) for name, text in stage.function.environment.items()}
            libraries = tuple(stage.libraries)
        else:
            resolver.add_code(stage.function)
            resolver.add_sources({name: self.code.source(name) for name in CODEC_MODULES})
            manifest["function"] = stage.function + (" (split)" if stage.split else "")
            manifest["Python"] = PYTHON
            for name, memo in memos.items():
                keyed = Resolver(self, results)
                keyed.add_code(memo.code or stage.function)
                job.memos[name] = keyed.job.manifest | {"memo": memo.name, "Python": PYTHON}
            libraries = (*CODEC_LIBRARIES, *stage.libraries)
        manifest |= {f"library {name}": self.code.libraries.version(name) for name in libraries}
        for name in stage.env:  # By digest alone, as it may be a secret.
            manifest[f"environment {name}"] = shown(self.environ.get(name), limit=0)
        if stage.pool == "verdict":
            manifest["verdict"] = "true"
        if stage.scratch:
            manifest["scratch"] = stage.scratch
        job.key = key_of(manifest)
        return job

    def resolve(self, value: Any, results: Results) -> Job:
        """An input that is no stage's argument, such as what a target delivers."""
        resolver = Resolver(self, results)
        resolver.job.inputs = resolver.resolve(value, "")
        return resolver.job
