"""The means file beside a rule, through the real doit command."""

import json
import re
from base64 import b64decode

import numpy as np
import pytest
from checkpoints import save_picture, save_siglip, siglip_tensors
from safetensors.numpy import save_file

from ipubuild.core.errors import BuildError
from ipubuild.core.events import StageFailed
from ipubuild.ipu.models import means_file

MEANS, SCALES = "rules/vit.means.json", "rules/vit.scales.json"
OFFSET = """
    from ipubuild.graph import GraphBuilder

    def graph():
        b = GraphBuilder()
        x = b.add("operand", b.input("x", (16, 64)), b.parameter("offset", (64,)))
        return b.finish(b.add("y", b.gemm("fc", x, b.parameter("w", (64, 64))), b.parameter("b", (64,))))
"""


def edit_means(project, change):
    """As another calibration would have saved them."""
    means, scales = json.loads(project.read(MEANS)), json.loads(project.read(SCALES))
    change(means["means"])
    scales["means"] = means_file.digest_of(means["means"])
    project.write({MEANS: json.dumps(means), SCALES: json.dumps(scales)})


def test_centring_rescues_an_offset_operand_and_goes_when_that_does(project):
    random = np.random.default_rng(0)
    weight, offset = random.normal(0, 0.1, (64, 64)), random.normal(0, 3, 64)

    def save(offset):
        tensors = {"w": weight, "offset": offset, "b": -weight @ offset}
        save_file(tensors, project.root / "w/model.safetensors")

    rule = 'graph = "net:graph"\nweights = "w"\nprecision = "fp8"\ntiles = 2\n'
    project.write({"net.py": OFFSET, "rules/t.toml": rule, "w/.keep": ""})
    save(offset)
    printed = project.doit("calibrate:t", "validate:t", "diagnose:t")
    assert re.search(r"operand +centred: .* -[78]\d\.\d%", printed)
    assert "results agree with FP32" in printed

    scales = json.loads(project.read("rules/t.scales.json"))
    project.write({"rules/t.scales.json": json.dumps({"version": 1, "scales": scales["scales"]})})
    assert "t/validate: FAILED" in project.doit("validate:t", status=1)

    save(0 * offset)
    assert "not centred" in project.doit("calibrate:t", "validate:t")
    assert not (project.root / "rules/t.means.json").exists()
    assert json.loads(project.read("rules/t.scales.json"))["scales"] == scales["scales"]


def test_one_changed_layer_packs_only_that_layer(project):
    tensors = siglip_tensors()
    save_siglip(project.root / "weights", tensors)
    for seed in range(3):
        save_picture(project.root / f"pictures/{seed}.png", seed)
    rule = 'model = "weights"\nprecision = "fp8"\ntiles = 12\n[calibrate]\ninputs = "pictures/*"\n'
    project.write({"rules/t.toml": rule})
    project.doit("calibrate:t", "build:t")
    assert "encoder.norm2" in project.read("rules/t.means.json")
    tensors["vision_model.encoder.layers.1.mlp.fc1.weight"] *= -1
    save_siglip(project.root / "weights", tensors)
    assert project.build() == {"source", "weights/encoder.1", "package"}


def test_one_changed_mean_packs_only_its_layer_and_plans_nothing(project):
    def change(means):
        assert any(b64decode(means["encoder.norm2"][0]))
        means["encoder.norm2"][2] = means["encoder.norm2"][0]

    edit_means(project, change)
    assert project.build("vit") == {"centre", "weights/encoder.2", "package"}


def replace(name, old, new):
    return lambda project: project.write(
        {name: re.sub(old, new, project.read(name), count=1, flags=re.DOTALL)}
    )


FAULTS = {
    "is missing, and rules/vit.scales.json needs it": lambda project: (project.root / MEANS).unlink(),
    "is a Git LFS pointer": replace(MEANS, ".*", "version https://git-lfs.github.com/spec/v1\n"),
    "is not valid JSON": replace(MEANS, "].*", ""),
    "version is 2": replace(MEANS, "1", "2"),
    "damaged, or from another calibration": replace(MEANS, r'\[\s*"....', '["!!!!'),
    "does not have the means that the scales": replace(SCALES, '"means": "', '"means": "0'),
    "has 3 iterations of encoder.*this graph has 2": replace("rules/vit.toml", "layers = 3", "layers = 2"),
    "has 144 channels of encoder.*this graph has 96": replace("rules/vit.toml", "144", "96"),
    "has means for head.norm, which this graph cannot": lambda project: edit_means(
        project, lambda means: means.update({"head.norm": means["encoder.norm1"][:1]})
    ),
}


@pytest.mark.parametrize(("complaint", "damage"), FAULTS.items(), ids=FAULTS)
def test_means_that_do_not_belong_are_refused_though_the_package_is_in_the_store(project, complaint, damage):
    damage(project)
    with pytest.raises((BuildError, StageFailed), match=f"{MEANS}.*{complaint}"):
        project.build("vit")
