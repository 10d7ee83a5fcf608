"""What `ipubuild inspect` says about a package."""

from typing import Any

from ipubuild.ipu.chip import chip
from ipubuild.ipu.package import costs, profile, profile_text
from ipubuild.ipu.package.billing import port_bytes
from ipubuild.ipu.package.program import Calls, Package, Phase


def summary(package: Package) -> dict[str, Any]:
    return _summary(package, profile.entries(package))


def _summary(package: Package, entries: list[profile.Entry]) -> dict[str, Any]:
    program = package.program
    total = profile.total(entries)
    phases = [step for step in program.steps if isinstance(step, Phase)]
    tables, fragments, calls = costs.total_table_usage(program)
    return {
        "format_version": package.version,
        "tiles": program.tiles,
        "inputs": {each.name: list(each.shape) for each in program.host.inputs},
        "integer_inputs": [each.name for each in program.host.inputs if each.kind == "integer"],
        "host_steps": [str(step) for step in (*program.host.steps, *program.host.ending.steps)],
        "host_lookups": {each.name: [each.rows, each.columns] for each in program.host.lookups},
        "outputs": {name: list(shape) for name, shape in program.outputs.items()},
        **_text(package.preparation),
        **_pooling(package.preparation),
        **_decoder(package, total.cycles),
        "modelled_cycles": total.cycles,
        "cycles_by_operation": {
            each.name: {"compute": each.cost.compute, "exchange": each.cost.exchange}
            for each in entries
            if each.runs
        },
        "operations": profile.by_operation(entries),
        "modules": profile.by_module(entries),
        "macs": total.macs,
        "peak_use": total.peak_use,
        "host_link_bytes": _host_link(package),
        "peak_tile_bytes": int(costs.memory(program).max()),
        "reserved_bytes": {name: len(addresses) for name, addresses in costs.reserved(program).items()},
        "weight_bytes": sum(len(blob) for blob in package.weights.values()),
        "code_bytes": len(package.code),
        "kernels": sorted({step.kernel.name for step in program.steps if isinstance(step, Calls)}),
        "phases": len(phases),
        "transfers": sum(len(each.sender) for phase in phases for each in phase.transfers),
        "peak_table_bytes": int(tables.max()),
        "peak_table_and_call_bytes": int((tables + calls).max()),
        "peak_fragments": int(fragments.max()),
    }


def _host_link(package: Package) -> dict[str, int]:
    """Inputs and outputs cross it in every run, and the weights that rest on tiles cross it once."""
    sizes = {"input": 0, "output": 0}
    for port, size in port_bytes(package):
        sizes[port.direction] += size
    return sizes | {"weights": sum(package.program.loaded().values())}


def _text(preparation: dict[str, Any]) -> dict[str, Any]:
    if not isinstance(tokenizer := preparation.get("tokenizer"), bytes):
        return {}
    logits = {name: preparation.get(name) for name in ("logit_scale", "logit_bias")}
    return {"tokenizer_bytes": len(tokenizer)} | {n: v for n, v in logits.items() if isinstance(v, float)}


def _pooling(preparation: dict[str, Any]) -> dict[str, Any]:
    return {name: preparation[name] for name in ("pooling", "normalize", "truncate") if preparation.get(name)}


def _decoder(package: Package, cycles: int) -> dict[str, Any]:
    if "end_tokens" not in package.preparation:
        return {}
    settings = {name: package.preparation.get(name) for name in ("context", "end_tokens")}
    state = sum(each.size * len(each.tile) for each in package.program.state)
    return settings | {"state_bytes": state, "modelled_cycles_per_token": cycles}


def describe(package: Package, by: str = "operation", is_whole: bool = False) -> str:
    """Ends with a profile by `operation` or `module`, which folds its smallest rows unless `is_whole`."""
    entries = profile.entries(package)
    facts = _summary(package, entries)
    cycles, link = facts["modelled_cycles"], facts["host_link_bytes"]
    inputs, integers = facts["inputs"], facts["integer_inputs"]
    reserved = facts["reserved_bytes"]
    text = ", ".join(f"{name} {value:,}" for name, value in _text(package.preparation).items())
    text += "".join(
        f", {name} {value}".removesuffix(" True") for name, value in _pooling(package.preparation).items()
    )
    cache = "cache    {context} tokens in {state_bytes:,} B on the tiles; end tokens {end_tokens}"
    is_decoder = "context" in facts
    lines = [
        *(f"input    {name} {shape}{' integers' * (name in integers)}" for name, shape in inputs.items()),
        *(f"output   {name} {shape}" for name, shape in facts["outputs"].items()),
        *(f"host     {step}" for step in facts["host_steps"]),
        *(f"host     {name} in a table of {shape}" for name, shape in facts["host_lookups"].items()),
        *([f"text     {text}"] if text else []),
        *([cache.format_map(facts)] if is_decoder else []),
        f"tiles    {facts['tiles']}, the fullest using {facts['peak_tile_bytes']:,} of {chip.TILE_BYTES:,} B"
        f"; of those, {sum(reserved.values()):,} B are reserved",
        f"reserved {', '.join(f'{name} {size:,} B' for name, size in reserved.items())}, on every tile",
        f"weights  {facts['weight_bytes']:,} B",
        f"code     {facts['code_bytes']:,} B used: {', '.join(facts['kernels'])}",
        f"tables   at most {facts['peak_table_and_call_bytes']:,} B used on a tile, for exchange and calls",
        f"exchange {facts['transfers']:,} transfers in {facts['phases']} phases; a tile has at most "
        f"{facts['peak_fragments']:,} fragments in {facts['peak_table_bytes']:,} B",
        f"link     {link['input']:,} B in and {link['output']:,} B out per run, "
        f"{link['weights']:,} B of weights once",
        f"cycles   {cycles:,} modelled{' for each token' * is_decoder}, not measured "
        f"({1000 * cycles / chip.CLOCK_HZ:.2f} ms at 1.5 GHz)",
        "",
        *profile_text.lines(entries, by, is_whole),
    ]
    return "\n".join(lines)
