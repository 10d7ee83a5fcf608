"""`lock:T` and `check:T`: the digests in `rules/T.lock`."""

import json
import os
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from ipubuild.core.changes import of_figures
from ipubuild.core.declare.compiler import returned
from ipubuild.core.declare.target import Target
from ipubuild.core.errors import BuildError, and_more, listed
from ipubuild.core.events import Done
from ipubuild.core.files import write_atomically
from ipubuild.core.output import printable
from ipubuild.core.store.blob import Blob, Tree, digest_of, leaves
from ipubuild.core.store.records import canonical
from ipubuild.core.tables import Table, read_toml
from ipubuild.core.tasks.checks import lock_names, opt_outs
from ipubuild.core.tasks.checks.outcome import Outcome, conclude
from ipubuild.core.tasks.checks.products import ONLY_VERDICTS, Products, has_products
from ipubuild.core.tasks.context import Context

VERSION = 1
STAGE_DIGITS = 16  # A stage's digest decides nothing, so it is cut to suit a reader.
MOST = 8


class Lock(NamedTuple):
    version: int
    files: dict[str, str]
    figures: dict[str, dict[str, int]]
    stages: dict[str, str]

    def holds(self, digests: dict[str, str]) -> bool:
        return self.files == _files(digests)


def run_lock(context: Context) -> None:
    target = context.target
    if variants := lock_names.variants(context, target):
        raise BuildError(f"A lock is for what rules/ gives, so lock:{target.name} takes no {variants[0]}=.")
    if not has_products(target):
        context.say(f"{target.name} needs no lock: {ONLY_VERDICTS}.")
        return
    path, changes = context.root / lock_names.path_of(target.name, lock_names.chosen(context, target)), []
    if skipped := _left_out(context, target, path):
        context.say(f"lock:{target.name} skipped: {skipped.summary}")
        return
    products = Products(context, target)
    lock = Lock(VERSION, _files(products.digests), _figures(products), _stages(products))
    if old := found_at(path):
        changes = _changes(old, lock) if old.files != lock.files else ["The delivered bytes are unchanged."]
    write_atomically(path, _text(lock))
    context.say("\n  ".join([f"Wrote rules/{path.name}. Commit it with the change.", *changes]))


def run_check(context: Context) -> None:
    conclude(context, "check", check)


def check(context: Context, target: Target) -> Outcome:
    variables = _locked_variables(context, target)
    where, words = lock_names.path_of(target.name, variables), lock_names.words(variables)
    remedy = f"run `doit lock:{target.name}{words}` and commit the file"
    if skipped := _left_out(context, target, path := context.root / where):
        return skipped
    if not os.path.lexists(path):
        if has_products(target):
            return Outcome("failed", f"{where} is missing. To make it, {remedy}.")
        return Outcome("skipped", ONLY_VERDICTS)
    try:
        old = _read(path)
    except BuildError as error:
        raise BuildError(f"{error}\nTo write it afresh, {remedy}.") from None
    products = Products(context, target)
    stages = _stages(products)
    changed = _changed(old.stages, stages)
    stage = _full_name(products, changed[0]) if changed else None
    facts: dict[str, Any] = {"files": products.digests, "first_changed_stage": stage}
    if old.holds(products.digests):
        note = [f"Stages changed on the way to the same bytes: {listed(changed, MOST)}."] if changed else []
        return Outcome("passed", f"the delivered bytes are those of {where}", note, facts)
    new = Lock(VERSION, _files(products.digests), _figures(products), stages)
    first = f"; the first changed stage is {stage}" if changed else ""
    details = [
        *_changes(old, new),
        f"To see what differs, run `doit compare:{target.name} base=REVISION{words}`, "
        f"or report:{target.name} with the same base. "
        f"To accept it, {remedy}.",
    ]
    facts |= {"figures": new.figures, "locked_figures": old.figures}
    return Outcome("failed", f"the delivered bytes differ from {where}{first}", details, facts)


def file_of(context: Context, target: Target) -> str:
    """The lock that `check` reads, whether or not it exists."""
    return lock_names.path_of(target.name, _locked_variables(context, target))


def found_at(path: Path) -> Lock | None:
    with suppress(BuildError, OSError):
        return _read(path)
    return None


def changed_stages(lock: Lock, products: Products) -> list[str]:
    return _changed(lock.stages, _stages(products))


