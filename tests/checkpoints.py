"""Tiny checkpoints, saved as transformers saves them."""

import json

import numpy as np
from PIL import Image
from safetensors.numpy import save_file

from ipubuild.models.architectures import siglip, vit
from ipubuild.models.inputs import seeds

SIZES = {
    "hidden_size": 36,
    "intermediate_size": 50,
    "num_hidden_layers": 2,
    "num_attention_heads": 3,
    "image_size": 23,
    "patch_size": 7,
}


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


def save_vit(folder, labels=5):
    tower = tensors_of(vit.graph(**SIZES, num_labels=labels))
    tensors = {name if name.startswith("classifier") else f"vit.{name}": tower[name] for name in tower}
    names = {str(label): f"class {label}" for label in range(labels)}
    config = {"model_type": "vit", "architectures": ["ViTForImageClassification"], "id2label": names}
    return save(folder, tensors, config | SIZES)


def save_picture(file, seed=0, shape=(31, 40, 3)):
    file.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(np.random.default_rng(seed).integers(0, 256, shape, np.uint8)).save(file)
    return file
