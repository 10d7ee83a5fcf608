"""Checkpoints as people really have them."""

import json
from functools import partial

import ml_dtypes
import numpy as np
import pytest
from checkpoints import SIZES, save, save_headless_vit, save_siglip, save_vit, siglip_tensors
from huggingface_hub import constants

from ipubuild.core.errors import BuildError
from ipubuild.core.store.streams import section_digests
from ipubuild.ipu.compiler.graph.ir import Tensor
from ipubuild.ipu.models import rule, saved
from ipubuild.ipu.models.checkpoints import checkpoint, hub, sections, weights
from ipubuild.ipu.stages import hub_tower, source, tower

PROBE = "vision_model.head.probe"
COMMIT = "0123456789" * 4


def read_probe(found, location):
    return weights.reader(found.tensors, location | {"part": "vision"}, None)(
        Tensor("head.probe", (1, 1, 36))
    )


def load(folder):
    found = tower.describe(folder)
    tower.build(found.architecture, found.sizes, 1, found.shapes, "rules/t.toml")
    return read_probe(source.of_folder(folder, "vision"), {"folder": folder})


def edit_json(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def test_every_way_of_saving_a_tower_gives_one_source(tmp_path):
    whole = siglip_tensors()
    alone = {name: whole[name] for name in whole if name.startswith("vision_model.")}
    bare = {name.removeprefix("vision_model."): alone[name] for name in alone}
    config = SIZES | {"model_type": "siglip_vision_model", "layer_norm_eps": 1e-6, "num_channels": 3}
    folders = [
        save_siglip(tmp_path / "whole"),
        save_siglip(tmp_path / "sharded, with ünïcode", shards=3),
        save(tmp_path / "alone", alone | {"vision_model.embeddings.position_ids": np.arange(9)}, config),
        save(tmp_path / "bare", bare, config | {"image_size": [23, 23]}),
        save_siglip(tmp_path / "windows"),
    ]
    text = json.dumps(json.loads((folders[-1] / "config.json").read_text()), indent=1).replace("\n", "\r\n")
    (folders[-1] / "config.json").write_text(text, "utf-8-sig")
    first, *others = [(tower.describe(each), source.of_folder(each, "vision")) for each in folders]
    assert others == [first] * 4


@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16])
def test_tensors_keep_their_values(tmp_path, dtype):
    tensors = {name: tensor.astype(dtype) for name, tensor in siglip_tensors().items()}
    assert (load(save_siglip(tmp_path, tensors)) == tensors[PROBE]).all()


def test_a_vit_takes_its_own_defaults_and_its_labels(tmp_path):
    found = tower.describe(save_vit(tmp_path, labels=7))
    assert (found.sizes["hidden_act"], found.sizes["layer_norm_eps"]) == ("gelu", 1e-12)
    assert found.preparation["resample"] == 2
    assert tower.build("vit", found.sizes, 3, found.shapes, "").nodes[-1].shape == (3, 1, 7)


@pytest.mark.parametrize(("pooler", "more"), [(0, []), (36, ["pooler_output"])])
def test_a_headless_vit_has_a_pooler_if_one_was_saved(tmp_path, pooler, more):
    found = tower.describe(save_headless_vit(tmp_path, pooler))
    graph = tower.build(found.architecture, found.sizes, 1, found.shapes, "")
    assert list(graph.results()) == ["last_hidden_state", *more]


@pytest.mark.parametrize(
    ("processor", "mean"), [({"image_processor": {"image_mean": 0.25}}, 0.25), ({}, 0.75)]
)
def test_a_nested_image_processor_outranks_the_other_file(tmp_path, processor, mean):
    (save_siglip(tmp_path) / "preprocessor_config.json").write_text('{"image_mean": 0.75}')
    (tmp_path / "processor_config.json").write_text(json.dumps(processor))
    assert tower.describe(tmp_path).preparation["mean"] == [mean] * 3


