"""Which of the values that a stage is given must stay on this machine.

A value is *private* unless it is known to be harmless, and is then masked in what the stage prints. It is a
*secret* if it is declared or named as one. A result whose outputs hold a secret is not shared.
"""

import os
import re
from collections.abc import Container, Iterable, Iterator, Mapping
from functools import cached_property
from itertools import pairwise
from typing import Any
from urllib.parse import unquote

from ipubuild.core.declare.inputs import Sections, Unkeyed
from ipubuild.core.declare.project import Project
from ipubuild.core.declare.stage import Command, Stage
from ipubuild.core.key.content import Given, LocalFile, LocalFolder
from ipubuild.core.key.labels import child
from ipubuild.core.key.resolver import Job
from ipubuild.core.key.typed import Typed
from ipubuild.core.key.working_folder import ABSENT
from ipubuild.core.run.environment import declared
from ipubuild.core.run.masking import IN_URL, SECRET_NAME, Mask, in_base64
from ipubuild.core.store.blob import Blob, Tree, leaves
from ipubuild.core.store.blobs import Blobs

SHORTEST = 8  # Characters. A shorter text is everywhere by chance.
_SHORTEST_VARIABLE = 4
_LONGEST = 1 << 14
_NAMED = re.compile(r"(?<![\w.-])([\w.-]+[=:] ?|--?[\w-]+ |Bearer |Basic )[\"']?(?=([\w+/.~=-]{8,}))")
_WORD = re.compile(r"[\w+/.~-]{12,}")
# A word, a flag with no value, or the name of a file.
_PLAIN = re.compile(r"[A-Za-z]{1,15}|--?[A-Za-z-]+|[\w./+-]+\.[a-z]\w{0,6}")
_FLAG = re.compile(r"^--?[\w-]+=|^-[A-Z]")


class Secrets:
    """Those of a whole build."""

    def __init__(self, project: Project, environ: Mapping[str, str]) -> None:
        self.root, self.variables = project.root, {**project.variables, **environ}
        self._project, self._environ = project, environ

    def mask(self, stage: Stage) -> Mask:
        """For what the terminal shows. A function can ask for any variable, and so for any stage's secret."""
        others = {} if isinstance(stage.function, Command) else self._in_environment
        return Mask(others | declared(stage, self._environ))

    @cached_property
    def everywhere(self) -> dict[str, str]:
        found = _secrets_among(self.variables, self._in_environment)
        for stage in self._stages:
            theirs = _secrets_among(_arguments_of(stage, stage.args))
            found |= {f"{stage.name}'s {name}": text for name, text in theirs.items()}
        return found

    @cached_property
    def _in_environment(self) -> dict[str, str]:
        names = {name for stage in self._stages for name in stage.secrets}
        return _secrets_among(self._environ) | {
            name: text for name, text in self._environ.items() if name in names
        }

    @cached_property
    def _stages(self) -> list[Stage]:
        return [
            node for target in self._project.targets() for node in target.nodes() if isinstance(node, Stage)
        ]


class Secrecy:
    """For one run."""

    def __init__(self, stage: Stage, job: Job, secrets: Secrets) -> None:
        self._stage, self._job, self._of_build = stage, job, secrets
        self._root, self._environ = secrets.root, (environ := secrets.variables)
        self._arguments = _arguments_of(stage, job.inputs)
        words = "\0".join(self._arguments.values())
        self._variables = {
            name: text for name, text in environ.items() if len(text) >= SHORTEST and text in words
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
            if len(text) >= _SHORTEST_VARIABLE and not self._is_path(text):
                private[name] = text
        return Mask({**private, **self._secrets(asked), **self._of_build.mask(self._stage).values})

    def leaked(self, asked: Iterable[str], outputs: Tree, names: Iterable[str], blobs: Blobs) -> str:
        """Returns the name of a secret that is in a result's bytes or among these names, if any is."""
        if not (secrets := self._secrets(asked)):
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
        found = _secrets_among(given, self._stage.secrets)
        if any(done.record.secret for done in self._job.private):  # It may pass on another stage's.
            found |= self._of_build.everywhere
        return {name: text for name, text in found.items() if not self._is_path(text)}

    @property
    def _inherits(self) -> bool:
        """Says whether it is a user's function that gets the whole environment."""
        return not (self._stage.trace or self._stage.is_built_in or isinstance(self._stage.function, Command))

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

    def _is_path(self, text: str) -> bool:
        name, function, folder = os.path.normpath(text), self._stage.function, self._job.folder
        if isinstance(function, Command) and (
            name in function.outputs or (folder and folder.entry(name) != ABSENT)
        ):
            return True
        return any(each and os.path.lexists(self._root / each) for each in (text, text.partition(":")[0]))


def _arguments_of(stage: Stage, inputs: Any) -> dict[str, str]:
    """Returns the texts among a stage's arguments and settings, by name."""
    if isinstance(command := stage.function, Command):
        words = {}
        for at, (before, word) in enumerate(pairwise(["", *command.run])):
            is_named = before[:1] == "-" and "=" not in before and SECRET_NAME.search(before)
            words[f"{before}#{at}" if is_named else f"run[{at}]"] = word
        return words | dict(command.environment)
    names = [name for name in inputs if not isinstance(stage.args.get(name), Sections)]
    return {where: text for name in names for where, text in _texts(inputs[name], name)}


def _secrets_among(values: Mapping[str, str], names: Container[str] = ()) -> dict[str, str]:
    """Returns those that are declared or named as secrets, and the secrets inside the others."""
    found = {name: text for name, text in values.items() if name in names or SECRET_NAME.search(name)}
    for name, text in values.items():
        inner = [match["secret"] for match in IN_URL.finditer(text)]
        inner += [
            value
            for label, value in _NAMED.findall(text)
            if SECRET_NAME.search(label) or label in ("Bearer ", "Basic ")
        ]
        for at, each in enumerate(dict.fromkeys([*inner, *map(unquote, inner)])):
            found[f"{name}#secret{at or ''}"] = each
    return {name: text.strip() for name, text in found.items() if len(text.strip()) >= SHORTEST}


def _texts(value: Any, where: str) -> Iterator[tuple[str, str]]:
    if isinstance(value, str | bytes):
        if SHORTEST <= len(value) <= _LONGEST:
            yield where, os.fsdecode(value)
    elif isinstance(value, Given | Unkeyed | Typed):
        yield from _texts(value.content if isinstance(value, Typed) else value.value, where)
    elif isinstance(value, Mapping):
        for name, item in value.items():
            yield from _texts(item, child(where, str(name)))
    elif isinstance(value, list | tuple | set | frozenset):
        for at, item in enumerate(value):
            yield from _texts(item, f"{where}[{at}]")
    elif not isinstance(value, Blob | LocalFile | LocalFolder | Stage | type) and hasattr(value, "__dict__"):
        yield from ((child(where, name), text) for name, text in vars(value).items() if isinstance(text, str))
