"""The format of `rules/T.lock`."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from ipubuild.core.changes import BySource
from ipubuild.core.errors import BuildError
from ipubuild.core.output import printable
from ipubuild.core.tables import Table, read_toml

VERSION = 1


class Lock(NamedTuple):
    files: dict[str, str]
    figures: BySource
    stages: dict[str, str]

    def holds(self, digests: dict[str, str]) -> bool:
        return self.files == by_printable_name(digests)

    def text(self) -> str:
        lines = [
            "# Written by `doit lock:T`. `doit check:T` fails if [files] differ.",
            f"version = {VERSION}",
        ]
        lines += ["", "[files]", *(f'{_quoted(name)} = "{digest}"' for name, digest in self.files.items())]
        for source, figures in self.figures.items():
            lines += ["", f"[figures.{_quoted(source)}]"]
            lines += [f"{_bare(name)} = {value:_}" for name, value in sorted(figures.items())]
        lines += ["", "[stages]", *(f'{_quoted(name)} = "{digest}"' for name, digest in self.stages.items())]
        return "\n".join(lines) + "\n"


def read(path: Path) -> Lock:
    return parse(read_toml(path), f"rules/{path.name}")


def found_at(path: Path) -> Lock | None:
    with suppress(BuildError, OSError):
        return read(path)
    return None


def parse(entries: dict[str, Any], shown: str) -> Lock:
    table = Table(entries, shown)
    table.check_version(table.require("version", int), VERSION)
    table.only("version", *Lock._fields).require("files", dict)
    sources = table.table("figures")
    figures = {source: _numbers(sources.table(source)) for source in sources.entries}
    return Lock(table.table("files").each(str), figures, table.table("stages").each(str))


def by_printable_name(digests: dict[str, str]) -> dict[str, str]:
    """TOML cannot hold a name that is not UTF-8, so all of a lock's names are `printable`."""
    return {printable(name): digest for name, digest in digests.items()}


def changed(old: dict[str, str], new: dict[str, str]) -> list[str]:
    """Returns the names of the files or stages whose digests differ."""
    return [name for name in {**new, **old} if old.get(name) != new.get(name)]


def _numbers(table: Table) -> dict[str, float]:
    return {name: table.number(name) for name in table.entries}


def _quoted(name: str) -> str:
    return json.dumps(name, ensure_ascii=False).replace("\x7f", "\\u007f")


def _bare(key: str) -> str:
    return key if key.isascii() and key.isidentifier() else _quoted(key)
