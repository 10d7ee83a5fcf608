"""Installs ipubuild beside the newest transformers and onnxruntime, with which users export their models.

Then it builds and runs text towers with real tokenizers, under the lowest and the newest `tokenizers`. The
packages, the token ids and the embeddings must be the same.
"""

import json
import random
import shutil
import sys
import tempfile
import tomllib
from pathlib import Path

from floors import floors
from huggingface_hub import hf_hub_download
from installs import ROOT, repository, require, run

from ipubuild.init import init
from ipubuild.ipu.models.architectures import siglip

sys.path.insert(0, str(ROOT / "tests"))
from checkpoints import TEXT_SIZES, save, tensors_of

NEIGHBOURS = "transformers", "onnxruntime"
SIGLIP = "google/siglip-so400m-patch14-384"
TOKENIZERS = {
    "siglip": (SIGLIP, "tokenizer.json"),
    "sentencepiece": (SIGLIP, "spiece.model"),
    "siglip2": ("google/siglip2-base-patch16-224", "tokenizer.json"),
    "wordpiece": ("google-bert/bert-base-uncased", "tokenizer.json"),
    "byte-level": ("openai-community/gpt2", "tokenizer.json"),
}
PAD_TOKENS = {"wordpiece": "[PAD]", "byte-level": "<|endoftext|>"}
PIECES = [
    *["a", "cat", "The", "it's", "and/or", "!?", "...", "1234567", "zzz", "x" * 120, "dog " * 70],
    *["café", "e\u0301", "ΟΔΟΣ", "İ", "ß", "ﬁ", "\uff11\uff12", "猫が", "한국어", "नमस्ते", "مرحبا", "👩‍👩‍👧"],
    *["", " ", "  ", "\t", "\r\n", "\0", "\a", "\xa0", "\u200b", "\ufeff", "\ufffd", "▁", "Ġ"],
    *["</s>", "<unk>", "<pad>", "<eos>", "[SEP]", "<|endoftext|>"],
]
RESULTS = """
import hashlib, json, pathlib, sys
import ipubuild
from ipubuild.ipu.models.inputs import texts
from ipubuild.ipu.package.read import read

package, sentences = pathlib.Path(sys.argv[1]), json.loads(pathlib.Path("texts.json").read_text())
with ipubuild.load(package) as model:
    assert "tokenizers" not in sys.modules, "tokenizers was imported before there was a text"
    found = {"the embeddings": model.texts(sentences[:3]).tolist()}
found["the package"] = hashlib.sha256(package.read_bytes()).hexdigest()
tokenizer = texts.Tokenizer(read(package).preparation["tokenizer"], 64)
found |= {f"the ids of {text!a}": tokenizer.encode(text)[0].tolist() for text in sentences}
print(json.dumps(found))
"""


def sentences():
    chance = random.Random(0)
    mixed = [
        chance.choice(["", " "]).join(chance.choices(PIECES, k=chance.randint(2, 9))) for _ in range(2000)
    ]
    return [*mixed, *PIECES]


def write_project(root):
    """Each target is a tiny tower with a real tokenizer."""
    list(init(root, commands=True))
    (root / "texts.json").write_text(json.dumps(sentences()))
    for name, (model, file) in TOKENIZERS.items():
        sizes = TEXT_SIZES | {"max_position_embeddings": 32, "num_hidden_layers": 1, "hidden_size": 8}
        sizes["vocab_size"] = 256_000 if name == "siglip2" else 51_000
        tensors = {f"text_model.{key}": each for key, each in tensors_of(siglip.text(**sizes)).items()}
        folder = save(root / name, tensors, sizes | {"model_type": "siglip_text_model"})
        for each in file, "tokenizer_config.json":
            shutil.copyfile(hf_hub_download(model, each), folder / each)
        if name in PAD_TOKENS:
            (folder / "special_tokens_map.json").write_text(json.dumps({"pad_token": PAD_TOKENS[name]}))
        rule = f'model = "{name}"\npart = "text"\nprecision = "fp16"\ntiles = 32\n'
        (root / f"rules/{name}.toml").write_text(rule)


def results(programs, root):
    """The version of `tokenizers` is in the keys, so the stages that use it run again."""
    run(programs / "doit", *(f"build:{name}" for name in TOKENIZERS), cwd=root)
    return {
        f"{name}: {what}": value
        for name in TOKENIZERS
        for what, value in json.loads(
            run(programs / "python", "-c", RESULTS, f"build/{name}/{name}.ipupkg", cwd=root)
        ).items()
    }


def main(folder):
    programs, project = folder / "venv/bin", folder / "project"

    def install(*arguments):
        run(programs / "pip", "install", "--no-compile", *arguments, cwd=folder)

    def pins(*names):
        frozen = run(programs / "pip", "freeze", cwd=folder).splitlines()
        return [line for line in frozen if line.partition("==")[0] in names]

    run(sys.executable, "-m", "venv", "venv", cwd=folder)
    install(*NEIGHBOURS)
    newest = pins(*NEIGHBOURS)  # Without these, pip would go back to older ones to settle a conflict.
    install(f"{repository(folder / 'checkout')}[onnx]", *newest)
    run(programs / "python", "-c", "import onnxruntime, transformers, ipubuild; ipubuild.load", cwd=folder)
    print("ipubuild installs beside", *newest, *pins("tokenizers"), flush=True)

    write_project(project)
    lowest = floors(tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"])
    found = {}
    for requirement in f"tokenizers=={lowest['tokenizers']}", "tokenizers":
        install("--no-deps", "--upgrade", requirement)
        found[pins("tokenizers")[0]] = results(programs, project)
    old, new = found.values()
    unequal = [what for what in old if old[what] != new[what]]
    require(not unequal, f"{' and '.join(found)} differ in {len(unequal)} results, such as {unequal[:3]}")
    print(f"{' and '.join(found)} agree in {len(old):,} packages, embeddings and lists of ids")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary))
