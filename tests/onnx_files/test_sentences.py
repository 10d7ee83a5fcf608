"""Rules with `[text]`, and validation by labels."""

import json
import re
import shutil

import numpy as np
import pytest
from compiling import relative_error
from onnx_models import model
from projects import Folder
from text_models import save, sentence_model, tokenizer

import ipubuild
from ipubuild import cli
from ipubuild.core.errors import BuildError
from ipubuild.ipu.models import rule
from ipubuild.ipu.models.onnx.reference import onnx_runtime

START = 'model = "model"\nonnx = "model.onnx"\nprecision = "fp16"\ntiles = 8\n'
RULE = START + '[shapes]\nb = 2\nt = 8\n[text]\ntokenizer = "tokenizer.json"\n'
POOLED = RULE + 'pooling = "mean"\nnormalize = true\n'
TEXTS = ["w7", "w8 w9 w10 w11 w12 w13", ("w20 w21", "w22"), "", "w30 unknown"]
LONG = "w7 w8 w9 w10 w11 w12 w13"
HEAD = "first = Gather<axis=1>(hidden, #0)   logits = MatMul(first, head:32x3)"


def unpadded(text, made=None):
    """ONNX Runtime's output for one text, at its own length."""
    uncut = tokenizer()
    uncut.no_truncation()
    encoded = uncut.encode(*([text] if isinstance(text, str) else text))
    inputs = {
        "input_ids": encoded.ids,
        "attention_mask": encoded.attention_mask,
        "token_type_ids": encoded.type_ids,
    }
    session = onnx_runtime().InferenceSession((made or sentence_model()).SerializeToString())
    return session.run(None, {name: np.array([each]) for name, each in inputs.items()})[0][0]


def embedding(text):
    mean = unpadded(text).mean(axis=0)
    return mean / np.linalg.norm(mean)


def error(rows, sentences, right=embedding):
    return max(relative_error(row, right(text)) for row, text in zip(rows, sentences, strict=True))


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    folder = Folder(tmp_path_factory.mktemp("sentences"), {"rules/t.toml": POOLED})
    save(folder.root / "model", sentence_model())
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("IPUBUILD_CACHE_DIR", raising=False)
        patch.delenv("IPUBUILD_REMOTE", raising=False)
        assert "over 6 inputs" in folder.doit("validate:t")
    return folder


@pytest.fixture
def project(built, tmp_path):
    return Folder(shutil.copytree(built.root, tmp_path / "project"))


def loaded(project):
    return ipubuild.load(project.root / "build/t/t.ipupkg")


@pytest.mark.parametrize("count", [1, 2, 5])
def test_any_number_of_texts_and_pairs_give_the_embeddings_of_unpadded_ones(built, count):
    with loaded(built) as package:
        assert error(package.texts(iter(TEXTS[:count])), TEXTS[:count]) < 0.005
        assert package.texts([]).shape == (0, 32)


def test_the_first_token_or_every_token(project):
    project.write({"rules/t.toml": RULE + 'pooling = "first"'})
    assert project.build() == {"text", "package"}
    with loaded(project) as package:
        assert error(package.texts(TEXTS), TEXTS, lambda text: unpadded(text)[0]) < 0.005
    project.write({"rules/t.toml": RULE})
    project.build()
    with loaded(project) as package:
        assert relative_error(package.texts(TEXTS)[0, :3], unpadded(TEXTS[0])) < 0.005


def test_a_long_text_is_an_error_unless_the_caller_truncates(built):
    with loaded(built) as package:
        with pytest.raises(BuildError, match=r"has 9 tokens, and the model takes 8\. Pass truncate=True"):
            package.texts(["w7", LONG])
        cut = [LONG.removesuffix(" w13"), ("w30", "w7 w8 w9 w10")]
        assert error(package.texts([LONG, ("w30", LONG)], truncate=True), cut) < 0.005
        with pytest.raises(BuildError, match="a string or a pair"):
            package.texts([("a", "b", "c")])


