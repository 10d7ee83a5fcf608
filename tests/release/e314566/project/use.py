"""Runs the packages in a folder from Python, and prints what they give as JSON."""

import json
import sys
from pathlib import Path

import numpy as np
from PIL import Image

import ipubuild

packages, found = Path(sys.argv[1]), {}

with ipubuild.load(packages / "text.ipupkg") as model:
    found["texts"] = model.texts(["A cat and a dog", "café", "a yak"])
    found["logits"] = [model.logit_scale, model.logit_bias]

with ipubuild.load(path=str(packages / "vit.ipupkg")) as model:
    found["images"] = model.images(["samples/picture.png", Image.new("RGB", (12, 9), "teal")])
    found["no logits"] = [model.logit_scale, model.logit_bias]

with ipubuild.load(packages / "convolved.ipupkg") as model:
    found["several outputs"] = model.images([Path("samples/picture.png")])

with ipubuild.load(packages / "encoder.ipupkg") as model, np.load("samples/encoder.npz") as arrays:
    inputs = {"ids": arrays["ids"].tolist(), "mask": arrays["mask"].astype(bool), "gain": 0.5}
    found["run"] = model.run(inputs)
    try:
        model.run({"ids": arrays["ids"]})
    except ipubuild.BuildError:
        found["refused"] = True

print(json.dumps(found, default=np.ndarray.tolist))
