"""Says which results the team does not get, and why."""

from collections import defaultdict
from collections.abc import Iterable

from ipubuild.core.declare.stage import Command, Stage
from ipubuild.core.errors import listed
from ipubuild.core.events import Done
from ipubuild.core.store.blob import Tree, is_portable
from ipubuild.core.store.cache import Cache

MOST = 10
UNTRACED = "what it read is not known for sure"


def reason(stage: Stage, outputs: Tree, cache: Cache) -> str:
    """Empty if it is shared."""
    if not stage.shared:
        return (
            "`tools` is not stated, not even as [], and `trace` is off"
            if isinstance(stage.function, Command)
            else "`shared` is False"
        )
    if not cache.shares(stage.pool):
        return f"the pool {stage.pool} is not among the remote's pools"
    return "" if is_portable(outputs) else "an output is an absolute link"


def notice(results: Iterable[Done], cache: Cache) -> str:
    """One line, or none. A search's trials are left out, as nobody expects to share them."""
    names = defaultdict(list)
    for done in results if cache.has_remote else ():
        why = reason(done.stage, done.outputs, cache) or ("" if done.record.may_be_shared else UNTRACED)
        if done.stage.pool != "candidate" and why:
            names[why].append(done.stage.name)
    parts = [f"{listed(sorted(stages), MOST)}, as {why}" for why, stages in sorted(names.items())]
    return f"Not shared with the team: {'; '.join(parts)}." if parts else ""
