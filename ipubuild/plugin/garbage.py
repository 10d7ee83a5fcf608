"""Spares Python's collector the imports and the graph. Searching them would take a third of a large no-op."""

import atexit
import gc


def keep_until_exit() -> None:
    """For all that exists by now. Python's exit collects several times, so it is spared the rest too."""
    gc.set_threshold(1_000_000)
    gc.freeze()
    atexit.register(gc.freeze)


def collect_at_exit() -> None:
    """A file that the project's own code leaves open is flushed only if it is collected."""
    atexit.unregister(gc.freeze)
    atexit.register(gc.unfreeze)
