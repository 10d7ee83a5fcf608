"""A command's key has a version in place of the code that runs it, so that results outlast an upgrade."""

import re
from pathlib import Path

import pytest

import ipubuild
from ipubuild.core.key.manifest import COMMAND_VERSION
from ipubuild.core.store.blob import digest_of

CODE_OF_VERSION = {
    "1": "80fff87bda3096f5",
    "2": "8dd24693c8f5b6aa",
    "3": "8a2559724e0aef5b",
    "4": "78757836443f97c9",
}

CORE = Path(ipubuild.__file__).parent / "core"
FOR_FUNCTIONS_ALONE = {"forkserver", "functions", "memos", "values", "worker"}
OUTSIDE_THE_RUN = {"locks", "logs"}
PROSE = re.compile(r'(?s:""".*?""")|(^|  )# .*', re.MULTILINE)


def code():
    """A new module in run/ counts, unless it is listed above."""
    skipped = FOR_FUNCTIONS_ALONE | OUTSIDE_THE_RUN
    running = [path for path in sorted(CORE.glob("run/**/*.py")) if path.stem not in skipped]
    running += [*sorted(CORE.glob("processes/*.py")), *sorted(CORE.glob("trace/*.py"))]
    running += [CORE / "key/content.py", CORE / "places.py", CORE / "masking.py", CORE / "secret_names.py"]
    return "\n".join(path.read_text("utf-8") for path in running)


def fingerprint(text):
    """Unlike a syntax tree, lines of text are the same in every Python."""
    lines = (line.rstrip() for line in PROSE.sub("", text).splitlines())
    return digest_of("\n".join(filter(None, lines)).encode())[:16]


def test_the_version_moves_with_the_code():
    assert CODE_OF_VERSION.get(COMMAND_VERSION) == fingerprint(code()), (
        "The code that runs commands has changed. Raise COMMAND_VERSION, and add it to CODE_OF_VERSION. Keep "
        "the version only if no command can see the change, and its outputs are stored as before."
    )


@pytest.mark.parametrize(
    "old, new, counts",
    [
        (":/usr/bin:", ":/opt/bin:", True),
        ("0o777", "0o755", True),
        (".symlink_to(self._root", ".hardlink_to(self._root", True),
        ("Runs an outside program", "Starts an outside program", False),
        ("# What a shell exits with", "# A shell's status", False),
    ],
)
def test_code_counts_and_prose_does_not(old, new, counts):
    assert old in code()
    assert (fingerprint(code().replace(old, new)) != fingerprint(code())) == counts
