"""Ranks a folder of photos for a query: python search.py FOLDER QUERY"""

import sys
from pathlib import Path

import numpy as np

import ipubuild

if len(sys.argv) != 3:
    sys.exit(__doc__)
folder, query, build = Path(sys.argv[1]), sys.argv[2], Path(__file__).parent / "build"
photos = sorted(file for file in folder.glob("[!.]*") if file.suffix.lower() in (".jpg", ".jpeg", ".png"))
if not photos:
    sys.exit(f"{folder} is not a folder with JPEG or PNG files.")
with (
    ipubuild.load(build / "vision/vision.ipupkg") as vision,
    ipubuild.load(build / "text/text.ipupkg") as text,
):
    images, (wanted,) = vision.images(photos), text.texts([query])
cosines = images @ wanted / np.linalg.norm(images, axis=1) / np.linalg.norm(wanted)
logits = cosines * np.exp(text.logit_scale) + text.logit_bias
for logit, photo in sorted(zip(logits, photos, strict=True), reverse=True):
    print(f"{logit:6.2f} {1 / (1 + np.exp(-logit)):6.1%}  {photo.name}")
