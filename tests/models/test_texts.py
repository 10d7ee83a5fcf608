"""Text towers' checkpoints, tokenizers and files of sentences."""

import json
import struct

import numpy as np
import pytest
from checkpoints import TEXT_SIZES, both_towers, save, save_both_towers

from ipubuild.core.errors import BuildError
from ipubuild.ipu.models.inputs import samples, texts
from ipubuild.ipu.stages import source, tower

GEMMA = {"tokenizer_class": "GemmaTokenizer", "pad_token": {"content": "<pad>"}}


def ids(folder, text):
    tokenizer = tower.describe(folder, "text").preparation["tokenizer"]
    return texts.Tokenizer(tokenizer, 64).encode(text)[0].tolist()


def batches(folder, files, task="validate"):
    found = tower.describe(save_both_towers(folder), "text")
    graph = tower.build(found.architecture, found.sizes, 2, found.shapes, "")
    return samples.for_graph(graph, files, found.preparation, "", task)


@pytest.mark.parametrize(
    ("settings", "text", "expected"),
    [
        ({}, "A CAT, and/or CAFÉ!", [3, 4, 9, 6, 1, 1]),
        ({}, "ΟΔΟΣ", [10, 1, 1, 1, 1, 1]),
        ({}, "", [1] * 6),
        ({}, "dog " * 99, [5, 5, 5, 5, 5, 1]),
        (GEMMA, "A cat!", [3, 2, 1, 0, 0, 0]),
        (GEMMA | {"do_lower_case": False}, "A cat", [11, 4, 1, 0, 0, 0]),
        (GEMMA | {"padding_side": "left"}, "a cat", [0, 0, 0, 3, 4, 1]),
        ({"truncation_side": "left"}, "a a a a a cat", [3, 3, 3, 3, 4, 1]),
    ],
)
def test_the_tokenizers_settings_apply(tmp_path, settings, text, expected):
    assert ids(save_both_towers(tmp_path, **settings), text) == expected


def test_a_text_that_the_tokenizer_refuses_is_named(tmp_path):
    file = save_both_towers(tmp_path) / "tokenizer.json"
    file.write_text(file.read_text().replace('"unk_token": "<unk>"', '"unk_token": "<absent>"'))
    with pytest.raises(BuildError, match=r"'zebra' cannot be tokenized|the tokenizer cannot be used"):
        ids(tmp_path, "zebra")


def test_the_pad_token_may_be_in_the_map_of_special_tokens(tmp_path):
    with pytest.raises(BuildError, match="names no pad_token"):
        ids(save_both_towers(tmp_path, pad_token=None), "a")
    (tmp_path / "special_tokens_map.json").write_text('{"pad_token": "<unk>"}')
    assert ids(tmp_path, "a") == [3, 1, 2, 2, 2, 2]


def test_a_sentencepiece_model_serves_in_place_of_tokenizer_json(tmp_path):
    def field(number, content):
        return bytes([8 * number + 2, len(content)]) + content

    def piece(word):
        kind = b"\x18\x02" if word == "<unk>" else b""
        return field(1, field(1, word.encode()) + b"\x15" + struct.pack("<f", -1) + kind)

    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False) | {"special": True}
    save_both_towers(tmp_path, added_tokens_decoder={"1": {"content": "</s>"} | flags})
    (tmp_path / "tokenizer.json").unlink()
    model = (
        b"".join(map(piece, ["<pad>", "</s>", "<unk>", "▁a", "▁cat", "s"])) + field(2, b"") + field(3, b"")
    )
    (tmp_path / "spiece.model").write_bytes(model)
    assert ids(tmp_path, " A  cat's. ") == [3, 4, 5, 1, 1, 1]
    for size in range(len(model)):
        (tmp_path / "spiece.model").write_bytes(model[:size])
        with pytest.raises(BuildError, match="not a whole SentencePiece model"):
            ids(tmp_path, "a")


