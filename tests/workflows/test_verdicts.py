"""What `validate:T` lets pass and what it says, and the warnings of builds and runs."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
from checkpoints import save_picture
from safetensors.numpy import save_file

import ipubuild
from ipubuild import cli
from ipubuild.ipu.compiler import ops
from ipubuild.ipu.compiler.graph.ir import Apply
from ipubuild.ipu.models.architectures import operators
from ipubuild.ipu.sim.settings import instruction_sets

NET = """
    from ipubuild.graph import GraphBuilder

    def graph():
        b = GraphBuilder()
        return b.finish(file=b.gemm("fc", b.input("x", (2, 64)), b.parameter("w", (64, 64))))
"""
RANDOM = np.random.default_rng(0)
WEIGHT, X = RANDOM.normal(0, 0.1, (64, 64)), RANDOM.uniform(-1, 1, (6, 64))


def own(project, precision, more="", weight=WEIGHT):
    rule = f'graph = "net:graph"\nweights = "w"\nprecision = "{precision}"\ntiles = 2\n{more}'
    project.write({"net.py": NET, "rules/t.toml": rule, "w/.keep": ""})
    save_file({"w": weight.astype("f4")}, project.root / "w/model.safetensors")


def package(project):
    return (project.root / "build/t/t.ipupkg").read_bytes()


def test_scales_for_other_weights_warn_in_every_build_and_fail_by_size_alone(project):
    own(project, "fp8")
    printed = project.doit("calibrate:t", "validate:t")
    assert "were calibrated on seeded noise" in printed
    assert "were judged on seeded noise" in printed
    assert "other weights" not in printed
    first = package(project)

    own(project, "fp8", weight=np.sign(WEIGHT) * 1000)
    printed = project.doit("validate:t", status=1)
    assert re.search(r"lowest cosine 0\.99\d+ .* relative error 0\.[5-9].*\(at most 0\.1556 allowed", printed)
    assert package(project) != first  # It delivers what it judged, even a failure.
    for _ in "ab":
        assert "warning: t/package: its FP8 scales were measured on other weights" in project.doit("build:t")
    assert not project.ran()

    scales = json.loads(project.read("rules/t.scales.json"))
    project.write({"rules/t.scales.json": json.dumps({"version": 1, "scales": scales["scales"]})})
    assert "warning" not in project.doit("build:t")
    assert "other weights" not in project.doit("calibrate:t", "validate:t")


def test_seeded_weights_may_be_judged_on_noise(project):
    assert "noise" not in project.doit("validate:mlp")


def test_expected_outputs_take_the_place_of_our_own_evaluation(project):
    def save(**arrays):
        for name, array in arrays.items():
            np.save(project.root / f"{name}.npy", array)

    own(project, "fp16", '[validate]\ninputs = ["z.npy", "a.npy"]\nexpected = "y*.npy"\n')
    right = X @ WEIGHT.T
    save(z=X[:4], a=X[4:], y1=right[:4], y2=right[4:, None])
    printed = project.doit("validate:t")
    assert "over 3 inputs, against validate.expected" in printed
    assert "noise" not in printed

    save(y1=right[:4] * [[1], [1], [1], [1.02]])
    assert "largest relative error 0.01" in (printed := project.doit("validate:t", status=1))
    assert "on z.npy[1] (at most 0.01556 allowed)" in printed
    project.write({"rules/t.toml": project.read("rules/t.toml") + "max_relative_error = 0.03\n"})
    project.doit("validate:t")

    for wrong, complaint in (
        (right[:4].T, "holds [64, 4] for file, and z.npy gives [4, 64]"),
        (right[:4] * np.inf, "NaN"),
    ):
        save(y1=wrong)
        assert complaint in project.doit("validate:t", status=1)
    save(y3=right)
    assert "names 3 files, and validate.inputs 2" in project.doit("validate:t", status=1)


def test_expected_outputs_for_images_are_what_run_writes_whatever_the_batch(project):
    for seed in range(3):
        save_picture(project.root / f"pictures/{seed}.png", seed)
        words = ["run", project.root / "build/vit/vit.ipupkg", project.root / f"pictures/{seed}.png", "-o"]
        assert cli.main(list(map(str, [*words, project.root / f"pictures/{seed}.npy"]))) == 0
    checks = '[validate]\ninputs = "pictures/*.png"\nexpected = "pictures/*.npy"\n'
    project.write({"rules/vit.toml": "batch = 2\n" + project.read("rules/vit.toml") + checks})
    project.doit("validate:vit")
    (project.root / "pictures/0.npy").rename(project.root / "pictures/3.npy")
    project.doit("validate:vit", status=1)


def test_run_saves_any_name_and_writes_nothing_after_an_overflow(project, capsys):
    own(project, "fp16", weight=np.eye(64) * 1000)
    project.doit("build:t")
    given, written = project.root / "x.npy", project.root / "y.npz"
    words = ["run", project.root / "build/t/t.ipupkg", given, "-o", written, "--refill"]
    for value, status, complaint in (1, 0, ""), (100, 2, "ipubuild: fc overflows"):
        np.save(given, np.eye(2, 64) * value)
        assert cli.main(list(map(str, words))) == status
        assert capsys.readouterr().err.partition(": it")[0] == complaint
        assert np.load(written)["file"][0, 0] == 1000


def test_run_warns_of_outputs_that_are_not_finite(project, capsys):
    own(project, "fp16")
    inverse = 'inverse=b.divide("inverse", 1, b.input("x", (2, 64))))'
    project.write({"net.py": NET.partition("file=")[0] + inverse})
    project.doit("build:t")
    np.save(given := project.root / "x.npy", 1 - np.eye(2, 64))
    words = ["run", project.root / "build/t/t.ipupkg", given, "-o", project.root / "y.npz"]
    assert cli.main(list(map(str, words))) == 0
    assert "warning: 2 of the 128 values of inverse are NaN or infinite" in capsys.readouterr().err


def test_the_shipped_rule_uses_every_operator_and_kernel_file_and_diff_names_a_changed_kernel(
    project, capsys
):
    assert {node.op for node in operators.graph().operations() if isinstance(node, Apply)} == set(ops.names())
    source = Path(ipubuild.__file__).parent
    project.copy_source()
    project.doit("validate:operators", "diagnose:operators")
    keys = "".join(file.read_text() for file in (project.store / "records/kernel").iterdir())
    assert [file.name for file in source.glob("kernels/*.[ch]") if file.name not in keys] == []

    built = project.root / "build/operators/operators.ipupkg"
    before = built.rename(project.root / "before.ipupkg")
    project.write(
        {
            "ipubuild/ipu/kernels/stack.c": project.read("ipubuild/ipu/kernels/stack.c").replace(
                "all + x", "all - x"
            )
        }
    )
    project.doit("build:operators")
    sums, maxima = ["stack", "stack_fp32"], ["stack_maximum", "stack_maximum_fp32"]
    assert project.ran() == {"link", "package", *(f"kernel/{name}" for name in [*sums, *maxima])}
    assert cli.main(["diff", str(before), str(built)]) == 1
    assert re.findall(r"kernel (\w+): its code differs", capsys.readouterr().out) == sums


@pytest.mark.parametrize(
    ("edited", "ran"),
    [("plan/lower/walk.py", {"plan"}), ("ops/tanh.py", {"graph", "plan", "reference", "validate"})],
)
def test_a_verdict_outlasts_a_refactor_of_the_planner_and_not_one_of_an_operator(project, edited, ran):
    own(project, "fp16")
    project.copy_source()
    project.doit("validate:t")
    name = f"ipubuild/ipu/compiler/{edited}"
    project.write({name: project.read(name) + "\n_UNUSED = 1\n"})
    project.doit("validate:t")
    assert project.ran() == ran


def test_the_simulators_settings_reach_validation_and_are_not_in_its_key(project, monkeypatch):
    own(project, "fp16")
    monkeypatch.setenv("IPUBUILD_SIM_THREADS", "none")
    assert "IPUBUILD_SIM_THREADS is 'none'" in project.doit("validate:t", status=1)
    monkeypatch.setenv("IPUBUILD_SIM_THREADS", "3")
    monkeypatch.setenv("IPUBUILD_SIM_CPU", [*instruction_sets(), "wasm"][0])
    assert "run   t/validate" in project.doit("validate:t")
    monkeypatch.setenv("IPUBUILD_SIM_CPU", "baseline")
    assert "run   t/validate" not in project.doit("validate:t")
