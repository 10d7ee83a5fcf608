"""Text towers as targets, `ipubuild.load`, and `ipubuild run` on texts and folders."""

import json
import shutil

import numpy as np
import pytest
from checkpoints import both_towers, save_both_towers, save_picture
from PIL import Image
from projects import Folder

import ipubuild
from ipubuild import BuildError, cli
from ipubuild.ipu.sim import simulate

RULE = 'precision = "fp16"\ntiles = 4\n'
FILES = {
    "rules/text.toml": RULE + 'model = "weights"\npart = "text"\nbatch = 2\n',
    "rules/vision.toml": RULE + 'model = "weights"\nbatch = 2\n',
    "rules/mixed.toml": RULE + 'graph = "own:mixed"\n',
    "rules/planes.toml": RULE
    + 'graph = "own:planes"\nimage = {size = 4, rescale = 1, mean = 0, deviation = 1}',
    "own.py": """
        from ipubuild.graph import GraphBuilder

        def mixed():
            builder = GraphBuilder()
            x, gain = builder.input("x", (2, 3)), builder.input("gain", (1,))
            keep = builder.input("keep", (2, 3), integer=True)
            return builder.finish(builder.multiply("scaled", x, gain), builder.multiply("kept", x, keep))

        def planes():
            builder = GraphBuilder()
            doubled = builder.multiply("doubled", builder.input("pixel_values", (1, 3, 4, 4)), 2.0)
            return builder.finish(builder.reshape("planes", doubled, (3, 16)))
    """,
}
GOOD = {"x": [[1, 2, 3], [4, 5, 6]], "gain": 0.5, "keep": np.eye(2, 3, dtype=bool)}


@pytest.fixture(scope="module")
def made(built, tmp_path_factory):
    folder = Folder(shutil.copytree(built.root, tmp_path_factory.mktemp("loading") / "project"), FILES)
    save_both_towers(folder.root / "weights")
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("IPUBUILD_CACHE_DIR", raising=False)
        patch.delenv("IPUBUILD_REMOTE", raising=False)
        folder.doit("build:text", "build:vision", "build:mixed", "build:planes")
    return folder


@pytest.fixture
def project(made, tmp_path):
    return Folder(shutil.copytree(made.root, tmp_path / "project"))


@pytest.fixture
def devices(monkeypatch):
    """Has an entry for each time that weights are loaded."""
    loaded, device = [], simulate.Device
    monkeypatch.setattr(simulate, "Device", lambda *given: loaded.append(1) or device(*given))
    return loaded


def package(folder, target):
    return folder.root / f"build/{target}/{target}.ipupkg"


def run(*arguments):
    return cli.main(["run", *map(str, arguments)])


def test_a_text_tower_is_calibrated_and_validated_on_sentences(project):
    assert "over 6 inputs" in (printed := project.doit("validate:text"))
    assert "noise" not in printed
    named = '[calibrate]\ninputs = "s.txt"\n[validate]\ninputs = "s.txt"\n'
    rule = FILES["rules/text.toml"].replace("fp16", "fp8") + named
    project.write({"rules/text.toml": rule, "s.txt": "a cat\n\na dog\ncafé\n"})
    assert "over 3 inputs" in project.doit("calibrate:text", "validate:text")
    assert json.loads(project.read("rules/text.scales.json"))["inputs"] == ["s.txt"]


def test_packages_of_any_batch_share_one_reference(project):
    assert "over 6 inputs" in project.doit("validate:text")
    assert "reference" in project.ran()
    for settings in "batch = 1", "batch = 4", "batch = 2\ntiles = 5":
        rule = f'precision = "fp16"\nmodel = "weights"\npart = "text"\n{settings}\n'
        project.write({"rules/text.toml": rule + "tiles = 4" * ("tiles" not in rule)})
        assert "over 6 inputs" in project.doit("validate:text")
        assert project.ran() & {"reference", "validate"} == {"validate"}


def test_each_tower_is_rebuilt_only_for_what_is_its_own(project):
    def ran(changes=(), **settings):
        tensors.update({name: tensors[name] + 1 for name in changes})
        save_both_towers(project.root / "weights", tensors, **settings)
        return [project.build(target) for target in ("text", "vision")]

    tensors = both_towers()
    assert ran(["text_model.head.bias"]) == [{"source", "weights/shared", "package"}, set()]
    assert ran(["vision_model.head.probe"]) == [set(), {"source", "weights/folded", "package"}]
    assert ran(["logit_bias"]) == [{"describe", "package"}, set()]
    assert ran(pad_token="<pad>") == [{"describe", "package"}, set()]
    before = shutil.copy(package(project, "text"), project.root / "before.ipupkg")
    project.write({"weights/tokenizer.json": project.read("weights/tokenizer.json").replace("cat", "cow")})
    assert [project.build("text"), project.build("vision")] == [{"describe", "package"}, set()]
    assert cli.main(["diff", str(before), str(package(project, "text"))]) == 1


