"""Which of the values that a stage is given must stay on this machine.

A value is *private* unless it is known to be harmless, and is then masked in what the stage prints. It is a
*secret* if it is declared or named as one. A result whose outputs hold a secret is not shared.
"""

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from itertools import pairwise
from typing import Any

from ipubuild.core import typeinfo
from ipubuild.core.declare.inputs import Sections, Unkeyed
from ipubuild.core.declare.project import Project
from ipubuild.core.declare.stage import Command, Stage
from ipubuild.core.key.content import Given, LocalFile, LocalFolder
from ipubuild.core.key.labels import child
from ipubuild.core.key.resolver import Job
from ipubuild.core.key.typed import Typed
from ipubuild.core.key.working_folder import ABSENT
from ipubuild.core.masking import SHORT, Mask, in_base64
from ipubuild.core.run.environment import declared
from ipubuild.core.secret_names import SECRET, SUSPECT, TOKEN, secrets_among
from ipubuild.core.store.blob import Blob, Tree, leaves
from ipubuild.core.store.blobs import Blobs

SHORTEST = 8  # Characters. A shorter text is everywhere by chance.
_LONGEST, _DEEPEST = 1 << 14, 16
_WORD = re.compile(r"[\w+/.~!#%@^-]{12,}")
# A word, a flag with no value, or the name of a file.
_PLAIN = re.compile(r"[A-Za-z]{1,15}(_[a-z]{1,15})?|--?[A-Za-z-]+|-[Wf][a-z][\w=+-]+|[\w./+-]+\.[a-z]\w{0,6}")
_FLAG = re.compile(r"^--?[\w-]+=|^-[A-Z]")


class Secrets:
    """Those of a whole build."""

    def __init__(self, project: Project, environ: Mapping[str, str]) -> None:
        self.root, self.variables = project.root, {**project.variables, **environ}
        self.asked_for = project.variables.keys()  # On the command line.
        self._project, self._environ = project, environ

    def mask(self, stage: Stage) -> Mask:
        """For what the terminal shows. A function can ask for any variable, and so for any stage's secret."""
        others = {} if isinstance(stage.function, Command) else self._in_environment
        return Mask(others | declared(stage, self._environ))

    @cached_property
    def everywhere(self) -> dict[str, str]:
        found = secrets_among(self.variables, {name for stage in self._stages for name in stage.secrets})
        for stage in self._stages:
            theirs = secrets_among(_arguments_of(stage, stage.args))
            found |= {f"{stage.name}'s {name}": text for name, text in theirs.items()}
        return found

    @cached_property
    def _in_environment(self) -> dict[str, str]:
        names = {name for stage in self._stages for name in stage.secrets}
        suspects = {
            name: text for name, text in self._environ.items() if name in names or SUSPECT.search(name)
        }
        found = suspects | secrets_among(self._environ)
        return {name: text for name, text in found.items() if name in names or len(text) >= SHORTEST}

    @cached_property
    def _stages(self) -> list[Stage]:
        return [
            node for target in self._project.targets() for node in target.nodes() if isinstance(node, Stage)
        ]


