"""The files of a second build: a copy of the work tree, or of a revision."""

import os
import shutil
from collections.abc import Collection, Iterable
from contextlib import suppress
from pathlib import Path

from ipubuild.core.errors import BuildError, prefixed
from ipubuild.core.files import is_environment
from ipubuild.core.git import git
from ipubuild.core.store.disk import remove

_LITTER = ("__pycache__", ".doit.db", ".mypy_cache", ".ruff_cache", ".pytest_cache")


class Copy:
    """It lies among links to the original's neighbours, so that `../x` leads where it does from there."""

    def __init__(self, original: Path, scratch: Path, keeps_times: bool) -> None:
        """In a base, today's objects must be older than the revision's sources, or make would link them."""
        self._copy_file = shutil.copy2 if keeps_times else shutil.copy
        self.original, self.mirror = original, scratch / "mirror"
        self.lent: list[Path] = []  # The original's folders that it only has a link to.
        self.alternates: list[Path] = []  # The files by which its repositories find the real ones' objects.
        for above in reversed(original.parents):
            mirror = self.mirror / above.relative_to(above.anchor)
            mirror.mkdir(parents=True)
            for entry in above.iterdir() if os.access(above, os.R_OK) else ():
                if entry not in original.parents:
                    (mirror / entry.name).symlink_to(entry)
        self.folder = mirror / f"copy-{scratch.name}"
        self.folder.mkdir()

    def at(self, path: Path) -> Path:
        """Returns the place in or around the copy that stands for a real one."""
        return Path(os.path.normpath(self.folder / os.path.relpath(path, self.original)))

    def take(
        self, source: Path, destination: Path, leaving: Collection[Path], lending: Collection[Path] = ()
    ) -> None:
        """Copies a file or a folder. What is there stays, and an environment works only where it is."""
        pending = [(source, destination)]
        with prefixed("Cannot copy the project", OSError):
            destination.parent.mkdir(parents=True, exist_ok=True)
            while pending:
                source, destination = pending.pop()
                is_folder = source.is_dir() and not source.is_symlink()
                if source in leaving or source.name.startswith(_LITTER) or destination.is_symlink():
                    continue
                if destination.exists() and not (is_folder and destination.is_dir()):
                    continue
                if source.is_symlink():
                    destination.symlink_to(source.readlink())
                elif not os.access(source, os.R_OK | os.X_OK if is_folder else os.R_OK):
                    continue
                elif not is_folder:
                    if source.is_file():
                        self._copy_file(source, destination)
                elif _is_gits(source) and (source / "pack").is_dir():
                    self._borrow_objects(source, destination)
                elif not destination.exists() and (
                    source in lending or _is_gits(source) or is_environment(source)
                ):
                    destination.symlink_to(source)
                    self.lent.append(source)
                else:
                    destination.mkdir(exist_ok=True)
                    pending += [(child, destination / child.name) for child in source.iterdir()]

    def redirect_links(self) -> None:
        """Links in and around the copy that lead into the original now lead into the copy."""
        for link in self.links():
            target = Path(os.path.realpath(link))
            if target.is_relative_to(self.original) and not any(map(target.is_relative_to, self.lent)):
                relink(link, self.at(target))

    def make_room(self, targets: Iterable[Path]) -> None:
        """Lets tasks write these. Each link on the way that leaves the copy becomes a folder of links."""
        for target in map(self.at, targets):
            for path in (*reversed(target.parents), target):
                if not path.is_relative_to(self.mirror) or not path.is_symlink():
                    continue
                if not (real := Path(os.path.realpath(path))).is_relative_to(self.folder):
                    path.unlink()
                    if path == target and not is_cache(real):
                        self.take(real, path, ())
                    elif real.is_dir():
                        path.mkdir()
                        for child in real.iterdir() if path != target else ():
                            (path / child.name).symlink_to(child)

    def links(self) -> list[Path]:
        found = (
            Path(folder, name) for folder, folders, files in os.walk(self.mirror) for name in folders + files
        )
        return list(filter(Path.is_symlink, found))

    def _borrow_objects(self, source: Path, destination: Path) -> None:
        if not destination.exists():
            for name in "info", "pack":
                (destination / name).mkdir(parents=True)
            (file := destination / "info/alternates").write_bytes(bytes(source))
            self.alternates.append(file)


def ignored(folder: Path) -> list[Path]:
    """Returns the files and whole folders in it that git ignores."""
    names: list[str] = []
    with suppress(BuildError):  # It need not be in a repository.
        names = git(
            folder, "ls-files", "-z", "--others", "--ignored", "--exclude-standard", "--directory"
        ).split("\0")
    paths = {folder / name for name in names if name}
    return sorted(path for path in paths if paths.isdisjoint(path.parents))


def ignore(top: Path, names: list[Path]) -> None:
    """Git takes a link for a file, so a pattern for a folder does not match one that is lent."""
    (top / ".git/info").mkdir(exist_ok=True)
    with (top / ".git/info/exclude").open("ab") as file:
        file.writelines(b"\n/" + bytes(name) for name in names)


def is_cache(folder: Path) -> bool:
    """Says whether a tool has tagged it as something that it can make again, as cargo does `target/`."""
    return os.access(folder / "CACHEDIR.TAG", os.F_OK) and not is_environment(folder)


def relink(link: Path, target: Path) -> None:
    link.unlink()
    link.symlink_to(target)


def set_policy(root: Path, text: str) -> None:
    """Replaces a copy's policy, and never writes through a link to the original."""
    if (root / "cache").is_symlink():
        (root / "cache").unlink()
    (root / "cache").mkdir(exist_ok=True)
    remove(root / "cache/policy.toml")
    (root / "cache/policy.toml").write_text(text, "utf-8")


def _is_gits(folder: Path) -> bool:
    """The objects of git, and those of its extensions for large files, never change."""
    return folder.name == "objects" and any(part.endswith(".git") for part in folder.parts)
