"""Calibration keeps a mean only where it lowers the error on samples that it was not taken from."""

import numpy as np
import pytest

from ipubuild.graph import GraphBuilder, Tensor
from ipubuild.ipu.models import means
from ipubuild.ipu.models.reference import centres

ROWS, WIDTH = 32, 128
RANDOM = np.random.default_rng(0)
WEIGHT = RANDOM.normal(size=(WIDTH, WIDTH))
NOISE, OFFSETS = RANDOM.normal(size=(4, ROWS, WIDTH)), RANDOM.normal(size=(4, 1, WIDTH))


def dense(b, x):
    return b.add("biased", b.gemm("product", x, b.parameter("w", WEIGHT.shape)), b.parameter("b", (WIDTH,)))


def tried(batches, real=1, has_bias=True):
    """The product's operand is the input. It comes from an add with a bias, or from a multiply."""
    b = GraphBuilder()
    x = b.input("x", np.shape(batches[0]))
    operand = b.add("operand", x, b.parameter("zero", (WIDTH,))) if has_bias else b.multiply("operand", x, 1)
    size = x.shape[0] if len(x.shape) == 3 else 1
    given = [({"x": batch}, real) for batch in batches]
    return centres.measure(b.finish(dense(b, operand)), read, given, size)["operand"]


def read(tensor):
    return {"w": WEIGHT, "offset.0": 3 * OFFSETS[0, 0]}.get(tensor.name, np.zeros(tensor.shape))


def test_a_mean_that_the_samples_share_is_kept():
    trial = tried(NOISE + 3 * OFFSETS[0])
    assert trial.is_worthwhile
    assert trial.change == pytest.approx(10**-0.5 - 1, abs=0.05)
    wanted = 3 * OFFSETS[0, 0]
    clear = abs(wanted) > 1  # Of the noise.
    assert means.decode(trial.means[0])[clear] == pytest.approx(wanted[clear], rel=0.15, abs=0.4)


@pytest.mark.parametrize("samples", [NOISE, (NOISE + 3 * OFFSETS)[:2], (NOISE + 3 * OFFSETS)[:1]])
def test_a_mean_that_suits_only_its_own_sample_is_not(samples):
    assert not tried(samples).is_worthwhile


def test_a_channel_on_which_the_samples_disagree_is_not_centred():
    samples = NOISE + 3
    samples[:, :, :4] += np.reshape([-2, 0, 4, 6], (4, 1, 1))
    (vector,) = tried(samples).means
    assert np.flatnonzero(means.decode(vector) == 0).tolist() == [0, 1, 2, 3]


def test_a_lucky_rounding_is_no_gain():
    draws = np.random.default_rng(1).normal(size=(40, 4, 4, WIDTH))
    assert not any(tried(samples).is_worthwhile for samples in draws)


def test_a_batch_is_several_samples_and_the_copies_that_fill_it_are_none():
    assert tried([NOISE + 3 * OFFSETS[0]], real=4).is_worthwhile
    assert not tried([(NOISE + 3 * OFFSETS)[[0, 1, 0, 0]]], real=2).is_worthwhile


def test_a_subtraction_on_the_device_must_earn_more():
    samples = NOISE + 0.28 * OFFSETS[0]
    assert tried(samples).is_worthwhile
    assert not tried(samples, has_bias=False).is_worthwhile


def test_a_loud_row_does_not_spoil_the_others():
    samples = NOISE.copy()
    samples[:, 0] += 300 * OFFSETS[0, 0]
    assert not tried(samples).is_worthwhile


def test_rows_that_differ_from_the_rest_get_only_a_share_of_its_mean():
    samples = NOISE + 3 * OFFSETS[0]
    samples[:, :8] = 2 * NOISE[:, :8]
    (vector,) = tried(samples).means
    assert 0.2 < np.linalg.norm(means.decode(vector)) / np.linalg.norm(samples.mean(axis=(0, 1))) < 0.6


def test_each_iteration_is_judged_alone():
    b = GraphBuilder()
    x = b.input("x", (ROWS, WIDTH))

    def layer(_):
        return [
            dense(b, b.add("operand", x, b.parameter("offset", (WIDTH,), Tensor("offset.{i}", (WIDTH,)))))
        ]

    graph = b.finish(*b.repeat("layers", 2, [x], layer))
    trial = centres.measure(graph, read, [({"x": each}, 1) for each in (NOISE + OFFSETS)[:2]])["operand"]
    assert [means.decode(each).any() for each in trial.means] == [True, False]


def test_a_byte_holds_a_mean_of_any_size_to_an_eighth():
    values = np.array([0, 1.124, 1.126, -1.9, 3e-4, -777])
    assert means.decode(means.encode(values)) == pytest.approx(values, rel=1 / 8)
    assert np.isfinite(means.decode(means.encode(np.array([1e9, -np.inf, np.nan])))).all()