class Secrecy:
    """For one run."""

    def __init__(self, stage: Stage, job: Job, secrets: Secrets) -> None:
        self._stage, self._job, self._of_build = stage, job, secrets
        self._root, self._environ = secrets.root, secrets.variables
        self._arguments = _arguments_of(stage, job.inputs)
        # An argument may hold the value of a harmless variable by chance.
        self._variables = {
            name: text
            for name, text in variables_in(self._arguments.values(), self._environ).items()
            if name in secrets.asked_for or SUSPECT.search(name) or not self._is_harmless(text)
        }

    def mask(self, asked: Iterable[str] = ()) -> Mask:
        """For what is stored. `asked` are the variables that a function asked for."""
        private = {
            name: _FLAG.sub("", text) for name, text in self._arguments.items() if not self._is_harmless(text)
        }
        for name, text in self._arguments.items():
            words = enumerate(_WORD.findall(text) if " " in text else ())
            private |= {f"{name}#{at}": word for at, word in words if self._may_be_token(word)}
        if self._inherits:
            private |= {name: text for name, text in self._environ.items() if not self._is_harmless(text)}
        for name, text in self._given(asked).items():
            if len(text) >= SHORT and not self._is_setting(text):
                private[name] = text
        return Mask({**private, **self._secrets(asked), **self._of_build.mask(self._stage).values})

    def leaked(self, asked: Iterable[str], outputs: Tree, names: Iterable[str], blobs: Blobs) -> str:
        """Returns the name of a secret that is in a result's bytes or among these names, if any is."""
        if not (
            secrets := {name: text for name, text in self._secrets(asked).items() if len(text) >= SHORTEST}
        ):
            return ""
        needles = {
            os.fsencode(form): name for name, text in secrets.items() for form in (text, *in_base64(text))
        }
        files, overlap = dict(leaves(outputs)), max(map(len, needles))
        for chunks in [os.fsencode("\0".join([*names, *files]))], *map(blobs.chunks, set(files.values())):
            window = b""
            for chunk in chunks:
                window = window[-overlap:] + chunk
                if found := next((name for needle, name in needles.items() if needle in window), ""):
                    return found.partition("#")[0]
        return ""

    def _secrets(self, asked: Iterable[str]) -> dict[str, str]:
        given = self._arguments | (dict(self._environ) if self._inherits else self._given(asked))
        found = secrets_among(given, self._stage.secrets)
        if any(done.record.secret for done in self._job.private):  # It may pass on another stage's.
            found |= self._of_build.everywhere
        return {name: text for name, text in found.items() if not self._is_setting(text)}

    @property
    def _inherits(self) -> bool:
        """Says whether it is a user's function that gets the whole environment."""
        return self._stage.is_users_function and not self._stage.trace

    def _given(self, asked: Iterable[str]) -> dict[str, str]:
        names = (*asked, *self._stage.env, *self._stage.secrets)
        return self._variables | {name: self._environ[name] for name in names if name in self._environ}

    def _is_harmless(self, text: str) -> bool:
        """A sentence or a script is judged word by word."""
        if any(len(each) < SHORTEST or _PLAIN.fullmatch(each) for each in (text, _FLAG.sub("", text))):
            return True
        return " " in text or self._is_path(_FLAG.sub("", text))

    def _may_be_token(self, word: str) -> bool:
        return any(map(str.isdigit, word)) and any(map(str.isalpha, word)) and not self._is_harmless(word)

    def _is_setting(self, text: str) -> bool:
        """Says whether it is no secret, whatever its name."""
        return text.lower() in ("true", "false", "none") or self._is_path(text)

    def _is_path(self, text: str) -> bool:
        name, function, folder = os.path.normpath(text), self._stage.function, self._job.folder
        if isinstance(function, Command) and (
            name in function.outputs or (folder and folder.entry(name) != ABSENT)
        ):
            return True
        return any(each and os.path.lexists(self._root / each) for each in (text, text.partition(":")[0]))


def variables_in(words: Iterable[str], variables: Mapping[str, str]) -> dict[str, str]:
    text = "\0".join(words)
    return {name: value for name, value in variables.items() if len(value) >= SHORTEST and value in text}


def _arguments_of(stage: Stage, inputs: Any) -> dict[str, str]:
    """Returns the texts among a stage's arguments and settings, by name."""
    if isinstance(command := stage.function, Command):
        words = {}
        for at, (before, word) in enumerate(pairwise(["", *command.run])):
            is_named = before[:1] == "-" and "=" not in before and SECRET.search(before)
            words[f"{before}#{at}" if is_named else f"run[{at}]"] = word
        return words | dict(command.environment)
    names = [name for name in inputs if not isinstance(stage.args.get(name), Sections)]
    return {where: text for name in names for where, text in _texts(inputs[name], name)}


def _texts(value: Any, where: str, depth: int = _DEEPEST) -> Iterator[tuple[str, str]]:
    """An unkeyed value may be any object, even a circular one."""
    if isinstance(value, str | bytes):
        if SHORT <= len(value) <= _LONGEST:
            yield where, os.fsdecode(value)
    elif not depth or isinstance(value, Blob | LocalFile | LocalFolder | Stage | type):
        return
    elif isinstance(value, Given | Unkeyed | Typed):
        yield from _texts(value.content if isinstance(value, Typed) else value.value, where, depth - 1)
    elif isinstance(value, Mapping):
        for at, (name, item) in enumerate(value.items()):
            if is_token := TOKEN.fullmatch(str(name)):
                yield f"{where}#{at}", str(name)
            yield from _texts(item, f"{where}[{at}]" if is_token else child(where, str(name)), depth - 1)
    elif isinstance(value, list | tuple | set | frozenset):
        for at, item in enumerate(value):
            yield from _texts(item, f"{where}[{at}]", depth - 1)
    elif typeinfo.has_fields(type(value)):
        fields = {
            field.name: getattr(value, field.name, None) for field in typeinfo.fields_of(value.__class__)
        }
        yield from _texts(fields, where, depth - 1)
    elif hasattr(value, "__dict__"):
        yield from _texts(vars(value), where, min(depth - 1, 3))
