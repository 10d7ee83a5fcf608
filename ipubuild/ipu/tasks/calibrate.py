"""`calibrate:T`: saves the measured FP8 scales and means beside the rule."""

from ipubuild.core.declare.stage import Stage
from ipubuild.core.errors import prefixed
from ipubuild.core.tasks.context import Context
from ipubuild.ipu.models import means_file, saved
from ipubuild.ipu.stages.calibrate import Calibration

_NO_MEAN = "there is no useful mean that two or more samples share"


def run(context: Context, stage: Stage, scales: str, means: str) -> None:
    """`scales` and `means` are the files."""
    found = context.engine.load(stage, Calibration)
    entries: dict[str, object] = {"inputs": found.inputs, "weights": found.weights}
    if found.means:
        saved.write(context.root / means, {"means": found.means})
        entries["means"] = means_file.digest_of(found.means)
    saved.write(context.root / scales, entries | {"scales": dict(sorted(found.scales.items()))})
    if not found.means:
        with prefixed(f"Cannot remove {means}", OSError):
            (context.root / means).unlink(missing_ok=True)
    width = max(map(len, [*found.scales, *found.changes]), default=0)
    for name, change in sorted(found.changes.items()):
        verdict = "centred" if name in found.means else "not centred"
        reason = f"a mean changes its error by {change:+.1%}" if change else _NO_MEAN
        context.say(f"{name:{width}}  {verdict}: {reason}")
    for site, scale in sorted(found.scales.items()):
        context.say(f"{site:{width}}  scale {scale:+3}  error {found.errors[site]:.2%}")
    files = f"{scales} and {means}. Commit them" if found.means else f"{scales}. Commit it"
    context.say(f"Saved {files} with the rule.")
