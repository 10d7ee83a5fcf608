"""Fetches a checkpoint from the Hugging Face hub into the hub's own cache.

`huggingface_hub` is imported only when a file is missing: that takes longer than packing a layer.
"""

import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ipubuild.core import observed
from ipubuild.core.errors import BuildError
from ipubuild.ipu.models.checkpoints import layout

Progress = Callable[[int, int, str], None]


class Unreachable(BuildError):
    """A file is not in the hub's cache, and the hub gave no answer about it."""


class _Absent(BuildError):
    """The repository does not have a file."""


def folders(root: Path) -> dict[str, Path]:
    """Where `huggingface_hub` keeps its files. A relative setting starts at the project's root."""

    def setting(name: str, default: Path) -> Path:
        # Like the hub's client, and unlike `Path.expanduser`, this leaves an unknown `~user` as it is.
        return root / os.path.expanduser(os.path.expandvars(os.environ.get(name) or default))  # noqa: PTH111

    home = setting("HF_HOME", setting("XDG_CACHE_HOME", Path("~/.cache")) / "huggingface")
    return {"home": home, "cache": setting("HF_HUB_CACHE", setting("HUGGINGFACE_HUB_CACHE", home / "hub"))}


def lacks_processor_offline(cache: Path, model: str, commit: str) -> bool:
    """Whether we are offline, and the cache has an image processor that a file it lacks might outrank."""
    offline = os.environ.get("HF_HUB_OFFLINE") or os.environ.get("TRANSFORMERS_OFFLINE", "")
    files, absent = (cache / _folder_name(model) / kind / commit for kind in ("snapshots", ".no_exist"))
    is_known = observed.exists(files / layout.PROCESSOR) or observed.exists(absent / layout.PROCESSOR)
    is_offline = offline.upper() in ("1", "ON", "YES", "TRUE")
    return is_offline and observed.exists(files / layout.PREPROCESSOR) and not is_known


def resolve(cache: Path, model: str, revision: str, *names: str) -> str:
    """The commit that a branch or tag names. It fetches the first of the files `names` that is there."""
    faults = []
    for name in names:
        try:
            file = _download(cache, model, revision, name, lambda done, total, what: None)
            return file.parents[name.count("/")].name
        except (_Absent, Unreachable) as fault:  # The hub's cache may have a later one.
            faults.append(fault)
    raise faults[-1]


@dataclass(frozen=True)
class Snapshot:
    cache: Path
    model: str
    commit: str
    progress: Progress

    @property
    def folder(self) -> Path:
        return self.cache / _folder_name(self.model) / "snapshots" / self.commit

    def with_file(self, name: str) -> Path:
        """One file, which the commit must have."""
        if not (self.folder / name).is_file():
            _download(self.cache, self.model, self.commit, name, self.progress)
        return self.folder / name

    def fetch_one_of(self, *names: str) -> bool:
        """Fetches the first of these files that the commit has, and says whether it has any."""
        if any((self.folder / name).is_file() for name in names):
            return True
        for name in names:
            with suppress(_Absent):
                return self.with_file(name).is_file()
        return False

    def with_tensors(self) -> Path:
        """The folder, with its safetensors files."""
        if not self.fetch_one_of(layout.TENSORS, layout.INDEX):
            raise BuildError(
                f"{self.model}: the hub has no {layout.TENSORS} at {self.commit[:12]}. {layout.NO_PICKLE}"
            )
        for name in layout.tensor_files(self.folder):
            self.with_file(name)
        return self.folder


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


def _download(cache: Path, model: str, revision: str, name: str, progress: Progress) -> Path:
    from huggingface_hub import _CACHED_NO_EXIST, hf_hub_download, try_to_load_from_cache
    from huggingface_hub.utils.tqdm import tqdm

    class Bar(tqdm):
        def __init__(self, **options: Any) -> None:
            super().__init__(**options | {"disable": True})  # type: ignore[no-untyped-call]

        def update(self, n: float | None = 1) -> None:
            self.n += n or 0
            progress(self.n, self.total or self.n, f"downloading {name}")

    try:
        if try_to_load_from_cache(model, name, cache_dir=cache, revision=revision) is not _CACHED_NO_EXIST:
            _remove_partial_files(cache, model)
            try:
                return Path(hf_hub_download(model, name, cache_dir=cache, revision=revision, tqdm_class=Bar))
            finally:  # We may have waited for a download that was then killed.
                _remove_partial_files(cache, model)
    except Exception as error:  # The hub's transports share no base class for their errors.
        raise _explained(error, model, revision, name) from None
    raise _Absent(f"{model}: the hub has no {name} at {revision!r}; check the rule")


def _explained(error: BaseException, model: str, revision: str, name: str) -> BuildError:
    from huggingface_hub import errors

    if isinstance(error, errors.LocalEntryNotFoundError):  # The client wraps most of the hub's answers in it.
        if not isinstance(error.__cause__, errors.HfHubHTTPError | errors.FileMetadataError):
            cause = f"{name} is not in the hub's cache, and the hub cannot be reached"
            return Unreachable(f"{model}: {cause}; go online, or name a folder")
        error = error.__cause__
    said = " ".join(str(error).split())
    if isinstance(error, errors.GatedRepoError):
        cause = "it is gated; accept its terms on the hub, and run `hf auth login`"
    elif isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError):
        cause = "it is neither a folder in the project nor a hub model that you can read; check the rule"
    elif isinstance(error, errors.RevisionNotFoundError):
        cause = f"the hub has no revision {revision!r} of it; check the rule's revision"
    elif not isinstance(error, errors.HfHubHTTPError):
        cause = f"{name} could not be downloaded ({said}); try again"
    else:
        response = error.response
        cause = f"the hub answered {response.status_code} {response.reason_phrase} for {name} at {revision!r}"
        cause += f" ({error.server_message})" if error.server_message else ""
        if response.status_code == 404:  # A mirror may not say whether the file or the model is missing.
            return _Absent(f"{model}: {cause}; check the names in the rule")
        is_refused = response.status_code in (401, 403)
        cause += "; check the name, and that your token may read it" if is_refused else "; try again"
    return BuildError(f"{model}: {cause}")
