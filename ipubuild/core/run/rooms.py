"""Gives each run its place: the folder itself if that is free, else a private mount on it, else a wait."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from ipubuild.core.declare.stage import Command, Stage
from ipubuild.core.errors import BuildError, prefixed
from ipubuild.core.key.resolver import Job, Workspace
from ipubuild.core.places import place_in, place_of
from ipubuild.core.processes import mounts
from ipubuild.core.run.locks import Locks
from ipubuild.core.store.blob import digest_of
from ipubuild.core.store.claims import Claim
from ipubuild.core.store.disk import unique_name
from ipubuild.core.store.records import canonical
from ipubuild.core.trace import messages

_ARGUMENTS = ("class", "fields", "file", "folder", "function", "input", "option")


class Reservation(NamedTuple):
    place: Path
    storage: Claim  # Where the build finds what the stage sees at its place.
    locks: list[int]  # The stage's processes share them, so they stay held until all of those have gone.


class Rooms:
    def __init__(self, workspace: Workspace) -> None:
        self._workspace = workspace
        messages.tell(messages.NESTED)

    @contextmanager
    def reserved(self, stage: Stage, job: Job, locks: Locks, may_mount: bool) -> Iterator[Reservation]:
        place = self._place(stage, job)
        with ExitStack() as stack:
            with prefixed(f"Cannot make a folder for stages in {place.parent}", OSError):
                what = f"the folder {place}, in which another stage is running"
                claim = locks.polled(lambda: self._claim(place, may_mount), stage.name, what)
                stack.callback(claim.release)
                if claim.occupies:
                    reservation = Reservation(place, claim, claim.locks)
                else:
                    stack.callback((storage := Claim(place_in(place.parent, unique_name()))).release)
                    reservation = Reservation(place, storage, [*claim.locks[:1], *storage.locks])
            yield reservation

    def _place(self, stage: Stage, job: Job) -> Path:
        """It follows from what the key holds, and from little of that, so that most edits do not move it."""
        known: object
        if stage.scratch_folder and stage.scratch_folder.name:  # The state may have its own path in it.
            known = stage.scratch_folder.name
        elif isinstance(command := stage.function, Command):
            known = sorted(command.outputs) or [command.run, dict(command.environment)]
        elif stage.scratch_folder:
            known = [stage.function, stage.scratch_folder.folder]
        else:
            known = {name: text for name, text in job.manifest.items() if name.startswith(_ARGUMENTS)}
        digest = digest_of(canonical(known))
        temporary = Path(os.environ.get("TMPDIR", ""))
        is_taken_by_our_stage = place_of(temporary) == (place := place_in(self._workspace.places, digest))
        return place_in(temporary, digest) if is_taken_by_our_stage else place

    def _claim(self, place: Path, may_mount: bool) -> Claim | None:
        if (claim := Claim(place)).occupies or (may_mount and self._can_mount):
            return claim
        if claim.release() and not claim.is_ours:
            raise BuildError(f"A killed build of another user has left {place}. Have it removed.")
        return None

    @cached_property
    def _can_mount(self) -> bool:
        return mounts.are_allowed(self._workspace.places)
