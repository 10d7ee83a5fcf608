"""What read a release's gate and compare reports can read today's."""

import json
import tomllib
from xml.etree import ElementTree

from release.reports import write_reports

# These values decide what a reader does. The others are prose, times and digests, which may change.
STABLE = {"check", "target", "status", "passed", "identical", "opted_out", "base", "first_diverged_stage"}


def fields(value, path=""):
    """Each field's path, with its type or its stable value. Checks are known by their names."""
    if path.endswith("/repro/changed"):  # What a second build can vary depends on the machine.
        inner = []
    elif isinstance(value, dict):
        inner = [fields(item, f"{path}/{key}") for key, item in value.items()]
    elif isinstance(value, list):
        inner = [fields(item, f"{path}/{item.get('check', '')}") for item in value if isinstance(item, dict)]
    elif path.rpartition("/")[2] in STABLE and "/files/" not in path:
        return {(path, value)}
    else:
        return {(path, "number" if type(value) in (int, float) else type(value).__name__)}
    return {(path, type(value).__name__)}.union(*inner)


def read(file):
    if file.suffix == ".json":
        return fields(json.loads(file.read_text()))
    elements = list(ElementTree.parse(file).iter())
    named = {(each.get("name"), child.tag) for each in elements for child in each}
    return named | {(each.tag, attribute) for each in elements for attribute in each.attrib}


def test_new_reports_have_every_field_and_a_models_lock_is_read_whole(release, built):
    write_reports(built)
    lost = {
        file.name: read(file) - read(built.path / "build" / file.name) for file in release.glob("reports/*")
    }
    assert lost
    assert lost == {name: set() for name in lost}

    # The rule has been changed, so the check fails and quotes the lock.
    lock = tomllib.loads(built.read("rules/mlp.lock"))
    (check,) = (each for each in built.json("build/gate-mlp.json")["checks"] if each["check"] == "check")
    assert check["locked_figures"] == lock["figures"] != check["figures"]
    assert lock["files"]["mlp.ipupkg"][:8] in " ".join(check["details"])
    assert check["first_changed_stage"].removeprefix("mlp/") in lock["stages"]
