"""The frozen releases, and the targets that each one's project has."""

from pathlib import Path
from typing import NamedTuple

import pytest


class Contents(NamedTuple):
    samples: dict[str, list[str]]  # The inputs of each frozen package.
    fp8: tuple[str, ...]
    deterministic: tuple[str, ...]
    recipe: str  # The target whose recipe has the keys that the release added.
    variants: tuple[tuple[str, str], ...] = ()  # A target and a variable's setting, with a lock of their own.

    @property
    def models(self):
        """The targets `siglip` and `hub` are the same model as `tower`."""
        return (*self.samples, "siglip", "hub")


_FIRST = Contents(
    samples={
        "mixer": ["samples/mixer.npz"],
        "mlp": ["samples/mlp.npy"],
        "vit": ["samples/picture.png", "samples/pixels.npy"],
        "tower": ["samples/picture.png"],
    },
    fp8=("mixer",),
    deterministic=("words", "tree", "shout", "files", "bundle"),
    recipe="mixer",
)
_SECOND = Contents(
    samples={
        **_FIRST.samples,
        "text": ["samples/sentences.txt"],
        "pooled": ["samples/photos"],
        "tuned": ["samples/picture.png"],
        "encoder": ["samples/encoder.npz"],
        "convolved": ["samples/picture.png"],
        "variety": ["samples/variety.npz"],
    },
    fp8=(*_FIRST.fp8, "pooled", "tuned", "convolved"),
    deterministic=(*_FIRST.deterministic, "pieces", "traced", "looking", "noisy"),
    recipe="tuned",
    variants=(("pieces", "level=0"), ("pieces", "level=Very high"), ("words", "mark=x")),
)

CONTENTS = {"6e09550": _FIRST, "e314566": _SECOND}  # By folder, the oldest first.
RELEASES = sorted(
    (path.parent for path in Path(__file__).parent.glob("*/project")),
    key=lambda release: list(CONTENTS).index(release.name),
)


def since(name):
    """Runs a test on this release and the later ones."""
    later = RELEASES[list(CONTENTS).index(name) :]
    return pytest.mark.parametrize("release", later, indirect=True, ids=lambda release: release.name)


def for_each(field):
    """Runs a test on each release, with each `name` in this field of its contents."""
    cases = [
        pytest.param(release, name, id=f"{release.name}-{name}")
        for release in RELEASES
        for name in getattr(CONTENTS[release.name], field)
    ]
    return pytest.mark.parametrize(("release", "name"), cases, indirect=["release"])
