"""`lock:T` and `check:T`: the digests and the figures in `rules/T.lock`."""

import os
import shlex
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from ipubuild.core.changes import BySource, of_figures, of_sources
from ipubuild.core.declare.target import Target
from ipubuild.core.errors import BuildError, and_more, listed, suggestion
from ipubuild.core.events import Done
from ipubuild.core.files import write_atomically
from ipubuild.core.store.blob import Blob, Tree, digest_of, leaves
from ipubuild.core.store.records import canonical
from ipubuild.core.tasks.checks import bounds, figures, lock_file, lock_history, lock_names, opt_outs
from ipubuild.core.tasks.checks.bounds import Bound
from ipubuild.core.tasks.checks.lock_file import Lock, changed
from ipubuild.core.tasks.checks.outcome import Outcome, conclude
from ipubuild.core.tasks.checks.products import ONLY_VERDICTS, Products, has_products
from ipubuild.core.tasks.context import Context

STAGE_DIGITS = 16  # A stage's digest decides nothing, so it is cut to suit a reader.
MOST = 8


def run_lock(context: Context) -> None:
    target = context.target
    if variants := lock_names.variants(context, target):
        raise BuildError(f"A lock is for what rules/ gives, so lock:{target.name} takes no {variants[0]}=.")
    held, accepted = bounds.of(target), _accepted(context, target)
    if not (has_products(target) or held or figures.givers(context, target, undeclared=False)):
        context.say(f"{target.name} needs no lock: {ONLY_VERDICTS}.")
        return
    where = lock_names.path_of(target.name, lock_names.chosen(context, target))
    if skipped := _left_out(context, target, path := context.root / where):
        context.say(f"lock:{target.name} skipped: {skipped.summary}")
        return
    products = Products(context, target)
    old = lock_file.found_at(path)
    if old is None and path.exists():  # A merge conflict must not let a worse figure in.
        old = lock_history.committed(context.root, where)
    found = _held_figures(context, products, held, old, accepted) if held else _any_figures(context, products)
    lock = _lock_of(products, found)
    write_atomically(path, lock.text())
    context.say(
        "\n  ".join([f"Wrote {where}. Commit it with the change.", *(_changes(old, lock) if old else ())])
    )


def run_check(context: Context) -> None:
    conclude(context, "check", check)


def check(context: Context, target: Target) -> Outcome:
    where = file_of(context, target)
    if skipped := _left_out(context, target, context.root / where):
        return skipped
    if not (old := current(context, target)):
        if has_products(target):
            return Outcome("failed", f"{where} is missing. To make it, {remedy(context, target)}.")
        return Outcome("skipped", ONLY_VERDICTS)
    products = Products(context, target)
    stages = changed_stages(old, products)
    stage = _full_name(products, stages[0]) if stages else None
    facts: dict[str, Any] = {"files": products.digests, "first_changed_stage": stage}
    if old.holds(products.digests):
        note = [f"Stages changed on the way to the same bytes: {listed(stages, MOST)}."] if stages else []
        return Outcome("passed", f"the delivered bytes are those of {where}", note, facts)
    found = figures.look_up(context, products).figures
    # A verdict may not have run yet. With `[figures]`, the gate's check of them speaks for every stage.
    is_held = bool(target.settings.get("figures"))
    shown = {source: each for source, each in found.items() if source in products.files or not is_held}
    new = _lock_of(products, old.figures | shown)
    first = f"; the first changed stage is {stage}" if stages else ""
    words = lock_names.words(_locked_variables(context, target))
    details = [
        *_changes(old, new),
        f"To see what differs, run `doit compare:{target.name} base=REVISION{words}`, "
        f"or report:{target.name} with the same base. To accept it, {remedy(context, target)}.",
    ]
    facts |= {"figures": found, "locked_figures": old.figures}
    return Outcome("failed", f"the delivered bytes differ from {where}{first}", details, facts)


def file_of(context: Context, target: Target) -> str:
    """The lock that `check` reads, whether or not it exists."""
    return lock_names.path_of(target.name, _locked_variables(context, target))


def found_in(root: Path, context: Context, target: Target) -> Lock | None:
    """Returns that lock as the project or a copy of it has it, if it can be read."""
    return lock_file.found_at(root / file_of(context, target))


def current(context: Context, target: Target) -> Lock | None:
    """Reads that lock, if it exists."""
    path = context.root / file_of(context, target)
    try:
        return lock_file.read(path) if os.path.lexists(path) else None
    except BuildError as error:
        raise BuildError(f"{error}\nTo write it afresh, {remedy(context, target)}.") from None


