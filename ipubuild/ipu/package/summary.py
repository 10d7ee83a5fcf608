"""What `ipubuild inspect` says about a package."""

from typing import Any

from ipubuild.ipu.chip import chip
from ipubuild.ipu.package import costs
from ipubuild.ipu.package.program import Calls, Package, Phase


def summary(package: Package) -> dict[str, Any]:
    program = package.program
    operations: dict[str, dict[str, int]] = {}
    for _, step, cycles in costs.timeline(program):
        shares = operations.setdefault(step.site.rpartition(":")[0], {"compute": 0, "exchange": 0})
        shares["compute" if isinstance(step, Calls) else "exchange"] += cycles
    phases = [step for step in program.steps if isinstance(step, Phase)]
    tables, fragments, calls = costs.total_table_usage(program)
    return {
        "format_version": package.version,
        "tiles": program.tiles,
        "inputs": {each.name: list(each.shape) for each in program.host.inputs},
        "integer_inputs": [each.name for each in program.host.inputs if each.kind == "integer"],
        "host_steps": [str(step) for step in program.host.steps],
        "host_lookups": {each.name: [each.rows, each.columns] for each in program.host.lookups},
        "outputs": {port.name: list(port.shape) for port in program.outputs},
        **_text(package.preparation),
        "modelled_cycles": sum(sum(shares.values()) for shares in operations.values()),
        "cycles_by_operation": operations,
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


def _text(preparation: dict[str, Any]) -> dict[str, Any]:
    if not isinstance(tokenizer := preparation.get("tokenizer"), bytes):
        return {}
    logits = {name: preparation.get(name) for name in ("logit_scale", "logit_bias")}
    return {"tokenizer_bytes": len(tokenizer)} | {n: v for n, v in logits.items() if isinstance(v, float)}


def describe(package: Package) -> str:
    facts = summary(package)
    cycles, operations = facts["modelled_cycles"], facts["cycles_by_operation"]
    inputs, integers = facts["inputs"], facts["integer_inputs"]
    reserved = facts["reserved_bytes"]
    width = max(map(len, ["operation", *operations]))
    text = ", ".join(f"{name} {value:,}" for name, value in _text(package.preparation).items())
    lines = [
        *(f"input    {name} {shape}{' integers' * (name in integers)}" for name, shape in inputs.items()),
        *(f"output   {name} {shape}" for name, shape in facts["outputs"].items()),
        *(f"host     {step}" for step in facts["host_steps"]),
        *(f"host     {name} in a table of {shape}" for name, shape in facts["host_lookups"].items()),
        *([f"text     {text}"] if text else []),
        f"tiles    {facts['tiles']}, the fullest using {facts['peak_tile_bytes']:,} of {chip.TILE_BYTES:,} B"
        f"; of those, {sum(reserved.values()):,} B are reserved",
        f"reserved {', '.join(f'{name} {size:,} B' for name, size in reserved.items())}, on every tile",
        f"weights  {facts['weight_bytes']:,} B",
        f"code     {facts['code_bytes']:,} B used: {', '.join(facts['kernels'])}",
        f"tables   at most {facts['peak_table_and_call_bytes']:,} B used on a tile, for exchange and calls",
        f"exchange {facts['transfers']:,} transfers in {facts['phases']} phases; a tile has at most "
        f"{facts['peak_fragments']:,} fragments in {facts['peak_table_bytes']:,} B",
        f"cycles   {cycles:,} modelled, not measured ({1000 * cycles / chip.CLOCK_HZ:.2f} ms at 1.5 GHz)",
        "",
        f"{'operation':<{width}} {'compute':>11} {'exchange':>11}",
        *(f"{name:<{width}} {row['compute']:11,} {row['exchange']:11,}" for name, row in operations.items()),
    ]
    return "\n".join(lines)