def _left_out(context: Context, target: Target, lock: Path) -> Outcome | None:
    """`doit lock` and `doit check` pass over a target that opts out of `check`, unless it has a lock."""
    if context.is_in_group and not os.path.lexists(lock):
        return opt_outs.skipped("check", target.name, target.settings)
    return None


def _locked_variables(context: Context, target: Target) -> dict[str, str]:
    """A dodo.py's variable has no known default, so `rules/T.lock` may be the lock for any value."""
    variants, chosen = lock_names.variants(context, target), lock_names.chosen(context, target)
    chosen = {name: value for name, value in chosen.items() if name not in variants}
    if os.path.lexists(context.root / lock_names.path_of(target.name, chosen)):
        return chosen
    is_from_a_rule = not context.project.rule_variables(target).isdisjoint(chosen)
    return chosen if is_from_a_rule or not (context.root / f"rules/{target.name}.lock").exists() else {}


def _read(path: Path) -> Lock:
    table = Table(read_toml(path), f"rules/{path.name}")
    table.check_version(table.require("version", int), VERSION)
    table.only(*Lock._fields).require("files", dict)
    by_file = table.table("figures")
    figures = {name: by_file.table(name).each(int) for name in by_file.entries}
    return Lock(VERSION, table.table("files").each(str), figures, table.table("stages").each(str))


def _text(lock: Lock) -> str:
    def quoted(name: str) -> str:
        return json.dumps(name, ensure_ascii=False).replace("\x7f", "\\u007f")

    def bare(key: str) -> str:
        return key if key.isascii() and key.isidentifier() else quoted(key)

    lines = ["# Written by `doit lock:T`. `doit check:T` fails if [files] differ.", f"version = {VERSION}"]
    lines += ["", "[files]", *(f'{quoted(name)} = "{digest}"' for name, digest in lock.files.items())]
    for name, figures in lock.figures.items():
        lines += [
            "",
            f"[figures.{quoted(name)}]",
            *(f"{bare(key)} = {value:_}" for key, value in figures.items()),
        ]
    lines += ["", "[stages]", *(f'{quoted(name)} = "{digest}"' for name, digest in lock.stages.items())]
    return "\n".join(lines) + "\n"


def _files(digests: dict[str, str]) -> dict[str, str]:
    """TOML cannot hold a name that is not UTF-8, so all of a lock's names are `printable`."""
    return {printable(name): digest for name, digest in digests.items()}


def _stages(products: Products) -> dict[str, str]:
    return {name: _digest(done.outputs)[:STAGE_DIGITS] for name, done in _by_name(products).items()}


def _digest(outputs: Tree) -> str:
    if isinstance(outputs, Blob):
        return outputs.digest
    return digest_of(canonical({name: blob.digest for name, blob in leaves(outputs)}))


def _by_name(products: Products) -> dict[str, Done]:
    """A lock leaves the target's name off its own stages. It omits those whose bytes are free to change."""
    prefix, free = f"{products.target.name}/", opt_outs.free_to_change(products, "check")
    locked = [done for done in products.results if done.stage.name not in free]
    return {printable(done.stage.name.removeprefix(prefix)): done for done in locked}


def _full_name(products: Products, short: str) -> str:
    return done.stage.name if (done := _by_name(products).get(short)) else f"{products.target.name}/{short}"


def _figures(products: Products) -> dict[str, dict[str, int]]:
    figures = {}
    for compiler in products.compilers:
        for name, file in products.files.items():
            if name.endswith(compiler.suffix) and (found := compiler.figures(products.path(file))):
                figures[printable(name)] = returned(found, dict[str, int], compiler, "figures")
    return figures


def _changed(old: dict[str, str], new: dict[str, str]) -> list[str]:
    return [name for name in {**new, **old} if old.get(name) != new.get(name)]


def _changes(old: Lock, new: Lock) -> list[str]:
    lines = []
    files = _changed(old.files, new.files)
    for name in files[:MOST]:
        lines.append(f"{name}: {old.files.get(name, 'absent')[:12]} -> {new.files.get(name, 'absent')[:12]}")
        lines += of_figures(old.figures.get(name, {}), new.figures.get(name, {}))
    lines += and_more(files, MOST, "files")
    stages = _changed(old.stages, new.stages)
    return [*lines, f"changed stages: {listed(stages, MOST) or 'none'}"]
