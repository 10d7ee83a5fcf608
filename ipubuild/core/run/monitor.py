"""What the build does while it waits for a stage: it passes new output on, and keeps to the timeout."""

import math
import os
import re
import time
from collections.abc import Callable
from multiprocessing.connection import Connection

from ipubuild.core.declare.stage import Stage
from ipubuild.core.run import logs
from ipubuild.core.run.protocol import Killed, Room

LOOK_EVERY = 0.1  # Seconds.
_LONGEST_POLL = 3600


class Monitor:
    def __init__(
        self,
        stage: Stage,
        room: Room,
        show: Callable[[list[str]], None] | None,
        check: Callable[[], None] | None = None,
    ) -> None:
        """`check` is called now and then, and raises to stop the stage."""
        self._stage, self._room, self._show, self._check = stage, room, show, check
        self._deadline: float | None = None
        self._shown = 0  # Bytes of the log.

    def wait(self, connection: Connection) -> None:
        """Returns when there is a message. The time that is allowed runs from the first call."""
        self._deadline = self._deadline or time.monotonic() + self._stage.seconds_allowed()
        while True:
            left = self._deadline - time.monotonic()
            if left <= 0:
                raise Killed(f"It timed out after {self._stage.timeout}.")
            self.pass_on()
            if self._check:
                self._check()
            looks = self._show or self._check
            if (left == math.inf and not looks) or connection.poll(
                min(left, LOOK_EVERY if looks else _LONGEST_POLL)
            ):
                return

    def pass_on(self, is_last: bool = False) -> None:
        """Only whole lines, since a part of one could hold part of a secret."""
        if not self._show:
            return
        with self._room.log.open("rb") as log:
            skipped = max(0, os.fstat(log.fileno()).st_size - self._shown - logs.KEPT)
            log.seek(self._shown + skipped)
            data = log.read(logs.KEPT)
        data = data if is_last else data[: max(data.rfind(b"\n"), data.rfind(b"\r", 0, -1)) + 1]
        if not data:
            return
        self._shown += skipped + len(data)
        lines = re.split(
            r"\r\n?|\n", self._room.mask(os.fsdecode(data)).removesuffix("\n").removesuffix("\r")
        )
        self._show([f"[about {skipped:,} bytes are not shown]", *lines[1:]] if skipped else lines)
