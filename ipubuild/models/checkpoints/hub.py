"""Fetches a checkpoint from the Hugging Face hub into the hub's own cache.

`huggingface_hub` is imported only when a file is missing: that takes longer than packing a layer.
"""

import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ipubuild.errors import BuildError
from ipubuild.models.checkpoints import layout

Progress = Callable[[int, int, str], None]


def folders(root: Path) -> dict[str, Path]:
    """Where `huggingface_hub` keeps its files. A relative setting starts at the project's root."""

    def setting(name: str, default: Path) -> Path:
        # Like the hub's client, and unlike `Path.expanduser`, this leaves an unknown `~user` as it is.
        return root / os.path.expanduser(os.path.expandvars(os.environ.get(name) or default))  # noqa: PTH111

    home = setting("HF_HOME", setting("XDG_CACHE_HOME", Path("~/.cache")) / "huggingface")
    return {"home": home, "cache": setting("HF_HUB_CACHE", setting("HUGGINGFACE_HUB_CACHE", home / "hub"))}


def resolve(cache: Path, model: str, revision: str) -> str:
    """The commit that a branch or tag names."""
    config = _download(cache, model, revision, layout.CONFIG, lambda done, total, what: None)
    if config is None:
        raise BuildError(f"{model} has no {layout.CONFIG}; use a checkpoint that transformers saved")
    return config.parent.name


@dataclass(frozen=True)
class Snapshot:
    cache: Path
    model: str
    commit: str
    progress: Progress

    @property
    def folder(self) -> Path:
        return self.cache / _folder_name(self.model) / "snapshots" / self.commit

    def with_configs(self) -> Path:
        """The folder, with the configuration files that the commit has."""
        self._fetch_one_of(layout.CONFIG)
        if not self._fetch_one_of(layout.PREPROCESSOR):
            self._fetch_one_of(layout.PROCESSOR)
        return self.folder

    def with_tensors(self) -> Path:
        """The folder, with its safetensors files."""
        if not self._fetch_one_of(layout.TENSORS, layout.INDEX):
            raise BuildError(
                f"{self.model} has no {layout.TENSORS} at {self.commit[:12]}. {layout.NO_PICKLE}"
            )
        for name in layout.tensor_files(self.folder):
            self._fetch_one_of(name)
        return self.folder

    def _fetch_one_of(self, *names: str) -> bool:
        cached = any((self.folder / name).is_file() for name in names)
        return cached or any(
            _download(self.cache, self.model, self.commit, name, self.progress) for name in names
        )


def _folder_name(model: str) -> str:
    return f"models--{model.replace('/', '--')}"


def _remove_partial_files(cache: Path, model: str) -> None:
    """Removes what killed downloads left. A live one holds the lock that is named for its file's ETag."""
    from huggingface_hub.utils import WeakFileLock  # type: ignore[attr-defined]

    name = _folder_name(model)
    for partial in (cache / name / "blobs").glob("*.incomplete"):
        lock = cache / ".locks" / name / f"{partial.name.partition('.')[0]}.lock"
        # The lock's timeout is an OSError, as is a file of another user's that we may not remove.
        with suppress(OSError), WeakFileLock(lock, timeout=0.1):
            partial.unlink()


def _download(cache: Path, model: str, revision: str, name: str, progress: Progress) -> Path | None:
    """None if the revision is known not to have the file."""
    from huggingface_hub import _CACHED_NO_EXIST, errors, hf_hub_download, try_to_load_from_cache
    from huggingface_hub.utils.tqdm import tqdm

    class Bar(tqdm):
        def __init__(self, **options: Any) -> None:
            super().__init__(**options | {"disable": True})  # type: ignore[no-untyped-call]

        def update(self, n: float | None = 1) -> None:
            self.n += n or 0
            progress(self.n, self.total or self.n, f"downloading {name}")

    try:
        if try_to_load_from_cache(model, name, cache_dir=cache, revision=revision) is _CACHED_NO_EXIST:
            return None
        _remove_partial_files(cache, model)
        try:
            return Path(hf_hub_download(model, name, cache_dir=cache, revision=revision, tqdm_class=Bar))
        finally:  # We may have waited for a download that was then killed.
            _remove_partial_files(cache, model)
    except errors.RemoteEntryNotFoundError:
        return None
    except errors.LocalEntryNotFoundError:
        cause = (
            f"{name} is not in the hub's cache, and the hub cannot be reached; go online, or name a folder"
        )
    except errors.GatedRepoError:
        cause = "it is gated; accept its terms on the hub, and run `hf auth login`"
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        cause = (
            "it is neither a folder in the project nor a hub model that you can read; check the rule's model"
        )
    except errors.RevisionNotFoundError:
        cause = f"the hub has no revision {revision!r} of it; check the rule's revision"
    except Exception as error:  # The hub's transports share no base class for their errors.
        cause = f"{name} could not be downloaded ({' '.join(str(error).split())}); try again"
    raise BuildError(f"{model}: {cause}")
