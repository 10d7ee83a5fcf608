"""Model targets, through the real doit command."""

import json
import re
from dataclasses import replace

import numpy as np
import pytest
from checkpoints import save_headless_vit, save_picture, save_siglip, save_vit, siglip_tensors, tensors_of
from projects import Folder
from safetensors.numpy import save_file

from ipubuild import cli
from ipubuild.core.errors import BuildError
from ipubuild.init import init
from ipubuild.ipu.models.architectures import mlp
from ipubuild.ipu.tasks import dump

PICTURES = '[calibrate]\ninputs = "pictures/*"\n[validate]\ninputs = "pictures/*"\n'
OWN_GRAPH = """
    from ipubuild.graph import GraphBuilder, Tensor

    def graph(width: int):
        builder = GraphBuilder()
        x, y = builder.input("x", (5, width)), builder.input("y", (width,))
        weight = builder.parameter("w", (21, width), Tensor("layers.0.up.weight", (21, width)))
        total = builder.add("total", x, y)
        return builder.finish(builder.gemm("product", total, weight), total)
"""


def package(folder, target):
    return (folder.root / f"build/{target}/{target}.ipupkg").read_bytes()


def pictures(project):
    return [save_picture(project.root / f"pictures/{seed} é.png", seed) for seed in range(3)]


def test_a_second_build_runs_nothing(project):
    assert "build/vit/ is up to date" in project.doit("build:vit")
    assert {row["outcome"] for row in project.rows.values()} == {"local"}


def test_a_cold_build_elsewhere_of_rules_saved_on_windows_gives_the_same_bytes(built, tmp_path):
    list(init(tmp_path / "là bas"))
    other = Folder(tmp_path / "là bas")
    for name in ("rules/vit.toml", "rules/vit.scales.json", "rules/vit.means.json", "cache/policy.toml"):
        text = other.read(name).replace('"fp8"', '"FP8"')
        (other.root / name).write_text(text, "utf-8-sig", newline="\r\n")
    other.doit("build:vit", TZ="Asia/Tokyo", PYTHONHASHSEED="7")
    assert other.ran() == built.rows.keys()
    assert package(other, "vit") == package(built, "vit")


def test_every_stage_can_be_dumped(project):
    expected = {
        "source": "tensors/head.probe  {",
        "graph": "repeat encoder x3",
        "centre": "= subtract(encoder.norm2.bias, encoder.norm2~centred.mean)",
        "plan": "= gemm_fp8(",
        "expand": "receivers each",
        "kernel": "gemm_fp8  ",
        "link": "code_elements  2",
        "place": "0x5c000..0x64000  code",
        "schedule": "modelled cycles",
        "weights": "encoder.2  ",
        "leaner": "",
        "package": "tiles    64",
        "calibrate": '"encoder.up": ',
        "reference": " bytes  ",
        "validate": '"lowest_cosine": 0.99',
    }
    printed = []
    with project.open() as context:

        def dumped(stage):
            dump.run(replace(context, variables={"stage": stage}, say=printed.append, target_name="vit"))
            return printed.pop()

        for node in context.project.target("vit").nodes():
            assert expected[node.name.removeprefix("vit/")] in dumped(node.name)
        assert dumped("mid") == dumped("plan") == dumped("plan/donate") != dumped("plan/lower")
        assert "= bias_gelu(" in dumped("plan/bias_gelu") and "= bias_gelu(" not in dumped("plan/fold")
        with pytest.raises(
            BuildError, match=r"no pass 'flod'\. Its passes are fold, bias_gelu, split, lower"
        ):
            dumped("plan/flod")
        assert f"encoder.1  {dumped('weights/encoder.1')}" in dumped("weights")
        with pytest.raises(BuildError, match="Did you mean 'gemm'"):
            dumped("kernel/gem")
    assert expected["graph"] in project.doit("dump:vit", "stage=graph")
    assert "S is one of graph, centre, plan" in project.doit("dump:vit", status=1)


def test_a_siglip_folder_in_fp8_is_calibrated_then_built_and_run(project):
    save_siglip(project.root / "mes poids", shards=2)
    files = pictures(project)
    project.write({"rules/t.toml": 'model = "mes poids"\nprecision = "fp8"\ntiles = 12\n' + PICTURES})
    assert "Run calibrate:t" in project.doit("build:t", status=1)
    assert not (project.root / "build/t").exists()
    assert "t/validate: passed" in project.doit("calibrate:t", "build:t", "validate:t")
    assert json.loads(project.read("rules/t.scales.json"))["inputs"][0] == "pictures/0 é.png"
    output = project.root / "out.npy"
    assert cli.main(list(map(str, ["run", project.root / "build/t/t.ipupkg", *files, "-o", output]))) == 0
    assert np.load(output).shape == (3, 36)


