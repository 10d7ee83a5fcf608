"""Which files of a checkpoint's folder matter."""

from pathlib import Path

from ipubuild.core import observed
from ipubuild.core.errors import BuildError
from ipubuild.core.tables import Table, read_json

CONFIG = "config.json"
PREPROCESSOR = "preprocessor_config.json"
PROCESSOR = "processor_config.json"
TENSORS = "model.safetensors"
INDEX = "model.safetensors.index.json"
TOKENIZER = "tokenizer.json"
SENTENCEPIECE = "spiece.model"
TOKENIZER_CONFIG = "tokenizer_config.json"
SPECIAL_TOKENS = "special_tokens_map.json"
GENERATION = "generation_config.json"
TEXT_SETTINGS = (CONFIG, GENERATION, TOKENIZER_CONFIG, SPECIAL_TOKENS)
ADAPTER = "adapter_model.safetensors"
SHARDS = "*.safetensors"
PATTERNS = {
    "vision": (CONFIG, PREPROCESSOR, PROCESSOR, INDEX),
    "text": (CONFIG, TOKENIZER, SENTENCEPIECE, TOKENIZER_CONFIG, SPECIAL_TOKENS, INDEX),
}
NO_PICKLE = "Pickled weights can run code and are not read; save them with transformers' save_pretrained."


def required(file: Path) -> Table:
    if not file.exists():
        raise BuildError(f"{file} is missing; copy it from the checkpoint that the weights came from")
    return read_json(file, str(file))


def optional(file: Path) -> Table:
    """The table is empty if there is no such file."""
    return required(file) if observed.lexists(file) else Table({}, file.name)


def refuse_lfs_pointer(file: Path, shown: str, content: str) -> None:
    with file.open("rb") as stream:
        if stream.read(64).startswith(b"version https://git-lfs"):
            raise BuildError(f"{shown} is a Git LFS pointer, not {content}; run `git lfs pull`")


def tensor_files(folder: Path) -> list[str]:
    if observed.lexists(folder / TENSORS):
        return [TENSORS]
    if not observed.lexists(folder / INDEX):
        return [name for name in observed.names(folder, SHARDS) if not name.startswith(".")]
    shards = read_json(folder / INDEX, str(folder / INDEX)).table("weight_map")
    names = sorted({shards.require(tensor, str) for tensor in shards.entries})
    for name in names:
        if Path(name).name != name or not name.endswith(".safetensors"):
            raise BuildError(f"{folder / INDEX} names {name!r}; shards must be .safetensors files beside it")
    return names


def tensor_bytes(folder: Path) -> int:
    """The size of the folder's safetensors files, or 0 if they cannot be listed."""
    try:
        return sum(observed.stat(folder / name).st_size for name in observed.names(folder, SHARDS))
    except OSError:
        return 0


def require_tensors(folder: Path) -> list[str]:
    """`tensor_files`, or the reason why there are none."""
    if not observed.is_dir(folder):
        raise BuildError(
            f"{folder} is not a folder; name the checkpoint's folder, or a hub id as 'owner/name'"
        )
    if names := tensor_files(folder):
        return names
    if pickles := sorted(file.name for file in folder.iterdir() if file.suffix in (".bin", ".pt", ".pth")):
        raise BuildError(f"{folder} has {pickles[0]} and no {TENSORS}. {NO_PICKLE}")
    raise BuildError(f"{folder} has no {TENSORS}; name the folder that holds the checkpoint's weights")
