"""The sizes of a transformer, under the names that Hugging Face's `config.json` gives them."""

from typing import Any, TypeVar

from attrs import asdict, frozen

from ipubuild.core.tables import Table

MAX_SIZE = 2**20
MAX_LAYERS = 1024
_EXACT_GELUS = ("gelu", "gelu_python")
_TANH_GELUS = ("gelu_pytorch_tanh", "gelu_python_tanh", "gelu_new", "gelu_fast", "gelu_accurate")


@frozen
class EncoderConfig:
    hidden_act: str
    layer_norm_eps: float
    hidden_size: int = 768
    intermediate_size: int = 3072
    num_hidden_layers: int = 12
    num_attention_heads: int = 12

    @property
    def exact_gelu(self) -> bool:
        return self.hidden_act in _EXACT_GELUS


@frozen
class TextConfig(EncoderConfig):
    vocab_size: int = 32000
    max_position_embeddings: int = 64
    projection_size: int = 768


@frozen
class VisionConfig(EncoderConfig):
    num_channels: int = 3
    image_size: int = 224
    patch_size: int = 16
    qkv_bias: bool = True
    vision_use_head: bool = True
    num_labels: int = 2

    @property
    def patches(self) -> int:
        return (self.image_size // self.patch_size) ** 2


SIGLIP = VisionConfig("gelu_pytorch_tanh", 1e-6)
SIGLIP_TEXT = TextConfig("gelu_pytorch_tanh", 1e-6)
VIT = VisionConfig("gelu", 1e-12)

Config = TypeVar("Config", bound=EncoderConfig)


def from_keywords(keywords: dict[str, Any], defaults: Config) -> Config:
    """Like `parse`, but an unknown key is an error."""
    return parse(Table(keywords, "config").only(*asdict(defaults)), defaults)


def parse(table: Table, defaults: Config) -> Config:
    fields: dict[str, Any] = {}
    for key, default in asdict(defaults).items():
        if type(default) is not int:
            fields[key] = table.get(key, type(default), default)
        elif len(set(sides := table.several(key, int, [default]))) == 1:
            limit = MAX_LAYERS if key == "num_hidden_layers" else MAX_SIZE
            fields[key] = Table({}, table.file, table.path).within(key, sides[0], 1, limit)
        else:
            raise table.fault(key, "must be one number; only square images and patches are supported")
    config = type(defaults)(**fields)
    if config.hidden_act not in (*_EXACT_GELUS, *_TANH_GELUS):
        complaint = f"is {config.hidden_act!r}, an activation that is not supported"
        raise table.fault("hidden_act", f"{complaint}; use a model with 'gelu' or 'gelu_pytorch_tanh'")
    if config.hidden_size % config.num_attention_heads:
        raise table.fault("hidden_size", f"must be a multiple of the {config.num_attention_heads} heads")
    if isinstance(config, VisionConfig) and config.patch_size > config.image_size:
        raise table.fault("patch_size", "must not exceed image_size")
    if not 0 < config.layer_norm_eps < 1:
        raise table.fault("layer_norm_eps", "must be between 0 and 1")
    return config
