"""Finds the files that a rule names for calibration and validation."""

from importlib.util import find_spec
from pathlib import Path

from ipubuild.core import globs, observed
from ipubuild.core.errors import BuildError, prefixed, suggestion
from ipubuild.ipu.models.rule import GraphModel, OnnxModel, Rule

MAX_FILES = 10_000
_PHOTO = "photo:"
_CALIBRATION_PHOTOS = ("astronaut.png", "chelsea.png", "coffee.png")
_PHOTOS = (*_CALIBRATION_PHOTOS, "rocket.jpg", "camera.png", "hubble_deep_field.jpg")


def for_calibration(rule: Rule) -> dict[str, Path]:
    return _find(rule, "calibrate", rule.calibration_inputs, _CALIBRATION_PHOTOS)


def for_validation(rule: Rule) -> dict[str, Path]:
    return _find(rule, "validate", rule.validation_inputs, _PHOTOS)


def expected(rule: Rule) -> dict[str, Path]:
    """The file of right outputs for each validation input, by that input's name."""
    if rule.expected_outputs is None:
        return {}
    where, inputs = f"{rule.beside('toml')}: validate.expected", for_validation(rule)
    files = [path for pattern in rule.expected_outputs for path in _matches(rule, pattern, where).values()]
    if len(files) != len(inputs):
        raise BuildError(
            f"{where} names {len(files)} files, and validate.inputs {len(inputs)}; give one for each"
        )
    return dict(zip(inputs, files, strict=True))


def _find(rule: Rule, task: str, patterns: list[str] | None, photos: tuple[str, ...]) -> dict[str, Path]:
    """Files by their names in reports. Vision towers, and ONNX files with [image], default to photos."""
    if patterns is None:
        is_tower = rule.part == "vision" and not isinstance(rule.model, GraphModel)
        takes_photos = bool(rule.model.image) if isinstance(rule.model, OnnxModel) else is_tower
        patterns = [_PHOTO + name for name in photos] if takes_photos else []
    where = f"{rule.beside('toml')}: {task}.inputs"
    files: dict[str, Path] = {}
    for pattern in patterns:
        if pattern.startswith(_PHOTO):
            files[pattern] = _photo(pattern.removeprefix(_PHOTO), where)
        else:
            files |= _matches(rule, pattern, where)
        if len(files) > MAX_FILES:
            raise BuildError(f"{where} names more than the limit of {MAX_FILES} files")
    return files


def _matches(rule: Rule, pattern: str, where: str) -> dict[str, Path]:
    """In order of name."""
    with prefixed(f"{where}: cannot look for {pattern!r}", OSError):
        found = globs.matches(rule.root, pattern, (), whole=False)
    start = "./" if pattern.startswith("./") else ""
    if matches := {start + each.name: each.path for each in sorted(found) if observed.is_file(each.path)}:
        return matches
    raise BuildError(f"{where}: no file matches {pattern!r}")


def _photo(name: str, where: str) -> Path:
    if name not in _PHOTOS:
        raise BuildError(f"{where}: there is no sample photo {name!r}. {suggestion(name, _PHOTOS)}")
    package = find_spec("skimage")
    if package is None or package.origin is None:
        raise BuildError(f"{where}: name your own images there, or `pip install scikit-image` for its photos")
    return Path(package.origin).parent / "data" / name
