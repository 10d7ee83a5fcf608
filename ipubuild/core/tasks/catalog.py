"""The tasks that need no word in a rule. Like the pipeline, it names functions and imports none."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from ipubuild.core.declare.target import Action, Variables

# On the command line of a base's build, which must leave the device alone. No rule's variable has a dot.
NO_VERDICTS = "ipubuild.no-verdicts"
MEASURE = "ipubuild.measure"  # Beside that, it names a figure whose verdicts do run.
THROWAWAY = "IPUBUILD_THROWAWAY"  # It is set for a second build, whose copy of the project will not last.
WATCH_REPORT = "IPUBUILD_WATCH_REPORT"  # It names the file in which a build tells `watch:T` what it read.

SCHEDULER = {"scheduler": ("tcp://127.0.0.1:8786", "Run command stages on this Dask cluster")}
_BASE = {"base": ("HEAD", "The git revision, saved file or folder to compare with")}
_PYTHON = {"python": ("/usr/bin/python3.12", "Make the second build with this Python")}
_ENTRY = {"entry": ("mlp/plan", "A stage's name, the start of a key, or a file")}


def _task(
    function: str, doc: str, variables: Variables = (), in_turn: bool = True, **settings: Any
) -> Action:
    """`function` is in this package."""
    return Action(doc, f"ipubuild.core.tasks.{function}", variables=variables, in_turn=in_turn, **settings)


def _gate(function: str, doc: str, variables: Mapping[str, tuple[str, str]] = {}, **settings: Any) -> Action:
    return _task(function, doc, {**variables, **SCHEDULER}, builds=True, consults_team=True, **settings)


_check = partial(_gate, in_turn=False, from_empty=True)
_upkeep = partial(_task, inherits="none")
_FOR_ALL_OR_ONE = {
    "compare": _gate(
        "checks.compare:run",
        "Compare with base=REVISION, FILE or FOLDER (or compare:T)",
        _BASE,
        from_empty=True,
    ),
    "gate": _gate(
        "gate.task:run",
        "Run check, repro and validate, hold the figures, and write reports (or gate:T)",
        _PYTHON | {"base": ("origin/main", "Say what has changed since this git revision")},
        from_empty=True,
    ),
}

# Each is the task `<name>:T`.
FOR_EVERY_TARGET = {
    **_FOR_ALL_OR_ONE,
    "lock": _gate(
        "checks.lock:run_lock",
        "Write the digests and the figures to rules/T.lock",
        {"accept": ("cycles,cosine", "Lock these figures although they are worse")},
        from_empty=True,
        inherits="no variants",
    ),
    "check": _check("checks.lock:run_check", "Compare the delivered bytes with rules/T.lock"),
    "repro": _check("checks.repro:run", "Build again with no cache, and compare every stage", _PYTHON),
    "history": _task(
        "history.table:run",
        "List the commits that changed rules/T.lock, with their figures",
        {"since": ("v1.0", "List only the commits after this git revision")},
        only_asks=True,
        inherits="no variants",
    ),
    "bisect": _task(
        "history.bisect:run",
        "Find the commit since good=REVISION that changed the bytes, or made figure=NAME worse",
        {
            "good": ("v1.0", "The git revision to start from"),
            "figure": ("cycles", "Look for the commit that made this figure worse"),
        },
        consults_team=True,
        only_asks=True,
        inherits="no variants",
    ),
    "explain": _task(
        "explain:run",
        "Say what a build would run, and why; against=team explains misses",
        {"against": ("team", "Also say why the team cache lacks each result")},
        only_asks=True,
    ),
    "log": _task(
        "log:run",
        "Print what the stages printed, or stage=S",
        {"stage": ("plan", "Print only this stage's output")},
        only_asks=True,
    ),
    "debug": _task(
        "debug:run",
        "Open a shell or pdb in stage=S, or write its profile=FILE",
        {
            "stage": ("plan", "The stage to run by hand"),
            "profile": ("plan.prof", "Write a Python stage's profile to this file"),
        },
        builds=True,
    ),
    "watch": _task("watch:run", "Build, and again after each change", SCHEDULER, in_turn=False),
    "report": _task(
        "report.page:run",
        "Write build/T.report.html; base=B compares with a base",
        _BASE,
        builds=True,
        consults_team=True,
    ),
}

FOR_THE_PROJECT = {
    **_FOR_ALL_OR_ONE,
    "cache:stats": _upkeep("cache.local:stats", "Show each pool's size, hits and time saved"),
    "cache:gc": _upkeep(
        "cache.local:collect",
        "Trim each pool to its budget, or pool=P to size=S",
        {
            "pool": ("weights,scratch", "Trim only these pools"),
            "size": ("2GB", "Keep at most this much in all, or 0. An unlimited pool counts only if named"),
        },
    ),
    "cache:verify": _upkeep("cache.local:verify", "Read the whole store, and drop what is damaged"),
    "cache:evict": _upkeep(
        "cache.local:evict",
        "Drop entry=STAGE or entry=KEY from the store",
        {"entry": ("mlp/plan", "A stage's name, or the start of a key")},
    ),
    "cache:show": _task(
        "cache.entries:show", "Say who made entry=STAGE, KEY or FILE, and from what", _ENTRY, only_asks=True
    ),
    "cache:revoke": _task(
        "cache.entries:revoke", "Withdraw entry=STAGE, KEY or FILE for the whole team", _ENTRY
    ),
    "cache:push": _task(
        "cache.sharing:push", "Send the remote all that it lacks of this project's shared results"
    ),
    "cache:pull": _task(
        "cache.sharing:pull",
        "Fetch all that the remote has for every target, or target=T",
        {"target": ("mlp", "Fetch only this target's results")},
    ),
    "cache:prune": _upkeep(
        "cache.sharing:prune",
        "Trim the remote to size=50GB, age=30days or both",
        {"size": ("50GB", "Keep at most this much"), "age": ("30days", "Keep nothing older than this")},
    ),
    "cache:verify-remote": _upkeep(
        "cache.sharing:verify", "Read the whole remote, and remove what is damaged"
    ),
}

# A rule cannot have a variable of one of these names, as no one could tell which was meant.
VARIABLES = ("against", "base", "python", "scheduler", "stage", "target")
