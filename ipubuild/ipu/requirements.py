"""Whether the compiler can run. The distribution `ipubuild-core` has its source, but not its libraries."""

from ipubuild.core import observed
from ipubuild.core.errors import BuildError, listed

# A package with no tokenizer does without `tokenizers`.
MODULES = (
    "numpy",
    "ziglang",
    "wasmtime",
    "PIL",
    "safetensors",
    "huggingface_hub",
    "threadpoolctl",
)


def is_installed() -> bool:
    return all(map(observed.module, MODULES))


def require(what: str) -> None:
    if missing := [name for name in MODULES if not observed.module(name)]:
        raise BuildError(
            f"{what} needs the compiler, whose libraries are not installed: {listed(missing, 3)}. "
            "Run `pip uninstall ipubuild-core`, and then `pip install` ipubuild's checkout, wheel or git URL."
        )
