"""Rules with `onnx`, in a real project."""

import json
import shutil

import numpy as np
import onnx
import pytest
from onnx_models import encoder, model, noise, right, text
from PIL import Image
from projects import Folder

import ipubuild
from ipubuild.core.errors import BuildError
from ipubuild.ipu.package.read import read
from ipubuild.ipu.package.summary import describe

RULE = 'onnx = "models/m.onnx"\nprecision = "fp16"\ntiles = 8\n[shapes]\nn = 2\n'
INPUTS = text(range(12), range(5))


def save(folder, made, external=True):
    shutil.rmtree(folder.root / "models", ignore_errors=True)
    (folder.root / "models").mkdir()
    settings = {"save_as_external_data": True, "location": "m[1].data"} if external else {}
    onnx.save(made, folder.root / "models/m.onnx", **settings)


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    folder = Folder(tmp_path_factory.mktemp("onnx"), {"rules/t.toml": RULE})
    save(folder, encoder(batch="n"))
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("IPUBUILD_CACHE_DIR", raising=False)
        patch.delenv("IPUBUILD_REMOTE", raising=False)
        assert "t/validate: passed" in (said := folder.doit("validate:t"))
    assert "against ONNX Runtime" in said
    return folder


@pytest.fixture
def project(built, tmp_path):
    return Folder(shutil.copytree(built.root, tmp_path / "project"))


def test_it_runs_under_the_file_s_own_names(built):
    with ipubuild.load(built.root / "build/t/t.ipupkg") as loaded:
        got = loaded.run(INPUTS)
    np.testing.assert_allclose(got["logits"], right(encoder(), INPUTS)["logits"], atol=0.03)
    assert "bool [2, 12] = cast(mask)" in describe(read(built.root / "build/t/t.ipupkg"))


def test_new_weights_for_one_layer_pack_only_that_layer(project):
    assert not project.build()
    save(project, encoder(batch="n", wup_1=noise(32, 48)))
    assert project.build() - {"external"} == {"import/model", "source", "weights/layers.1", "package"}
    save(project, encoder(batch="n", wup_1=noise(32, 48)), external=False)
    assert project.build() == {"external", "import/model", "source"}


def test_validation_judges_the_import(project):
    project.copy_source()
    patterns = "ipubuild/ipu/models/onnx/patterns.py"
    project.write({patterns: project.read(patterns).replace('"gelu", exact=True', '"relu"')})
    assert "t/validate: failed" in project.doit("validate:t", status=1).lower()


def test_the_verdict_says_when_onnx_runtime_cannot_load_the_file(project):
    made = encoder(batch="n")
    made.ir_version = 99
    save(project, made)
    said = " ".join(project.doit("validate:t").split())
    assert "passed" in said and "against ONNX's own evaluator, as ONNX Runtime cannot load the file" in said


def test_outputs_keeps_some_and_labels_are_integers(project):
    body = "logits = MatMul(x, w:32x8)  label = ArgMax<axis=1>(logits)  other = Tan(logits)"
    save(project, model("(float[n,32] x) => (float logits, float other, int64 label)", body))
    project.write({"rules/t.toml": f'outputs = ["label", "logits"]\n{RULE}'})
    assert "t/validate: passed" in project.doit("validate:t")
    with ipubuild.load(project.root / "build/t/t.ipupkg") as loaded:
        got = loaded.run({"x": noise(2, 32)})
    assert list(got) == ["label", "logits"]
    np.testing.assert_array_equal(got["label"], got["logits"].argmax(1)[:, None], strict=True)
    project.write({"rules/t.toml": f'outputs = ["labels"]\n{RULE}'})
    with pytest.raises(BuildError, match=r"none of its outputs. Did you mean 'label'"):
        project.build()


