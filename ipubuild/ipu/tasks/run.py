"""`ipubuild run`: a package's outputs for input files or texts, from the package alone."""

import io
import os
import sys
import zipfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from rich.console import Console
from rich.progress import track

from ipubuild.core.errors import BuildError, listed
from ipubuild.ipu.models.inputs import images, pooling, samples, texts
from ipubuild.ipu.models.inputs.preparation import Generation, Preparation, Tokenization, for_inputs
from ipubuild.ipu.models.inputs.tokens import Reader
from ipubuild.ipu.package.read import read
from ipubuild.ipu.sim.simulate import Simulator
from ipubuild.ipu.tasks.loaded import Model, by_row

_WHY = "Nothing overflowed FP16, so the model itself may make them. validate:T compares it with FP32."


def run(
    package_file: Path,
    files: list[Path],
    destination: Path,
    refill: bool,
    sentences: Sequence[texts.Text],
    truncate: bool = False,
) -> str:
    """Writes the outputs for the files, or else for the sentences, and says what it wrote."""
    if destination.is_dir() or not destination.parent.is_dir():
        raise BuildError(f"{destination} cannot be written; name a file in a folder that exists")
    package = read(package_file)
    simulator = Simulator(package, refill)
    inputs = package.program.host.inputs
    shapes = {each.name: each.shape for each in inputs}
    preparation = for_inputs(package.preparation, shapes, str(package_file))
    if isinstance(preparation, Generation):
        raise BuildError(f"{package_file} is a decoder; give it a text with --prompt")
    if isinstance(preparation, Preparation):
        files = [file for path in files for file in (_images_in(path) if path.is_dir() else [path])]
    if os.path.realpath(destination) in {os.path.realpath(file) for file in (package_file, *files)}:
        raise BuildError(f"{destination} is also an input; name another file for the output")
    made = pooling.shapes(package.program.outputs, next(iter(shapes.values()), ()), preparation)
    if (count := len(made)) > 1 and destination.suffix.lower() != ".npz":
        raise BuildError(f"{package_file} has {count} outputs; name a .npz file for them")
    with texts.advising("Pass --truncate to cut it."):
        if not sentences:
            named = {str(at): file for at, file in enumerate(files)}
            batches = list(samples.batches(named, inputs, preparation, truncate))
        elif isinstance(preparation, Tokenization):
            reader = Reader(inputs, preparation, truncate, str(package_file))
            batches = list(
                samples.grouped((samples.Row(reader.row(each)) for each in sentences), inputs, preparation)
            )
        else:
            raise BuildError(
                f'{package_file} has no tokenizer; --text is for a rule with [text] or part = "text"'
            )
    running = simulator.run([batch.inputs for batch in batches])
    quiet = not sys.stderr.isatty()
    results = list(track(running, "simulating", len(batches), console=Console(stderr=True), disable=quiet))
    if preparation:
        results = [
            pooling.pooled(each, batch.mask, preparation)
            for each, batch in zip(results, batches, strict=True)
        ]
        outputs = by_row(results, inputs[0].shape[0], sum(len(batch.labels) for batch in batches))
    else:
        outputs = {name: np.concatenate([result[name] for result in results]) for name in results[0]}
    _write(outputs, destination)
    for name, output in outputs.items():
        if bad := np.count_nonzero(~np.isfinite(output)):
            _warn(f"{bad:,} of the {output.size:,} values of {name} are NaN or infinite. {_WHY}")
    return f"{destination}: {', '.join(f'{name} {list(output.shape)}' for name, output in outputs.items())}"


def generate(package_file: Path, prompt: str, tokens: int, refill: bool) -> None:
    """Prints the new text as it comes."""
    with Model(package_file, refill) as model:
        for piece in model.stream(prompt, tokens):
            print(piece, end="", flush=True)
    print()


def _images_in(folder: Path) -> list[Path]:
    found, others = images.in_folder(folder)
    if not found:
        raise BuildError(f"{folder} has no images directly in it")
    if others:
        _warn(f"left out of {folder}, as not images: {listed([path.name for path in others], 5)}")
    return found


def _write(outputs: dict[str, samples.Array], destination: Path) -> None:
    content = io.BytesIO()
    if destination.suffix.lower() == ".npz":
        with zipfile.ZipFile(content, "w") as zipped:  # np.savez would take some names for its own arguments.
            for name, output in outputs.items():
                with zipped.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.save(member, output)
    else:
        np.save(content, next(iter(outputs.values())))
    destination.write_bytes(content.getvalue())


def _warn(text: str) -> None:
    print(f"warning: {text}", file=sys.stderr)
