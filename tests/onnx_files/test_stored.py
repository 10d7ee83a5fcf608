"""Weights are found in an ONNX file without parsing their values."""

import subprocess
import sys

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

from ipubuild.core.errors import BuildError
from ipubuild.ipu.compiler.graph.ir import Tensor
from ipubuild.ipu.models.checkpoints.weights import Digested
from ipubuild.ipu.models.onnx import file, location, reference, stored

VALUES = np.random.default_rng(0).normal(size=(48, 64))
ARRAYS = {type: VALUES.astype(type) for type in ("float16", "float32", "float64", "int32")}
ARRAYS["small"] = ARRAYS["float32"][:2]
LISTED = helper.make_tensor("listed", onnx.TensorProto.FLOAT, VALUES.shape, ARRAYS["float32"].ravel())


def saved(folder, **options):
    tensors = [LISTED, *(numpy_helper.from_array(array, name) for name, array in ARRAYS.items())]
    x, y = (helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, VALUES.shape) for name in "xy")
    graph = helper.make_graph([helper.make_node("Add", ["x", "float32"], ["y"])], "g", [x], [y], tensors)
    model = helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)])
    onnx.save(model, folder / "m.onnx", **options)
    return file.read(folder / "m.onnx", "m.onnx", folder.joinpath)


def reader(folder):
    arrays = ARRAYS | {"listed": ARRAYS["float32"]}
    identities = {name: Digested(stored.digest(array)) for name, array in arrays.items()}
    read = location.reader(identities, {"folder": folder, "onnx": "m.onnx"}, print)
    return lambda name: read(Tensor(name, arrays[name].shape))


@pytest.mark.parametrize("others", [[], ["data"]])
def test_each_tensor_is_read_as_it_was_saved(tmp_path, others):
    opened = saved(tmp_path, save_as_external_data=bool(others), location="data")
    assert opened.external() == others
    assert opened.model.ByteSize() < 2.5 * ARRAYS["float32"].nbytes, "only the integers and the list stay"
    assert stored.plain_initializers(tmp_path / "m.onnx").keys() == ARRAYS.keys() - {"int32"}
    for name, array in (ARRAYS | {"listed": ARRAYS["float32"]}).items():
        found = opened.array(opened.tensors()[name])
        assert found.dtype == array.dtype
        assert np.array_equal(found, array)
        assert np.array_equal(reader(tmp_path)(name), array)
    evaluate, whose = reference.evaluator(opened, {})
    assert whose == "ONNX Runtime"
    assert np.array_equal(evaluate({"x": 0 * VALUES})["y"], ARRAYS["float32"])


def test_a_file_that_changed_is_refused(tmp_path):
    saved(tmp_path)
    path, start = tmp_path / "m.onnx", ARRAYS["float64"].tobytes()[:8]
    path.write_bytes(data := path.read_bytes().replace(start, bytes(8)))
    with pytest.raises(BuildError, match=r"float64 in m\.onnx changed since it was read"):
        reader(tmp_path)("float64")
    path.write_bytes(data[: len(data) // 2])
    with pytest.raises(BuildError, match="changed since it was read"):
        reader(tmp_path)
    with pytest.raises(BuildError, match="is truncated"):
        file.read(path, "m.onnx", tmp_path.joinpath)


def test_packing_plain_weights_does_not_import_onnx():
    code = f"import sys, {location.__name__}; sys.exit('onnx' in sys.modules)"
    assert subprocess.call([sys.executable, "-c", code]) == 0
