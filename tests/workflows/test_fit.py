"""`fit:T`, and the refusal of a model before its weights are read."""

import os

import numpy as np
import onnx
import pytest
from checkpoints import save_siglip
from onnx_models import encoder, imported, model

from ipubuild.ipu.models.onnx import importer
from ipubuild.ipu.models.onnx.file import File

MLP = 'graph = "mlp"\nprecision = "fp8"\ntiles = 4\n[config]\nwidth = 64\nhidden = 256\nlayers = 3\n'
SHORT = "it needs at least {:,} B, and its tiles have"
EXPORT = """
def task_export():
    return {"actions": ["sleep 2 && cp saved.onnx m.onnx"], "targets": ["m.onnx"]}
"""


def save_without_data(folder, made):
    """Whatever reads a tensor of more than a few numbers then fails."""
    onnx.save(made, folder.root / "m.onnx", save_as_external_data=True, location="m.data")
    (folder.root / "m.data").unlink()


@pytest.mark.parametrize(
    ("tokens", "status", "verdict"),
    [(8, 0, "t is likely to fit"), (2000, 0, "t may not fit"), (8000, 1, SHORT.format(98_304 + 4_096_000))],
)
def test_it_gives_totals_and_a_verdict_with_no_scales(folder, tokens, status, verdict):
    folder.write({"rules/t.toml": f"{MLP}tokens = {tokens}"})
    printed = folder.doit("fit:t", status=status)
    assert " 98,304 B  weights: 4% of 2,216,768 B" in printed
    assert f" {tokens * 512:,} B    block.up\n" in printed
    assert verdict in printed
    assert ("Try more tiles or smaller inputs in [config]." in printed) == (tokens > 8)
    assert folder.ran() == {"outline"}


def test_a_build_is_refused_before_it_asks_for_scales(folder):
    folder.write({"rules/t.toml": f"{MLP}tokens = 8000"})
    assert SHORT.format(4_194_304) in folder.doit("build:t", status=1)


def test_a_graph_that_was_built_for_more_tiles_is_refused_with_its_total_too(folder):
    rule = f"{MLP}tokens = 8000".replace("fp8", "fp16")
    folder.write({"rules/t.toml": rule.replace("tiles = 4", "tiles = 400")})
    folder.doit("t/graph")
    folder.write({"rules/t.toml": rule})
    assert f"t/plan: The model does not fit: {SHORT.format(4_292_608)}" in folder.doit("build:t", status=1)


def test_an_onnx_file_is_judged_without_its_external_data(folder):
    body = "y = MatMul(x, w:512x1024)  z = Add(y, b:1024)"
    save_without_data(folder, model("(float[n,512] x) => (float z)", body, unused=np.ones((999, 999), "f4")))
    rule = 'onnx = "m.onnx"\nprecision = "fp16"\ntiles = {}\nshapes.n = {}\n'
    folder.write({"rules/t.toml": rule.format(1, 2)})
    assert f"t/external: The model does not fit: {SHORT.format(1_050_624)}" in folder.doit(
        "build:t", status=1
    )
    folder.write({"rules/t.toml": rule.format(4, 2)})
    assert "t is likely to fit" in folder.doit("fit:t")
    folder.write({"rules/t.toml": rule.format(1472, 500_000)})
    assert "Try smaller [shapes] (now n = 500000)." in folder.doit("fit:t", status=1)


def test_it_follows_the_task_that_exports_the_file(folder):
    onnx.save(encoder(), folder.root / "saved.onnx")
    folder.write(
        {"dodo.py": folder.read("dodo.py") + EXPORT, "rules/t.toml": 'onnx = "m.onnx"\nprecision = "fp8"'}
    )
    assert "Cannot read m.onnx" in folder.doit("fit:t", status=1)
    assert "3,200 B  embedding tables, which stay on the host" in folder.doit("-n", "2", "export", "fit:t")


def test_external_data_are_read_if_a_shape_needs_them(folder):
    folder.write({"rules/t.toml": 'onnx = "m.onnx"\nprecision = "fp16"'})
    for rows in 3, 5:
        made = model("(float[8,16] x) => (float z)", f"y = Slice(x, #[0], #[{rows}])  z = MatMul(y, w:16x64)")
        (folder.root / "m.data").unlink(missing_ok=True)
        onnx.save(
            made, folder.root / "m.onnx", save_as_external_data=True, location="m.data", size_threshold=0
        )
        assert f" {rows * 128} B  activations" in folder.doit("fit:t")
    made = model("(float[8,16] x) => (float z)", "y = Slice(x, #[0], #[3])  z = MatMul(y, w:16x20000)")
    onnx.save(made, folder.root / "m.onnx", save_as_external_data=True, location="n.data", size_threshold=0)
    folder.write({"rules/t.toml": 'onnx = "m.onnx"\nprecision = "fp16"\ntiles = 1'})
    assert f"t/external: The model does not fit: {SHORT.format(640_000)}" in folder.doit("build:t", status=1)


def test_an_outline_tells_a_saved_mask_from_a_weight():
    body = """
        t = Transpose<perm=[0,1,3,2]>(x)  s = MatMul(x, t)  m = Add(s, mask)  p = Softmax(m)  y = MatMul(p, x)
    """
    mask = np.where(np.tri(8), 0, -3.4e38).astype("f4")
    made = model("(float[1,2,8,16] x) => (float y)", body, mask=mask)
    assert importer.outline(File("m.onnx", made, None), {}) == imported(made)


@pytest.mark.parametrize("kind", ["tower", "graph"])
def test_a_large_checkpoint_is_refused_before_it_is_hashed(folder, kind):
    saved = save_siglip(folder.root / "saved", intermediate_size=4000)
    os.truncate(saved / "model.safetensors", 2**40)  # It takes no room, and would take minutes to hash.
    rule = 'model = "saved"\n' if kind == "tower" else 'weights = "saved"\ngraph = "mlp"\n'
    config = "config = {tokens = 1, width = 36, hidden = 4000, layers = 3}" * (kind == "graph")
    folder.write({"rules/t.toml": f'{rule}precision = "fp16"\ntiles = 1\n{config}'})
    refusing = "describe" if kind == "tower" else "room"
    assert f"t/{refusing}: The model does not fit" in folder.doit("build:t", status=1)
    assert "That is its weights alone." in folder.doit("fit:t", status=1)
