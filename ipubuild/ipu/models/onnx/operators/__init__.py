"""One short function for each ONNX operator. It takes the node's inputs, and its attributes by keyword."""

from ipubuild.ipu.models.onnx.operators import (
    einsum,
    elementwise,
    layers,
    movement,
    recurrent,
    reductions,
    resizing,
    sliding,
)

_FILES = einsum, elementwise, layers, movement, recurrent, reductions, resizing, sliding
TABLE = {name: function for file in _FILES for name, function in file.TABLE.items()}
