"""The JSON files beside a rule: its calibration, its recipe, and the commit of an unpinned hub id."""

import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ipubuild.core import observed
from ipubuild.core.errors import BuildError
from ipubuild.core.files import expand_home, write_atomically
from ipubuild.core.tables import Table, read_json
from ipubuild.ipu.models import means_file
from ipubuild.ipu.models.checkpoints import hub, layout
from ipubuild.ipu.models.rule import HubModel, Rule

_VERSIONS = {"scales.json": 2, "means.json": means_file.VERSION, "revision.json": 1}
_COMMIT = re.compile("[0-9a-f]{40}", re.IGNORECASE)


def scales(rule: Rule) -> dict[str, int]:
    if rule.precision != "fp8":
        return {}
    table = _calibration(rule).table("scales")
    return {site: table.within(site, table.require(site, int), -16, 15) for site in table.entries}


def calibrated_on(rule: Rule) -> str | None:
    """The digest of the weights that the scales were measured on, if their file says."""
    return _calibration(rule).get("weights", str, None)


def centred_on(rule: Rule) -> str | None:
    """The digest of the means that the scales were measured with, if any operand is centred."""
    digest = _calibration(rule).get("means", str, None)
    if digest is not None and not observed.is_file(rule.root / rule.beside("means.json")):
        raise BuildError(
            f"{rule.beside('means.json')} is missing, and {rule.beside('scales.json')} needs it. "
            f"Restore it, or run calibrate:{rule.name}."
        )
    return digest


def recipe(rule: Rule, variant: str | None) -> Table:
    """The file that `recipe=FILE` names, or else the saved recipe. With neither, the table is empty."""
    if variant is not None:
        file = rule.root / expand_home(variant, f"recipe={variant}")
        return read_json(file, variant, strict=True, may_be_pipe=True)
    shown = rule.beside("recipe.json")
    file = rule.root / shown
    return read_json(file, shown, strict=True) if observed.lexists(file) else Table({}, shown)


def commit(rule: Rule, model: HubModel, names: Sequence[str] = (layout.CONFIG,)) -> str:
    """The commit to build. A branch or tag is resolved once, and then read from beside the rule.

    The repository must have one of the files `names`.
    """
    if _COMMIT.fullmatch(model.revision):
        return model.revision.lower()
    wanted = {"model": model.id, "revision": model.revision}
    file = rule.root / rule.beside("revision.json")
    if observed.lexists(file) and wanted.items() <= (table := _read(rule, "revision.json")).entries.items():
        if not _COMMIT.fullmatch(pinned := table.require("commit", str)):
            raise table.fault("commit", "must be 40 hexadecimal digits; delete the file to resolve it again")
        return pinned.lower()
    resolved = hub.resolve(hub.folders(rule.root)["cache"], model.id, model.revision, *names)
    write(file, wanted | {"commit": resolved})
    return resolved


def write(file: Path, entries: dict[str, Any]) -> None:
    version = _VERSIONS[".".join(file.name.split(".")[-2:])]
    write_atomically(file, json.dumps({"version": version} | entries, indent=2, ensure_ascii=False) + "\n")


def _calibration(rule: Rule) -> Table:
    if not observed.lexists(rule.root / rule.beside("scales.json")):
        raise BuildError(
            f"{rule.beside('toml')} asks for fp8 and has no saved scales. "
            f"Run calibrate:{rule.name} to write {rule.beside('scales.json')}."
        )
    return _read(rule, "scales.json").only("version", "inputs", "weights", "means", "scales")


def _read(rule: Rule, suffix: str) -> Table:
    table = read_json(rule.root / rule.beside(suffix), rule.beside(suffix), strict=True)
    table.check_version(table.require("version", int), _VERSIONS[suffix])
    return table
