"""A model target's stages, in order. It names their functions and imports none, to keep a no-op quick."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ipubuild.engine.declare.inputs import File, Files, Function, Lazy, Unkeyed
from ipubuild.engine.declare.results import Memo
from ipubuild.engine.declare.stage import Action, Family, Output, Stage, Target
from ipubuild.kernels.sources import sources_of
from ipubuild.models import saved
from ipubuild.models.checkpoints import hub, layout
from ipubuild.models.inputs import patterns
from ipubuild.models.rule import GraphModel, HubModel, Rule, parse


@dataclass(frozen=True)
class Model:
    """The stages and inputs that say what to compile."""

    graph: Stage
    tensors: Output
    location: Any
    preparation: Any


def program(name: str, planning: Mapping[str, Any], pool: str = "program") -> dict[str, Stage]:
    """From a graph to timed tables. `planning` has the plan's inputs. A search's trials end here."""

    def stage(short: str, function: str, split: bool = False, **args: Any) -> Stage:
        return Stage(f"{name}/{short}", f"ipubuild.{function}", args, pool=pool, split=split)

    def kernel(key: str, described: dict[str, Any]) -> Stage:
        args = {"kernel": expand["kernels"][key], "sources": sources_of(described["kind"])}
        return Stage(
            f"{name}/kernel/{key}", f"{toolchain}:compile_kernel", args, pool="kernel", libraries=zig
        )

    toolchain, zig = "ipubuild.kernels.toolchain", ("ziglang",)
    geometry = Memo("geometry", code="ipubuild.compiler.geometry_cache")
    plan = stage("plan", "stages.plan:plan", split=True, **planning)
    expand = stage("expand", "stages.expand:expand", split=True, mid=plan["mid"], memo=geometry)
    objects = {"objects": Family(f"{name}/kernel", expand["kernels"], kernel)}
    link = Stage(f"{name}/link", f"{toolchain}:link", objects, pool="kernel", split=True, libraries=zig)
    place = stage(
        "place", "compiler.backend.place:place", low=expand["low"], code_elements=link["code_elements"]
    )
    schedule = stage("schedule", "compiler.backend.schedule:schedule", low=expand["low"], placement=place)
    return {"plan": plan, "expand": expand, "link": link, "place": place, "schedule": schedule}


def _package(name: str, planning: Mapping[str, Any], rule: Rule, model: Model) -> Stage:
    def weight_set(key: str, names: list[str]) -> Stage:
        tensors = {each: model.tensors[each] for each in names}
        args = {"weights": stages["plan"]["weights"][key], "tensors": tensors, "location": model.location}
        return Stage(f"{name}/weights/{key}", "ipubuild.stages.weights:pack", args, pool="weights")

    stages = program(name, planning)
    parts = {
        "program": stages["schedule"],
        "code": stages["link"]["code"],
        "weights": Family(f"{name}/weights", stages["plan"]["tensor_names"], weight_set),
        "inputs": stages["plan"]["inputs"],
        "preparation": model.preparation,
        "rule": Unkeyed(rule.beside("toml")),
    }
    return Stage(f"{name}/package", "ipubuild.stages.package:package", parts, pool="package")


def target(name: str, entries: dict[str, Any], root: Path, variables: Mapping[str, str]) -> Target:
    rule = parse(name, entries, root)
    model = _model(rule)
    package = _package(name, _planning(rule, model, variables), rule, model)
    actions = _actions(rule, model, package, _planning(rule, model, variables))
    actions["search"] = Action(
        "Improve the recipe until steps=N attempts in all, and save it beside the rule",
        "ipubuild.workflows.search.task:run",
        needs=[model.graph],
        args={"program": program, "planning": _given(rule, model, variables)},
        variables=["steps", "attention", "scheduler"],
        in_turn=True,
    )
    return Target(
        name, {f"{name}.ipupkg": package}, actions=actions, variables=["recipe", "state", "mapping"]
    )


def _given(rule: Rule, model: Model, variables: Mapping[str, str]) -> dict[str, Any]:
    """A Lazy is read once. So that a build sees what a search has just saved, each has its own."""
    return {
        "graph": model.graph,
        "machine": {"precision": rule.precision, "tiles": rule.tiles},
        "scales": Lazy(lambda: saved.scales(rule)),
        "recipe": Lazy(lambda: saved.recipe(rule, variables.get("recipe")).entries),
        "recipe_file": Unkeyed(variables.get("recipe", rule.beside("recipe.json"))),
    }


def _planning(rule: Rule, model: Model, variables: Mapping[str, str]) -> dict[str, Any]:
    """The plan's inputs. A checkpoint or a tile mapping takes one more stage to become a recipe."""
    given = _given(rule, model, variables)
    files = {
        key: {"name": Unkeyed(variables[key]), "content": File(Path(variables[key]).expanduser())}
        for key in ("state", "mapping")
        if key in variables
    }
    if files:
        given["recipe"] = Stage(f"{rule.name}/recipe", "ipubuild.stages.variant:recipe", given | files)
    return given | ({"recipe_file": Unkeyed(variables["state"])} if "state" in files else {})