def test_validate_and_diagnose_name_an_overflow(project):
    body = "[culprit] p = MatMul(x, w)  s = Mul(p, #1e-6)  y = Tanh(s)"
    save(project, model("(float[n,32] x) => (float y)", body, w=np.full((32, 16), 6e4, "f4")))
    for task in "validate:t", "diagnose:t":
        assert "culprit overflows" in project.doit(task, status=1)


def test_fp8_after_calibrate_and_the_other_tasks(project):
    project.write({"rules/t.toml": RULE.replace("fp16", "fp8")})
    assert "t/validate: passed" in project.doit("calibrate:t", "validate:t")
    assert "gemm_fp8" in describe(read(project.root / "build/t/t.ipupkg"))
    assert len(json.loads(project.read("rules/t.scales.json"))["scales"]) == 5
    assert "repeat layers x3" in project.doit("dump:t", "stage=graph")
    assert "agree with FP32" in project.doit("diagnose:t")


def test_an_image_model_in_a_folder_with_odd_names(folder):
    made = model("(float[1,3,8,8] x) => (float y)", "c = Conv(x, w:4x3x3x3)  y = GlobalAveragePool(c)")
    made.graph.input[0].name = made.graph.node[0].input[0] = "serving/pixels:0"
    made.graph.output[0].name = made.graph.node[1].output[0] = "head/mean:0"
    save(folder, made)
    rule = 'model = "models"\nonnx = "m.onnx"\nprecision = "fp16"\ntiles = 4\n[image]\nsize = 8\n'
    folder.write({"rules/t.toml": rule})
    assert "over 6 inputs" in folder.doit("validate:t")
    wanted = right(made, {"serving/pixels:0": np.ones((1, 3, 8, 8))})["head/mean:0"]
    with ipubuild.load(folder.root / "build/t/t.ipupkg") as loaded:
        np.testing.assert_allclose(loaded.images([Image.new("RGB", (9, 9), "white")]), wanted, atol=0.01)


@pytest.mark.parametrize(
    "location", ["../outside.data", "sub/../../outside.data", "{root}/outside.data", "link"]
)
def test_external_data_cannot_lead_out_of_the_folder(project, location):
    (project.root / "models/m[1].data").rename(project.root / "outside.data")
    (project.root / "models/link").symlink_to("../outside.data")
    made = onnx.load(project.root / "models/m.onnx", load_external_data=False)
    for entry in (entry for tensor in made.graph.initializer for entry in tensor.external_data):
        entry.value = location.format(root=project.root) if entry.key == "location" else entry.value
    (project.root / "models/m.onnx").write_bytes(made.SerializeToString())
    with pytest.raises(BuildError, match="model's folder"):
        project.build()


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("m[1].data", b"short", "is truncated"),
        ("m.onnx", b"", "not an ONNX model"),
        ("m.onnx", b"<html>", "not an ONNX model"),
        ("m.onnx", b"version https://git-lfs.github.com/spec/v1", "git lfs pull"),
    ],
)
def test_damaged_files(project, name, content, words):
    (project.root / "models" / name).write_bytes(content)
    with pytest.raises(BuildError, match=words):
        project.build()


def test_truncated_data_whose_length_is_not_stated(project):
    made = model("(float[n,4] x) => (float y)", "y = MatMul(x, w:4x4)")
    onnx.external_data_helper.set_external_data(made.graph.initializer[0], "w.bin")
    made.graph.initializer[0].ClearField("raw_data")
    (project.root / "models/m.onnx").write_bytes(made.SerializeToString())
    (project.root / "models/w.bin").write_bytes(bytes(60))
    with pytest.raises(BuildError, match=r"w\.bin is truncated"):
        project.build()


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("batch = 2", r"\[shapes\]"),
        ('graph = "mlp"', "cannot be used with onnx"),
        ('revision = "a"', "hub id"),
    ],
)
def test_keys_that_do_not_go_with_onnx(folder, line, words):
    folder.write({"rules/t.toml": f"{line}\n{RULE}"})
    with pytest.raises(BuildError, match=words):
        folder.build()
