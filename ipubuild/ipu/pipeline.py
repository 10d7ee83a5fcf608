"""The compiler's stages, in order. It names their functions and imports none, to keep a no-op quick."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from ipubuild.core.declare.inputs import Function
from ipubuild.core.declare.results import Memo
from ipubuild.core.declare.stage import Family, Output, Stage
from ipubuild.ipu.kernels.sources import sources_of

GEOMETRY = Memo("geometry", code="ipubuild.ipu.compiler.geometry_cache")
ALWAYS_TRACED = False
_CHECKPOINTS = Function("ipubuild.ipu.models.checkpoints.weights:reader")
_WITH_ZIG: dict[str, Any] = {"pool": "kernel", "libraries": ["ziglang"]}


@dataclass(frozen=True)
class Model:
    """What to compile. rules/model.py makes its `source` and `graph` stages, which come before all below."""

    graph: Stage
    tensors: Output
    location: Any
    preparation: Any
    rule: Any
    outline: Stage | Callable[[], Any]
    """It gives the graph as far as shapes tell, and needs no weights."""
    reader: Function = _CHECKPOINTS
    imported: dict[str, Any] | None = None
    """How the graph came from an ONNX file. `validate` compares with that, and not with the graph."""
    single: Stage | None = None
    """The graph for one image or text, if the batch is several that do not affect each other."""
    centred: Stage | None = None
    """In FP8, the graph to plan and its means."""

    def inputs(self) -> dict[str, Any]:
        """For the stages that evaluate the graph."""
        return {
            name: getattr(self, name)
            for name in ("graph", "tensors", "location", "preparation", "rule", "reader")
        }


def program(name: str, planning: Mapping[str, Any], pool: str = "program") -> dict[str, Stage]:
    """From a graph to timed tables. `planning` has the plan's inputs. A search's trials end here."""
    step = partial(stage, name, pool=pool)
    plan = step("plan", "stages.plan:plan", planning, split=True)
    expand = step("expand", "stages.expand:expand", {"mid": plan["mid"], "memo": GEOMETRY}, split=True)
    kernels = Family(f"{name}/kernel", expand["kernels"], partial(_kernel, name, expand), may_wait=False)
    link = step("link", "kernels.toolchain:link", {"objects": kernels}, split=True, **_WITH_ZIG)
    low, code_elements = expand["low"], link["code_elements"]
    place = step("place", "stages.place:place", {"low": low, "code_elements": code_elements})
    bookings = Memo(f"bookings of {name.partition('/')[0]}")  # A target's trials have most phases in common.
    placed = {"low": low, "placement": place, "memo": bookings}
    schedule = step("schedule", "stages.schedule:schedule", placed, split=True)
    return {"plan": plan, "expand": expand, "link": link, "place": place, "schedule": schedule}


def package(name: str, planning: Mapping[str, Any], model: Model, **checks: Any) -> Stage:
    """If the plan does not fit, the family `leaner` has one member: the package of a plan that does."""
    stages = program(name, planning)
    unfit = stages["schedule"]["unfit"]

    def retried(*_: Any) -> Stage:
        leaner = {**planning, "recipe": fitted(name, planning, unfit)}
        return _package(f"{name}/leaner", program(f"{name}/leaner", leaner), model)

    return _package(
        name, stages, model, leaner=Family(f"{name}/leaner", unfit, retried, may_wait=False), **checks
    )


def fitted(name: str, planning: Mapping[str, Any], unfit: Output, earlier: Sequence[Any] = ()) -> Stage:
    """The first leaner recipe that fits. `unfit` says why the one in `planning` does not.

    `earlier` has the recipes that were tried before that one, each with its shortage.
    """
    failures = [*earlier, {"recipe": planning["recipe"], "shortage": unfit["shortage"]}]
    own, first = f"{name}/fit{len(failures)}", {**planning, "recipe": failures[0]["recipe"]}
    recipe = stage(own, "recipe", "stages.fit:recipe", {"planning": first, "failures": failures})
    leaner = {**planning, "recipe": recipe}
    still = program(own, leaner, "candidate")["schedule"]["unfit"]
    further = Family(
        f"{own}/further", still, lambda *_: fitted(name, leaner, still, failures), may_wait=False
    )
    return stage(own, "chosen", "stages.fit:chosen", {"recipe": recipe, "further": further})


def _package(name: str, stages: Mapping[str, Stage], model: Model, **more: Any) -> Stage:
    plan, link, schedule = stages["plan"], stages["link"], stages["schedule"]
    weights = Family(
        f"{name}/weights", plan["contents"], partial(_weights, name, plan, model), may_wait=False
    )
    parts = {"program": schedule["program"], "room": schedule["room"], "weights": weights}
    parts |= {
        "code": link["code"],
        "kernels": link["digests"],
        "generated": link["generated"],
        "inputs": plan["inputs"],
    }
    head = {"operations": plan["operations"], "preparation": model.preparation, "rule": model.rule}
    return stage(name, "package", "stages.package:package", parts | head | more, pool="package")


def _kernel(name: str, expand: Stage, key: str, described: dict[str, Any]) -> Stage:
    args = {"kernel": expand["kernels"][key], "sources": sources_of(described["source"]["file"])}
    return stage(name, f"kernel/{key}", "kernels.toolchain:compile_kernel", args, **_WITH_ZIG)


def _weights(name: str, plan: Stage, model: Model, key: str, contents: dict[str, Any]) -> Stage:
    tensors = {each: model.tensors[each] for each in contents["tensors"]}
    args = {"weights": plan["weights"][key], "tensors": tensors, "location": model.location}
    args |= {"reader": model.reader}
    if not (contents["folded"] or contents["means"]):
        return stage(name, f"weights/{key}", "stages.weights:pack", args, pool="weights")
    means = {each: model.centred["means"][each] for each in contents["means"]} if model.centred else {}
    return stage(name, f"weights/{key}", "stages.folding:pack", args | {"means": means}, pool="weights")


def stage(name: str, short: str, function: str, args: Mapping[str, Any], **settings: Any) -> Stage:
    """ci/portability.py checks that the compiler gives the same bytes under another Python.

    tests/compiler/test_promises.py traces these stages, and checks that their keys lack nothing.
    """
    settings.setdefault("trace", ALWAYS_TRACED)
    settings.setdefault("any_python", True)
    return Stage(f"{name}/{short}", f"ipubuild.ipu.{function}", args, **settings)
