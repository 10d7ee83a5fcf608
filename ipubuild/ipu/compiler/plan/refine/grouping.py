"""Gives independent sums disjoint tiles, and delays them to the last one's place so that they share a
barrier.
"""

from collections.abc import Sequence

from attrs import evolve

from ipubuild.core.errors import suggestion
from ipubuild.ipu.chip import kernels
from ipubuild.ipu.compiler.mid.ir import Compute, Copy, Mid, Repeat, Step
from ipubuild.ipu.compiler.mid.layout import OwnerMap
from ipubuild.ipu.compiler.plan.choices import Choices, RecipeError

_GROUPS = ("reduction_groups",)


def shares(mid: Mid, choices: Choices) -> dict[str, int]:
    """For sums that should be disjoint and take too many tiles for that, how many each may have."""
    limits: dict[str, int] = {}
    for members in _apart(mid, choices)[0]:
        if sum(mid.values[site].layout.owners for site in members) > mid.tiles:
            limits |= {site: min(mid.tiles // len(members), limits.get(site, mid.tiles)) for site in members}
    return limits


def group(mid: Mid, choices: Choices) -> Mid:
    """It runs before ownership, so a sum that has an explicit home keeps that home and is only delayed."""
    apart, groups = _apart(mid, choices)
    values = dict(mid.values)
    for members in apart:
        start = 0
        for site in sorted(members):
            values[site] = evolve(values[site], owners=OwnerMap(start % mid.tiles))
            start += values[site].layout.owners

    def delayed(region: Repeat) -> Repeat:
        body = list(region.body)
        for members in groups:
            body = _together(body, members)
        return evolve(region, body=tuple(body))

    return evolve(mid.rewritten(delayed), values=values)


def _apart(mid: Mid, choices: Choices) -> tuple[list[Sequence[str]], list[Sequence[str]]]:
    """The sets of sums that get disjoint tiles, and those of them that are also delayed."""
    runs = [run for region in mid.regions for run in _independent_sums(region.body) if len(run) > 1]
    size = choices.count(("parallel_reductions",), "", 1, (1, 2, 3) if runs else ())
    disjoint = choices.pick(("disjoint_copy_sources",), "", False, (False, True) if runs else ())
    stated = tuple(sorted(tuple(sorted(members)) for members in choices.asked.get(_GROUPS, ())))
    choices.decide(_GROUPS, "", stated, ())
    _check(stated, mid)
    spare = [[site for site in run if not any(site in members for members in stated)] for run in runs]
    groups = [*stated, *(run[at : at + size] for run in spare for at in range(0, len(run), max(1, size)))]
    groups = [members for members in groups if len(members) > 1]
    return [*(runs if disjoint else []), *groups], groups


def _is_sum(step: Step) -> bool:
    return isinstance(step, Compute) and step.kernel == kernels.SUM


def _independent_sums(body: Sequence[Step]) -> list[list[str]]:
    """Runs of sums of which none is read before the last is made."""
    runs: list[list[str]] = [[]]
    for step in body:
        if {*step.operands} & {*runs[-1]}:
            runs.append([])
        if _is_sum(step):
            runs[-1].append(step.site)
    return runs


def _check(groups: Sequence[Sequence[str]], mid: Mid) -> None:
    regions = {
        step.site: index for index, region in enumerate(mid.regions) for step in region.body if _is_sum(step)
    }
    named = [site for members in groups for site in members]
    for site in named:
        if site not in regions:
            raise RecipeError(_GROUPS, f"names {site!r}, which is not a sum. {suggestion(site, regions)}")
        if named.count(site) > 1:
            raise RecipeError(_GROUPS, f"names {site!r} twice. Remove one.")
    for members in groups:
        if len(members) < 2 or len({regions[site] for site in members}) > 1:
            raise RecipeError(
                _GROUPS, f"has the group {list(members)}. A group is two or more sums in one region."
            )


def _together(body: list[Step], members: Sequence[str]) -> list[Step]:
    sums = [step for step in body if step.site in members]
    if not sums:
        return body
    scatters = [
        step for step in body if isinstance(step, Copy) and any(step.site in each.operands for each in sums)
    ]
    end = body.index(sums[-1])
    before = [step for step in body[:end] if step not in sums and step not in scatters]
    for step in (*before, *scatters):
        if early := {*step.operands} & {*members}:
            raise RecipeError(
                _GROUPS, f"cannot delay {min(early)}: {step.site} reads it before the group's last sum."
            )
    return [*before, *scatters, *sums, *body[end + 1 :]]
