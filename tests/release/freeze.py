"""Freezes the installed ipubuild as a release, which the tests here then hold every later change to.

Copy `project/` and `commands.txt` from the last release's folder to a new one, add what the new release
offers, list it in releases.py, and run `PYTHONPATH=tests python -m release.freeze FOLDER`. It needs git and
strace, if the release is 0.2. Never freeze a folder twice.
"""

import base64
import getpass
import io
import json
import os
import re
import shutil
import sys
import tarfile
import tempfile
from pathlib import Path

import pytest
import zstandard
from projects import git
from release import stored
from release.checkout import REMOTE, STORE, Checkout, isolate
from release.releases import CONTENTS
from release.reports import write_reports

import ipubuild
import ipubuild.graph
from ipubuild.core.store.notes import read_note, write_note

USER, HOST = "builder", "workstation"


def freeze_project(release, contents, project):
    """Writes the files that a user would commit, and the packages with their outputs."""
    project.cache_hub_model("c0ffee" + "0" * 34)
    project.doit(*(f"calibrate:{name}" for name in contents.fp8))
    for target, setting in contents.variants:
        project.doit(f"lock:{target}", setting)
    project.doit(*(f"build:{name}" for name in (*contents.models, *contents.deterministic)))
    project.doit("lock:mlp", *(f"lock:{name}" for name in contents.deterministic))
    project.doit("search:mlp", "steps=3", "state=mlp.search.json")
    shutil.copy(project.path / "mlp.search.json", release / "project")
    for pattern in "*.lock", "*.scales.json", "*.means.json", "*.revision.json":
        for file in project.path.glob(f"rules/{pattern}"):
            shutil.copy(file, release / "project/rules")

    (release / "packages").mkdir(exist_ok=True)
    inspected = {}
    for name, samples in contents.samples.items():
        package = Path(shutil.copy(project.path / f"build/{name}/{name}.ipupkg", release / "packages"))
        project.ipubuild("run", package, *samples, "-o", package.with_suffix(".npz"))
        inspected[name] = json.loads(project.ipubuild("inspect", package, "--json"))
    centred = [file.name.removesuffix(".means.json") for file in project.path.glob("rules/*.means.json")]
    tasks = project.doit("list", "--all", "--quiet").split()
    return {
        "names": {module.__name__: sorted(module.__all__) for module in (ipubuild, ipubuild.graph)},
        "tasks": tasks,
        "variables": variables(project, tasks),
        "choices": re.findall(r"(?m)^ *\* (\S+ = .*?)(?:  .*)?$", project.doit(f"sites:{contents.recipe}")),
        "delivered": {name: project.delivered(name) for name in contents.deterministic},
        "inspected": inspected,
        "means": {name: stored.means(project.path, name) for name in centred},
        "loaded": json.loads(project.python("use.py", release / "packages")),
    }


def variables(project, tasks):
    """A task lists the variables that it takes when it is given one that it does not."""
    found, others = {}, ("gate", "compare", "build:words", "build:pieces")
    for task in tasks:
        if task.endswith(":mlp") or task.startswith("cache:") or task in others:
            known = re.search(r"Known: (.*)\.", project.doit(task, "qqq=1", status=3))[1]
            found |= {} if known == "none" else {task: known.split(", ")}
    return found


def disguise(patch, folder):
    """A record names its user and its host, so every Python that starts from now on gets made-up ones."""
    folder.mkdir()
    (folder / "sitecustomize.py").write_text(
        f"import os\nreal = os.uname()\nos.uname = lambda: os.uname_result((real[0], {HOST!r}, *real[2:]))\n"
    )
    patch.setenv("PYTHONPATH", str(folder))
    patch.setenv("LOGNAME", USER)


def freeze_revocations(project):
    """Revokes two bad results, and replaces one. The store and the remote both keep a copy of the other."""
    project.doit("build:recalled", FAULT="bad")
    withdrawn, replaced = (project.rows[stage]["key"] for stage in ("withdrawn", "replaced"))
    project.doit("cache:revoke", f"entry={replaced}")
    project.doit("recalled/replaced")

    # A client that knows nothing of revocations may push its copy back.
    copies = {file: file.read_bytes() for file in project.path.glob(f"{REMOTE}/v1/results/{withdrawn}*")}
    project.doit("cache:revoke", f"entry={withdrawn}", IPUBUILD_CACHE_DIR=str(project.path.parent / "other"))
    for file, data in copies.items():
        file.write_bytes(data)
    return {"withdrawn": withdrawn, "replaced": replaced}


