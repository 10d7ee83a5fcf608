"""Tiny checkpoints, saved as transformers saves them."""

import json

import numpy as np
from PIL import Image
from safetensors.numpy import save_file

from ipubuild.ipu.models.architectures import siglip, vit
from ipubuild.ipu.models.inputs import seeds

SIZES = {
    "hidden_size": 36,
    "intermediate_size": 50,
    "num_hidden_layers": 2,
    "num_attention_heads": 3,
    "image_size": 23,
    "patch_size": 7,
}
TEXT_SIZES = {
    "hidden_size": 24,
    "intermediate_size": 40,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "vocab_size": 12,
    "max_position_embeddings": 6,
    "projection_size": 36,
}
WORDS = ["<pad>", "</s>", "<unk>", "a", "cat", "dog", "café", "and", "or", "andor", "οδος", "A"]


def tensors_of(graph, seed=0):
    return {name: tensor.load() for name, tensor in seeds.weights(graph, seed).items()}


def siglip_tensors(**sizes):
    tower = tensors_of(siglip.graph(**SIZES | sizes))
    text = {"text_model.head.weight": np.ones((4, 4), np.float32), "logit_scale": np.ones(1, np.float32)}
    return {f"vision_model.{name}": tensor for name, tensor in tower.items()} | text


def save(folder, tensors, config, shards=1):
    folder.mkdir(parents=True, exist_ok=True)
    for old in folder.glob("model*"):
        old.unlink()
    (folder / "config.json").write_text(json.dumps(config))
    if shards == 1:
        save_file(tensors, folder / "model.safetensors")
        return folder
    homes = {name: f"model-{index % shards}.safetensors" for index, name in enumerate(tensors)}
    for file in set(homes.values()):
        save_file({name: tensors[name] for name in tensors if homes[name] == file}, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": homes}))
    return folder


def save_siglip(folder, tensors=None, shards=1, **sizes):
    config = {"model_type": "siglip", "architectures": ["SiglipModel"], "vision_config": SIZES | sizes}
    return save(folder, tensors or siglip_tensors(**sizes), config, shards)


def both_towers():
    text = {f"text_model.{name}": tensor for name, tensor in tensors_of(siglip.text(**TEXT_SIZES)).items()}
    return siglip_tensors() | text | {"logit_scale": np.float32([4.5]), "logit_bias": np.float32([-12])}


def save_both_towers(folder, tensors=None, **settings):
    """`settings` are for `tokenizer_config.json`. The tokenizer knows the `WORDS`."""
    config = {"model_type": "siglip", "vision_config": SIZES, "text_config": TEXT_SIZES}
    save(folder, tensors or both_towers(), config)
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False) | {"special": True}
    text, end = {"Sequence": {"id": "A", "type_id": 0}}, {"SpecialToken": {"id": "</s>", "type_id": 0}}
    tokenizer = {
        "version": "1.0",
        "added_tokens": [{"id": at, "content": word} | flags for at, word in enumerate(WORDS[:3])],
        "pre_tokenizer": {"type": "WhitespaceSplit"},
        "post_processor": {
            "type": "TemplateProcessing",
            "single": [text, end],
            "pair": [text, {"Sequence": {"id": "B", "type_id": 0}}, end],
            "special_tokens": {"</s>": {"id": "</s>", "ids": [1], "tokens": ["</s>"]}},
        },
        "model": {"type": "WordLevel", "unk_token": "<unk>", "vocab": {w: at for at, w in enumerate(WORDS)}},
    }
    usual = {"tokenizer_class": "SiglipTokenizer", "do_lower_case": True, "pad_token": "</s>"}
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    (folder / "tokenizer_config.json").write_text(json.dumps(usual | settings))
    return folder


def save_vit(folder, labels=5):
    tower = tensors_of(vit.graph(**SIZES, num_labels=labels))
    tensors = {name if name.startswith("classifier") else f"vit.{name}": tower[name] for name in tower}
    names = {str(label): f"class {label}" for label in range(labels)}
    config = {"model_type": "vit", "architectures": ["ViTForImageClassification"], "id2label": names}
    return save(folder, tensors, config | SIZES)


def save_headless_vit(folder, pooler=36):
    config = {"model_type": "vit", "architectures": ["ViTModel"]}
    return save(folder, tensors_of(vit.headless(pooler, **SIZES)), config | SIZES)


def save_picture(file, seed=0, shape=(31, 40, 3)):
    file.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(np.random.default_rng(seed).integers(0, 256, shape, np.uint8)).save(file)
    return file