def remedy(context: Context, target: Target, accepting: Collection[str] = ()) -> str:
    words = lock_names.words(_locked_variables(context, target))
    words += f" {shlex.quote('accept=' + ','.join(sorted(accepting)))}" if accepting else ""
    return f"run `doit lock:{target.name}{words}` and commit the file"


def changed_stages(lock: Lock, products: Products) -> list[str]:
    return changed(lock.stages, _stages(products))


def _accepted(context: Context, target: Target) -> set[str]:
    """One command may lock several targets, so a name need only be some target's."""
    if "accept" not in context.variables or "accept" in context.project.rule_variables(target):
        return set()
    names = {name.strip() for name in context.variables["accept"].split(",")}
    if strangers := names - bounds.of(target).keys():
        known = {name for each in context.project.targets() for name in bounds.of(each)}
        for name in sorted(strangers - known):
            raise BuildError(
                f"accept= names {name!r}, which no [figures] table has. {suggestion(name, known)}"
            )
    return names


def _held_figures(
    context: Context, products: Products, held: Mapping[str, Bound], old: Lock | None, accepted: set[str]
) -> BySource:
    """Measures them, and refuses any that the rule's `[figures]` does not allow."""
    target = products.target
    figures.measure(context, target, undeclared=True)
    found, failed, _ = figures.look_up(context, products)
    breaches = bounds.breaches(held, found, old.figures if old else {})
    breaches = [each for each in breaches if each.is_past_limit or each.name not in accepted]
    if not breaches and not failed:
        bounds.require_given(held, found, target.name)
        return found
    lines = [*(each.text for each in breaches[:MOST]), *and_more(breaches, MOST, "figures")]
    lines += [line for done in failed[:MOST] for line in done.verdict().splitlines()]
    if failed:
        lines.append("The figures of a failed verdict cannot be locked.")
    elif any(each.is_past_limit for each in breaches):
        lines.append("accept= does not lift a limit. Only the rule's [figures] can.")
    else:
        lines.append(f"To accept it, {remedy(context, target, accepted | {each.name for each in breaches})}.")
    raise BuildError("\n  ".join([f"lock:{target.name} wrote nothing:", *lines]))


def _any_figures(context: Context, products: Products) -> BySource:
    """With no `[figures]`, nothing rests on them. A verdict that does not pass only leaves its own out."""
    target = products.target
    try:
        if not opt_outs.skipped("validate", target.name, target.settings):
            figures.measure(context, target, undeclared=False)
    except BuildError as error:
        context.listener.warn(str(error))
    found, failed, missing = figures.look_up(context, products, undeclared=False)
    lacking = [
        figures.source_of(stage.name, target.name) for stage in (*(done.stage for done in failed), *missing)
    ]
    if lacking:
        context.say(
            f"The lock of {target.name} gets no figures from {listed(lacking, MOST)}, for want of a pass."
        )
    return {source: each for source, each in found.items() if source not in lacking}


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


def _lock_of(products: Products, found: BySource) -> Lock:
    return Lock(lock_file.by_printable_name(products.digests), found, _stages(products))


def _stages(products: Products) -> dict[str, str]:
    return {name: _digest(done.outputs)[:STAGE_DIGITS] for name, done in _by_name(products).items()}


def _digest(outputs: Tree) -> str:
    if isinstance(outputs, Blob):
        return outputs.digest
    return digest_of(canonical({name: blob.digest for name, blob in leaves(outputs)}))


def _by_name(products: Products) -> dict[str, Done]:
    """A lock omits the stages whose bytes are free to change."""
    free = opt_outs.free_to_change(products, "check")
    locked = [done for done in products.results if done.stage.name not in free]
    return {figures.source_of(done.stage.name, products.target.name): done for done in locked}


def _full_name(products: Products, short: str) -> str:
    return done.stage.name if (done := _by_name(products).get(short)) else f"{products.target.name}/{short}"


def _changes(old: Lock, new: Lock) -> list[str]:
    files, lines = changed(old.files, new.files), []
    for name in files[:MOST]:
        lines.append(f"{name}: {old.files.get(name, 'absent')[:12]} -> {new.files.get(name, 'absent')[:12]}")
        lines += of_figures(old.figures.get(name, {}), new.figures.get(name, {}))
    lines += and_more(files, MOST, "files") if files else ["The delivered bytes are unchanged."]
    rest = [
        {name: each for name, each in lock.figures.items() if name not in files[:MOST]} for lock in (old, new)
    ]
    lines += of_sources(*rest)
    if files:
        lines.append(f"changed stages: {listed(changed(old.stages, new.stages), MOST) or 'none'}")
    return lines
