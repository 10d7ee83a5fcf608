"""Says which results the team does not get, and why."""

from collections import defaultdict
from collections.abc import Iterable

from ipubuild.core.declare.stage import Stage
from ipubuild.core.errors import listed
from ipubuild.core.events import Done
from ipubuild.core.store.blob import Tree, is_portable
from ipubuild.core.store.cache import Cache
from ipubuild.core.store.records import DOUBT, Record

MOST = 10


def reason(stage: Stage, outputs: Tree, cache: Cache) -> str:
    """Empty if it is shared."""
    if not stage.shared:
        return "`shared` is false"
    if not cache.shares(stage.pool):
        return f"the pool {stage.pool} is not among the remote's pools"
    return "" if is_portable(outputs) else "an output is an absolute link"


def notice(results: Iterable[Done], cache: Cache) -> str:
    """One line, or none. A search's trials are left out, as nobody expects to share them."""
    names = defaultdict(list)
    for done in results if cache.has_remote else ():
        why = reason(done.stage, done.outputs, cache) or _of_run(done.record)
        if done.stage.pool != "candidate" and why:
            names[why].append(done.stage.name)
    parts = [f"{listed(sorted(stages), MOST)}, as {why}" for why, stages in sorted(names.items())]
    return f"Not shared with the team: {'; '.join(parts)}." if parts else ""


def _of_run(record: Record) -> str:
    if DOUBT in record.manifest:
        return "what it read is not known for sure"
    if record.secret:
        return f"it holds the value of {record.secret}"
    return "" if record.may_be_shared else "it may rest on what an earlier run left"
