"""How ipubuild's code inside a stage tells the tracer what no system call shows.

A message is a call on a path that cannot exist. So it works in a forked child, and does nothing untraced.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager

PREFIX = "/proc/ipubuild/"
PAUSE, RESUME = "pause", "resume"
IMPORTED = "imported"  # A function's module has been imported.
NO_MODULE = "no module "  # It comes before the name of a module that a search did not find.
USES_PLACE = "place"  # It has asked where its folders are.
NESTED = "nested"  # A build runs inside the stage, and makes places of its own.


def tell(message: str) -> None:
    """A message that is none of the above names a fact for the key."""
    os.access(PREFIX + message, os.F_OK)


@contextmanager
def untraced() -> Iterator[None]:
    """Hides this thread's calls, for work whose outcome the key has in another form."""
    tell(PAUSE)
    try:
        yield
    finally:
        tell(RESUME)
