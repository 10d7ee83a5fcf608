"""`cache:prune` of a remote in a folder, whose older half is past its age. It is timed beside the release."""

import os
import shutil
import time

from bench.measure import heading, row, timed_output
from bench.release import CHECKOUT, ROOT, in_turn, release
from ipubuild.core.store.blob import Blob, digest_of
from ipubuild.core.store.records import Record, key_of
from ipubuild.core.store.remote import envelope, objects
from ipubuild.core.store.remote.backend import LAYOUT

DAY = 86400


def fill(remote, count):
    """Each record has a chunk of its own."""
    for folder in envelope.RESULTS, objects.CHUNKS:
        (remote / LAYOUT / folder).mkdir(parents=True)
    for number in range(count):
        data, manifest = f"{number}\n".encode() * 4096, {"command": str(number)}
        blob = Blob(digest_of(data), len(data))
        record = Record(key_of(manifest), manifest, {"o": blob}, f"t/s{number}", time.time(), 1, 0)
        written = time.time() - DAY * (1 + 60 * (number % 2))
        for name, content in (
            (envelope.slot(record.key), envelope.seal(envelope.body_of(record), "")),
            (f"{objects.CHUNKS}/{blob.digest}", objects.compress(data)),
        ):
            (file := remote / LAYOUT / name).write_bytes(content)
            os.utime(file, (written, written))


def run(folder, options):
    def prune(version, count):
        shutil.rmtree(remote := folder / "remote", ignore_errors=True)
        shutil.copytree(folder / str(count), remote, copy_function=os.link)
        command = [*version.doit, "cache:prune", "age=30days"]
        seconds, said = timed_output(command, folder, {"IPUBUILD_REMOTE": str(remote)})
        assert f"Results removed: {count // 2}." in said, said
        return seconds

    shutil.copy(ROOT / "examples/cc/dodo.py", folder)
    heading("Records to prune", "Seconds", release().name, "Ratio")
    for count in 10_000, 100_000:
        fill(folder / str(count), count)
        ours, theirs = in_turn(
            options.runs,
            *(lambda each=each, count=count: prune(each, count) for each in (CHECKOUT, release())),
        )
        row(f"{count:,}", ours, theirs, ours / theirs)
