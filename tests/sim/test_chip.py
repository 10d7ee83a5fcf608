"""The chip's description, against figures measured on hardware by the ipu-stack project."""

from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

from ipubuild.ipu.chip import chip, cycles
from ipubuild.ipu.chip.formats import to_f143


@pytest.mark.parametrize(
    ("modelled", "measured"),
    [
        (cycles.gemm(244, 64, 128, "fp8"), 18_576),
        (cycles.gemm(81, 80, 80, "fp16"), 12_402),
        (cycles.gemm(57, 80, 128, "fp8"), 8_124),
        (cycles.gemm(146, 48, 96, "fp8"), 7_122),
        (cycles.gemm(82, 160, 192, "fp8"), 29_508),
        (cycles.gemm(122, 128, 160, "fp8"), 26_232),
        (cycles.partial_sum(1472, 2), 2_700),
        (cycles.partial_sum(2208, 4), 4_974),
        (cycles.partial_sum(2624, 6), 7_218),
        (cycles.chain(1, 16, 0, 1, 0, 0), 792),
        (cycles.chain(1, 1408, 0, 0, 1, 1), 5_760),
        (cycles.chain(1, 2152, 0, 0, 1, 1), 8_550),
        (cycles.chain(3, 2152, 0, 0, 1, 1), 25_206),
        (cycles.chain(1, 1152, 1, 0, 0, 0), 1_368),
        (cycles.chain(1, 2152, 1, 0, 0, 0), 2_124),
        (cycles.layernorm(1, 144), 2_226),
        (cycles.layernorm(1, 1152), 7_140),
        (cycles.layernorm(3, 1152), 21_162),
        (cycles.softmax(1, 768), 5_190),
        (cycles.softmax(7, 768), 21_456),
        (cycles.softmax(8, 768), 22_536),
        (cycles.softmax(1, 64), 1_422),
        (cycles.softmax(7, 64), 2_640),
        (cycles.whole_softmax(1, 768), 12_258),
        (cycles.merge(8, 80), 3_378),
    ],
)
def test_a_formula_is_within_three_percent_of_its_check_point(modelled, measured):
    assert modelled == pytest.approx(measured, rel=0.03)


@pytest.mark.parametrize(
    ("modelled", "measured"),
    [
        (cycles.gelu(1, 2152), 11_388),
        (cycles.layernorm(1, 1152), 6_732),
        (cycles.cast(164, 384), 24_174),
        (cycles.cast(164, 384, in_place=1), 25_464),
        (cycles.cast(1, 8320), 2_706),
        (cycles.cast(1, 164 * 384), 16_458),
        (cycles.transpose(16, 40), 2_364),
    ],
)
def test_the_manual_lists_each_other_check_point_with_its_gap(modelled, measured):
    manual = (Path(__file__).parents[2] / "docs/simulator.md").read_text()
    assert f"| {measured:,} | {modelled:,} | {modelled / measured - 1:+.0%} |" in manual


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
