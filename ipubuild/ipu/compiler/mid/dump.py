"""A mid program as text."""

from ipubuild.ipu.compiler.mid.ir import Compute, Copy, Mid, Step


def dump(mid: Mid) -> str:
    lines = [
        f"{value.role} {_value(mid, name)}"
        for name, value in sorted(mid.values.items())
        if value.role != "transient"
    ]
    for region in mid.regions:
        if region.name:
            carried = ", ".join(f"{variable} <- {yielded}" for variable, yielded in region.carried.items())
            lines.append(f"repeat {region.name} x{region.count}, carrying {carried}")
        lines += [("    " if region.name else "") + _step(mid, step) for step in region.body]
    return "\n".join(lines)


def _step(mid: Mid, step: Step) -> str:
    operands = ", ".join(step.operands)
    if isinstance(step, Copy):
        return f"{_value(mid, step.site)} = {'staged ' * step.staged}copy({operands})"
    if isinstance(step, Compute):
        return f"{', '.join(_value(mid, result) for result in step.results)} = {step.kernel.name}({operands})"
    return f"output {step.site} {list(step.shape)} = {operands}"


def _value(mid: Mid, name: str) -> str:
    value = mid.values[name]
    scale = f"*2^{value.scale}" if value.precision == "fp8" else ""
    count = f"{value.count} of " if value.count > 1 else ""
    alias = f" at {value.alias}{value.shift:+}" if value.alias else ""
    return f"{name}: {count}{value.precision}{scale} {value.layout} {value.owners}{alias}"
