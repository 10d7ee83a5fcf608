"""Placements and scheduled programs as text."""

from ipubuild.ipu.compiler.backend.placement import Placement
from ipubuild.ipu.compiler.low.ir import Low
from ipubuild.ipu.package.costs import table_usage, timeline
from ipubuild.ipu.package.program import Calls, Program


def dump_placement(low: Low, placement: Placement) -> str:
    lines = [
        f"{placement.code_address:#x}..{placement.table_address:#x}  code",
        f"{placement.table_address:#x}..{placement.table_end:#x}  tables",
    ]
    for name, slot in sorted(placement.slots.items(), key=lambda item: (item[1].address, item[1].first)):
        buffer = low.buffers[name]
        end = slot.address + buffer.size
        lines.append(
            f"{slot.address:#x}..{end:#x}  steps {slot.first:3}..{slot.last:3}  "
            f"{len(buffer.tiles):4} tiles  {name}"
        )
    return "\n".join(lines)


def dump_program(program: Program) -> str:
    lines, total = ["   cycles   runs  site"], 0
    for block, step, cycles in timeline(program):
        if isinstance(step, Calls):
            what = f"{len(step.tile)} calls of {step.kernel.name}"
        else:
            tables = table_usage(step, program.tiles)[0].max()
            sends = sum(len(each.sender) for each in step.transfers)
            receives = sum(len(each.sender) * each.receivers.shape[1] for each in step.transfers)
            what = f"{sends} sends, {receives} receives, tables up to {tables} B"
        lines.append(f"{cycles // block.count:9,}  x{block.count:<4}  {step.site}: {what}")
        total += cycles
    return "\n".join([*lines, f"{total:,} modelled cycles"])
