"""Measures the team cache. Run it through ci/servers.sh to include nginx and SeaweedFS.

    python ci/team.py transfers rules/siglip.toml   a fresh clone, one changed layer, and a changed grid
    python ci/team.py insertion                     ten bytes inserted at the start of a 400 MB output
    python ci/team.py outages                       what each fault of a remote costs a build
    python ci/team.py crowd                         eight clients at once, of which some are killed

It exits 1 if a goal is missed. With --untimed, times are printed and not judged.
"""

import argparse
import filecmp
import json
import os
import random
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median

import numpy as np
import obstore.store
import urllib3
import zstandard

sys.path.insert(0, str(Path(__file__).parents[1]))
sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from projects import Folder, shell
from remotes import FAULTS, Mock, foreign_settings, real_server

from bench.project import Project
from bench.sections.compiler import another_plan

SHARE, GRID_SHARE, SHIFTED_SHARE, RATIO, OUTAGE = 0.06, 0.05, 0.03, 2, 5
missed = []


def judge(text, holds):
    if not holds:
        missed.append(text)
    return text if holds else f"{text} MISSED"


def remotes(top, options):
    for name in options.remotes.split(","):
        yield name, {"IPUBUILD_REMOTE": str(top / "remote")} if name == "folder" else real_server(name)


def doit(root, settings, *arguments):
    """Returns the run's report, with its seconds and what it printed."""
    report = root / "build/last-run.json"
    report.unlink(missing_ok=True)
    command, started = [sys.executable, "-m", "doit", *arguments], time.monotonic()
    done = subprocess.run(command, cwd=root, env=os.environ | settings, capture_output=True, text=True)
    seconds = time.monotonic() - started
    if done.returncode:
        sys.exit(done.stdout + done.stderr)
    found = json.loads(report.read_text()) if report.exists() else {"stages": []}
    ran = [row["name"] for row in found["stages"] if row["outcome"] == "ran"]
    return found | {"seconds": seconds, "said": done.stdout + done.stderr, "ran": ran}


def checkout(source, root):
    """As git would give it, with an ipubuild that is installed, and so compiled."""
    shutil.rmtree(root, ignore_errors=True)
    for name in "rules", "ipubuild":
        shutil.copytree(source / name, root / name)
    shutil.copy(source / "dodo.py", root)
    return root


def plain_copy(settings, package):
    """Puts the package there as one zstd file, and returns a function that streams it back."""
    url, frame = settings["IPUBUILD_REMOTE"], zstandard.compress(package.read_bytes(), 3)
    if url.startswith("s3:"):
        config = {name.lower(): value for name, value in settings.items() if name.startswith("AWS_")}
        store = obstore.store.from_url(url, client_options={"allow_http": True}, **config)
        store.put("plain", frame)
        return lambda: store.get("plain").stream(1 << 20)
    if url.startswith("http:"):
        headers = {"Authorization": f"Bearer {settings['IPUBUILD_REMOTE_TOKEN']}"}
        place = Path(os.environ["IPUBUILD_TEST_SERVERS"], "nginx/data", url.rpartition("/")[2], "plain")
        place.write_bytes(frame)  # It is over the server's limit for an upload.
        return lambda: urllib3.request("GET", f"{url}/plain", headers=headers, preload_content=False).stream(
            1 << 20
        )
    Path(url, "plain").write_bytes(frame)

    def read():
        with Path(url, "plain").open("rb") as file:
            yield from iter(lambda: file.read(1 << 20), b"")

    return read


def plain_download(stream, path):
    path.unlink(missing_ok=True)
    os.sync()  # As before a clone's build, so that both sides find the disk and the memory alike.
    started = time.monotonic()
    with zstandard.ZstdDecompressor().stream_writer(path.open("wb"), write_size=1 << 20) as file:
        for piece in stream():
            file.write(piece)
    return time.monotonic() - started


def negate_a_layer(checkpoint):
    """Changes every value of every tensor in it."""
    for path in checkpoint.glob("*.safetensors"):
        file = np.memmap(path, np.uint8, "r+")
        start = 8 + int.from_bytes(file[:8].tobytes(), "little")
        for name, entry in json.loads(file[8:start].tobytes()).items():
            if name.startswith("vision_model.encoder.layers.1."):
                width, (first, end) = 4 if entry["dtype"] == "F32" else 2, entry["data_offsets"]
                file[start + first + width - 1 : start + end : width] ^= 0x80
        file.flush()


