"""`lock:T` and `check:T`: the digests in `rules/T.lock`."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from attrs import field, frozen

from ipubuild import codec
from ipubuild.engine.build import Engine
from ipubuild.engine.declare.project import Context
from ipubuild.engine.declare.stage import Target
from ipubuild.engine.folders import FileContent
from ipubuild.errors import BuildError
from ipubuild.package import diff
from ipubuild.package.read import read
from ipubuild.store.policy import read_toml
from ipubuild.workflows.gates import products
from ipubuild.workflows.gates.report.outcome import Outcome, conclude, outcome_of, write

VERSION = 1
STAGE_DIGITS = 16  # A stage's digest decides nothing, so it is cut to suit a reader.
MOST = 8
_VARIANTS = ("recipe", "state", "mapping")


@frozen
class Lock:
    version: int
    files: dict[str, str]
    figures: dict[str, dict[str, int]] = field(factory=dict)
    stages: dict[str, str] = field(factory=dict)


def run_lock(context: Context) -> None:
    engine, target = context.engine, context.target
    if variant := next((name for name in _VARIANTS if name in context.variables), None):
        raise BuildError(f"A lock is for what rules/ gives, so lock:{target.name} takes no {variant}=.")
    if not products.has_products(target):
        context.say(f"{target.name} needs no lock: {products.ONLY_VERDICTS}.")
        return
    build = products.build(engine, target)
    lock = Lock(VERSION, build.digests, _figures(engine, build.files), _stages(engine, target, build))
    path, changes = _path(context.root, target), []
    with suppress(BuildError):
        old = _read(path)
        changes = _changes(old, lock) if old.files != lock.files else ["The delivered bytes are unchanged."]
    write(path, _text(lock))
    context.say("\n  ".join([f"Wrote rules/{path.name}. Commit it with the change.", *changes]))


def run_check(context: Context) -> None:
    conclude(context, outcome_of("check", context.target.name, lambda: check(context, context.target)))


def check(context: Context, target: Target) -> Outcome:
    engine, path = context.engine, _path(context.root, target)
    where, remedy = f"rules/{path.name}", f"run `doit lock:{target.name}` and commit the file"
    if not path.exists():
        if products.has_products(target):
            return Outcome("failed", f"{where} is missing. To make it, {remedy}.")
        return Outcome("skipped", products.ONLY_VERDICTS)
    try:
        old = _read(path)
    except BuildError as error:
        raise BuildError(f"{error}\nTo write it afresh, {remedy}.") from None
    build = products.build(engine, target)
    stages = _stages(engine, target, build)
    changed = _changed(old.stages, stages)
    facts: dict[str, Any] = {
        "files": build.digests,
        "first_changed_stage": _full_name(target, build, changed),
    }
    if old.files == build.digests:
        note = [f"Stages changed on the way to the same bytes: {_listed(changed)}."] if changed else []
        return Outcome("passed", f"the delivered bytes are those of {where}", note, facts)
    new = Lock(VERSION, build.digests, _figures(engine, build.files), stages)
    first = f"; the first changed stage is {facts['first_changed_stage']}" if changed else ""
    details = [
        *_changes(old, new),
        f"To see what differs, run `doit compare:{target.name} base=REVISION`. To accept it, {remedy}.",
    ]
    facts |= {"figures": new.figures, "locked_figures": old.figures}
    return Outcome("failed", f"the delivered bytes differ from {where}{first}", details, facts)


def _path(root: Path, target: Target) -> Path:
    return root / "rules" / f"{target.name}.lock"


def _read(path: Path) -> Lock:
    entries = read_toml(path)
    if entries.get("version", VERSION) != VERSION:
        raise BuildError(f"{path} has version {entries['version']!r}; this ipubuild reads version {VERSION}.")
    return codec.structure(entries, Lock, f"rules/{path.name}")


def _text(lock: Lock) -> str:
    def quoted(name: str) -> str:
        return json.dumps(name, ensure_ascii=False).replace("\x7f", "\\u007f")

    lines = ["# Written by `doit lock:T`. `doit check:T` fails if [files] differ.", f"version = {VERSION}"]
    lines += ["", "[files]", *(f'{quoted(name)} = "{digest}"' for name, digest in lock.files.items())]
    for name, figures in lock.figures.items():
        lines += ["", f"[figures.{quoted(name)}]", *(f"{key} = {value:_}" for key, value in figures.items())]
    lines += ["", "[stages]", *(f'{quoted(name)} = "{digest}"' for name, digest in lock.stages.items())]
    return "\n".join(lines) + "\n"


def _stages(engine: Engine, target: Target, build: products.Build) -> dict[str, str]:
    return {
        _short(target, stage.name): products.digest_of_outputs(engine.ensure(stage).outputs)[:STAGE_DIGITS]
        for stage in build.stages
    }


def _short(target: Target, stage: str) -> str:
    return stage.removeprefix(f"{target.name}/")


def _full_name(target: Target, build: products.Build, changed: list[str]) -> str | None:
    names = {_short(target, stage.name): stage.name for stage in build.stages}
    return names.get(changed[0], f"{target.name}/{changed[0]}") if changed else None


def _figures(engine: Engine, files: dict[str, FileContent]) -> dict[str, dict[str, int]]:
    figures = {}
    for name in sorted(name for name in files if name.endswith(".ipupkg")):
        path = products.path_of(engine, files[name])
        with suppress(BuildError):  # A command may write a file of that name in a format of its own.
            figures[name] = diff.figures(read(path))
    return figures


def _changed(old: dict[str, str], new: dict[str, str]) -> list[str]:
    return [name for name in {**new, **old} if old.get(name) != new.get(name)]


def _listed(names: list[str]) -> str:
    return ", ".join(names[:MOST]) + (f" and {len(names) - MOST} more" if len(names) > MOST else "")


def _changes(old: Lock, new: Lock) -> list[str]:
    lines = []
    files = _changed(old.files, new.files)
    for name in files[:MOST]:
        lines.append(f"{name}: {old.files.get(name, 'absent')[:12]} -> {new.files.get(name, 'absent')[:12]}")
        lines += diff.compared(old.figures.get(name, {}), new.figures.get(name, {}))
    lines += [f"and {len(files) - MOST} more files"] if len(files) > MOST else []
    stages = _changed(old.stages, new.stages)
    return [*lines, f"changed stages: {_listed(stages) or 'none'}"]
