"""The stages that come before the plan for a rule with `onnx`."""

from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from ipubuild.core.declare.inputs import File, Function, Lazy, Unkeyed
from ipubuild.core.declare.stage import Family, Stage
from ipubuild.core.errors import BuildError
from ipubuild.ipu.models import saved
from ipubuild.ipu.models.checkpoints import hub
from ipubuild.ipu.models.rule import HubModel, OnnxModel, Rule
from ipubuild.ipu.pipeline import Model, stage


def model(rule: Rule, given: OnnxModel) -> Model:
    def step(short: str, function: str, /, **args: Any) -> Stage:
        is_source = short == "source"
        return stage(rule.name, short, f"stages.onnx:{function}", args, pool="weights", split=is_source)

    location: Any
    if isinstance(given.home, HubModel):
        folders, named = hub.folders(rule.root), {"model": given.home.id, "onnx": given.file}
        commit = partial(saved.commit, rule, given.home, [given.file])
        pinned = Lazy(lambda: _with_onnx(commit()))
        source = step("source", "of_hub", commit=pinned, sizes=given.sizes, folders=Unkeyed(folders), **named)
        location = Lazy(lambda: Unkeyed({"commit": commit(), **named, **folders}))
    else:
        path = given.home / given.file
        args = {"model": Lazy(lambda: _with_onnx(File(path)), [File(path)]), "name": Unkeyed(given.file)}

        def imported(_: str, names: list[str]) -> Stage:
            beside = {name: File(_inside(path, name)) for name in names}
            return step("import/model", "of_files", beside=beside, sizes=given.sizes, **args)

        family = Family(f"{rule.name}/import", step("external", "external", **args), imported)
        source = step("source", "only", family=family)
        location = Unkeyed({"folder": path.parent, "onnx": path.name})
    rule_file = Unkeyed(rule.beside("toml"))
    reference = {
        "function": Function("ipubuild.ipu.stages.onnx_reference:evaluator"),
        "content": source["content"],
        "sizes": given.sizes,
    }
    graph = step("graph", "graph", imported=source["graph"])
    reader = Function("ipubuild.ipu.models.onnx.location:reader")
    return Model(graph, source["tensors"], location, given.image, rule_file, reader, reference)


def _with_onnx(value: Any) -> Any:
    if not find_spec("onnx"):
        raise BuildError("ONNX files need the onnx package; run `pip install 'ipubuild[onnx]'`")
    return value


def _inside(model: Path, name: str) -> Path:
    """A link may lead to where the model's own leads, as those in the hub's cache do."""
    file = model.parent / name
    if not any(map(file.resolve().is_relative_to, (model.parent.resolve(), model.resolve().parent))):
        raise BuildError(
            f"{file} is a link that leads out of the model's folder; put the data beside the model"
        )
    return file
