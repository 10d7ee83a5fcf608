"""A search tells a candidate that does not fit from one that fails, by the error's type."""

import pytest

from ipubuild import BuildError, Stage
from ipubuild.ipu.tasks.search.trials import Trial

FAULTS = """
from ipubuild import BuildError
from ipubuild.ipu.compiler.capacity import NoRoom, Shortage

def full() -> int:
    raise NoRoom(Shortage("values", "gemm", 0, 2, 1, ""))

def worded_alike() -> int:
    raise BuildError(str(Shortage("values", "gemm", 0, 2, 1, "")))

def same(cycles: int) -> int:
    return cycles
"""


def test_only_a_lack_of_room_is_passed_over(folder, monkeypatch):
    def stages(trial):
        return {"cycles": Stage("cycles", "faults:same", {"cycles": Stage("place", f"faults:{trial.name}")})}

    folder.write({"faults.py": FAULTS})
    monkeypatch.setattr(Trial, "stages", stages)
    with folder.open() as context:
        assert Trial("full", {}, {}).cycles(context.engine) is None
        with pytest.raises(BuildError, match="place: gemm does not fit: tile 0"):
            Trial("worded_alike", {}, {}).cycles(context.engine)
