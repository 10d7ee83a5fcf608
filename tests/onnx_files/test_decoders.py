"""Rules with `[generate]`."""

import json
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from attrs import evolve
from compiling import packaged, planned, relative_error
from onnx_models import counts, noise
from projects import Folder
from text_models import WORDS, decoder, greedy, save, sentence_model
from tokenizers import Tokenizer, decoders, models

import ipubuild
from ipubuild import cli
from ipubuild.core.errors import BuildError
from ipubuild.graph import GraphBuilder
from ipubuild.ipu.models.inputs import texts
from ipubuild.ipu.models.onnx import importer
from ipubuild.ipu.models.onnx.file import File
from ipubuild.ipu.models.reference import fp32
from ipubuild.ipu.package.check import check
from ipubuild.ipu.package.summary import summary
from ipubuild.ipu.sim.simulate import Simulator
from ipubuild.ipu.tasks.generation import pieces

EXAMPLE = Path(__file__).parents[2] / "examples/chat"
RULE = 'onnx = "model/model.onnx"\nprecision = "fp16"\ntiles = 8\n[generate]\ncontext = 16\n'
TEXT = '[text]\ntokenizer = "model/tokenizer.json"\n'
PROMPT = [7, 21, 30]


def compiled(made, context):
    file = File("model.onnx", made, Path)
    graph = importer.imported(file, {}, (), context)[0]
    result, read = planned(graph), lambda tensor: file.array(file.tensors()[tensor.name])
    return graph, read, packaged(result.mid, result.weights, read)[1]


def words(ids):
    return " ".join(WORDS[each] for each in ids)


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    folder = Folder(tmp_path_factory.mktemp("decoder"), {"rules/t.toml": RULE + TEXT})
    save(folder.root / "model", decoder(), is_bert=False)
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("IPUBUILD_CACHE_DIR", raising=False)
        patch.delenv("IPUBUILD_REMOTE", raising=False)
        said = folder.doit("validate:t")
    assert "over 6 inputs, against ONNX Runtime" in said
    assert "names its end token" in said
    return folder


@pytest.fixture
def project(built, tmp_path):
    return Folder(shutil.copytree(built.root, tmp_path / "project"))


@pytest.fixture(scope="module")
def loaded(built):
    with ipubuild.load(built.root / "build/t/t.ipupkg") as model:
        yield model


@pytest.mark.parametrize(
    ("settings", "context"),
    [({}, 2), ({"layers": 1}, 9), ({"positions": "length"}, 32), ({"window": 3}, 20), ({}, 32)],
)
def test_every_step_to_a_full_cache_has_the_files_logits(settings, context):
    made, ids = decoder(**settings), np.random.default_rng(0).integers(0, 40, (1, context))
    graph, read, package = compiled(made, context)
    wanted = greedy(made, ids[0].tolist(), 1)[1]
    assert counts(graph) == [3] * ("layers" not in settings)
    (got,) = Simulator(package, refill=True).run([{"input_ids": ids}])
    assert max(map(relative_error, got["logits"][0], wanted)) < 0.02
    np.testing.assert_allclose(fp32.evaluate(graph, read, {"input_ids": ids})["logits"][0], wanted, atol=1e-4)


def test_a_context_past_fp16s_integers_hides_exactly_the_empty_slots():
    made = decoder(1, edit=lambda text: text.replace("places:32x32", "places:4099x32"))
    (got,) = Simulator(compiled(made, 4099)[2]).run([{"input_ids": np.array([PROMPT])}])
    assert relative_error(got["logits"][0], greedy(made, PROMPT, 1)[1]) < 0.01


def test_state_outlives_a_run_in_turn_and_is_zero_for_each_new_call():
    b = GraphBuilder()
    graph = b.finish(last=b.window("window", b.input("x", (1, 16)), axis=0, size=3))
    result = planned(graph)
    simulator = Simulator(packaged(result.mid)[1], refill=True)
    runs = [{"x": np.full((1, 16), value)} for value in (1.0, 2.0, 3.0, 4.0)]
    in_turn = [each["last"][:, 0].tolist() for each in simulator.in_turn(runs)]
    assert in_turn == [[0, 0, 1], [0, 1, 2], [1, 2, 3], [2, 3, 4]]
    assert [each["last"][:, 0].tolist() for each in simulator.run(runs[:2])] == [[0, 0, 1], [0, 0, 2]]


