"""The tasks that need no word in a rule. Like the pipeline, it names functions and imports none."""

from ipubuild.engine.declare.stage import Action


def _gate(function: str, doc: str, *variables: str, in_turn: bool = True) -> Action:
    return Action(
        doc, f"ipubuild.workflows.gates.{function}", variables=variables, in_turn=in_turn, builds=True
    )


_FOR_ALL_OR_ONE = {
    "compare": _gate(
        "checks.compare:run", "Compare with base=REVISION, FILE or FOLDER (or compare:T)", "base"
    ),
    "gate": _gate("gate:run", "Run check, repro and validate, and write reports (or gate:T)", "python"),
}

# Each is the task `<name>:T`.
FOR_EVERY_TARGET = {
    **_FOR_ALL_OR_ONE,
    "lock": _gate("checks.lock:run_lock", "Write the digests to rules/T.lock"),
    "check": _gate("checks.lock:run_check", "Compare the delivered bytes with rules/T.lock", in_turn=False),
    "repro": _gate(
        "checks.repro:run", "Build again with no cache, and compare every stage", "python", in_turn=False
    ),
    "explain": Action("Say what a build would run, and why", "ipubuild.workflows.explain:run", in_turn=True),
    "report": Action(
        "Write build/T.report.html", "ipubuild.workflows.report.page:run", in_turn=True, builds=True
    ),
}


def _cache(function: str, doc: str, *variables: str) -> Action:
    return Action(doc, f"ipubuild.workflows.cache:{function}", variables=variables, in_turn=True)


def _sharing(function: str, doc: str, *variables: str) -> Action:
    return Action(doc, f"ipubuild.workflows.sharing:{function}", variables=variables, in_turn=True)


FOR_THE_PROJECT = {
    **_FOR_ALL_OR_ONE,
    "cache:stats": _cache("stats", "Show each pool's size, hits and time saved"),
    "cache:gc": _cache("collect", "Trim each pool to its budget"),
    "cache:verify": _cache("verify", "Read the whole store, and drop what is damaged"),
    "cache:evict": _cache("evict", "Drop entry=STAGE or entry=KEY from the store", "entry"),
    "cache:push": _sharing("push", "Send the remote all that it lacks of the shared pools"),
    "cache:pull": _sharing("pull", "Fetch all that the remote has for every target, or target=T", "target"),
    "cache:prune": _sharing("prune", "Trim the remote to size=50GB, age=30days or both", "size", "age"),
    "cache:verify-remote": _sharing("verify", "Read the whole remote, and remove what is damaged"),
}
