"""Says in words how two manifests differ."""

from collections import defaultdict

from ipubuild.core.errors import listed
from ipubuild.core.store.redaction import redacted

MOST = 4  # Names for each kind of change.
# What people change comes before what follows from it.
ORDER = ("salt", "Python", "command", "function", "option", "file", "tool", "outside", "library", "code")


def differences(old: dict[str, str], new: dict[str, str], most: int = MOST) -> str:
    """Such as `option changed: tiles (64 -> 128); code changed: a/b.py`."""
    changes: defaultdict[tuple[str, str], list[str]] = defaultdict(list)
    for ingredient in sorted({name for name, _ in redacted(old).items() ^ redacted(new).items()}):
        before, after = old.get(ingredient), new.get(ingredient)
        kind, _, name = ingredient.partition(" ")
        verb = "added" if before is None else "removed" if after is None else "changed"
        values = [value for value in (before, after) if value is not None]
        if not any(value.startswith("#") or _holds_secret(name, value) for value in values):
            name = f"{name} ({' -> '.join(values)})" if name else " -> ".join(values)
        changes[kind, verb].append(name)
    kinds = sorted(changes, key=lambda change: ORDER.index(change[0]) if change[0] in ORDER else len(ORDER))
    sentences = (f"{kind} {verb}: {listed(changes[kind, verb], most)}" for kind, verb in kinds)
    return "; ".join(sentence.removesuffix(": ") for sentence in sentences)


def _holds_secret(name: str, value: str) -> bool:
    """Reasons go into reports that others read. A value is JSON, and a command is a list of words."""
    from ipubuild.core.secret_names import secrets_among

    return bool(secrets_among({name: value.replace('","', " ").replace('\\"', '"')}))
