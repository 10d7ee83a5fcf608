"""What holds for all the passes of one plan."""

from collections.abc import Mapping

from attrs import frozen

from ipubuild.core.errors import BuildError
from ipubuild.ipu.chip.formats import Precision
from ipubuild.ipu.compiler.plan.choices import Choices, RecipeError
from ipubuild.ipu.compiler.plan.recipe import Machine


@frozen
class Format:
    precision: Precision
    scale: int


@frozen
class Setting:
    """`budget` is the bytes on a tile that one operator should keep within.

    `allowance` is a product's share of the spare bytes, in which its weights may stay on its grid.

    With `diagnostic`, nothing is fused, and the host reads the result of every operator on the device.
    """

    machine: Machine
    scales: Mapping[str, int]
    budget: int
    allowance: int
    diagnostic: bool

    def format(self, choices: Choices, operation: str, product: str, prefer_fp8: bool) -> Format:
        """Chooses that of a product. `product` is its name in recipes and in scales."""
        path = ("plans", product, "precision")
        default: Precision = "fp8" if prefer_fp8 and self.machine.precision == "fp8" else "fp16"
        options: tuple[Precision, ...] = ("fp16", "fp8") if product in self.scales else ()
        precision = choices.pick(path, operation, default, options)
        if precision == "fp8" and product not in self.scales:
            if path in choices.asked:
                raise RecipeError(path, 'is "fp8", which needs an fp8 rule, and a scale for this product.')
            raise BuildError(f"{product} has no FP8 scale. Run the target's calibrate task.")
        return Format(precision, self.scales[product] if precision == "fp8" else 0)
