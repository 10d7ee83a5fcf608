"""The paths of the modules that an exporter says its nodes came from."""

import re
from collections.abc import Iterable, Sequence

import onnx

from ipubuild.ipu.package.modules import Module, common, parts


def of_node(node: onnx.NodeProto) -> Module:
    """Reads torch's metadata, or else a name such as `/encoder/layer.0/MatMul`. Both end with the node."""
    stored = {each.key: each.value for each in node.metadata_props}
    scopes = re.findall(r"'([^']*)'", stored.get("pkg.torch.onnx.name_scopes", ""))
    scopes = scopes or [each.partition(":")[0] for each in stored.get("namespace", "").split("/")]
    if len(scopes) > 1:
        return parts(scopes[-2])  # Each scope has the whole dotted path.
    first = node.name.partition(";")[0]  # TensorFlow lists the names of all the nodes that it has fused.
    return tuple(filter(None, first.split("/")[:-1]))


def merged(modules: Iterable[Module]) -> Module:
    """Makes one path stand for several, as a shell's braces do: `layer.{0..11}/{query,key,value}`."""
    return tuple(_braced(list(dict.fromkeys(level))) for level in zip(*modules, strict=False))


def _braced(names: Sequence[str]) -> str:
    if len(names) == 1:
        return names[0]
    words = [tuple(re.findall(r"(?s)[0-9]+|[a-zA-Z]+|.", name)) for name in names]
    before = "".join(common(words))
    after = "".join(common(each[len(common(words)) :][::-1] for each in words)[::-1])
    middles = [name.removeprefix(before).removesuffix(after) for name in names]
    first = int(middles[0]) if re.fullmatch(r"[0-9]{1,9}", middles[0]) else 0
    is_range = middles == [str(first + index) for index in range(len(names))]
    listed = f"{first}..{middles[-1]}" if is_range else ",".join(middles)
    return f"{before}{{{listed}}}{after}"
