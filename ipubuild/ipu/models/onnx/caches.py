"""The inputs and outputs of a decoder with a cache, as optimum names them."""

import onnx

from ipubuild.core.errors import BuildError
from ipubuild.ipu.models.onnx.file import File, declared_sizes
from ipubuild.ipu.package.decoding import LOGITS, POSITION, TOKEN
from ipubuild.ipu.package.steps import Shape

MASK, BRANCH = "attention_mask", "use_cache_branch"
AGAIN = "export it with `optimum-cli export onnx --task text-generation-with-past`"
PAST, _PRESENT = "past_key_values.", "present."


def present(past: str) -> str:
    return _PRESENT + past.removeprefix(PAST)


def caches(file: File, tokens: int) -> dict[str, Shape]:
    """The shape of each input that is a cache, when it holds so many tokens. It refuses any other file."""
    inputs = {each.name: each for each in file.inputs()}
    if not (pasts := [name for name in inputs if name.startswith(PAST)]):
        raise BuildError(f"[generate] needs a decoder with inputs such as {PAST}0.key; {AGAIN}")
    names = {*inputs, *(each.name for each in file.model.graph.output)}
    if missing := [name for name in (TOKEN, MASK, LOGITS, *map(present, pasts)) if name not in names]:
        raise BuildError(f"[generate] needs a decoder that has {missing[0]}; {AGAIN}")
    if unknown := sorted(inputs.keys() - {TOKEN, MASK, POSITION, BRANCH, *pasts}):
        raise BuildError(
            f"[generate] has nothing to give the input {unknown[0]}. It runs only a lone decoder"
        )
    if any(size not in (None, 1) for size in declared_sizes(inputs[TOKEN])):
        raise BuildError(f"[generate] gives one token at a time, and {TOKEN} has a fixed size; {AGAIN}")
    return {name: _shape(inputs[name], tokens) for name in pasts}


def _shape(past: onnx.ValueInfoProto, tokens: int) -> Shape:
    batch, *sizes = declared_sizes(past) or [None]
    if sizes.count(None) != 1:
        raise BuildError(
            f"besides the batch, the tokens must be the one free dimension of {past.name}; {AGAIN}"
        )
    return batch or 1, *(size or tokens for size in sizes)
