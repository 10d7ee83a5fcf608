import pytest
from PIL import Image

from ipubuild.ipu.models.inputs import patterns


@pytest.mark.parametrize("name", patterns._PHOTOS)
def test_scikit_image_ships_each_sample_photo(name):
    pytest.importorskip("skimage", reason="needs the photos extra")
    with Image.open(patterns._photo(name, "rule")) as photo:
        assert min(photo.convert("RGB").size) >= 224
