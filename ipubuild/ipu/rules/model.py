"""The target of a model rule: its `source` and `graph` stages, the plan's inputs, and its actions."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from ipubuild.core.declare.inputs import File, Files, Function, Lazy, Sections, Unkeyed
from ipubuild.core.declare.stage import Stage
from ipubuild.core.declare.target import Action, Target
from ipubuild.core.files import expand_home
from ipubuild.ipu import pipeline
from ipubuild.ipu.models import saved
from ipubuild.ipu.models.checkpoints import hub, layout, sections
from ipubuild.ipu.models.inputs import patterns
from ipubuild.ipu.models.rule import BUILT_IN_GRAPHS, GraphModel, HubModel, OnnxModel, Rule, parse
from ipubuild.ipu.pipeline import Model, stage
from ipubuild.ipu.rules import onnx

_QUICKLY_HASHED = 1 << 30  # Bytes. Fewer take about as long as the stages that could spare them.
_VARIANTS = {
    "recipe": ("fast.json", "Use this recipe in place of the one in rules/"),
    "state": ("search.json", "Use the best recipe in this checkpoint of a search"),
    "mapping": ("tiles.json", "Move each tile's work to the tile that this JSON list gives"),
}
_OF_A_SEARCH = {
    "steps": ("32", "The number of attempts, with those already made"),
    "attention": ("fp8", "Whether to propose FP8 for attention: fp8 or fp16"),
    "min_cosine": ("0.999", "Choose precisions too, and accept only recipes that validate at this cosine"),
    "scheduler": ("tcp://127.0.0.1:8786", "Compile candidates on this Dask cluster"),
    "recipe": ("fast.json", "Start from this recipe"),
    "state": ("search.json", "Keep the search's checkpoint in this file"),
    "mapping": ("tiles.json", "Start from this tile mapping, and propose no other"),
}


def target(name: str, entries: dict[str, Any], root: Path, variables: Mapping[str, str]) -> Target:
    rule = parse(name, entries, root)
    model = _model(rule)
    checks: dict[str, Any] = {}
    if rule.precision == "fp8":
        model = replace(model, centred=_centred(rule, model))
        checks["checkpoint"] = model.tensors.stage["digest"]
        checks["calibrated_on"] = Lazy(lambda: saved.calibrated_on(rule), _beside(rule, "scales.json"))
    package = pipeline.package(name, _planning(rule, model, variables), model, **checks)
    actions = _actions(rule, model, package, variables)
    return Target(name, {f"{name}.ipupkg": package}, actions=actions, variables=_VARIANTS)


def _model(rule: Rule) -> Model:
    model, rule_file, settings = rule.model, Unkeyed(rule.beside("toml")), Unkeyed(rule.settings())
    if isinstance(model, OnnxModel):
        return onnx.model(rule, model)

    def graph(short: str, function: str, /, **args: Any) -> Stage:
        is_ours = not isinstance(model, GraphModel) or model.function in BUILT_IN_GRAPHS.values()
        theirs = {} if is_ours else {"any_python": False, "trace": True}
        return stage(rule.name, short, f"stages.{function}", args | {"rule": rule_file}, **theirs)

    location: Any
    if isinstance(model, GraphModel):
        call = partial(graph, function=Function(model.function), config=model.config)
        outline = call("outline", "graph:build", shapes=None)
        if isinstance(model.weights, int):
            built = call("graph", "graph:build", shapes=None, settings=settings)
            found, location = _source(rule, "seed:seed", graph=built, seed=model.weights), {}
        else:
            found, location = _weights_of_graph(rule, model.weights, outline)
            built = call("graph", "graph:build", shapes=found["shapes"], settings=settings)
        return Model(built, found["tensors"], location, model.image, rule_file, outline)

    def describe(function: str, args: Mapping[str, Any]) -> Stage:
        refusing = {"batch": Unkeyed(rule.batch), "rule": rule_file, "settings": settings}
        named = f"stages.{function}:describe"
        return stage(rule.name, "describe", named, {**args, **refusing}, pool="weights", split=True)

    part = rule.part
    if isinstance(model, Path):
        args = {"folder": _files(model, layout.PATTERNS[part]), "part": part}
        outline = graph("outline", "tower:outline_of_folder", batch=rule.batch, **args)
        headers = _sections(model, f"that describe {part}", partial(sections.describes, part))
        tower = describe("tower", args | {"headers": headers})
        found = _source(rule, "source:of_folder", part=part, room=tower["room"], **_shards(model, part))
        location = Unkeyed({"folder": model, "part": part})
    else:
        args, location = _on_hub(rule, model, (layout.CONFIG,), part=part)
        outline = graph("outline", "hub_tower:outline", batch=rule.batch, **args)
        tower = describe("hub_tower", args)
        pinned = {name: args[name] for name in args if name != "may_assume"}
        found = _source(rule, "source:of_hub", room=tower["room"], **pinned)
    described = {field: tower[field] for field in ("architecture", "sizes", "shapes")}
    build = partial(graph, settings=settings, **described)
    built = build("graph", "tower:build", batch=rule.batch)
    single = build("reference/graph", "tower:build", batch=1) if rule.batch > 1 else None
    return Model(built, found["tensors"], location, tower["preparation"], rule_file, outline, single=single)


def _source(rule: Rule, function: str, /, **args: Any) -> Stage:
    return stage(rule.name, "source", f"stages.{function}", args, pool="weights", split=True)


def _weights_of_graph(
    rule: Rule, checkpoint: HubModel | Path, outline: Stage
) -> tuple[Stage, Unkeyed | Lazy]:
    """The source stage, and where its tensors are."""
    if isinstance(checkpoint, Path):
        # They are hashed before the source stage runs, so if they are large, another first checks for room.
        room = {"room": _room(rule, outline)} if layout.tensor_bytes(checkpoint) > _QUICKLY_HASHED else {}
        found = _source(rule, "source:of_folder", **_shards(checkpoint, None), **room)
        return found, Unkeyed({"folder": checkpoint})
    args, location = _on_hub(rule, checkpoint, (layout.CONFIG, layout.INDEX, layout.TENSORS))
    return _source(rule, "source:of_hub", room=_room(rule, outline), **args), location


def _on_hub(rule: Rule, model: HubModel, names: Sequence[str], **part: str) -> tuple[dict[str, Any], Lazy]:
    """The inputs that name a checkpoint on the hub, and where its tensors are."""
    folders, commit = hub.folders(rule.root), partial(saved.commit, rule, model, names)
    named = {"model": model.id, **part}
    args = {"commit": Lazy(commit), "folders": Unkeyed(folders), **named}
    if part.get("part") == "vision":
        args["may_assume"] = Lazy(lambda: hub.lacks_processor_offline(folders["cache"], model.id, commit()))
    return args, Lazy(lambda: Unkeyed({"commit": commit(), **named, **folders}))


def _shards(folder: Path, part: str | None) -> dict[str, Any]:
    """The inputs for a folder's tensors, or for just one tower's."""
    shards = _sections(folder, f"of {part or 'all'}", partial(sections.is_of, part))
    return {"folder": _files(folder, [layout.INDEX]), "shards": shards}


def _sections(folder: Path, name: str, is_wanted: Callable[[str], bool]) -> Sections:
    """The headers of a folder's files, and the tensors whose keys are wanted."""
    files = Files(folder, (), optional=[layout.SHARDS])
    return Sections(files, partial(sections.starts, is_wanted), f", the tensors {name}")