def _model(rule: Rule) -> Model:
    model, rule_file = rule.model, Unkeyed(rule.beside("toml"))

    def source(function: str, **args: Any) -> Stage:
        return Stage(f"{rule.name}/source", f"ipubuild.stages.{function}", args, pool="weights", split=True)

    def graph(function: str, /, **args: Any) -> Stage:
        return Stage(f"{rule.name}/graph", f"ipubuild.stages.{function}", args | {"rule": rule_file})

    if isinstance(model, GraphModel):
        call = {"function": Function(model.function), "config": model.config}
        if isinstance(model.weights, int):
            built = graph("graph:build", shapes=None, **call)
            return Model(
                built, source("seed:seed", graph=built, seed=model.weights)["tensors"], {}, model.image
            )
        found = source("source:of_weights", folder=_checkpoint(model.weights))
        built = graph("graph:build", shapes=found["shapes"], **call)
        return Model(built, found["tensors"], Unkeyed({"folder": model.weights, "tower": False}), model.image)
    location: Lazy | Unkeyed
    if isinstance(model, HubModel):
        folders, commit = hub.folders(rule.root), Lazy(lambda: saved.commit(rule, model))
        found = source("source:of_hub", model=model.id, commit=commit, folders=Unkeyed(folders))
        location = Lazy(
            lambda: Unkeyed(
                {"model": model.id, "commit": saved.commit(rule, model), "tower": True, **folders}
            )
        )
    else:
        found = source("source:of_folder", folder=_checkpoint(model))
        location = Unkeyed({"folder": model, "tower": True})
    described = {field: found[field] for field in ("architecture", "sizes", "shapes")}
    return Model(
        graph("tower:build", batch=rule.batch, **described), found["tensors"], location, found["preparation"]
    )


def _checkpoint(folder: Path) -> Lazy:
    def files() -> Files:
        layout.require_tensors(folder)
        return Files(folder, layout.PATTERNS, optional=layout.PATTERNS)

    return Lazy(files)


def _actions(rule: Rule, model: Model, package: Stage, planning: dict[str, Any]) -> dict[str, Action]:
    shared = vars(model) | {"rule": Unkeyed(rule.beside("toml"))}
    samples = Lazy(lambda: {name: File(path) for name, path in patterns.for_calibration(rule).items()})
    checks = Lazy(lambda: {name: File(path) for name, path in patterns.for_validation(rule).items()})
    limits = {"min_cosine": rule.min_cosine, "max_error": rule.max_error}
    calibrate = Stage(
        f"{rule.name}/calibrate",
        "ipubuild.stages.calibrate:calibrate",
        shared | {"files": samples},
        shared=False,
    )
    validate = Stage(
        f"{rule.name}/validate",
        "ipubuild.stages.validate:validate",
        shared | limits | {"package": package, "files": checks},
        pool="verdict",
    )
    halting = _package(f"{rule.name}/diagnostic", planning | {"diagnostic": True}, rule, model)
    diagnosing = shared | {"planning": planning, "package": halting, "files": checks}
    saving = {"stage": calibrate, "file": rule.beside("scales.json")}
    return {
        "calibrate": Action(
            "Pick FP8 scales and save them beside the rule",
            "ipubuild.workflows.calibrate:run",
            needs=[calibrate],
            args=saving,
            in_turn=True,
        ),
        "validate": Action("Run the package on the simulator and compare it with FP32", needs=[validate]),
        "sites": Action(
            "List what a recipe can name", "ipubuild.workflows.sites:run", args={"planning": planning}
        ),
        "diagnose": Action(
            "Find the first operator that computes wrongly",
            "ipubuild.workflows.diagnose:run",
            args={"inputs": diagnosing},
        ),
        "dump": Action("Print the output of stage=S", "ipubuild.workflows.dump:run", variables=["stage"]),
    }