def test_texts_give_a_row_each_and_the_weights_are_loaded_once(made, devices, tmp_path):
    with ipubuild.load(str(package(made, "text"))) as model:
        assert (model.logit_scale, model.logit_bias) == (4.5, -12)
        by_ids = model.run({"input_ids": [[3, 4, 1, 1, 1, 1], [3, 5, 1, 1, 1, 1]]})["embedding"][:, 0]
        assert (model.texts("a dog") == by_ids[1:]).all()
        assert len(devices) == 1
        rows = model.texts(["a dog", "A cat!", "a dog"])
        assert (rows == by_ids[[1, 0, 1]]).all() and (rows[0] != rows[1]).any()
        assert model.texts([]).shape == (0, 36)
        with pytest.raises(BuildError, match=r"takes no images\. Use texts"):
            model.images(["cat.jpg"])
    with pytest.raises(BuildError, match="was closed"):
        model.texts(["a dog"])
    assert run(package(made, "text"), "--text", "a dog", "a cat", "a dog", "-o", tmp_path / "out.npy") == 0
    assert (np.load(tmp_path / "out.npy") == rows).all()


@pytest.mark.parametrize("token", [12, -1])
def test_a_token_id_out_of_range_is_refused_before_any_run(made, devices, tmp_path, capsys, token):
    np.savez(tmp_path / "ids.npz", input_ids=[[1] * 6] * 4 + [[token] * 6])
    assert run(package(made, "text"), tmp_path / "ids.npz", "-o", tmp_path / "out.npy") == 2
    assert f"input_ids holds {token}" in capsys.readouterr().err
    assert not devices


def test_a_folder_gives_its_images_in_order_of_name(made, tmp_path, capsys):
    files = [save_picture(tmp_path / "in" / name, at) for at, name in enumerate(["a.PNG", "b.bmp", "c.png"])]
    for name in "notes.txt", "._a.png":
        (tmp_path / "in" / name).write_text("no image")
    assert run(package(made, "vision"), "-o", tmp_path / "out.npy", tmp_path / "in") == 0
    assert capsys.readouterr().err.endswith("as not images: notes.txt\n")
    with ipubuild.load(package(made, "vision")) as model, Image.open(files[1]) as opened:
        rows = model.images([files[0], opened, str(files[2])])
        assert model.logit_scale is None
    assert rows.shape == (3, 36)
    assert (np.load(tmp_path / "out.npy") == rows).all()


def test_an_unreadable_image_is_named_before_any_run(made, devices, tmp_path, capsys):
    files = [save_picture(tmp_path / f"in/{seed}.png", seed) for seed in range(5)]
    files[4].write_bytes(files[4].read_bytes()[:200])
    assert run(package(made, "vision"), tmp_path / "in", "-o", tmp_path / "out.npy") == 2
    assert "4.png cannot be read" in capsys.readouterr().err
    with ipubuild.load(package(made, "vision")) as model, pytest.raises(BuildError, match=r"4\.png cannot"):
        model.images(files)
    assert not devices


@pytest.mark.parametrize(
    ("inputs", "complaint"),
    [
        ([], "either INPUT files or --text"),
        (["--text", "a cat"], "has no tokenizer"),
        (["."], "has no images"),
    ],
)
def test_run_says_what_it_cannot_take(made, tmp_path, monkeypatch, capsys, inputs, complaint):
    monkeypatch.chdir(tmp_path)
    assert run(package(made, "vision"), *inputs, "-o", "out.npy") == 2
    assert complaint in capsys.readouterr().err


def test_whole_images_go_in_and_an_output_that_has_no_batch_axis_comes_out_whole(made, tmp_path):
    files = [save_picture(tmp_path / f"{seed}.png", seed, (4, 4, 3)) for seed in range(2)]
    assert run(package(made, "planes"), *files, "-o", tmp_path / "out.npy") == 0
    planes = [2.0 * np.asarray(Image.open(file)).reshape(16, 3).T for file in files]
    assert np.load(tmp_path / "out.npy").tolist() == np.array(planes).tolist()


def test_run_takes_lists_numbers_booleans_and_an_empty_cache(made):
    with ipubuild.load(package(made, "mixed")) as model:
        outputs = {
            name: array.tolist() for name, array in model.run(GOOD | {"past": np.ones((2, 0))}).items()
        }
    assert outputs == {"scaled": [[0.5, 1, 1.5], [2, 2.5, 3]], "kept": [[1, 0, 0], [0, 5, 0]]}


@pytest.mark.parametrize(
    ("inputs", "complaint"),
    [
        (GOOD | {"gains": 1}, "has no input 'gains'. Did you mean 'gain'?"),
        ({"x": GOOD["x"]}, "also needs the input gain and keep"),
        (GOOD | {"x": np.zeros((3, 2))}, "x is [3, 2]; the package takes [2, 3]"),
        (GOOD | {"x": [[1, 2, 3], [4]]}, "x is not an array"),
        (GOOD | {"gain": np.nan}, "gain holds a NaN"),
        (GOOD | {"gain": "1"}, "it takes real numbers"),
        (GOOD | {"keep": np.full((2, 3), 0.5)}, "keep takes integers"),
        (np.zeros((2, 3)), "run takes a dict"),
    ],
)
def test_a_wrong_input_is_named(made, inputs, complaint):
    with ipubuild.load(package(made, "mixed")) as model, pytest.raises(BuildError) as caught:
        model.run(inputs)
    assert complaint in str(caught.value)
