"""Makes one vector for each text of a model's outputs, as `[text]` asks. This is the host's work."""

from collections.abc import Mapping

import numpy as np

from ipubuild.core.errors import BuildError
from ipubuild.ipu.models.inputs.preparation import Prepared, Tokenization
from ipubuild.ipu.package.steps import Array, Shape


def pooled(outputs: Mapping[str, Array], mask: Array | None, preparation: Prepared) -> dict[str, Array]:
    """`mask` is true for the tokens that are not padding."""
    found = dict(outputs)
    if mask is None or not isinstance(preparation, Tokenization):
        return found
    if preparation.pooling:
        name = by_token({name: each.shape for name, each in found.items()}, mask.shape)
        tokens = np.asarray(found[name], np.float32)
        found = {
            name: tokens[:, 0] if preparation.pooling == "first" else tokens.mean(1, where=mask[..., None])
        }
    if preparation.normalize:
        found = {name: _unit(each) if each.dtype.kind == "f" else each for name, each in found.items()}
    return found


def shapes(outputs: Mapping[str, Shape], taken: Shape, preparation: Prepared) -> dict[str, Shape]:
    """Those of what `pooled` gives, for ids of the shape `taken`."""
    if not (isinstance(preparation, Tokenization) and preparation.pooling):
        return dict(outputs)
    name = by_token(outputs, taken)
    return {name: outputs[name][::2]}


def by_token(outputs: Mapping[str, Shape], taken: Shape) -> str:
    """The output to pool: the first that has a vector for each token."""
    if name := next((name for name, shape in outputs.items() if shape[:-1] == taken), None):
        return name
    listed = " and ".join(f"{name} {list(shape)}" for name, shape in outputs.items())
    raise BuildError(
        f"text.pooling needs an output with a vector for each token, and the model gives {listed}"
    )


def _unit(rows: Array) -> Array:
    lengths = np.linalg.norm(rows.astype(float), axis=-1, keepdims=True)
    return np.asarray(rows / np.where(lengths > 0, lengths, 1), np.float32)
