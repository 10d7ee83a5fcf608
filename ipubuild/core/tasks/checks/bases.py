"""What `base=B` stands for: a saved file, a folder of them, or a git revision."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from ipubuild.core.changes import BySource
from ipubuild.core.declare.inputs import File
from ipubuild.core.declare.target import Target
from ipubuild.core.engine.build import Engine
from ipubuild.core.errors import BuildError, listed
from ipubuild.core.key.reasons import differences
from ipubuild.core.store.blob import Blob, digest_of
from ipubuild.core.store.store import Store
from ipubuild.core.tasks.checks import figures, lock, lock_file
from ipubuild.core.tasks.checks.products import Products, verdict_files
from ipubuild.core.tasks.checks.rebuild.revision import Revision, exported
from ipubuild.core.tasks.context import Context


class NotThere(BuildError):
    """The folder has none of the target's files."""


class Build(NamedTuple):
    """A target at the base. Only a revision has `rows`, which are its stages' in last-run.json."""

    files: dict[str, Path]
    rows: dict[str, dict[str, Any]] | None = None


def named(variables: Mapping[str, str]) -> str:
    if not (name := variables.get("base")):
        raise BuildError("Say what to compare with: base=REVISION, base=FILE.ipupkg or base=FOLDER.")
    return name


@contextmanager
def opened(context: Context, name: str) -> Iterator[Path | Revision]:
    if (saved := context.root / os.path.expanduser(name)).exists():  # noqa: PTH111
        yield saved
    else:
        with exported(context, name) as revision:
            yield revision


def build_of(context: Context, base: Path | Revision, products: Products) -> Build:
    if isinstance(base, Path):
        return Build(_saved(base, products))
    return build_at(context, base, products.target, products.project_files())


def build_at(context: Context, revision: Revision, target: Target, read: list[Path]) -> Build:
    """`read` are the files that today's stages read."""
    rows = revision.build(target.name, variables_of(context, target), read)
    return Build(_listing(revision.root / "build" / target.name, target), rows)


def variables_of(context: Context, target: Target) -> list[str]:
    """Returns those on the command line that a base's build gets too."""
    project = context.project
    taken = {
        name for each in project.reached(target) for name in each.variables if name not in project.variants
    }
    taken |= project.rule_variables(target)
    return [f"{name}={value}" for name, value in context.variables.items() if name in taken]


def digest_at(engine: Engine, path: Path, follow: bool = False) -> str:
    """Returns a delivered file's digest. A link is followed only on request, and only to a file."""
    if path.is_symlink() and not (follow and path.is_file()):
        return digest_of(os.fsencode(path.readlink()))
    return digest_of(b"") if path.is_dir() else engine.load(File(path), Blob).digest


def measured(context: Context, target: Target, built: Build) -> BySource:
    """Returns the figures of a base's files, and of those of the target's stages that have results there."""
    files = {name: path for name, path in built.files.items() if path.is_file()}
    found = figures.of_files(context.project.compilers, files, lambda name, reader: reader(files[name]))
    own = {visit.node.name for visit in context.engine.graph(target.judged, across_targets=False)}
    others = tuple(f"{name}/" for name in context.project.names() if name != target.name)
    for name, row in (built.rows or {}).items():
        if row.get("figures") and (name in own or not name.startswith(others)):
            found.setdefault(figures.source_of(name, target.name), {}).update(row["figures"])
    return found


def figures_of(
    context: Context, base: Path | Revision, target: Target, built: Build, digests: dict[str, str]
) -> BySource:
    """No verdict is run for a base. The lock of its very bytes may have what the cache lacks."""
    root = base.root if isinstance(base, Revision) else context.root
    locked = lock.found_in(root, context, target)
    return (locked.figures if locked and locked.holds(digests) else {}) | measured(context, target, built)


def doubts(context: Context, products: Products, base: Path | Revision, digests: dict[str, str]) -> list[str]:
    """Says why a revision, whose files have these digests, may not be what was reviewed then."""
    if not isinstance(base, Revision):
        return []
    found, where = [], lock.file_of(context, products.target)
    if (locked := lock_file.found_at(base.root / where)) and not locked.holds(digests):
        found.append(
            f"Built here, the base does not match its own {where}. Either that lock was out of date, or "
            "ipubuild or a tool has changed since. To see such a change, give saved files as the base."
        )
    if names := base.borrowed(products.project_files()):
        found.append(
            f"Git ignores {listed(names, 5)}, so the base was given today's, and no change there can show."
        )
    return found


def changed_stages(products: Products, rows: Mapping[str, Any], store: Store) -> dict[str, str]:
    """Those whose output is not the base's, in order, each with what changed in its key."""
    found = {}
    for stage, theirs in products.diverged(rows, store).items():
        ours = products.engine.ensure(stage).record
        why = differences(theirs.manifest, ours.manifest) if theirs else "the base lacks it"
        found[stage.name] = products.mask(why) or "it is not deterministic"
    return found


def _saved(saved: Path, products: Products) -> dict[str, Path]:
    """`saved` is one file, a copy of build/, or a folder that has the files themselves among others."""
    target, files = products.target, products.files
    if not saved.is_dir():
        if len(files) != 1:
            raise BuildError(f"{target.name} delivers {len(files)} files, so give a folder as the base.")
        return dict.fromkeys(files, saved)
    if any(os.path.lexists(saved / target.name / name) for name in files):
        return _listing(saved / target.name, target)
    if found := {name: saved / name for name in files if os.path.lexists(saved / name)}:
        return found
    name = min(files, default="")
    raise NotThere(f"{saved} has neither {name} nor {target.name}/{name}")


def _listing(folder: Path, target: Target) -> dict[str, Path]:
    """What a build delivered there, less what its verdicts wrote."""
    logs = verdict_files(target)
    return {
        str(path.relative_to(folder)): path
        for path in sorted(folder.rglob("*"))
        if path.is_symlink() or not path.is_dir() or not any(path.iterdir())
        if not any(path.is_relative_to(folder / log) for log in logs)
    }
