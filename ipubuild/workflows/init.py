"""`ipubuild init`: writes a working project."""

from collections.abc import Iterator
from pathlib import Path

from ipubuild.files import read_file
from ipubuild.store.policy import DEFAULT_TEXT

_RULES = Path(__file__).with_name("starter")  # A link to the repository's rules/, which a wheel copies.
_PATTERNS = ("*.toml", "*.scales.json", "*.recipe.json")  # As in pyproject.toml's package-data.
_DODO = """import ipubuild

DOIT_CONFIG = ipubuild.doit_config()


def task_ipubuild():
    return ipubuild.tasks()
"""
_IGNORED = "build/\ncache/store/\n.doit.db*\n__pycache__/\n"


def init(folder: Path) -> Iterator[str]:
    """Says what it does. It replaces no file, and adds no scales or recipe to an existing rule."""
    files = {"dodo.py": _DODO, ".gitignore": _IGNORED, "cache/policy.toml": DEFAULT_TEXT}
    for file in sorted(file for pattern in _PATTERNS for file in _RULES.glob(pattern)):
        if file.suffix == ".toml" or not (folder / "rules" / f"{file.name.partition('.')[0]}.toml").exists():
            files[f"rules/{file.name}"] = file.read_text("utf-8")
    for name, text in files.items():
        path = folder / name
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text, "utf-8")
            yield f"wrote {path}"
        elif name == "dodo.py" and b"ipubuild" not in read_file(path):
            yield f"kept {path}; add this to it, merging any DOIT_CONFIG of yours with `|`:\n\n{_DODO}"
        elif name == ".gitignore" and b"cache/store" not in read_file(path):
            yield f"kept {path}; add build/ and cache/store/ to it"
        else:
            yield f"kept {path}"
    where = f", in {folder}" if folder != Path() else ""
    yield f"Next{where}: `doit build:vit` (small), or `doit build:siglip` (downloads 3.5 GB)."