@pytest.mark.parametrize("filled", ["Cast<to=9>(attention_mask)", "Cast<to=9>(twice)"])
def test_what_crosses_the_link_does_not_grow_with_the_context(filled):
    floats = f"once = Cast<to=1>(attention_mask)   twice = Add(once, once)   filled = {filled}"
    made = decoder(edit=lambda text: text.replace("filled = Cast<to=9>(attention_mask)", floats))
    short, long = (summary(compiled(made, context)[2])["host_link_bytes"] for context in (4, 32))
    assert (short["input"], short["output"]) == (long["input"], long["output"])
    assert long["output"] == 40 * 2


@pytest.mark.parametrize("other", ["symbols", "weights"])
def test_the_simulator_lets_nothing_overlap_the_state(other):
    program = compiled(decoder(), 8)[2].program
    check(program)
    state = program.state[0]
    if other == "symbols":
        moved = (*program.symbols, evolve(state, name="intruder", role="transient", first=0, last=0))
    else:
        first = program.weights[0]
        tile, address = np.full_like(first.tile, state.tile[0]), np.full_like(first.address, state.address)
        moved = (evolve(first, tile=tile, address=address),)
    with pytest.raises(BuildError, match=r"the state .* overlaps it"):
        check(evolve(program, **{other: moved}))


@pytest.mark.parametrize(
    ("made", "context", "complaint"),
    [
        (sentence_model(), 8, "needs a decoder with inputs such as past_key_values.0.key"),
        (decoder(), 33, "generate.context is 33, and places has 32 positions"),
        (decoder(positions="slice"), 8, "takes its positions from the length of its cache"),
        (decoder(positions="product"), 8, "takes its positions from the length of its cache"),
        (decoder(edit=lambda text: text.replace("attention_mask", "m")), 8, "that has attention_mask"),
        (
            decoder(edit=lambda text: text.replace("And(filled,", "And(near,")),
            8,
            "do not depend on attention_mask",
        ),
        (decoder(edit=lambda text: text.replace("(int64", "(float[1] more, int64")), 8, "the input more"),
        (decoder(edit=lambda text: text.replace("4,past,8", "4,5,8")), 8, "the one free dimension"),
        (
            decoder(
                edit=lambda text: text.replace(
                    '"past_key_values.1.key", kt_1', 'kt_1, "past_key_values.1.key"'
                )
            ),
            8,
            "present.1.key is not",
        ),
    ],
)
def test_a_file_that_would_be_misread_is_refused(made, context, complaint):
    with pytest.raises(BuildError, match=complaint):
        compiled(made, context)


def test_it_generates_ids_and_text_and_each_call_starts_clean(loaded):
    wanted = greedy(decoder(), PROMPT, 13)[0]
    assert len({*wanted}) > 3
    assert loaded.generate(PROMPT, max_new_tokens=13) == wanted
    assert loaded.generate(np.array([9]), 5) == greedy(decoder(), [9], 5)[0]
    assert loaded.generate(words(PROMPT), max_new_tokens=13) == words(wanted)
    assert loaded.generate(PROMPT, 0) == []
    assert (
        relative_error(loaded.run({"input_ids": [PROMPT]})["logits"][0], greedy(decoder(), PROMPT, 1)[1])
        < 0.01
    )


def test_callers_that_take_turns_do_not_share_a_cache(loaded):
    prompts = [PROMPT, [9, 8]]
    wanted = [greedy(decoder(), each, 6)[0] for each in prompts]
    assert np.transpose([*zip(*(loaded.stream(each, 6) for each in prompts), strict=True)]).tolist() == wanted
    with ThreadPoolExecutor(2) as pool:
        assert [*pool.map(loaded.generate, prompts, [6, 6])] == wanted


@pytest.mark.parametrize(
    ("prompt", "count", "complaint"),
    [
        (PROMPT, 14, "3 tokens and 14 new ones would pass the context of 16"),
        ("w7 " * 17, 1, "has 17 tokens, and the model takes 16"),
        ([], 1, "no tokens"),
        (" ", 1, "no tokens"),
        ([40], 1, "the id 40, and the model's are from 0 to 39"),
        ([-1], 1, "the id -1"),
        ([[1, 2]], 1, "a flat list"),
        ([1.0], 1, "a flat list"),
        (b"w7", 1, "a flat list"),
        (PROMPT, -1, "0 or more"),
    ],
)
def test_a_bad_request_is_refused_before_it_starts(loaded, prompt, count, complaint):
    with pytest.raises(BuildError, match=complaint):
        loaded.stream(prompt, count)


def test_a_character_of_several_tokens_comes_whole():
    made = Tokenizer(models.BPE({"a": 0, "Ã": 1, "©": 2}, []))
    made.decoder = decoders.ByteLevel()
    assert [*pieces([0, 1, 2, 1], texts.Tokenizer(made.to_str().encode(), 9))] == ["a", "é", "\ufffd"]


