"""Downloads all-MiniLM-L6-v2, a BERT of six layers, and its vocabulary into model/."""

import shutil
from pathlib import Path

from huggingface_hub import hf_hub_download

MODEL = Path(__file__).resolve().parent / "model"
COMMIT = "751bff37182d3f1213fa05d7196b954e230abad9"

MODEL.mkdir(exist_ok=True)
for name in "onnx/model.onnx", "vocab.txt":
    cached = hf_hub_download("Xenova/all-MiniLM-L6-v2", name, revision=COMMIT)
    shutil.copyfile(cached, MODEL / Path(name).name)
