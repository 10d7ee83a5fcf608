"""The stages that come before the plan for a rule with `onnx`."""

from functools import partial
from pathlib import Path
from typing import Any

from ipubuild.core import observed
from ipubuild.core.declare.inputs import File, Files, Function, Lazy, Unkeyed
from ipubuild.core.declare.stage import Family, Stage
from ipubuild.core.errors import BuildError, prefixed
from ipubuild.ipu.models import saved
from ipubuild.ipu.models.checkpoints import hub, layout
from ipubuild.ipu.models.onnx.beside import inside
from ipubuild.ipu.models.rule import HubModel, OnnxModel, Rule
from ipubuild.ipu.pipeline import Model, stage


def model(rule: Rule, given: OnnxModel) -> Model:
    def step(short: str, function: str, /, **args: Any) -> Stage:
        is_source = short == "source"
        return stage(rule.name, short, f"stages.onnx:{function}", args, pool="weights", split=is_source)

    location: Any
    outline: Any
    settings, rule_file = Unkeyed(rule.settings()), Unkeyed(rule.beside("toml"))
    wanted = {"sizes": given.sizes, "outputs": given.outputs, "context": given.context}
    if isinstance(given.home, HubModel):
        folders, named = hub.folders(rule.root), {"model": given.home.id, "onnx": given.file}
        commit = partial(saved.commit, rule, given.home, [given.file])
        pinned = Lazy(lambda: _with_onnx(commit()))
        args = {"commit": pinned, "wanted": wanted, "folders": Unkeyed(folders), **named}
        source = step("source", "of_hub", settings=settings, **args)
        outline = step("outline", "outline_of_hub", **args)
        location = Lazy(lambda: Unkeyed({"commit": commit(), **named, **folders}))
        reading, beside = "of_hub", {name: args[name] for name in args if name != "wanted"}
    else:
        path = given.home / given.file
        args = {"model": Lazy(lambda: _with_onnx(File(path)), [File(path)]), "name": Unkeyed(given.file)}

        def imported(_: str, names: list[str]) -> Stage:
            data = {name: File(inside(path, name)) for name in names}
            return step("import/model", "of_files", beside=data, wanted=wanted, **args)

        external = step("external", "external", wanted=Unkeyed(wanted), settings=settings, **args)
        family = Family(f"{rule.name}/import", external, imported)
        source = step("source", "only", family=family)
        outline = partial(_outline, path, given)
        location = Unkeyed({"folder": path.parent, "onnx": path.name})
        reading, beside = "of_files", _text_files(rule, given, given.home)
    origin = {"content": source["content"], **wanted}
    graph = step("graph", "graph", imported=source["graph"], settings=settings)
    reader = Function("ipubuild.ipu.models.onnx.location:reader")
    texts = {"wanted": given.text, "graph": graph, "rule": rule_file, **beside}
    preparation = stage(rule.name, "text", f"stages.text:{reading}", texts) if given.text else given.image
    return Model(graph, source["tensors"], location, preparation, rule_file, outline, reader, origin)


def _text_files(rule: Rule, given: OnnxModel, home: Path) -> dict[str, Any]:
    """The tokenizer, and the settings beside the model, beside the tokenizer and in the `model` folder."""
    tokenizer = given.text.get("tokenizer")
    folders = [(home / name).parent for name in (given.file, tokenizer) if name]
    folders += [home] if home != rule.root else []
    names = layout.TEXT_SETTINGS
    homes = [Files(each, names, optional=names) for each in dict.fromkeys(folders)]
    return {"tokenizer": tokenizer and File(home / tokenizer), "homes": homes}


def _outline(path: Path, given: OnnxModel) -> Any:
    """This is no stage, as its key would have to hash all the external data that it might read."""
    _with_onnx(path)
    from ipubuild.ipu.models.onnx import file, importer

    with prefixed(f"Cannot read {given.file}", OSError):
        return importer.outline(
            file.read(path, given.file, partial(inside, path)), given.sizes, given.outputs, given.context
        )


def _with_onnx(value: Any) -> Any:
    if not observed.module("onnx"):
        raise BuildError("ONNX files need the onnx package; run `pip install 'ipubuild[onnx]'`")
    return value
