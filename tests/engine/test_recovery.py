"""Builds on a store that has lost or damaged things."""

import shutil

import histories
import pytest
from projects import chain_output, shell

from ipubuild import Family, Stage, Target, command
from ipubuild.core.store.disk import remove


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


@pytest.fixture
def lucky(folder, tmp_path):
    """`s` gives whatever the file `luck` holds, which its key cannot know."""
    (luck := tmp_path / "luck").write_text("good 1\n")
    rule = shell("s", f"(cat {luck}; seq 2000) >s", outputs=["s"])
    folder.write({"rules/t.toml": rule})

    def lose_it(text):
        luck.write_text(f"{text}\n")
        shutil.rmtree(folder.store / "blobs")
        remove(folder.root / "build/t/s")

    return lose_it


def test_a_verdict_on_lost_bytes_is_given_again_before_anything_is_delivered(folder, lucky):
    folder.write({"rules/device.toml": shell("test", "grep -q good s", targets=["t"], pool="verdict")})
    folder.doit("validate:device", "build:t")
    lucky("bad")
    assert "device/test: FAILED" in folder.doit("-n", "0", "validate:device", "build:t", status=1)
    assert not (folder.root / "build/t/s").exists()


def test_a_target_that_was_up_to_date_follows_the_new_bytes(folder, lucky):
    folder.write({"rules/u.toml": shell("head", "head -1 s >first", targets=["t"], outputs=["first"])})
    folder.doit("build")
    lucky("good 2")
    folder.doit("-n", "0", "build:u", "build:t")
    assert folder.read("build/u/first") == "good 2\n"


def test_a_check_that_passed_on_lost_bytes_is_made_again(folder, lucky):
    folder.doit("lock:t", "build:t")
    lucky("good 2")
    assert "differ from rules/t.lock" in folder.doit("-n", "0", "check:t", "build:t", status=1)


def test_a_family_follows_its_new_list(folder, tmp_path):
    work = f"""
        from pathlib import Path
        def make() -> dict:
            word = Path("{tmp_path}/luck").read_text()
            return {{"names": {{word: 1}}, "big": word * 5000}}
        def same(name: str) -> str: return name
    """
    folder.write({"work.py": work})
    make = Stage("t/make", "work:make", split=True, trace=False)
    each = Family("t/each", make["names"], lambda key, _: Stage(f"t/{key}", "work:same", {"name": key}))
    for word in "ab":
        (tmp_path / "luck").write_text(word)
        remove(folder.store / "blobs")
        remove(folder.root / "build/t/big")
        folder.build(Target("t", {"big": make["big"], "each": each}))
        assert [path.name for path in folder.root.glob("build/t/each/*")] == [word]


@pytest.mark.parametrize("seed", range(3))
def test_any_history_ends_as_a_clean_build_would_and_runs_nothing_needless(tmp_path, seed):
    played, checked = histories.play(tmp_path, seed, 60)
    assert played.total() >= 60 and checked["quick no-ops"] > 10 and checked["narrow builds"] > 5
