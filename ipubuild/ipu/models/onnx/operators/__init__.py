"""One short function for each ONNX operator. It takes the node's inputs, and its attributes by keyword."""

from ipubuild.ipu.models.onnx.operators import elementwise, layers, movement, sliding

TABLE = elementwise.TABLE | layers.TABLE | movement.TABLE | sliding.TABLE