@pytest.mark.parametrize("source", ["generation_config", "config", "tokenizer_config", "rule"])
def test_it_stops_at_the_models_end_token(project, source):
    wanted = greedy(decoder(), PROMPT, 13)[0]
    end = [*dict.fromkeys(wanted)][2]
    named = {"eos_token": WORDS[end]} if source == "tokenizer_config" else {"eos_token_id": [39, end]}
    if source == "rule":
        project.write({"rules/t.toml": f"{RULE}end_tokens = {end}\n{TEXT}", "model/config.json": "{}"})
    else:
        project.write({f"model/{source}.json": json.dumps(named)})
    assert project.build() == {"text", "package"}
    with ipubuild.load(project.root / "build/t/t.ipupkg") as model:
        assert model.generate(PROMPT, 13) == wanted[: wanted.index(end) + 1]
        assert model.generate(words(PROMPT), 13) == words(wanted[: wanted.index(end)])


def test_the_command_line_prints_the_text_and_the_cycles_of_a_token(built, capsys):
    package = str(built.root / "build/t/t.ipupkg")
    assert cli.main(["run", package, "--prompt", words(PROMPT), "--tokens", "5"]) == 0
    assert capsys.readouterr().out == words(greedy(decoder(), PROMPT, 5)[0]) + "\n"
    assert cli.main(["run", package, "--text", "w7", "-o", str(built.root / "o.npy")]) == 2
    assert "give it a text with --prompt" in capsys.readouterr().err
    cli.main(["inspect", package])
    assert "modelled for each token" in (said := capsys.readouterr().out)
    assert "cache    16 tokens in" in said


def test_one_changed_layer_packs_only_that_layer(project):
    save(project.root / "model", decoder(wo_1=noise(32, 32)), is_bert=False)
    assert project.build() == {"external", "import/model", "source", "weights/layers.1", "package"}


def test_validation_sees_a_cache_that_is_not_kept(project):
    project.copy_source()
    file = "ipubuild/ipu/compiler/plan/lower/lowering.py"
    project.write({file: project.read(file).replace("sliced(axis, 1, size)", "sliced(axis, 0, size - 1)")})
    assert ", logits has " in project.doit("validate:t", status=1)
    assert "present.0.key is the first operator to go wrong" in project.doit("diagnose:t", status=1)


def test_it_calibrates_on_sentences_and_validates_on_ids(project):
    limits = '[calibrate]\ninputs = "said.txt"\n[validate]\ninputs = "ids.npy"\nmin_cosine = 0.9\n'
    project.write(
        {"rules/t.toml": RULE.replace("16", "8", 1) + TEXT + limits, "said.txt": "w7 w8 w9\nw30 w6\n"}
    )
    np.save(project.root / "ids.npy", [PROMPT, PROMPT[::-1]])
    assert "over 2 inputs" in project.doit("calibrate:t", "validate:t")
    assert json.loads(project.read("rules/t.scales.json"))["inputs"] == ["said.txt"]


def test_a_rule_that_lacks_generate_or_has_an_impossible_end_is_told_so(project):
    project.write({"rules/t.toml": RULE + "end_tokens = 40", "rules/u.toml": RULE.partition("[")[0]})
    assert "end_tokens has 40, and the model's ids are from 0 to 39" in project.doit("build:t", status=1)
    assert "to generate text with this decoder" in project.doit("build:u", status=1)


def test_with_no_tokenizer_it_takes_ids(project):
    project.write({"rules/t.toml": RULE})
    assert "seed 100" in project.doit("validate:t")
    with (
        ipubuild.load(project.root / "build/t/t.ipupkg") as model,
        pytest.raises(BuildError, match="no tokenizer"),
    ):
        model.generate("w7", 1)


def test_the_chat_example_answers(tmp_path):
    project = Folder(
        shutil.copytree(EXAMPLE, tmp_path / "chat", ignore=shutil.ignore_patterns("model", "build", "cache"))
    )
    made = decoder(edit=lambda text: text.replace("places:32x32", "places:256x32"))
    wanted = greedy(made, [1, 7, 1, 1], 4)[
        0
    ]  # The tokenizer knows none of the words around the question's first.
    save(project.root / "model", made, is_bert=False, config={"eos_token_id": wanted[-1]})
    project.write({"rules/chat.toml": "tiles = 8\n" + project.read("rules/chat.toml")})
    project.doit("build")
    chat = [sys.executable, project.root / "chat.py"]
    said = subprocess.run(
        chat, input="w7 w8\n" + "w7 " * 200, text=True, capture_output=True, check=True
    ).stdout
    answer, refusal = said.strip().split("\n\n")
    assert "would pass the context of 256" in refusal
    assert answer.split() == words(wanted[: wanted.index(wanted[-1])]).split() != []
