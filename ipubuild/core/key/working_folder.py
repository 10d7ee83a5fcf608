"""What a command's folder holds when the command starts, as text for a manifest."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from functools import cached_property

from ipubuild.core.declare.scratch import Scratch
from ipubuild.core.key.content import parents_of
from ipubuild.core.key.labels import shown
from ipubuild.core.store.blob import Blob

KINDS = ("file", "missing", "names", "tree")
TOP = "."
ABSENT, FOLDER = "absent", "folder"


class WorkingFolder:
    def __init__(self, files: Mapping[str, Blob], outputs: Iterable[str], scratch: Scratch | None) -> None:
        """The scratch folder is there from the start, and so are those that will hold the outputs."""
        self.files, self.outputs, self.scratch = files, outputs, scratch

    def contents(self) -> dict[str, str]:
        """Returns a text for each file and folder, which changes when its time would."""
        folders = {name: self.state("names", name) for name in self._listings}
        return {name: self.entry(name) for name in self.files} | folders

    def is_state(self, name: str) -> bool:
        """Says whether a path is one that earlier runs may have left."""
        return bool(self.scratch and self.scratch.holds(name)) and name not in self.files

    def state(self, kind: str, name: str) -> str:
        if kind == "names":
            return shown(self._listings.get(name), limit=0)
        if kind == "tree" and name in self._listings:
            below = f"{name}/" if name != TOP else ""
            inside = {each: self.entry(each) for each in self.files if each.startswith(below)}
            return shown(inside, limit=0)
        return self.entry(name)

    def entry(self, name: str) -> str:
        if (blob := self.files.get(name)) and blob.kind != FOLDER:
            return f"#{blob.digest} {blob.kind}"
        if name in self._listings:
            return FOLDER
        return ABSENT if (top := self.first_non_folder(name)) not in self.files else f"below {top}"

    def first_non_folder(self, name: str) -> str:
        """Returns the start of a path, up to its first part that is no folder. That may be all of it."""
        while (parent := name.rpartition("/")[0]) and parent not in self._listings:
            name = parent
        return name

    @cached_property
    def _listings(self) -> dict[str, dict[str, str]]:
        listings = defaultdict[str, dict[str, str]](dict, {TOP: {}})
        kinds = {name: FOLDER for output in self.outputs for name in parents_of(output)}
        kinds |= {self.scratch.folder: FOLDER} if self.scratch else {}
        kinds |= {
            name: blob.kind if blob.kind in (FOLDER, "link") else "file" for name, blob in self.files.items()
        }
        for name, kind in kinds.items():
            if kind == FOLDER:
                listings.setdefault(name, {})
            is_known = False
            while not is_known:
                name, _, last = name.rpartition("/")
                is_known = (name or TOP) in listings
                listings[name or TOP][last], kind = kind, FOLDER
        return dict(listings)