def transfers(top, options):
    project = Project(top / "author", options.rule.resolve())
    author, pinned = project.root, options.rule.stem
    package = author / f"build/{pinned}/{pinned}.ipupkg"
    for file in options.rule.parent.glob(f"{pinned}.*"):
        shutil.copy(file, author / "rules")
    doit(author, {}, f"build:{pinned}", "build:t")
    size, servers = package.stat().st_size, dict(remotes(top, options))
    print(f"The package has {size:,} bytes.\n")
    print("| Remote | Push | Fresh clone: stages run | Downloaded | Seconds | Plain download | Ratio |")
    print("|---|---|---|---|---|---|---|")
    for name, settings in servers.items():
        pushed, stream = doit(author, settings, "cache:push"), plain_copy(settings, package)
        no_hub = {"HF_HOME": str(top / "no hub"), "HF_HUB_CACHE": str(top / "no hub"), "HF_HUB_OFFLINE": "1"}
        ours, plain = [], []
        for _ in range(options.rounds):
            clone = checkout(author, top / f"clone-{name}")
            os.sync()
            ours.append((fresh := doit(clone, settings | no_hub, f"build:{pinned}"))["seconds"])
            plain.append(plain_download(stream, top / "plain"))
        for copy in clone / package.relative_to(author), top / "plain":
            assert filecmp.cmp(package, copy, shallow=False), f"{copy} differs"
        ratio, down = median(ours) / median(plain), fresh["downloaded_bytes"]
        cells = [
            f"{pushed['uploaded_bytes'] / 1e6:.0f} MB in {pushed['seconds']:.1f} s",
            judge(str(len(fresh["ran"])), not fresh["ran"]),
            judge(f"{down / 1e6:.0f} MB, {down / size:.1%}", down <= size),
            f"{median(ours):.2f} | {median(plain):.2f}",
            judge(f"{ratio:.2f}", options.untimed or ratio <= RATIO),
        ]
        print(f"| {name} | {' | '.join(cells)} |", flush=True)

    print("\n| Remote | One layer changed: uploaded | Downloaded, had fetched | Downloaded, had built |")
    print("|---|---|---|---|")
    shutil.copytree(author / "cache", top / "old cache")
    negate_a_layer(author / "checkpoint")
    for name, settings in servers.items():
        fetched, built = top / f"clone-{name}", checkout(author, top / "builder")
        shutil.rmtree(author / "cache")
        for root in author, built:
            shutil.copytree(top / "old cache", root / "cache")
        moved = [doit(author, settings, "build:t")["uploaded_bytes"]]
        for root in fetched, built:
            (root / "checkpoint").symlink_to(author / "checkpoint")
            report = doit(root, settings, "build:t")
            assert not report["ran"], f"a teammate ran {report['ran']}"
            assert filecmp.cmp(author / "build/t/t.ipupkg", root / "build/t/t.ipupkg", shallow=False)
            moved.append(report["downloaded_bytes"])
        cells = [judge(f"{each / 1e6:.1f} MB, {each / size:.2%}", 0 < each <= SHARE * size) for each in moved]
        print(f"| {name} | {' | '.join(cells)} |", flush=True)
    changed_grid(author, fetched, settings, size)


def changed_grid(author, teammate, settings, size):
    recipe = another_plan(author, "encoder.out")
    for root in author, teammate:
        (root / "other.json").write_text(recipe)
    sent, got = (doit(root, settings, "build:t", "recipe=other.json") for root in (author, teammate))
    assert "t/schedule" in sent["ran"] and not got["ran"], (sent["ran"], got["ran"])
    assert not any("/weights/" in name for name in sent["ran"]), sent["ran"]
    assert filecmp.cmp(author / "build/t/t.ipupkg", teammate / "build/t/t.ipupkg", shallow=False)
    moved = sent["uploaded_bytes"], got["downloaded_bytes"]
    up, down = (judge(f"{n / 1e6:.1f} MB, {n / size:.2%}", 0 < n < GRID_SHARE * size) for n in moved)
    print(f"\nA GEMM's grid changed: uploaded {up}; downloaded {down}.", flush=True)


def insertion(top, options):
    (bulk := top / "bulk").write_bytes(np.random.default_rng(0).bytes(size := 400_000_000))
    rule = shell("join", f"cat head {bulk} >out", inputs=["head"], outputs=["out"], tools=[])
    print("| Remote | Uploaded | Downloaded, had fetched | Downloaded, had built |\n|---|---|---|---|")
    for name, settings in remotes(top, options):
        folders = [Folder(top / "team" / each, {"rules/t.toml": rule, "head": ""}) for each in "abc"]
        for folder, remote in zip(folders, [settings, settings, {}], strict=True):
            doit(folder.root, remote, "build:t")
            folder.write({"head": "0123456789"})
        reports = [doit(folder.root, settings, "build:t") for folder in folders]
        outputs = [folder.root / "build/t/out" for folder in folders]
        assert [bool(report["ran"]) for report in reports] == [True, False, False]
        assert all(filecmp.cmp(outputs[0], other, shallow=False) for other in outputs[1:])
        moved = [report["uploaded_bytes"] + report["downloaded_bytes"] for report in reports]
        cells = [
            judge(f"{each / 1e6:.1f} MB, {each / size:.2%}", each <= SHIFTED_SHARE * size) for each in moved
        ]
        print(f"| {name} | {' | '.join(cells)} |", flush=True)
        shutil.rmtree(top / "team")


