"""The stages that gave a result with a warning, whenever and wherever they ran."""

from typing import NamedTuple

from ipubuild.core.run import logs
from ipubuild.core.store.cache import Cache
from ipubuild.core.tasks.report.survey import Survey

ROOM = 2_000_000  # Characters of output in all. One header can make a thousand stages warn.


class Warned(NamedTuple):
    number: int
    first: str  # Its first warning.
    output: str | None  # None if the page has no room for it.


def find(cache: Cache, survey: Survey) -> dict[str, Warned]:
    """Returns them by their short names. A failed verdict's output is with the verdicts."""
    results = [survey.results[node] for node in survey.graph if node in survey.results]
    results = [done for done in results if done.record.passed is not False]
    absent = set(cache.absent([done.record.log for done in results if done.record.log]))
    found: dict[str, Warned] = {}
    room = ROOM
    for done in results:
        own = done.record.summary if done.record.passed is None else ""
        output = "" if done.record.log in absent else logs.shown(cache.log(done.record) or b"")
        if first := own or logs.first("warning", output):
            output = f"{own}\n{output}"
            room -= len(output)
            found[survey.short(done.stage.name)] = Warned(len(found), first, output if room > 0 else None)
    return found