@pytest.mark.parametrize("save", [save_siglip, save_vit, save_headless_vit])
def test_a_folder_in_fp16_agrees_with_fp32(project, save):
    save(project.root / "weights")
    pictures(project)
    rule = 'model = "weights"\nprecision = "fp16"\ntiles = 7\nbatch = 2\n'
    project.write({"rules/t.toml": rule + PICTURES})
    assert re.search(r"lowest cosine (0\.9999|1\.0).* over 3 inputs", project.doit("validate:t"))


def test_tensors_that_the_config_leaves_out_are_pointed_out(project):
    save_siglip(project.root / "weights", siglip_tensors(), num_hidden_layers=1)
    project.write({"rules/t.toml": 'model = "weights"\nprecision = "fp16"\n'})
    assert "leaves 16 of the tower's tensors unused, such as encoder.layers.1." in project.doit("t/graph")


def test_an_unmerged_lora_is_a_warning_that_a_hit_repeats(project):
    layer = "encoder.layers.0.self_attn.q_proj.lora_A.weight"
    adapters = {f"base_model.{tower}_model.{layer}": np.ones((2, 36), "f") for tower in ("vision", "text")}
    save_siglip(project.root / "weights", siglip_tensors() | adapters)
    project.write({"rules/t.toml": 'model = "weights"\nprecision = "fp16"\ntiles = 7\n'})
    for _ in range(2):
        assert re.search(r"warning: t/graph: .* 1 of the tower's .* Merge the LoRA", project.doit("build:t"))
    assert not project.ran()


def test_a_failed_verdict_stands(project):
    project.write({"rules/vit.toml": project.read("rules/vit.toml") + "[validate]\nmin_cosine = 0.9999\n"})
    assert "vit/validate: FAILED" in project.doit("validate:vit", status=1)
    assert "stands" in project.doit("validate:vit", status=1)
    assert not project.ran()


def test_a_graph_of_ones_own_with_saved_weights(project):
    tensors = tensors_of(mlp.graph(tokens=1, width=19, hidden=21, layers=1))
    (project.root / "weights").mkdir()
    save_file(tensors, project.root / "weights/any name.safetensors")
    rule = 'graph = "own:graph"\nweights = "weights"\nprecision = "fp16"\ntiles = 4\nconfig.width = 19\n'
    project.write({"own.py": OWN_GRAPH, "rules/t.toml": rule})
    project.doit("build:t")
    x, y = np.linspace(-1, 1, 95).reshape(5, 19), np.linspace(0, 1, 19)
    np.savez(project.root / "in.npz", x=x, y=y)
    files = [str(project.root / name) for name in ("build/t/t.ipupkg", "in.npz", "out.npz")]
    assert cli.main(["run", files[0], files[1], "-o", files[2]]) == 0
    product = (x + y) @ tensors["layers.0.up.weight"].T
    np.testing.assert_allclose(np.load(files[2])["product"], product, atol=0.01)

    project.write({"own.py": OWN_GRAPH + "\n    UNUSED = 1\n"})
    project.doit("build:t")
    assert project.ran() == {"graph"}


def test_a_model_that_cannot_fit_says_why_and_leaves_nothing(project):
    project.write({"rules/mlp.toml": project.read("rules/mlp.toml").replace("352", "35200")})
    printed = project.doit("build:mlp", status=1)
    assert re.search(
        r"does not fit: it needs at least [\d,]+ B, and its tiles have [\d,]+ B available", printed
    )
    assert "Try more tiles" in printed
    assert not list(project.root.glob("build/*mlp*"))


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ('{"plans": {"encoder.up": {}, "encoder.up": {}}}', "mine.json has the key 'encoder.up' twice"),
        ('{"plan": {}}', "mine.json: unknown key plan. Did you mean 'plans'?"),
        ('{"packing_rows": NaN}', "packing_rows"),
    ],
)
def test_a_faulty_recipe_is_named(project, text, complaint):
    project.write({"mine.json": text})
    assert complaint in project.doit("build:vit", "recipe=mine.json", status=1)
