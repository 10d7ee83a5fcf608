"""The chip's description, against figures measured on hardware by the ipu-stack project."""

import ml_dtypes
import numpy as np
import pytest

from ipubuild.target import chip, cycles
from ipubuild.target.formats import to_f143


@pytest.mark.parametrize(
    ("modelled", "measured", "tolerance"),
    [
        (cycles.gemm(244, 64, 128, "fp8"), 18_576, 0.02),
        (cycles.gemm(81, 80, 80, "fp16"), 12_402, 0.02),
        (cycles.gemm(122, 128, 160, "fp8"), 26_232, 0.02),
        (cycles.partial_sum(1472, 2), 2_700, 0),
        (cycles.partial_sum(2624, 6), 7_218, 0.001),
        (cycles.cast(164, 384), 24_174, 0.08),
        (cycles.gelu(1, 16), 792, 0),
        (cycles.bias_gelu(3, 2152), 25_206, 0),
        (cycles.add(1, 2152, False), 2_124, 0),
        (cycles.layernorm(3, 1152), 21_162, 0.002),
        (cycles.softmax(8, 768), 22_536, 0.15),
        (cycles.merge(8, 80), 3_378, 0.02),
    ],
)
def test_cycle_formulas(modelled, measured, tolerance):
    assert modelled == pytest.approx(measured, rel=tolerance)


def test_the_tile_map():
    places = chip.physical(np.arange(chip.TILES))
    assert places[[0, 1, 2, 46, 1471]].tolist() == [0, 2, 64, 1409, 63]
    assert np.array_equal(places[np.arange(chip.TILES) ^ 1], places ^ 2)


@pytest.mark.parametrize("scale", [-16, -4, 0, 15])
def test_f143_rounds_to_nearest_even_and_saturates(scale):
    halves = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
    values = halves[np.isfinite(halves)].astype(np.float32)
    values = np.concatenate([values, np.nextafter(values, np.float32(0))])
    expected = values.clip(-240, 240).astype(ml_dtypes.float8_e4m3fnuz).view(np.uint8)
    assert np.array_equal(to_f143(values * np.float32(2.0**scale), scale), expected)
    assert 0x80 not in expected