def outages(top, options):
    rule = "".join(
        shell(f"s{index}", f"seq {index} 9000 >{index}", outputs=[str(index)], tools=[]) for index in range(8)
    )

    def build(name, settings):
        root = Folder(top / name, {"rules/t.toml": rule}).root
        report = doit(root, settings, "build:t")
        return report, {path.name: path.read_bytes() for path in root.glob("build/t/*")}

    build("warm-up", {})
    alone, expected = build("alone", {})
    print("| Fault | Strikes | Warnings | Seconds lost |\n|---|---|---|---|")
    for fault in FAULTS:
        for strikes in "/", "/chunks/":
            mock = Mock()
            build(f"{fault}{strikes}before", {"IPUBUILD_REMOTE": mock.url})
            mock.when = lambda _, path, strikes=strikes: strikes in path
            mock.fail(fault)
            report, files = build(f"{fault}{strikes}after", {"IPUBUILD_REMOTE": mock.url})
            mock.close()
            assert files == expected, f"{fault} changed the build's bytes"
            warnings, lost = report["said"].count("warning:"), report["seconds"] - alone["seconds"]
            cells = [
                judge(str(warnings), warnings == 1),
                judge(f"{lost:.2f}", options.untimed or lost <= OUTAGE),
            ]
            print(f"| {fault} | {'all' if strikes == '/' else 'blobs'} | {' | '.join(cells)} |", flush=True)


def crowd(top, options):
    chance = random.Random(0)
    rule = shell("both", "cat common own >out", inputs=["common", "own"], outputs=["out"], tools=[])
    common = chance.randbytes(9 << 20)  # Every client sends the same first chunks.

    def project(name, own):
        root = Folder(top / name, {"rules/t.toml": rule}).root
        (root / "common").write_bytes(common)
        (root / "own").write_bytes(own)
        return root

    def client(root, settings, is_doomed):
        """A doomed one is killed a moment after its first blob lands, as its transfers get under way."""
        command = [sys.executable, "-m", "doit", "cache:pull", "build:t", "cache:push"]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        with subprocess.Popen(command, cwd=root, env=os.environ | settings, **pipes) as process:
            if is_doomed:
                while process.poll() is None and not any(root.glob("cache/store/v1/blobs/*/*")):
                    time.sleep(0.005)
                time.sleep(chance.uniform(0, 0.15))
                process.kill()
            said = process.communicate()[0]
        assert process.returncode == -signal.SIGKILL or not (process.returncode or "warning" in said), said
        return process.returncode != 0

    for name, settings in remotes(top, options):
        killed = 0
        for _ in range(options.rounds):
            shutil.rmtree(top / "clients", ignore_errors=True)
            owns = [chance.randbytes(3 << 20) for _ in range(3)]
            roots = [project(f"clients/{index}", owns[index % 3]) for index in range(8)]
            doit(project("clients/early", owns[0]), settings, "build:t")  # So that some pull from the start.
            with ThreadPoolExecutor(8) as threads:
                killed += sum(threads.map(client, roots, 8 * [settings], 3 * [True] + 5 * [False]))
            said = doit(roots[-1], settings | {"IPUBUILD_REMOTE_MODE": "read-only"}, "cache:verify-remote")[
                "said"
            ]
            for root, own in (roots[0], owns[0]), (project("clients/late", owns[1]), owns[1]):
                assert not doit(root, settings, "build:t")["ran"]
                assert (root / "build/t/out").read_bytes() == common + own
        print(f"{name}: {8 * options.rounds} clients, {killed} killed. {said.strip()}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("check", choices=["transfers", "insertion", "outages", "crowd"])
    parser.add_argument(
        "rule", type=Path, nargs="?", default=Path("rules/siglip.toml"), help="pinned, SigLIP"
    )
    parser.add_argument("--rounds", type=int, default=3)
    servers = ",nginx,seaweedfs" if "IPUBUILD_TEST_SERVERS" in os.environ else ""
    parser.add_argument("--remotes", default=f"folder{servers}")
    parser.add_argument("--untimed", action="store_true")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as top:
        for name in [*foreign_settings(), "IPUBUILD_CACHE_DIR"]:
            os.environ.pop(name, None)
        os.environ["XDG_CONFIG_HOME"] = top
        globals()[options.check](Path(top), options)
    sys.exit(1 if missed else 0)


if __name__ == "__main__":
    main()
