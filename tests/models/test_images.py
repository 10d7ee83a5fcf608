import json

import numpy as np
import pytest
from checkpoints import save_siglip
from PIL import Image

from ipubuild.core.errors import BuildError
from ipubuild.core.tables import Table
from ipubuild.ipu.models.architectures import description
from ipubuild.ipu.models.inputs import images, samples
from ipubuild.ipu.models.inputs.preparation import for_inputs, parse
from ipubuild.ipu.package.host import Input

RAW = parse(Table({"size": 4, "patch": 2, "rescale": 1, "mean": 0, "deviation": 1}, ""))
SHAPES = {"patches": (2, 4, 12)}
GREY = (np.arange(16).reshape(4, 4) * 16).astype(np.uint8)


@pytest.mark.parametrize(
    ("mode", "name"),
    [
        ("L", "a.png"),
        ("LA", "a.png"),
        ("P", "a.gif"),
        ("RGB", "A.BMP"),
        ("RGBA", "a.webp"),
        ("CMYK", "a.tiff"),
    ],
)
def test_every_mode_gives_the_same_pixels(tmp_path, mode, name):
    Image.fromarray(GREY).convert(mode).save(tmp_path / name, lossless=True)
    assert (images.pixel_values(tmp_path / name, RAW) == [GREY] * 3).all()


@pytest.mark.parametrize("name", ["a.png", "a.tiff", "a.pgm"])
def test_sixteen_bit_grey_keeps_its_brightness(tmp_path, name):
    Image.fromarray(GREY.astype(np.uint16) * 257).save(tmp_path / name)
    assert (images.pixel_values(tmp_path / name, RAW) == GREY).all()


def test_a_photo_is_turned_upright(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(GREY)).save(tmp_path / "a.png", exif=exif)
    assert (images.pixel_values(tmp_path / "a.png", RAW) == GREY).all()


def test_a_photo_is_turned_upright_though_another_tag_is_faulty(tmp_path):
    exif = Image.Exif()
    exif[0x0112], exif[0x011A] = 6, 72.0
    resolution = b"\x01\x1a\0\x05", b"\0\0\0\x48"  # Its tag and type, and its numerator.
    signed = exif.tobytes().replace(resolution[0], b"\x01\x1a\0\x0a").replace(resolution[1], b"\xff" * 4)
    Image.fromarray(np.rot90(GREY)).save(tmp_path / "a.png", exif=signed)
    assert (images.pixel_values(tmp_path / "a.png", RAW) == GREY).all()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("palette", [False, True])
def test_transparency_is_dropped_as_transformers_drops_it(tmp_path, palette):
    image = Image.new("RGBA", (4, 4), (10, 20, 30, 128))
    (image.quantize() if palette else image).save(tmp_path / "a.png")
    assert (images.pixel_values(tmp_path / "a.png", RAW).T == [10, 20, 30]).all()


@pytest.mark.parametrize("nested", [False, True])
def test_the_checkpoint_says_how_to_prepare(tmp_path, nested):
    processor = {
        "size": {"shortest_edge": 30},
        "do_center_crop": True,
        "crop_size": {"height": 23, "width": 23},
        "resample": 0,
        "image_mean": [0, 0.25, 0.5],
        "image_std": [1, 2, 4],
    }
    file = save_siglip(tmp_path) / ("processor_config.json" if nested else "preprocessor_config.json")
    file.write_text(json.dumps({"image_processor": processor} if nested else processor))
    small = np.random.default_rng(0).integers(0, 256, (15, 20, 3), np.uint8)
    Image.fromarray(small).save(tmp_path / "a.png")
    stored = json.loads(json.dumps(description.describe(tmp_path).preparation.as_json()))
    pixels = images.pixel_values(tmp_path / "a.png", for_inputs(stored, {"patches": (1, 9, 147)}, ""))
    centre = small.repeat(2, 0).repeat(2, 1)[3:26, 8:31]
    np.testing.assert_allclose(
        pixels.transpose(1, 2, 0), (centre / 255 - [0, 0.25, 0.5]) / [1, 2, 4], rtol=1e-6
    )


def batches_of(file, preparation=RAW, shapes=SHAPES):
    return list(samples.batches({"f": file}, [Input(*each) for each in shapes.items()], preparation))


def test_pixel_values_fill_batches_in_order(tmp_path):
    pixels = np.arange(3 * 48).reshape(3, 3, 4, 4)
    np.save(tmp_path / "a.npy", np.asfortranarray(pixels, ">f8"))
    first, second = batches_of(tmp_path / "a.npy")
    assert (first.labels, second.labels) == (("f[0]", "f[1]"), ("f[2]",))
    assert second.inputs["patches"].shape == SHAPES["patches"]
    assert second.inputs["patches"][0, 1].tolist() == pixels[2, :, :2, 2:].ravel().tolist()


def test_an_archive_feeds_several_inputs_for_several_runs(tmp_path):
    np.savez(tmp_path / "a.npz", x=np.arange(8.0).reshape(4, 2), y=np.array([[1.0], [2.0]]))
    _, second = batches_of(tmp_path / "a.npz", None, {"x": (2, 2), "y": (1, 1)})
    assert {name: array.tolist() for name, array in second.inputs.items()} == {
        "x": [[4, 5], [6, 7]],
        "y": [[2]],
    }


@pytest.mark.parametrize(
    ("array", "complaint"),
    [
        (np.zeros((1, 4, 4, 3)), r"\[1, 4, 4, 3\]; the model takes pixel values as \[N, 3, 4, 4\]"),
        (np.zeros((1, 3, 4, 4), np.uint8), "uint8; the model takes prepared float32"),
        (np.zeros((0, 3, 4, 4)), "holds 0 values"),
        (np.full((1, 3, 4, 4), np.nan), "holds a NaN"),
        (np.array([{}]), "not a whole .npy"),
    ],
)
def test_a_wrong_array_is_refused(tmp_path, array, complaint):
    np.save(tmp_path / "a.npy", array)
    with pytest.raises(BuildError, match=complaint):
        batches_of(tmp_path / "a.npy")


@pytest.mark.parametrize(
    ("content", "complaint"),
    [(b"hello", "not an image"), (b"P5 9 9 255 ab", "cannot be read"), (b"P5 12000 12000 255 ", "limit of")],
)
def test_a_wrong_image_is_refused(tmp_path, content, complaint):
    (tmp_path / "a.pgm").write_bytes(content)
    with pytest.raises(BuildError, match=complaint):
        batches_of(tmp_path / "a.pgm")
