import ml_dtypes
import numpy as np
import pytest
from checkpoints import SIZES

from ipubuild.graph import GraphBuilder
from ipubuild.ipu.compiler.graph.inputs import scaled
from ipubuild.ipu.models.architectures import siglip
from ipubuild.ipu.models.reference import agreement, calibration, judgement

RANDOM = np.random.default_rng(0)
X, WEIGHT = RANDOM.normal(size=(2, 256, 256)).astype(np.float32)


def errors_of(x, weight):
    builder = GraphBuilder()
    product = builder.gemm("product", builder.input("x", x.shape), builder.parameter("w", weight.shape))
    return calibration.measure(builder.finish(product), lambda tensor: weight, [{"x": x}])["product"]


@pytest.mark.parametrize("scale", [-7, -3, 2, 4])
def test_the_estimate_is_close_to_the_products_real_error(scale):
    exact = X @ (WEIGHT / 20).T
    rounded = calibration.rounded(X, scale) @ calibration.rounded(WEIGHT / 20, scale).T
    real = np.linalg.norm(rounded - exact) / np.linalg.norm(exact)
    assert errors_of(X, WEIGHT / 20)[calibration.SCALES.index(scale)] == pytest.approx(real, rel=0.1)


def test_the_scale_follows_the_values():
    chosen = calibration.choose(errors_of(X, WEIGHT))
    assert calibration.choose(errors_of(X / 32, WEIGHT / 32)) == chosen - 5
    assert 240 * 2.0**chosen >= 2 * np.abs(X).max()


def test_an_outlier_counts_only_if_it_reaches_the_product():
    x, weight = X.copy(), WEIGHT / 4
    x[:, 0] = 2000
    assert 240 * 2.0 ** calibration.choose(errors_of(x, weight)) >= 2000
    weight[:, 0] = 0
    assert 240 * 2.0 ** calibration.choose(errors_of(x, weight)) < 2000


def test_attention_has_sites_and_fp16_gemms_do_not():
    dense = {f"encoder.{role}" for role in ("qkv", "out", "up", "down")}
    attention = {f"{scope}.attention/{product}" for scope in ("encoder", "head") for product in ("qk", "pv")}
    assert set(scaled(siglip.graph(**SIZES))) == dense | attention


def judge(got, want, max_relative_error=1, max_error=None):
    found = agreement.compare(["first", "second"], {"y": np.array(got, float)}, {"y": np.array(want)})
    return judgement.judge(
        list(found), judgement.Limits(0.99, max_relative_error, max_relative_error, max_error)
    )


def test_the_worst_row_decides():
    passed, summary, details = judge([[100, 0], [3, 4]], [[100, 0], [4, 3]])
    assert not passed
    assert "lowest cosine 0.960000 on second" in summary
    assert (details["lowest_cosine"], details["largest_error"]) == (0.96, 1)


@pytest.mark.parametrize("row", [[np.nan, 1], [np.inf, 1], [0, 0]])
def test_a_meaningless_row_fails(row):
    assert not judge([[1, 1], row], [[1, 1], [1, 1]])[0]


def test_each_rows_relative_error_is_bounded_however_small_the_row():
    passed, summary, details = judge([[100, 0], [0.001, 0]], [[100, 0], [0.003, 0]], max_relative_error=0.6)
    assert not passed
    assert "largest relative error 0.6667 on second (at most 0.6 allowed)" in summary
    assert [row["relative_error"] for row in details["rows"]] == pytest.approx([0, 2 / 3])
    assert not judge([[1, 1], [1e-9, 0]], [[1, 1], [0, 0]], max_relative_error=1e9)[0]


def test_one_wrong_token_among_thousands_fails_and_a_tiny_one_need_not_be_exact():
    want = np.ones((1, 16384, 4))
    want[0, 0] = 1e-6
    got = want.copy()
    got[0, 0] = 0
    assert judge(got, want, max_relative_error=0.02)[0]
    got[0, -1] = 1.03
    passed, summary, _ = judge(got, want, max_relative_error=0.02)
    assert not passed
    assert summary.endswith("One token of first is out by 0.03 (at most 0.02 allowed).")


def test_an_error_limit_catches_what_a_cosine_cannot():
    assert judge([[2, 2], [0, 0]], [[1, 1], [0, 0]])[0]
    assert not judge([[2, 2], [0, 0]], [[1, 1], [0, 0]], max_error=0.5)[0]


def product_errors(x, y):
    builder = GraphBuilder()
    product = builder.matmul("product", builder.input("x", x.shape), builder.input("y", y.shape))
    return calibration.measure(builder.finish(product), None, [{"x": x, "y": y}])["product"]


@pytest.mark.parametrize("shared", [0, 1])
def test_an_operand_that_a_batch_shares_counts_as_if_each_had_a_copy(shared):
    operands = [X.reshape(4, 256, 64) * np.arange(1, 5)[:, None, None], WEIGHT.reshape(4, 64, 256) / 20]
    operands[shared] = operands[shared][0]
    once = product_errors(*operands)
    operands[shared] = np.stack([operands[shared]] * 4)
    assert once == pytest.approx(product_errors(*operands), rel=1e-6)


def test_rows_and_columns_of_zeros_change_no_error():
    x, y = X.reshape(2, 128, 256), np.zeros((2, 256, 64), np.float32)
    y[0, 10:30, 5:9], y[1, 20:40, 7:11] = WEIGHT[:20, :4], WEIGHT[:20, 4:8]
    assert product_errors(x, y) == pytest.approx(product_errors(x[..., 10:40], y[:, 10:40, 5:11]), rel=1e-6)
    assert not product_errors(x, 0 * y).any()


@pytest.mark.parametrize("scale", [-16, -3, 0, 15])
def test_rounding_is_that_of_ml_dtypes_at_every_tie_and_beside_it(scale):
    tops = np.arange(1 << 16, dtype=np.uint32) << 16
    values = np.stack([tops, tops + 1, tops - 1]).view(np.float32).T
    with np.errstate(all="ignore"):
        codes = np.clip(values * 2.0**-scale, -240, 240).astype(ml_dtypes.float8_e4m3fnuz)
        np.testing.assert_array_equal(calibration.rounded(values, scale), codes.astype("f4") * 2.0**scale)
