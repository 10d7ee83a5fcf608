"""`ipubuild.load`. It is apart from its `Model` so that it can be imported with the core alone."""

import os
from pathlib import Path
from typing import TYPE_CHECKING

from ipubuild.ipu.requirements import require

if TYPE_CHECKING:
    from ipubuild.ipu.tasks.loaded import Model


def load(path: str | os.PathLike[str]) -> "Model":
    """Opens a package to run on the simulator. Use it in a `with`, which frees the simulator's memory."""
    require("ipubuild.load")
    from ipubuild.ipu.tasks.loaded import Model

    return Model(Path(path))