def test_a_tower_saved_alone_is_the_same_but_has_no_logit_scale(tmp_path):
    whole = tower.describe(save_both_towers(tmp_path), "text")
    assert (whole.preparation["logit_scale"], whole.preparation["logit_bias"]) == (4.5, -12)
    weights = source.of_folder(tmp_path, "text")
    tensors = {name: each for name, each in both_towers().items() if name.startswith("text_model.")}
    alone = tower.describe(save(tmp_path, tensors, TEXT_SIZES | {"model_type": "siglip_text_model"}), "text")
    assert (alone.sizes, source.of_folder(tmp_path, "text")) == (whole.sizes, weights)
    assert alone.preparation["logit_scale"] is None


def test_the_projection_is_as_wide_as_the_tower_by_default(tmp_path):
    config = {"model_type": "siglip", "text_config": TEXT_SIZES | {"projection_size": None}}
    (save_both_towers(tmp_path) / "config.json").write_text(json.dumps(config))
    assert tower.describe(tmp_path, "text").sizes["projection_size"] == 24


FAULTS = {
    "tokenizer.json is missing": lambda folder: (folder / "tokenizer.json").unlink(),
    "the tokenizer cannot be used": lambda folder: (folder / "tokenizer.json").write_text(
        (folder / "tokenizer.json").read_text().replace("WordLevel", "Other")
    ),
    "lacks the pad token '<end>'": lambda folder: save_both_towers(folder, pad_token="<end>"),
    "logit_bias in .* must be one finite": lambda folder: save_both_towers(
        folder, both_towers() | {"logit_bias": np.float32([np.nan])}
    ),
}


@pytest.mark.parametrize("complaint", FAULTS)
def test_a_fault_is_named(tmp_path, complaint):
    FAULTS[complaint](save_both_towers(tmp_path))
    with pytest.raises(BuildError, match=complaint):
        tower.describe(tmp_path, "text")


@pytest.mark.parametrize(
    "content",
    [
        "a cat\ncafé".encode("utf-8-sig"),
        "\r\na cat \r\n \r\n\tcafé\r\n\r\n".encode(),
        "a cat\rcafé\r".encode(),
        "a cat\r\ncafé\r\n".encode("utf-16"),
        "a cat\n".encode("utf-8-sig") + "café\n".encode("utf-8-sig"),
    ],
)
def test_sentences_are_read_however_they_were_saved(tmp_path, content):
    (tmp_path / "s.txt").write_bytes(content)
    assert [*texts.in_file(tmp_path / "s.txt").values()] == ["a cat", "café"]


@pytest.mark.parametrize(
    ("content", "complaint"),
    [(b" \n", "has no sentences"), (b"caf\xe9", "is not UTF-8"), (b"a\0 \0", "is not UTF-8")],
)
def test_a_file_that_has_no_sentences_is_refused(tmp_path, content, complaint):
    (tmp_path / "s.txt").write_bytes(content)
    with pytest.raises(BuildError, match=complaint):
        texts.in_file(tmp_path / "s.txt")


def test_sentences_and_token_ids_share_batches(tmp_path):
    (tmp_path / "a.txt").write_text("a cat\n")
    np.savez(tmp_path / "b.npz", input_ids=np.arange(12, dtype=np.uint8).reshape(2, 6))
    first, second = batches(tmp_path, {"a": tmp_path / "a.txt", "b": tmp_path / "b.npz"})
    assert (first.labels, second.labels) == (("a[0] 'a cat'", "b[0]"), ("b[1]",))
    assert first.inputs["input_ids"].tolist() == [[3, 4, 1, 1, 1, 1], [0, 1, 2, 3, 4, 5]]
    np.save(tmp_path / "c.npy", np.zeros((2, 5), int))
    with pytest.raises(BuildError, match=r"takes token ids as \[N, 6\]"):
        batches(tmp_path, {"c": tmp_path / "c.npy"})


def test_default_validation_has_sentences_that_calibration_has_not(tmp_path):
    seen, judged = (
        {label for batch in batches(tmp_path, {}, task) for label in batch.labels}
        for task in ("calibrate", "validate")
    )
    assert "'a dog'" in seen
    assert len(judged - seen) >= 4
