"""Builds on a store that has lost or damaged things."""

import random
import shutil

import pytest
from projects import Folder, chain_output, shell

from ipubuild import Target, command
from ipubuild.store import upkeep
from ipubuild.store.blob import leaves


def test_records_alone_are_enough_until_bytes_are_needed(chain):
    chain.build()
    shutil.rmtree(chain.store / "blobs")
    assert chain.build() == set()
    shutil.rmtree(chain.root / "build")
    assert chain.build() == {"upper", "twice"}
    assert chain.reason("upper") == "its output was evicted or damaged"
    assert chain.read("build/t/out") == chain_output("a")


def test_upstream_does_not_run_when_the_last_stage_hits(chain):
    chain.build()
    with chain.open() as context:
        upper = context.engine.ensure(context.project.target("t").stage("upper"))
        context.cache.store.blobs.drop(upper.outputs["upper"].digest)
    shutil.rmtree(chain.root / "build")
    assert chain.build() == set()


@pytest.mark.parametrize("kind", ["blobs", "records", "projects"])
@pytest.mark.parametrize("damage", [lambda data: b"", lambda data: data[:-9], lambda data: data[::-1]])
def test_damage_is_a_miss(chain, kind, damage):
    chain.build()
    for file in filter(lambda path: path.is_file(), (chain.store / kind).rglob("*")):
        file.write_bytes(damage(file.read_bytes()))
    shutil.rmtree(chain.root / "build")
    assert chain.build() == (set() if kind == "projects" else {"upper", "twice"})
    assert chain.read("build/t/out") == chain_output("a")


def test_a_long_chain_that_passes_one_blob_on_is_mended(folder):
    stage = command("t/0", ["sh", "-c", "seq 2000 >0"], outputs=["0"])
    for step in range(1, 250):
        script = f"cp {step - 1} {step}" + (f"; echo >>{step}" if step % 9 else "")
        stage = command(f"t/{step}", ["sh", "-c", script], needs=[stage], outputs=[str(step)])
    folder.build(Target("t", stage))
    expected = folder.read("build/t/249")
    shutil.rmtree(folder.store / "blobs")
    shutil.rmtree(folder.root / "build")
    assert "0" in folder.build(Target("t", stage))
    assert folder.read("build/t/249") == expected


def _rule(numbers):
    return (
        shell("a", f"(tr a-z A-Z <a.txt; seq {numbers}) >a", inputs=["a.txt"], outputs=["a"])
        + shell("b", "(cat b.txt; seq 1500) >b; cp b.txt small", inputs=["b.txt"], outputs=["b", "small"])
        + shell("copy", "cp a copy", needs=["a"], outputs=["copy"], pool="kernel")
        + shell("both", "cat a b >both", needs=["a", "b"], outputs=["both"])
        + shell("out", "cat both copy >out", needs=["both", "copy"], outputs=["out"], pool="package")
        + shell("other", "tac b small >other", needs=["b"], outputs=["other"])
    )


def _whole_keys(folder, scratch):
    """Reading a damaged blob drops it, so this reads a copy of the store."""
    shutil.rmtree(scratch, ignore_errors=True)
    with folder.open(store=shutil.copytree(folder.store.parent, scratch)) as context:
        records = list(upkeep.records(context.cache.store))
        sound = context.cache.store.blobs.is_sound
        return {each.key for each in records if all(sound(blob) for _, blob in leaves(each.outputs))}


def _disturb(folder, chance):
    files = [path for path in sorted(folder.root.rglob("*")) if path.is_file()]
    kept = [path for path in files if path.is_relative_to(folder.store) or "build" in path.parts[-3:]]
    match chance.choice(["edit", "edit", "rule", "evict", "collect", "damage", "damage", "delete"]):
        case "edit":
            folder.write({chance.choice(["a.txt", "b.txt"]): chance.choice("xXyz")})
        case "rule":
            folder.write({"rules/t.toml": _rule(chance.choice([1400, 1600]))})
        case "evict":
            with folder.open() as context:
                keys = sorted(record.key for record in upkeep.records(context.cache.store))
                upkeep.evict(context.cache.store, chance.sample(keys, min(2, len(keys))))
        case "collect":
            size = chance.choice([0, 4, 12])
            folder.write(
                {"cache/policy.toml": f"pool.{chance.choice(['program', 'package'])}.size = '{size} kB'"}
            )
            with folder.open() as context:
                upkeep.collect(context.cache.store)
            (folder.root / "cache/policy.toml").unlink()
        case "damage":
            for path in chance.sample(kept, min(4, len(kept))):
                data = bytearray(path.read_bytes() or b"?")
                data[chance.randrange(len(data))] ^= 1 << chance.randrange(8)
                path.write_bytes(data)
        case "delete":
            for path in chance.sample(kept, min(4, len(kept))):
                path.unlink()


@pytest.mark.parametrize("seed", range(3))
def test_any_history_ends_as_a_clean_build_would_and_runs_nothing_needless(tmp_path, seed):
    chance = random.Random(seed)
    folder = Folder(tmp_path / "project", {"rules/t.toml": _rule(1400), "a.txt": "x", "b.txt": "x"})
    folder.build()
    clean = {}
    for step in range(20):
        for _ in range(chance.randint(1, 4)):
            _disturb(folder, chance)
        whole = _whole_keys(folder, tmp_path / "copy")
        ran = folder.build()
        assert not {folder.rows[name]["key"] for name in ran} & whole
        sources = {name: folder.read(name) for name in ("rules/t.toml", "a.txt", "b.txt")}
        if (state := tuple(sources.values())) not in clean:
            clean[state] = Folder(tmp_path / f"clean {step}", sources)
            clean[state].build()
        for name in "build/t/out", "build/t/other":
            assert folder.read(name) == clean[state].read(name)
