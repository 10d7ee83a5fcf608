"""`ipubuild run`: a package's outputs for input files, from the package alone."""

import io
import os
import sys
import zipfile
from pathlib import Path

import numpy as np
from rich.console import Console
from rich.progress import track

from ipubuild.errors import BuildError
from ipubuild.models.inputs import samples
from ipubuild.models.inputs.preparation import for_inputs
from ipubuild.package.read import read
from ipubuild.sim.simulate import simulate

_WHY = "FP16 holds sizes from 6e-8 to 65504. diagnose:T names the first operator to go wrong."


def run(package_file: Path, files: list[Path], destination: Path, refill: bool = False) -> str:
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
    shapes = {each.name: each.shape for each in package.program.host.inputs}
    preparation = for_inputs(package.preparation, shapes, str(package_file))
    batches = list(
        samples.batches(
            {str(index): file for index, file in enumerate(files)}, package.program.host.inputs, preparation
        )
    )
    running = simulate(package, [batch.inputs for batch in batches], refill)
    quiet = not sys.stderr.isatty()
    results = list(track(running, "simulating", len(batches), console=Console(stderr=True), disable=quiet))
    outputs = {name: np.concatenate([result[name] for result in results]) for name in results[0]}
    if preparation:
        count = sum(len(batch.labels) for batch in batches)
        outputs = {name: _rows(output, count) for name, output in outputs.items()}
    content = io.BytesIO()
    if archive:
        with zipfile.ZipFile(content, "w") as zipped:  # np.savez would take some names for its own arguments.
            for name, output in outputs.items():
                with zipped.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.save(member, output)
    else:
        np.save(content, next(iter(outputs.values())))
    destination.write_bytes(content.getvalue())
    for name, output in outputs.items():
        if bad := np.count_nonzero(~np.isfinite(output)):
            print(
                f"warning: {bad:,} of the {output.size:,} values of {name} are NaN or infinite. {_WHY}",
                file=sys.stderr,
            )
    return f"{destination}: {', '.join(f'{name} {list(output.shape)}' for name, output in outputs.items())}"


def _rows(output: samples.Array, images: int) -> samples.Array:
    """Without the copies that filled the last batch, and without the axis of a single token."""
    return output[:images, 0] if output.ndim == 3 and output.shape[1] == 1 else output[:images]
