import tomllib

import pytest

from ipubuild.core.errors import BuildError
from ipubuild.ipu.models import rule, saved
from ipubuild.ipu.models.architectures import mlp, siglip
from ipubuild.ipu.models.inputs import patterns
from ipubuild.ipu.stages import graph

HUB = 'model = "acme/tiny"\nprecision = "fp8"\n'
GRAPH = 'graph = "mlp"\nprecision = "fp8"\n'


def parse(text, root):
    return rule.parse("t", tomllib.loads(text), root)


def test_defaults_and_spelling(tmp_path):
    parsed = parse('model = " acme/tiny"\nprecision = "FP8"', tmp_path)
    assert parsed == parse(HUB + "batch = 1\ntiles = 1472\n[validate]\nmin_cosine = 0.99", tmp_path)
    assert parsed.model == rule.HubModel("acme/tiny", "main")


def test_a_folder_that_exists_comes_before_a_hub_id(tmp_path):
    (tmp_path / "acme" / "tiny").mkdir(parents=True)
    assert parse(HUB, tmp_path).model == tmp_path / "acme" / "tiny"


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        (HUB + "tile = 4", "unknown key 'tile'. Did you mean 'tiles'?"),
        (HUB + "TILES = 4", "Did you mean 'tiles'?"),
        (HUB + "[validate]\nmin_cos = 1", "unknown key 'validate.min_cos'. Did you mean 'min_cosine'?"),
        (HUB + 'tiles = "64"', "tiles must be a whole number, not '64'"),
        (HUB + "batch = true", "batch must be a whole number, not True"),
        (HUB + "tiles = 1473", "tiles is 1473; it must be from 1 to 1472"),
        (HUB + 'part = "audio"', "it must be 'vision' or 'text'"),
        (GRAPH + 'part = "text"', "part cannot be used with graph"),
        (GRAPH + 'revision = "main"', "revision cannot be used with graph"),
        (HUB + "batch = 0", "batch is 0"),
        (HUB + "seed = 1", "seed cannot be used with model"),
        (HUB + "[validate]\nmin_cosine = nan", "validate.min_cosine must be above 0"),
        (HUB + "[validate]\ninputs = []", "validate.inputs is empty"),
        ('model = "a/b"', "precision is missing"),
        ('model = "a/b"\nprecision = "bf16"', "must be 'fp8' or 'fp16'"),
        ('precision = "fp8"', "it needs a model, a graph, an onnx file or"),
        ('graph = "mpl"\nprecision = "fp8"', "Did you mean 'mlp'?"),
        (GRAPH + 'seed = 1\nweights = "w"', "seed cannot be used with weights"),
        (GRAPH + "[config]\nwhen = 2020-01-01", "config cannot hold dates"),
    ],
)
def test_a_fault_names_the_file_and_the_key(tmp_path, text, complaint):
    with pytest.raises(BuildError, match=r"^rules/t\.toml: ") as caught:
        parse(text, tmp_path)
    assert complaint in str(caught.value)


@pytest.mark.parametrize(
    ("function", "config", "complaint"),
    [
        (mlp.graph, {"token": 1}, "unknown key 'config.token'. Did you mean 'tokens'?"),
        (mlp.graph, {"tokens": 1}, "config.width is missing"),
        (mlp.graph, {"tokens": 1.5}, "config.tokens must be a whole number"),
        (siglip.graph, {"hiden_size": 8}, "Did you mean 'hidden_size'?"),
        (lambda: None, {}, "returned None"),
    ],
)
def test_a_graphs_config_is_checked_against_its_function(function, config, complaint):
    with pytest.raises(BuildError, match=r"^rules/t\.toml: ") as caught:
        graph.build(function, config, None, "rules/t.toml")
    assert complaint in str(caught.value)


def test_inputs_are_globs_or_literal_names(tmp_path):
    for name in ("a.png", "b.png", "c [1].jpg"):
        (tmp_path / name).touch()
    named = parse(
        HUB + '[validate]\ninputs = ["*.png", "c [1].jpg"]\n[calibrate]\ninputs = "*.gif"', tmp_path
    )
    assert sorted(patterns.for_validation(named)) == ["a.png", "b.png", "c [1].jpg"]
    with pytest.raises(BuildError, match=r"calibrate\.inputs: no file matches '\*\.gif'"):
        patterns.for_calibration(named)


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ('{"version": 3, "scales": {}}', "version is 3"),
        ('{"version": 1, "scales": {"up": 16}}', "scales.up is 16; it must be from -16 to 15"),
        ('{"version": 1, "scales": {"up": null}}', "scales.up must be a whole number, not None"),
        ('{"version": 1, "scale": {}}', "Did you mean 'scales'"),
    ],
)
def test_saved_scales_are_checked(tmp_path, text, complaint):
    (tmp_path / "rules").mkdir()
    (tmp_path / "rules" / "t.scales.json").write_text(text)
    with pytest.raises(BuildError, match=complaint):
        saved.scales(parse(HUB, tmp_path))
