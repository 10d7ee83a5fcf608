"""The three networks for which Poplar has published figures, as graph functions for model rules."""

from ipubuild.graph import GraphBuilder, Tensor
from ipubuild.ipu.models.architectures import vit

BASE = {"hidden_size": 768, "intermediate_size": 3072, "num_attention_heads": 12, "num_hidden_layers": 12}


def _parameter(builder, name, *shape, iterated=False):
    return builder.parameter(name, shape, Tensor(name + ".{i}" * iterated, shape))


def resnet50(batch=1):
    """Version 1.5, with each batchnorm folded into its convolution, as exporters leave it."""
    b = GraphBuilder()

    def conv(name, x, outputs, size, stride=1, iterated=False):
        weight = _parameter(b, f"{name}.weight", outputs, x.shape[1], size, size, iterated=iterated)
        bias = _parameter(b, f"{name}.bias", outputs, iterated=iterated)
        return b.conv(name, x, weight, bias, stride=stride, padding=size // 2)

    def block(name, x, width, stride=1, iterated=False):
        y = b.relu(f"{name}.relu1", conv(f"{name}.conv1", x, width, 1, 1, iterated))
        y = b.relu(f"{name}.relu2", conv(f"{name}.conv2", y, width, 3, stride, iterated))
        y = conv(f"{name}.conv3", y, 4 * width, 1, 1, iterated)
        shortcut = x if iterated else conv(f"{name}.shortcut", x, 4 * width, 1, stride)
        return b.relu(f"{name}.relu3", b.add(f"{name}.add", y, shortcut))

    def stage(name, x, width, blocks, stride):
        first = block(f"{name}.first", x, width, stride)
        return b.repeat(name, blocks - 1, [first], lambda x: [block(f"{name}.next", x, width, 1, True)])[0]

    x = b.relu("stem.relu", conv("stem.conv", b.input("image", (batch, 3, 224, 224)), 64, 7, 2))
    x = b.max_pool("stem.pool", x, 3, stride=2, padding=1)
    for index, blocks in enumerate([3, 4, 6, 3]):
        x = stage(f"stage{index}", x, 64 << index, blocks, 2 if index else 1)
    x = b.gemm("head.fc", b.mean("head.pool", x, (2, 3)), _parameter(b, "head.fc.weight", 1000, 2048))
    return b.finish(b.add("logits", x, _parameter(b, "head.fc.bias", 1000)))


def bert_base(batch=16, tokens=128):
    """From token ids and an attention mask to the last hidden state. The host looks up the embeddings."""
    b, width, hidden = GraphBuilder(), BASE["hidden_size"], BASE["intermediate_size"]

    def dense(name, x, columns):
        product = b.gemm(name, x, _parameter(b, f"{name}.weight", columns, x.shape[-1], iterated=True))
        return b.add(f"{name}.add", product, _parameter(b, f"{name}.bias", columns, iterated=True))

    def norm(name, x, iterated=True):
        gain, bias = (_parameter(b, f"{name}.{each}", width, iterated=iterated) for each in ("gain", "bias"))
        return b.layernorm(name, x, gain, bias, epsilon=1e-12)

    def looked_up(name, rows):
        ids = b.input(f"{name}_ids", (batch, tokens), integer=True)
        return b.embedding(f"embeddings.{name}", _parameter(b, f"{name}s", rows, width), ids)

    def layer(x):
        qkv = dense("layer.qkv", x, 3 * width)
        q, k, v = (b.slice(f"layer.{n}", qkv, -1, at * width, (at + 1) * width) for at, n in enumerate("qkv"))
        mixed = b.attention("layer.attention", q, k, v, heads=BASE["num_attention_heads"], mask=mask)
        x = norm("layer.norm1", b.add("layer.residual1", dense("layer.out", mixed, width), x))
        fed = dense("layer.down", b.gelu("layer.gelu", dense("layer.up", x, hidden), exact=True), width)
        return [norm("layer.norm2", b.add("layer.residual2", fed, x))]

    mask = b.input("mask", (batch, 1, tokens, tokens))
    x = b.add("embeddings.typed", looked_up("word", 30522), looked_up("type", 2))
    x = b.add("embeddings.placed", x, _parameter(b, "positions", tokens, width))
    x = norm("embeddings.norm", x, iterated=False)
    return b.finish(*b.repeat("layer", BASE["num_hidden_layers"], [x], layer))


def vit_base(batch=8):
    return vit.graph(batch, image_size=224, patch_size=16, num_labels=1000, **BASE)
