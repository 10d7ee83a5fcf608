"""`T.means.json`: for each centred value, its mean in every iteration, in base64."""

import json
from base64 import b64decode, b64encode
from collections.abc import Mapping, Sequence
from pathlib import Path

from blake3 import blake3

from ipubuild.core.errors import BuildError
from ipubuild.core.tables import read_json
from ipubuild.ipu.models.checkpoints.layout import refuse_lfs_pointer

VERSION = 1
ADVICE = "Run the target's calibrate task."


def as_text(means: Mapping[str, Sequence[bytes]]) -> dict[str, list[str]]:
    return {name: [b64encode(vector).decode() for vector in means[name]] for name in sorted(means)}


def digest_of(texts: object) -> str:
    """The scales hold this, as they suit no other means. It does not depend on the file's line ends."""
    return blake3(json.dumps(texts, sort_keys=True).encode()).hexdigest()


def read(file: Path, shown: str, digest: str) -> dict[str, list[bytes]]:
    refuse_lfs_pointer(file, shown, "the means")
    try:
        table = read_json(file, shown, strict=True)
    except BuildError as error:
        raise BuildError(f"{error}. Restore it, or run the target's calibrate task.") from None
    table.check_version(table.require("version", int), VERSION)
    means = table.only("version", "means").table("means")
    if digest_of(means.entries) != digest:
        raise BuildError(
            f"{shown} does not have the means that the scales were measured with: it is damaged, or from "
            "another calibration. Restore both files from one commit, or run the target's calibrate task."
        )
    return {name: [b64decode(text) for text in means.several(name, str, ())] for name in means.entries}
