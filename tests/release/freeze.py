"""Freezes the installed ipubuild as a release, which the tests here then hold every later change to.

Copy `project/` and `commands.txt` from the last release's folder to a new one, add what the new release
offers, and run `PYTHONPATH=tests python -m release.freeze FOLDER`. Never freeze a folder twice.
"""

import base64
import io
import json
import re
import shutil
import sys
import tarfile
import tempfile
from pathlib import Path

import pytest
import zstandard
from release import stored
from release.checkout import DETERMINISTIC, MODELS, REMOTE, SAMPLES, STORE, Checkout, isolate
from release.reports import write_reports

import ipubuild
import ipubuild.graph
from ipubuild.store.notes import read_note, write_note


def freeze_project(release, project):
    """Writes the files that a user would commit, and the packages with their outputs."""
    project.cache_hub_model("c0ffee" + "0" * 34)
    project.doit("calibrate:mixer", *(f"build:{name}" for name in (*MODELS, *DETERMINISTIC)))
    project.doit("lock:mlp", *(f"lock:{name}" for name in DETERMINISTIC))
    project.doit("search:mlp", "steps=3", "state=mlp.search.json")
    shutil.copy(project.path / "mlp.search.json", release / "project")
    for pattern in "*.lock", "*.scales.json", "*.revision.json":
        for file in project.path.glob(f"rules/{pattern}"):
            shutil.copy(file, release / "project/rules")

    (release / "packages").mkdir(exist_ok=True)
    inspected = {}
    for name, samples in SAMPLES.items():
        package = Path(shutil.copy(project.path / f"build/{name}/{name}.ipupkg", release / "packages"))
        project.ipubuild("run", package, *samples, "-o", package.with_suffix(".npz"))
        inspected[name] = json.loads(project.ipubuild("inspect", package, "--json"))
    tasks = project.doit("list", "--all", "--quiet").split()
    return {
        "names": {module.__name__: sorted(module.__all__) for module in (ipubuild, ipubuild.graph)},
        "tasks": tasks,
        "variables": variables(project, tasks),
        "choices": re.findall(r"(?m)^ *\* (\S+ = .*?)(?:  .*)?$", project.doit("sites:mixer")),
        "delivered": {name: project.delivered(name) for name in DETERMINISTIC},
        "inspected": inspected,
    }


def variables(project, tasks):
    """A task lists the variables that it takes when it is given one that it does not."""
    found = {}
    for task in tasks:
        if task.endswith(":mlp") or task.startswith("cache:") or task in ("gate", "compare", "build:words"):
            known = re.search(r"Known: (.*)\.", project.doit(task, "qqq=1", status=3))[1]
            found |= {} if known == "none" else {task: known.split(", ")}
    return found


def freeze_caches(release, project, patch):
    patch.setenv("IPUBUILD_REMOTE_MODE", "read-write")
    patch.delenv("IPUBUILD_REMOTE")
    policy = re.sub(r"ed25519:\w+", project.ipubuild("keygen").strip(), project.read("cache/policy.toml"))
    project.write({"cache/policy.toml": policy})
    (release / "project/cache/policy.toml").write_text(policy)

    # The second build fetches this result, so the store also has a record and chunks that were downloaded.
    project.doit("bundle/large")
    shutil.rmtree(project.path / STORE)
    project.doit("validate:mlp", "build:approved", *(f"build:{name}" for name in DETERMINISTIC))
    project.doit("build:rejected", status=1)
    project.doit("validate:unsteady", status=1)
    patch.delenv("IPUBUILD_REMOTE_MODE")

    top = project.path / STORE / "v1"
    notes = [f"projects/{path.name}" for path in top.glob("projects/*")]
    with stored.open_store(project.path) as store:
        for name in notes:  # The other sections are indexed by this machine's paths.
            kept = {"keys", "arrivals", "forgotten"}
            sections = read_note(store.lease, name)
            write_note(store.lease, name, {key: part for key, part in sections.items() if key in kept})
    pack(project.path, STORE, release / "store.tar.gz")
    pack(project.path, REMOTE, release / "remote.tar.gz")

    records = [f"{path.parent.name}/{path.name}" for path in top.glob("records/*/*")]
    facts = {"notes": stored.notes(project.path, notes), "store": stored.local_records(project.path, records)}
    shutil.rmtree(project.path / STORE)
    keys = {path.stem for path in project.path.glob(f"{REMOTE}/v1/results/*")}
    return facts | {
        "remote": stored.remote_records(project.path, keys),
        "policy": stored.policy(project.path),
    }


def pack(root, name, archive):
    """An archive keeps empty folders, which git does not, and makes one file of a hundred."""
    with tarfile.open(archive, "w:gz") as tar:
        tar.add(root / name, name, filter=without_owner_or_time)


def without_owner_or_time(member):
    member.mtime = member.uid = member.gid = 0
    member.uname = member.gname = ""
    return member


def plain_bytes(data):
    """Yields a file's bytes, and all that is archived, compressed or inlined in them."""
    yield data
    inner = [
        base64.b64decode(text) for text in re.findall(rb'\["(?:bytes|text|value|link)","([\w+/=]*)"]', data)
    ]
    if data.startswith(b"\x1f\x8b"):
        with tarfile.open(fileobj=io.BytesIO(data)) as tar:
            inner += [tar.extractfile(member).read() for member in tar if member.isfile()]
    elif data.startswith(zstandard.FRAME_HEADER):
        inner += [zstandard.ZstdDecompressor().decompressobj().decompress(data)]
    for each in inner:
        yield from plain_bytes(each)


def refuse_leaks(release, work):
    private = [str(each).encode() for each in (work, release, sys.prefix, Path.home(), "ed25519-secret")]
    for file in filter(Path.is_file, release.rglob("*")):
        if found := {text for data in plain_bytes(file.read_bytes()) for text in private if text in data}:
            sys.exit(f"{file} holds {found}.")


def freeze(release, work, patch):
    isolate(patch, work)
    project = Checkout(release / "project", work / "built")
    facts = freeze_project(release, project)
    write_reports(project)
    (release / "reports").mkdir(exist_ok=True)
    for pattern in "gate-*.json", "gate-*.xml", "compare-*.json":
        for file in project.path.glob(f"build/{pattern}"):
            shutil.copy(file, release / "reports")
    facts |= freeze_caches(release, Checkout(release / "project", work / "cached"), patch)
    (release / "facts.json").write_text(json.dumps(facts, indent=1, sort_keys=True) + "\n")
    refuse_leaks(release, work)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as work, pytest.MonkeyPatch.context() as patch:
        freeze(Path(sys.argv[1]).resolve(), Path(work).resolve(), patch)