def _room(rule: Rule, outline: Stage) -> Stage:
    args = {"graph": outline, "settings": rule.settings()}
    return stage(rule.name, "room", "compiler.feasibility:require_room", args)


def _centred(rule: Rule, model: Model) -> Stage:
    def means() -> dict[str, Any] | None:
        name, digest = rule.beside("means.json"), saved.centred_on(rule)
        return None if digest is None else {"file": File(name), "name": Unkeyed(name), "digest": digest}

    args = {"graph": model.graph, "saved": Lazy(means, _beside(rule, "scales.json", "means.json"))}
    return stage(rule.name, "centre", "stages.centre:centre", args, split=True)


def _files(folder: Path, names: Sequence[str]) -> Lazy:
    def files() -> Files:
        layout.require_tensors(folder)
        return Files(folder, names, optional=names)

    return Lazy(files, [Files(folder, names)])


def _beside(rule: Rule, *suffixes: str) -> list[File]:
    return [File(rule.beside(suffix)) for suffix in suffixes]


def _given(rule: Rule, model: Model, variables: Mapping[str, str]) -> dict[str, Any]:
    """A Lazy is read once. So that a build sees what a search has just saved, each has its own."""
    recipe_file = variables.get("recipe", rule.beside("recipe.json"))
    return {
        "graph": model.centred["graph"] if model.centred else model.graph,
        "machine": {"precision": rule.precision, "tiles": rule.tiles},
        "scales": Lazy(lambda: saved.scales(rule), _beside(rule, "scales.json")),
        "recipe": Lazy(lambda: saved.recipe(rule, variables.get("recipe")).entries, [File(recipe_file)]),
        "recipe_file": Unkeyed(recipe_file),
        "smaller": Unkeyed(rule.smaller()),
    }