def test_the_command_line_takes_texts_pairs_and_files(built, tmp_path, capsys):
    def run(*arguments):
        return cli.main(
            ["run", str(built.root / "build/t/t.ipupkg"), *map(str, arguments), "-o", str(output)]
        )

    output, wanted = tmp_path / "out.npy", ["w7", ("", "w22"), "w9"]
    (tmp_path / "a.tsv").write_bytes("w7\r\n\tw22\r\n\r\nw9".encode("utf-8-sig"))
    for arguments in ["--text", "w7", "--pair", "", "w22", "--text", "w9"], [tmp_path / "a.tsv"]:
        assert run(*arguments) == 0
        assert error(np.load(output), wanted) < 0.005
    assert run("--text", LONG) == 2
    assert "has 9 tokens, and the model takes 8. Pass --truncate" in capsys.readouterr().err
    assert run("--text", LONG, "--truncate") == 0


def test_validation_takes_texts_and_pooled_expected_outputs(project):
    files = '[validate]\ninputs = "a.tsv"\nexpected = "a.npy"\n'
    project.write({"rules/t.toml": POOLED + files, "a.tsv": f"w7\nw20\tw22\n{LONG}\n"})
    np.save(project.root / "a.npy", [*map(embedding, ["w7", ("w20", "w22"), LONG.removesuffix(" w13")])])
    said = project.doit("validate:t", status=1)
    assert "at a.tsv:3 has 9 tokens, and the model takes 8. Set text.truncate = true in rules/t.toml" in said
    project.write({"rules/t.toml": POOLED + "truncate = true\n" + files})
    assert "over 3 inputs" in project.doit("validate:t")


def test_labels_may_agree_where_logits_do_not_and_a_failure_shows_both(project):
    made = sentence_model(HEAD, "float[b,3] logits")
    save(project.root / "model", made)
    right = np.array([unpadded(text, made) for text in ("w7", "w8 w9", "w30")])
    judged = RULE + '[validate]\ninputs = "a.txt"\nexpected = "a.npy"\n'

    def validate(expected, settings="", status=1):
        np.save(project.root / "a.npy", expected)
        project.write({"rules/t.toml": judged + settings, "a.txt": "w7\nw8 w9\nw30\n"})
        return project.doit("validate:t", status=status)

    said = validate(right * [[1], [3], [1]])
    assert re.search(
        rf"For a.txt\[1\] 'w8 w9', logits is \[.*\], and should be \[{3 * right[1, 0]:.5g}, ", said
    )
    assert "Every label agrees" in said
    assert "3 of 3 labels agree" in validate(right * [[1], [3], [1]], 'metric = "top1"', status=0)
    said = validate(right * [[1], [1], [-1]], 'metric = "top1"')
    assert f"'w30', logits has the label {right[2].argmax()}, and should have {right[2].argmin()}." in said
    assert "2 of 3" in validate(right * [[1], [1], [-1]], 'metric = "top1"\nmin_agreement = 0.66', status=0)
    assert "3 of 3" in validate(right * 3, 'metric = "top1"\nmax_error = 0.01')


def test_diagnose_ranks_the_product_that_fp8_harms_and_its_entries_mend_it(project):
    """What `up` makes is large, and nearly all of it cancels in `down`."""
    random = np.random.default_rng(0)
    shared, down = random.normal(size=(32, 1)) * 3, random.normal(size=(48, 32)) / 6
    weights = {"wup": np.eye(32, 48) + shared, "wdown": down - down.mean(axis=0)}
    made = sentence_model(
        HEAD, "float[b,3] logits", **{name: each.astype("f4") for name, each in weights.items()}
    )
    save(project.root / "model", made)
    files = '[calibrate]\ninputs = "a.txt"\n[validate]\ninputs = "a.txt"\n'
    project.write({"rules/t.toml": RULE.replace("fp16", "fp8") + files, "a.txt": "w7\nw8 w9\nw30 w31\nw12\n"})
    worst = re.search(r"relative error \S+ on (.*?) \(", project.doit("calibrate:t", "validate:t", status=1))[
        1
    ]
    said = project.doit("diagnose:t", status=1)
    assert f"one operator at a time: {worst}" in said
    recipe = re.search(r'\{"plans".*?\n\}\}', said, re.DOTALL)[0]
    assert json.loads(recipe)["plans"] == {"down": {"precision": "fp16"}}
    project.write({"rules/t.recipe.json": recipe})
    project.doit("validate:t")


