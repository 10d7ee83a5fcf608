"""`ipubuild run`: a package's outputs for input files, from the package alone."""

import io
import os
import sys
from pathlib import Path

import numpy as np
from rich.console import Console
from rich.progress import track

from ipubuild.errors import BuildError
from ipubuild.models.inputs import samples
from ipubuild.models.inputs.preparation import for_inputs
from ipubuild.package.read import read
from ipubuild.sim.simulate import simulate


def run(package_file: Path, files: list[Path], destination: Path) -> str:
    """Writes the outputs, joined along their first axis, and says what it wrote."""
    if destination.is_dir() or not destination.parent.is_dir():
        raise BuildError(f"{destination} cannot be written; name a file in a folder that exists")
    if os.path.realpath(destination) in {os.path.realpath(file) for file in (package_file, *files)}:
        raise BuildError(f"{destination} is also an input; name another file for the output")
    package = read(package_file)
    archive = destination.suffix.lower() == ".npz"
    if len(package.program.outputs) > 1 and not archive:
        raise BuildError(
            f"{package_file} has {len(package.program.outputs)} outputs; name a .npz file for them"
        )
    shapes = {port.name: port.shape for port in package.program.inputs}
    preparation = for_inputs(package.preparation, shapes, str(package_file))
    batches = list(
        samples.batches({str(index): file for index, file in enumerate(files)}, shapes, preparation)
    )
    running = simulate(package, [batch.inputs for batch in batches])
    quiet = not sys.stderr.isatty()
    results = list(track(running, "simulating", len(batches), console=Console(stderr=True), disable=quiet))
    outputs = {name: np.concatenate([result[name] for result in results]) for name in results[0]}
    if preparation:
        count = sum(len(batch.labels) for batch in batches)
        outputs = {name: _rows(output, count) for name, output in outputs.items()}
    content = io.BytesIO()
    if archive:
        np.savez(content, allow_pickle=False, **outputs)
    else:
        np.save(content, next(iter(outputs.values())))
    destination.write_bytes(content.getvalue())
    return f"{destination}: {', '.join(f'{name} {list(output.shape)}' for name, output in outputs.items())}"


def _rows(output: samples.Array, images: int) -> samples.Array:
    """Without the copies that filled the last batch, and without the axis of a single token."""
    return output[:images, 0] if output.ndim == 3 and output.shape[1] == 1 else output[:images]
