"""Turns images into a vision graph's input, as transformers' image processors do."""

import warnings
from contextlib import nullcontext
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, UnidentifiedImageError

from ipubuild.core.errors import BuildError
from ipubuild.ipu.models.inputs.preparation import Preparation

MAX_PIXELS = 2**27
_MODES = {1: "L", 3: "RGB"}
_TURNS = {  # By EXIF's orientation.
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def in_folder(folder: Path) -> tuple[list[Path], list[Path]]:
    """The files that are named as images, and all other entries. Both are by name, and omit hidden ones."""
    suffixes = {suffix for suffix, kind in Image.registered_extensions().items() if kind in Image.OPEN}
    entries = sorted(path for path in folder.iterdir() if not path.name.startswith("."))
    others = {path for path in entries if path.suffix.lower() not in suffixes or path.is_dir()}
    return [path for path in entries if path not in others], sorted(others)


def pixel_values(source: Path | Image.Image, preparation: Preparation, name: str = "") -> NDArray[np.float32]:
    """The image as `[channels, size, size]`. Errors call it `name`, or else by its path."""
    file = name or source
    if preparation.channels not in _MODES:
        raise BuildError(f"{file}: the model takes {preparation.channels} channels; give it a .npy file")
    try:
        image = _resized(_open(source).convert(_MODES[preparation.channels]), preparation)
    except UnidentifiedImageError:
        raise BuildError(f"{file} is not an image in a known format, nor named .npy or .npz") from None
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise BuildError(f"{file} cannot be read as an image: {error}") from None
    left, top = ((side - preparation.size) // 2 for side in image.size)
    cropped = image.crop((left, top, left + preparation.size, top + preparation.size))
    scaled = np.atleast_3d(np.asarray(cropped)) * preparation.rescale
    pixels = (scaled - preparation.mean) / preparation.deviation
    return np.asarray(pixels.transpose(2, 0, 1), np.float32)


def patches(pixels: NDArray[np.float32], patch: int) -> NDArray[np.float32]:
    """`[N, channels, H, W]` as `[N, tokens, values]`. Like a convolution, it drops what fills no patch."""
    count, channels, height, width = pixels.shape
    rows, columns = height // patch, width // patch
    covered = pixels[:, :, : rows * patch, : columns * patch]
    grid = covered.reshape(count, channels, rows, patch, columns, patch)
    return grid.transpose(0, 2, 4, 1, 3, 5).reshape(count, rows * columns, -1)


def _open(source: Path | Image.Image) -> Image.Image:
    """The upright image, with 8 bits to a channel."""
    with (
        warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning),
        Image.open(source) if isinstance(source, Path) else nullcontext(source) as opened,
    ):
        _check_size(*opened.size)
        image = _upright(opened)
    if image.mode == "F":
        raise ValueError("floating-point pixels have no known range; save it with 8 or 16 bits")
    if image.mode.startswith("I"):  # Pillow would clip 16-bit grey to white.
        return Image.fromarray(np.rint(np.clip(np.asarray(image), 0, 65535) / 257).astype(np.uint8))
    return image.convert("RGBA") if image.has_transparency_data else image  # Or Pillow warns of a palette's.


def _upright(opened: Image.Image) -> Image.Image:
    """Pillow's own way also writes the other tags back, and fails on a faulty one."""
    image = opened.copy()  # Loading a TIFF turns it, and drops its tag.
    turn = _TURNS.get(opened.getexif().get(ExifTags.Base.Orientation, 1))
    return image if turn is None else image.transpose(turn)


def _resized(image: Image.Image, preparation: Preparation) -> Image.Image:
    if not (side := preparation.resize):
        return image
    width, height = (
        side * edge // min(image.size) if preparation.keep_aspect else side for edge in image.size
    )
    _check_size(width, height)
    return image.resize((width, height), preparation.resample)


def _check_size(width: int, height: int) -> None:
    if not width * height:
        raise ValueError("it has no pixels")
    if width * height > MAX_PIXELS:
        raise ValueError(f"{width} x {height} is more than the limit of {MAX_PIXELS:,} pixels; shrink it")
