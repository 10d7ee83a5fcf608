"""Real models as optimum exports them to ONNX, each with a rule that builds it.

An export takes up to a minute and 540 MB, so it is made once, and kept in the folder that the variable
BENCH_EXPORTS names, or else in build/exports. Making one needs `optimum-cli` on PATH.
"""

import os
import shutil
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
UNAVAILABLE = "not exported: it needs `optimum-cli` on PATH, and the hub"
_RULE = 'model = "model"\nonnx = "model.onnx"\nprecision = "fp16"\n'


@dataclass(frozen=True)
class Export:
    name: str
    title: str
    model: str
    task: str
    settings: str
    """The rest of its rule."""
    file: str = "model.onnx"
    """The one to keep, if optimum writes several."""

    def folder(self) -> Path | None:
        """The folder with its model.onnx, or None if there is none and none can be made."""
        folder = Path(os.environ.get("BENCH_EXPORTS", ROOT / "build/exports")).resolve() / self.name
        if not folder.exists() and (optimum := shutil.which("optimum-cli")):
            self._export(optimum, folder)
        return folder if folder.exists() else None

    def project(self, root: Path) -> Path | None:
        """Makes `root` a project whose target `t` builds it, or returns None if it is unavailable."""
        if not (folder := self.folder()):
            return None
        shutil.copytree(folder, root / "model")
        shutil.copy(ROOT / "examples/chat/dodo.py", root)
        (root / "rules").mkdir()
        (root / "rules/t.toml").write_text(_RULE + self.settings)
        return root

    def _export(self, optimum: str, folder: Path) -> None:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent) as temporary:
            made = Path(temporary) / self.name
            command = [optimum, "export", "onnx", "--model", self.model, "--task", self.task, str(made)]
            unreported = os.environ | {"HF_HUB_DISABLE_TELEMETRY": "1"}
            if subprocess.run(command, env=unreported, capture_output=True).returncode == 0:
                for other in set(made.glob("*.onnx")) - {made / self.file}:
                    other.unlink()
                (made / self.file).rename(made / "model.onnx")
                made.rename(folder)


RESNET = Export(
    "resnet50",
    "ResNet-50, batch 1",
    "microsoft/resnet-50",
    "image-classification",
    "shapes = { batch_size = 1, num_channels = 3, height = 224, width = 224 }\n"
    "image = { size = 224, mean = [0.485, 0.456, 0.406], deviation = [0.229, 0.224, 0.225] }\n",
)
BERT = Export(
    "bert",
    "BERT-base, 16 x 128",
    "google-bert/bert-base-uncased",
    "feature-extraction",
    'shapes = { batch_size = 16, sequence_length = 128 }\ntext.tokenizer = "tokenizer.json"\n',
)
WHISPER = Export(
    "whisper",
    "Whisper-tiny's encoder, 30 s",
    "openai/whisper-tiny",
    "automatic-speech-recognition",
    "shapes = { batch_size = 1 }\n",
    "encoder_model.onnx",
)
SMOL = Export(
    "smol",
    "SmolLM2-135M, a context of 1,024",
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "text-generation-with-past",
    'generate = { context = 1024, end_tokens = [] }\ntext.tokenizer = "tokenizer.json"\n',
)
EXPORTS = RESNET, BERT, WHISPER, SMOL
