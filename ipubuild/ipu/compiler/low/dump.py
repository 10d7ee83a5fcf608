"""A low program as text, a line for each table."""

from ipubuild.ipu.chip.chip import WORD
from ipubuild.ipu.compiler.low.ir import Calls, Exchange, Low


def dump(low: Low) -> str:
    lines = [f"{low.tiles} tiles, tables of at most {low.table_bytes} B"]
    for name, buffer in sorted(low.buffers.items()):
        lines.append(f"{buffer.role} {name}: {buffer.size} B on {len(buffer.tiles)} tiles")
    for block in low.blocks:
        lines.append(f"repeat {block.name} x{block.count}" if block.name else "once")
        for step in block.steps:
            if isinstance(step, Calls):
                largest = step.arguments.max(axis=0).tolist()
                call = f"{step.kernel.name}({', '.join(step.buffers)})"
                lines.append(f"    {step.site}: {len(step.tile)} x {call} up to {largest}")
            elif isinstance(step, Exchange):
                lines.append("    exchange")
                lines += [
                    f"        {copy.source} -> {copy.destination}: {len(copy.words)} transfers, "
                    f"{WORD * int(copy.words.sum())} B, {copy.receivers.shape[1]} receivers each"
                    for copy in step.copies
                ]
            else:
                lines.append(f"    {step.port.direction} {step.site} in {step.buffers[0]}")
    return "\n".join(lines)
