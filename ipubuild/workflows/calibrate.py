"""`calibrate:T`: saves the measured FP8 scales beside the rule."""

from ipubuild.engine.declare.stage import Stage
from ipubuild.models import saved
from ipubuild.stages.calibrate import Calibration
from ipubuild.workflows.context import Context


def run(context: Context, stage: Stage, file: str) -> None:
    found = context.engine.load(stage, Calibration)
    saved.write(
        context.root / file,
        {"inputs": found.inputs, "weights": found.weights, "scales": dict(sorted(found.scales.items()))},
    )
    width = max(map(len, found.scales), default=0)
    for site, scale in sorted(found.scales.items()):
        context.say(f"{site:{width}}  scale {scale:+3}  error {found.errors[site]:.2%}")
    context.say(f"Saved {file}. Commit it with the rule.")