@pytest.mark.parametrize(
    ("files", "complaint"),
    [
        ({"model/tokenizer.json": "{}"}, "tokenizer.json: the tokenizer cannot be used"),
        ({"model/tokenizer.json": "version https://git-lfs"}, "is a Git LFS pointer"),
        ({"rules/t.toml": RULE.replace("tokenizer.json", "none.json")}, "none.json"),
    ],
)
def test_a_faulty_tokenizer_is_named(project, files, complaint):
    project.write(files)
    assert complaint in project.doit("build:t", status=1)


@pytest.mark.parametrize(
    ("made", "complaint"),
    [
        (
            sentence_model(HEAD, "float[b,3] logits"),
            "text.pooling needs an output with a vector for each token",
        ),
        (model("(float[b,t,32] x) => (float y)", "y = MatMul(x, w:32x32)"), "The graph takes x [2, 8, 32]"),
        (
            model("(int64[b,t] ids) => (float y)", "x = Gather(e:40x32, ids)  y = MatMul(x, w:32x1)"),
            "needs vectors",
        ),
    ],
)
def test_a_model_that_does_not_suit_its_table_is_refused(project, made, complaint):
    save(project.root / "model", made)
    assert complaint in project.doit("build:t", status=1)


def test_attention_that_would_see_the_padding_is_refused_unless_it_should(project):
    body = "x = Gather(e:40x32, ids)  k = Transpose<perm=[0,2,1]>(x)  s = MatMul(x, k)"
    body += "  p = Softmax(s)  y = MatMul(p, x)"
    save(project.root / "model", model("(int64[b,t] ids) => (float y)", body))
    assert "padding would change its results" in project.doit("build:t", status=1)
    project.write({"rules/t.toml": POOLED + "unmasked = true"})
    assert "warning" not in project.doit("validate:t")


def test_positions_start_where_the_rule_says_if_they_may_not_start_at_zero(project):
    inputs, places = "int64[b,t] ids, int64[b,t] mask, int64[b,t] position_ids", np.eye(16, dtype="f4")
    made = model(f"({inputs}) => (float y)", "y = Gather(places, position_ids)", places=places)
    save(project.root / "model", made, config={"pad_token_id": 1})
    assert "Set text.first_position" in project.doit("build:t", status=1)
    project.write({"rules/t.toml": RULE + "first_position = 2"})
    project.build()
    with loaded(project) as package:
        assert package.texts("w7")[0, :3].argmax(axis=1).tolist() == [2, 3, 4]


@pytest.mark.parametrize(
    ("entries", "complaint"),
    [
        ({"text": {}}, "text.tokenizer is missing"),
        ({"text": {"tokenizer": "t", "pooling": "max"}}, "must be 'mean' or 'first'"),
        ({"text": {"tokenizer": "t"}, "image": {}}, r"image cannot be used with \[text\]"),
        ({"text": {"tokenizer": "../t"}, "model": "a/b"}, "inside that repository"),
        ({"generate": {}}, "generate.context is missing"),
        ({"generate": {"context": 1}}, "it must be from 2 to"),
        ({"generate": {"context": 8}, "shapes": {"b": 1}}, r"shapes cannot be used with \[generate\]"),
        ({"validate": {"metric": "top5"}}, "must be 'cosine' or 'top1'"),
        ({"validate": {"min_agreement": 0.5}}, 'needs metric = "top1"'),
        ({"validate": {"metric": "top1", "min_agreement": 95}}, "at most 1"),
    ],
)
def test_a_bad_rule_is_refused(tmp_path, entries, complaint):
    with pytest.raises(BuildError, match=complaint):
        rule.parse("t", {"onnx": "m.onnx", "precision": "fp16"} | entries, tmp_path)


def test_two_inputs_that_would_get_the_same_mask_are_refused(project):
    inputs = "int64[b,t] ids, int64[b,t] attention_mask, int64[b,t] global_attention_mask"
    save(project.root / "model", model(f"({inputs}) => (float y)", "y = Gather(e:40x32, ids)"))
    assert "and global_attention_mask [2, 8]" in project.doit("build:t", status=1)


def test_a_row_that_is_all_padding_is_compared_whole(project):
    project.write({"rules/t.toml": RULE + '[validate]\ninputs = "a.npz"'})
    ids = np.arange(16).reshape(2, 8)
    np.savez(project.root / "a.npz", input_ids=ids, attention_mask=ids < 5, token_type_ids=0 * ids)
    assert "over 2 inputs" in project.doit("validate:t")