def _planning(rule: Rule, model: Model, variables: Mapping[str, str]) -> dict[str, Any]:
    """The plan's inputs. A checkpoint or a tile mapping takes one more stage to become a recipe."""
    given = _given(rule, model, variables)
    files = {
        key: {"name": Unkeyed(name), "content": File(expand_home(name, f"{key}={name}"))}
        for key in ("state", "mapping")
        if (name := variables.get(key)) is not None
    }
    if files:
        given["recipe"] = stage(rule.name, "recipe", "stages.variant:recipe", given | files)
    return given | ({"recipe_file": Unkeyed(variables["state"])} if "state" in files else {})


def _reference(rule: Rule, model: Model, inputs: Mapping[str, Any]) -> dict[str, Any]:
    """The inputs of `validate` that give the right outputs. They depend on no package."""
    if model.imported:
        args = {name: inputs[name] for name in inputs if name not in ("tensors", "reader")}
        function, args = "stages.onnx_reference:of_file", args | model.imported
    else:
        function, args = "stages.reference:of_graph", {**inputs, "graph": model.single or model.graph}
    return {
        "reference": stage(rule.name, "reference", function, args, pool="weights"),
        "singly": bool(model.single),
    }


def _action(function: str, doc: str, **settings: Any) -> Action:
    return Action(doc, f"ipubuild.ipu.tasks.{function}", **settings)


def _actions(rule: Rule, model: Model, package: Stage, variables: Mapping[str, str]) -> dict[str, Action]:
    name, planning = rule.name, _planning(rule, model, variables)

    def files(find: Callable[[Rule], dict[str, Path]], named: list[str] | None) -> Lazy:
        return Lazy(
            lambda: {label: File(path) for label, path in find(rule).items()}, [Files(".", named or ())]
        )

    sampled = model.inputs() | {"files": files(patterns.for_calibration, rule.calibration_inputs)}
    calibrate = stage(name, "calibrate", "stages.calibrate:calibrate", sampled, shared=False)
    judged = model.inputs() | {"files": files(patterns.for_validation, rule.validation_inputs)}
    standard = {
        **{field: judged[field] for field in ("graph", "preparation", "files", "rule")},
        "package": package,
        "expected": files(patterns.expected, rule.expected_outputs),
        "limits": rule.limits,
        "has_real_weights": bool(model.location),
        **({} if rule.expected_outputs else _reference(rule, model, judged)),
    }
    figures = ["cosine", *["agreement"] * ("min_agreement" in rule.limits)]
    validate = stage(name, "validate", "stages.validate:validate", standard, pool="verdict", figures=figures)
    halting = planning | {"diagnostic": True}
    diagnostic = pipeline.package(f"{name}/diagnostic", halting, model)
    means: Any = model.centred["means"] if model.centred else {}
    diagnosing = {
        "inputs": judged | {"planning": halting, "package": diagnostic, "means": means},
        "validation": validate,
    }
    saving = {"stage": calibrate, "scales": rule.beside("scales.json"), "means": rule.beside("means.json")}
    searched = _given(rule, model, variables)

    def verdict(trial: str, recipe: Mapping[str, Any]) -> Stage:
        built = pipeline.package(trial, searched | {"recipe": recipe}, model)
        return replace(validate, name=f"{trial}/validate", args={**validate.args, "package": built})

    return {
        "fit": _action(
            "fit:run",
            "Say from the shapes alone whether the model can fit the chip",
            args={"outline": model.outline, "settings": rule.settings()},
            inherits="no variants",
            in_turn=True,
        ),
        "calibrate": _action(
            "calibrate:run",
            "Pick FP8 scales and means, and save them beside the rule",
            needs=[calibrate],
            args=saving,
            inherits="no variants",
            edits=True,
        ),
        "validate": Action(
            "Write build/T/, run the package on the simulator and compare it with FP32",
            needs=[validate],
            consults_team=True,
            delivers=True,
        ),
        "sites": _action(
            "sites:run",
            "List what a recipe can name, and estimate each alternative",
            args={"planning": planning},
        ),
        "diagnose": _action(
            "diagnose:run",
            "Find the first operator that computes wrongly, and rank the FP8 products",
            args=diagnosing,
        ),
        "dump": _action(
            "dump:run",
            "Print the output of stage=S",
            variables={"stage": ("plan", "The stage whose output to print")},
        ),
        "search": _action(
            "search.task:run",
            "Improve the recipe until steps=N attempts in all, and save it beside the rule",
            variables=_OF_A_SEARCH,
            needs=[model.graph],
            args={"planning": searched, "verdict": verdict, "limits": rule.limits},
            edits=True,
            consults_team="min_cosine" in variables,
        ),
    }
