"""Cast storage: a cast to FP8 may write over its own input, as an alias that starts below it."""

from attrs import evolve

from ipubuild.ipu.compiler.chunks import SHIFT, chunks
from ipubuild.ipu.compiler.mid.ir import Compute, Copy, Mid, Step, Value
from ipubuild.ipu.compiler.plan.choices import Choices

POLICIES = ("Separate", "ReuseIfSmaller")


def donate(mid: Mid, choices: Choices) -> Mid:
    """A cast that cannot reuse its input stays separate, whatever its policy."""
    default = choices.pick(("cast_storage", "default"), "", POLICIES[0])
    values, readers = dict(mid.values), mid.readers()
    for region in mid.regions:
        producers = {step.site: step for step in region.body if step.results}
        for cast in region.body:
            if not isinstance(cast, Compute) or cast.kernel.kind != "cast":
                continue
            (name,), result = cast.operands, values[cast.site]
            able = readers[name] == 1 and _owns_storage(producers.get(name)) and _saves(values[name], result)
            path, operation = ("cast_storage", "sites", cast.site), result.operation
            usual = choices.pick(("cast_storage", "operators", operation), operation, default)
            policy = choices.pick(path, operation, usual, POLICIES if able else ())
            if able and policy == "ReuseIfSmaller":
                values[cast.site] = evolve(result, owners=values[name].owners, alias=name, shift=-SHIFT)
    return evolve(mid, values=values)


def _owns_storage(producer: Step | None) -> bool:
    """Parameters, inputs and loop variables have no producer in the region."""
    if isinstance(producer, Compute):
        return producer.kernel.kind != "sum" and len(producer.results) == 1
    return isinstance(producer, Copy)


def _saves(source: Value, result: Value) -> bool:
    shards = result.layout.shards
    shapes = {*zip(shards.rows.tolist(), shards.columns.tolist(), strict=True)}
    larger = result.layout.shard_bytes(result.precision).min() > SHIFT
    return bool(source.alias is None and larger and all(chunks(*shape) for shape in shapes))
