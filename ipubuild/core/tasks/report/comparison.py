"""`base=B`: a build beside its base."""

from pathlib import Path
from typing import Any

from ipubuild.core.declare.compiler import Chart, returned
from ipubuild.core.errors import BuildError
from ipubuild.core.tasks.checks import bases, compare, lock, lock_file
from ipubuild.core.tasks.checks.products import Products
from ipubuild.core.tasks.checks.rebuild.revision import Revision
from ipubuild.core.tasks.context import Context


def describe(
    context: Context, name: str, products: Products, charted: tuple[str, Chart] | None
) -> dict[str, Any]:
    """`charted` is a delivered file's name and its chart, if the target has one."""
    with bases.opened(context, name) as base:
        built = bases.build_of(context, base, products)
        outcome = compare.of_files(products, built)
        digests = compare.base_digests(outcome)
        found: dict[str, Any] = {
            "commit": base.commit if isinstance(base, Revision) else None,
            "digests": digests,
            "is_identical": not outcome.is_bad,
            "differences": "\n".join(outcome.details),
            "stages": _stages(context, products, built, digests) if outcome.is_bad or built.rows else {},
            "figures": bases.figures_of(context, base, products.target, built, digests),
            "doubt": " ".join(bases.doubts(context, products, base, digests)),
            "charts": None,
        }
        if charted and (file := built.files.get(charted[0])):
            chart = charted[1]
            found["charts"] = returned(chart.against(file), tuple[str, str] | None, chart, "against")
            if not found["charts"] and isinstance(base, Path):
                raise BuildError(f"{name} holds no package that can be read.\n{found['differences']}")
        return found


def _stages(
    context: Context, products: Products, built: bases.Build, digests: dict[str, str]
) -> dict[str, str] | None:
    """Each stage whose output changed, and why. Saved files know no stages, but their lock does."""
    if built.rows is None:
        where = lock.file_of(context, products.target)
        if not (locked := lock_file.found_at(context.root / where)) or not locked.holds(digests):
            return None
        return dict.fromkeys(lock.changed_stages(locked, products), f"its digest is not that in {where}")
    ours = {done.stage.name for done in products.results}
    changed = bases.changed_stages(products, built.rows, context.cache.store)
    gone = [name for name, row in built.rows.items() if name not in ours and "passed" not in row]
    changed |= dict.fromkeys(gone, "only the base has it")
    return {name.removeprefix(f"{products.target.name}/"): why for name, why in changed.items()}
