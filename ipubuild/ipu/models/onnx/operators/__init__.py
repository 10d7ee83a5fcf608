"""One short function for each ONNX operator. It takes the node's inputs, and its attributes by keyword."""

from collections.abc import Callable, Sequence

from ipubuild.ipu.models.onnx.operators import elementwise, layers, movement, sliding
from ipubuild.ipu.models.onnx.terms import Term

TABLE: dict[str, Callable[..., Term | Sequence[Term]]] = {
    **elementwise.TABLE,
    **layers.TABLE,
    **movement.TABLE,
    **sliding.TABLE,
}