def part_leads(records):
    """Returns the results and the leads. A lead is the one record that a later build may change."""
    leads = {name: record for name, record in records.items() if record["name"].startswith("lead/")}
    return {name: record for name, record in records.items() if name not in leads}, leads


def freeze_caches(release, contents, project, patch):
    patch.setenv("IPUBUILD_REMOTE_MODE", "read-write")
    patch.delenv("IPUBUILD_REMOTE")
    policy = re.sub(r"ed25519:\w+", project.ipubuild("keygen").strip(), project.read("cache/policy.toml"))
    project.write({"cache/policy.toml": policy})
    (release / "project/cache/policy.toml").write_text(policy)
    project.write({".gitignore": f"{REMOTE}/\nmade.txt\n"})
    for arguments in ["init", "--quiet"], ["add", "."], ["commit", "--message", "Base"]:
        git(project.path, *arguments)

    # The second build fetches this result, so the store also has a record and chunks that were downloaded.
    project.doit("bundle/large")
    shutil.rmtree(project.path / STORE)

    # These come from a dirty work tree, and name no user or host. The traced command reads another file.
    project.write({"choice": "two.txt\n"})
    project.replace("cache/policy.toml", "anonymous = false", "anonymous = true")
    project.doit("build:traced")
    git(project.path, "checkout", "--quiet", ".")

    patch.setenv("LICENCE", "a made-up licence")
    project.doit("validate:mlp", "build:approved", *(f"build:{name}" for name in contents.deterministic))
    project.doit("build:rejected", status=1)
    project.doit("validate:unsteady", status=1)
    project.doit("build:failing", status=1)
    project.doit("validate:card", status=1, FAULT="loose")
    project.doit("-a", "validate:card")
    revoked = freeze_revocations(project)
    patch.delenv("IPUBUILD_REMOTE_MODE")

    top = project.path / STORE / "v1"
    notes = [f"projects/{path.name}" for path in top.glob("projects/*")]
    with stored.open_store(project.path) as store:
        for name in (name for name in notes if "-failure-" not in name):
            # The other sections are indexed by this machine's paths.
            kept = {"keys", "arrivals", "forgotten", "failures"}
            sections = read_note(store.lease, name)
            write_note(store.lease, name, {key: part for key, part in sections.items() if key in kept})
    pack(project.path, STORE, release / "store.tar.gz")
    pack(project.path, REMOTE, release / "remote.tar.gz")

    records = [f"{path.parent.name}/{path.name}" for path in top.glob("records/*/*")]
    facts = {"notes": stored.notes(project.path, notes), "revoked": revoked}
    facts["store"], facts["store leads"] = part_leads(stored.local_records(project.path, records))
    shutil.rmtree(project.path / STORE)
    keys = {path.stem for path in project.path.glob(f"{REMOTE}/v1/results/*")} - {revoked["withdrawn"]}
    facts["remote"], facts["remote leads"] = part_leads(stored.remote_records(project.path, keys))
    return facts | {
        "latest": stored.latest(project.path, {record["name"] for record in facts["remote"].values()}),
        "revocations": stored.revocations(project.path),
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
    private += [f'"user":"{getpass.getuser()}"'.encode(), f'"host":"{os.uname().nodename}"'.encode()]
    for file in filter(Path.is_file, release.rglob("*")):
        if found := {text for data in plain_bytes(file.read_bytes()) for text in private if text in data}:
            sys.exit(f"{file} holds {found}.")


def freeze(release, work, patch):
    isolate(patch, work)
    disguise(patch, work / "site")
    contents, project = CONTENTS[release.name], Checkout(release / "project", work / "built")
    facts = freeze_project(release, contents, project)
    write_reports(project)
    (release / "reports").mkdir(exist_ok=True)
    for pattern in "gate-*.json", "gate-*.xml", "compare-*.json":
        for file in project.path.glob(f"build/{pattern}"):
            shutil.copy(file, release / "reports")
    facts |= freeze_caches(release, contents, Checkout(release / "project", work / "cached"), patch)
    (release / "facts.json").write_text(json.dumps(facts, indent=1, sort_keys=True) + "\n")
    patch.undo()
    refuse_leaks(release, work)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as work, pytest.MonkeyPatch.context() as patch:
        freeze(Path(sys.argv[1]).resolve(), Path(work).resolve(), patch)
