"""`gate base=B`: what changed since a base, from the inputs to the figures."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from ipubuild.core.changes import BySource, of_sources
from ipubuild.core.declare.stage import Stage
from ipubuild.core.declare.target import Target
from ipubuild.core.errors import BuildError, and_more, listed
from ipubuild.core.events import Done
from ipubuild.core.git import git
from ipubuild.core.key import facts
from ipubuild.core.key.reasons import differences
from ipubuild.core.store.blob import leaves
from ipubuild.core.tables import read_toml
from ipubuild.core.tasks.checks import bases, bounds, compare, figures, lock, lock_file
from ipubuild.core.tasks.checks.products import Products
from ipubuild.core.tasks.checks.rebuild.revision import Revision
from ipubuild.core.tasks.context import Context

MOST = 12
_OF_OTHER_STAGES = ("input", "after", facts.SHARER)


@dataclass
class Changes:
    inputs: list[str] = field(default_factory=list)
    outputs: list[str] = field(default_factory=list)
    figures: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    base_figures: BySource = field(default_factory=dict)

    def lines(self) -> list[str]:
        parts = {"Inputs": self.inputs, "Outputs": self.outputs, "Figures": self.figures}
        titled = [[f"{title}:", *(f"  {line}" for line in part)] for title, part in parts.items() if part]
        return [line for part in (*titled, self.notes) for line in part]


def changes(context: Context, base: Path | Revision, target: Target, has_failed: bool) -> Changes:
    """The base is built only for a target that has failed, or whose lock has changed."""
    found, where = Changes(), lock.file_of(context, target)
    ours = theirs = lock_file.found_at(context.root / where)
    if isinstance(base, Revision):
        theirs, found.notes = lock_file.found_at(base.root / where), _of_bounds(base, target)
    if not has_failed and ours == theirs:
        return found
    doubt = "It does not build"
    with suppress(BuildError):  # The checks have said why.
        products = Products(context, target)
        try:
            doubt = _compare(context, base, products, found)
        except BuildError as error:
            doubt = "The base does not build"
            found.notes += str(error).splitlines()
            if theirs:
                found.figures = of_sources(theirs.figures, figures.look_up(context, products).figures)
    if doubt and isinstance(base, Revision):
        listing = git(
            context.root, "diff", "--name-only", "--no-renames", "--relative", "-z", base.commit, "--"
        )
        names = [name for name in listing.split("\0") if name and name != where]
        found.inputs.append(f"{doubt}. Git lists these changed files: {listed(names, MOST) or 'none'}")
    return found


def _of_bounds(base: Revision, target: Target) -> list[str]:
    """A looser bound lets a change pass, and shows in no lock."""
    with suppress(BuildError):  # It may be a target in dodo.py, or new.
        rule = read_toml(base.root / f"rules/{target.name}.toml")
        old, new = (
            {name: bound.text() for name, bound in bounds.of(each).items()}
            for each in (replace(target, settings=rule), target)
        )
        return [
            f"The bound on {name}: {old.get(name, 'none')} -> {new.get(name, 'none')}"
            for name in lock_file.changed(old, new)
        ]
    return []


def _compare(context: Context, base: Path | Revision, products: Products, found: Changes) -> str:
    """Fills in what it finds, and returns why the stages' keys may not tell of every changed input."""
    built = bases.build_of(context, base, products)
    outcome = compare.of_files(products, built)
    changed = [name for name, sides in outcome.facts["files"].items() if sides["base"] != sides["current"]]
    found.outputs = (
        [f"changed: {listed(changed, MOST)}", *_briefly(outcome.details)] if changed else ["byte-identical"]
    )
    digests = compare.base_digests(outcome)
    found.base_figures = bases.figures_of(context, base, products.target, built, digests)
    found.figures = compare.of_figures(found.base_figures, figures.look_up(context, products))
    found.notes += bases.doubts(context, products, base, digests)
    if built.rows is None:
        return ""
    nodes = [visit.node for visit in context.engine.graph(products.target.judged)]
    results, failures = context.engine.results(), context.engine.failures()
    ours = [results[node] for node in nodes if isinstance(node, Stage) and node in results]
    found.inputs = list(map(products.mask, _inputs(context, ours, built.rows)))
    unknown = [
        done.stage.name for done in ours if done.stage.is_verdict and done.stage.name not in built.rows
    ]
    if unknown := unknown + [node.name for node in nodes if node in failures]:
        return f"There are no two results of {listed(unknown, 1)} to compare"
    return "" if found.inputs else "No stage's key has changed"


def _briefly(details: list[str]) -> Iterator[str]:
    """Gives the first paragraph about each file. `compare` has the rest."""
    is_first = True
    for line in details:
        is_first = bool(line.strip()) and (is_first or not line.startswith(" "))
        if is_first:
            yield line


def _inputs(context: Context, ours: list[Done], rows: Mapping[str, Any]) -> list[str]:
    """Says what changed in the stages' keys, less what only followed from other stages."""
    made = {name for done in ours for name, _ in leaves(done.outputs)}
    stages = defaultdict[str, list[str]](list)
    for done in ours:
        row = rows.get(done.stage.name)
        if (
            row
            and row["key"] != done.key
            and (theirs := context.cache.store.records.find(row["key"], done.stage.pool))
        ):
            before, after = theirs.manifest, done.record.manifest
            why = differences(_causes(before, after, made), _causes(after, before, made), MOST)
            stages[why] += [done.stage.name]
    lines = [f"{why} (in {listed(each, 2)})" for why, each in stages.items() if why]
    lines = [*lines[:MOST], *and_more(lines, MOST)]
    now = {done.stage.name for done in ours if not done.stage.is_verdict}
    then = {name for name, row in rows.items() if "passed" not in row}
    came_and_went = {"added": sorted(now - then), "removed": sorted(then - now)}
    return lines + [f"stage {verb}: {listed(names, 4)}" for verb, names in came_and_went.items() if names]


def _causes(manifest: Mapping[str, str], other: Mapping[str, str], made: set[str]) -> dict[str, str]:
    """What only one run looked at outside its folder is an effect of some other change."""

    def is_cause(ingredient: str) -> bool:
        kind, _, name = ingredient.partition(" ")
        if kind in ("file", "subject"):
            return name not in made
        return kind not in _OF_OTHER_STAGES and (ingredient in other or kind not in (*facts.KINDS, "missing"))

    return {ingredient: text for ingredient, text in manifest.items() if is_cause(ingredient)}
