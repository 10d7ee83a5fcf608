"""Lists the weights by the blob that will hold them."""

from collections import Counter
from collections.abc import Mapping
from itertools import count

from attrs import evolve

from ipubuild.ipu.chip.formats import Precision, matrix_bytes
from ipubuild.ipu.compiler.graph.ir import Parameter
from ipubuild.ipu.compiler.mid.ir import Mid, Origin
from ipubuild.ipu.compiler.plan.lower.statics import Static
from ipubuild.ipu.compiler.weights import Home, WeightSet

_LARGE = 1 << 20  # Bytes. Packing fewer takes less time than starting a stage.


def weight_sets(
    mid: Mid, homes: Mapping[str, Static], tables: Mapping[tuple[Static, Precision], str]
) -> tuple[Mid, dict[str, WeightSet]]:
    """A blob for each iteration of a Repeat, each other large matrix, and each of the host's tables.

    The batch may decide which small values are folded. Those have two blobs, so little is then packed again.
    """
    members: dict[str, list[tuple[str, int]]] = {}
    large = map("matrix{}".format, count())
    sizes, origins = Counter[str](), {}
    for name, static in sorted(homes.items()):
        value = mid.values[name]
        size = matrix_bytes(*value.layout.shape[1:], value.precision)
        if static.loop:
            blobs = [f"{static.loop}.{iteration}" for iteration in range(static.count)]
        elif size >= _LARGE:
            blobs = [next(large)]
        else:
            blobs = ["shared" if isinstance(static.node, Parameter) else "folded"]
        origins[name] = Origin(tuple((blob, sizes[blob]) for blob in blobs), value.layout.shape[1])
        for iteration, blob in enumerate(blobs):
            sizes[blob] += size
            members.setdefault(blob, []).append((name, iteration))

    def home(name: str, iteration: int) -> Home:
        value = mid.values[name]
        return Home(homes[name].in_iteration(iteration), value.layout.shape[1:], value.precision, value.scale)

    sets = {blob: WeightSet(tuple(home(*member) for member in held)) for blob, held in members.items()}
    for (static, precision), blob in tables.items():
        rows, columns = static.node.shape
        sets[blob] = WeightSet((Home(static.in_iteration(0), (rows, columns), precision, 0),))
    return evolve(mid, weights=origins), sets