def test_an_adapter_beside_the_weights_is_a_warning(tmp_path, monkeypatch):
    monkeypatch.setattr(tower, "warn", (warnings := []).append)
    (save_siglip(tmp_path) / "adapter_model.safetensors").touch()
    tower.describe(tmp_path)
    assert "Merge the adapter" in warnings[0]


def with_probe(probe):
    tensors = {
        name: tensor for name, tensor in (siglip_tensors() | {PROBE: probe}).items() if tensor is not None
    }
    return lambda folder: save_siglip(folder, tensors)


def with_weights(change):
    return lambda folder: (file := folder / "model.safetensors").write_bytes(change(file.read_bytes()))


def with_config(**changes):
    return lambda folder: edit_json(folder / "config.json", **changes)


def with_index(shard):
    def damage(folder):
        edit_json(save_siglip(folder, shards=2) / "model.safetensors.index.json", weight_map={PROBE: shard})

    return damage


QUANTISED = {"vision_model.post_layernorm.weight": np.ones(36, np.int8)}
FAULTS = {
    "'clip' is not supported; use a SigLIP": with_config(model_type="clip"),
    "NaFlex": with_config(model_type="siglip2"),
    'as onnx = "model.onnx": see docs/onnx.md': with_config(model_type="bert"),
    "names ViTForMaskedImageModeling, which is not supported": with_config(
        model_type="vit", architectures=["ViTForMaskedImageModeling"]
    ),
    'has no vision tower; set part = "text"': with_config(model_type="siglip_text_model"),
    "'relu', an activation that is not": with_config(vision_config=SIZES | {"hidden_act": "relu"}),
    "vision_config.patch_size must be a whole number": with_config(vision_config=SIZES | {"patch_size": "7"}),
    "must be from 1 to 1024": with_config(vision_config=SIZES | {"num_hidden_layers": 10**9}),
    "config.json is missing": lambda folder: (folder / "config.json").unlink(),
    "config.json is not valid JSON": lambda folder: (folder / "config.json").write_text('{"model_type":'),
    "has no tensor head.probe": with_probe(None),
    "head.probe is [1, 36], and the config makes it [1, 1, 36]": with_probe(np.ones((1, 36), np.float32)),
    "holds a NaN": with_probe(np.full((1, 1, 36), np.nan, np.float32)),
    "is I8; use F32": lambda folder: save_siglip(folder, siglip_tensors() | QUANTISED),
    "is truncated": with_weights(lambda data: data[:-100]),
    "truncated or damaged": with_weights(lambda data: b""),
    "git lfs pull": with_weights(lambda data: b"version https://git-lfs.github.com/spec/v1\noid sha256:00\n"),
    "Pickled weights": lambda folder: (folder / "model.safetensors").rename(folder / "pytorch_model.bin"),
    "model-9.safetensors cannot be read": with_index("model-9.safetensors"),
    "files beside it": with_index("../model.safetensors"),
}


@pytest.mark.parametrize("complaint", FAULTS)
def test_a_fault_gets_one_line(tmp_path, complaint):
    FAULTS[complaint](save_siglip(tmp_path))
    with pytest.raises(BuildError) as caught:
        load(tmp_path)
    assert complaint in str(caught.value)
    assert "\n" not in str(caught.value)


def test_a_tensor_that_changed_after_the_source_stage_is_refused(tmp_path):
    found = source.of_folder(save_siglip(tmp_path), "vision")
    with_probe(np.ones((1, 1, 36), np.float32))(tmp_path)
    with pytest.raises(BuildError, match="changed since it was read"):
        read_probe(found, {"folder": tmp_path})


@pytest.fixture
def snapshot(tmp_path, monkeypatch):
    """An offline hub cache that holds acme/tiny, sharded, behind symbolic links."""
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    repository = tmp_path / "hub" / "models--acme--tiny"
    blobs = save_siglip(repository / "blobs", shards=2)
    (blobs / "preprocessor_config.json").write_text('{"size": 23, "image_mean": [0.1, 0.2, 0.3]}')
    folder = repository / "snapshots" / COMMIT
    folder.mkdir(parents=True)
    for blob in blobs.iterdir():
        (folder / blob.name).symlink_to(f"../../blobs/{blob.name}")
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(COMMIT)
    return folder


def test_a_cached_hub_model_loads_offline(snapshot, monkeypatch):
    monkeypatch.setattr(hub_tower, "warn", (warnings := []).append)
    with pytest.raises(BuildError, match=r" processor_config\.json is not in the hub's cache"):
        hub_tower.describe("acme/tiny", COMMIT, hub.folders(snapshot))
    found = hub_tower.describe("acme/tiny", COMMIT, hub.folders(snapshot), may_assume=True)
    assert found.preparation["mean"] == [0.1, 0.2, 0.3]
    assert "could not be asked for processor_config.json" in warnings[0]
    location = {"model": "acme/tiny", "commit": COMMIT, **hub.folders(snapshot)}
    tensors = source.of_hub("acme/tiny", COMMIT, hub.folders(snapshot), "vision")
    assert (read_probe(tensors, location) == siglip_tensors()[PROBE]).all()


@pytest.mark.parametrize("name", ["preprocessor_config.json", "model-1.safetensors"])
def test_a_file_that_was_never_downloaded_is_not_taken_to_be_absent(snapshot, name):
    (snapshot / name).unlink()
    with pytest.raises(BuildError, match=f"{name} is not in the hub's cache"):
        hub_tower.describe("acme/tiny", COMMIT, hub.folders(snapshot), may_assume=True)


def test_a_revision_is_resolved_by_a_file_in_a_subfolder(snapshot):
    (snapshot / "onnx").mkdir()
    (snapshot / "onnx/model.onnx").touch()
    assert hub.resolve(snapshot.parents[2], "acme/tiny", "main", "absent.json", "onnx/model.onnx") == COMMIT


def test_an_unpinned_id_is_resolved_once_and_recorded(snapshot, tmp_path):
    (tmp_path / "rules").mkdir()
    unpinned = rule.parse("t", {"model": "acme/tiny", "precision": "fp16"}, tmp_path)
    assert saved.commit(unpinned, unpinned.model) == COMMIT
    (snapshot.parents[1] / "refs" / "main").write_text("f" * 40)
    assert saved.commit(unpinned, unpinned.model) == COMMIT
    assert json.loads((tmp_path / "rules" / "t.revision.json").read_text())["commit"] == COMMIT
    with pytest.raises(BuildError, match="cannot be reached"):
        saved.commit(unpinned, rule.HubModel("acme/tiny", "v2"))


def shards_of(folder, part=None):
    starts = partial(sections.starts, partial(sections.is_of, part))
    return {file.name: section_digests(file, starts(file), 2) for file in folder.glob("*.safetensors")}


@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16])
def test_the_digests_that_key_a_file_spare_the_source_from_reading_it(tmp_path, monkeypatch, dtype):
    tensors = {name: tensor.astype(dtype) for name, tensor in siglip_tensors().items()}
    read = source.of_folder(save_siglip(tmp_path, tensors, shards=2), "vision")
    monkeypatch.delattr(checkpoint.Stored, "chunks")
    assert source.of_folder(tmp_path, "vision", shards_of(tmp_path, "vision")) == read


def test_every_byte_of_a_file_is_in_its_sections_however_it_is_damaged(tmp_path):
    tensors = {"a": np.ones(2, np.float32), "empty": np.ones(0, np.float16), "ids": np.arange(2)}
    file = save(tmp_path, tensors, {}) / "model.safetensors"
    sound = file.read_bytes()
    flipped = [sound[:at] + bytes([sound[at] ^ 1]) + sound[at + 1 :] for at in range(len(sound))]
    versions = {*flipped, *(sound[:at] for at in range(len(sound))), sound, sound + b"\0"}
    found = set()
    for data in versions:
        file.write_bytes(data)
        found.add(json.dumps(shards_of(tmp_path)))
    assert len(found) == len(versions)
